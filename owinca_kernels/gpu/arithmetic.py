"""Arithmetic that the Triton kernels share."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def dot(a: tensor, b: tensor, precision: constexpr) -> tensor:
    """a·b in float32. Mixed operands are widened, so that a float32 one keeps its range."""
    if a.dtype != b.dtype:
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    return tl.dot(a, b, input_precision=precision)


@triton.jit
def count_blocks(size: tensor, block: constexpr) -> tensor:
    """tl.cdiv for a positive size, without its overflow just below 2³¹."""
    return (size - 1) // block + 1


@triton.jit
def magnitude(real: tensor, imaginary: tensor) -> tensor:
    return tl.sqrt(real * real + imaginary * imaginary)


@triton.jit
def inverse_sqrt(x: tensor) -> tensor:
    """tl.sqrt and tl.rsqrt would link libdevice, which adds to each variant's compile time."""
    return 1 / tl.sqrt_rn(x)


@triton.jit
def round_to_integer(x: tensor) -> tensor:
    """For |x| < 2²². Adding 1.5·2²³ drops the fraction, and unlike tl.floor it needs no libdevice."""
    return (x + 12582912.0) - 12582912.0


@triton.jit
def over_length(grad: tensor, length: tensor) -> tensor:
    """grad / length, and 0 where the length is: torch's gradient of an absolute value."""
    return tl.where(length == 0, 0.0, grad / length)


@triton.jit
def _normal_cdf(x: tensor) -> tensor:
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@triton.jit
def gelu_gate(x: tensor) -> tensor:
    """GELU(x)·x."""
    return x * x * _normal_cdf(x)


@triton.jit
def gelu_gate_slope(x: tensor) -> tensor:
    return x * (2 * _normal_cdf(x) + x * tl.exp(-0.5 * x * x) * 0.3989422804014327)


@triton.jit
def sine(turns: tensor) -> tensor:
    """sin(2π·turns), by its Taylor series. tl.sin's path for huge angles gives a kernel a stack frame."""
    turns -= round_to_integer(turns - 0.25)
    x = tl.where(turns > 0.25, 0.5 - turns, turns) * 6.283185307179586
    series = 1 - x * x * (1 / 156)
    for n in tl.static_range(10, 0, -2):
        series = 1 - x * x * (1 / (n * (n + 1))) * series
    return x * series


@triton.jit
def cosine(turns: tensor) -> tensor:
    return sine(turns + 0.25)
