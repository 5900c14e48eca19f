import asyncio
import errno
import os
from pathlib import Path

import attrs
import numpy as np
import pytest
import safetensors.numpy

import fedtypes as ft
from fedtypes.program import (
    AwaitableValueReference,
    ClientIdDataSource,
    DatasetDataSource,
    FileProgramStateManager,
    ProgramStateExistsError,
    ProgramStateNotFoundError,
)
from fedtypes.program.state import checkpoints, tensor_files

run = asyncio.run


@attrs.frozen
class State:
    weights: object
    extras: object


def sample_state():
    grid = np.arange(12, dtype=np.float32).reshape(3, 4)
    return State(
        (grid.T, grid[:, ::2], grid.astype(">f8"), np.zeros((0, 2), np.float16), np.uint64(2**63 + 1)),
        {
            "names": np.array([["é", "a\nb"]]),
            "flag": np.True_,
            "python": [2**70, 0.1, float("inf"), "007", True, b"\x00\xff", None],
            "batches": ft.Dataset.from_tensor_slices({"x": grid, "id": np.array(["a", "bb", ""])}).batch(2),
        },
    )


def assert_same(found, expected):
    def check(a, b):
        if isinstance(b, ft.Dataset):
            assert a.element_type == b.element_type
            return assert_same(list(a), list(b))
        assert type(a) is type(b) and ft.type_from_tensors(a) == ft.type_from_tensors(b)
        return np.testing.assert_array_equal(a, b)

    assert type(found) is type(expected)
    ft.tree_map(check, found, expected)


def saved(folder, versions, **options):
    manager = FileProgramStateManager(folder, **options)
    for version in versions:
        run(manager.save({"w": np.full(4, version, np.float32)}, version))
    return manager


LIKE = {"w": np.zeros(4, np.float32)}


def test_every_kind_of_leaf_comes_back_exactly(tmp_path):
    manager = FileProgramStateManager(tmp_path / "new")
    assert run(manager.get_versions()) is None and run(manager.load_latest(LIKE)) == (None, 0)
    run(manager.save(sample_state(), 3))
    state, version = run(manager.load_latest(sample_state()))
    assert version == 3
    assert_same(state, sample_state())


def test_the_stored_checkpoint_of_format_1_opens():
    manager = FileProgramStateManager(Path(__file__).parent / "stored")
    assert_same(run(manager.load(1, sample_state())), sample_state())


def test_it_is_plain_safetensors_and_the_same_bytes_each_time(tmp_path):
    for name in "ab":
        saved(tmp_path / name, [2])
    first, second = (tmp_path / name / "program_state_2.safetensors" for name in "ab")
    assert safetensors.numpy.load_file(first)["0:w"].tolist() == [2] * 4
    assert first.read_bytes() == second.read_bytes()


def test_references_are_saved_and_a_type_serves_as_the_structure(tmp_path):
    async def value():
        return np.arange(3)

    manager, state = FileProgramStateManager(tmp_path), {"a": AwaitableValueReference(value, "int64[3]")}
    run(manager.save(state, 0))
    assert run(manager.load(0, state))["a"].tolist() == [0, 1, 2]
    assert run(manager.load(0, ft.parse_type("<a=int64[?]>@SERVER"))).a.tolist() == [0, 1, 2]


def test_a_long_sequence_is_split_into_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_PART_BYTES", 1000)
    manager, numbers = FileProgramStateManager(tmp_path), ft.Dataset.range(40)
    run(manager.save([numbers, numbers.take(0), numbers.skip(35)], 1))
    assert len(list(tmp_path.iterdir())) > 4
    assert [list(x) for x in run(manager.load(1, [numbers] * 3))] == [[*range(40)], [], [*range(35, 40)]]
    (tmp_path / "program_state_1.part2.safetensors").unlink()
    with pytest.raises(ValueError, match=r"part2.* is damaged"):
        run(manager.load(1, [numbers] * 3))


def test_float16_is_widened_in_a_sequence_too_and_nothing_is_narrowed(tmp_path):
    def state(dtype):
        rows = np.arange(6, dtype=dtype).reshape(3, 2) / 4
        return [rows, checkpoints.LazySequence(ft.TensorType(dtype, [2]), lambda: rows)]

    manager = FileProgramStateManager(tmp_path)
    run(manager.save(state(np.float16), 1))
    run(manager.save(state(np.float32), 2))
    for found in run(manager.load(1, state(np.float32))):
        np.testing.assert_array_equal(np.stack(list(found)), state(np.float32)[0], strict=True)
    with pytest.raises(TypeError, match=r"expected float16\[3,2\], found float32\[3,2\]"):
        run(manager.load(2, state(np.float16)))


def test_another_type_shows_the_difference(tmp_path):
    with pytest.raises(TypeError, match=r"w: expected float32\[5\], found float32\[4\]"):
        run(saved(tmp_path, [0, 1]).load_latest({"w": np.zeros(5, np.float32)}))


def test_no_flipped_byte_or_cut_gives_a_wrong_state(tmp_path):
    manager, path = saved(tmp_path, [1, 2]), tmp_path / "program_state_2.safetensors"
    whole = path.read_bytes()
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(len(whole))]

    async def load_each():
        for content in [b"", whole[:20], whole[:-1], whole + b"0", *flipped]:
            path.write_bytes(content)
            with pytest.warns(UserWarning, match="program_state_2.safetensors is damaged"):
                state, version = await manager.load_latest(LIKE)
            assert version == 1 and state["w"].tolist() == [1] * 4

    run(load_each())
    assert run(saved(tmp_path, [2]).load_latest(LIKE))[1] == 2


def test_damage_to_all_is_an_error_and_not_a_fresh_start(tmp_path):
    manager = saved(tmp_path, [1])
    (tmp_path / "program_state_1.safetensors").write_bytes(b"junk")
    with pytest.raises(ValueError, match="no checkpoint is intact"):
        run(manager.load_latest(LIKE))


def test_a_later_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tensor_files, "FORMAT_VERSION", 2)
        manager = saved(tmp_path, [1])
    with pytest.raises(ValueError, match="upgrade fedtypes"):
        run(manager.load_latest(LIKE))


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    manager = saved(tmp_path, [1], keep_total=1)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ft.FedtypesError, match=r"cannot write .*program_state_2.*No space left"):
        run(manager.save(LIKE, 2))
    assert [path.name for path in tmp_path.iterdir()] == ["program_state_1.safetensors"]
    assert run(manager.load_latest(LIKE))[0]["w"].tolist() == [1] * 4


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [0, 8, 9, 10, 11]),
        ({"keep_total": 2, "keep_first": False}, [10, 11]),
        ({"keep_total": 1}, [11]),
        ({"keep_total": 0, "keep_every_k": 2}, [0, 2, 4, 6, 8, 10]),
    ],
)
def test_old_checkpoints_go_and_other_files_stay(tmp_path, options, kept):
    (tmp_path / "notes.txt").touch()
    (tmp_path / ".program_state_50.safetensors.partial").touch()
    manager = saved(tmp_path, range(12), **options)
    assert run(manager.get_versions()) == kept and len(list(tmp_path.iterdir())) == len(kept) + 1
    run(manager.remove_all())
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_misuse(tmp_path):
    manager = saved(tmp_path, [1])
    with pytest.raises(ProgramStateExistsError):
        run(manager.save(LIKE, 1))
    with pytest.raises(ProgramStateNotFoundError):
        run(manager.load(2, LIKE))
    with pytest.raises(TypeError, match="has no type"):
        run(manager.save({"w": object()}, 2))
    with pytest.raises(TypeError, match="prefix"):
        FileProgramStateManager(tmp_path, "../")
    with pytest.raises(ValueError, match="empty"):
        FileProgramStateManager("")


def test_a_data_source_is_seeded_and_its_iterator_resumes(tmp_path):
    ids = [str(n) for n in range(50)]
    source, manager = ClientIdDataSource(ids, seed=1), FileProgramStateManager(tmp_path)
    iterator = source.iterator()
    first = iterator.select(10)
    assert len(set(first)) == 10 and first == source.iterator().select(10)
    assert first != ClientIdDataSource(ids, seed=2).iterator().select(10)
    run(manager.save({"iterator": iterator}, 1))
    resumed = run(manager.load(1, {"iterator": source.iterator()}))["iterator"]
    assert resumed.select(10) == iterator.select(10) != first


def test_a_dataset_source():
    source = DatasetDataSource([ft.Dataset.range(n) for n in range(3)])
    assert str(source.federated_type) == str(source.iterator().federated_type) == "{int64*}@CLIENTS"
    assert sorted(map(len, source.iterator().select(3))) == [0, 1, 2]
    with pytest.raises(ValueError, match="cannot select 4 of 3"):
        source.iterator().select(4)
    with pytest.raises(ValueError, match="at least one"):
        DatasetDataSource([])


@pytest.mark.parametrize("code", [errno.EACCES, errno.EMFILE])
@pytest.mark.parametrize("method", ["open", "iterdir"])
def test_what_may_not_be_read_is_not_damaged(tmp_path, monkeypatch, code, method):
    manager, allowed = saved(tmp_path, [1, 2]), getattr(Path, method)

    def refusing(path, *args, **kwargs):  # Permissions would not stop root.
        if path.name in (tmp_path.name, "program_state_2.safetensors"):
            raise OSError(code, os.strerror(code))
        return allowed(path, *args, **kwargs)

    monkeypatch.setattr(Path, method, refusing)
    for action in (lambda: manager.load_latest(LIKE), lambda: manager.load(2, LIKE)):
        with pytest.raises(ft.FedtypesError, match=f"FT204.*cannot read .*: {os.strerror(code)}"):
            run(action())


@pytest.mark.parametrize("metadata", [None, {"format": "pt"}])
def test_another_tools_file_loads_by_name_and_is_no_checkpoint(tmp_path, metadata):
    batch, loss = {"x": "float32[?,2]", "y": "float32[?,1]"}, ft.learning.losses.MeanSquaredError()
    model = ft.learning.from_layers([ft.learning.layers.Dense(1)], batch, loss)
    path = tmp_path / "program_state_1.safetensors"
    tensors = {"dense/bias": np.float32([3]), "dense/kernel": np.float16([[1], [2]])}
    safetensors.numpy.save_file(tensors, path, metadata)
    assert [x.tolist() for x in ft.simulation.load_weights(path, model).trainable] == [[[1], [2]], [3]]
    with pytest.raises(ValueError, match="is no checkpoint"):
        run(FileProgramStateManager(tmp_path).load(1, LIKE))
    header = b'{"dense/bias": {"dtype": "BF16", "shape": [1], "data_offsets": [0, 2]}}'
    path.write_bytes(len(header).to_bytes(8, "little") + header + b"\0\0")
    with pytest.raises(ValueError, match="'dense/bias' as BF16, which NumPy lacks"):
        ft.simulation.load_weights(path, model)
