"""A learned gate on a real map's spectrum, with its convs and its batch norm, as one op."""

import torch
from torch import Tensor

from owinca_kernels.backend import load
from owinca_kernels.dispatch import Op
from owinca_kernels.fused import fuse
from owinca_kernels.spectral import cpu_backend, product_shapes, reference, torch_backend
from owinca_kernels.spectral.gate import Norm, Weights, empty_output, empty_signs, sums_length, unpack

MAX_HIDDEN_CHANNELS = 64

Gradients = tuple[Tensor, Tensor, Tensor]


def hidden_limit(channels: int) -> str:
    return (
        f"the gate has more than {MAX_HIDDEN_CHANNELS} hidden channels"
        if channels > MAX_HIDDEN_CHANNELS
        else ""
    )


def _run(x: Tensor, weights: Weights, norm: Norm, magnitude: bool, backend: str) -> Tensor:
    """The filter of x, or with `magnitude` GELU(t)·t. The caller has checked the shapes."""
    by_products = backend == "triton" and product_shapes.fits(x.dtype, x.device, *x.shape[2:])
    fused = _by_products if by_products else _by_fft
    return fused(x, *weights, *norm, magnitude, torch.is_grad_enabled(), x.dtype, backend)


def _check_saved(magnitude: bool, tracked: bool) -> None:
    if not (magnitude or tracked):
        raise RuntimeError("SpectralFilter was traced with gradients off; trace it with them on to train it")


def _fft_forward(
    x: Tensor,
    squeeze: Tensor,
    squeeze_bias: Tensor,
    scale: Tensor,
    shift: Tensor,
    expand: Tensor,
    expand_bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    batches: Tensor,
    training: bool,
    momentum: float,
    eps: float,
    magnitude: bool,
    tracked: bool,
    dtype: torch.dtype,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    weights = Weights(squeeze, squeeze_bias, scale, shift, expand, expand_bias)
    norm = Norm(mean, variance, batches, training, momentum, eps)
    return OP.get_module(backend).forward(x, weights, norm, magnitude, tracked)


def _fft_backward(
    grad: Tensor,
    squeeze: Tensor,
    squeeze_bias: Tensor,
    scale: Tensor,
    shift: Tensor,
    expand: Tensor,
    expand_bias: Tensor,
    spectrum: Tensor,
    squeezed: Tensor,
    statistics: Tensor,
    signs: Tensor,
    training: bool,
    momentum: float,
    eps: float,
    magnitude: bool,
    tracked: bool,
    dtype: torch.dtype,
    backend: str,
) -> Gradients:
    weights = Weights(squeeze, squeeze_bias, scale, shift, expand, expand_bias)
    _check_saved(magnitude, tracked)
    saved = spectrum, squeezed, statistics, signs
    return OP.get_module(backend).backward(grad, weights, *saved, training, magnitude, dtype)


def _products_forward(
    x: Tensor,
    squeeze: Tensor,
    squeeze_bias: Tensor,
    scale: Tensor,
    shift: Tensor,
    expand: Tensor,
    expand_bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    batches: Tensor,
    training: bool,
    momentum: float,
    eps: float,
    magnitude: bool,
    tracked: bool,
    dtype: torch.dtype,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    weights = Weights(squeeze, squeeze_bias, scale, shift, expand, expand_bias)
    norm = Norm(mean, variance, batches, training, momentum, eps)
    return load("owinca_kernels.spectral.triton_products").forward(x, weights, norm, magnitude, tracked)


def _products_backward(
    grad: Tensor,
    x: Tensor,
    squeeze: Tensor,
    squeeze_bias: Tensor,
    scale: Tensor,
    shift: Tensor,
    expand: Tensor,
    expand_bias: Tensor,
    basis: Tensor,
    rounded_basis: Tensor,
    squeezed: Tensor,
    statistics: Tensor,
    gates: Tensor,
    spectrum: Tensor,
    peaks: Tensor,
    signs: Tensor,
    training: bool,
    momentum: float,
    eps: float,
    magnitude: bool,
    tracked: bool,
    dtype: torch.dtype,
    backend: str,
) -> Gradients:
    weights = Weights(squeeze, squeeze_bias, scale, shift, expand, expand_bias)
    _check_saved(magnitude, tracked)
    saved = product_shapes.Saved(basis, rounded_basis, squeezed, statistics, gates, spectrum, peaks, signs)
    products = load("owinca_kernels.spectral.triton_products")
    return products.backward(grad, x, weights, saved, training, magnitude)


def _empty_fft_results(x: Tensor, squeeze: Tensor, *rest: object) -> tuple[Tensor, ...]:
    *_, magnitude, tracked, _dtype, backend = rest
    (batch, channels, height, width), hidden = x.shape, squeeze.shape[0]
    if backend == "cpu":
        spectrum = cpu_backend.empty_spectrum(x)
    else:
        spectrum = x.new_empty(batch, channels, height, width // 2 + 1, dtype=torch.complex64)
    return (
        empty_output(x, bool(magnitude)),
        spectrum,
        squeeze.new_empty(batch, hidden, height * (width // 2 + 1)),
        squeeze.new_empty(2, hidden),
        empty_signs(x, bool(tracked and not magnitude)),
    )


def _empty_product_results(x: Tensor, squeeze: Tensor, *rest: object) -> tuple[Tensor, ...]:
    *_, magnitude, tracked, _dtype, _backend = rest
    saved = product_shapes.empty_saved(x, squeeze.shape[0], bool(tracked and not magnitude))
    return empty_output(x, bool(magnitude)), *saved


def _empty_gradients(grad: Tensor, squeeze: Tensor, dtype: torch.dtype) -> Gradients:
    sums = squeeze.new_empty(sums_length(squeeze.shape[1], squeeze.shape[0]))
    return grad.new_empty(grad.shape, dtype=dtype), squeeze.new_empty(squeeze.shape), sums


def _flops(
    squeeze: torch.Size, x: torch.Size | None = None, grad: torch.Size | None = None, **_: object
) -> int:
    """The two convs on the whole plane. As in torch, a Fourier transform counts nothing."""
    shape = x or grad
    assert shape is not None
    return 2 * 2 * shape.numel() * squeeze[0]


_RUNNING = ("mean", "variance", "batches")
_by_fft = fuse(
    "spectral_gate",
    _fft_forward,
    _fft_backward,
    _empty_fft_results,
    gradients=lambda grad, squeeze, *rest: _empty_gradients(grad, squeeze, rest[-2]),
    unpack=unpack,
    flops=_flops,
    unsaved=("x",),
    updated=_RUNNING,
)
_by_products = fuse(
    "spectral_gate_by_products",
    _products_forward,
    _products_backward,
    _empty_product_results,
    gradients=lambda grad, x, squeeze, *rest: _empty_gradients(grad, squeeze, x.dtype),
    unpack=unpack,
    flops=_flops,
    updated=_RUNNING,
)
OP = Op(
    "spectral_gate",
    _run,
    reference=reference,
    torch=torch_backend,
    cpu=cpu_backend,
    triton="owinca_kernels.spectral.triton_backend",
)
