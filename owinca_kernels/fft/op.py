"""Complex channel attention on a spectrum, computed on the map itself. docs/kernels.md has the algebra."""

from functools import partial

import torch
from torch import Tensor

from owinca_kernels.channel import op as channel
from owinca_kernels.channel.reference import EPS
from owinca_kernels.checks import check_maps, check_option, check_temperature
from owinca_kernels.dispatch import Op
from owinca_kernels.fft import cpu_backend, reference, torch_backend
from owinca_kernels.fused import fuse
from owinca_kernels.gpu.table import architecture
from owinca_kernels.precision import accumulation_dtype, no_autocast, widen

INVERSES = ("spatial", "flattened")


def fft_attention(x: Tensor, temperature: Tensor, *, inverse: str = "spatial") -> Tensor:
    """|inverse(channel_attention(X, X, X))| with X = fft2(x), in x's dtype.

    Args:
        x: A real map, `[B, C, H, W]`.
        temperature: The factor on each head's scores, `[heads]`. The number of heads must divide C.
        inverse: "spatial" transforms back over (H, W), as FSEL's paper does. "flattened" does so over
            (C / heads, H·W), as its authors' code does.

    Returns:
        `[B, C, H, W]`.

    Example:
        >>> fft_attention(torch.randn(2, 64, 13, 20), torch.ones(4)).shape
        torch.Size([2, 64, 13, 20])
    """
    check_maps("[B, C, H, W]", x=x)
    check_temperature(temperature, x)
    check_option("inverse", inverse, INVERSES)
    heads = temperature.shape[0]
    if x.shape[1] % heads:
        raise ValueError(f"temperature's length, {heads} heads, must divide x's {x.shape[1]} channels")
    temperature = temperature.to(accumulation_dtype(x))
    selection = OP.select(x, lambda backend: _head_limit(backend, x.shape[1] // heads, inverse, x.device))
    if x.shape[0] == 0:  # FFT libraries refuse an empty batch
        return x * temperature.sum().to(x.dtype)
    return OP.run(selection, x, temperature, inverse)


def _run(x: Tensor, temperature: Tensor, inverse: str, backend: str) -> Tensor:
    if backend == "reference":
        with no_autocast(x):
            return reference.fft_attention(widen(x), temperature, inverse).to(x.dtype)
    fused = _spatial if inverse == "spatial" else _flattened
    return fused(x, temperature, backend)


def _head_limit(backend: str, channels: int, inverse: str, device: torch.device) -> str:
    if backend == "triton" and inverse == "flattened" and channels > 32 and architecture(device) == "sm_75":
        return "the card's shared memory holds the flattened inverse only up to 32 channels a head"
    return channel.head_limit(channels)


def _by_head(x: Tensor, temperature: Tensor) -> Tensor:
    return torch.unflatten(x, 1, (temperature.shape[0], -1))


def _eps(x: Tensor) -> float:
    """A spectrum is √(H·W) times as long as its map."""
    *_, height, width = x.shape
    return EPS / (height * width) ** 0.5


def _attention_map(x: Tensor, temperature: Tensor, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    return channel.OP.get_module(backend).softmax_map(
        *OP.get_module(backend).mirrored_gram(x), temperature, _eps(x)
    )


def _attention_map_backward(
    grads: tuple[Tensor, Tensor], x: Tensor, temperature: Tensor, saved: tuple[Tensor, ...], backend: str
) -> tuple[Tensor, Tensor]:
    weight_grad, x_grad = grads
    product_grad, factors, temperature_grad = channel.OP.get_module(backend).softmax_map_backward(
        weight_grad, *saved, temperature, _eps(x)
    )
    x_grad = OP.get_module(backend).mirrored_gram_backward(
        product_grad, factors, _by_head(x, temperature), x_grad
    )
    return x_grad.flatten(1, 2), temperature_grad.sum(0)


def _spatial_forward(x: Tensor, temperature: Tensor, backend: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    heads = _by_head(x, temperature)
    weights, cosines, norms = _attention_map(heads, temperature, backend)
    return OP.get_module(backend).spatial(weights, heads).flatten(1, 2), weights, cosines, norms


def _spatial_backward(
    grad: Tensor,
    x: Tensor,
    temperature: Tensor,
    weights: Tensor,
    cosines: Tensor,
    norms: Tensor,
    backend: str,
) -> tuple[Tensor, Tensor]:
    grads = OP.get_module(backend).spatial_backward(
        _by_head(grad, temperature), weights, _by_head(x, temperature)
    )
    return _attention_map_backward(grads, x, temperature, (weights, cosines, norms), backend)


def _flattened_forward(
    x: Tensor, temperature: Tensor, backend: str
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    heads = _by_head(x, temperature)
    weights, cosines, norms = _attention_map(heads, temperature, backend)
    out, rows, offsets = OP.get_module(backend).flattened(weights, heads)
    return out.reshape(x.shape), weights, cosines, norms, rows, offsets


def _flattened_backward(
    grad: Tensor,
    x: Tensor,
    temperature: Tensor,
    weights: Tensor,
    cosines: Tensor,
    norms: Tensor,
    rows: Tensor,
    offsets: Tensor,
    backend: str,
) -> tuple[Tensor, Tensor]:
    grads = OP.get_module(backend).flattened_backward(grad.reshape(rows.mT.shape), weights, rows, offsets)
    return _attention_map_backward(grads, x, temperature, (weights, cosines, norms), backend)


def _flops(products: int, x: torch.Size, temperature: torch.Size, **_: object) -> int:
    return products * 2 * x.numel() * (x[1] // temperature[0])


_spatial = fuse("fft_attention_spatial", _spatial_forward, _spatial_backward, flops=partial(_flops, 2))
_flattened = fuse(
    "fft_attention_flattened", _flattened_forward, _flattened_backward, flops=partial(_flops, 3)
)
OP = Op(
    "fft_attention",
    _run,
    reference=reference,
    torch=torch_backend,
    cpu=cpu_backend,
    triton="owinca_kernels.fft.triton_backend",
)
