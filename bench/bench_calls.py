"""What a call costs the host: each op on tiny CPU tensors, and the Triton launchers with no launch.

Both are forward with backward. Neither needs a GPU, and neither is a GPU time.
"""

import os
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

os.environ.pop("TRITON_INTERPRET", None)

import checkout  # noqa: F401
import torch
import torch.nn.functional as F
import triton
from harness import alternate

from owinca_kernels import backend, channel_attention, fft_attention, use_backend, window_cross_attention
from owinca_kernels.channel import op as channel
from owinca_kernels.fft import op as fft
from owinca_kernels.window import op as window

SDPA = "scaled_dot_product_attention"


def with_backward(function: Callable[..., torch.Tensor], *shapes: tuple[int, ...]) -> Callable[[], Any]:
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    grad = torch.ones_like(function(*inputs))
    return lambda: torch.autograd.grad(function(*inputs), inputs, grad)


def calls() -> dict[str, Callable[[], Any]]:
    fine, coarse, rows, maps, heads = (1, 4, 4, 16), (1, 2, 2, 16), (1, 2, 8, 16), (1, 16, 4, 4), (2,)
    return {
        "window": with_backward(partial(window_cross_attention, heads=2, window=2), fine, coarse, coarse),
        "channel": with_backward(channel_attention, rows, rows, rows, heads),
        "FFT, spatial": with_backward(fft_attention, maps, heads),
        "FFT, flattened": with_backward(partial(fft_attention, inverse="flattened"), maps, heads),
    }


def launchers() -> dict[str, Callable[[], Any]]:
    """The passes that the registered ops call, with the arguments that they gave them."""
    owners = {
        "window": (window._forward, window._backward),
        "channel": (channel._forward, channel._backward),
        "FFT, spatial": (fft._spatial_forward, fft._spatial_backward),
        "FFT, flattened": (fft._flattened_forward, fft._flattened_backward),
    }
    found = {}
    for name, call in calls().items():
        with Arguments() as seen:
            call()
        passes = list(zip(owners[name], seen.calls, strict=True))
        found[name] = lambda passes=passes: [function(*arguments) for function, arguments in passes]
    return found


class Arguments(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if op.namespace == "owinca":
            self.calls.append([x.detach() if isinstance(x, torch.Tensor) else x for x in arguments])
        return op(*arguments, **options or {})


def report(title: str, runs: dict[str, Callable[[], Any]]) -> None:
    print(title)
    times = alternate(runs, "cpu", rounds=5, budget=2)
    for name, seconds in times.items():
        ratios = [ours / theirs for ours, theirs in zip(seconds, times[SDPA], strict=True)]
        print(f"  {name:30}{statistics.median(seconds) * 1e6:6.1f} µs{statistics.median(ratios):6.2f}x")


if __name__ == "__main__":
    sdpa = {SDPA: with_backward(F.scaled_dot_product_attention, (1, 2, 16, 8), (1, 2, 4, 8), (1, 2, 4, 8))}
    with use_backend("cpu"):
        report("The cpu backend", sdpa | calls())
    with (
        mock.patch.object(backend, "_missing", lambda *_: ""),  # noqa: PT008 (a Mock's own time would count)
        mock.patch.object(triton.JITFunction, "run", lambda *_, **__: None),  # noqa: PT008
        use_backend("triton"),
    ):
        report("The Triton launchers alone, with the launch stubbed out", sdpa | launchers())
