import cv2
import numpy as np
import pytest

from owinca_train.deploy.edges import REACH, sharp_mask
from owinca_train.deploy.outputs import render


def scene(height, width, seed=0):
    """A noisy photo of a star, its true mask, and a soft, shifted, rounded guess such as a model gives."""
    angles = np.linspace(0, 2 * np.pi, 14, endpoint=False)
    radii = min(height, width) * np.resize([0.35, 0.28], 14)
    corners = np.column_stack([width / 2 + radii * np.cos(angles), height / 2 + radii * np.sin(angles)])
    truth = cv2.fillPoly(np.zeros((height, width), np.uint8), [corners.astype(np.int32)], 1) > 0
    noise = np.random.default_rng(seed).integers(-12, 13, (height, width, 3))
    photo = (np.where(truth[..., None], (150, 110, 70), (90, 130, 80)) + noise).astype(np.uint8)
    shift = max(height, width) // 150
    guess = cv2.blur(np.roll(truth, shift, 1) * np.uint8(230) + 12, (6 * shift, 6 * shift))
    return photo, truth, guess


@pytest.mark.parametrize("shape", [(300, 400), (1601, 1203)])
def test_the_outline_lands_on_the_photos_edge_and_the_cutout_is_solid(shape):
    photo, truth, guess = scene(*shape)
    pictures = dict(render(["mask", "binary", "cutout"], guess, photo, 0.5))
    assert pictures["mask"] is guess
    assert np.count_nonzero((pictures["binary"] > 0) != truth) < np.count_nonzero((guess > 127) != truth) / 20
    alpha = pictures["cutout"][..., 3]
    assert (alpha[truth] == 255).mean() > 0.96
    assert (alpha[~truth] == 0).mean() > 0.98
    assert np.array_equal(sharp_mask(guess, photo), pictures["binary"])


@pytest.mark.parametrize("shape", [(300, 400), (900, 1200)])
def test_where_the_photo_shows_no_edge_small_objects_stay_and_the_outline_keeps_its_reach(shape):
    photo = np.random.default_rng(0).integers(100, 130, (*shape, 3), np.uint8)
    unit, mask = shape[1] // 400, np.zeros(shape, np.uint8)
    cv2.circle(mask, (200 * unit, 150 * unit), 60 * unit, 255, -1)
    cv2.circle(mask, (40 * unit, 40 * unit), 3 * unit, 255, -1)
    found = sharp_mask(mask, photo)
    assert found[40 * unit, 40 * unit]
    depth = sum(cv2.distanceTransform(side, cv2.DIST_L2, cv2.DIST_MASK_PRECISE) for side in (mask, ~mask))
    assert depth[found != mask].max(initial=0) <= REACH * shape[1] + 2 * unit


@pytest.mark.parametrize("shape", [(1, 1), (1, 2), (2, 3), (1, 700), (3000, 2), (40, 50), (513, 513)])
def test_any_size_and_any_mask_gives_black_and_white(shape):
    random = np.random.default_rng(0)
    photo, speck = random.integers(0, 256, (*shape, 3), np.uint8), np.zeros(shape, np.uint8)
    speck[0, 0] = 255
    for mask in (speck, ~speck, photo[..., 0]):
        for shown in (photo, 0 * photo):
            found = sharp_mask(mask, shown)
            assert (found.shape, found.dtype) == (shape, np.uint8)
            assert np.isin(found, (0, 255)).all()
    for level, expected in ((100, 0), (200, 255)):
        assert (sharp_mask(np.full(shape, level, np.uint8), photo) == expected).all()
