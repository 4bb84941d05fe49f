"""Bounding boxes, which keep the per-pixel work near the object."""

import cv2
import numpy as np


def find_bounding_box(region: np.ndarray, margin: int = 0) -> tuple[slice, slice]:
    """Return the slices that cover the true pixels of `region`, plus `margin` pixels on each side."""
    left, top, width, height = cv2.boundingRect(region.view(np.uint8))
    return slice(max(top - margin, 0), top + height + margin), slice(
        max(left - margin, 0), left + width + margin
    )
