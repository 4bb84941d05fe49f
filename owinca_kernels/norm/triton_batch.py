"""Batch norm in Triton: a pass for partial sums and a pass that applies them, each way.

A program takes a block of channels through its share of the pixels. Each map has a layout of its own.
A batch so small that one tile holds all of its pixels needs no partial sums, and takes one launch each way.
Options are run-time flags, and so are the memory formats of small maps, so that few variants are compiled.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, pointer_type, tensor

from owinca_kernels.gpu import table
from owinca_kernels.gpu.arithmetic import count_blocks, inverse_sqrt
from owinca_kernels.gpu.launch import MAX_SPLITS as _MAX_SPLITS
from owinca_kernels.gpu.launch import (
    Kernel,
    alignment,
    ceil_div,
    dense,
    is_pixel_rows,
    pixel_rows,
    planned,
    split_count,
)
from owinca_kernels.layout import is_channels_last

CHANNEL_BLOCK = 32
WHOLE_ELEMENTS = 4096  # in a tile that holds the whole batch
MAX_WHOLE_CHANNELS = 2**16  # so that its offsets fit 32 bits
MAX_STRIDED_ELEMENTS = 2**20  # in a map whose kernels are bound by latency, not by bandwidth
MAX_IMAGE_ELEMENTS = 2**30  # offsets within an image are 32-bit
SPLITS = tl.constexpr(_MAX_SPLITS)
# The bits of `formats`, each set if its map is channels-last. OTHER is the added map, or the gradient.
X, OTHER, OUT = tl.constexpr(1), tl.constexpr(2), tl.constexpr(4)


@dataclass(frozen=True)
class Layout:
    """What a kernel is compiled for."""

    block: int
    channel_block: int
    whole: bool  # one tile holds every image
    align_channels: int
    align_pixels: int
    formats: int | None  # None if the run-time argument gives them
    training: bool


@triton.jit
def _program(
    start: tensor, images: tensor, channels: tensor, pixels: tensor, formats: tensor, L: constexpr
) -> tl.tuple:
    """Its channels, its split, how many tiles the splits share, and sizes that allow wide loads."""
    program, blocks = start + tl.program_id(0), count_blocks(channels, L.channel_block)
    aligned = channels // L.align_channels * L.align_channels, pixels // L.align_pixels * L.align_pixels
    if L.formats is not None:
        formats = tl.full((), L.formats, tl.int32)
    size = (aligned[0], aligned[1], images, aligned[0], formats)
    channel = program % blocks * L.channel_block + tl.arange(0, L.channel_block)
    return channel, program // blocks, 1 if L.whole else images * count_blocks(pixels, L.block), size


@triton.jit
def _tile(
    x: tensor, tile: tensor, channel: tensor, size: tl.tuple, format_bit: constexpr, L: constexpr
) -> tl.tuple:
    """Pointers and mask of a tile, [channels, pixels]."""
    # A slice's pitch is the channels of the map that it is cut from.
    channels, pixels, images, pitch, formats = size
    if L.whole:
        place = tl.arange(0, L.block)[None, :]
        pixel, first, present = place % pixels, place // pixels * pitch * pixels, place < images * pixels
    else:
        blocks = count_blocks(pixels, L.block)
        pixel = (tile % blocks * L.block + tl.arange(0, L.block))[None, :]
        first, present = (tile // blocks).to(tl.int64) * pitch * pixels, pixel < pixels
    channels_last = (formats & format_bit) != 0
    offsets = pixel * tl.where(channels_last, pitch, 1) + channel[:, None] * tl.where(
        channels_last, 1, pixels
    )
    return x + first + offsets, (channel[:, None] < channels) & present


@triton.jit
def _load(
    x: tensor, tile: tensor, channel: tensor, size: tl.tuple, format_bit: constexpr, L: constexpr
) -> tensor:
    pointers, mask = _tile(x, tile, channel, size, format_bit, L)
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def _parts(parts: tensor, which: constexpr, channel: tensor, channels: tensor, splits: tensor) -> tensor:
    """One row of [splits, 3, C] from every split."""
    split = tl.arange(0, SPLITS)[:, None]
    return tl.load(
        parts + (split * 3 + which) * channels + channel, (split < splits) & (channel < channels), 0.0
    )


@triton.jit
def _moments(
    x: tensor, tile: tensor, channel: tensor, size: tl.tuple, count: tensor, L: constexpr
) -> tl.tuple:
    """The mean of a tile of `count` pixels, and its squares about that mean."""
    pointers, mask = _tile(x, tile, channel, size, X, L)
    values = tl.load(pointers, mask, 0.0).to(tl.float32)
    mean = tl.sum(values, 1) / count
    centred = tl.where(mask, values - mean[:, None], 0.0)
    return mean, tl.sum(centred * centred, 1)


@triton.jit
def _get_threshold(relu: tensor) -> tensor:
    """The ReLU's threshold. Without a ReLU it is NaN, with which every comparison is false."""
    return tl.where(relu != 0, 0.0, float("nan"))


@Kernel
def batch_sums(
    start: tensor,
    x: pointer_type,
    parts: pointer_type,
    images: tensor,
    channels: tensor,
    pixels: tensor,
    splits: tensor,
    formats: tensor,
    L: constexpr,
) -> None:
    """A split's count, mean and squares about that mean. Tiles are merged so, to avoid cancellation."""
    channel, split, tiles, size = _program(start, images, channels, pixels, formats, L)
    count = tl.zeros((L.channel_block,), tl.float32)
    mean, squares = tl.zeros_like(count), tl.zeros_like(count)
    for tile in range(split, tiles, splits):
        present = tl.minimum(pixels - tile % count_blocks(pixels, L.block) * L.block, L.block).to(tl.float32)
        own, own_squares = _moments(x, tile, channel, size, present, L)
        apart, share = own - mean, present / (count + present)
        squares += own_squares + apart * apart * count * share
        mean += apart * share
        count += present
    place, inside = parts + split * 3 * channels + channel, channel < channels
    tl.store(place, count, inside)
    tl.store(place + channels, mean, inside)
    tl.store(place + 2 * channels, squares, inside)


@Kernel
def batch_apply(
    start: tensor,
    x: pointer_type,
    weight: pointer_type,
    bias: pointer_type,
    shift: pointer_type,
    updated_mean: pointer_type,
    updated_variance: pointer_type,
    updated_batches: pointer_type,
    add: pointer_type,
    parts: pointer_type,
    out: pointer_type,
    statistics: pointer_type,
    momentum: tensor,
    eps: tensor,
    has_shift: tensor,
    has_add: tensor,
    relu: tensor,
    images: tensor,
    channels: tensor,
    pixels: tensor,
    splits: tensor,
    formats: tensor,
    L: constexpr,
) -> None:
    channel, split, tiles, size = _program(start, images, channels, pixels, formats, L)
    inside = channel < channels
    # Triton 3.9's interpreter refuses `inside & (split == 0)` as a mask.
    owned = channel < tl.where(split == 0, channels, 0)
    moved = tl.load(shift + channel, channel < channels * has_shift, 0.0)
    if L.training:
        total = images.to(tl.float32) * pixels
        if L.whole:
            mean, squares = _moments(x, 0, channel, size, total, L)
        else:
            counts = _parts(parts, 0, channel, channels, splits)
            means = _parts(parts, 1, channel, channels, splits)
            mean = tl.sum(means * (counts / total), 0)
            apart = means - mean
            squares = tl.sum(_parts(parts, 2, channel, channels, splits) + counts * apart * apart, 0)
        variance = squares / total
        kept = tl.load(updated_mean + channel, owned, 0.0)
        tl.store(updated_mean + channel, kept + momentum * (mean + moved - kept), owned)
        kept = tl.load(updated_variance + channel, owned, 0.0)
        tl.store(updated_variance + channel, kept + momentum * (squares / (total - 1) - kept), owned)
        if start + tl.program_id(0) == 0:
            tl.store(updated_batches, tl.load(updated_batches) + 1)
    else:
        mean = tl.load(updated_mean + channel, inside, 0.0) - moved
        variance = tl.load(updated_variance + channel, inside, 1.0)
    inverse = inverse_sqrt(variance + eps)
    tl.store(statistics + channel, mean, owned)
    tl.store(statistics + channels + channel, inverse, owned)
    gain, offset = tl.load(weight + channel, inside, 0.0) * inverse, tl.load(bias + channel, inside, 0.0)
    threshold = _get_threshold(relu)
    for tile in range(split, tiles, splits):
        y = (_load(x, tile, channel, size, X, L) - mean[:, None]) * gain[:, None] + offset[:, None]
        y = tl.where(y < threshold, 0.0, y)  # tl.maximum would hide a NaN
        if add is not None:
            y += _load(add, tile, channel, (size[0] * has_add, size[1], size[2], size[3], formats), OTHER, L)
        pointers, mask = _tile(out, tile, channel, size, OUT, L)
        tl.store(pointers, y, mask)


@triton.jit
def _slope(
    maps: tl.tuple, tile: tensor, channel: tensor, size: tl.tuple, norm: tl.tuple, L: constexpr
) -> tl.tuple:
    """The gradient before the ReLU, and x less its mean."""
    grad, pitch, x = maps
    centred = _load(x, tile, channel, size, X, L) - norm[0][:, None]
    slope = _load(grad, tile, channel, (size[0], size[1], size[2], pitch, size[4]), OTHER, L)
    return tl.where(centred * norm[1][:, None] + norm[2][:, None] <= norm[3], 0.0, slope), centred


@Kernel
def batch_backward(
    start: tensor,
    grad: pointer_type,
    x: pointer_type,
    weight: pointer_type,
    bias: pointer_type,
    statistics: pointer_type,
    parts: pointer_type,
    x_grad: pointer_type,
    vector_grads: pointer_type,
    relu: tensor,
    pitch: tensor,
    images: tensor,
    channels: tensor,
    pixels: tensor,
    splits: tensor,
    formats: tensor,
    L: constexpr,
) -> None:
    """Without x_grad it writes the partial sums, and with it, it applies them."""
    channel, split, tiles, size = _program(start, images, channels, pixels, formats, L)
    inside = channel < channels
    mean, inverse = (
        tl.load(statistics + channel, inside, 0.0),
        tl.load(statistics + channels + channel, inside, 0.0),
    )
    gain, offset = tl.load(weight + channel, inside, 0.0) * inverse, tl.load(bias + channel, inside, 0.0)
    maps, norm = (
        (grad, pitch // L.align_channels * L.align_channels, x),
        (mean, gain, offset, _get_threshold(relu)),
    )
    if x_grad is None:
        moment, total = tl.zeros_like(mean), tl.zeros_like(mean)
    else:
        if L.whole:
            slopes, deviations = _slope(maps, 0, channel, size, norm, L)
            moment, total = tl.sum(slopes * deviations, 1) * inverse, tl.sum(slopes, 1)
        else:
            moment = tl.sum(_parts(parts, 0, channel, channels, splits), 0) * inverse
            total = tl.sum(_parts(parts, 1, channel, channels, splits), 0)
        owned = channel < tl.where(split == 0, channels, 0)
        tl.store(vector_grads + channel, moment, owned)
        tl.store(vector_grads + channels + channel, total, owned)
        tl.store(
            vector_grads + 2 * channels + channel, tl.zeros_like(total) if L.training else total * gain, owned
        )
        moment *= inverse / (images.to(tl.float32) * pixels)
        total /= images.to(tl.float32) * pixels
    for tile in range(split, tiles, splits):
        slope, centred = _slope(maps, tile, channel, size, norm, L)
        if x_grad is None:
            moment += tl.sum(slope * centred, 1)
            total += tl.sum(slope, 1)
        else:
            if L.training:
                slope -= total[:, None] + centred * moment[:, None]
            pointers, mask = _tile(x_grad, tile, channel, size, X, L)
            tl.store(pointers, slope * gain[:, None], mask)
    if x_grad is None:
        tl.store(parts + split * 3 * channels + channel, moment, inside)
        tl.store(parts + (split * 3 + 1) * channels + channel, total, inside)


class Plan(NamedTuple):
    programs: int
    tile: table.Tile
    arguments: tuple[int, int, int, int, int]  # images, channels, pixels, splits and formats
    layout: Layout
    sums_layout: Layout  # for batch_sums, which reads only x


def _encode_formats(channels_last: tuple[bool, ...]) -> int:
    return sum(flag << index for index, flag in enumerate(channels_last))


def _get_alignments(x: Tensor, channels_last: tuple[bool, ...]) -> tuple[int, int]:
    """Of channels and of pixels. An axis that is contiguous in no map gets 1, to share a variant."""
    return (
        alignment(x.shape[1], x.itemsize) if any(channels_last) else 1,
        1 if all(channels_last) else alignment(x.shape[2] * x.shape[3], x.itemsize),
    )


@planned
def _plan(x: Tensor, training: bool, channels_last: tuple[bool, ...]) -> Plan:
    """`channels_last` has a flag for each map, in the order of the bits of `formats`."""
    images, channels, pixels = x.shape[0], x.shape[1], x.shape[2] * x.shape[3]
    if all(channels_last) and x.numel() <= MAX_IMAGE_ELEMENTS:  # tiles may then span images
        images, pixels = 1, images * pixels
    narrow = any(alignment(channels if flag else pixels, x.itemsize) == 1 for flag in channels_last)
    tile = table.tile("batch_norm_whole", 4, x.device)
    whole = images * pixels <= tile.block and channels <= MAX_WHOLE_CHANNELS
    if not whole:  # narrow loads keep an address for each element, so they take a smaller tile
        tile = table.tile("batch_norm", 8 if narrow else 4, x.device)
        if not (training or narrow):  # with no sums over a tile, only its bytes matter
            tile = tile._replace(block=tile.block * 2 // x.itemsize)
    channel_block = max(WHOLE_ELEMENTS // tile.block, 1) if whole else CHANNEL_BLOCK
    blocks = ceil_div(channels, channel_block)
    splits = 1 if whole else split_count(blocks, tile, images * ceil_div(pixels, tile.block))

    def create_layout(flags: tuple[bool, ...]) -> Layout:
        if whole or (narrow and x.numel() <= MAX_STRIDED_ELEMENTS):
            return Layout(tile.block, channel_block, whole, 1, 1, None, training)
        alignments = _get_alignments(x, flags)
        return Layout(tile.block, channel_block, whole, *alignments, _encode_formats(flags), training)

    arguments = images, channels, pixels, splits, _encode_formats(channels_last)
    return Plan(
        blocks * splits, tile, arguments, create_layout(channels_last), create_layout(channels_last[:1])
    )


def _memory(x: Tensor) -> tuple[Tensor, bool]:
    """A map in the order of its memory, and whether that is channels-last."""
    last = is_channels_last(x) or is_pixel_rows(x)
    return pixel_rows(x) if last else dense(x), last


def batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    shift: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    batches: Tensor,
    add: Tensor | None,
    out: Tensor,
    statistics: Tensor,
    training: bool,
    momentum: float,
    eps: float,
    relu: bool,
) -> None:
    (source, x_last), (target, out_last) = _memory(x), _memory(out)
    other, other_last = (source, x_last) if add is None else _memory(add)
    programs, tile, arguments, layout, sums_layout = _plan(x, training, (x_last, other_last, out_last))
    parts = None
    if training and not layout.whole:
        parts = statistics.new_empty((arguments[3], 3, x.shape[1]))
        batch_sums(programs, tile, source, parts, *arguments, sums_layout)
    vectors = dense(weight), dense(bias), dense(bias if shift is None else shift), running_mean, running_var
    # A masked load of an absent map would cost the variants for large maps registers.
    addend = None if add is None and layout.formats is not None else other
    tensors = source, *vectors, batches, addend, parts, target, statistics
    flags = int(shift is not None), int(add is not None), int(relu)
    batch_apply(programs, tile, *tensors, float(momentum), float(eps), *flags, *arguments, layout)


def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    statistics: Tensor,
    x_grad: Tensor,
    vector_grads: Tensor,
    training: bool,
    relu: bool,
) -> None:
    (slopes, grad_last), (source, x_last) = _memory(grad), _memory(x)
    programs, tile, arguments, layout, _ = _plan(x, training, (x_last, grad_last))
    parts = None if layout.whole else statistics.new_empty((arguments[3], 3, x.shape[1]))
    inputs = slopes, source, dense(weight), dense(bias), dense(statistics), parts
    scalars = int(relu), slopes.stride(0) if grad_last else x.shape[1], *arguments
    if not layout.whole:
        batch_backward(programs, tile, *inputs, None, None, *scalars, layout)
    batch_backward(programs, tile, *inputs, _memory(x_grad)[0], vector_grads, *scalars, layout)
