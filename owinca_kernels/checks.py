"""Argument checks that the ops share."""

import torch
from torch import Tensor

REAL_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
COMPLEX_DTYPES = (torch.complex64, torch.complex128)


def check_maps(layout: str, dtypes: tuple[torch.dtype, ...] = REAL_DTYPES, /, **maps: Tensor) -> None:
    """Every map must be a four-axis tensor of one of `dtypes`, with the first one's dtype and device."""
    first = None
    for name, x in maps.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor of shape {layout}, got {type(x).__name__}")
        if x.ndim != 4 or (not x.numel() and 0 in x.shape[1:]):
            raise ValueError(f"{name} must have shape {layout}, empty only in B; got {list(x.shape)}")
        if x.dtype not in dtypes:
            raise TypeError(f"{name} must have one of the dtypes {dtypes}, got {x.dtype}")
        if first is None:
            first, first_name = x, name
        elif x.dtype != first.dtype:
            raise TypeError(f"{name} must have {first_name}'s dtype, {first.dtype}; got {x.dtype}")
        else:
            check_device(name, x, first)


def check_device(name: str, x: Tensor, like: Tensor) -> None:
    if x.device != like.device:
        raise ValueError(f"{name} must be on {like.device} with the other inputs, got {x.device}")


def check_vectors(length: int, like: Tensor, /, **vectors: Tensor) -> None:
    for name, x in vectors.items():
        if not isinstance(x, Tensor) or x.shape != (length,):
            raise ValueError(f"{name} must have shape [{length}], got {list(getattr(x, 'shape', ()))}")
        check_device(name, x, like)


def check_option(name: str, value: str, options: tuple[str, ...]) -> None:
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(options)}; got {value!r}")


def check_temperature(temperature: Tensor, like: Tensor) -> None:
    if not isinstance(temperature, Tensor) or not temperature.is_floating_point():
        raise TypeError("temperature must be a floating-point tensor of shape [heads]")
    if temperature.ndim != 1 or temperature.shape[0] == 0:
        raise ValueError(f"temperature must have shape [heads], got {list(temperature.shape)}")
    check_device("temperature", temperature, like)


def check_channels(channels: int, **maps: Tensor) -> None:
    for name, x in maps.items():
        check_maps(f"[B, {channels}, H, W]", **{name: x})
        if x.shape[1] != channels:
            raise ValueError(f"{name} must have shape [B, {channels}, H, W], got {list(x.shape)}")


def check_heads(channels: int, heads: int) -> None:
    if not isinstance(heads, int) or heads < 1 or channels % heads:
        raise ValueError(f"heads must be a whole number that divides the {channels} channels, got {heads!r}")
