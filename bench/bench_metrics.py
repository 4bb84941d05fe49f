"""Times `score_image` on one thread, beside PySODMetrics' five measures where that library is installed."""

import argparse
import statistics
import time
import tracemalloc
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from itertools import product

import checkout  # noqa: F401
import cv2
import numpy as np

from owinca_train.allocator import keep_freed_memory
from owinca_train.metrics import score_image

SIZES = ((352, 352), (1024, 768), (4000, 3000))
OBJECT_FRACTIONS = (0.01, 0.15, 0.5)
Scorer = Callable[[np.ndarray, np.ndarray], object]


def score_with_pysodmetrics(prediction: np.ndarray, mask: np.ndarray) -> None:
    """MAE, S, E, F and weighted F. The inputs are normalised once for all five, which is its fastest use."""
    import py_sod_metrics as sod

    inputs = sod.utils.prepare_data(prediction, mask)
    with warnings.catch_warnings(action="ignore"):  # Fmeasure is deprecated
        for measure in (sod.MAE, sod.Smeasure, sod.Emeasure, sod.Fmeasure, sod.WeightedFmeasure):
            measure().step(*inputs, normalize=False)


def make_pair(width: int, height: int, object_fraction: float, noisy: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return a shifted, blurred prediction and its mask, a five-lobed object."""
    x, y = np.meshgrid(np.linspace(-0.5, 0.5, width), np.linspace(-0.5, 0.5, height))
    radius = np.sqrt(object_fraction / np.pi) * (1 + 0.25 * np.sin(5 * np.arctan2(y, x)))
    mask = (np.hypot(x, y) < radius) * np.uint8(255)
    prediction = cv2.blur(np.roll(mask, width // 50, axis=1), (width // 30,) * 2)
    if noisy:
        prediction = prediction // 3 + np.random.default_rng(0).integers(171, size=mask.shape, dtype=np.uint8)
    return prediction, mask


def measure_cpu_seconds(scorer: Scorer, pair: tuple[np.ndarray, np.ndarray]) -> float:
    start = time.process_time()
    scorer(*pair)
    return time.process_time() - start


def measure_peak_bytes(pair: tuple[np.ndarray, np.ndarray]) -> int:
    tracemalloc.start()
    score_image(*pair)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="alternating runs of each implementation")
    parser.add_argument("--size", type=int, nargs=2, metavar=("WIDTH", "HEIGHT"), help="time only this size")
    parser.add_argument("--default-allocator", action="store_true", help="let glibc return freed memory")
    options = parser.parse_args()
    if not options.default_allocator:
        keep_freed_memory()
    cv2.setNumThreads(1)
    scorers: list[Scorer] = [score_image, *([score_with_pysodmetrics] if find_spec("py_sod_metrics") else [])]

    print(
        "| Size | Object | Prediction | Peak bytes a pixel | `score_image`, ms | PySODMetrics, ms | Ratio |"
    )
    print("|---|---|---|---|---|---|---|")
    sizes = [options.size] if options.size else SIZES
    for (width, height), fraction, noisy in product(sizes, OBJECT_FRACTIONS, (False, True)):
        pair = make_pair(width, height, fraction, noisy)
        rounds = [[measure_cpu_seconds(scorer, pair) for scorer in scorers] for _ in range(options.rounds)]
        cells = [f"{width} × {height}", f"{fraction:.0%}", "noisy" if noisy else "smooth"]
        cells.append(f"{measure_peak_bytes(pair) / (width * height):.0f}")
        cells += [f"{1000 * seconds:.1f}" for seconds in np.median(rounds, axis=0)]
        if len(scorers) > 1:
            cells.append(f"{statistics.median(baseline / ours for ours, baseline in rounds):.1f}x")
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
