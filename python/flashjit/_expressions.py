"""Turns the options that shape the mask and the scores into the expression language."""

import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from flashjit._errors import InvalidArgument
from flashjit._proxy import trace_mask
from flashjit._trace import REAL, Term, Trace

Window = Sequence[int | None]
MaskMod = Callable[[Any, Any, Any, Any], Any]
ScoreMod = Callable[[Any, Any, Any, Any, Any], Any]

# No sequence is longer, so a wider window is the same as this one.
MAX_LENGTH = 1 << 28
SCORE = Term("score", REAL)
_POSITION = "q + kv_len - q_len"  # where a query stands among the keys


def finite_number(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise InvalidArgument(f"{name} is a {type(value).__name__}; expected a number")
    if not math.isfinite(value):
        raise InvalidArgument(f"{name} is {value}; expected a finite number")
    return float(value)


def _window_sides(window: Window) -> tuple[int, int]:
    try:
        left, right = (-1 if side is None else operator.index(side) for side in window)
        if left >= -1 and right >= -1:
            return left, right
    except (TypeError, ValueError):
        pass
    raise InvalidArgument(
        f"window is {window!r}; expected (left, right), each a number of keys, or -1 for no "
        "limit; the last n keys are (n - 1, 0)"
    )


def _window_side(trace: Trace, name: str, keys: int) -> str:
    """An open side is a very wide one, so that it needs no other kernel."""
    return trace.scalar(name, keys if 0 <= keys < MAX_LENGTH else MAX_LENGTH).text


def mask_text(trace: Trace, causal: bool, window: Window | None, mask_mod: MaskMod | None) -> str:
    if causal not in (False, True):
        raise InvalidArgument(f"causal is {causal!r}; expected True or False")
    conditions = ["causal"] if causal else []
    left, right = (-1, -1) if window is None else _window_sides(window)
    if left >= 0 or (right >= 0 and not causal):
        conditions.append(f"kv >= {_POSITION} - {_window_side(trace, 'window_left', left)}")
        if not causal:
            conditions.append(f"kv <= {_POSITION} + {_window_side(trace, 'window_right', right)}")
    if mask_mod is not None:
        conditions.append(trace_mask(trace, mask_mod).text)
    return trace.finish(" && ".join(conditions) or "true")


def _check_floats(tensor: Any, name: str) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise InvalidArgument(f"{name} is a {type(tensor).__name__}; expected a tensor")
    if not tensor.is_floating_point():
        raise InvalidArgument(
            f"{name} has the type {tensor.dtype}; expected floats (a mask goes in mask_mod)"
        )


def with_softcap(trace: Trace, score: Term, softcap: float) -> Term:
    cap = finite_number(softcap, "softcap")
    if cap < 0:
        raise InvalidArgument(f"softcap is {softcap}; expected a positive number, or 0 for none")
    if cap == 0:
        return score
    trace.scalar("cap", cap)
    trace.scalar("inverse_cap", 1 / cap)
    return trace.let(f"cap * tanh({score.text} * inverse_cap)", REAL)


def with_alibi(trace: Trace, score: Term, slopes: torch.Tensor, batch: int, heads: int) -> Term:
    _check_floats(slopes, "alibi_slopes")
    if slopes.shape not in ((heads,), (batch, heads), (1, heads)):
        raise InvalidArgument(
            f"alibi_slopes has the shape {list(slopes.shape)}; "
            f"expected [{heads}] or [{batch}, {heads}]"
        )
    slope = trace.load(slopes, ("batch", "head")[-slopes.ndim :], "alibi_slopes")
    return trace.let(f"alibi({slope.text}, {score.text})", REAL, score.sources | slope.sources)


def check_bias_shape(bias: torch.Tensor, extents: Sequence[int]) -> None:
    """`extents` are the batch size, the heads and the two lengths."""
    sizes = list(zip(reversed(bias.shape), reversed(extents), strict=False))
    if bias.ndim > len(extents) or any(size not in (1, extent) for size, extent in sizes):
        raise InvalidArgument(
            f"bias has the shape {list(bias.shape)}, which does not broadcast to "
            f"[batch, heads, seq_q, seq_k] = {list(extents)}"
        )


def with_bias(trace: Trace, score: Term, bias: torch.Tensor, extents: Sequence[int] | None) -> Term:
    """Without `extents`, the caller checks the shape."""
    _check_floats(bias, "bias")
    if extents is not None:
        check_bias_shape(bias, extents)
    if bias.numel() == 0:  # then there is no score either
        return score
    if bias.ndim < 2:
        bias = bias.reshape(1, -1)
    # Indices are clamped, so an axis of size 1 broadcasts by itself. Along q and kv a constant
    # index saves loads, too.
    indices = (
        "batch",
        "head",
        "q" if bias.size(-2) > 1 else "0",
        "kv" if bias.size(-1) > 1 else "0",
    )
    term = trace.load(bias, indices[-bias.ndim :], "bias")
    return trace.let(f"{score.text} + {term.text}", REAL, score.sources | term.sources)
