"""The gated half spectrum as real matrix products, for export. `values` is the gate on that half."""

import torch
from torch import Tensor

from owinca_kernels.fourier import from_spectrum_parts, mirror, spectrum_abs, spectrum_parts
from owinca_kernels.spectral.reference import gelu_gate


def spectral_filter(x: Tensor, values: Tensor) -> Tensor:
    width = int(x.shape[3])
    bins = width // 2 + 1
    return from_spectrum_parts(spectrum_parts(x, bins) * values[:, :, None], width).abs()


def spectral_magnitude(x: Tensor, values: Tensor) -> Tensor:
    width = int(x.shape[3])
    bins = width // 2 + 1
    half = gelu_gate(values * spectrum_abs(x, bins))
    return (
        half if width == bins else torch.cat([half, mirror(half[..., 1 : (width + 1) // 2], (2,)).flip(3)], 3)
    )
