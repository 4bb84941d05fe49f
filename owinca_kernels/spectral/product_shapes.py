"""Which calls take their transforms as matrix products, and what those keep. It needs no Triton."""

from typing import NamedTuple

import torch
from torch import Tensor

from owinca_kernels.gpu.table import architecture
from owinca_kernels.spectral.gate import empty_signs

MAX_SIDE = 128


class Saved(NamedTuple):
    basis: Tensor  # [2 axes, cosine and sine, frequency, position], zero past the map
    rounded_basis: Tensor  # the same in float16
    squeezed: Tensor
    statistics: Tensor
    gates: Tensor
    spectrum: Tensor  # in float16, of each plane over its peak
    peaks: Tensor
    signs: Tensor


def fits(dtype: torch.dtype, device: torch.device, *sides: int) -> bool:
    """sm_75 and AMD's cards have too little shared memory for a plane."""
    if dtype not in (torch.float16, torch.bfloat16) or any(side > MAX_SIDE for side in sides):
        return False
    card = architecture(device)
    return card.startswith("sm_") and card != "sm_75"


def pitch(width: int) -> int:
    """The row length of a half plane, padded for 16-byte loads."""
    return (width // 2 + 8) // 8 * 8


def empty_saved(x: Tensor, hidden: int, for_filter_backward: bool) -> Saved:
    batch, channels, height, width = x.shape
    planes, length = batch * channels if for_filter_backward else 0, height * pitch(width)
    return Saved(
        x.new_empty(2, 2, MAX_SIDE, MAX_SIDE, dtype=torch.float32),
        x.new_empty(2, 2, MAX_SIDE, MAX_SIDE, dtype=torch.float16),
        x.new_empty(batch, hidden, length, dtype=torch.float32),
        x.new_empty(2, hidden, dtype=torch.float32),
        x.new_empty(batch, channels, length, dtype=torch.float16),
        x.new_empty(planes, 2, length, dtype=torch.float16),
        x.new_empty(planes, dtype=torch.float32),
        empty_signs(x, for_filter_backward),
    )
