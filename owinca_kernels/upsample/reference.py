"""Resize each map, then add. It is the torch backend too."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor


def upsample_add(x: Tensor, maps: Sequence[Tensor]) -> Tensor:
    total = x
    for other in maps:
        total = total + F.interpolate(other, x.shape[2:], mode="bilinear", align_corners=False)
    return total
