"""Joins the two passes for PyTorch's autograd, in eager calls."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from flashjit._calls.checks import Tensors
from flashjit._calls.prepared import Results
from flashjit._errors import InvalidArgument


def refuse_second_derivative(ctx: Any, *gradients: Any) -> NoReturn:
    raise InvalidArgument(
        "flashjit's attention has no second derivative; use a plain implementation, such as "
        "the math back end of scaled_dot_product_attention, where one is needed"
    )


def refuse_forward_mode(ctx: Any = None, *tangents: Any) -> NoReturn:
    raise InvalidArgument(
        "flashjit has no gradients in forward mode (jvp); use a plain implementation, such as "
        "the math back end of scaled_dot_product_attention, where one is needed"
    )


class _FirstDerivative(torch.autograd.Function):
    """Makes gradients depend on all that they came from, so that differentiating them fails.

    PyTorch's `once_differentiable` looks only at the incoming gradients, and lets a second
    derivative be zero when those are constants.
    """

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], list[Tensor]], *sources: Tensor | None) -> Tensors:
        return tuple(compute())

    backward = staticmethod(refuse_second_derivative)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *differentiable: Tensor) -> Results | Tensor:
        passes, tensors, numbers, seed, mask = call
        results: Results = passes.forward(tensors, numbers, seed, None, False, mask)
        # Every tensor goes through save_for_backward, which checkpointing and offloading hook
        # into, and which notices a change made in place before the backward pass.
        ctx.save_for_backward(*tensors, seed, *results[:3])
        ctx.call = passes, numbers, mask
        if passes.only_out:  # each output costs host time in both passes
            out: Tensor = results[0]
            return out
        ctx.mark_non_differentiable(*results[2:])
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Any = None, *_: None) -> Tensors:
        (passes, numbers, mask), saved = ctx.call, ctx.saved_tensors
        if not torch.is_grad_enabled():
            return None, *passes.backward(saved, numbers, dout, dlse, mask)
        return None, *_FirstDerivative.apply(
            lambda: passes.backward(saved, numbers, dout, dlse, mask), dout, dlse, *saved
        )


# Function.apply wraps this in Python for torch.func's sake, which takes longer than all the rest.
record = super(torch.autograd.Function, _Attention).apply
