"""The steps of channel attention, by csrc/channel.h and softmax.h, which give the layout of partial sums."""

from typing import NamedTuple

import torch
from torch import Tensor

from owinca_kernels import native

TILES_A_PART = 8


class Reading(NamedTuple):
    complex: bool
    conjugate: bool = False
    mirror_width: int = 0


def partial_sums(x: Tensor, rows: int, columns: int) -> Tensor:
    """Room for [B·heads, S, rows, columns]. S follows from N alone, so the thread count changes no result."""
    batch, heads, _, length = x.shape
    parts = -(-native.tiles(length) // TILES_A_PART)
    return x.new_empty((batch * heads, parts, rows, columns), dtype=torch.float32)


def products_of(a: Tensor, b: Tensor, reading: Reading, squares: Tensor | None = None) -> Tensor:
    """a·bᴴ, for b as it is read."""
    channels = a.shape[2]
    sums = partial_sums(a, channels, 2 * channels if reading.complex else channels)
    native.call("gram", a, b, reading, sums, squares)
    return sums


def mixed(
    matrix: Tensor,
    x: Tensor,
    reading: Reading,
    factors: Tensor | None = None,
    y: Tensor | None = None,
    added: Tensor | None = None,
) -> Tensor:
    """matrix·x + factors·y + added, in x's dtype. It may overwrite `added`."""
    out = added if added is not None and added.dtype == x.dtype else x.new_empty(x.shape)
    matrix = torch.cat([matrix.real, matrix.imag], 3) if reading.complex else matrix
    native.call("mix", matrix, x, reading, factors, y, added, out)
    return out


def gram(q: Tensor, k: Tensor, mirror_width: int = 0) -> tuple[Tensor, Tensor]:
    squares = partial_sums(q, 2, q.shape[2])
    return products_of(q, k, Reading(q.is_complex(), True, mirror_width), squares), squares


def softmax_map(
    products: Tensor, squares: Tensor, temperature: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    heads, (count, _, channels, columns) = temperature.shape[0], products.shape
    dtype = torch.float32 if columns == channels else torch.complex64
    weights = products.new_empty((count // heads, heads, channels, channels), dtype=dtype)
    found = weights, torch.empty_like(weights), squares.new_empty((count // heads, heads, 2, channels))
    native.call("softmax_map", products, squares, temperature, eps, *found)
    return found


def softmax_map_backward(
    grad: Tensor, weights: Tensor, cosines: Tensor, norms: Tensor, temperature: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    grads = torch.empty_like(weights), torch.empty_like(norms), norms.new_empty(norms.shape[:2])
    native.call("softmax_map_backward", grad, weights, cosines, norms, temperature, eps, *grads)
    return grads


def mix(matrix: Tensor, x: Tensor) -> Tensor:
    return mixed(matrix, x, Reading(x.is_complex()))


def mix_backward(grad: Tensor, matrix: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    grad = native.readable(grad)
    return products_of(grad, x, Reading(x.is_complex())), mix(matrix.mH, grad)


def gram_backward(product_grad: Tensor, factors: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    q, k, reading = native.readable(q), native.readable(k), Reading(q.is_complex(), conjugate=True)
    return mixed(product_grad, k, reading, factors[:, :, 0], q), mixed(
        product_grad.mT, q, reading, factors[:, :, 1], k
    )
