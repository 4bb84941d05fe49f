"""Every score against its paper's equations, written out independently of our code."""

import os
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from owinca_train.metrics import KEYS, boundary_scores, score_image, summarize

EXAMPLES = os.environ.get("METRIC_EXAMPLES")  # PySODMetrics' three example pairs, in pred/ and gt/


def windows(x, radius):
    return sliding_window_view(np.pad(x, radius), (2 * radius + 1,) * 2)


def structure(p, g):
    def likeness(x):
        return 2 * x.mean() / (x.mean() ** 2 + 1 + x.std(ddof=1))

    def ssim(x, y):
        (xx, xy), (_, yy) = np.cov(x.ravel(), y.ravel())
        return 4 * x.mean() * y.mean() * xy / ((x.mean() ** 2 + y.mean() ** 2) * (xx + yy))

    row, column = np.argwhere(g).mean(0).round().astype(int) + 1
    parts = product((np.s_[:row], np.s_[row:]), (np.s_[:column], np.s_[column:]))
    regions = sum(ssim(p[part], g[part]) * g[part].size / g.size for part in parts)
    return (g.mean() * likeness(p[g]) + (1 - g.mean()) * likeness(1 - p[~g]) + regions) / 2


def weighted_f(p, g):
    error = abs(p - g)
    distances = np.linalg.norm(np.moveaxis(np.indices(g.shape), 0, 2)[:, :, None] - np.argwhere(g), axis=3)
    bell = np.exp(-((np.indices((7, 7)) - 3) ** 2).sum(0) / 50)
    spread = (windows(error[g][distances.argmin(2)], 3) * bell).sum((2, 3)) / bell.sum()
    hit = (1 - np.minimum(error, spread))[g].sum()
    false = (error * (2 - 0.5 ** (distances.min(2) / 5)))[~g].sum()
    return 2 * hit / (hit + false + g.sum())


def alignment(b, g):
    x, y = b - b.mean(), g - g.mean()
    return ((1 + 2 * x * y / (x**2 + y**2)) ** 2 / 4).sum() / (g.size - 1)


def f_measure(b, g):
    return 1.3 * (b & g).sum() / (0.3 * g.sum() + b.sum())


def dice(b, g):
    return 2 * (b & g).sum() / (b.sum() + g.sum())


def iou(b, g):
    return (b & g).sum() / (b | g).sum()


def rim(b):
    return b & ~windows(b, 2).all((2, 3))  # 2% of a diagonal of 80 pixels


def multiscale_iou(b, g):
    def cells(x, side):
        sobel = np.outer([1, 2, 1], [-1, 0, 1])
        edge = np.hypot(*((windows(x, 1) * kernel).sum((2, 3)) for kernel in (sobel, sobel.T))) > 0
        return set(map(tuple, np.argwhere(edge[::-1, ::-1]) // side))

    shares = [(len(cells(b, 2**n) & cells(g, 2**n)) + 1) / (len(cells(g, 2**n)) + 1) for n in range(10)]
    return (sum(shares) - (shares[0] + shares[-1]) / 2) / 9


def test_every_score_follows_its_definition():
    g = np.zeros((48, 64), bool)
    g[10:29, 20:45] = True
    y, x = np.indices(g.shape)
    levels = np.clip(420 - 26 * np.hypot(y - 21, (x - 30) / 1.3) + x * y % 23, 0, 255).astype(np.uint8)
    p = levels / 255
    adaptive, half = p >= 2 * p.mean(), p > 0.5
    e, f, d = (np.array([of(levels >= t, g) for t in range(256)]) for of in (alignment, f_measure, dice))
    expected = {
        **{"mae": abs(p - g).mean(), "s_measure": structure(p, g), "weighted_f": weighted_f(p, g)},
        **{"adaptive_e": alignment(adaptive, g), "mean_e": e.mean(), "max_e": e.max()},
        **{"adaptive_f": f_measure(adaptive, g), "mean_f": f.mean(), "max_f": f.max()},
        **{"dice": dice(half, g), "iou": iou(half, g), "mean_dice": d.mean()},
        **{"boundary_iou": iou(rim(half), rim(g)), "ms_iou": multiscale_iou(half, g)},
    }
    assert summarize([score_image(levels, g * np.uint8(255))]) == pytest.approx(expected, abs=1e-6)


def test_noise_has_a_high_multiscale_iou_and_a_low_boundary_iou():
    truth = np.hypot(*np.indices((90, 130)) - 30) < 40
    noise = np.random.default_rng(0).random(truth.shape) < 0.5
    found = boundary_scores(noise, truth)
    assert found["ms_iou"] == pytest.approx(multiscale_iou(noise, truth))
    assert found["ms_iou"] > 0.95
    assert found["boundary_iou"] < 0.1


@pytest.mark.skipif(not EXAMPLES, reason="set METRIC_EXAMPLES")
def test_published_scores_are_reproduced():
    expected = (0.037056, 0.902976, 0.557981, 0.940876, 0.956626, 0.966954, 0.581675, 0.577051, 0.588678)
    pairs = zip(*(sorted(Path(EXAMPLES, kind).iterdir()) for kind in ("pred", "gt")), strict=True)
    found = summarize([score_image(*(np.array(Image.open(x).convert("L")) for x in pair)) for pair in pairs])
    assert [found[key] for key in KEYS[:9]] == pytest.approx(expected, abs=1e-5)
