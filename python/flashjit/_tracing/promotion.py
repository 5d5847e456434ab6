"""PyTorch's types in the expression language, which computes in int64, fp32 and fp64 only.

A value of a narrower type is held in the next of those, and is wrapped or rounded after each
operation. Every value counts as a tensor without axes, as it does under FlexAttention's vmap.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import torch

from flashjit._tracing.terms import BOOL, INT, REAL, Bounds, Term, bounds_of, kind_of, memoised

_ROUNDINGS = {torch.bfloat16: "round_bf16({0})", torch.float16: "round_fp16({0})"}


def common_type(terms: Sequence[Term], least: int = BOOL) -> torch.dtype:
    """Of the kind `least` or above. A Python number can raise the kind, but has no width."""
    widths = [x.dtype for x in terms if not x.weak]
    dtype = functools.reduce(torch.promote_types, widths, torch.bool)
    kind = max(least, *[x.kind for x in terms])
    if kind == kind_of(dtype):
        return dtype
    return torch.int64 if kind == INT else torch.get_default_dtype()


def _held_as(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in _ROUNDINGS else torch.int64 if kind_of(dtype) == INT else dtype


def _to_integer(x: Term, dtype: torch.dtype) -> Term:
    low, high = bounds_of(dtype)
    value = "{0}" if x.kind == INT else "int({0})"
    if low <= x.bounds[0] and x.bounds[1] <= high:
        return Term(value, dtype, (x,), bounds=x.bounds)
    return Term(f"(({value} + {-low}) & {high - low}) - {-low}", dtype, (x,))


@memoised
def convert(x: Term, dtype: torch.dtype) -> Term:
    if x.dtype == dtype:
        return Term("{0}", dtype, (x,), bounds=x.bounds) if x.weak else x
    kind = kind_of(dtype)
    if kind == INT:
        return _to_integer(x, dtype)
    if kind == BOOL:
        return Term("{0} != 0", dtype, (x,))
    plain = "double({0})" if dtype == torch.float64 else "float({0})"
    return Term(_ROUNDINGS.get(dtype, plain), dtype, (x,))


def _image(function: Callable[..., int], operands: Sequence[Term]) -> Bounds | None:
    """For a function whose extremes lie where each operand is least, greatest or nearest to 0."""
    places = [(low, high, min(max(low, 0), high)) for low, high in (x.bounds for x in operands)]
    values = [function(*place) for place in itertools.product(*places)]
    low, high = bounds_of(torch.int64)
    return (min(values), max(values)) if low <= min(values) and max(values) <= high else None


def apply(
    template: str,
    terms: Sequence[Term],
    least: int,
    parameters: Sequence[Term] = (),
    *,
    closed: bool = False,
    on_integers: Callable[..., int] | None = None,
) -> Term:
    """An operation in the common type of `terms`.

    `parameters` follow them in the template, and are not rounded to a 16-bit type first. The result
    of a `closed` operation is a value of the type as it stands. `on_integers` is the operation in
    Python, which shows where no wrapping is needed: that would hide a band from the tile analysis.
    """
    dtype = common_type([*terms, *[x for x in parameters if x.weak]], least)
    held = _held_as(dtype)
    operands = [convert(x, dtype) for x in terms]
    operands += [convert(x, held if kind_of(dtype) == REAL else dtype) for x in parameters]
    bounds = _image(on_integers, operands) if on_integers and kind_of(dtype) == INT else None
    return convert(Term(template, dtype if closed else held, tuple(operands), bounds=bounds), dtype)


def compare(template: str, terms: Sequence[Term]) -> Term:
    dtype = common_type(terms, INT)
    return Term(template, torch.bool, tuple(convert(x, dtype) for x in terms))
