"""Puts OWinCA and FrequencySelfAttention in a small feature pyramid, on images of 500 × 375 pixels.

It trains the pyramid to find a disc of stripes, then freezes it and tunes LoRA adapters on new scenes. Both
stages run under torch.compile. It needs only torch and owinca_kernels: python examples/third_model.py
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from owinca_kernels.nn import ConvNormAct, FrequencySelfAttention, OWinCA

HEIGHT, WIDTH = 375, 500


def shrink(inputs: int, outputs: int, stride: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 5, stride, 2), nn.BatchNorm2d(outputs), nn.ReLU())


class Pyramid(nn.Module):
    """Its maps are 94 × 125, 47 × 63 and 24 × 32, so none is a whole multiple of the next."""

    def __init__(self) -> None:
        super().__init__()
        self.levels = nn.ModuleList([shrink(1, 8, 4), shrink(8, 16, 2), shrink(16, 32, 2)])
        # Takes and gives [B, 32, H, W], so it fits in any residual branch.
        self.frequency = FrequencySelfAttention(32, heads=2)
        # Each stands where a decoder would upsample a coarse map and add it to a fine one.
        self.guide_middle = OWinCA(16, heads=2, window=2, high_dim=32)
        self.guide_fine = OWinCA(8, heads=1, window=2, high_dim=16)
        self.head = nn.Sequential(ConvNormAct(8, 8, 3), nn.Conv2d(8, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        fine = self.levels[0](images)
        middle = self.levels[1](fine)
        coarse = self.levels[2](middle)
        middle = self.guide_middle(middle, coarse + self.frequency(coarse))
        return F.interpolate(self.head(self.guide_fine(fine, middle)), images.shape[2:], mode="bilinear")


class LoRA(nn.Module):
    """A frozen linear map plus a learned one of low rank. OWinCA calls any layer that is not its own."""

    def __init__(self, base: nn.Linear, rank: int = 2) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


def scenes(count: int, swapped: bool) -> tuple[Tensor, Tensor]:
    """Noisy upright stripes with a disc of level ones, or the reverse, and the disc's mask."""
    y, x = torch.meshgrid(torch.arange(HEIGHT), torch.arange(WIDTH), indexing="ij")
    row, column, phase = torch.rand(3, count, 1, 1, 1)
    masks = torch.hypot(y - row * HEIGHT, x - column * WIDTH) < HEIGHT / 2
    return (1.5 * torch.where(masks != swapped, y, x) + 7 * phase).sin() + torch.randn(masks.shape) / 2, masks


def fit(model: nn.Module, compiled: Callable[[Tensor], Tensor], swapped: bool, steps: int) -> None:
    optimizer = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], 3e-2)
    for _ in range(steps):
        images, masks = scenes(2, swapped)
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(compiled(images), masks.float()).backward()
        optimizer.step()


@torch.no_grad()
def iou(model: nn.Module, swapped: bool) -> float:
    images, masks = scenes(4, swapped)
    found = model.eval()(images) > 0
    return float((found & masks).sum() / (found | masks).sum())


def main(compiler: str = "inductor", steps: int = 40) -> dict[str, float]:
    """The IoU on unseen scenes at each stage."""
    torch.manual_seed(0)
    model = Pyramid()
    compiled = torch.compile(model, fullgraph=True, backend=compiler)
    fit(model, compiled, False, steps)
    scores = {"trained": iou(model, False), "on swapped stripes": iou(model, True)}

    model.requires_grad_(False)
    for guide in (model.guide_middle, model.guide_fine):
        guide.out = LoRA(guide.out)
    fit(model, compiled, True, steps)
    return scores | {"on swapped stripes, with adapters": iou(model, True)}


if __name__ == "__main__":
    for stage, score in main().items():
        print(f"IoU {stage}: {score:.2f}")
