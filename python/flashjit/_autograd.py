"""Joins the two passes for PyTorch's autograd."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from flashjit import _launch
from flashjit._call import Call, Operands
from flashjit._errors import InvalidArgument
from flashjit._plans import Plan

Gradients = tuple[Tensor | None, ...]


class _FirstDerivative(torch.autograd.Function):
    """Makes gradients depend on all that they came from, so that differentiating them fails.

    PyTorch's `once_differentiable` looks only at the incoming gradients, and lets a second
    derivative be zero when those are constants.
    """

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Gradients], *sources: Tensor | None) -> Gradients:
        return compute()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise InvalidArgument(
            "flashjit's attention has no second derivative; use a plain implementation, such as "
            "the math back end of scaled_dot_product_attention, where one is needed"
        )


def first_derivative(compute: Callable[[], Gradients], *sources: Tensor | None) -> Gradients:
    if not torch.is_grad_enabled():
        return compute()
    gradients: Gradients = _FirstDerivative.apply(compute, *sources)
    return gradients


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, call: Call, *differentiable: Any) -> tuple[Tensor, Any]:
        results = _launch.forward(plan, call, with_lse=True)
        # Every tensor goes through save_for_backward, which checkpointing and offloading hook
        # into, and which notices a change made in place before the backward pass.
        ctx.save_for_backward(*call.operands, *results, *call.inputs)
        ctx.plan, ctx.numbers = plan, call.numbers
        ctx.set_materialize_grads(False)
        return results.out, results.lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> Gradients:
        saved = q, k, v, cu_q, cu_k, sinks, out, lse, seed, *inputs = ctx.saved_tensors
        operands = Operands(q, k, v, cu_q, cu_k, sinks)
        results = _launch.Results(out, lse, seed)
        with_dsinks = ctx.needs_input_grad[5]

        def compute() -> Gradients:
            return _launch.backward(
                ctx.plan, operands, inputs, ctx.numbers, results, dout, dlse, with_dsinks
            )

        return None, None, *first_derivative(compute, dout, dlse, *saved)


def differentiable_forward(plan: Plan, call: Call) -> tuple[Tensor, Tensor]:
    q, k, v, _, _, sinks = call.operands
    # An input that has no gradient here, such as one that only the mask reads, stays out of the
    # graph, as it would in plain PyTorch.
    wanted = call.request.input_gradients if call.request.backward else range(len(call.inputs))
    inputs = [x if place in wanted else None for place, x in enumerate(call.inputs)]
    result: tuple[Tensor, Tensor] = _Attention.apply(plan, call, q, k, v, sinks, *inputs)
    return result
