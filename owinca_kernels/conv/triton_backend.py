"""The thin convolutions in Triton. A program takes one group's inputs to its outputs, on a block of pixels.

A group has one filter or two. Two come from one weight, with neighbouring outputs, or from two, with their
outputs in the two halves of the result.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, pointer_type, tensor

from owinca_kernels.gpu import table
from owinca_kernels.gpu.arithmetic import count_blocks, gelu_gate, gelu_gate_slope
from owinca_kernels.gpu.launch import Kernel, ceil_div, dense, empty, planned


@dataclass(frozen=True)
class Layout:
    """What a kernel is compiled for."""

    inputs: int  # of a group
    first_side: int
    second_side: int  # 0 for a group with one filter
    step: int  # 2 if the filters are neighbours in one weight, or else 1
    gated: bool
    block: int


@triton.jit
def _program(start: tensor, share: tl.tuple, size: tl.tuple, L: constexpr) -> tl.tuple:
    """Its group and row of partial sums, its pixels, and where its input and its two outputs start."""
    image_stride, groups = share
    length = size[0] * size[1]
    program, blocks = start + tl.program_id(0), count_blocks(length, L.block)
    block, group, image = (
        program % blocks,
        program // blocks % groups,
        (program // blocks // groups).to(tl.int64),
    )
    source = image * image_stride + group * L.inputs * length
    first = (image * groups * (2 if L.second_side else 1) + group * L.step) * length
    second = first + (length if L.step == 2 else groups * length)
    pixel = block * L.block + tl.arange(0, L.block)
    return group, image * blocks + block, (pixel, pixel % size[1], length, size[1]), source, first, second


@triton.jit
def _shifted(plane: tensor, place: tl.tuple, down: tensor, across: constexpr) -> tensor:
    """The plane that far from each pixel, with zeros beyond the map."""
    pixel, column, length, width = place
    moved = pixel + down * width
    inside = (moved >= 0) & (moved < length)
    if across < 0:
        inside &= column >= -across
    if across > 0:
        inside &= column < width - across
    return tl.load(plane + (down * width + across) + pixel, inside, 0.0).to(tl.float32)


@triton.jit
def _tap(weight: tensor, side: constexpr, channel: tensor, down: tensor, across: constexpr) -> tensor:
    return weight + ((channel * side + down + side // 2) * side + across + side // 2)


@triton.jit
def _filters(group: tensor, L: constexpr) -> tl.tuple:
    """Where the group's two filters start in their weights."""
    second = group * L.step + L.step - 1
    return group * (L.step * L.inputs * L.first_side**2), second * (L.inputs * L.second_side**2)


@Kernel
def grouped_forward(
    start: tensor,
    x: pointer_type,
    first: pointer_type,
    second: pointer_type,
    grad: pointer_type,
    out: pointer_type,
    has_grad: tensor,
    image_stride: tensor,
    groups: tensor,
    height: tensor,
    width: tensor,
    L: constexpr,
) -> None:
    """If `has_grad` is 1, it writes the gradient before the gate."""
    group, _row, place, source, one, two = _program(start, (image_stride, groups), (height, width), L)
    filters = _filters(group, L)
    reach: constexpr = (L.second_side if L.second_side else L.first_side) // 2
    near: constexpr = L.first_side // 2
    sums = tl.zeros((L.block,), tl.float32)
    others = tl.zeros_like(sums)
    for channel in range(L.inputs):
        # Unrolled, the 25 taps of a 5 × 5 filter take twice as long to compile.
        for down in tl.range(-reach, reach + 1, loop_unroll_factor=3 if reach == 1 else 1):
            for across in tl.static_range(-reach, reach + 1):
                value = _shifted(x + source + channel * place[2], place, down, across)
                if across * across <= near * near:
                    in_filter = down * down <= near * near
                    tap = tl.load(
                        _tap(first + filters[0], L.first_side, channel, down, across), in_filter, 0.0
                    )
                    sums = tl.where(in_filter, sums + value * tap, sums)
                if L.second_side:
                    others += value * tl.load(_tap(second + filters[1], L.second_side, channel, down, across))
    _store(out, grad, has_grad, one, sums, place, L)
    if L.second_side:
        _store(out, grad, has_grad, two, others, place, L)


@triton.jit
def _store(
    out: tensor, grad: tensor, has_grad: tensor, plane: tensor, sums: tensor, place: tl.tuple, L: constexpr
) -> None:
    if L.gated:
        if has_grad != 0:
            sums = gelu_gate_slope(sums) * _shifted(grad + plane, place, 0, 0)
        else:
            sums = gelu_gate(sums)
    tl.store(out + plane + place[0], sums, place[0] < place[2])


@triton.jit
def _through_filter(
    grad: tensor,
    weight: tensor,
    parts: tensor,
    values: tl.tuple,
    totals: tl.tuple,
    place: tl.tuple,
    side: constexpr,
    L: constexpr,
) -> tl.tuple:
    """Each shifted gradient serves the inputs' gradients, in `totals`, and the weights' alike."""
    one, two = totals
    for down in range(-(side // 2), side // 2 + 1):
        for across in tl.static_range(-(side // 2), side // 2 + 1):
            slope = _shifted(grad, place, -down, -across)
            one += slope * tl.load(_tap(weight, side, 0, down, across))
            tl.store(_tap(parts, side, 0, down, across), tl.sum(slope * values[0]))
            if L.inputs == 2:
                two += slope * tl.load(_tap(weight, side, 1, down, across))
                tl.store(_tap(parts, side, 1, down, across), tl.sum(slope * values[1]))
    return one, two


@Kernel
def grouped_backward(
    start: tensor,
    grad: pointer_type,
    x: pointer_type,
    first: pointer_type,
    second: pointer_type,
    x_grad: pointer_type,
    first_parts: pointer_type,
    second_parts: pointer_type,
    parts_stride: tensor,
    image_stride: tensor,
    groups: tensor,
    height: tensor,
    width: tensor,
    L: constexpr,
) -> None:
    group, row, place, source, one, two = _program(start, (image_stride, groups), (height, width), L)
    filters = _filters(group, L)
    zeros = tl.zeros((L.block,), tl.float32)
    values = (
        _shifted(x + source, place, 0, 0),
        _shifted(x + source + place[2], place, 0, 0) if L.inputs == 2 else zeros,
    )
    sums = first_parts + row * parts_stride + filters[0]
    totals = _through_filter(
        grad + one, first + filters[0], sums, values, (zeros, zeros), place, L.first_side, L
    )
    if L.second_side:
        sums = second_parts + row * parts_stride + filters[1]
        totals = _through_filter(
            grad + two, second + filters[1], sums, values, totals, place, L.second_side, L
        )
    for channel in tl.static_range(L.inputs):
        tl.store(x_grad + source + channel * place[2] + place[0], totals[channel], place[0] < place[2])


@planned
def _plan(
    kernel: str, x: Tensor, gated: bool, *weights: Tensor
) -> tuple[int, table.Tile, tuple[object, ...]]:
    images, channels, height, width = x.shape
    inputs, tile = weights[0].shape[1], table.tile(kernel, 4, x.device)
    groups = channels // inputs
    step = weights[0].shape[0] // groups
    second_side = weights[-1].shape[2] if step * len(weights) == 2 else 0
    layout = Layout(inputs, weights[0].shape[2], second_side, step, gated, tile.block)
    return images * groups * ceil_div(height * width, tile.block), tile, (groups, height, width, layout)


def forward(x: Tensor, weights: list[Tensor], gated: bool, out: Tensor, grad: Tensor | None = None) -> None:
    programs, tile, arguments = _plan("grouped_forward", x, gated, *weights)
    tensors = x, dense(weights[0]), dense(weights[-1]), x if grad is None else grad, out
    grouped_forward(programs, tile, *tensors, int(grad is not None), x.stride(0), *arguments)


def partial_sums(x: Tensor, size: int) -> Tensor:
    blocks = ceil_div(x.shape[2] * x.shape[3], table.tile("grouped_backward", 4, x.device).block)
    return x.new_empty((x.shape[0] * blocks, size), dtype=torch.float32)


def backward(
    grad: Tensor, x: Tensor, weights: list[Tensor], gated: bool, x_grad: Tensor, parts: tuple[Tensor, ...]
) -> None:
    """As the cpu backend's. x and x_grad have the same strides."""
    grad = dense(grad)
    if gated:
        incoming, grad = grad, empty(grad)
        forward(x, weights, gated, grad, incoming)
    programs, tile, arguments = _plan("grouped_backward", x, False, *weights)
    tensors = grad, x, dense(weights[0]), dense(weights[-1]), x_grad, parts[0], parts[-1]
    grouped_backward(programs, tile, *tensors, parts[0].stride(0), x_grad.stride(0), *arguments)
