"""The dual-domain reverse parser: refines coarser predictions by looking at what they left out."""

from torch import Tensor, nn

from owinca_kernels import reverse_attention
from owinca_kernels.nn import ConvNormAct, SpectralFilter, apply_norm
from owinca_models.layers import Head


def _two_convs(width: int) -> nn.Sequential:
    return nn.Sequential(ConvNormAct(width, width, 3, relu=False), ConvNormAct(width, width, 3))


class DRP(nn.Module):
    def __init__(self, width: int, priors: int) -> None:
        super().__init__()
        self.entry = ConvNormAct((priors + 1) * width, width, 1, relu=False)
        self.joint = _two_convs(width)
        self.spatial_entry = ConvNormAct(width, width, 1, relu=False)
        self.spatial = _two_convs(width)
        self.filter = SpectralFilter(width)
        self.norm = nn.BatchNorm2d(width)
        self.head = Head(2 * width, width)

    def forward(self, x: Tensor, priors: Tensor) -> Tensor:
        """`priors` holds one coarser prediction in each channel, at x's size."""
        joint = self.joint(self.entry(x, priors=priors))
        spatial = self.spatial(self.spatial_entry(joint))
        both = apply_norm(self.norm, self.filter(joint), relu=True, add=spatial)
        return self.head(reverse_attention(x, priors), both) + priors.sum(1, keepdim=True)
