"""Each op's table of backends, and the dispatch of a call to one of them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from owinca_kernels.backend import Choice, load, select_backend
from owinca_kernels.precision import get_autocast_dtype
from owinca_kernels.private import matmul_precision


class TensorSpec(NamedTuple):
    """A tensor argument's metadata."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


class CallSpec(NamedTuple):
    """Everything but the device and the tensors' values that determines a call's kernels."""

    op_name: str
    arguments: tuple[Any, ...]  # with a TensorSpec for each tensor
    autocast_dtype: torch.dtype | None
    grad_enabled: bool
    matmul_precision: str


# Called as interceptor(op, selection, arguments) in place of the op's implementation.
Interceptor = Callable[["Op", Choice, tuple[Any, ...]], Any]

OPS: dict[str, "Op"] = {}
_interceptors: dict[int, Interceptor] = {}  # by thread identifier


class Op:
    """An op's backends, and the results of autotuning it.

    Args:
        name: The name in reports and warnings.
        function: `function(*arguments, backend)` computes the op. `arguments` are tensors, hashable values
            and tuples of both, so that a call can be replayed from its `CallSpec`.
        backends: The module that implements each backend. A module's name is imported at its first use, so
            that only a call on the triton backend needs Triton.
    """

    def __init__(self, name: str, function: Callable[..., Any], **backends: ModuleType | str) -> None:
        self.name, self.function, self.backends = name, function, backends
        self.rejections: dict[torch.device, str] = {}  # why the device's kernel must not run
        self.slower_calls: set[tuple[torch.device, CallSpec]] = set()
        OPS[name] = self

    def get_module(self, backend: str) -> ModuleType:
        module = self.backends[backend]
        return load(module) if isinstance(module, str) else module

    def select(self, x: Tensor, limit: Callable[[str], str] | None = None) -> Choice:
        """The backend for a call on `x`, before autotuning. `limit(backend)` is a reason to reject one."""
        selection = select_backend(x, limit)
        if selection.backend in self.backends:
            return selection
        return Choice("torch", f"there is no {selection.backend} kernel")

    def run(self, selection: Choice, *arguments: Any) -> Any:
        """Compute the op on the selected backend, or on `torch` if autotuning ruled out `auto`'s kernel."""
        if _interceptors and (interceptor := _interceptors.get(threading.get_ident())):
            return interceptor(self, selection, arguments)
        if self.rejections or self.slower_calls:
            selection = self.apply_tuning(selection, arguments)
        return self.function(*arguments, selection.backend)

    def apply_tuning(self, selection: Choice, arguments: tuple[Any, ...]) -> Choice:
        if selection.reason:  # a forced backend, or a fallback
            return selection
        device = arguments[0].device
        if device in self.rejections:
            return Choice("torch", self.rejections[device])
        # The timings are of eager code, and a traced call may have symbolic shapes.
        if not torch.compiler.is_compiling() and (device, self.describe_call(arguments)) in self.slower_calls:
            return Choice("torch", f"the {selection.backend} kernel is slower")
        return selection

    def describe_call(self, arguments: tuple[Any, ...]) -> CallSpec:
        """The first of `arguments` must be a tensor."""
        grad_enabled = torch.is_grad_enabled()

        def describe_tensor(x: Tensor) -> TensorSpec:
            return TensorSpec(tuple(x.shape), x.stride(), x.dtype, grad_enabled and x.requires_grad)

        return CallSpec(
            self.name,
            map_arguments(describe_tensor, Tensor, arguments),
            get_autocast_dtype(arguments[0]),
            grad_enabled,
            matmul_precision("cuda" if arguments[0].is_cuda else "mkldnn").replace("none", "ieee"),
        )


def map_arguments[Leaf](function: Callable[[Leaf], Any], leaf_type: type[Leaf], value: Any) -> Any:
    """Apply `function` to each `leaf_type` in nested tuples. Named tuples keep their types."""
    if isinstance(value, leaf_type):
        return function(value)
    if not isinstance(value, tuple):
        return value
    items = [map_arguments(function, leaf_type, item) for item in value]
    return tuple(items) if type(value) is tuple else type(value)(*items)


def list_leaves[Leaf](leaf_type: type[Leaf], value: Any) -> list[Leaf]:
    leaves: list[Leaf] = []
    map_arguments(leaves.append, leaf_type, value)
    return leaves


@contextmanager
def intercept_calls(interceptor: Interceptor) -> Iterator[None]:
    """Pass each op call of the current thread to `interceptor`, which returns the call's result."""
    thread = threading.get_ident()
    previous, _interceptors[thread] = _interceptors.get(thread), interceptor
    try:
        yield
    finally:
        if previous is None:
            del _interceptors[thread]
        else:
            _interceptors[thread] = previous


@contextmanager
def record_backends() -> Iterator[dict[str, set[Choice]]]:
    """Yield a dictionary that collects, by op name, the backends that the current thread's calls ran on."""
    selections: dict[str, set[Choice]] = {}

    def run_and_record(op: Op, selection: Choice, arguments: tuple[Any, ...]) -> Any:
        selection = op.apply_tuning(selection, arguments)
        selections.setdefault(op.name, set()).add(selection)
        return op.function(*arguments, selection.backend)

    with intercept_calls(run_and_record):
        yield selections
