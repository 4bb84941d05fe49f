"""Decoded pairs, shrunk to what training can use, and kept in memory up to a budget."""

import math
import threading
from collections.abc import Sequence

import numpy as np
from PIL import Image

from owinca_models.config import Size, shape_of
from owinca_train.data.pairs import Pair
from owinca_train.images import resize
from owinca_train.masks.files import OBJECT, VOID

Sample = tuple[np.ndarray, ...]  # the image [H, W, 3], its object [H, W] and, in a set that has any, its void


class Cache:
    """cache[index] is the same whether it was kept or read again, so the budget never changes a sample.

    Nothing is evicted: under shuffling, no choice of what to keep does better than the first to come.
    """

    def __init__(
        self, pairs: Sequence[Pair], size: Size, crop: float, budget: float, void: bool = False
    ) -> None:
        self.void = void
        self.pairs, self.shape, self.crop, self.room = pairs, shape_of(size), crop, budget
        self._kept: dict[int, Sample] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> Sample:
        if index in self._kept:
            return self._kept[index]
        sample = self._read(self.pairs[index])
        weight = sum(array.nbytes for array in sample)
        with self._lock:
            if index not in self._kept and weight <= self.room:
                self.room -= weight
                self._kept[index] = sample
        return sample

    def _read(self, pair: Pair) -> Sample:
        image, mask = pair.read_image(), pair.read_mask()
        rows, columns = (math.ceil(side / (1 - self.crop)) for side in self.shape)  # enough for any crop
        height, width = shape = min(image.shape[0], rows), min(image.shape[1], columns)
        if self.crop:  # a second resize always follows, and two bilinear ones would blur more than one
            image = np.array(Image.fromarray(image).resize((width, height), Image.Resampling.LANCZOS))
        maps = [(mask == mark) * np.uint8(255) for mark in (OBJECT, VOID)] if self.void else [mask]
        return tuple(resize(array, shape) for array in (image, *maps))
