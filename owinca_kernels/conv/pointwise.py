"""A 1×1 convolution over a concatenation that is never made, as one matrix product for each part."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from owinca_kernels.backend import choose
from owinca_kernels.checks import check_device, check_maps, check_vectors
from owinca_kernels.conv.dense import prefers_planar
from owinca_kernels.conv.reference import joined
from owinca_kernels.layout import empty_map, is_channels_last, memory_format
from owinca_kernels.precision import autocast, no_autocast


def pointwise_conv(
    parts: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    priors: Tensor | None = None,
    add: Tensor | None = None,
    channels_last: bool = False,
) -> Tensor:
    """conv2d(cat(parts, 1), weight, bias) + add, from any layouts into the one asked for.

    Each channel of `priors` follows the parts, repeated once for each output channel. The weights of those
    repeats are summed, so that they are never made either.
    """
    maps = autocast(*parts, *[] if priors is None else [priors])
    _check(maps, weight, bias, priors)
    first, outputs = maps[0], weight.shape[0]
    if add is not None and (add.shape, add.dtype) != (
        (first.shape[0], outputs, *first.shape[2:]),
        first.dtype,
    ):
        return pointwise_conv(parts, weight, bias, priors=priors, channels_last=channels_last) + add
    backend = choose(first)
    if backend == "reference":
        out = F.conv2d(joined(parts, priors, outputs), weight, bias)
        return out if add is None else out + add
    if _takes_products(maps, add, channels_last):
        matrix = autocast(weight.flatten(1))[0]
        bias = None if bias is None else bias.to(matrix.dtype)
        with no_autocast(first):
            return _Pointwise.apply(channels_last, priors is not None, matrix, bias, add, *maps)
    if priors is not None:
        weight = torch.cat(_blocks(weight.flatten(1), maps, True), 1)[..., None, None]
    out = F.conv2d(joined(maps), weight, bias)
    return (out if add is None else out + add).contiguous(memory_format=memory_format(channels_last))


def _check(maps: list[Tensor], weight: Tensor, bias: Tensor | None, priors: Tensor | None) -> None:
    if not maps:
        raise ValueError("a conv needs at least one map")
    check_maps("[B, C, H, W]", **{f"part {index + 1}": x for index, x in enumerate(maps)})
    first, channels = maps[0], sum([x.shape[1] for x in maps])
    if any(x.shape[0] != first.shape[0] or x.shape[2:] != first.shape[2:] for x in maps):
        raise ValueError(
            f"the parts must differ only in C of [B, C, H, W], got {[list(x.shape) for x in maps]}"
        )
    channels += 0 if priors is None else priors.shape[1] * (weight.shape[0] - 1)
    if weight.shape[1:] != (channels, 1, 1):
        raise ValueError(
            f"weight must be [outputs, {channels}, 1, 1] for these parts, got {list(weight.shape)}"
        )
    check_device("weight", weight, first)
    if bias is not None:
        check_vectors(weight.shape[0], first, bias=bias)


def _takes_products(maps: list[Tensor], add: Tensor | None, channels_last: bool) -> bool:
    """cuDNN and oneDNN keep the work unless products save a pass. Compilers and exporters get a conv."""
    first = maps[0]
    if torch.compiler.is_compiling() or first.shape[0] == 0:
        return False
    saves = len(maps) > 1 or add is not None or is_channels_last(first) != channels_last
    if first.is_cpu:  # oneDNN's conv wins only in float32, and not on the planar maps of an AVX2 CPU
        return saves or first.dtype != torch.float32 or prefers_planar(first)
    return saves and first.device.type in ("cuda", "meta")


def _blocks(matrix: Tensor, maps: Sequence[Tensor], with_priors: bool) -> list[Tensor]:
    """Each map's columns of the matrix."""
    if not with_priors:
        return list(matrix.split([x.shape[1] for x in maps], 1))
    *own, repeated = matrix.split([x.shape[1] for x in maps[:-1]] + [maps[-1].shape[1] * len(matrix)], 1)
    return [*own, repeated.unflatten(1, (maps[-1].shape[1], -1)).sum(2)]


def _product(out: Tensor, matrix: Tensor, x: Tensor, start: Tensor | None) -> Tensor:
    """out = start + matrix·x, for maps. BLAS reads and writes both layouts, so changing them is free."""
    target, left, right = out.flatten(2), matrix.expand(x.shape[0], -1, -1), x.flatten(2)
    first = target if start is None or start is out else start.flatten(2).expand_as(target)
    if is_channels_last(out):  # into a transposed output, a CPU's bfloat16 product is 2,000 times slower
        target, first, left, right = target.mT, first.mT, right.mT, left.mT
    if start is None or start is out:
        target.baddbmm_(left, right, beta=int(start is out))
    else:
        torch.baddbmm(first, left, right, out=target)
    return out


class _Pointwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        channels_last: bool,
        with_priors: bool,
        matrix: Tensor,
        bias: Tensor | None,
        add: Tensor | None,
        *maps: Tensor,
    ) -> Tensor:
        blocks = _blocks(matrix, maps, with_priors)
        ctx.save_for_backward(*blocks, *maps)
        ctx.matrix_shape = matrix.shape
        out, start = empty_map(maps[0], channels_last, len(matrix)), add
        if bias is not None:
            start = bias[None, :, None, None] if add is None else torch.add(add, bias[:, None, None], out=out)
        for block, x in zip(blocks, maps, strict=True):
            start = _product(out, block, x, start)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, _, needs_matrix, needs_bias, needs_add, *needs_maps = ctx.needs_input_grad
        saved = ctx.saved_tensors
        blocks, maps = saved[: len(needs_maps)], saved[len(needs_maps) :]
        with no_autocast(grad):
            matrix_grad = _matrix_grad(grad, maps, ctx.matrix_shape) if needs_matrix else None
            map_grads = [
                _product(empty_map(x, is_channels_last(x)), block.T, grad, None) if needed else None
                for x, block, needed in zip(maps, blocks, needs_maps, strict=True)
            ]
        bias_grad = grad.sum((0, 2, 3)) if needs_bias else None
        return None, None, matrix_grad, bias_grad, grad if needs_add else None, *map_grads


def _matrix_grad(grad: Tensor, maps: Sequence[Tensor], shape: torch.Size) -> Tensor:
    """Each image's product is one partial sum. A prior's column then stands for all of its repeats."""
    widths, rows = [x.shape[1] for x in maps], grad.flatten(2)
    parts = grad.new_empty((grad.shape[0], shape[0], sum(widths)))
    for x, part in zip(maps, parts.split(widths, 2), strict=True):
        if grad.is_cpu:  # its bfloat16 product is fast only into a contiguous output
            part.copy_(rows @ x.flatten(2).mT)
        else:
            torch.bmm(rows, x.flatten(2).mT, out=part)
    total = parts.sum(0)
    if total.shape == shape:
        return total
    own, priors = total.split([sum(widths[:-1]), widths[-1]], 1)
    return torch.cat([own, *[prior.expand(-1, shape[0]) for prior in priors.split(1, 1)]], 1)
