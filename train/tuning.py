"""When and how the commands autotune."""

from functools import partial

import torch

from owinca_kernels.tuning.progress import Progress
from owinca_train.progress import progress


def should_autotune(device: torch.device) -> bool:
    """On a CPU, backends that depend on timings would keep a resumed run from being bit-exact."""
    return device.type == "cuda"


def create_progress(shown: bool = True) -> Progress:
    return partial(progress, shown=shown, unit="")
