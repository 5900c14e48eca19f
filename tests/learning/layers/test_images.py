"""The layers that scale, pad, crop and mirror images."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.learning import layers

KEY = ft.ops.random.key(3)
IMAGE = np.arange(1, 61, dtype=np.uint8).reshape(4, 5, 3)
MEAN, VARIANCE = [0.1, 0.2, 0.3], [0.04, 0.09, 0.25]


def copies(count):
    return np.repeat(IMAGE[None], count, axis=0)


def frequencies(outputs, candidates):
    """How often each candidate occurs. Each output must be one of them."""
    matches = np.array([np.all(outputs == candidate, axis=(1, 2, 3)) for candidate in candidates])
    assert np.all(matches.sum(axis=0) == 1)
    return matches.mean(axis=1)


def test_each_image_has_its_own_crop_and_every_place_is_as_likely():
    crops = layers.RandomCrop(3, 3)({}, copies(3000), training=True, key=KEY)
    windows = [IMAGE[top : top + 3, left : left + 3] for top in range(2) for left in range(3)]
    np.testing.assert_allclose(frequencies(crops, windows), 1 / 6, atol=0.025)


@pytest.mark.parametrize(
    ("mode", "axes"),
    [("horizontal", [(), 1]), ("vertical", [(), 0]), ("horizontal_and_vertical", [(), 0, 1, (0, 1)])],
)
def test_each_image_is_mirrored_with_probability_one_half(mode, axes):
    flipped = layers.RandomFlip(mode)({}, copies(3000), training=True, key=KEY)
    mirrors = [np.flip(IMAGE, axis) for axis in axes]
    np.testing.assert_allclose(frequencies(flipped, mirrors), 1 / len(axes), atol=0.03)


def test_the_usual_augmentation_is_the_same_everywhere_and_only_standardizes_in_inference(backend):
    stack = layers.Sequential(
        [
            layers.ZeroPadding2D(2),
            layers.RandomCrop(4, 5),
            layers.RandomFlip("horizontal"),
            layers.Rescaling(1 / 255),
            layers.Normalization(mean=MEAN, variance=VARIANCE),
        ]
    )
    weights = stack.initialize(KEY, "uint8[?,4,5,3]")

    @ft.numpy_computation("uint8[?,4,5,3]", np.uint64)
    def both(x, key):
        return stack(weights, x, training=True, key=key), stack(weights, x)

    x = np.random.default_rng(0).integers(256, size=(7, 4, 5, 3), dtype=np.uint8)
    trained, inferred = both(x, KEY)
    assert trained.dtype == np.float32
    np.testing.assert_allclose(inferred, (x / 255 - MEAN) / np.sqrt(VARIANCE), atol=1e-5)
    np.testing.assert_allclose(trained, stack(weights, x, training=True, key=KEY), atol=1e-5)
    assert not np.allclose(trained, both(x, KEY + 1)[0])


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: layers.ZeroPadding2D(((0, 1), (2, 3)), **options),
        lambda **options: layers.RandomCrop(2, 3, **options),
        layers.RandomFlip,
    ],
)
def test_channels_may_come_first(make):
    first = make(data_format="channels_first")({}, np.moveaxis(copies(5), 3, 1), training=True, key=KEY)
    np.testing.assert_array_equal(np.moveaxis(first, 1, 3), make()({}, copies(5), training=True, key=KEY))


def test_axes_are_permuted_as_numpy_does():
    np.testing.assert_array_equal(layers.Permute((3, 1, 2))({}, copies(2)), np.moveaxis(copies(2), 3, 1))


def test_padding_goes_by_side():
    padded = layers.ZeroPadding2D([1, [2, 0]])({}, copies(1))
    np.testing.assert_array_equal(padded[0], np.pad(IMAGE, [(1, 1), (2, 0), (0, 0)]), strict=True)


def test_a_gradient_reaches_the_pixels_of_the_crop():
    def crop(x):
        return layers.RandomCrop(2, 2)({}, x, training=True, key=KEY)

    x = copies(1).astype(np.float32)
    np.testing.assert_array_equal(ft.grad(lambda x: np.sum(crop(x)))(x), np.isin(x, crop(x)))


def test_constants_run_along_their_axis():
    x = np.moveaxis(copies(2), 3, 1).astype(np.float64)
    standard = layers.Normalization(1, MEAN, VARIANCE)({}, x)
    np.testing.assert_allclose(standard[:, 2], (x[:, 2] - 0.3) / 0.5, strict=True)
    np.testing.assert_allclose(layers.Normalization(1, MEAN, VARIANCE, invert=True)({}, standard), x)
    np.testing.assert_array_equal(layers.Rescaling([1, 2, 3], -1)({}, copies(1))[0, 0, 0], [0, 3, 8])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: layers.RandomCrop(5, 5)({}, copies(1)), "at least 5 by 5"),
        (lambda: layers.RandomCrop(2, 2)({}, copies(1), training=True), "needs a key"),
        (lambda: layers.RandomFlip()({}, np.zeros((2, 784))), "flatten=False"),
        (lambda: layers.RandomFlip("horizontally"), "did you mean 'horizontal'"),
        (lambda: layers.Permute((2, 0, 1)), "from 1"),
        (lambda: layers.ZeroPadding2D(-1), "at least 0"),
        (lambda: layers.Rescaling("1/255"), "finite number"),
        (lambda: layers.Normalization(mean=0.5), "needs a `mean` and a `variance`"),
        (lambda: layers.Normalization(mean=0, variance=-1), "cannot be negative"),
        (lambda: layers.Normalization(1, MEAN, VARIANCE)({}, copies(1)), "do not fit the axes"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(ft.FedtypesError, match=message):
        call()
