"""Counts the operations that each model sends to a GPU, and the bytes that they move. It needs no GPU.

Each operation counts its tensor arguments and results once. These are counts, and say nothing of time.
"""

import argparse
import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

os.environ.pop("TRITON_INTERPRET", None)

import checkout  # noqa: F401
import torch
import torch.nn.functional as F
from literal import LiteralNetwork, literal_loss
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from owinca_kernels import backend, precision, use_backend
from owinca_kernels.gpu.launch import Kernel
from owinca_kernels.layout import is_channels_last
from owinca_models import create_model
from owinca_train.losses import structure_loss

BATCHES = {"fsel": 10, "owincanet": 8}
CONVS = (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default)


class Traffic(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations, self.moved = Counter[str](), Counter[str]()

    def count(self, name: str, *values: Any) -> None:
        tensors = {id(x): x for x in tree_leaves(values) if isinstance(x, Tensor)}.values()
        self.operations[name] += 1
        self.moved[name] += sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if op.namespace == "owinca":
            with self:  # its FFTs and copies count too
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *arguments)
        result = op(*arguments, **options or {})
        if op in CONVS and is_channels_last(arguments[CONVS.index(op)]):  # as cuDNN does, and meta does not
            result = tree_map_only(Tensor, _channels_last, result)
        moves = any(isinstance(x, Tensor) for x in tree_leaves((arguments, result)))
        if moves and not (op.is_view or "empty" in op.name() or "_unsafe_view" in op.name()):
            self.count(op.name().removeprefix("aten::"), arguments, result)
        return result


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


class Autocast(TorchFunctionMode):
    """CUDA's bfloat16 autocast, for the functions that the models call. The meta device has none."""

    enabled = True

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if self.enabled and function in (F.conv2d, F.linear):
            arguments = tree_map_only(Tensor, Tensor.bfloat16, arguments)
        elif self.enabled and function in (F.layer_norm, F.interpolate, Tensor.sum):
            arguments = tree_map_only(Tensor, Tensor.float, arguments)
        return function(*arguments, **options or {})

    @contextmanager
    def running(self) -> Iterator[None]:
        with (
            mock.patch.object(precision, "_autocasting", side_effect=lambda _: self.enabled),
            mock.patch.object(torch, "get_autocast_dtype", return_value=torch.bfloat16),
            mock.patch.object(
                torch, "autocast", lambda _, enabled: mock.patch.object(self, "enabled", enabled)
            ),
            self,
        ):
            yield


def run_model(name: str, work: str, batch_size: int, half: bool, literal: bool, traffic: Traffic) -> None:
    """Runs one pass on meta tensors. The caller selects the backend and intercepts its launches."""
    model, training = create_model(name, "resnet50").to("meta"), work != "inference"
    model.set_channels_last_weights()
    network = (LiteralNetwork(model) if literal else model).train(training)
    images = torch.empty(batch_size, 3, model.config.size, model.config.size, device="meta")
    mask = torch.empty_like(images[:, :1])
    run: Callable[[], Any] = lambda: network(images, aux=training)  # noqa: E731
    if work == "decoder and loss":
        arrange = Tensor.contiguous if literal else _channels_last
        maps = [
            arrange(x.detach().to(torch.bfloat16 if half else x.dtype)).requires_grad_()
            for x in model.encode(images)
        ]
        decoder = network.model if literal else model
        run = lambda: [decoder.resize(x, images) for x in decoder.decode(maps)]  # noqa: E731
    with torch.set_grad_enabled(training), traffic:
        with Autocast().running() if half else nullcontext():
            outputs = run()
        if training:
            (literal_loss if literal else structure_loss)(outputs, mask).backward()


def count(name: str, work: str, half: bool, literal: bool) -> Traffic:
    traffic = Traffic()
    with (
        mock.patch.object(backend, "_missing", return_value=""),
        mock.patch.object(
            Kernel, "__call__", lambda kernel, *rest: traffic.count(kernel.function.__name__, rest)
        ),
        use_backend("reference" if literal else "triton"),
    ):
        run_model(name, work, 1 if work == "inference" else BATCHES[name], half, literal, traffic)
    return traffic


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="rows whose name has one")
    parser.add_argument("--by-kind", action="store_true", help="list our operations")
    options = parser.parse_args()
    print(
        "ResNet-50 at the papers' sizes and batches, with backward; inference is one image. Counts, not times"
    )
    for name, work, half in itertools.product(
        BATCHES, ("decoder and loss", "whole step", "inference"), (False, True)
    ):
        label = f"{name}, {work}, {'bf16' if half else 'fp32'}"
        if any(text in label for text in options.only):
            ours, theirs = (count(name, work, half, literal) for literal in (False, True))
            print(
                f"{label}: {ours.operations.total()} operations against the literal network's "
                f"{theirs.operations.total()}, {ours.moved.total() / 1e9:.2f} GB "
                f"against {theirs.moved.total() / 1e9:.2f}"
            )
            for kind, number in ours.operations.most_common() if options.by_kind else ():
                print(f"  {kind:32}{number:5}{ours.moved[kind] / 1e9:7.2f}")


if __name__ == "__main__":
    main()
