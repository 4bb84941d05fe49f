"""Launches csrc/window.h."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from owinca_kernels import native
from owinca_kernels.window.coverage import own_windows
from owinca_kernels.window.geometry import Options, axes


@lru_cache(1024)
def _windows(shape: torch.Size, options: Options) -> tuple[Any, ...]:
    down, across = axes(shape[1], shape[2], options.window, options.partition)
    return down, across, options.heads, options.stride, options.scale or 0.0, options.mean


def _layout(k: Tensor, mask: Tensor | None, options: Options) -> tuple[Any, ...]:
    """The last three arguments of both kernels."""
    windows = _windows(k.shape, options)
    if mask is None:
        return None, None, windows
    return mask, own_windows(mask, *windows[:2]).float(), windows


def forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> Tensor:
    out = q.new_empty(q.shape) if mask is None else q.new_zeros(q.shape)
    native.call("window_forward", q, k, v, out, *_layout(k, mask, options))
    return out


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    q_grad = q.new_empty(q.shape) if mask is None else q.new_zeros(q.shape)
    batch, *rest = k.shape
    k_sums = k.new_zeros((batch * 3, *rest), dtype=torch.float32)
    v_sums = torch.zeros_like(k_sums)
    native.call("window_backward", grad, q, k, v, q_grad, k_sums, v_sums, *_layout(k, mask, options))
    k_grad, v_grad = k_sums.view(batch, 3, *rest).sum(1), v_sums.view(batch, 3, *rest).sum(1)
    return (q_grad, k_grad, v_grad) if k.dtype is torch.float32 else (q_grad, k_grad.to(k), v_grad.to(v))
