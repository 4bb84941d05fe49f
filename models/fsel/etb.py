"""The entanglement transformer block. Its maps are planar (not channels-last), as its FFTs need."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from owinca_kernels import channel_attention
from owinca_kernels.nn import (
    ChannelNorm,
    ConvNormAct,
    FrequencySelfAttention,
    MultiScaleConv,
    MultiScaleEmbedding,
    SpectralFilter,
    SpectralMagnitude,
    add_to,
    apply_conv,
    apply_embeddings,
)
from owinca_models.config import FSELConfig


class SpatialSelfAttention(nn.Module):
    takes_add = True

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.temperature = heads, nn.Parameter(torch.ones(heads))
        self.query, self.key, self.value = (MultiScaleEmbedding(width) for _ in range(3))
        self.local = MultiScaleConv(width)
        self.project = nn.Conv2d(2 * width, width, 1, bias=False)

    def forward(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        embedded = apply_embeddings(self.query, self.key, self.value, x)
        q, k, v = (each.flatten(2).unflatten(1, (self.heads, -1)) for each in embedded)
        attended = channel_attention(q, k, v, self.temperature).reshape(x.shape)
        return apply_conv(self.project, attended, self.local(x), add=add)


class EntangledFeedForward(nn.Module):
    """Two stages, each with a frequency and a spatial branch. The second sees both branches of the first."""

    takes_add = True

    def __init__(self, width: int, frequency: bool, spatial: bool) -> None:
        super().__init__()
        self.frequency, self.spatial = frequency, spatial
        branches = frequency + spatial
        joint = branches * width
        if frequency:
            self.magnitude = SpectralMagnitude(width)
            self.filter = SpectralFilter(joint, max(width // 16, 1))
        if spatial:
            self.depthwise = nn.Conv2d(width, width, 3, padding=1, groups=width, bias=False)
            self.pairwise = nn.Conv2d(joint, joint, 3, padding=1, groups=joint // 2, bias=False)
        self.project = nn.Conv2d(branches * joint, width, 1, bias=False)

    def forward(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        first = [self.magnitude(x)] if self.frequency else []
        if self.spatial:
            first.append(apply_conv(self.depthwise, x, gated=True))
        joint = torch.cat(first, 1)
        second = [self.filter(joint)] if self.frequency else []
        if self.spatial:
            second.append(apply_conv(self.pairwise, joint))
        return apply_conv(self.project, *second, add=add)


class ETB(nn.Module):
    def __init__(self, inputs: int, config: FSELConfig) -> None:
        super().__init__()
        width = config.width
        self.entry = ConvNormAct(inputs, width, 1, memory_format=torch.contiguous_format)
        self.attention_norm = ChannelNorm(width)
        self.fsa = FrequencySelfAttention(width, config.heads, inverse=config.inverse) if config.fsa else None
        self.ssa = SpatialSelfAttention(width, config.heads) if config.ssa else None
        self.ffn_norm = ChannelNorm(width)
        self.ffn = EntangledFeedForward(width, config.frequency_ffn, config.spatial_ffn)
        self.merge = ConvNormAct(2 * width, width, 1)

    def forward(self, *parts: Tensor, priors: Tensor | None = None) -> Tensor:
        x = start = self.entry(*parts, priors=priors)
        normed = self.attention_norm(x)
        for attention in (self.fsa, self.ssa):
            if attention is not None:
                x = add_to(x, attention, normed)
        # From the feed-forward's squared spectrum to the next batch norm, values reach 1e8.
        overflows = x.dtype == torch.float16
        if overflows and next(self.ffn.parameters()).dtype == torch.float16:
            raise TypeError(
                "FSEL overflows with float16 weights; keep them in float32 and use torch.autocast"
            )
        with torch.autocast(x.device.type, enabled=False) if overflows else nullcontext():
            x, skip = (x.float(), start.float()) if overflows else (x, start)
            x = add_to(x, self.ffn, self.ffn_norm(x))
            return add_to(skip, self.merge, skip, x).to(start.dtype)
