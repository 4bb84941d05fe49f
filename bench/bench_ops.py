"""Times each op and module against the reference and torch backends, eager and compiled."""

import argparse
import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from harness import OURS, Form, Work, parse, rivals, run_cases
from literal import literal_loss
from torch import Tensor

from owinca_kernels import channel_attention, fft_attention, window_cross_attention
from owinca_kernels.conv.op import grouped_conv, paired_conv
from owinca_kernels.nn import (
    FrequencySelfAttention,
    OWinCA,
    SpectralFilter,
    SpectralMagnitude,
    apply_norm,
    upsample_add,
)
from owinca_kernels.norm.op import channel_layer_norm
from owinca_kernels.window.geometry import axis
from owinca_train.losses import structure_loss

# Coarse height and width, scale, window, channels and heads.
Level = tuple[int, int, int, int, int, int]
LEVELS = {"F1": (16, 16, 8, 8, 128, 8), "F2": (16, 16, 4, 4, 128, 8), "F3": (16, 16, 2, 2, 128, 8)}
OTHER_LEVELS = {
    "6×6 by 8, window 4": (6, 6, 8, 4, 128, 8),
    "13×21 by 3, window 6, head 24": (13, 21, 3, 6, 96, 4),
    "32×32 by 1, window 8, head 32": (32, 32, 1, 8, 128, 4),
    "24×24 by 2, window 16, head 64": (24, 24, 2, 16, 128, 2),
    "at 10× F1's pixels": (40, 64, 8, 8, 128, 8),
}
MAPS = {"104×104": (104, 104), "26×26": (26, 26), "45×75": (45, 75), "at 10× the pixels": (260, 416)}
CHANNELS, HEADS = 128, 8


class Cases:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.dtype = options, getattr(torch, options.dtype)
        on_gpu = options.device != "cpu"
        self.window_batch, self.batch = (1, 1) if options.tiny else (8, 10) if on_gpu else (2, 2)

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, device=self.options.device, dtype=dtype or self.dtype, requires_grad=True)

    def work(
        self,
        function: Callable[..., Tensor],
        *inputs: Tensor,
        flops: tuple[float, float],
        moved: tuple[int, int],
    ) -> Work:
        """`flops` count for each element of the first input, and `moved` in tensors of its size."""
        leaves = [*inputs, *(function.parameters() if isinstance(function, torch.nn.Module) else ())]
        work = Work(rivals(lambda: function(*inputs), leaves, self.options), "reference")
        for which, each, tensors in zip(work.passes, flops, moved, strict=True):
            work.costs[which] = (each * inputs[0].numel(), tensors * inputs[0].nbytes)
        return work

    def window(self, *levels: Level) -> Work:
        calls, leaves, flops, moved = [], [], 0.0, 0
        for height, width, scale, window, channels, heads in levels:
            q, k, v = (self.random(self.window_batch, height * s, width * s, channels) for s in (scale, 1, 1))
            calls.append(partial(window_cross_attention, q, k, v, heads=heads, window=window))
            leaves += [q, k, v]
            cells = [axis(size, window, "overlap").cells for size in (height, width)]
            keys = math.prod((3 * count - 2) / count * window / 2 for count in cells)
            flops, moved = flops + 2 * keys * q.numel(), moved + q.nbytes + k.nbytes
        work = Work(rivals(lambda: [call() for call in calls], leaves, self.options), "torch")
        work.costs = {"forward": (2 * flops, 2 * moved), "with backward": (6 * flops, 5 * moved)}
        return work

    def owinca(self, level: Level) -> Work:
        height, width, scale, window, channels, heads = level
        module = OWinCA(channels, heads, window).to(self.options.device)
        low, high = (self.random(self.window_batch, channels, height * s, width * s) for s in (scale, 1))
        return Work(
            rivals(lambda: module(low, high), [low, high, *module.parameters()], self.options), "reference"
        )

    def upsample(self, level: Level) -> Work:
        height, width, scale, _, channels, _ = level
        sides = [max(scale // step, 1) for step in (1, 2, 4, 8)]
        maps = [self.random(self.window_batch, height * s, width * s, channels).movedim(3, 1) for s in sides]
        maps = [x.detach().requires_grad_() for x in maps]
        return self.work(upsample_add, *maps, flops=(21, 42), moved=(2, 3))

    def channel(self, size: tuple[int, int], complex_: bool) -> Work:
        c, dtype = CHANNELS // HEADS, torch.complex64 if complex_ else None
        qkv = (self.random(self.batch, HEADS, c, math.prod(size), dtype=dtype) for _ in range(3))
        product = (8 if complex_ else 2) * c
        temperature = self.random(HEADS, dtype=torch.float32)
        return self.work(
            channel_attention, *qkv, temperature, flops=(2 * product, 6 * product), moved=(4, 11)
        )

    def map(self, size: tuple[int, int]) -> Tensor:
        return self.random(self.batch, CHANNELS, *size)

    def fft(self, size: tuple[int, int], inverse: str) -> Work:
        product, rows = 2 * CHANNELS // HEADS, 5 * math.log2(size[1])
        flops = (
            (2 * product, 5 * product)
            if inverse == "spatial"
            else (3 * product + rows, 8 * product + 2 * rows)
        )
        function, temperature = (
            partial(fft_attention, inverse=inverse),
            self.random(HEADS, dtype=torch.float32),
        )
        return self.work(function, self.map(size), temperature, flops=flops, moved=(2, 5))

    def spectral(self, size: tuple[int, int], module: type[torch.nn.Module], transforms: int) -> Work:
        flops = transforms * 2.5 * math.log2(math.prod(size)) + 3 * CHANNELS // 16
        return self.work(
            module(CHANNELS).to(self.options.device), self.map(size), flops=(flops, 2 * flops), moved=(2, 5)
        )

    def frequency_attention(self, size: tuple[int, int]) -> Work:
        module = FrequencySelfAttention(CHANNELS, inverse="flattened").to(self.options.device)
        return self.work(module, self.map(size), flops=(4 * CHANNELS, 12 * CHANNELS), moved=(2, 5))

    def layer(
        self, size: tuple[int, int], function: Callable[..., Tensor], flops: int, *shapes: tuple[int, ...]
    ) -> Work:
        weights = (self.random(*shape, dtype=torch.float32) for shape in shapes)
        return self.work(function, self.map(size), *weights, flops=(flops, 3 * flops), moved=(2, 5))

    def batch_norm(self, size: tuple[int, int]) -> Work:
        """With its ReLU and an addition, on channels-last maps."""
        norm = torch.nn.BatchNorm2d(CHANNELS).to(self.options.device)
        x, add = (self.random(self.batch, *size, CHANNELS) for _ in range(2))

        def call() -> Tensor:
            return apply_norm(norm, x.permute(0, 3, 1, 2), relu=True, add=add.permute(0, 3, 1, 2))

        return Work(rivals(call, [x, add, *norm.parameters()], self.options), "reference")

    def loss(self, size: tuple[int, int]) -> Work:
        outputs = [self.random(self.window_batch, 1, 4 * size[0], 4 * size[1]) for _ in range(5)]
        mask = (torch.rand_like(outputs[0]) > 0.5).float()
        literal = partial(literal_loss, outputs, mask)
        forms = {
            OURS: Form(lambda: structure_loss(outputs, mask), outputs),
            "literal": Form(literal, outputs),
        }
        if not self.options.no_compile:
            forms["literal compiled"] = Form(lambda: literal(), outputs, compiled=True)
        return Work(forms, "literal", ("with backward",))

    def __iter__(self) -> Iterator[tuple[str, Callable[[], Work]]]:
        levels, others, maps = LEVELS, OTHER_LEVELS, MAPS
        if self.options.tiny:
            levels, others, maps = {"F1": (3, 3, 2, 2, 16, 2)}, {}, {"4×4": (4, 4)}
        for name, level in (levels | others).items():
            yield f"window {name}", partial(self.window, level)
        yield "window all levels", partial(self.window, *levels.values())
        for name, level in levels.items():
            yield f"OWinCA {name}", partial(self.owinca, level)
        yield "upsample_add", partial(self.upsample, levels["F1"])
        for name, size in maps.items():
            for inverse in ("spatial", "flattened"):
                yield f"fft_attention {inverse} {name}", partial(self.fft, size, inverse)
            yield f"channel_attention real {name}", partial(self.channel, size, False)
            yield f"channel_attention complex {name}", partial(self.channel, size, True)
            yield f"SpectralFilter {name}", partial(self.spectral, size, SpectralFilter, 2)
            yield f"SpectralMagnitude {name}", partial(self.spectral, size, SpectralMagnitude, 1)
            yield f"FrequencySelfAttention {name}", partial(self.frequency_attention, size)
            yield f"structure loss for maps {name}", partial(self.loss, size)
            pairs, gated = CHANNELS // 2, partial(grouped_conv, gated=True)
            yield (
                f"paired conv {name}",
                partial(self.layer, size, paired_conv, 68, (pairs, 2, 3, 3), (pairs, 2, 5, 5)),
            )
            yield f"gated conv {name}", partial(self.layer, size, gated, 18, (CHANNELS, 1, 3, 3))
            yield f"batch norm {name}", partial(self.batch_norm, size)
            yield (
                f"layer norm {name}",
                partial(self.layer, size, channel_layer_norm, 7, (CHANNELS,), (CHANNELS,)),
            )


if __name__ == "__main__":
    arguments = parse(__doc__)
    run_cases(Cases(arguments), arguments)
