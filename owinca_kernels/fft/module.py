"""FSEL's frequency self-attention."""

import torch
from torch import Tensor, nn

from owinca_kernels.checks import check_channels, check_heads, check_option
from owinca_kernels.conv.module import apply_conv
from owinca_kernels.fft.op import INVERSES, fft_attention
from owinca_kernels.layout import relayout
from owinca_kernels.spectral.module import SpectralFilter


class FrequencySelfAttention(nn.Module):
    """FSEL's frequency self-attention: a 1×1 conv over `fft_attention(x)` and `SpectralFilter(x)`.

    Args:
        dim: The channels of the input and of the result.
        heads: The number of heads, which divides `dim`.
        inverse: "spatial", as in FSEL's paper, or "flattened", as in its authors' code.

    Example:
        >>> x = torch.randn(2, 64, 13, 20)
        >>> FrequencySelfAttention(64, heads=4)(x).shape
        torch.Size([2, 64, 13, 20])
    """

    takes_add = True

    def __init__(self, dim: int, heads: int = 8, *, inverse: str = "spatial") -> None:
        super().__init__()
        check_heads(dim, heads)
        check_option("inverse", inverse, INVERSES)
        self.dim, self.inverse = dim, inverse
        self.temperature = nn.Parameter(torch.ones(heads))
        self.filter = SpectralFilter(dim)
        self.project = nn.Conv2d(2 * dim, dim, 1, bias=False)

    def extra_repr(self) -> str:
        return f"heads={len(self.temperature)}, inverse={self.inverse}"

    def forward(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        """x and the result are `[B, dim, H, W]`. `add`, such as a residual, is added in the same pass."""
        check_channels(self.dim, x=x)
        x = relayout(x, channels_last=False)
        attended = fft_attention(x, self.temperature, inverse=self.inverse)
        return apply_conv(self.project, attended, self.filter(x), add=add)
