"""The values in a mask's file, wherever it keeps them, and a rule that turns them into the mask."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from owinca_train.decoding import Deep, decode
from owinca_train.errors import UserError
from owinca_train.masks.choice import COLOUR, Spans

OBJECT, VOID = 255, 128  # in a mask that has been read, whose background is 0
MAX_LABEL = 31  # the numbers of classes stay below the grey levels that an eye can tell from black


class Stored(NamedTuple):
    pixels: np.ndarray  # [H, W], or uint8 [H, W, 3] if there is colour
    lossy: bool


def read_stored(path: str | Path) -> Stored:
    picture = decode(path)
    if isinstance(picture, Deep):
        pixels = _from_deep(picture, path)
    elif picture.mode == "P":
        pixels = _from_palette(picture)
    elif picture.mode in ("1", "L"):
        pixels = np.asarray(picture)
    else:
        pixels = _from_colour(picture)
    return Stored(pixels, getattr(picture, "format", None) in ("JPEG", "MPO"))


def brightness(pixels: np.ndarray) -> np.ndarray:
    if pixels.ndim == 2:
        return pixels
    return np.maximum(np.maximum(pixels[..., 0], pixels[..., 1]), pixels[..., 2])


def _is_grey(colours: np.ndarray) -> np.ndarray:
    return (colours[..., 0] == colours[..., 1]) & (colours[..., 1] == colours[..., 2])


def values_of(pixels: np.ndarray) -> np.ndarray:
    """One number a pixel, which tells all colours apart."""
    if pixels.ndim == 2:
        return pixels
    packed = pixels @ np.array([1 << 16, 1 << 8, 1]) + COLOUR
    return np.where(_is_grey(pixels), pixels[..., 0], packed)


def _cuts_out(alpha: np.ndarray, opaque: float) -> bool:
    """An alpha that is even, or nowhere near clear, is only a tint."""
    low = alpha.min().item()
    return low == 0 or (low < opaque / 2 and low < alpha.max())


def _plain(colours: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(colours[..., 0]) if _is_grey(colours).all() else colours


def _from_colour(image: Image.Image) -> np.ndarray:
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if _cuts_out(alpha := np.asarray(image.getchannel("A")), 255):
            return alpha
    return _plain(np.asarray(image if image.mode == "RGB" else image.convert("RGB")))


def _from_palette(image: Image.Image) -> np.ndarray:
    """The indices are labels, unless the palette is only a way to compress a picture."""
    indices = np.asarray(image)
    swatch = image.crop((0, 0, 256, 1))
    swatch.frombytes(bytes(range(256)))
    used = np.flatnonzero(image.histogram())
    entries = np.asarray(swatch.convert("RGBA"))[0]
    colours = entries[used]
    empty = ~entries[:, :3].any(1) | (entries[:, 3] == 0)
    distinct = len(np.unique(colours, axis=0)) == len(used)
    compressed = (
        len(used) > MAX_LABEL + 1
        or ((colours[:, 3] < 255).any() and ((colours[used > 0, 3] < 255).any() or 0 < entries[0, 3] < 255))
        or (not empty[0] and empty[used].any())
        or (distinct and empty[0] and _is_grey(colours).all() and (colours[:, 3] == 255).all())
    )
    return _from_colour(image) if compressed else indices


def _from_deep(deep: Deep, path: str | Path) -> np.ndarray:
    values = deep.values
    if deep.alpha is not None and _cuts_out(deep.alpha, deep.alpha.max().item()):
        values = deep.alpha
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise UserError(f"{path} holds NaN or infinite values; give those pixels a value, or remove the file")
    if values.ndim == 3:
        values = _plain(values.astype(np.uint8)) if _fits_bytes(values) else brightness(values)
    if deep.white_is_zero:
        return (deep.white or (1 if values.dtype.kind == "f" else 65535)) - values
    return values


def _fits_bytes(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" and values.min() >= 0 and values.max() <= 255


@dataclass(frozen=True)
class Rule:
    """Called on a file, it gives uint8 [H, W] of 0, OBJECT and VOID."""

    object: Spans
    void: Spans = ()
    by_brightness: bool = False

    def __call__(self, path: str | Path) -> np.ndarray:
        pixels = read_stored(path).pixels
        values = brightness(pixels) if self.by_brightness else values_of(pixels)
        return cv2.LUT(values, self._table) if values.dtype == np.uint8 else self.meaning(values)

    @cached_property
    def _table(self) -> np.ndarray:
        return self.meaning(np.arange(256))

    def meaning(self, values: np.ndarray) -> np.ndarray:
        mask = np.zeros(values.shape, np.uint8)
        for spans, mark in ((self.object, OBJECT), (self.void, VOID)):
            for low, high in spans:
                mask[(values >= np.float64(low)) & (values <= np.float64(high))] = mark
        return mask
