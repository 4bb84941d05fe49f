"""The scores in Table 1 of each paper."""

import re

IMAGES = {"CAMO": 250, "COD10K": 2026, "NC4K": 4121}

# FSEL's "average F" and E are the adaptive measures. OWinCANet's paper does not say which E it gives: it
# stands under the mean, which is what the SINet-V2 row of its table holds.
FSEL_KEYS = ("mae", "max_f", "adaptive_f", "weighted_f", "s_measure", "adaptive_e")
OWINCANET_KEYS = ("s_measure", "mean_e", "weighted_f", "mae")

ROWS: dict[str, tuple[tuple[str, ...], dict[str, tuple[float, ...]]]] = {
    "OWinCANet paper": (
        OWINCANET_KEYS,
        {
            "CAMO": (0.879, 0.946, 0.860, 0.038),
            "COD10K": (0.875, 0.947, 0.818, 0.019),
            "NC4K": (0.889, 0.947, 0.864, 0.028),
        },
    ),
    "FSEL paper, ResNet-50": (
        FSEL_KEYS,
        {
            "CAMO": (0.067, 0.833, 0.799, 0.758, 0.821, 0.893),
            "COD10K": (0.031, 0.802, 0.743, 0.728, 0.830, 0.898),
            "NC4K": (0.042, 0.855, 0.818, 0.792, 0.854, 0.914),
        },
    ),
    "FSEL paper, Res2Net": (
        FSEL_KEYS,
        {
            "CAMO": (0.065, 0.844, 0.803, 0.771, 0.831, 0.895),
            "COD10K": (0.030, 0.803, 0.739, 0.731, 0.837, 0.899),
            "NC4K": (0.042, 0.858, 0.821, 0.798, 0.860, 0.915),
        },
    ),
    "FSEL paper, PVTv2": (
        FSEL_KEYS,
        {
            "CAMO": (0.040, 0.891, 0.864, 0.851, 0.885, 0.942),
            "COD10K": (0.021, 0.853, 0.796, 0.800, 0.873, 0.928),
            "NC4K": (0.030, 0.895, 0.864, 0.853, 0.892, 0.941),
        },
    ),
}


def published(name: str, images: int) -> dict[str, dict[str, float]]:
    """The papers' rows for a set with a standard name and all of its images; none for any other."""
    words = re.split(r"[^A-Z0-9]+", name.upper())
    return {
        label: dict(zip(keys, rows[standard], strict=True))
        for standard, count in IMAGES.items()
        if standard in words and images == count
        for label, (keys, rows) in ROWS.items()
    }
