"""The steps of FFT attention in plain PyTorch. Kernel backends supply steps with these signatures.

Maps are real and [B, heads, c, H, W], with any strides. Partial sums are as in channel attention.
"""

import torch
from torch import Tensor

from owinca_kernels.fft.rows import channel_map, channel_map_backward, shift_rows, shift_rows_backward
from owinca_kernels.fourier import hypot, mirror
from owinca_kernels.precision import widen


def mirrored_gram(x: Tensor) -> tuple[Tensor, Tensor]:
    """Channel attention's `gram` of x and x[−u, −v], which is that of fft2(x) with itself, over H·W."""
    x = widen(x)
    squares = torch.linalg.vector_norm(x.flatten(3), dim=3).square()
    return (x.flatten(3) @ mirror(x).flatten(3).mT)[:, :, None], torch.stack([squares, squares], 2)[
        :, :, None
    ]


def mirrored_gram_backward(product_grad: Tensor, factors: Tensor, x: Tensor, x_grad: Tensor) -> Tensor:
    """Adds the Gram pass's gradient to `x_grad`, which it may overwrite, and returns it in x's dtype."""
    wide = widen(x)
    total = ((product_grad + product_grad.mT) @ mirror(wide).flatten(3)).view(x.shape).add_(x_grad)
    return total.addcmul_(wide, factors.sum(2)[..., None, None]).to(x.dtype)


def _over_length(grad: Tensor, length: Tensor) -> Tensor:
    return (grad / length).masked_fill_(length == 0, 0)


def spatial(weights: Tensor, x: Tensor) -> Tensor:
    """hypot(weights·x, x's mean over c), in x's dtype."""
    wide = widen(x).flatten(3)
    return hypot(weights @ wide, wide.mean(2, keepdim=True)).view(x.shape).to(x.dtype)


def spatial_backward(grad: Tensor, weights: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of weights, as [B, heads, S, c, c], and of x, in float32 or wider."""
    wide = widen(x).flatten(3)
    mixed, mean = weights @ wide, wide.mean(2, keepdim=True)
    ratio = _over_length(grad.flatten(3), hypot(mixed, mean))
    mixed *= ratio
    x_grad = (weights.mT @ mixed).addcmul_(ratio.mean(2, keepdim=True), mean)
    return (mixed @ wide.mT)[:, :, None], x_grad.view(x.shape)


def _parts(matrix: Tensor, bias: Tensor, rows: Tensor) -> Tensor:
    return (matrix @ rows.flatten(3)).unflatten(3, rows.shape[3:]).add_(bias[..., None])


def flattened(weights: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """|M·(rows − i·offsets)| with its last two axes swapped, [B, heads, c, W, H], then rows and offsets."""
    rows, offsets = shift_rows(x)
    length = hypot(*_parts(*channel_map(weights, offsets), rows).chunk(2, 2))
    return length.mT.contiguous().to(x.dtype), rows, offsets


def flattened_backward(grad: Tensor, weights: Tensor, rows: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """As `spatial_backward`, for `grad` of shape [B, heads, c, W, H]."""
    matrix, bias = channel_map(weights, offsets)
    parts = _parts(matrix, bias, rows)
    ratio = _over_length(grad.mT.contiguous(), hypot(*parts.chunk(2, 2)))
    parts.unflatten(2, (2, -1)).mul_(ratio[:, :, None])
    matrix_grad, rows_grad = parts.flatten(3) @ rows.flatten(3).mT, matrix.mT @ parts.flatten(3)
    weight_grad, offsets_grad = channel_map_backward(matrix_grad, parts.sum(4), matrix, offsets)
    return weight_grad, shift_rows_backward(rows_grad.view(rows.shape), offsets_grad)
