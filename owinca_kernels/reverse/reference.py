"""FSEL's reverse attention, as in the paper."""

import torch
from torch import Tensor

from owinca_kernels.fourier import fft2_abs


def reverse_attention(x: Tensor, priors: Tensor) -> Tensor:
    left_out = (-torch.cat([priors, fft2_abs(priors)], 1)).sigmoid()
    return x * left_out.sum(1, keepdim=True).to(x.dtype)
