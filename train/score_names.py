"""The scores' names, apart from their code so that `--help` loads no library to list them."""

from typing import Literal, get_args

Score = Literal[
    "mae",
    "s_measure",
    "weighted_f",
    "adaptive_e",
    "mean_e",
    "max_e",
    "adaptive_f",
    "mean_f",
    "max_f",
    "dice",
    "iou",
    "mean_dice",
    "boundary_iou",
    "ms_iou",
]
KEYS: tuple[str, ...] = get_args(Score)
LOWER_IS_BETTER = {"mae"}
