"""Attention between the channels of a head: a Gram matrix, a small softmax, and a product with v."""

import torch
from torch import Tensor

from owinca_kernels.channel import cpu_backend, reference, torch_backend
from owinca_kernels.checks import COMPLEX_DTYPES, REAL_DTYPES, check_maps, check_temperature
from owinca_kernels.dispatch import Op
from owinca_kernels.fused import fuse
from owinca_kernels.precision import accumulation_dtype, autocast, no_autocast, widen

MAX_HEAD_CHANNELS = 64


def channel_attention(q: Tensor, k: Tensor, v: Tensor, temperature: Tensor) -> Tensor:
    """softmax(temperature · q̂·k̂ᵀ)·v, where q̂ and k̂ have rows of unit length.

    Complex inputs are transposed without a conjugate, and the real and imaginary parts of the scores get a
    softmax each.

    Args:
        q: Queries, `[B, heads, c, N]`, real or complex: c channels of N pixels for each head.
        k: Keys, like q.
        v: Values, like q.
        temperature: The factor on each head's scores, `[heads]`.

    Returns:
        `[B, heads, c, N]`, in q's dtype or autocast's.

    Example:
        >>> q, k, v = torch.randn(3, 2, 4, 16, 100)
        >>> channel_attention(q, k, v, torch.ones(4)).shape
        torch.Size([2, 4, 16, 100])
    """
    q, k, v = autocast(q, k, v)
    check_maps("[B, heads, c, N]", REAL_DTYPES + COMPLEX_DTYPES, q=q, k=k, v=v)
    check_temperature(temperature, q)
    for name, x in (("k", k), ("v", v)):
        if x.shape != q.shape:
            raise ValueError(f"{name} must have q's shape, {list(q.shape)}; got {list(x.shape)}")
    if temperature.shape[0] != q.shape[1]:
        raise ValueError(f"temperature must have shape [{q.shape[1]}], got {list(temperature.shape)}")
    temperature = temperature.to(accumulation_dtype(q))
    return OP.run(OP.select(q, lambda _: head_limit(q.shape[2])), q, k, v, temperature)


def _run(q: Tensor, k: Tensor, v: Tensor, temperature: Tensor, backend: str) -> Tensor:
    if backend == "reference":
        with no_autocast(q):
            return reference.channel_attention(widen(q), widen(k), widen(v), temperature).to(v.dtype)
    return _fused(q, k, v, temperature, backend)


def head_limit(channels: int) -> str:
    return f"a head has more than {MAX_HEAD_CHANNELS} channels" if channels > MAX_HEAD_CHANNELS else ""


def _forward(
    q: Tensor, k: Tensor, v: Tensor, temperature: Tensor, backend: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    step = OP.get_module(backend)
    weights, cosines, norms = step.softmax_map(*step.gram(q, k), temperature, reference.EPS)
    return step.mix(weights, v), weights, cosines, norms


def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    temperature: Tensor,
    weights: Tensor,
    cosines: Tensor,
    norms: Tensor,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    step = OP.get_module(backend)
    weight_grad, v_grad = step.mix_backward(grad, weights, v)
    product_grad, factors, temperature_grad = step.softmax_map_backward(
        weight_grad, weights, cosines, norms, temperature, reference.EPS
    )
    q_grad, k_grad = step.gram_backward(product_grad, factors, q, k)
    return q_grad, k_grad, v_grad, temperature_grad.sum(0)


def _flops(q: torch.Size, **_: object) -> int:
    return 4 * q.numel() * q[2]


_fused = fuse("channel_attention", _forward, _backward, flops=_flops)
OP = Op(
    "channel_attention",
    _run,
    reference=reference,
    torch=torch_backend,
    cpu=cpu_backend,
    triton="owinca_kernels.channel.triton_backend",
)
