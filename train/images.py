"""Reading photos, and the steps before and after a model that training and prediction share."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from owinca_models.config import Size, shape_of
from owinca_train.decoding import Deep, decode, unpack
from owinca_train.errors import UserError

OVERSHOOT = 0.1  # of the range: resampling leaves floats a little outside it


def evident_white(peak: float, floating: bool) -> int | None:
    """The end of the one usual range that values up to `peak` can belong to, if there is just one."""
    if floating and peak <= 1 + OVERSHOOT:
        return 1
    if (16 < peak <= 255 * (1 + OVERSHOOT)) if floating else peak <= 255:
        return 255
    # Below this lie data of 10, 12 and 14 bits, and dark pictures of 16.
    return 65535 if 2**14 <= peak <= 65535 else None


def to_bytes(values: np.ndarray, white: float) -> np.ndarray:
    return (values.astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)


def _eight_bit(deep: Deep, name: object, photo_range: float | None) -> Image.Image:
    if photo_range is not None and not 0 < photo_range < np.inf:
        raise UserError(f"--photo-range must be more than 0, got {photo_range}")
    values, floating = deep.values, deep.values.dtype.kind == "f"
    low, peak = values.min().item(), values.max().item()
    if not np.isfinite([low, peak]).all():
        raise UserError(f"{name} holds NaN or infinite values; replace them, or remove the file")
    widened = not floating and 255 < peak <= 65535 and not (values % 257).any()  # from 8 bits, however dark
    white = photo_range or deep.white or (65535 if widened else evident_white(peak, floating))
    found = f"{name} holds {values.dtype} values from {low:g} to {peak:g}"
    if low < -OVERSHOOT * floating * (white or peak):
        raise UserError(f"{found}, and a photo's range starts at 0; convert it to 8 bits")
    if white is None or peak > white * (1 + OVERSHOOT):
        raise UserError(
            f"{found}, {f'which is past {white:g}' if white else 'so its range is not evident'}; give the"
            f" value of white, such as --photo-range {2 ** int(peak).bit_length() - 1}"
        )
    picture = to_bytes(values, white)
    image = Image.fromarray(255 - picture if deep.white_is_zero else picture)
    if deep.alpha is not None:
        image.putalpha(Image.fromarray(to_bytes(deep.alpha, deep.alpha.max().item() or 1)))
    return image


def on_white(image: Image.Image) -> np.ndarray:
    """uint8 [H, W, 3]. Transparent parts lie on white, as in a viewer."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _shown(picture: Image.Image | Deep, name: object, photo_range: float | None) -> np.ndarray:
    return on_white(_eight_bit(picture, name, photo_range) if isinstance(picture, Deep) else picture)


def to_rgb(image: Image.Image, photo_range: float | None = None) -> np.ndarray:
    return _shown(unpack(image), "the photo", photo_range)


def read_image(path: str | Path, photo_range: float | None = None) -> np.ndarray:
    """A photo as a viewer shows it: upright uint8 RGB, [H, W, 3].

    `photo_range` is the value of white in a file of more than 8 bits a channel.
    """
    return _shown(decode(path), path, photo_range)


def resize(image: np.ndarray, size: Size) -> np.ndarray:
    """Pillow's antialiased bilinear filter, which the published weights were trained with, on uint8."""
    height, width = shape_of(size)
    if height >= image.shape[0] and width >= image.shape[1]:  # the same filter here, and much faster
        return cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
    return np.array(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR))


def mask_from_logits(logits: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """float32 [h, w] -> the object's probability as uint8, at shape[:2]. It is not stretched."""
    half = cv2.resize(logits / 2, (shape[1], shape[0]), interpolation=cv2.INTER_LINEAR)
    return cv2.convertScaleAbs(np.tanh(half, out=half), alpha=127.5, beta=127.5)  # σ(x) = (1 + tanh(x/2))/2
