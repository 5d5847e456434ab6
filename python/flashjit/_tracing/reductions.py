"""Reductions and searches along the axes of a Grid, written out element by element."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from flashjit._errors import InvalidArgument
from flashjit._tracing.grids import Grid, Place, axis_of, chosen, written_out
from flashjit._tracing.operations import OPERATIONS
from flashjit._tracing.promotion import convert
from flashjit._tracing.terms import Term, constant
from flashjit._tracing.trace import Trace

_Value = TypeVar("_Value")
_add, _lt, _where = (OPERATIONS[name] for name in ("add", "lt", "where"))


def _tree(join: Callable[[_Value, _Value], _Value], values: Sequence[_Value]) -> _Value:
    """In pairs, since the language limits the length of a chain."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return join(_tree(join, values[:half]), _tree(join, values[half:]))


def _power_of_two(size: int) -> int:
    """The least that holds `size`. Comparing keeps a symbolic size symbolic."""
    power = 1
    while power < size:
        power *= 2
    return power


def _along(
    grid: Grid, dim: Any, keepdim: bool, dtype: torch.dtype, reduce: Callable[..., Term]
) -> Grid:
    """`reduce` takes the sizes of the axes, and a function from indices along them to a Term."""
    dims = dim if isinstance(dim, (tuple, list)) else () if dim is None else (dim,)
    axes = sorted({axis_of(grid.shape, x) for x in dims}) or range(len(grid.shape))
    axes = axes[: len(grid.shape)]
    rest = [axis for axis in range(len(grid.shape)) if keepdim or axis not in axes]

    @functools.cache
    def at(place: Place) -> Term:
        whole = dict(zip(rest, place, strict=True))

        def element(indices: Place) -> Term:
            whole.update(zip(axes, indices, strict=True))
            return grid.at(tuple(whole[axis] for axis in range(len(grid.shape))))

        return reduce([grid.shape[axis] for axis in axes], element)

    shape = tuple(1 if axis in axes else grid.shape[axis] for axis in rest)
    return Grid(shape, dtype, at, grid.listed)


def _places(sizes: Sequence[int]) -> list[tuple[int, ...]]:
    written_out(math.prod(sizes))
    return list(itertools.product(*map(range, sizes)))


def folded(
    trace: Trace, grid: Grid, dim: Any, keepdim: bool, name: str, neutral: int | None
) -> Grid:
    """Joins elements by an operation. Without a `neutral` value, it must be idempotent.

    Integers and truth values come from lists such as a batch's boundaries, whose length changes.
    So their first axis is written out to a power of two, and cut to its length at run time.
    """
    join, length = OPERATIONS[name], None

    def reduce(sizes: list[int], element: Callable[[Place], Term]) -> Term:
        nonlocal length
        if math.prod(sizes) == 0:
            if neutral is None:
                raise InvalidArgument(f"the shape {list(grid.shape)} has no element to choose")
            return convert(constant(neutral), grid.dtype)
        if grid.listed or grid.dtype.is_floating_point or not sizes or sizes[0] <= 2:
            return _tree(join, [element(place) for place in _places(sizes)])
        length = length or trace.varying_integer(sizes[0])
        count, terms = _power_of_two(sizes[0]), []
        spare = element((0,) * len(sizes)) if neutral is None else constant(neutral)
        for place in _places([count, *sizes[1:]]):
            term = element(place)
            if place[0] > count // 2:
                exists = _lt(constant(place[0]), length)
                term = _where(exists, term, convert(spare, grid.dtype))
            terms.append(term)
        return _tree(join, terms)

    return _along(grid, dim, keepdim, grid.dtype, reduce)


def first_extreme(grid: Grid, dim: int | None, keepdim: bool, beyond: str) -> tuple[Grid, Grid]:
    """Its value and its index. A NaN is beyond every number."""

    def join(first: tuple[Term, ...], second: tuple[Term, ...]) -> tuple[Term, ...]:
        wins = OPERATIONS[beyond](second[0], first[0])
        if grid.dtype.is_floating_point:
            is_nan = OPERATIONS["isnan"]
            wins = OPERATIONS["or"](wins, OPERATIONS["gt"](is_nan(second[0]), is_nan(first[0])))
        return tuple(_where(wins, y, x) for x, y in zip(first, second, strict=True))

    def reduce(part: int, sizes: list[int], element: Callable[[Place], Term]) -> Term:
        places = enumerate(_places(sizes))
        pairs: list[tuple[Term, ...]]
        pairs = [(element(place), convert(constant(i), torch.int64)) for i, place in places]
        if not pairs:
            raise InvalidArgument(f"the shape {list(grid.shape)} has no element to choose")
        return _tree(join, pairs)[part]

    return (
        _along(grid, dim, keepdim, grid.dtype, functools.partial(reduce, 0)),
        _along(grid, dim, keepdim, torch.int64, functools.partial(reduce, 1)),
    )


def running(grid: Grid, dim: int, name: str) -> Grid:
    """`cumsum` and its kin."""
    if not grid.shape:
        return grid
    axis = axis_of(grid.shape, dim)

    @functools.cache
    def totals(before: Place, after: Place) -> list[Term]:
        terms = [grid.at((*before, index, *after)) for index in written_out(grid.shape[axis])]
        return list(itertools.accumulate(terms, OPERATIONS[name]))

    def at(place: Place) -> Term:
        row = totals(place[:axis], place[axis + 1 :])
        return chosen(place[axis], len(row), row.__getitem__)

    return Grid(grid.shape, grid.dtype, at, listed=True)


def searched(trace: Trace, edges: Grid, values: Grid, right: bool) -> Grid:
    """`searchsorted`, by bisection. Both have the type in which they are compared."""
    if not edges.shape or (len(edges.shape) > 1 and edges.shape[:-1] != values.shape[:-1]):
        raise InvalidArgument(
            f"boundaries of shape {list(edges.shape)} do not fit values of shape "
            f"{list(values.shape)}"
        )
    size = edges.shape[-1]
    length, is_after = trace.varying_integer(size), OPERATIONS["gt" if right else "ge"]

    @functools.cache
    def at(place: Place) -> Term:
        value, count = values.at(place), convert(constant(0), torch.int64)
        step = _power_of_two(size + 1) // 2
        while step:
            last = _add(count, constant(step - 1))
            edge = edges.at((*place[: len(edges.shape) - 1], last))
            passes = OPERATIONS["gt"](_lt(last, length), is_after(edge, value))
            count, step = _add(count, OPERATIONS["mul"](passes, constant(step))), step // 2
        return count

    return Grid(values.shape, torch.int64, at, values.listed)
