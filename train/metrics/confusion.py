"""The scores of a thresholded prediction, as functions of its confusion matrix."""

from typing import NamedTuple, Self

import numpy as np

from owinca_train.metrics.histogram import EPSILON, Histogram

THRESHOLDS = np.arange(255, -1, -1)
F_BETA_SQUARED = 0.3


def _divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """The numerator is 0 wherever the denominator is."""
    return numerator / np.where(denominator, denominator, 1)


class ConfusionCounts(NamedTuple):
    """The first two fields are scalars, or have one element for each of THRESHOLDS."""

    false_positives: np.ndarray
    true_positives: np.ndarray
    background_area: int
    object_area: int

    @classmethod
    def from_positive_levels(cls, histogram: Histogram, is_positive: np.ndarray) -> Self:
        return cls(*histogram.counts @ is_positive, *histogram.counts.sum(1))

    @classmethod
    def sweep_thresholds(cls, histogram: Histogram) -> Self:
        """A pixel is positive at the thresholds up to 255 times its probability."""
        first_index = 255 - (histogram.probabilities * 255).astype(int)
        false_positives, true_positives = (
            np.bincount(first_index, row, len(THRESHOLDS)).cumsum() for row in histogram.counts
        )
        return cls(false_positives, true_positives, *histogram.counts.sum(1))

    @property
    def positives(self) -> np.ndarray:
        return self.true_positives + self.false_positives

    def compute_precision(self) -> np.ndarray:
        return _divide_or_zero(self.true_positives, self.positives)

    def compute_recall(self) -> np.ndarray:
        return self.true_positives / max(self.object_area, 1)

    def compute_f_measure(self, beta_squared: float = F_BETA_SQUARED) -> np.ndarray:
        denominator = beta_squared * self.object_area + self.positives
        return _divide_or_zero((1 + beta_squared) * self.true_positives, denominator)

    def compute_dice(self) -> np.ndarray:
        return self.compute_f_measure(beta_squared=1)

    def compute_iou(self) -> np.ndarray:
        return _divide_or_zero(self.true_positives, self.object_area + self.false_positives)

    def compute_e_measure(self) -> np.ndarray:
        """Fan et al., "Enhanced-alignment Measure for Binary Foreground Map Evaluation", IJCAI 2018."""
        area = self.background_area + self.object_area
        # By [target][prediction]. All pixels of one cell have the same alignment.
        matrix = [
            [self.background_area - self.false_positives, self.false_positives],
            [self.object_area - self.true_positives, self.true_positives],
        ]
        if self.background_area and self.object_area:
            total = np.zeros(np.shape(self.positives))
            for target, prediction in np.ndindex(2, 2):
                target_bias, prediction_bias = (
                    target - self.object_area / area,
                    prediction - self.positives / area,
                )
                alignment = (
                    2 * target_bias * prediction_bias / (target_bias**2 + prediction_bias**2 + EPSILON)
                )
                total += matrix[target][prediction] * (1 + alignment) ** 2 / 4
        else:  # a constant target has no bias to align with, so the correct pixels count
            total = matrix[0][0] + matrix[1][1]
        return total / (area - 1 + EPSILON)  # the field's published scores divide by area - 1, not area
