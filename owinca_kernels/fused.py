"""Binds an op's forward and backward passes to autograd, torch.compile and the dispatcher.

It defines the ops itself, since torch.library.custom_op costs several times as much for each call.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from owinca_kernels import flops as flop_formulas
from owinca_kernels.precision import no_autocast
from owinca_kernels.private import (
    bare_apply,
    bare_call,
    below_autograd,
    count_dispatch_modes,
    is_view,
    with_lazy_views,
)

Pass = Callable[..., Any]

_library = torch.library.Library("owinca", "FRAGMENT")


def fuse(
    name: str,
    forward: Pass,
    backward: Pass,
    output: Pass | None = None,
    *,
    flops: Callable[..., int] | None = None,
    gradients: Pass | None = None,
    unpack: Pass | None = None,
    results: int = 1,
    unsaved: tuple[str, ...] = (),
    added: str = "",
    updated: tuple[str, ...] = (),
) -> Callable[..., Any]:
    """Registers `owinca::<name>` and `owinca::<name>_backward`, and returns the differentiable op.

    forward(*tensors, *options, backend) gives the output, or (output, *saved). A tensor may be None.
    backward(grad, *tensors, *saved, *options, backend) gives the gradients of the leading tensors.
    The torch backend stays outside the dispatcher, so that compilers and exporters see through it.

    Args:
        output: Makes forward's results, empty, from its arguments. Without it, they are contiguous, in the
            shapes that the torch backend gives.
        flops: Counts forward's flops from keywords that both passes take, with shapes in place of tensors.
            Backward counts twice as many.
        gradients: The same as `output`, for backward. By default they are like its tensor arguments.
        unpack: Cuts backward's results into gradients. An op's own results may not share memory.
        results: How many of forward's results have gradients. Backward takes that many first.
        unsaved: Tensors that backward does not take, so that their memory can go.
        added: The last tensor, if forward only adds it to the output. Its gradient is the output's.
        updated: Tensors that forward changes in place, such as running statistics. They are not saved.
    """
    names = list(inspect.signature(forward).parameters)
    kinds = [inspect.get_annotations(forward)[each] for each in names]
    optional = [index for index, kind in enumerate(kinds) if kind == Tensor | None]
    count = kinds.count(Tensor) + len(optional)
    kept = [index for index in range(count) if names[index] not in (*unsaved, *updated, added)]
    fake_gradients = gradients or (_empty_gradients if output else _shapes_of(backward))
    forward_op = register(name, forward, output or _shapes_of(forward), updated, flops)
    backward_op = register(f"{name}_backward", backward, fake_gradients, flops=flops, times=2)
    call_forward, call_backward = bare_call(forward_op), bare_call(backward_op)

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        saved = output[results:] if isinstance(output, tuple) else ()
        if saved:
            ctx.mark_non_differentiable(*saved)
            ctx.set_materialize_grads(results > 1)
        ctx.options = inputs[count:]
        ctx.save_for_backward(*[inputs[index] for index in kept], *saved)

    def spread(ctx: Any, grad: Tensor, found: Any) -> tuple[Tensor | None, ...]:
        grads: list[Any] = [found] if isinstance(found, Tensor) else list(found)
        if unpack is not None:
            grads = list(unpack(*grads))
        grads += [None] * (len(names) - len(grads))
        if added:
            grads[count - 1] = grad
        for index in optional:  # autograd refuses a gradient for an input that was None
            if not ctx.needs_input_grad[index]:
                grads[index] = None
        return tuple(grads)

    class Refusing(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Any:
            return _call_below_autograd(call_backward, inputs)

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Any:
            raise RuntimeError(
                f'{name} has no second derivative; call it under use_backend("reference") for one'
            )

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Any:
            output = _call_below_autograd(call_forward, inputs)
            remember(ctx, inputs, output)
            return output

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Any:
            if grads[0] is None:
                return (None,) * len(names)
            inputs = (*grads[:results], *ctx.saved_tensors, *ctx.options)
            if torch.is_grad_enabled():
                return spread(ctx, grads[0], backward_op(*inputs))
            return spread(ctx, grads[0], _call_below_autograd(call_backward, inputs))

    class Traceable(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Any:
            output = forward(*inputs)
            if isinstance(output, Tensor):
                output = _standalone(output)
            else:
                output = (*[_standalone(x) for x in output[:results]], *output[results:])
            remember(ctx, inputs, output)
            return output

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Any:
            if grads[0] is None:
                return (None,) * len(names)
            # Only the registered op can record its refusal of a second derivative.
            function = backward_op if torch.is_grad_enabled() else backward
            with no_autocast(grads[0]):
                return spread(ctx, grads[0], function(*grads[:results], *ctx.saved_tensors, *ctx.options))

    apply = bare_apply(Fused)
    _library.impl(name, apply, "Autograd")
    _library.impl(f"{name}_backward", bare_apply(Refusing), "Autograd")

    def run(*inputs: Any) -> Any:
        if inputs[-1] == "torch":
            tracked = any(isinstance(value, Tensor) and value.requires_grad for value in inputs)
            with no_autocast(inputs[0]):
                output = Traceable.apply(*inputs) if tracked and torch.is_grad_enabled() else forward(*inputs)
        else:
            output = forward_op(*inputs) if torch.compiler.is_compiling() else apply(*inputs)
        if not isinstance(output, tuple):
            return output
        return output[0] if results == 1 else output[:results]

    return run


def register(
    name: str,
    function: Pass,
    fake: Pass,
    updated: tuple[str, ...] = (),
    flops: Callable[..., int] | None = None,
    times: int = 1,
) -> Any:
    """`function` as the op `owinca::<name>`, with no derivative. Tracers see the op, and run `fake`."""
    schema = torch.library.infer_schema(function, mutates_args=updated)
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, with_lazy_views(function), "CompositeExplicitAutograd")
    torch.library.register_fake(f"owinca::{name}", fake, lib=_library)
    op = getattr(torch.ops.owinca, name)
    flop_formulas.register(op, flops, list(inspect.signature(function).parameters), times)
    return op.default


def _call_below_autograd(call: Pass, inputs: tuple[Any, ...]) -> Any:
    if count_dispatch_modes():
        flop_formulas.update_active_counters()
    with below_autograd():
        return call(*inputs)


def _standalone(x: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        # torch 2.11 drops the gradient of a result that is the same tensor as an earlier step's.
        return x.clone()
    return x.detach() if is_view(x) else x  # a Function's view could not be changed in place


def _empty_gradients(grad: Tensor, *inputs: object) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in inputs if isinstance(x, Tensor) and x.dtype != torch.bool)


def _shapes_of(function: Pass) -> Pass:
    def fake(*inputs: Any) -> Any:
        output = function(*inputs[:-1], "torch")
        if isinstance(output, Tensor):
            return output.new_empty(output.shape)
        return tuple(x.new_empty(x.shape) for x in output)

    return fake
