"""The steps of FFT attention, by csrc/fft.h and channel attention's kernels."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from owinca_kernels import native
from owinca_kernels.channel.cpu_backend import Reading, gram, mixed, partial_sums
from owinca_kernels.fft.rows import channel_map, channel_map_backward, channel_tables, row_turns


def mirrored_gram(x: Tensor) -> tuple[Tensor, Tensor]:
    flat = native.readable(x.flatten(3))
    return gram(flat, flat, mirror_width=x.shape[4])


def mirrored_gram_backward(product_grad: Tensor, factors: Tensor, x: Tensor, x_grad: Tensor) -> Tensor:
    flat, reading = native.readable(x.flatten(3)), Reading(False, mirror_width=x.shape[4])
    total = mixed(
        product_grad + product_grad.mT, flat, reading, factors.sum(2), flat, x_grad.flatten(3).contiguous()
    )
    return total.view(x.shape)


def _length(matrix: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    native.call("mix_length", matrix, bias, x.flatten(3), out.flatten(3))
    return out


def _length_backward(
    grad: Tensor, matrix: Tensor, bias: Tensor | None, bias_grad: Tensor | None, x: Tensor
) -> tuple[Tensor, Tensor]:
    flat, x_grad = x.flatten(3), x.new_empty(x.shape, dtype=torch.float32)
    sums = partial_sums(flat, *matrix.shape[2:])
    native.call(
        "mix_length_backward", grad.flatten(3), matrix, bias, flat, sums, bias_grad, x_grad.flatten(3)
    )
    return sums, x_grad


def _with_mean(weights: Tensor) -> Tensor:
    return F.pad(weights, (0, 0, 0, 1), value=1 / weights.shape[3])


def spatial(weights: Tensor, x: Tensor) -> Tensor:
    return _length(_with_mean(weights), None, x)


def spatial_backward(grad: Tensor, weights: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    sums, x_grad = _length_backward(grad, _with_mean(weights), None, None, x)
    return sums[:, :, :-1], x_grad


def _like_tables() -> Tensor:
    return torch.empty(0, dtype=torch.float32, device="cpu")


@lru_cache(maxsize=64)
def _channel_tables(channels: int) -> tuple[Tensor, Tensor]:
    return channel_tables(channels, _like_tables())


@lru_cache(maxsize=64)
def _row_tables(height: int, width: int) -> tuple[Tensor, Tensor]:
    real, imaginary, lift = row_turns(height, width, _like_tables())
    return torch.stack([real.T, imaginary.T]).contiguous() / width, lift / width


def _shift_rows(x: Tensor, offsets: Tensor, backward: bool) -> Tensor:
    """rows.shift_rows, which fills `offsets`, or its backward pass, which reads their gradient."""
    out, tables = x.new_empty(x.shape, dtype=torch.float32), _row_tables(*x.shape[3:])
    planes = x.flatten(3).flatten(0, 2)
    native.call("shift_rows", planes, *tables, backward, offsets.flatten(0, 2), out.view(planes.shape))
    return out


def flattened(weights: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    offsets = weights.new_empty(x.shape[:4])
    rows = _shift_rows(x, offsets, False)
    length = _length(*channel_map(weights, offsets, _channel_tables(x.shape[2])), rows)
    return native.transposed(length, x.dtype), rows, offsets


def flattened_backward(grad: Tensor, weights: Tensor, rows: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    tables = _channel_tables(rows.shape[2])
    matrix, bias = channel_map(weights, offsets, tables)
    bias_grad = bias.new_zeros(bias.shape)
    sums, rows_grad = _length_backward(native.transposed(grad, grad.dtype), matrix, bias, bias_grad, rows)
    weight_grad, offsets_grad = channel_map_backward(
        sums.sum(1).view(matrix.shape), bias_grad, matrix, offsets, tables
    )
    return weight_grad.flatten(0, 1), _shift_rows(rows_grad, offsets_grad, True)
