"""The steps of channel attention in Triton. torch_backend.py says what each computes."""

import torch
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, pointer_type, tensor

from owinca_kernels.channel.triton_parts import (
    apply,
    block_address,
    conjugate,
    correlate,
    load_matrix,
    load_vector,
    mirrored_address,
    partial_matrices,
    plan,
    share,
    store_matrix,
    store_vector,
    zero_matrix,
)
from owinca_kernels.channel.triton_softmax import softmax_map, softmax_map_backward
from owinca_kernels.gpu.arithmetic import count_blocks
from owinca_kernels.gpu.launch import Kernel, dense, empty, fresh

__all__ = ["gram", "gram_backward", "mix", "mix_backward", "softmax_map", "softmax_map_backward"]


@Kernel
def channel_gram(
    start: tensor,
    q: pointer_type,
    k: pointer_type,
    products: pointer_type,
    squares: pointer_type,
    length: tensor,
    width: tensor,
    splits: tensor,
    mirrored: tensor,
    fixed_mirrored: constexpr,
    L: constexpr,
) -> None:
    """`fixed_mirrored` overrides `mirrored` at compile time, unless it is None."""
    is_mirrored = mirrored != 0 if fixed_mirrored is None else fixed_mirrored
    program, head, first = share(start, splits)
    total = zero_matrix(L)
    q_squares = tl.zeros((L.padded, L.block), tl.float32)
    k_squares = tl.zeros_like(q_squares)
    for block in range(first, count_blocks(length, L.block), splits):
        offsets, mask = block_address(head, block, length, L)
        queries = tl.load(q + offsets, mask, 0.0)
        offsets = tl.where(is_mirrored, mirrored_address(head, block, length, width, L)[0], offsets)
        keys = tl.load(k + offsets, mask, 0.0)
        total = correlate(total, queries, conjugate(keys, L), L)
        q_squares += queries.to(tl.float32) * queries.to(tl.float32)
        k_squares += keys.to(tl.float32) * keys.to(tl.float32)
    store_matrix(products, program, total, L)
    store_vector(squares, 2 * program.to(tl.int64), tl.sum(q_squares, 1), L)
    store_vector(
        squares, 2 * program.to(tl.int64) + 1, tl.sum(tl.where(is_mirrored, q_squares, k_squares), 1), L
    )


def gram(q: Tensor, k: Tensor, *, mirrored: bool = False) -> tuple[Tensor, Tensor]:
    """With `mirrored`, q and k are one [B, heads, c, H, W] map, and k is read at [−u, −v]."""
    programs, tile, length, splits, layout = plan("channel_gram", q)
    products = partial_matrices(q, splits)
    squares = q.new_empty((*q.shape[:2], splits, 2, q.shape[2]), dtype=torch.float32)
    tensors = dense(q), dense(k), fresh(products), squares
    # Only wide loads depend on the order of k's pixels, so narrow ones share a variant.
    flags = int(mirrored), mirrored if layout.align > 1 else None
    channel_gram(programs, tile, *tensors, length, q.shape[-1], splits, *flags, layout)
    return products, squares


@Kernel
def channel_gram_backward(
    start: tensor,
    product_grad: pointer_type,
    factors: pointer_type,
    q: pointer_type,
    k: pointer_type,
    q_grad: pointer_type,
    k_grad: pointer_type,
    length: tensor,
    splits: tensor,
    L: constexpr,
) -> None:
    _program, head, first = share(start, splits)
    matrix = load_matrix(product_grad, head, L)
    transposed = tl.trans(matrix[0]), tl.trans(matrix[1])
    q_factor = load_vector(factors, 2 * head.to(tl.int64), L)[:, None]
    k_factor = load_vector(factors, 2 * head.to(tl.int64) + 1, L)[:, None]
    for block in range(first, count_blocks(length, L.block), splits):
        offsets, mask = block_address(head, block, length, L)
        queries, keys = tl.load(q + offsets, mask, 0.0), tl.load(k + offsets, mask, 0.0)
        tl.store(q_grad + offsets, apply(matrix, conjugate(keys, L), L) + q_factor * queries, mask)
        tl.store(k_grad + offsets, apply(transposed, conjugate(queries, L), L) + k_factor * keys, mask)


def gram_backward(product_grad: Tensor, factors: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    programs, tile, length, splits, layout = plan("channel_gram_backward", q)
    grads = empty(q), empty(k)
    tensors = fresh(product_grad), factors, dense(q), dense(k), fresh(grads[0]), fresh(grads[1])
    channel_gram_backward(programs, tile, *tensors, length, splits, layout)
    return grads


@Kernel
def channel_mix(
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
        tl.store(out + offsets, apply(matrix, tl.load(x + offsets, mask, 0.0), L), mask)


def mix(matrix: Tensor, x: Tensor) -> Tensor:
    programs, tile, length, splits, layout = plan("channel_mix", x)
    out = empty(x)
    channel_mix(programs, tile, dense(matrix), dense(x), fresh(out), length, splits, layout)
    return out


@Kernel
def channel_mix_backward(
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
    real, imaginary = load_matrix(weights, head, L)
    adjoint = tl.trans(real), -tl.trans(imaginary)
    total = zero_matrix(L)
    for block in range(first, count_blocks(length, L.block), splits):
        offsets, mask = block_address(head, block, length, L)
        grads = tl.load(grad + offsets, mask, 0.0)
        total = correlate(total, grads, tl.load(x + offsets, mask, 0.0), L)
        tl.store(x_grad + offsets, apply(adjoint, grads, L), mask)
    store_matrix(weight_grad, program, total, L)


def mix_backward(grad: Tensor, matrix: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    programs, tile, length, splits, layout = plan("channel_mix_backward", x)
    grads = partial_matrices(x, splits), empty(x)
    tensors = dense(grad), dense(matrix), dense(x), fresh(grads[0]), fresh(grads[1])
    channel_mix_backward(programs, tile, *tensors, length, splits, layout)
    return grads
