"""A map weighted by what coarser predictions left out. Only a GPU gains from fusing its many small steps."""

import torch
from torch import Tensor

from owinca_kernels.checks import check_device, check_maps
from owinca_kernels.dispatch import Op
from owinca_kernels.fused import fuse
from owinca_kernels.layout import empty_map
from owinca_kernels.precision import no_autocast, widen
from owinca_kernels.reverse import reference


def reverse_attention(x: Tensor, priors: Tensor) -> Tensor:
    """x times the sum, over the priors p, of (1 − σ(p)) + (1 − σ(|fft2(p)|)).

    Args:
        x: `[B, C, H, W]`. Channels-last saves a copy.
        priors: `[B, P, H, W]`, with the logits of one prediction in each channel.

    Returns:
        `[B, C, H, W]`, in x's dtype.

    Example:
        >>> reverse_attention(torch.ones(1, 1, 2, 2), torch.zeros(1, 3, 2, 2)).flatten().tolist()
        [3.0, 3.0, 3.0, 3.0]
    """
    check_maps("[B, C, H, W]", x=x)
    check_maps("[B, P, H, W]", priors=priors)
    check_device("priors", priors, x)
    if priors.shape[0] != x.shape[0] or priors.shape[2:] != x.shape[2:]:
        raise ValueError(f"priors must have x's B, H and W, {list(x.shape)}; got {list(priors.shape)}")
    if x.shape[0] == 0:  # FFT libraries refuse an empty batch
        return x * priors.sum().to(x.dtype)
    return OP.run(OP.select(x), x, priors)


def _run(x: Tensor, priors: Tensor, backend: str) -> Tensor:
    if backend == "triton":
        return _fused(x.contiguous(memory_format=torch.channels_last), priors.float(), "triton")
    with no_autocast(x):
        return reference.reverse_attention(x, widen(priors))


def _forward(x: Tensor, priors: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    out, spectrum = empty_map(x, True), torch.fft.fft2(priors).contiguous()
    OP.get_module(backend).forward(x, priors, spectrum, out)
    return out, spectrum


def _backward(
    grad: Tensor, x: Tensor, priors: Tensor, spectrum: Tensor, backend: str
) -> tuple[Tensor, Tensor]:
    x_grad, direct, spectrum_grad = empty_map(x, True), empty_map(priors, False), empty_map(spectrum, False)
    OP.get_module(backend).backward(grad, x, priors, spectrum, x_grad, direct, spectrum_grad)
    return x_grad, direct.add_(torch.fft.ifft2(spectrum_grad, norm="forward").real)


_fused = fuse(
    "reverse_attention",
    _forward,
    _backward,
    lambda x, priors, _: (empty_map(x, True), priors.new_empty(priors.shape, dtype=torch.complex64)),
    gradients=lambda grad, x, priors, *_: (empty_map(x, True), empty_map(priors, False)),
)
OP = Op(
    "reverse_attention",
    _run,
    reference=reference,
    torch=reference,
    triton="owinca_kernels.reverse.triton_backend",
)
