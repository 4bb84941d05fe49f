"""The field's scores, computed one image at a time so that any process can do it."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from owinca_train.metrics.boundary import boundary_scores
from owinca_train.metrics.confusion import THRESHOLDS, ConfusionCounts
from owinca_train.metrics.histogram import Histogram
from owinca_train.metrics.regions import find_bounding_box
from owinca_train.metrics.structure import compute_s_measure, split_at_centroid
from owinca_train.metrics.weighted_f import compute_weighted_f
from owinca_train.score_names import KEYS


class Record(NamedTuple):
    values: dict[str, float]
    curves: dict[str, np.ndarray]  # e, f, dice, precision and recall, at the thresholds 255 down to 0


def _normalize_intensities(intensities: np.ndarray, low: float, high: float, has_object: bool) -> np.ndarray:
    """Map intensities to probabilities. `low` and `high` are the extremes of the pixels that count."""
    if not has_object:
        return intensities / (255 if high < 128 else high)
    if low == high:
        return intensities / 255
    # Dividing by 255 first changes the rounding, and so the threshold at which some intensities pass.
    return (intensities / 255 - low / 255) / (high / 255 - low / 255)


def _compute_adaptive_threshold(histogram: Histogram, levels: np.ndarray, void: np.ndarray | None) -> float:
    threshold = 2 * histogram.compute_mean()
    if (abs(histogram.probabilities - threshold) < 1e-12).any():
        # Rounding decides a tie with a level, so sum in pixel order, as PySODMetrics does.
        threshold = 2 * histogram.probabilities[levels if void is None else levels[~void]].mean()
    return min(threshold, 1.0)


def score_image(prediction: np.ndarray, mask: np.ndarray, void: np.ndarray | None = None) -> Record:
    """Both are [H, W] from 0 to 255, fastest as uint8, and `void` is true where a pixel does not count.

    The prediction is resized to the mask and stretched to the full range, unless both show no object.
    """
    if prediction.shape != mask.shape:
        prediction = cv2.resize(prediction, mask.shape[::-1], interpolation=cv2.INTER_LINEAR)
    if void is not None and void.all():
        raise ValueError(f"void covers all {void.size} pixels, so there is nothing to score")
    if void is not None and not void.any():
        void = None
    target = mask > 128 if void is None else (mask > 128) & ~void
    has_object = bool(target.any())

    # A pixel's level indexes `intensities` and `probabilities`, both in ascending order.
    intensities, levels = np.arange(256), prediction
    if prediction.dtype != np.uint8:
        intensities, inverse = np.unique(prediction, return_inverse=True)
        levels = inverse.astype(np.int32)
    counted_pixels = prediction if void is None else prediction[~void]
    low, high = counted_pixels.min(), counted_pixels.max()
    probabilities = _normalize_intensities(intensities.clip(low, high), low, high, has_object)

    quadrants = [
        Histogram.from_pixels(probabilities, levels[box], target[box], None if void is None else void[box])
        for box in split_at_centroid(target)
    ]
    histogram = Histogram(probabilities, np.sum([quadrant.counts for quadrant in quadrants], axis=0))
    sweep = ConfusionCounts.sweep_thresholds(histogram)
    adaptive_threshold = _compute_adaptive_threshold(histogram, levels, void)
    adaptive = ConfusionCounts.from_positive_levels(histogram, probabilities >= adaptive_threshold)
    binary = ConfusionCounts.from_positive_levels(histogram, probabilities > 0.5)

    # The boundary scores and the weighted F treat void as background that was predicted without error.
    predicted, frame = levels >= int((probabilities <= 0.5).sum()), np.s_[:, :]
    if void is not None:
        predicted &= ~void
        frame = find_bounding_box(~void)  # a void margin must not change their scale
    values: dict[str, float | np.ndarray] = {
        **boundary_scores(predicted[frame], target[frame]),
        "mae": histogram.compute_mae(),
        "s_measure": compute_s_measure(histogram, quadrants),
        "weighted_f": compute_weighted_f(histogram, levels, target, void),
        "adaptive_e": adaptive.compute_e_measure(),
        "adaptive_f": adaptive.compute_f_measure(),
        "dice": binary.compute_dice(),
        "iou": binary.compute_iou(),
    }
    curves = {
        "e": sweep.compute_e_measure(),
        "f": sweep.compute_f_measure(),
        "dice": sweep.compute_dice(),
        "precision": sweep.compute_precision(),
        "recall": sweep.compute_recall(),
    }
    if not has_object and high < 128:  # correctly empty: 0 / 0 is 1, and the adaptive threshold is noise
        values |= dict.fromkeys(("weighted_f", "adaptive_e", "adaptive_f", "dice", "iou"), 1.0)
        curves |= dict.fromkeys(curves.keys() - {"e"}, (int(high) < THRESHOLDS).astype(float))
    return Record({key: float(value) for key, value in values.items()}, curves)


def mean_curve(records: Sequence[Record], name: str) -> np.ndarray:
    return np.mean([record.curves[name] for record in records], axis=0)


def summarize(records: Sequence[Record]) -> dict[str, float]:
    """Means over the images. A max is that of the mean curve: one threshold serves the whole set."""
    scores = {key: np.mean([record.values[key] for record in records]) for key in records[0].values}
    for name in ("e", "f", "dice"):
        curve = mean_curve(records, name)
        scores |= {f"mean_{name}": curve.mean(), f"max_{name}": curve.max()}
    return {key: float(scores[key]) for key in KEYS}
