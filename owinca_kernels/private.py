"""Every private name of torch's that the project uses, so that an upgrade of torch has one file to check."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import DispatchKey, DispatchKeySet, Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as module_hooks
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

_BELOW_AUTOGRAD = DispatchKeySet(DispatchKey.ADInplaceOrView)
for _key in ("AutogradFunctionality", "AutogradOther", "AutocastCPU", "AutocastCUDA"):
    _BELOW_AUTOGRAD = _BELOW_AUTOGRAD.add(getattr(DispatchKey, _key))

count_dispatch_modes = torch._C._len_torch_dispatch_stack
spin_gpu = torch.cuda._sleep  # for a number of clock cycles
add_each = torch._foreach_add_
nnpack_convolution = torch.ops.aten._nnpack_spatial_convolution
# The types of a layer's weights while torch traces it.
TRACED_TENSORS = (FakeTensor, FunctionalTensor)


def onednn_has_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def matmul_precision(library: str = "cuda") -> str:
    """torch.backends.<library>.matmul.fp32_precision, in a fraction of the time."""
    return torch._C._get_fp32_precision_getter(library, "matmul")


def current_gpu() -> int:
    """torch.cuda.current_device(), for a caller that already holds a tensor on a GPU."""
    return torch._C._cuda_getDevice()


def constant_under_compile[Function: Callable[..., object]](function: Function) -> Function:
    """torch.compiler.assume_constant_result, without its import of Dynamo and so of Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def transforming() -> bool:
    """Whether a torch.func transform or forward-mode differentiation is under way."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def below_autograd() -> AbstractContextManager[object]:
    """Inside, an op runs its kernel at once: nothing is recorded, marked as a view, or autocast."""
    return torch._C._ExcludeDispatchKeyGuard(_BELOW_AUTOGRAD)


def with_lazy_views(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under a dispatch mode, such as a flop counter's, torch would ignore the conjugate views in an op."""
    is_excluded, conjugate = torch._C._dispatch_tls_is_dispatch_key_excluded, DispatchKey.Conjugate

    def run(*inputs: Any) -> Any:
        if not is_excluded(conjugate):
            return function(*inputs)
        with (
            torch._C._SetExcludeDispatchKeyGuard(conjugate, False),
            torch._C._SetExcludeDispatchKeyGuard(DispatchKey.Negative, False),
        ):
            return function(*inputs)

    return run


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """function.apply, without the Python around it that serves only torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def bare_call(op: Any) -> Callable[..., Any]:
    """op.__call__, less one Python frame."""
    return op._op


def get_active_flop_registries() -> list[dict[Any, Any]]:
    """The formulas of each FlopCounterMode that is active in this thread."""
    counters = [getattr(mode, "counter", None) for mode in _get_current_dispatch_mode_stack()]
    return [counter.flop_registry for counter in counters if counter and hasattr(counter, "flop_registry")]


def is_view(x: Tensor) -> bool:
    return x._is_view()


def has_hooks(layer: nn.Module) -> bool:
    """Whether calling the layer does more than run `forward`. It is the test in nn.Module's own call."""
    return bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or module_hooks._global_forward_hooks
        or module_hooks._global_forward_pre_hooks
        or module_hooks._global_backward_hooks
        or module_hooks._global_backward_pre_hooks
    )


def own_parameters(layer: nn.Module) -> Any:
    """layer.parameters(recurse=False), ten times faster. Absent ones are None."""
    return layer._parameters.values()
