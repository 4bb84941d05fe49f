"""Random changes to an image and its mask, on uint8 arrays. All chance comes from the generator passed in."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch

from owinca_train.data.cache import Cache, Sample
from owinca_train.data.settings import Augmentation

MAX_DEGREES = 15
LUMA = np.array([0.299, 0.587, 0.114])


def make_sample(pairs: Cache, index: int, how: Augmentation, rng: np.random.Generator) -> Sample:
    """Pair `index`, augmented, at the cache's size. Resizing leaves the mask's edge soft."""
    height, width = shape = pairs.shape
    if rng.random() < how.mosaic:
        chosen = rng.permutation([index, *rng.integers(len(pairs), size=3)])
        sample = _mosaic([pairs[i] for i in chosen], shape, how, rng)
    else:
        sample = _tile(pairs[index], shape, how, rng)
    if rng.random() < how.rotate:
        centre = (width - 1) / 2, (height - 1) / 2
        turn = cv2.getRotationMatrix2D(centre, rng.uniform(-MAX_DEGREES, MAX_DEGREES), 1)
        sample = tuple(cv2.warpAffine(array, turn, (width, height)) for array in sample)
    if how.color_jitter:
        sample = (_jitter(sample[0], how.color_jitter, rng), *sample[1:])
    return sample


def _tile(pair: Sample, shape: tuple[int, int], how: Augmentation, rng: np.random.Generator) -> Sample:
    window = tuple(_span(length, how.crop, rng) for length in pair[1].shape) if how.crop else ()
    sample = tuple(_rescale(array[window], shape) for array in pair)
    for axis, enabled in enumerate((how.vflip, how.hflip)):
        if enabled and rng.random() < 0.5:
            sample = tuple(cv2.flip(array, axis) for array in sample)
    return sample


def _rescale(array: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Within one level of `images.resize`, which must work without torch, and several times faster."""
    if array.shape[:2] == shape:
        return array
    planes = torch.from_numpy(np.ascontiguousarray(array)).view(1, *array.shape[:2], -1).permute(0, 3, 1, 2)
    planes = torch.nn.functional.interpolate(planes, shape, mode="bilinear", antialias=True)
    return planes.permute(0, 2, 3, 1).reshape(*shape, *array.shape[2:]).numpy()


def _span(length: int, crop: float, rng: np.random.Generator) -> slice:
    cut = rng.integers(int(length * crop) + 1)
    start = rng.integers(cut + 1)
    return slice(start, start + length - cut)


def _mosaic(
    pairs: Sequence[Sample], shape: tuple[int, int], how: Augmentation, rng: np.random.Generator
) -> Sample:
    sample = tuple(np.empty((*shape, *array.shape[2:]), np.uint8) for array in pairs[0])
    y, x = (rng.integers(side // 4, side - side // 4 + 1) for side in shape)
    corners = [
        (rows, columns) for rows in (slice(y), slice(y, None)) for columns in (slice(x), slice(x, None))
    ]
    for pair, corner in zip(pairs, corners, strict=True):
        for array, tile in zip(sample, _tile(pair, sample[1][corner].shape, how, rng), strict=True):
            array[corner] = tile
    return sample


def _jitter(image: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    """All three changes are linear in the colour, so one 3 × 4 matrix applies them."""
    brightness, contrast, saturation = rng.uniform(1 - strength, 1 + strength, 3)
    mix = contrast * (saturation * np.eye(3) + (1 - saturation) * LUMA)
    grey = (1 - contrast) * (LUMA @ cv2.mean(image)[:3])
    return cv2.transform(image, brightness * np.column_stack([mix, np.full(3, grey)]))
