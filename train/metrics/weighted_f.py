"""The weighted F-measure of Margolin et al., "How to Evaluate Foreground Maps?", CVPR 2014."""

import math
from itertools import product

import cv2
import numpy as np

from owinca_train.metrics.histogram import BACKGROUND, OBJECT, Histogram
from owinca_train.metrics.regions import find_bounding_box

BLUR_RADIUS = 3
BLUR_KERNEL = cv2.getGaussianKernel(2 * BLUR_RADIUS + 1, sigma=5)
HALF_DISTANCE = 5  # a false positive d pixels from the object has the weight 2 - 0.5 ** (d / HALF_DISTANCE)
MAX_DISTANCE = 22 * HALF_DISTANCE  # taking the weight as 2 beyond this moves the score by less than 1e-7
DISCOUNTS = 0.5 ** (np.sqrt(np.arange(MAX_DISTANCE**2 + 1)) / HALF_DISTANCE)  # by squared distance

# The blur reads pixels up to BLUR_RADIUS * sqrt(2) from the object, so their nearest object pixel is at one
# of these (row, column) offsets. Ties go to the left and then to the top, as in SciPy's distance transform.
SEARCH_RADIUS = math.isqrt(2 * BLUR_RADIUS**2)
SEARCH_OFFSETS = [
    (row, column)
    for squared_distance, column, row in sorted(
        (row**2 + column**2, column, row)
        for row, column in product(range(-SEARCH_RADIUS, SEARCH_RADIUS + 1), repeat=2)
    )
    if squared_distance <= 2 * BLUR_RADIUS**2
]


def _extend_object_levels(levels: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Give each pixel within the blur's reach of the object the level of its nearest object pixel."""
    height, width = target.shape
    padded_levels, padded_target = (
        np.pad(np.ascontiguousarray(array), SEARCH_RADIUS) for array in (levels, target.view(np.uint8))
    )
    extended = np.zeros(target.shape, levels.dtype)
    for row, column in reversed(SEARCH_OFFSETS):  # the nearest is written last
        top, left = SEARCH_RADIUS + row, SEARCH_RADIUS + column
        window = np.s_[top : top + height, left : left + width]
        cv2.copyTo(padded_levels[window], padded_target[window], extended)
    return extended


def _sum_false_negatives(probabilities: np.ndarray, levels: np.ndarray, target: np.ndarray) -> float:
    """An object pixel's error is the lower of its own and the Gaussian mean of its neighbours' errors."""
    errors = (1 - probabilities).astype(np.float64)[_extend_object_levels(levels, target)]
    blurred = cv2.sepFilter2D(errors, -1, BLUR_KERNEL, BLUR_KERNEL, borderType=cv2.BORDER_CONSTANT)
    return np.minimum(errors, blurred, out=blurred).sum(where=target)


def _sum_proximity_discount(
    probabilities: np.ndarray, levels: np.ndarray, target: np.ndarray, ignore_mask: np.ndarray | None
) -> float:
    """Sum probability * (2 - weight) over the background."""
    distances = cv2.distanceTransform((~target).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    is_discounted = ~target & (distances < MAX_DISTANCE)
    if ignore_mask is not None:
        is_discounted &= ~ignore_mask
    # OpenCV's last bits vary between calls on the same input. Squared distances are integers, so round those.
    squared_distances = np.rint(distances[is_discounted] ** 2).astype(np.int32)
    return (probabilities.take(levels[is_discounted]) * DISCOUNTS.take(squared_distances)).sum()


def compute_weighted_f(
    histogram: Histogram, levels: np.ndarray, target: np.ndarray, ignore_mask: np.ndarray | None
) -> float:
    """Return the score with β² = 1, or 0 if `target` has no object."""
    probabilities, counts = histogram
    if not (object_area := counts[OBJECT].sum()):
        return 0.0
    box = find_bounding_box(target, BLUR_RADIUS)
    true_positives = object_area - _sum_false_negatives(probabilities, levels[box], target[box])
    box = find_bounding_box(target, MAX_DISTANCE)
    discount = _sum_proximity_discount(
        probabilities, levels[box], target[box], None if ignore_mask is None else ignore_mask[box]
    )
    false_positives = 2 * counts[BACKGROUND] @ probabilities - discount
    return 2 * true_positives / (true_positives + false_positives + object_area)
