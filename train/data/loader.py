"""Training batches as a function of the seed and the step alone.

So a resumed run needs no loader state, and neither the number of threads nor of processes changes a sample.
"""

import itertools
import math
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from owinca_train.data.augment import make_sample
from owinca_train.data.cache import Cache, Sample
from owinca_train.data.settings import Augmentation
from owinca_train.streams import map_ahead, prefetch

STEPS_AHEAD = 2
CPU = torch.device("cpu")


class MicroBatch(NamedTuple):
    tensors: tuple[torch.Tensor, ...]  # uint8 images [B, H, W, 3] and masks [B, H, W], and perhaps void
    seed: int  # for the model's own randomness, such as dropout


def split_batch(batch_size: int, micro_batch_size: int | None, processes: int) -> list[list[range]]:
    """For each process, its micro-batches as places in the batch: equally many, and nearly equal in size."""
    each = math.ceil(batch_size / processes / (micro_batch_size or batch_size))
    each = min(each, batch_size // processes)  # none may be empty
    edges = [batch_size * part // (each * processes) for part in range(each * processes + 1)]
    parts = [range(start, end) for start, end in itertools.pairwise(edges)]
    return [parts[rank * each : (rank + 1) * each] for rank in range(processes)]


@dataclass(frozen=True)
class Loader:
    """An epoch's last batch is filled from its first, so every batch is whole and every image is seen."""

    pairs: Cache
    augmentation: Augmentation
    batch_size: int
    share: list[range]  # this process's micro-batches
    seed: int
    threads: int
    device: torch.device = CPU  # batches for a GPU are pinned, so that copying them does not block

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.pairs) / self.batch_size)

    def steps(self, start: int, stop: int) -> Generator[list[MicroBatch], None, None]:
        """This process's micro-batches for each step. Steps are counted across epochs."""
        # Decoding and resizing release the GIL. Unlike worker processes, threads need no shared memory,
        # and they outlive the Ctrl-C or SIGTERM that asks for a last checkpoint.
        with ThreadPoolExecutor(self.threads) as pool, ThreadPoolExecutor(1) as stacker:
            samples = map_ahead(pool, self._sample, self._draws(start, stop), 2 * self.threads)
            steps = ([self._stack(samples, step, part) for part in self.share] for step in range(start, stop))
            yield from prefetch(stacker, steps, STEPS_AHEAD)

    def _stack(self, samples: Iterator[Sample], step: int, part: range) -> MicroBatch:
        tensors = []
        for arrays in zip(*itertools.islice(samples, len(part)), strict=True):
            with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
                shape, pinned = (len(part), *arrays[0].shape), self.device.type == "cuda"
                tensors.append(torch.empty(shape, dtype=torch.uint8, pin_memory=pinned))
            np.stack(arrays, out=tensors[-1].numpy())
        return MicroBatch(tuple(tensors), int(self._random(2, step, part.start).integers(2**63)))

    def _draws(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        for epoch, steps in itertools.groupby(range(start, stop), lambda step: step // self.steps_per_epoch):
            order = self._random(0, epoch).permutation(len(self.pairs))
            for step, place in itertools.product(steps, itertools.chain(*self.share)):
                position = step % self.steps_per_epoch * self.batch_size + place
                yield int(order[position % len(order)]), step, place

    def _sample(self, draw: tuple[int, int, int]) -> Sample:
        index, step, place = draw
        return make_sample(self.pairs, index, self.augmentation, self._random(1, step, place))

    def _random(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=stream))
