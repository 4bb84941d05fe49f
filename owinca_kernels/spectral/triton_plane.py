"""One program takes a half-precision plane through its transform, its gate and back, on tensor cores.

Operands are float16, so a plane is first divided by its largest value. Cosines and sines share each product.
They alternate along the columns, and every 8 rows, which leaves a bin's four sums in one thread's registers.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, pointer_type, tensor

from owinca_kernels.gpu import table
from owinca_kernels.gpu.arithmetic import magnitude
from owinca_kernels.gpu.launch import Kernel, ceil_div, dense, planned
from owinca_kernels.gpu.small_maps import MAX_SMALL_SIDE
from owinca_kernels.spectral.product_shapes import MAX_SIDE, Saved
from owinca_kernels.spectral.triton_basis import (
    ACROSS,
    DOWN,
    bin_address,
    get_row_alignment,
    get_tile_side,
    half_plane_pitch,
    load_waves,
)
from owinca_kernels.spectral.triton_parts import (
    gelu_gate,
    gelu_gate_growth,
    is_paired,
    multiplicity,
    opposite,
)

# The kernel's modes. A compiled variant serves a range of them, and branches at run time.
FILTER, FILTER_SAVING, FILTER_BACKWARD, MAGNITUDE, MAGNITUDE_BACKWARD = map(tl.constexpr, range(5))


@dataclass(frozen=True)
class Layout:
    """What the kernel is compiled for."""

    height: int  # as a tile side
    rows: int  # the cosines and sines of one step down
    steps_down: int
    width: int
    columns: int
    steps_across: int
    align: int
    first_mode: int
    last_mode: int


@triton.jit
def _is_mode(mode: tensor, expected: constexpr, L: constexpr) -> tensor:
    """A constant where the variant's range of modes decides it, so that the compiler removes the branch."""
    in_range: constexpr = L.first_mode <= expected and expected <= L.last_mode
    return ((mode == expected) | (L.first_mode == L.last_mode)) & in_range


@triton.jit
def _waves_down(basis: tensor, step: tensor, row: tensor, y: tensor, L: constexpr) -> tensor:
    return load_waves(basis, DOWN, row // 8 % 2, step * (L.rows // 2) + row // 16 * 8 + row % 8, y)


@triton.jit
def _split_rows(sums: tensor, L: constexpr) -> tl.tuple:
    grouped = tl.permute(tl.reshape(sums, (L.rows // 16, 2, 8, L.columns // 2)), (0, 2, 3, 1))
    return tl.split(tl.reshape(grouped, (L.rows // 2, L.columns // 2, 2)))


@triton.jit
def _join_rows(cosines: tensor, sines: tensor, L: constexpr) -> tensor:
    grouped = tl.reshape(tl.join(cosines, sines), (L.rows // 16, 8, L.columns // 2, 2))
    return tl.reshape(tl.permute(grouped, (0, 3, 1, 2)), (L.rows, L.columns // 2))


@triton.jit
def _to_bins(sums: tensor, L: constexpr) -> tl.tuple:
    """The conjugates of X[u, v] and of X[−u, v], each as its two parts."""
    cosines, sines = tl.split(tl.reshape(sums, (L.rows, L.columns // 2, 2)))
    cc, sc = _split_rows(cosines, L)
    cs, ss = _split_rows(sines, L)
    return (cc - ss, cs + sc), (cc + ss, cs - sc)


@triton.jit
def _from_bins(a: tl.tuple, b: tl.tuple, L: constexpr) -> tensor:
    cosines = _join_rows((a[0] + b[0]).to(tl.float16), (a[1] - b[1]).to(tl.float16), L)
    sines = _join_rows((a[1] + b[1]).to(tl.float16), (b[0] - a[0]).to(tl.float16), L)
    return tl.reshape(tl.join(cosines, sines), (L.rows, L.columns))


@triton.jit
def _peak(values: tensor) -> tensor:
    return tl.maximum(tl.max(tl.abs(values)), 1e-30)


@triton.jit
def _get_pixel_offsets(u: tensor, v: tensor, size: tl.tuple, mirrored: constexpr) -> tl.tuple:
    """The offsets in a whole plane of the bins (u, v) or (−u, v), and of their opposite frequencies."""
    height, width, _pitch = size
    row = opposite(u, height) if mirrored else u
    return row[:, None] * width + v, opposite(row, height)[:, None] * width + opposite(v, width)


@triton.jit
def _store_magnitudes(
    bins: tl.tuple, u: tensor, v: tensor, plane: tl.tuple, size: tl.tuple, mirrored: constexpr
) -> None:
    """Writes GELU(t)·t for the gated magnitudes t of the bins (u, v) or (−u, v), and of their opposites."""
    gates, out, peak = plane
    height, width, pitch = size
    offsets, readable, writable = bin_address(u, v, height, pitch, mirrored)
    gate = tl.load(gates + offsets, readable, 0.0).to(tl.float32)
    result = gelu_gate(gate * (magnitude(bins[0], bins[1]) * peak)).to(out.dtype.element_ty)
    direct, mirror = _get_pixel_offsets(u, v, size, mirrored)
    tl.store(out + direct, result, writable & (2 * v <= width))
    tl.store(out + mirror, result, writable & is_paired(v, width))


@triton.jit
def _gate_bins(
    bins: tl.tuple,
    u: tensor,
    v: tensor,
    plane: tl.tuple,
    size: tl.tuple,
    mode: tensor,
    mirrored: constexpr,
    L: constexpr,
) -> tl.tuple:
    """Gates the bins (u, v) or (−u, v) for the inverse, and writes what else this pass takes from them."""
    real, imaginary = bins
    gates, spectrum, gate_grad, grad, peak, other_peak = plane
    height, width, pitch = size
    offsets, readable, writable = bin_address(u, v, height, pitch, mirrored)
    if _is_mode(mode, FILTER_BACKWARD, L):
        product = real * tl.load(spectrum + offsets, readable, 0.0).to(tl.float32)
        product += imaginary * tl.load(spectrum + height * pitch + offsets, readable, 0.0).to(tl.float32)
        tl.store(gate_grad + offsets, product * (peak / (height * width) * other_peak), writable)
    if _is_mode(mode, FILTER_SAVING, L):
        tl.store(spectrum + offsets, real, writable)
        tl.store(spectrum + height * pitch + offsets, imaginary, writable)
    # Loaded any earlier, the gate spills on sm_86.
    gate = tl.load(gates + offsets, readable, 0.0).to(tl.float32)
    if _is_mode(mode, MAGNITUDE_BACKWARD, L):
        direct, mirror = _get_pixel_offsets(u, v, size, mirrored)
        length = magnitude(real, imaginary) * peak
        even = tl.load(grad + direct, readable & (v < width), 0.0).to(tl.float32)
        even += tl.load(grad + mirror, readable & (v < width), 0.0).to(tl.float32)
        factor = 0.5 * even * gate * gelu_gate_growth(gate * length)
        tl.store(gate_grad + offsets, factor * length * length, writable)
        gate *= factor * (1 / other_peak)
    # Dividing by one side now keeps the inverse's first sums in the middle of float16's range.
    gate *= multiplicity(u, height)[:, None] * (multiplicity(v, width) * (0.5 / width))
    return real * gate, imaginary * gate


@Kernel
def spectral_plane(
    start: tensor,
    source: pointer_type,
    grad: pointer_type,
    basis: pointer_type,
    gates: pointer_type,
    spectrum: pointer_type,
    peaks: pointer_type,
    signs: pointer_type,
    gate_grad: pointer_type,
    out: pointer_type,
    height: tensor,
    width: tensor,
    mode: tensor,
    L: constexpr,
) -> None:
    """`source` is what is transformed: the gradient in the filter's backward pass, and otherwise the map.

    Backward, `out` is the map's gradient with the gate held fixed.
    """
    plane, width = (start + tl.program_id(0)).to(tl.int64), width // L.align * L.align
    pitch = half_plane_pitch(width)
    first, first_bin = plane * (height * width), plane * (height * pitch)
    y, x, row, column = (
        tl.arange(0, L.height),
        tl.arange(0, L.width),
        tl.arange(0, L.rows),
        tl.arange(0, L.columns),
    )
    pixels, inside = y[:, None] * width + x, (y < height)[:, None] & (x < width)
    other_peak = 1.0
    if _is_mode(mode, MAGNITUDE_BACKWARD, L):
        other_peak = _peak(tl.load(grad + first + pixels, inside, 0.0).to(tl.float32))
    values = tl.load(source + first + pixels, inside, 0.0).to(tl.float32)
    if _is_mode(mode, FILTER_BACKWARD, L):
        values *= tl.load(signs + first + pixels, inside, 0).to(tl.float32)
        other_peak = tl.load(peaks + plane)
    peak = _peak(values)
    if _is_mode(mode, FILTER_SAVING, L):
        tl.store(peaks + plane, peak)
    values = (values * (1 / peak)).to(tl.float16)
    own = (
        gates + first_bin,
        spectrum + 2 * first_bin,
        gate_grad + first_bin,
        grad + first,
        peak,
        other_peak,
    )
    size, inverts = (height, width, pitch), ~_is_mode(mode, MAGNITUDE, L)

    total = tl.zeros((L.height, L.width), tl.float32)
    for down in range(L.steps_down):
        u = down * (L.rows // 2) + tl.arange(0, L.rows // 2)
        lines = tl.dot(_waves_down(basis, down, row[:, None], y[None, :], L), values).to(tl.float16)
        gated_lines = tl.zeros((L.rows, L.width), tl.float32)
        for across in range(L.steps_across):
            v = across * (L.columns // 2) + tl.arange(0, L.columns // 2)
            frequency = across * (L.columns // 2) + column[:, None] // 2
            waves = load_waves(basis, ACROSS, column[:, None] % 2, frequency, x[None, :])
            upper, lower = _to_bins(tl.dot(lines, tl.trans(waves)), L)
            if inverts:
                gated_upper = _gate_bins(upper, u, v, own, size, mode, False, L)
                gated_lower = _gate_bins(lower, u, v, own, size, mode, True, L)
                gated_lines = tl.dot(_from_bins(gated_upper, gated_lower, L), waves, gated_lines)
            else:
                _store_magnitudes(upper, u, v, (gates + first_bin, out + first, peak), size, False)
                _store_magnitudes(lower, u, v, (gates + first_bin, out + first, peak), size, True)
        if inverts:
            total = tl.dot(
                _waves_down(basis, down, row[None, :], y[:, None], L), gated_lines.to(tl.float16), total
            )

    if inverts:
        magnitude_backward = _is_mode(mode, MAGNITUDE_BACKWARD, L)
        total *= tl.where(magnitude_backward, peak * other_peak * width, peak / height)
        if _is_mode(mode, FILTER_SAVING, L):
            tl.store(signs + first + pixels, (total > 0).to(tl.int8) - (total < 0).to(tl.int8), inside)
        backward = magnitude_backward | _is_mode(mode, FILTER_BACKWARD, L)
        tl.store(out + first + pixels, tl.where(backward, total, tl.abs(total)), inside)


def _axis(size: int, most: int) -> tuple[int, int, int]:
    """The tile side, the cosines and sines in a step, and the steps."""
    waves = 2 * (size // 2 + 1)
    step = get_tile_side(waves) if waves <= most else most // 2
    return get_tile_side(size), step, ceil_div(waves, step)


@planned
def _plan(x: Tensor, mode: int) -> tuple[table.Tile, Layout]:
    height, width = x.shape[2:]
    # The mirrored loads of the magnitude's backward pass take many registers, so it has a variant of its own.
    if max(height, width) < MAX_SMALL_SIDE:
        modes, across = (FILTER, MAGNITUDE_BACKWARD), MAX_SIDE
    elif mode == MAGNITUDE_BACKWARD.value:
        modes, across = (MAGNITUDE_BACKWARD, MAGNITUDE_BACKWARD), MAX_SIDE // 2
    else:
        modes, across = (FILTER, MAGNITUDE), MAX_SIDE
    axes = *_axis(height, MAX_SIDE), *_axis(width, across)
    layout = Layout(*axes, get_row_alignment(width), modes[0].value, modes[1].value)
    side = max(layout.height, layout.rows, layout.width, layout.columns)
    return table.tile("spectral_plane", side, x.device), layout


def _launch(
    source: Tensor, grad: Tensor, saved: Saved, gate_grad: Tensor, out: Tensor, mode: constexpr
) -> None:
    (batch, channels, height, width), (tile, layout) = source.shape, _plan(source, mode.value)
    kept = map(dense, (saved.rounded_basis, saved.gates, saved.spectrum, saved.peaks, saved.signs))
    spectral_plane(
        batch * channels, tile, source, grad, *kept, gate_grad, out, height, width, mode.value, layout
    )


def forward(x: Tensor, saved: Saved, out: Tensor, magnitude: bool) -> None:
    filter_mode = FILTER_SAVING if saved.signs.numel() else FILTER
    _launch(x, x, saved, out, out, MAGNITUDE if magnitude else filter_mode)


def backward(
    grad: Tensor, x: Tensor, saved: Saved, gate_grad: Tensor, x_grad: Tensor, magnitude: bool
) -> None:
    source, mode = (x, MAGNITUDE_BACKWARD) if magnitude else (grad, FILTER_BACKWARD)
    _launch(source, grad, saved, gate_grad, x_grad, mode)
