"""Fused attention kernels for PyTorch. Importing this package loads only torch."""

from owinca_kernels.backend import BACKENDS, BackendError, use_backend
from owinca_kernels.channel.op import channel_attention
from owinca_kernels.fft.op import fft_attention
from owinca_kernels.reverse.op import reverse_attention
from owinca_kernels.tuning.autotune import autotune
from owinca_kernels.window.op import window_cross_attention

__all__ = [
    "BACKENDS",
    "BackendError",
    "autotune",
    "channel_attention",
    "fft_attention",
    "reverse_attention",
    "use_backend",
    "window_cross_attention",
]
