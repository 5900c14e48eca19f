"""Decodes image files, such as PNG and JPEG, into one array of bytes."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from fedtypes.core.checks import check_integer, look_up
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError
from fedtypes.core.extras import require
from fedtypes.simulation.data.common import data_error

SUFFIXES = frozenset([".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"])
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_MODES = {"grayscale": "L", "rgb": "RGB", "rgba": "RGBA"}
_MOST_BYTES = 2**35


@attrs.frozen
class Picture:
    """An image file, by its path or its content, and its place for messages."""

    file: Path | bytes
    place: str


@attrs.frozen
class Decoder:
    """Gives all images one size and one mode.

    Attributes:
        size: The height and width. With None, all images must have the same already.
        mode: Pillow's. With None, they are grey if all are, and otherwise RGB.
    """

    size: tuple[int, int] | None
    mode: str | None

    @staticmethod
    def of(image_size: int | Sequence[int] | None, color_mode: str | None) -> "Decoder":
        """The decoder for a user's options."""
        mode = None if color_mode is None else look_up(_MODES, str(color_mode).lower(), "color mode")
        if image_size is None:
            return Decoder(None, mode)
        sides = list(image_size) if isinstance(image_size, Sequence) else [image_size] * 2
        if len(sides) != 2:
            raise FedtypesTypeError(f"`image_size` must be a height and a width, found {image_size!r}")
        height, width = (check_integer("image_size", side, 1) for side in sides)
        return Decoder((height, width), mode)

    def decode(self, pictures: Sequence[Picture]) -> np.ndarray:
        """The images as `uint8[count, height, width, channels]`."""
        images = _allocate(len(pictures), self._pixels(pictures[0]).shape)
        for i, picture in enumerate(pictures):
            pixels = self._pixels(picture)
            if pixels.shape[:2] != images.shape[1:3]:
                sizes = ("{} by {}".format(*shape) for shape in (pixels.shape, images.shape[1:]))
                problem = "{0} has {2} pixels, and {1} has {3}".format(
                    picture.place, pictures[0].place, *sizes
                )
                raise data_error(problem, "give an `image_size` to which all are resized")
            if pixels.shape[2] > images.shape[3]:  # The first in colour: the grey ones get three channels.
                grey, images = images, _allocate(len(pictures), pixels.shape)
                images[:i] = grey[:i]
            images[i] = pixels
        return images

    def _pixels(self, picture: Picture) -> np.ndarray:
        pillow, operations = require("PIL.Image", "data"), require("PIL.ImageOps", "data")
        file = io.BytesIO(picture.file) if isinstance(picture.file, bytes) else picture.file
        try:
            with pillow.open(file, formats=_FORMATS) as stored:
                operations.exif_transpose(stored, in_place=True)  # Cameras store a turn beside the pixels.
                image = _with_bytes(stored, pillow)
                image = image.convert(self.mode or ("L" if image.mode in ("1", "L", "LA") else "RGB"))
                if self.size is not None:
                    image = image.resize(self.size[::-1], pillow.Resampling.BILINEAR)
                return np.atleast_3d(np.asarray(image))
        except pillow.UnidentifiedImageError as error:
            raise data_error(f"{picture.place} is not an image", f"use {', '.join(_FORMATS)}") from error
        except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
            raise data_error(f"cannot read the image {picture.place}: {error}") from error


def _with_bytes(image: Any, pillow: Any) -> Any:
    """Pillow would clip deeper pixels at 255, which leaves most of them white."""
    if image.mode.startswith("I;16"):
        return pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError("its pixels have no known range, so save it with 8 bits")
    return image.convert("RGBA") if image.mode == "P" and "transparency" in image.info else image


def _allocate(count: int, shape: tuple[int, ...]) -> np.ndarray:
    problem = f"{count:,} images of the shape {list(shape)} are too large to hold in memory"
    error = FedtypesValueError(problem, Code.LIMIT, hint="give a smaller `image_size`, or `max_examples`")
    if count * int(np.prod(shape)) > _MOST_BYTES:
        raise error
    try:
        return np.empty((count, *shape), np.uint8)
    except MemoryError:
        raise error from None
