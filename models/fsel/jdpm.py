"""The joint domain perception module: a coarse prediction from the deepest features."""

from torch import Tensor, nn

from owinca_kernels.nn import ConvNormAct, SpectralFilter, add_to, apply_norm
from owinca_models.layers import Head

DILATIONS = (3, 5, 7, 9)


class JDPM(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.entry = ConvNormAct(inputs, width, 1)
        self.branches = nn.ModuleList(
            nn.Sequential(
                ConvNormAct(width, width, 1, relu=False), ConvNormAct(width, width, 3, dilation=dilation)
            )
            for dilation in DILATIONS
        )
        self.filter = SpectralFilter(width)
        self.norm = nn.BatchNorm2d(width)
        self.merge = ConvNormAct((len(DILATIONS) + 1) * width, width, 1)
        self.head = Head(width, width // 2)

    def forward(self, features: Tensor) -> Tensor:
        z = self.entry(features)
        joint: list[Tensor] = []
        for branch in self.branches:
            spatial = branch(z + joint[-1] if joint else z)
            joint.append(apply_norm(self.norm, self.filter(spatial), relu=True, add=spatial))
        return self.head(add_to(z, self.merge, *joint, z))
