"""Size-keeping convolutions, by torch's own functions."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from owinca_kernels.spectral.reference import gelu_gate


def joined(parts: Sequence[Tensor], priors: Tensor | None = None, repeats: int = 1) -> Tensor:
    """The parts side by side, followed by each channel of `priors` that many times."""
    if priors is not None:
        parts = [*parts, *(prior.expand(-1, repeats, -1, -1) for prior in priors.split(1, 1))]
    return torch.cat(list(parts), 1) if len(parts) > 1 else parts[0]


def grouped_conv(x: Tensor, weight: Tensor, gated: bool = False) -> Tensor:
    out = F.conv2d(x, weight.to(x.dtype), padding=weight.shape[2] // 2, groups=x.shape[1] // weight.shape[1])
    return gelu_gate(out) if gated else out


def paired_conv(x: Tensor, small: Tensor, large: Tensor) -> Tensor:
    return torch.cat([grouped_conv(x, small), grouped_conv(x, large)], 1)
