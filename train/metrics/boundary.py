"""Boundary IoU (Cheng et al., CVPR 2021) and Multiscale IoU (Ahmadzadeh et al., ICIP 2021)."""

import cv2
import numpy as np

from owinca_train.metrics.regions import find_bounding_box

BOUNDARY_WIDTH = 0.02  # of the image's diagonal, as in the paper of Boundary IoU
SCALE_COUNT = 10  # Multiscale IoU's cells are 1, 2, 4, ... 512 pixels wide
PREDICTED_BIT, TARGET_BIT = 1, 2


def _compute_boundary_iou(predicted: np.ndarray, target: np.ndarray) -> float:
    kernel_size = 2 * max(1, round(BOUNDARY_WIDTH * np.hypot(*target.shape))) + 1
    kernel, box = np.ones((kernel_size, kernel_size), np.uint8), find_bounding_box(predicted | target)
    predicted_band, target_band = (
        region > cv2.erode(region, kernel, borderType=cv2.BORDER_CONSTANT, borderValue=(0,))
        for region in (predicted[box], target[box])
    )
    return np.count_nonzero(predicted_band & target_band) / np.count_nonzero(predicted_band | target_band)


def _find_edges(region: np.ndarray) -> np.ndarray:
    """Return 1 where the Sobel gradient is nonzero, as uint8."""
    x_gradient, y_gradient = (
        cv2.Sobel(region, cv2.CV_16S, x_order, 1 - x_order, borderType=cv2.BORDER_CONSTANT)
        for x_order in (1, 0)
    )
    return ((x_gradient | y_gradient) != 0).view(np.uint8)


def _halve_grid(cells: np.ndarray) -> np.ndarray:
    """OR each 2 × 2 block. The grid is aligned with the bottom right corner, as in PySODMetrics."""
    cells = cv2.copyMakeBorder(cells, cells.shape[0] % 2, 0, cells.shape[1] % 2, 0, cv2.BORDER_CONSTANT)
    rows = cells[::2] | cells[1::2]
    return rows[:, ::2] | rows[:, 1::2]


def _compute_multiscale_iou(predicted: np.ndarray, target: np.ndarray) -> float:
    cells = _find_edges(predicted) * PREDICTED_BIT | _find_edges(target) * TARGET_BIT
    ratios = []
    for _ in range(SCALE_COUNT):
        shared_count = np.count_nonzero(cells == PREDICTED_BIT | TARGET_BIT)
        ratios.append((shared_count + 1) / (np.count_nonzero(cells & TARGET_BIT) + 1))
        cells = _halve_grid(cells)
    return float(np.trapezoid(ratios)) / (SCALE_COUNT - 1)


def boundary_scores(predicted: np.ndarray, target: np.ndarray) -> dict[str, float]:
    """Of two boolean maps. Multiscale IoU never counts a false outline, and Boundary IoU does."""
    if not target.any():
        return dict.fromkeys(("boundary_iou", "ms_iou"), float(not predicted.any()))
    regions = predicted.astype(np.uint8), target.astype(np.uint8)
    return {"boundary_iou": _compute_boundary_iou(*regions), "ms_iou": _compute_multiscale_iou(*regions)}
