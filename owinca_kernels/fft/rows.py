"""What the flattened inverse leaves of the transforms: a shift of each row, and a DFT across channels.

Row r of a map comes back as exp(iπr/H)·(rows − i·offsets). `rows` is the row resampled r/H of a pixel
further on, and `offsets` is its mean times sin(πr/H). Both are real, and the phase is the same in every
channel, so it drops out of the magnitude.
"""

import math

import numpy as np
import torch
from torch import Tensor

from owinca_kernels.backend import exporting
from owinca_kernels.fourier import angles, constant, inverse_row_transform, row_transform
from owinca_kernels.precision import widen


def row_turns(height: int, width: int, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The factor on each bin of each row's half spectrum, as real and imaginary parts, and sin(πr/H)."""
    phase = torch.arange(height, device=like.device, dtype=like.dtype)[:, None] * (math.pi / height)
    angle = angles(height, width // 2 + 1, height * width, like) - phase
    sine = angle.sin()
    return angle.cos(), torch.cat([torch.zeros_like(phase), sine[:, 1:]], 1), -sine[:, 0]


def shift_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """[..., H, W] -> rows, of that shape, and offsets, [..., H]; both float32 or wider."""
    x = widen(x)
    height, width = x.shape[-2:]
    real, imaginary, lift = row_turns(height, width, x)
    if exporting():
        forward, inverse = row_transform(int(width), int(width) // 2 + 1), inverse_row_transform(int(width))
        (to_real, to_imaginary), (from_real, from_imaginary) = np.split(forward, 2, 1), np.split(inverse, 2)
        even, odd = x @ constant(to_real, x), x @ constant(to_imaginary, x)
        rows = (even * real - odd * imaginary) @ constant(from_real, x)
        return rows + (odd * real + even * imaginary) @ constant(from_imaginary, x), x.mean(-1) * lift
    spectrum = torch.fft.rfft(x, norm="forward")
    offsets = spectrum[..., 0].real * lift
    return torch.fft.irfft(spectrum.mul_(torch.complex(real, imaginary)), width, norm="forward"), offsets


def shift_rows_backward(rows_grad: Tensor, offsets_grad: Tensor) -> Tensor:
    height, width = rows_grad.shape[-2:]
    real, imaginary, lift = row_turns(height, width, rows_grad)
    spectrum = torch.fft.rfft(rows_grad, norm="forward").mul_(torch.complex(real, -imaginary))
    spectrum[..., 0] += offsets_grad * (lift / width)
    return torch.fft.irfft(spectrum, width, norm="forward")


def channel_tables(channels: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse DFT matrix, [2c, c], and the inverse DFT of i/c, [2c, 1]."""
    angle = angles(channels, channels, channels, like)
    first_imaginary_row = torch.arange(2 * channels, device=like.device)[:, None] == channels
    return torch.cat([angle.cos(), angle.sin()]) / channels, first_imaginary_row.to(like.dtype) / channels


def channel_map(
    weights: Tensor, offsets: Tensor, tables: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """M, the inverse DFT of weights + i/c along its first axis, and −i·M·offsets.

    They are [B, heads, 2c, c] and [B, heads, 2c, H], with the real parts above the imaginary ones.
    """
    inverse_dft, constant_part = tables or channel_tables(weights.shape[-1], weights)
    matrix = inverse_dft @ weights + constant_part
    real, imaginary = (matrix @ offsets).chunk(2, 2)
    return matrix, torch.cat([imaginary, -real], 2)


def channel_map_backward(
    matrix_grad: Tensor,
    bias_grad: Tensor,
    matrix: Tensor,
    offsets: Tensor,
    tables: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """The gradients of weights, as [B, heads, 1, c, c], and of offsets."""
    real, imaginary = bias_grad.chunk(2, 2)
    turned = torch.cat([-imaginary, real], 2)
    inverse_dft, _ = tables or channel_tables(matrix.shape[-1], matrix)
    return (inverse_dft.T @ (matrix_grad + turned @ offsets.mT))[:, :, None], matrix.mT @ turned
