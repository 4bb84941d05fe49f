"""The joint histogram of predicted level and true class, from which most scores follow."""

from typing import NamedTuple, Self

import numpy as np

EPSILON = np.finfo(np.float64).eps  # added to denominators; it affects the scores of very small objects
BACKGROUND, OBJECT = 0, 1


class Histogram(NamedTuple):
    probabilities: np.ndarray  # [L], the predicted probability of each level
    counts: np.ndarray  # [2, L], the BACKGROUND and OBJECT pixels at each level

    @classmethod
    def from_pixels(
        cls, probabilities: np.ndarray, levels: np.ndarray, target: np.ndarray, ignore_mask: np.ndarray | None
    ) -> Self:
        """`target` must be false wherever `ignore_mask` is true."""
        level_count = len(probabilities)
        counts = np.zeros((2, level_count), np.int64)
        counts[OBJECT] = np.bincount(levels[target], minlength=level_count)
        counts[BACKGROUND] = np.bincount(levels.ravel(), minlength=level_count) - counts[OBJECT]
        if ignore_mask is not None:
            counts[BACKGROUND] -= np.bincount(levels[ignore_mask], minlength=level_count)
        return cls(probabilities, counts)

    def compute_mean(self) -> float:
        return compute_moments(self.probabilities, self.counts.sum(0))[0]

    def compute_mae(self) -> float:
        errors = np.stack([self.probabilities, 1 - self.probabilities])
        return (errors * self.counts).sum() / self.counts.sum()


def compute_moments(values: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """Return the mean and sample variance of `values`, each repeated `counts` times."""
    total = counts.sum()
    mean = counts @ values / total
    return mean, counts @ (values - mean) ** 2 / max(total - 1, 1)
