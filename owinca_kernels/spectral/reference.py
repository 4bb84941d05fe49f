"""The gated spectrum, as in the paper. `gate` maps a real [B, C, H, W] plane to factors of that shape."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Gate = Callable[[Tensor], Tensor]


def gelu_gate(x: Tensor) -> Tensor:
    return F.gelu(x) * x


def spectral_filter(x: Tensor, gate: Gate) -> Tensor:
    spectrum = torch.fft.fft2(x)
    return torch.fft.ifft2(gate(spectrum.real) * spectrum).abs()


def spectral_magnitude(x: Tensor, gate: Gate) -> Tensor:
    spectrum = torch.fft.fft2(x)
    return gelu_gate((gate(spectrum.real) * spectrum).abs())
