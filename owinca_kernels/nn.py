"""The ops as modules, and functions that run ordinary layers by the fastest path, for use in any network."""

from owinca_kernels.conv.chain import apply_chain
from owinca_kernels.conv.module import (
    ConvNormAct,
    MultiScaleConv,
    MultiScaleEmbedding,
    apply_conv,
    apply_embeddings,
)
from owinca_kernels.fft.module import FrequencySelfAttention
from owinca_kernels.norm.module import ChannelNorm, apply_norm
from owinca_kernels.residual import add_to
from owinca_kernels.spectral.module import SpectralFilter, SpectralMagnitude
from owinca_kernels.upsample.op import upsample_add
from owinca_kernels.window.module import OWinCA

__all__ = [
    "ChannelNorm",
    "ConvNormAct",
    "FrequencySelfAttention",
    "MultiScaleConv",
    "MultiScaleEmbedding",
    "OWinCA",
    "SpectralFilter",
    "SpectralMagnitude",
    "add_to",
    "apply_chain",
    "apply_conv",
    "apply_embeddings",
    "apply_norm",
    "upsample_add",
]
