"""Fourier transforms of real maps. Export turns them into real matrix products: runtimes lack DFT nodes."""

import math

import numpy as np
import torch
from torch import Tensor

from owinca_kernels.backend import exporting


def angles(rows: int, columns: int, period: int, like: Tensor) -> Tensor:
    """2π·j·k/period. The product is reduced in integers first, so float32 stays accurate at any size."""
    j, k = (torch.arange(count, device=like.device) for count in (rows, columns))
    return (j[:, None] * k % period).to(like.dtype) * (2 * math.pi / period)


def constant(values: np.ndarray, like: Tensor) -> Tensor:
    """A table that export stores, where torch's operators would each become a node."""
    return torch.tensor(values, device=like.device, dtype=like.dtype if values.dtype.kind == "f" else None)


def mirror(x: Tensor, dims: tuple[int, ...] = (-2, -1)) -> Tensor:
    """x[−u, −v], with indices taken modulo the size."""
    if not exporting():
        return x.flip(dims).roll([1] * len(dims), dims)
    for dim in dims:
        size = int(x.shape[dim])
        order = -np.arange(size) % size
        # ONNX Runtime gathers single elements more slowly than it multiplies by a permutation.
        x = x @ constant(np.eye(size)[order], x) if dim == -1 else x.index_select(dim, constant(order, x))
    return x


def hypot(a: Tensor, b: Tensor) -> Tensor:
    return (a * a + b * b).sqrt() if exporting() else torch.hypot(a, b)


def dft(size: int, bins: int) -> np.ndarray:
    """The first `bins` columns of the DFT matrix."""
    return np.fft.fft(np.eye(size))[:, :bins]


def row_transform(width: int, bins: int) -> np.ndarray:
    """x @ this is the real parts of each row's first bins, and then their imaginary parts."""
    matrix = dft(width, bins)
    return np.hstack([matrix.real, matrix.imag])


def inverse_row_transform(width: int) -> np.ndarray:
    """Undoes row_transform for the half spectrum, most of whose bins also stand for their mirror images."""
    bins = np.arange(width // 2 + 1)
    counts = np.where(2 * bins % width == 0, 1, 2)
    return (row_transform(width, len(bins)) * np.tile(counts, 2)).T / width


def _column_transform(height: int) -> np.ndarray:
    """From rows that alternate real and imaginary parts to all the real rows above all the imaginary ones."""
    matrix = dft(height, height)
    return np.stack([np.vstack([part.real, part.imag]) for part in (matrix, 1j * matrix)], 2).reshape(
        2 * height, 2 * height
    )


def spectrum_parts(x: Tensor, bins: int, parts: int = 2) -> Tensor:
    """fft2(x)[..., :bins] as [..., parts, H, bins]: the real part, then the imaginary. Two products."""
    height, width = map(int, x.shape[-2:])
    rows = (x @ constant(row_transform(width, bins), x)).reshape(-1, 2 * height, bins)
    spectrum = constant(_column_transform(height)[: parts * height], x) @ rows
    return spectrum.reshape(*x.shape[:-2], parts, height, bins)


def from_spectrum_parts(spectrum: Tensor, width: int) -> Tensor:
    """irfft2 of [..., 2, H, W // 2 + 1]."""
    height, bins = map(int, spectrum.shape[-2:])
    rows = constant(_column_transform(height).T / height, spectrum) @ spectrum.reshape(-1, 2 * height, bins)
    return rows.reshape(*spectrum.shape[:-3], height, 2 * bins) @ constant(inverse_row_transform(width), rows)


def spectrum_abs(x: Tensor, bins: int) -> Tensor:
    spectrum = spectrum_parts(x, bins)
    return (spectrum * spectrum).sum(-3).sqrt()


def fft2_real(x: Tensor) -> Tensor:
    """Re fft2(x)."""
    if exporting():
        return spectrum_parts(x, int(x.shape[-1]), parts=1).reshape(x.shape)
    return torch.fft.fft2(x).real


def fft2_abs(x: Tensor) -> Tensor:
    """|fft2(x)|."""
    return spectrum_abs(x, int(x.shape[-1])) if exporting() else torch.fft.fft2(x).abs()
