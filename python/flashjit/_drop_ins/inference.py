"""Calls without a backward pass, which FlashAttention runs even if a gradient is required."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flashjit._native.faults import unless


class _Refusing(torch.autograd.Function):
    """Joins a result to its sources, so that a gradient that would pass is an error, not zero."""

    generate_vmap_rule = True

    @staticmethod
    def forward(result: Tensor, what: str, *sources: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.what, ctx.sources = inputs[1], [(x.shape, x.dtype) for x in inputs[2:]]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # An operator raises, since torch.compile traces this long before anyone calls it.
        message = f"{ctx.what} has no gradients; detach its result or its arguments"
        never = unless(torch.ones((), dtype=torch.bool, device="cpu"), message, gradient).sum()
        return None, None, *[never.to(dtype).expand(shape) for shape, dtype in ctx.sources]


def for_inference(
    what: str, function: Callable[..., Any], tensors: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    """`function(*tensors, **options)`, which gives `out` or `(out, lse)`."""
    if not torch.is_grad_enabled():
        return function(*tensors, **options)
    sources = [x for x in (*tensors, *options.values()) if getattr(x, "requires_grad", False)]
    if not sources:
        return function(*tensors, **options)
    with torch.no_grad():
        result = function(*tensors, **options)
    if isinstance(result, Tensor):
        return _Refusing.apply(result, what, *sources)
    return tuple([_Refusing.apply(x, what, *sources) for x in result])
