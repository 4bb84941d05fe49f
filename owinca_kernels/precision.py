"""Dtype rules that the ops share."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

# Largest error, over the tensor's largest value. The half types get four of their own epsilons.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 2**-8, torch.bfloat16: 2**-5}

_NOTHING = nullcontext()


def _autocasting(x: Tensor) -> bool:
    if x.is_cpu or x.is_cuda:  # naming a tensor's device takes longer than all the rest
        return torch.is_autocast_enabled("cpu" if x.is_cpu else "cuda")
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def get_autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Autocast's dtype on x's device, or None if autocast is off."""
    return torch.get_autocast_dtype(x.device.type) if _autocasting(x) else None


def autocast_dtype(x: Tensor) -> torch.dtype:
    """The dtype that a matrix product would give `x` here."""
    eligible = x.is_floating_point() and x.dtype != torch.float64
    return torch.get_autocast_dtype(x.device.type) if eligible and _autocasting(x) else x.dtype


def autocast(*maps: Tensor) -> list[Tensor]:
    """Casts as autocast would for a matrix product, and leaves bad arguments to the checks."""
    return [x.to(autocast_dtype(x)) if isinstance(x, Tensor) and _autocasting(x) else x for x in maps]


def no_autocast(x: Tensor) -> AbstractContextManager[object]:
    return torch.autocast(x.device.type, enabled=False) if _autocasting(x) else _NOTHING


def widen(x: Tensor) -> Tensor:
    """Half precision becomes float32; everything else is returned as it is."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def accumulation_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype in (torch.float64, torch.complex128) else torch.float32
