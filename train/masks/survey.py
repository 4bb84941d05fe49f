"""What one mask's file holds, in the few facts from which its set's rule is decided."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from owinca_train.masks.choice import COLOUR, level
from owinca_train.masks.files import MAX_LABEL, Rule, brightness, read_stored, values_of

MOST_LABELS = 4096  # in one file
SMALLEST_TONE = 0.002  # of a soft mask's area
BLOCK = np.ones((3, 3), np.uint8)
WHITES = frozenset({255, 65535})


class Survey(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    values: np.ndarray  # all that occur, sorted; of a soft mask, its levels of brightness
    tones: frozenset[float]  # the values that were meant: a crisp mask's all, and a soft one's flat areas
    soft: bool  # antialiased, blurred or noisy
    lossy: bool
    dtype: np.dtype
    frame: float  # a level that nine tenths of the outermost pixels reach
    like_photo: bool
    tinted: bool
    many_hues: bool
    outlined: bool  # white runs around its other values, as a border of void does

    @property
    def peak(self) -> float:
        return max(map(level, self.tones)) if not self.soft else self.values[-1].item()

    @property
    def floating(self) -> bool:
        """Or of one bit: 1 is then white, unless there is more."""
        return self.dtype.kind in "fb"

    @property
    def has_colour(self) -> bool:
        return max(self.tones) >= COLOUR

    def marks(self, rule: Rule) -> set[int]:
        """Which of 0, OBJECT and VOID the rule finds in the file."""
        values = np.array([*map(level, self.tones)]) if rule.by_brightness and not self.soft else self.values
        return set(rule.meaning(values).tolist())


def _count(values: np.ndarray) -> dict[float, int]:
    if values.dtype == np.uint8 and values.size:
        counts = cv2.calcHist([values], [0], None, [256], [0, 256]).ravel()
        return {value: int(count) for value, count in enumerate(counts.tolist()) if count}
    found, counts = np.unique(values, return_counts=True)
    return dict(zip(found.tolist(), counts.tolist(), strict=True))


def _flat_counts(values: np.ndarray, tolerance: int) -> dict[float, int]:
    """For each value, its pixels whose eight neighbours have it too."""
    plane = values if values.dtype == np.uint8 else values.astype(np.float64)
    spread = cv2.morphologyEx(plane, cv2.MORPH_GRADIENT, BLOCK)
    return _count(values[spread <= tolerance])


def _is_crisp(counts: dict[float, int], flat: dict[float, int]) -> bool:
    """Whether the values between the extremes are regions of their own, and not the steps of an edge."""
    _, *inner, top = counts
    if top == 255 and len(inner) > MAX_LABEL and inner[-1] > 200:  # a soft edge, enlarged into flat steps
        return False
    if sum(4 * flat.get(value, 0) >= counts[value] for value in inner) >= len(inner) / 2:
        return True
    # Labels too thin to be flat, such as cracks, beside void: more than a few stray pixels, less than noise.
    thin = sum(counts[value] for value in inner)
    numbered = top in WHITES and len(inner) <= 3 and inner[-1] <= MAX_LABEL
    return numbered and counts[top] / 20 <= thin <= sum(counts.values()) / 4


def _has_many_hues(pixels: np.ndarray) -> bool:
    if pixels.ndim == 2:
        return False
    sample = pixels[::4, ::4].astype(np.float32)
    hue = sample.sum((0, 1)) + 1
    return bool(np.abs(sample - brightness(sample)[..., None] * hue / hue.max()).mean() > 2)


def _is_outlined(values: np.ndarray) -> bool:
    black, white = values == 0, values == values.max()
    inner = ~(black | white)
    by_black, by_white = ((cv2.dilate(part.view(np.uint8), BLOCK) & inner).sum() for part in (black, white))
    return bool(by_white > by_black and inner.mean() < 0.5)


def survey(path: Path) -> Survey:
    pixels, lossy = read_stored(path)
    dtype, floating = pixels.dtype, pixels.dtype.kind == "f"
    pixels = pixels.astype(np.uint8) if pixels.dtype == bool else pixels
    levels = brightness(pixels)
    values = levels if lossy else values_of(pixels)
    counts = _count(values)
    soft = len(counts) > 1 and lossy
    if len(counts) > 2 and not soft:
        soft = len(counts) > MOST_LABELS or not _is_crisp(counts, _flat_counts(values, 0))
    tones, like_photo = set(counts), False
    if soft:
        counts = counts if values is levels else _count(levels)
        flat = _flat_counts(levels, 4 if lossy else 0)
        for white in (1, 255):  # resampling floats rings past both tones
            if floating and white in flat and -white / 2 < min(counts) <= max(counts) < 1.5 * white:
                counts = {value: count for value, count in counts.items() if 0 <= value <= white}
        low, peak = min(counts), max(counts)
        least = max(SMALLEST_TONE * levels.size, 16)
        tones = {low, peak} | {
            value for value, n in flat.items() if n >= max(least, counts.get(value, np.inf) / 2)
        }
        middle = [count for value, count in counts.items() if 0.1 * peak < value < 0.9 * peak]
        like_photo = 2 * sum(middle) > levels.size and len(middle) > 2 * MAX_LABEL
    outermost = np.concatenate([levels[0], levels[-1], levels[:, 0], levels[:, -1]])
    found = np.array(list(counts))
    return Survey(
        path,
        levels.shape,
        found[[0, -1]] if len(found) > MOST_LABELS else found,
        frozenset(tones),
        soft,
        lossy,
        dtype,
        float(np.quantile(outermost, 0.1)),
        like_photo,
        pixels.ndim == 3,
        soft and _has_many_hues(pixels),
        not soft and len(counts) > 2 and max(counts) in WHITES and _is_outlined(values),
    )
