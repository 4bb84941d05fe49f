"""FFT attention, as in the paper."""

import torch
from torch import Tensor

from owinca_kernels.channel.reference import channel_attention


def fft_attention(x: Tensor, temperature: Tensor, inverse: str) -> Tensor:
    spectrum = torch.fft.fft2(x).flatten(2).unflatten(1, (temperature.shape[0], -1))
    attended = channel_attention(spectrum, spectrum, spectrum, temperature)
    if inverse == "spatial":
        attended = attended.reshape(x.shape)
    return torch.fft.ifft2(attended).abs().reshape(x.shape)
