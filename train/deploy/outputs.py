"""The pictures made from a mask, and writing files so that none is ever half there."""

import io
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageCms, PngImagePlugin

from owinca_models.files import replacing
from owinca_train.decoding import opened, upright
from owinca_train.deploy.edges import sharp_mask
from owinca_train.errors import UserError, listing
from owinca_train.images import read_image

SOFTWARE = "owinca predict"
# An MP4 box and a Matroska element that players skip.
VIDEO_SIGNATURES = {
    ".mp4": (8 + len(SOFTWARE)).to_bytes(4) + b"free" + SOFTWARE.encode(),
    ".mkv": bytes([0xEC, 0x80 | len(SOFTWARE)]) + SOFTWARE.encode(),
}
TINT = (255, 48, 48)
SHOW_PHOTO = {"overlay", "cutout"}


def write_text(path: Path, text: str) -> None:
    if path.is_symlink() or (path.exists() and not path.is_file()):  # such as /dev/stdout, which must stay
        path.write_bytes(text.encode())
        return
    with replacing(path) as partial:
        partial.write_bytes(text.encode())


def require_folder(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise UserError(f"--out must be a folder, and {out} is a file")


def refuse_replacing(
    outputs: Iterable[Path],
    inputs: Iterable[Path],
    is_earlier_result: Callable[[Path], bool],
    flag: str,
    otherwise: str = "",
) -> None:
    """An output may replace an empty file or an earlier result of its kind, and never an input."""

    def identity(path: Path) -> tuple[int, int]:
        status = os.stat(path)
        return status.st_dev, status.st_ino

    existing = [path for path in outputs if path.is_file() or path.is_dir()]
    taken = {identity(path) for path in inputs if path.exists()} if existing else set()
    if clashes := [path for path in existing if identity(path) in taken]:
        raise UserError(f"the results would replace these inputs; choose another {flag}:{listing(clashes)}")
    if foreign := [p for p in existing if p.is_dir() or (p.stat().st_size and not is_earlier_result(p))]:
        raise UserError(
            f"the results would replace these files; choose another {flag}{otherwise}:{listing(foreign)}"
        )


def photo_with_profile(path: Path, photo_range: float | None) -> tuple[np.ndarray, bytes | None]:
    """RGB pixels, and the colour profile under which they look as the file does."""
    photo = read_image(path, photo_range)
    try:
        with opened(path) as image:
            profile = image.info.get("icc_profile")
            if not profile or profile[16:20] == b"RGB ":
                return photo, profile
            # An RGB file cannot carry a grey or CMYK profile, so the pixels are converted.
            source = upright(image) if image.mode == "CMYK" else Image.fromarray(photo).convert("L")
            srgb = ImageCms.createProfile("sRGB")
            return np.array(
                ImageCms.profileToProfile(source, io.BytesIO(profile), srgb, outputMode="RGB")
            ), None
    except (UserError, ImageCms.PyCMSError):  # viewers too pass over a profile that they cannot use
        return photo, None


def overlay(photo: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """`inside` is uint8 [H, W], and not zero on the object."""
    tinted = cv2.transform(photo, np.column_stack([0.6 * np.eye(3), 0.4 * np.array(TINT)]))
    picture = cv2.copyTo(tinted, inside, photo.copy())
    outlines, _ = cv2.findContours(inside, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.drawContours(picture, outlines, -1, TINT, max(1, max(inside.shape) // 400))


def render(
    kinds: Collection[str], mask: np.ndarray, photo: np.ndarray | None, threshold: float
) -> Iterator[tuple[str, np.ndarray]]:
    """Each kind with its picture. All but the grey mask need the photo, and share one outline."""
    if "mask" in kinds:
        yield "mask", mask
    if photo is None or set(kinds) == {"mask"}:
        return
    inside = sharp_mask(mask, photo, threshold)
    if "binary" in kinds:
        yield "binary", inside
    if "overlay" in kinds:
        yield "overlay", overlay(photo, inside)
    if "cutout" in kinds:
        yield "cutout", np.dstack([photo, cv2.GaussianBlur(inside, (3, 3), 0.5)])  # against jagged edges


def write_png(path: Path, picture: np.ndarray, profile: bytes | None = None) -> None:
    """The file is signed, so that a later run can tell it from a photo or a hand-drawn mask."""
    signature = PngImagePlugin.PngInfo()
    signature.add_text("Software", SOFTWARE)
    with replacing(path) as partial:
        Image.fromarray(picture).save(partial, pnginfo=signature, compress_level=1, icc_profile=profile)


def _software(path: Path) -> str:
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return image.info.get("Software", "")
    except (OSError, ValueError, Image.DecompressionBombError):
        return ""


def is_figure(path: Path) -> bool:
    return _software(path).startswith("Matplotlib")


def is_ours(path: Path) -> bool:
    if not (signature := VIDEO_SIGNATURES.get(path.suffix)):
        return _software(path) == SOFTWARE
    try:
        with path.open("rb") as file:
            file.seek(-len(signature), os.SEEK_END)
            return file.read() == signature
    except OSError:
        return False
