import numpy as np
import pytest

import fedtypes as ft
from fedtypes.simulation import ClientData

h5py = pytest.importorskip("h5py")

PIXELS = np.arange(12, dtype=">f4").reshape(3, 2, 2)
WRITERS = {
    "w2/pixels": PIXELS[:2],
    "w2/label": np.int32([7, 8]),
    "w2/text": ["Zoë", ""],
    "w1/pixels": PIXELS[2:],
    "w1/label": np.int32([9]),
    "w1/text": np.array([b"to be"]),
    **dict.fromkeys(["w3/pixels", "w3/label", "w3/text"], np.zeros(0)),
}


@pytest.fixture
def read(tmp_path):
    def read(arrays, **options):
        with h5py.File(tmp_path / "data.h5", "w") as file:
            for name, array in arrays.items():
                file[f"examples/{name}"] = array
        return ClientData.from_hdf5(tmp_path / "data.h5", **options)

    return read


def test_each_group_is_a_client(read):
    data = read(WRITERS)
    assert (data.client_ids, data.client_sizes.tolist()) == (["w1", "w2", "w3"], [1, 2, 0])
    assert data.element_type == ft.parse_type("<label=int32,pixels=float32[2,2],text=str>")
    assert data.to_arrays()["text"].tolist() == ["to be", "Zoë", ""]
    arrays = read(WRITERS, fields={"x": "pixels", "y": "label"}).to_arrays()
    assert (arrays["x"].tolist(), arrays["y"].tolist()) == (PIXELS[[2, 0, 1]].tolist(), [9, 7, 8])


@pytest.mark.parametrize(
    ("more", "options", "message"),
    [
        ({}, {"group": "Examples"}, "did you mean 'examples'"),
        ({}, {"fields": {"x": "pixel"}}, "client 'w1' has no array 'pixel'"),
        ({"w2/label": [7]}, {}, "client 'w2': the arrays must have one length"),
        ({"w2/label": 7}, {}, "client 'w2': the arrays must have one length"),
        ({"w2/age": [1, 2]}, {}, "client 'w2': expected the fields"),
        ({"w2/pixels": np.ones((2, 4))}, {}, r"field 'pixels': expected numbers of shape \[2, 2\]"),
        ({"w2/text": np.array([b"\xff"] * 2)}, {}, "field 'text': the text is not UTF-8"),
        ({"w2/label": [1j, 2j]}, {}, "field 'label': expected numbers or text"),
        ({"w4": [1]}, {}, "client 'w4': expected a group"),
    ],
)
def test_a_faulty_file_is_refused(read, more, options, message):
    with pytest.raises(ft.FedtypesError, match=message):
        read(WRITERS | more, **options)


def test_a_file_that_is_missing_or_not_hdf5_is_named(tmp_path):
    with pytest.raises(
        ft.FedtypesError, match=r"cannot read .*data\.h5: .*(No such file|not found|cannot find)"
    ):
        ClientData.from_hdf5(tmp_path / "data.h5")
    (tmp_path / "data.h5").write_text("user,a\n")
    with pytest.raises(ft.FedtypesError, match=r"cannot read .*data\.h5: .*signature"):
        ClientData.from_hdf5(tmp_path / "data.h5")
