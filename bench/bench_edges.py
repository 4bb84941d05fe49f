"""What fitting outlines to the photo gains over a plain threshold, and its time on 12 megapixels."""

import argparse
import statistics
import timeit
from pathlib import Path

import checkout  # noqa: F401
import cv2
import numpy as np

from owinca_train.deploy.edges import sharp_mask
from owinca_train.deploy.outputs import render
from owinca_train.images import read_image
from owinca_train.metrics import boundary_scores

LARGE_SIDE = 2400


def measure(photo: np.ndarray, mask: np.ndarray, truth: np.ndarray) -> list[list[float]]:
    """For the plain mask and then the fitted one: Boundary IoU, IoU, and the opaque share of the object."""
    rows, inside = [], truth > 127
    for alpha in (mask, dict(render(["cutout"], mask, photo, 0.5))["cutout"][..., 3]):
        found = alpha > 127
        overlap = (found & inside).sum() / (found | inside).sum()
        rows.append([boundary_scores(found, inside)["boundary_iou"], overlap, (alpha[inside] == 255).mean()])
    return rows


def enlarged(pictures: list[np.ndarray], size: tuple[int, ...]) -> list[np.ndarray]:
    return [cv2.resize(picture, size, interpolation=cv2.INTER_CUBIC) for picture in pictures]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("predicted", type=Path, help="the grey masks that `owinca predict` wrote for them")
    parser.add_argument("truths", type=Path, help="their true masks, as PNG files in black and white")
    options = parser.parse_args()
    cases = []
    for path in sorted(options.photos.iterdir()):
        masks = (read_image(folder / f"{path.stem}.png") for folder in (options.predicted, options.truths))
        cases.append([read_image(path), *(mask[..., 0].copy() for mask in masks)])

    for label, side in (("Own size", None), (f"Enlarged to {LARGE_SIDE} px", LARGE_SIDE)):
        results = []
        for case in cases:
            shape = case[1].shape
            size = tuple(length * (side or max(shape)) // max(shape) for length in shape[::-1])
            results.append(measure(*enlarged(case, size)))
        for name, scores in zip(("plain", "fitted"), np.mean(results, 0), strict=True):
            print("{}, {}: Boundary IoU {:.3f}, IoU {:.3f}, opaque {:.0%}".format(label, name, *scores))

    times = []
    for case in cases[:15]:
        photo, mask, _ = enlarged(case, (4000, 3000))
        times.append(timeit.timeit(lambda: sharp_mask(mask, photo), number=1))  # noqa: B023
    print(f"4000 × 3000 px: {statistics.median(times):.2f} s, and at most {max(times):.2f} s")
