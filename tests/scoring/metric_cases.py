"""Generated inputs of `score_image`. SHAKE-128 and integer arithmetic keep them independent of any RNG."""

import hashlib
from itertools import product
from pathlib import Path

import numpy as np

GOLDEN_PATH = Path(__file__).parent / "golden/metrics.npz"


def make_noise(shape, seed):
    digest = hashlib.shake_128(repr((shape, seed)).encode()).digest(shape[0] * shape[1])
    return np.frombuffer(digest, np.uint8).reshape(shape)


def make_cone(shape, row, column, radius):
    """Return levels that fall from 255 at (row, column) through 128 at `radius` to 0."""
    rows, columns = np.indices(shape)
    return np.clip(384 - 256 * ((rows - row) ** 2 + (columns - column) ** 2) // radius**2, 0, 255)


def make_masks(shape):
    height, width = shape
    rows, columns = np.indices(shape)
    return {
        "empty": rows < 0,
        "full": rows >= 0,
        "disc": make_cone(shape, height // 2, width // 3, max(shape) // 6 + 1) > 128,
        "last_row": rows == height - 1,
        "last_column": columns == width - 1,
        "last_pixel": (rows == height - 1) & (columns == width - 1),
        # Many background pixels are equidistant from several object pixels.
        "lattice": (rows % 6 == 1) & (columns % 4 == 1),
        "speckles": make_noise(shape, "mask") < 30,
    }


def make_predictions(shape):
    height, width = shape
    cone = make_cone(shape, height // 2 + 1, width // 3 + 2, max(shape) // 5 + 1)
    noise = make_noise(shape, "prediction")
    return {
        "zero": np.zeros(shape),
        "constant": np.full(shape, 77),
        "binary": 255 * (cone > 128),
        "smooth": cone,
        "faint": 3 + cone // 3,
        "noisy": cone // 2 + noise // 4,
        "noise": noise,
    }


def generate_inputs():
    """Yield (name, prediction, boolean mask, ignore mask or None)."""
    for shape, stride in (((1, 1), 5), ((1, 23), 5), ((19, 1), 5), ((37, 50), 1), ((300, 530), 9)):
        pairs = list(product(make_masks(shape).items(), make_predictions(shape).items()))
        for (mask_name, mask), (prediction_name, prediction) in pairs[::stride]:
            yield f"{shape[0]}x{shape[1]}-{mask_name}-{prediction_name}", prediction, mask, None

    shape = (37, 50)
    masks, predictions = make_masks(shape), make_predictions(shape)
    ignore_masks = {
        "scattered": make_noise(shape, "ignore") < 60,
        "margin": np.pad(np.zeros((30, 40), bool), ((2, 5), (7, 3)), constant_values=True),
        "object": masks["disc"],
    }
    for (name, ignore_mask), mask_name in product(ignore_masks.items(), ("empty", "full", "disc")):
        yield f"ignore_{name}-{mask_name}", predictions["noisy"], masks[mask_name], ignore_mask
    for source_shape in ((16, 16), (74, 100)):
        yield f"resized_from_{source_shape[0]}", make_predictions(source_shape)["smooth"], masks["disc"], None

    # One row of false positives, 20 to 200 px from the object: their weight approaches its limit.
    columns = np.arange(300)[None]
    for start in (120, 160, 200):
        yield f"errors_from_{start}", 255 * ((columns < 100) | (columns >= start)), columns < 100, None
    # The SSIM denominator of a one-pixel object is near machine epsilon.
    mask = make_cone((300, 530), 290, 520, 1) > 128
    yield "one_pixel_object", 255 * mask, mask, None
    # Three quadrants are constant, and rounding decides whether their variance is 0.
    mask = make_cone(shape, 10, 20, 1) > 128
    for level in (51, 77, 200):
        yield f"constant_quadrants_{level}", np.full(shape, level), mask, None
    # In exact arithmetic, twice the mean is `level`, so rounding decides the adaptive threshold.
    for level in range(70, 90):
        prediction = np.tile([0, 255, level, level, 0, 0, 0, 0, 0, 0, 0, 4 * level - 255], (7, 5))
        yield f"adaptive_tie_{level}", prediction, prediction >= level, None


def generate_cases():
    """Return the arguments of `score_image` by case name."""
    return {
        name: (prediction.astype(np.uint8), mask * np.uint8(255), ignore_mask)
        for name, prediction, mask, ignore_mask in generate_inputs()
    }
