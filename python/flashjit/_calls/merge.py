"""Joins the results of attention over disjoint sets of keys."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from flashjit._calls.checks import FLOAT_TYPES
from flashjit._calls.residuals import residual_of, with_residual
from flashjit._errors import InvalidArgument
from flashjit._native import memory, rows
from flashjit._native.faults import unless
from flashjit._native.library import DEVICE_KINDS, MAX_HEADS, MAX_MERGE_PARTS
from flashjit._pytorch.lazy import is_plain
from flashjit._pytorch.routes import is_watched
from flashjit._pytorch.sharded import on_shards

_NEEDS_RESIDUAL = 2.0**14  # as in the library
_NO_RESIDUAL = (
    "merge was given a log-sum-exp of 16384 or more in size, where float32 has no room for the "
    "logarithm of the sum; pass the lse that flashjit returned, or copy its `residual` attribute"
)


def _lse_shape(out: Tensor, layout: str) -> tuple[int, ...]:
    if layout not in ("bshd", "bhsd", "thd"):
        raise InvalidArgument(f"layout is {layout!r}; expected 'bshd', 'bhsd' or 'thd'")
    if out.ndim != len(layout):
        raise InvalidArgument(
            f"outs[0] has the shape {list(out.shape)}; the layout '{layout}' has {len(layout)} axes"
        )
    return out.shape[:-1] if layout == "bhsd" else out.transpose(-3, -2).shape[:-1]


def _check(outs: Sequence[Tensor], lses: Sequence[Tensor], layout: str) -> None:
    if len(outs) != len(lses) or not outs:
        raise InvalidArgument(
            f"merge got {len(outs)} outs and {len(lses)} lses; expected as many, and at least one"
        )
    for name, parts, shape in (
        ("outs", outs, outs[0].shape),
        ("lses", lses, _lse_shape(outs[0], layout)),
    ):
        for i, part in enumerate(parts):
            if part.shape != shape or part.device != outs[0].device or not part.is_floating_point():
                raise InvalidArgument(
                    f"{name}[{i}] is {part.dtype} of shape {list(part.shape)} on {part.device}; "
                    f"expected floats of shape {list(shape)} on {outs[0].device}"
                )


def _unless_lacking(top: Tensor, lacking: Tensor) -> Tensor:
    checked: Tensor = unless(lacking, _NO_RESIDUAL, top)
    return checked


def _suits_kernel(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> bool:
    """It has no gradients, and PyTorch cannot see it."""
    if torch.compiler.is_compiling() or is_watched() or forward_ad._current_level >= 0:
        return False
    out, trains = outs[0], torch.is_grad_enabled()
    numbers = [*lses, *(x.residual for x in lses if hasattr(x, "residual"))]
    return (
        len(outs) <= MAX_MERGE_PARTS
        and out.device.type in DEVICE_KINDS
        and out.numel() > 0
        and out.shape[-1] % 8 == 0
        and lses[0].shape[-2] <= MAX_HEADS
        and all(is_plain(x) and not (trains and x.requires_grad) for x in (*outs, *numbers))
        and all(x.dtype in FLOAT_TYPES for x in outs)
        and all(x.dtype == torch.float32 and x.device == out.device for x in numbers)
    )


def _by_kernel(
    outs: Sequence[Tensor], lses: Sequence[Tensor], layout: str
) -> tuple[Tensor, Tensor]:
    parts = [
        (memory.aligned(out), lse, getattr(lse, "residual", None))
        for out, lse in zip(outs, lses, strict=True)
    ]
    numbers = memory.dense(lses[0].shape, torch.float32)
    out, lse, residual = results = [
        memory.allocate(geometry, outs[0].device.index)
        for geometry in (memory.dense(outs[0].shape, outs[0].dtype), numbers, numbers)
    ]
    rows.merge(parts, results, layout)
    return out, with_residual(lse, residual)


def _by_pytorch(outs: list[Tensor], lses: list[Tensor], layout: str) -> tuple[Tensor, Tensor]:
    stacked = torch.stack(lses)
    stacked = stacked.to(torch.promote_types(stacked.dtype, torch.float32))
    # Rows that no part sees are kept away from inf - inf, whose gradient is NaN too.
    hidden = stacked == -math.inf
    empty = hidden.all(dim=0)
    top = stacked.detach().amax(dim=0).masked_fill(empty, 0)
    residuals = torch.stack([residual_of(x) for x in lses])
    below = stacked.masked_fill(empty, 0) - top + residuals.nan_to_num(0)
    weights, log_sum = below.softmax(dim=0), below.logsumexp(dim=0)
    unknown = residuals.isnan() & (weights > 0) & (top.abs() >= _NEEDS_RESIDUAL)
    if stacked.dtype == torch.float32:
        top = on_shards(_unless_lacking, top, (unknown & (weights < 1)).any(dim=0))
    lse = top + log_sum
    residual = (top - lse + log_sum).detach().masked_fill(unknown.any(dim=0), math.nan)
    if layout != "bhsd":
        weights, hidden = weights.transpose(-2, -1), hidden.transpose(-2, -1)
    total = torch.zeros_like(outs[0], dtype=weights.dtype, memory_format=torch.contiguous_format)
    for out, weight, unseen in zip(outs, weights, hidden, strict=True):
        total = total + weight[..., None] * out.masked_fill(unseen[..., None], 0)
    return total.to(outs[0].dtype), with_residual(lse.masked_fill(empty, -math.inf), residual)


def merge(
    outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor, *, layout: str = "bshd"
) -> tuple[Tensor, Tensor]:
    """The `(out, lse)` of attention over all keys, from those over each part of them.

    Differentiable. A part whose log-sum-exp is minus infinity counts for nothing. Give `sinks`
    to only one of the parts.
    """
    outs, lses = list(outs), list(lses)
    if outs and outs[0].ndim == 3 and layout == "bshd":
        layout = "thd"
    _check(outs, lses, layout)
    return (_by_kernel if _suits_kernel(outs, lses) else _by_pytorch)(outs, lses, layout)
