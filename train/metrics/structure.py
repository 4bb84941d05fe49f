"""Fan et al., "Structure-measure: A New Way to Evaluate Foreground Maps", ICCV 2017."""

from collections.abc import Sequence
from itertools import product

import cv2
import numpy as np

from owinca_train.metrics.histogram import BACKGROUND, EPSILON, OBJECT, Histogram, compute_moments

CLASS_VALUES = np.array([0.0, 1.0])  # of BACKGROUND and OBJECT


def split_at_centroid(target: np.ndarray) -> list[tuple[slice, ...]]:
    """Return the four quadrants. The centroid's row and column belong to the top left one."""
    halves = []
    for summed_axis in (1, 0):
        sums = cv2.reduce(target.view(np.uint8), summed_axis, cv2.REDUCE_SUM, dtype=cv2.CV_32S).ravel()
        split_index = round(sums @ np.arange(len(sums)) / max(sums.sum(), 1)) + 1
        halves.append((slice(split_index), slice(split_index, None)))
    return list(product(*halves))


def _compute_object_similarity(values: np.ndarray, counts: np.ndarray) -> float:
    mean, variance = compute_moments(values, counts)
    return 2 * mean / (mean**2 + 1 + np.sqrt(variance))


def _compute_ssim(quadrant: Histogram) -> float:
    probabilities, counts = quadrant
    area, level_counts, class_counts = counts.sum(), counts.sum(0), counts.sum(1)
    if not class_counts.all():
        # The covariance is 0, so the score is 1 if the prediction's variance is 0 too, and otherwise 0.
        values = probabilities[level_counts > 0]
        if values[0] != values[-1]:
            return 0.0
        # PySODMetrics finds a nonzero variance if rounding makes the mean of a constant inexact.
        return float(values[0] in (0, 1) or np.full(area, values[0]).mean() == values[0])
    prediction_mean, prediction_variance = compute_moments(probabilities, level_counts)
    target_mean, target_variance = compute_moments(CLASS_VALUES, class_counts)
    covariance = (CLASS_VALUES - target_mean) @ counts @ (probabilities - prediction_mean) / (area - 1)
    denominator = (prediction_mean**2 + target_mean**2) * (prediction_variance + target_variance)
    return 4 * prediction_mean * target_mean * covariance / (denominator + EPSILON)


def compute_s_measure(histogram: Histogram, quadrants: Sequence[Histogram]) -> float:
    """Average the object-aware and the region-aware similarity, each weighted by area."""
    probabilities, counts = histogram
    class_areas = counts.sum(1)
    if not class_areas.all():
        return 1 - histogram.compute_mae()
    object_term = class_areas[OBJECT] * _compute_object_similarity(probabilities, counts[OBJECT])
    object_term += class_areas[BACKGROUND] * _compute_object_similarity(1 - probabilities, counts[BACKGROUND])
    # An object centred on the last row or column leaves a quadrant empty.
    region_term = sum(
        area * _compute_ssim(quadrant) for quadrant in quadrants if (area := quadrant.counts.sum())
    )
    return max(0.0, (object_term + region_term) / (2 * class_areas.sum()))
