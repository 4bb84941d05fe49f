"""Dense 3×3 convolutions, through whichever of torch's libraries and layouts is fastest for the CPU."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from owinca_kernels.backend import choose
from owinca_kernels.conv.reference import joined
from owinca_kernels.fused import fuse
from owinca_kernels.layout import relayout, relayout_on_cpu
from owinca_kernels.precision import autocast_dtype
from owinca_kernels.private import nnpack_convolution

# With AVX2, NNPACK's Winograd form beats oneDNN's direct one on maps at least this large.
WINOGRAD_PIXELS = 48 * 48
_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"


def prefers_planar(x: Tensor) -> bool:
    """Whether the cpu backend keeps dense layers planar. Every other backend has them channels-last.

    With AVX2, oneDNN's channels-last weight gradient takes twice as long, and NNPACK needs planar maps.
    """
    if not _AVX2 or torch.compiler.is_compiling() or autocast_dtype(x) != torch.float32:
        return False
    return choose(x) == "cpu"


def dense_conv(parts: Sequence[Tensor], weight: Tensor, bias: Tensor | None, dilation: int = 1) -> Tensor:
    """A size-keeping conv2d over cat(parts, 1), in the preferred layout."""
    planar = prefers_planar(parts[0])
    x = joined([relayout(part, channels_last=not planar) for part in parts])
    if planar:
        weight = weight.contiguous()
        suits = weight.shape[2] == 3 and dilation == 1 and x[:1, 0].numel() >= WINOGRAD_PIXELS
        if suits and torch.backends.nnpack.is_available():
            out = _winograd_op(x, weight, "cpu")
            return out if bias is None else out.add_(bias[:, None, None])
    return F.conv2d(x, weight, bias, padding=weight.shape[2] // 2 * dilation, dilation=dilation)


def _winograd(x: Tensor, weight: Tensor, backend: str) -> Tensor:
    """One image at a time: NNPACK's path for batches is no faster than oneDNN."""
    images = [nnpack_convolution(image, weight, None, [1, 1]) for image in x.split(1)]
    return torch.cat(images) if len(images) > 1 else images[0]


def _winograd_backward(grad: Tensor, x: Tensor, weight: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    grad, adjoint = relayout_on_cpu(grad, False), weight.transpose(0, 1).flip(2, 3).contiguous()
    return _winograd(grad, adjoint, backend), conv2d_weight(x, weight.shape, grad, padding=1)


_winograd_op = fuse(
    "winograd_conv",
    _winograd,
    _winograd_backward,
    lambda x, weight, _: x.new_empty(x.shape[0], weight.shape[0], *x.shape[2:]),
    flops=lambda x, weight, **_: 2 * weight.numel() * x.numel() // x[1],
)
