"""From an image file to upright pixels, with none of their bits lost."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from owinca_train.errors import UserError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".gif")
MAX_PIXELS = 80_000_000
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Deep(NamedTuple):
    """A picture of more than 8 bits a channel, whose type does not tell its range."""

    values: np.ndarray  # [H, W], or [H, W, 3] in RGB order
    alpha: np.ndarray | None = None
    white: float | None = None  # where the file states it
    white_is_zero: bool = False


def check_pixels(name: object, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UserError(
            f"{name} is {width} × {height}, past the limit of {MAX_PIXELS:,} pixels; scale it down"
        )


@contextmanager
def _naming_faults(path: str | Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Image.DecompressionBombError as error:
        raise UserError(f"{path} is past the limit of {MAX_PIXELS:,} pixels; scale it down") from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, struct.error, cv2.error) as error:
        raise UserError(f"{path} cannot be read as an image ({error}); replace or remove it") from error


@contextmanager
def opened(path: str | Path) -> Iterator[ImageFile.ImageFile]:
    """The image's size is checked before any pixel is decoded."""
    with _naming_faults(path), Image.open(path) as image:
        check_pixels(path, *image.size)
        yield image


def _turn(image: Image.Image) -> Image.Transpose | None:
    """ImageOps.exif_transpose also rewrites the EXIF block, and fails on the odd tags that cameras leave."""
    image.load()  # this turns a TIFF, and drops its tag
    return TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))


def upright(image: Image.Image) -> Image.Image:
    turn = _turn(image)
    turned = image if turn is None else image.transpose(turn)
    turned.format = image.format
    return turned


def unpack(image: Image.Image) -> Image.Image | Deep:
    """Upright, and as an array if Pillow's conversions would clip it."""
    if not image.mode.startswith(("I", "F")):
        return upright(image)
    tags = getattr(image, "tag_v2", {})
    stated = 4095 if tags.get(ExifTags.Base.BitsPerSample) == (12,) else None
    values = np.asarray(upright(image))
    native = values.astype(values.dtype.newbyteorder("="), copy=False)
    return Deep(native, None, stated, tags.get(ExifTags.Base.PhotometricInterpretation) == 0)


def _has_deep_colour(image: ImageFile.ImageFile) -> bool:
    bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (8,))
    deep = (
        any(tile.args in ("RGB;16B", "RGBA;16B") for tile in image.tile)
        if image.format == "PNG"
        else max(bits) > 8
    )
    return deep and image.mode in ("RGB", "RGBA")


def decode(path: str | Path) -> Image.Image | Deep:
    """Pillow keeps only the high byte of 16-bit colour, and opens no TIFF of float colour or of doubles."""
    try:
        with opened(path) as image:
            if not _has_deep_colour(image):
                return unpack(image)
            if image.format == "PNG":
                return _with_opencv(path, _turn(image))
    except UserError as error:
        if not isinstance(error.__cause__, UnidentifiedImageError) or Path(path).suffix.lower()[:4] != ".tif":
            raise
    with _naming_faults(path), open(path, "rb") as file:
        tags = Image.Exif()
        tags.load_from_fp(file)
        check_pixels(path, tags.get(ExifTags.Base.ImageWidth, 0), tags.get(ExifTags.Base.ImageLength, 0))
        if (
            tags.get(ExifTags.Base.PlanarConfiguration) == 2
            and tags.get(ExifTags.Base.SamplesPerPixel, 1) > 1
        ):
            raise ValueError("its deep channels lie in separate planes, and must be interleaved")
        return _with_opencv(path, None)._replace(
            white_is_zero=tags.get(ExifTags.Base.PhotometricInterpretation) == 0
        )


def _with_opencv(path: str | Path, turn: Image.Transpose | None) -> Deep:
    values = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise ValueError("it is damaged, or its samples are of a rare type, such as int64")
    if turn is not None:
        values = np.dstack(
            [np.asarray(Image.fromarray(plane).transpose(turn)) for plane in cv2.split(values)]
        )
    if values.ndim == 2:
        return Deep(values)
    return Deep(values[..., 2::-1], values[..., 3] if values.shape[2] == 4 else None)
