"""What both decoders end in."""

from torch import Tensor, nn

from owinca_kernels.nn import ConvNormAct, apply_conv


class Head(nn.Module):
    """A 3×3 conv, batch norm and ReLU, then a 1×1 conv to one channel of logits."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.hidden = ConvNormAct(inputs, hidden, 3)
        self.logits = nn.Conv2d(hidden, 1, 1)

    def forward(self, *parts: Tensor) -> Tensor:
        return apply_conv(self.logits, self.hidden(*parts))
