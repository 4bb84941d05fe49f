"""The small steps between the long passes of real, complex and FFT attention. A program takes one head."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, pointer_type, tensor

from owinca_kernels.channel.triton_parts import (
    Layout,
    head_tile,
    load_matrix,
    load_vector,
    store_matrix,
    store_vector,
    zero_matrix,
)
from owinca_kernels.gpu.launch import Kernel, dense, empty, fresh, padded, planned
from owinca_kernels.gpu.table import Tile


@triton.jit
def _sum_matrices(parts: tensor, head: tensor, splits: tensor, L: constexpr) -> tl.tuple:
    real, imaginary = zero_matrix(L)
    for split in tl.range(splits, loop_unroll_factor=4 if L.padded == 16 else 1):
        part = load_matrix(parts, head * splits + split, L)
        real += part[0]
        imaginary += part[1]
    return real, imaginary


@triton.jit
def _softmax(scores: tensor, L: constexpr) -> tensor:
    scores = tl.where(tl.arange(0, L.padded) < L.channels, scores, float("-inf"))
    terms = tl.exp(scores - tl.max(scores, 1)[:, None])
    return terms / tl.sum(terms, 1)[:, None]


@triton.jit
def _softmax_backward(grad: tensor, weights: tensor) -> tensor:
    return weights * (grad - tl.sum(grad * weights, 1)[:, None])


@Kernel
def channel_softmax(
    start: tensor,
    products: pointer_type,
    squares: pointer_type,
    temperature: pointer_type,
    weights: pointer_type,
    cosines: pointer_type,
    norms: pointer_type,
    heads: tensor,
    splits: tensor,
    eps: tensor,
    L: constexpr,
) -> None:
    head = (start + tl.program_id(0)).to(tl.int64)
    q_norm = tl.zeros((L.padded,), tl.float32)
    k_norm = tl.zeros_like(q_norm)
    for split in tl.range(splits, loop_unroll_factor=4):
        q_norm += load_vector(squares, 2 * (head * splits + split), L)
        k_norm += load_vector(squares, 2 * (head * splits + split) + 1, L)
    q_norm, k_norm = tl.sqrt(q_norm), tl.sqrt(k_norm)
    store_vector(norms, 2 * head, q_norm, L)
    store_vector(norms, 2 * head + 1, k_norm, L)
    inverse = (1 / tl.maximum(q_norm, eps))[:, None] * (1 / tl.maximum(k_norm, eps))
    real, imaginary = _sum_matrices(products, head, splits, L)
    real, imaginary = real * inverse, imaginary * inverse
    store_matrix(cosines, head, (real, imaginary), L)
    scale = tl.load(temperature + head % heads)
    store_matrix(weights, head, (_softmax(real * scale, L), _softmax(imaginary * scale, L)), L)


@Kernel
def channel_softmax_backward(
    start: tensor,
    grad: pointer_type,
    weights: pointer_type,
    cosines: pointer_type,
    norms: pointer_type,
    temperature: pointer_type,
    product_grad: pointer_type,
    factors: pointer_type,
    temperature_grad: pointer_type,
    heads: tensor,
    splits: tensor,
    eps: tensor,
    L: constexpr,
) -> None:
    head = (start + tl.program_id(0)).to(tl.int64)
    grads = _sum_matrices(grad, head, splits, L)
    weight, cosine = load_matrix(weights, head, L), load_matrix(cosines, head, L)
    real, imaginary = _softmax_backward(grads[0], weight[0]), _softmax_backward(grads[1], weight[1])
    overlap = real * cosine[0]
    if L.parts == 2:
        overlap += imaginary * cosine[1]
    scale = tl.load(temperature + head % heads)
    q_norm, k_norm = load_vector(norms, 2 * head, L), load_vector(norms, 2 * head + 1, L)
    q_inverse, k_inverse = 1 / tl.maximum(q_norm, eps), 1 / tl.maximum(k_norm, eps)
    inverse = scale * q_inverse[:, None] * k_inverse
    store_matrix(product_grad, head, (real * inverse, imaginary * inverse), L)
    by_row, by_column = tl.sum(overlap, 1), tl.sum(overlap, 0)
    store_vector(factors, 2 * head, tl.where(q_norm < eps, 0.0, -scale * by_row * q_inverse * q_inverse), L)
    store_vector(
        factors, 2 * head + 1, tl.where(k_norm < eps, 0.0, -scale * by_column * k_inverse * k_inverse), L
    )
    tl.store(temperature_grad + head, tl.sum(by_row))


@planned
def _plan(matrix: Tensor) -> tuple[Tile, Layout]:
    layout = Layout(matrix.shape[2], padded(matrix.shape[2]), 1 + matrix.is_complex())
    return head_tile("channel_softmax", matrix), layout


def softmax_map(
    products: Tensor, squares: Tensor, temperature: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    batch, heads, splits, channels, _ = products.shape
    weights = products.new_empty((batch, heads, channels, channels))
    cosines, norms = empty(weights), squares.new_empty((batch, heads, 2, channels))
    tensors = fresh(products), squares, dense(temperature), fresh(weights), fresh(cosines), norms
    tile, layout = _plan(weights)
    channel_softmax(batch * heads, tile, *tensors, heads, splits, eps, layout)
    return weights, cosines, norms


def softmax_map_backward(
    grad: Tensor, weights: Tensor, cosines: Tensor, norms: Tensor, temperature: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    batch, heads, splits, _, _ = grad.shape
    grads = empty(weights), empty(norms), norms.new_empty((batch, heads))
    inputs = fresh(grad), dense(weights), dense(cosines), dense(norms), dense(temperature)
    tile, layout = _plan(weights)
    channel_softmax_backward(
        batch * heads, tile, *inputs, fresh(grads[0]), *grads[1:], heads, splits, eps, layout
    )
    return grads
