"""Size-keeping 3×3 and 5×5 convolutions with one or two channels a group, which libraries serve badly."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from owinca_kernels.backend import KERNEL_BACKENDS
from owinca_kernels.checks import check_device, check_maps
from owinca_kernels.conv import cpu_backend, reference
from owinca_kernels.dispatch import Op
from owinca_kernels.fused import fuse
from owinca_kernels.layout import relayout
from owinca_kernels.norm.op import image_limit
from owinca_kernels.precision import autocast


def is_thin(weight: Tensor, channels: int) -> bool:
    """Whether `grouped_conv` takes this weight on a map with that many channels."""
    if weight.ndim != 4 or weight.shape[2:] not in ((3, 3), (5, 5)):
        return False
    outputs, inputs = weight.shape[:2]
    return inputs in (1, 2) and channels % inputs == 0 and outputs * inputs in (channels, 2 * channels)


def grouped_conv(x: Tensor, weight: Tensor, *, gated: bool = False) -> Tensor:
    """t = conv2d(x, weight), in as many groups as the shapes imply; with `gated`, GELU(t)·t."""
    check_maps("[B, C, H, W]", x=x)
    if not isinstance(weight, Tensor) or not is_thin(weight, x.shape[1]):
        raise ValueError(
            f"weight must be 3×3 or 5×5, with 1 or 2 inputs and outputs for each group of x's {x.shape[1]} "
            f"channels; got {list(getattr(weight, 'shape', ()))}"
        )
    check_device("weight", weight, x)
    return _dispatch(x, (weight,), gated)


def paired_conv(x: Tensor, small: Tensor, large: Tensor) -> Tensor:
    """A 3×3 and a 5×5 conv, each from a pair of channels to one, side by side."""
    _check_pairs(x, [small, large])
    return _dispatch(x, (small, large), False)


def paired_conv_by_thirds(x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    """`paired_conv` on each third of x's channels, with two weights for each, and no copy of the thirds."""
    _check_pairs(x, weights)
    return _dispatch(x, weights, False)


def _check_pairs(x: Tensor, weights: Sequence[Tensor]) -> None:
    check_maps("[B, C, H, W]", x=x)
    pairs, odd = x.shape[1] // len(weights), x.shape[1] % len(weights)
    if odd:
        raise ValueError(f"x must have a multiple of {len(weights)} channels, got {list(x.shape)}")
    for index, weight in enumerate(weights):
        name, side = ("large", 5) if index % 2 else ("small", 3)
        if not isinstance(weight, Tensor) or weight.shape != (pairs, 2, side, side):
            found = list(getattr(weight, "shape", ()))
            raise ValueError(f"{name} must have shape {[pairs, 2, side, side]}, got {found}")
        check_device(name, weight, x)


def _dispatch(x: Tensor, weights: tuple[Tensor, ...], gated: bool) -> Any:
    return OP.run(OP.select(x, lambda backend: image_limit(backend, x)), x, weights, gated)


def _run(x: Tensor, weights: tuple[Tensor, ...], gated: bool, backend: str) -> Any:
    """One weight is `grouped_conv`, two are `paired_conv`, and six are `paired_conv_by_thirds`."""
    if backend in KERNEL_BACKENDS and x.shape[0] > 0:
        x = relayout(autocast(x)[0], channels_last=False).resolve_neg()
        if len(weights) == 1:
            return _grouped(x, weights[0].float(), gated, backend)
        return (_paired if len(weights) == 2 else _thirds)(x, *[each.float() for each in weights], backend)
    if len(weights) == 1:
        return reference.grouped_conv(x, weights[0], gated)
    if len(weights) == 2:
        return reference.paired_conv(x, *weights)
    return tuple(
        reference.paired_conv(part, *weights[2 * i : 2 * i + 2]) for i, part in enumerate(x.chunk(3, 1))
    )


def _output(x: Tensor, *weights: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], sum(weight.shape[0] for weight in weights), *x.shape[2:])


def _forward(x: Tensor, sets: list[list[Tensor]], gated: bool, backend: str) -> list[Tensor]:
    """Each set of weights takes an equal share of x's channels, and gives one output."""
    outputs = [_output(x, *weights) for weights in sets]
    for share, weights, out in zip(x.chunk(len(sets), 1), sets, outputs, strict=True):
        OP.get_module(backend).forward(share, weights, gated, out)
    return outputs


def _backward(
    grads: list[Tensor], x: Tensor, sets: list[list[Tensor]], gated: bool, backend: str
) -> tuple[Tensor, Tensor]:
    """x's gradient, and all the weights' end to end."""
    kernels, x_grad = OP.get_module(backend), x.new_empty(x.shape)
    parts = kernels.partial_sums(x, sum(weight.numel() for weights in sets for weight in weights))
    shares = (whole.chunk(len(sets), 1) for whole in (x, x_grad, parts))
    for grad, weights, share, share_grad, sums in zip(grads, sets, *shares, strict=True):
        kernels.backward(grad, share, weights, gated, share_grad, sums.split([w.numel() for w in weights], 1))
    return x_grad, parts.sum(0)


def _grouped_forward(x: Tensor, weight: Tensor, gated: bool, backend: str) -> Tensor:
    return _forward(x, [[weight]], gated, backend)[0]


def _grouped_backward(
    grad: Tensor, x: Tensor, weight: Tensor, gated: bool, backend: str
) -> tuple[Tensor, Tensor]:
    x_grad, weight_grad = _backward([grad], x, [[weight]], gated, backend)
    return x_grad, weight_grad.view(weight.shape)


def _paired_forward(x: Tensor, small: Tensor, large: Tensor, backend: str) -> Tensor:
    return _forward(x, [[small, large]], False, backend)[0]


def _paired_backward(
    grad: Tensor, x: Tensor, small: Tensor, large: Tensor, backend: str
) -> tuple[Tensor, Tensor]:
    return _backward([grad], x, [[small, large]], False, backend)


def _thirds_forward(
    x: Tensor,
    small: Tensor,
    large: Tensor,
    small2: Tensor,
    large2: Tensor,
    small3: Tensor,
    large3: Tensor,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    first, second, third = _forward(x, [[small, large], [small2, large2], [small3, large3]], False, backend)
    return first, second, third


def _thirds_backward(
    grad: Tensor,
    grad2: Tensor,
    grad3: Tensor,
    x: Tensor,
    small: Tensor,
    large: Tensor,
    small2: Tensor,
    large2: Tensor,
    small3: Tensor,
    large3: Tensor,
    backend: str,
) -> tuple[Tensor, Tensor]:
    sets = [[small, large], [small2, large2], [small3, large3]]
    return _backward([grad, grad2, grad3], x, sets, False, backend)


def _pair_gradients(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape[1] * (9 + 25), dtype=torch.float32)


def _unpack_pairs(sets: int, x_grad: Tensor, sums: Tensor) -> tuple[Tensor, ...]:
    channels = x_grad.shape[1] // sets
    pieces = sums.split([channels * 9, channels * 25] * sets)
    return x_grad, *(piece.view(-1, 2, side, side) for piece, side in zip(pieces, (3, 5) * sets, strict=True))


def _pair_flops(x: torch.Size, **_: object) -> int:
    return 2 * x.numel() * (9 + 25)


_grouped = fuse(
    "grouped_conv",
    _grouped_forward,
    _grouped_backward,
    lambda x, weight, *_: _output(x, weight),
    flops=lambda x, weight, **_: 2 * weight.numel() * x.numel() // x[1],
)
_paired = fuse(
    "paired_conv",
    _paired_forward,
    _paired_backward,
    lambda x, *_: x.new_empty(x.shape),
    flops=_pair_flops,
    gradients=lambda grad, x, *_: _pair_gradients(x),
    unpack=lambda *grads: _unpack_pairs(1, *grads),
)
_thirds = fuse(
    "paired_conv_by_thirds",
    _thirds_forward,
    _thirds_backward,
    lambda x, small, large, *_: tuple(_output(x, small, large) for _ in range(3)),
    flops=_pair_flops,
    gradients=lambda *inputs: _pair_gradients(inputs[3]),
    unpack=lambda *grads: _unpack_pairs(3, *grads),
    results=3,
)
OP = Op(
    "grouped_conv",
    _run,
    reference=reference,
    torch=reference,
    cpu=cpu_backend,
    triton="owinca_kernels.conv.triton_backend",
)
