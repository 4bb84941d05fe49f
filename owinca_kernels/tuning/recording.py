"""Records the op calls of a model's forward pass, and leaves the model as it was."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from owinca_kernels.backend import Choice
from owinca_kernels.dispatch import OPS, CallSpec, Op, intercept_calls, map_arguments


class Call(NamedTuple):
    """A distinct op call. `selection` is its backend before autotuning."""

    spec: CallSpec
    device: torch.device
    selection: Choice

    @property
    def op(self) -> Op:
        return OPS[self.spec.op_name]

    @property
    def is_tunable(self) -> bool:
        """Whether "auto" selected a kernel. A forced backend and a fallback have a reason."""
        return not self.selection.reason


def record_calls(
    model: nn.Module, inputs: tuple[Any, ...], get_backend: Callable[[Call], str]
) -> dict[Call, int]:
    """Run `model(*inputs)` with each op on `get_backend(call)`, and count the distinct calls.

    A call inside another op comes before that op's call.
    """
    call_counts: dict[Call, int] = {}

    def run_and_count(op: Op, selection: Choice, arguments: tuple[Any, ...]) -> Any:
        call = Call(op.describe_call(arguments), arguments[0].device, selection)
        result = op.function(*arguments, get_backend(call))
        call_counts[call] = call_counts.get(call, 0) + 1
        return result

    with _isolate_pass(model), intercept_calls(run_and_count):
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        torch.func.functional_call(model, buffers, map_arguments(Tensor.clone, Tensor, inputs))
    return call_counts


@contextmanager
def _isolate_pass(model: nn.Module) -> Iterator[None]:
    """An eager pass that restores the random generators and stores no activations."""
    with ExitStack() as stack:
        gpu_indices = {x.device.index for x in (*model.parameters(), *model.buffers()) if x.is_cuda}
        if torch.cuda.is_initialized():
            gpu_indices.add(torch.cuda.current_device())
        stack.enter_context(torch.random.fork_rng(sorted(gpu_indices), device_type="cuda"))
        if model.training:
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(model.training))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda _: None, _raise_on_backward))
        if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled, and the import takes a second
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            if isinstance(module, nn.parallel.DistributedDataParallel):  # it would await a backward pass
                stack.enter_context(module.no_sync())
        # The caller's autocast block would reuse weights that were cast without gradients.
        stack.callback(torch.clear_autocast_cache)
        yield


def _raise_on_backward(_: object) -> NoReturn:
    raise RuntimeError("autotune stores no activations, so the model's forward must not compute gradients")
