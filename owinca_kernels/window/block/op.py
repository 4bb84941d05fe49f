"""All of OWinCA's work on the fine map, as one op: norm and query map, attention, output map and blend.

One op lets the backward pass add both of the fine map's gradients as it writes them. The reference
backend is OWinCA's own, since the paper applies the layers inside each window.
"""

import math

import torch
from torch import Tensor

from owinca_kernels.dispatch import Op
from owinca_kernels.fused import fuse
from owinca_kernels.gpu.table import architecture
from owinca_kernels.precision import autocast_dtype
from owinca_kernels.window import op as attention
from owinca_kernels.window.block import cpu_backend, torch_backend
from owinca_kernels.window.block.weights import Weights, packed_rows, unpacked
from owinca_kernels.window.geometry import Options

# Wider products are better left to the libraries.
MAX_DIM = {"cpu": 256, "triton": 128}


def fits(backend: str, low: Tensor, k: Tensor, v: Tensor, weights: Weights) -> bool:
    """Whether the op takes these tensors. A caller's replaced layers may have any shape."""
    dim = low.shape[1]
    if backend == "triton" and architecture(low.device) == "sm_75":
        return False  # only cuBLAS uses that card's tensor cores
    if dim > MAX_DIM.get(backend, 0) or k.shape != v.shape or k.shape[3] != dim:
        return False
    shapes = ((dim,), (dim,), (dim, dim), (dim,), (dim, dim), (dim,), (1,))
    if any(x is None or x.shape != shape for x, shape in zip(weights, shapes, strict=True)):
        return False
    return k.dtype == v.dtype == autocast_dtype(low)


def _run(
    low: Tensor,
    k: Tensor,
    v: Tensor,
    weights: Weights,
    mask: Tensor | None,
    eps: float,
    options: Options,
    backend: str,
) -> Tensor:
    """α·out(attention(query(norm(low)), k, v)) + (1 − α)·low, for tensors that `fits` accepts.

    low and the result are [B, C, Hq, Wq] of one dtype. k and v are [B, H, W, C], in the products' dtype.
    """
    if backend == "torch":
        return torch_backend.window_block(low, k, v, weights, mask, eps, options)
    k, options = attention.for_kernels(k, options)
    return _fused(low, k, v, *weights, mask, eps, *options, backend)


def _pixels(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


def _channels(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def _forward(
    low: Tensor,
    k: Tensor,
    v: Tensor,
    gain: Tensor,
    shift: Tensor,
    query_weight: Tensor,
    query_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    alpha: Tensor,
    mask: Tensor | None,
    eps: float,
    heads: int,
    window: int,
    partition: str,
    mean: bool,
    stride: int,
    scale: float | None,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    maps, options = OP.get_module(backend), Options(heads, window, partition, mean, stride, scale)
    weights = maps.prepared(Weights(gain, shift, query_weight, query_bias, out_weight, out_bias, alpha))
    low = _pixels(low)
    q = maps.query(low, weights, eps, k.dtype)
    attended = attention.OP.get_module(backend).forward(q, k, v, mask, options)
    return _channels(maps.blend(attended, low, weights)), q, attended


def _backward(
    grad: Tensor,
    low: Tensor,
    k: Tensor,
    v: Tensor,
    gain: Tensor,
    shift: Tensor,
    query_weight: Tensor,
    query_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    alpha: Tensor,
    mask: Tensor | None,
    q: Tensor,
    attended: Tensor,
    eps: float,
    heads: int,
    window: int,
    partition: str,
    mean: bool,
    stride: int,
    scale: float | None,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    maps, options = OP.get_module(backend), Options(heads, window, partition, mean, stride, scale)
    weights = maps.prepared(Weights(gain, shift, query_weight, query_bias, out_weight, out_bias, alpha))
    grad, low = maps.contiguous(_pixels(grad)), _pixels(low)
    attended_grad, partial = maps.blend_backward(grad, attended, weights)
    q_grad, k_grad, v_grad = attention.OP.get_module(backend).backward(attended_grad, q, k, v, mask, options)
    del attended_grad  # its memory can serve low's gradient
    low_grad, packed = maps.query_backward(q_grad, grad, low, weights, eps, partial)
    return _channels(low_grad), k_grad, v_grad, packed


def _outputs(low: Tensor, k: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    shape = _pixels(low).shape
    return _channels(low.new_empty(shape)), k.new_empty(shape), k.new_empty(shape)


def _gradients(grad: Tensor, low: Tensor, k: Tensor, *_: object) -> tuple[Tensor, ...]:
    packed = low.new_empty((packed_rows(k.shape[3]), k.shape[3]), dtype=torch.float32)
    return _channels(low.new_empty(_pixels(low).shape)), k.new_empty(k.shape), k.new_empty(k.shape), packed


def _flops(low: torch.Size, k: torch.Size, window: int, partition: str, stride: int, **_: object) -> int:
    return 4 * math.prod(low) * low[1] + attention.flops(k, window, partition, stride)


_fused = fuse(
    "window_block",
    _forward,
    _backward,
    _outputs,
    flops=_flops,
    gradients=_gradients,
    unpack=lambda low, k, v, packed: (low, k, v, *unpacked(packed)),
)
OP = Op(
    "window_block",
    _run,
    torch=torch_backend,
    cpu=cpu_backend,
    triton="owinca_kernels.window.block.triton_backend",
)
