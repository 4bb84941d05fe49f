"""The steps of channel attention in plain PyTorch. Kernel backends supply steps with these signatures.

Long operands are [B, heads, c, N], real or complex, with any strides. Small results are float32 or wider.
A backend may split N into S parts and return partial sums, which the small steps add in order.
"""

import torch
from torch import Tensor

from owinca_kernels.precision import widen


def _squares(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(torch.view_as_real(x).flatten(3) if x.is_complex() else x, dim=3).square()


def _softmax(scores: Tensor) -> Tensor:
    if scores.is_complex():
        return torch.complex(scores.real.softmax(-1), scores.imag.softmax(-1))
    return scores.softmax(-1)


def _softmax_backward(grad: Tensor, weights: Tensor) -> Tensor:
    if weights.is_complex():
        return torch.complex(
            _softmax_backward(grad.real, weights.real), _softmax_backward(grad.imag, weights.imag)
        )
    return weights * (grad - (grad * weights).sum(-1, keepdim=True))


def gram(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """q·kᵀ as [B, heads, S, c, c], and the squared row lengths of q and k as [B, heads, S, 2, c]."""
    q, k = widen(q).resolve_conj(), widen(k).resolve_conj()
    return (q @ k.mT)[:, :, None], torch.stack([_squares(q), _squares(k)], 2)[:, :, None]


def softmax_map(
    products: Tensor, squares: Tensor, temperature: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The attention weights and cosines, [B, heads, c, c], and the row lengths, [B, heads, 2, c]."""
    norms = squares.sum(2).sqrt()
    inverse = norms.clamp_min(eps).reciprocal()
    cosines = products.sum(2) * inverse[:, :, 0, :, None] * inverse[:, :, 1, None]
    return _softmax(cosines * temperature[:, None, None]), cosines, norms


def mix(matrix: Tensor, x: Tensor) -> Tensor:
    """matrix·x in x's dtype."""
    return (matrix @ widen(x)).to(x.dtype)


def mix_backward(grad: Tensor, matrix: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of matrix, as [B, heads, S, c, c], and of x."""
    grad = widen(grad)
    return (grad @ widen(x).mH)[:, :, None], (matrix.mH @ grad).to(x.dtype)


def softmax_map_backward(
    grad: Tensor, weights: Tensor, cosines: Tensor, norms: Tensor, temperature: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """From partial sums of the weights' gradient: the products' gradient, [B, heads, c, c]; the factor on
    each row of q and k that comes from its length, [B, heads, 2, c]; and temperature's, as [B, heads]."""
    score_grad = _softmax_backward(grad.sum(2), weights)
    overlap = (score_grad * cosines.conj()).real if cosines.is_complex() else score_grad * cosines
    inverse, scale = norms.clamp_min(eps).reciprocal(), temperature[:, None, None]
    product_grad = score_grad * scale * inverse[:, :, 0, :, None] * inverse[:, :, 1, None]
    factors = torch.stack([overlap.sum(3), overlap.sum(2)], 2) * -scale * inverse * inverse * (norms >= eps)
    return product_grad, factors, overlap.sum((2, 3))


def gram_backward(product_grad: Tensor, factors: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of q and k."""
    wide_q, wide_k = widen(q), widen(k)
    q_grad = (product_grad @ wide_k.conj()).addcmul_(wide_q, factors[:, :, 0, :, None])
    k_grad = (product_grad.mT @ wide_q.conj()).addcmul_(wide_k, factors[:, :, 1, :, None])
    return q_grad.to(q.dtype), k_grad.to(k.dtype)
