"""Reverse attention in Triton. A program takes a block of one image's pixels through all channels."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, pointer_type, tensor

from owinca_kernels.gpu import table
from owinca_kernels.gpu.arithmetic import count_blocks, magnitude, over_length
from owinca_kernels.gpu.launch import Kernel, alignment, ceil_div, dense, fresh, pixel_rows, planned

CHANNEL_BLOCK = tl.constexpr(64)


@triton.jit
def _pixels(start: tensor, pixels: tensor, block: constexpr) -> tl.tuple:
    program, blocks = start + tl.program_id(0), count_blocks(pixels, block)
    return (program // blocks).to(tl.int64), program % blocks * block + tl.arange(0, block)


@triton.jit
def _terms(priors: tensor, spectrum: tensor, offsets: tensor, inside: tensor) -> tl.tuple:
    """What one prior leaves out in each domain, and its spectrum's parts and length."""
    real, imaginary = (
        tl.load(spectrum + 2 * offsets, inside, 0.0),
        tl.load(spectrum + 2 * offsets + 1, inside, 0.0),
    )
    length = magnitude(real, imaginary)
    return tl.sigmoid(-tl.load(priors + offsets, inside, 0.0)), tl.sigmoid(-length), real, imaginary, length


@triton.jit
def _weight(priors: tensor, spectrum: tensor, place: tl.tuple, count: tensor, pixels: tensor) -> tensor:
    image, pixel = place
    weight = tl.zeros(pixel.shape, tl.float32)
    for prior in range(count):
        terms = _terms(priors, spectrum, (image * count + prior) * pixels + pixel, pixel < pixels)
        weight += terms[0] + terms[1]
    return weight


@triton.jit
def _weigh(
    source: tensor, out: tensor, x: tensor, weight: tensor, place: tl.tuple, size: tl.tuple, align: constexpr
) -> tensor:
    """out = source·weight. Given x, it returns the sum of source·x over the channels."""
    pitch, channels, pixels = size[0] // align * align, size[1] // align * align, size[2]
    row, total = (place[0] * pixels + place[1])[:, None], tl.zeros_like(weight)
    for chunk in range(count_blocks(channels, CHANNEL_BLOCK)):
        channel = chunk * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)
        mask = (place[1] < pixels)[:, None] & (channel < channels)
        values = tl.load(source + row * pitch + channel, mask, 0.0).to(tl.float32)
        tl.store(out + row * channels + channel, values * weight[:, None], mask)
        if x is not None:
            total += tl.sum(values * tl.load(x + row * channels + channel, mask, 0.0).to(tl.float32), 1)
    return total


@Kernel
def reverse_forward(
    start: tensor,
    x: pointer_type,
    priors: pointer_type,
    spectrum: pointer_type,
    out: pointer_type,
    count: tensor,
    channels: tensor,
    pixels: tensor,
    align: constexpr,
    block: constexpr,
) -> None:
    place = _pixels(start, pixels, block)
    _weigh(
        x,
        out,
        None,
        _weight(priors, spectrum, place, count, pixels),
        place,
        (channels, channels, pixels),
        align,
    )


@Kernel
def reverse_backward(
    start: tensor,
    grad: pointer_type,
    x: pointer_type,
    priors: pointer_type,
    spectrum: pointer_type,
    x_grad: pointer_type,
    priors_grad: pointer_type,
    spectrum_grad: pointer_type,
    pitch: tensor,
    count: tensor,
    channels: tensor,
    pixels: tensor,
    align: constexpr,
    block: constexpr,
) -> None:
    place = _pixels(start, pixels, block)
    weight = _weight(priors, spectrum, place, count, pixels)
    weight_grad = _weigh(grad, x_grad, x, weight, place, (pitch, channels, pixels), align)
    for prior in range(count):
        offsets, inside = (place[0] * count + prior) * pixels + place[1], place[1] < pixels
        spatial, spectral, real, imaginary, length = _terms(priors, spectrum, offsets, inside)
        tl.store(priors_grad + offsets, weight_grad * spatial * (spatial - 1), inside)
        factor = over_length(weight_grad * spectral * (spectral - 1), length)
        tl.store(spectrum_grad + 2 * offsets, real * factor, inside)
        tl.store(spectrum_grad + 2 * offsets + 1, imaginary * factor, inside)


@planned
def _plan(x: Tensor, count: int) -> tuple[int, table.Tile, tuple[int, ...]]:
    (images, channels, height, width), tile = x.shape, table.tile("reverse_weigh", 4, x.device)
    arguments = count, channels, height * width, alignment(channels, x.itemsize), tile.block
    return images * ceil_div(height * width, tile.block), tile, arguments


def forward(x: Tensor, priors: Tensor, spectrum: Tensor, out: Tensor) -> None:
    """x and out are channels-last."""
    programs, tile, arguments = _plan(x, priors.shape[1])
    reverse_forward(
        programs, tile, pixel_rows(x), dense(priors), dense(spectrum), pixel_rows(out), *arguments
    )


def backward(
    grad: Tensor,
    x: Tensor,
    priors: Tensor,
    spectrum: Tensor,
    x_grad: Tensor,
    priors_grad: Tensor,
    spectrum_grad: Tensor,
) -> None:
    (programs, tile, arguments), rows = _plan(x, priors.shape[1]), pixel_rows(grad)
    inputs = rows, pixel_rows(x), dense(priors), dense(spectrum)
    outputs = pixel_rows(x_grad), priors_grad, fresh(spectrum_grad)
    reverse_backward(programs, tile, *inputs, *outputs, rows.stride(0), *arguments)
