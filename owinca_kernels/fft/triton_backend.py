"""The steps of FFT attention in Triton. torch_backend.py says what each computes."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, pointer_type, tensor

from owinca_kernels.channel.triton_backend import gram
from owinca_kernels.channel.triton_parts import (
    apply,
    block_address,
    correlate,
    load_matrix,
    load_vector,
    mirrored_address,
    partial_matrices,
    plan,
    share,
    store_matrix,
    zero_matrix,
)
from owinca_kernels.fft.triton_flattened import flattened, flattened_backward
from owinca_kernels.gpu.arithmetic import count_blocks, dot, magnitude, over_length
from owinca_kernels.gpu.launch import Kernel, dense, empty

__all__ = [
    "flattened",
    "flattened_backward",
    "mirrored_gram",
    "mirrored_gram_backward",
    "spatial",
    "spatial_backward",
]


def mirrored_gram(x: Tensor) -> tuple[Tensor, Tensor]:
    return gram(x := dense(x), x, mirrored=True)


@Kernel
def fft_gram_backward(
    start: tensor,
    product_grad: pointer_type,
    factors: pointer_type,
    x: pointer_type,
    x_grad: pointer_type,
    out: pointer_type,
    length: tensor,
    width: tensor,
    splits: tensor,
    L: constexpr,
) -> None:
    _program, head, first = share(start, splits)
    matrix = load_matrix(product_grad, head, L)[0]
    matrix += tl.trans(matrix)
    factor = load_vector(factors, 2 * head.to(tl.int64), L) + load_vector(
        factors, 2 * head.to(tl.int64) + 1, L
    )
    for block in range(first, count_blocks(length, L.block), splits):
        offsets, mask = mirrored_address(head, block, length, width, L)
        total = dot(matrix, tl.load(x + offsets, mask, 0.0), L.precision)
        offsets, mask = block_address(head, block, length, L)
        direct = tl.load(x_grad + offsets, mask, 0.0) + factor[:, None] * tl.load(x + offsets, mask, 0.0)
        tl.store(out + offsets, total + direct, mask)


def mirrored_gram_backward(product_grad: Tensor, factors: Tensor, x: Tensor, x_grad: Tensor) -> Tensor:
    programs, tile, length, splits, layout = plan("fft_gram_backward", x)
    out = empty(x)
    tensors = product_grad, factors, dense(x), x_grad, out
    fft_gram_backward(programs, tile, *tensors, length, x.shape[4], splits, layout)
    return out


@triton.jit
def _channel_mean(x: tensor, L: constexpr) -> tensor:
    return tl.sum(x.to(tl.float32), 0)[None, :] * (1 / L.channels)


@Kernel
def fft_spatial(
    start: tensor,
    weights: pointer_type,
    x: pointer_type,
    out: pointer_type,
    length: tensor,
    splits: tensor,
    L: constexpr,
) -> None:
    _program, head, first = share(start, splits)
    matrix = load_matrix(weights, head, L)
    for block in range(first, count_blocks(length, L.block), splits):
        offsets, mask = block_address(head, block, length, L)
        values = tl.load(x + offsets, mask, 0.0)
        tl.store(out + offsets, magnitude(apply(matrix, values, L), _channel_mean(values, L)), mask)


def spatial(weights: Tensor, x: Tensor) -> Tensor:
    programs, tile, length, splits, layout = plan("fft_spatial", x)
    out = empty(x)
    fft_spatial(programs, tile, dense(weights), dense(x), out, length, splits, layout)
    return out


@Kernel
def fft_spatial_backward(
    start: tensor,
    grad: pointer_type,
    weights: pointer_type,
    x: pointer_type,
    weight_grad: pointer_type,
    x_grad: pointer_type,
    length: tensor,
    splits: tensor,
    L: constexpr,
) -> None:
    program, head, first = share(start, splits)
    matrix = load_matrix(weights, head, L)
    total = zero_matrix(L)
    for block in range(first, count_blocks(length, L.block), splits):
        offsets, mask = block_address(head, block, length, L)
        values = tl.load(x + offsets, mask, 0.0)
        mixed, mean = apply(matrix, values, L), _channel_mean(values, L)
        ratio = over_length(tl.load(grad + offsets, mask, 0.0), magnitude(mixed, mean))
        mixed *= ratio
        total = correlate(total, mixed, values, L)
        through_mean = _channel_mean(ratio, L) * mean
        tl.store(x_grad + offsets, dot(tl.trans(matrix[0]), mixed, L.precision) + through_mean, mask)
    store_matrix(weight_grad, program, total, L)


def spatial_backward(grad: Tensor, weights: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    programs, tile, length, splits, layout = plan("fft_spatial_backward", x)
    grads = partial_matrices(x, splits), empty(x, torch.float32)
    fft_spatial_backward(programs, tile, *map(dense, (grad, weights, x)), *grads, length, splits, layout)
    return grads
