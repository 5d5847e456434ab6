"""PyTorch's operations that only rearrange elements, with the parameters of `AXIS_OPERATIONS`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from flashjit._tracing import grids
from flashjit._tracing.grids import Grid, Place, axis_of
from flashjit._tracing.terms import Term, constant
from flashjit._tracing.trace import Trace, from_start

_ALL = slice(None)


def as_tuple(sizes: tuple[Any, ...]) -> tuple[Any, ...]:
    """Arguments that come one by one, or as one list."""
    return tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], (tuple, list)) else sizes


def on_axis(trace: Trace, input: Grid, dim: int, entry: Any) -> Grid:
    return grids.indexed(trace, input, [*[_ALL] * axis_of(input.shape, dim), entry])


def reshape(trace: Trace, input: Grid, *sizes: Any, shape: Any = None) -> Grid:
    return grids.reshaped(trace, input, as_tuple(sizes if shape is None else (shape,)))


def unsqueeze(trace: Trace, input: Grid, dim: int) -> Grid:
    axis = axis_of((*input.shape, 1), dim)
    return grids.indexed(trace, input, [*[_ALL] * axis, None])


def _squeeze(trace: Trace, input: Grid, dim: Any = None) -> Grid:
    dims = range(len(input.shape)) if dim is None else as_tuple((dim,))
    axes = [axis_of(input.shape, x) for x in dims]
    kept = [size for axis, size in enumerate(input.shape) if axis not in axes or size != 1]
    return reshape(trace, input, kept)


def flatten(trace: Trace, input: Grid, start_dim: int = 0, end_dim: int = -1) -> Grid:
    shape = input.shape
    first, end = axis_of(shape, start_dim), axis_of(shape, end_dim) + 1
    return reshape(trace, input, (*shape[:first], math.prod(shape[first:end]), *shape[end:]))


def _expand(trace: Trace, input: Grid, *sizes: Any) -> Grid:
    sizes = as_tuple(sizes)
    own = (*[1] * len(sizes), *input.shape)[len(input.shape) :]
    return grids.broadcast(
        input, tuple(x if size == -1 else size for size, x in zip(sizes, own, strict=True))
    )


def transpose(trace: Trace, input: Grid, dim0: int, dim1: int) -> Grid:
    first, second = axis_of(input.shape, dim0), axis_of(input.shape, dim1)
    swap = {first: second, second: first}
    return grids.permuted(input, [swap.get(axis, axis) for axis in range(len(input.shape))])


def _narrow(trace: Trace, input: Grid, dim: int, start: int, length: int) -> Grid:
    part = on_axis(trace, input, dim, slice(start, start + length or None))
    if part.shape[dim] != length:
        raise TypeError(f"the axis has no {length} elements from {start} on")
    return part


def _unbind(trace: Trace, input: Grid, dim: int = 0) -> tuple[Grid, ...]:
    places = grids.written_out(input.shape[axis_of(input.shape, dim)])
    return tuple(on_axis(trace, input, dim, constant(place)) for place in places)


def _split(trace: Trace, input: Grid, split_size: Any, dim: int = 0) -> tuple[Grid, ...]:
    size = input.shape[axis_of(input.shape, dim)]
    if isinstance(split_size, (tuple, list)):
        if sum(split_size) != size:
            raise TypeError(f"the parts {list(split_size)} do not add up to {size}")
        starts = [sum(split_size[:part]) for part in range(len(split_size))]
    else:
        starts = list(range(0, size, split_size))
    parts = map(slice, starts, [*starts[1:], size])
    return tuple(on_axis(trace, input, dim, part) for part in parts)


def _chunk(trace: Trace, input: Grid, chunks: int, dim: int = 0) -> tuple[Grid, ...]:
    return _split(trace, input, -(-input.shape[axis_of(input.shape, dim)] // chunks), dim)


def _stack(trace: Trace, tensors: Sequence[Grid], dim: int = 0) -> Grid:
    return grids.joined([unsqueeze(trace, x, dim) for x in tensors], dim)


def _flip(trace: Trace, input: Grid, *listed: Any, dims: Any = None) -> Grid:
    for dim in as_tuple(listed if dims is None else (dims,)):
        input = _stack(trace, _unbind(trace, input, dim)[::-1], dim)
    return input


def _gather(trace: Trace, input: Grid, dim: int, index: Grid) -> Grid:
    input, picks = (x if x.shape else flatten(trace, x) for x in (input, index))
    if len(input.shape) != len(picks.shape) or picks.dtype not in (torch.int32, torch.int64):
        raise TypeError("its index needs integers, and as many axes as its input")
    axis = axis_of(input.shape, dim)

    def at(place: Place) -> Term:
        # An index may be shorter than the input, so the two have different ends to count from.
        place = tuple(
            from_start(trace, x, size) if isinstance(x, Term) else x
            for x, size in zip(place, picks.shape, strict=True)
        )
        return input.at((*place[:axis], picks.at(place), *place[axis + 1 :]))

    return reshape(trace, Grid(picks.shape, input.dtype, at, picks.listed), index.shape)


# These give views, so a later change in place reaches both.
VIEWS: dict[str, Callable[..., Any]] = {
    "view reshape": reshape,
    "view_as reshape_as": lambda trace, input, other: reshape(trace, input, other.shape),
    "flatten ravel": flatten,
    "unsqueeze": unsqueeze,
    "squeeze": _squeeze,
    "expand broadcast_to": _expand,
    "expand_as": lambda trace, input, other: grids.broadcast(input, other.shape),
    "permute": lambda trace, input, *dims: grids.permuted(input, as_tuple(dims)),
    "transpose": transpose,
    "t": lambda trace, input: transpose(trace, input, 0, -1),
    "numpy_T": lambda trace, input: grids.permuted(input, range(len(input.shape))[::-1]),
    "mT": lambda trace, input: transpose(trace, input, -2, -1),
    "select": lambda trace, input, dim, index: on_axis(trace, input, dim, index),
    "narrow": _narrow,
    "unbind": _unbind,
    "split": _split,
    "chunk": _chunk,
}
COPIES: dict[str, Callable[..., Grid]] = {
    "stack": _stack,
    "cat concat concatenate": lambda trace, tensors, dim=0: grids.joined(tensors, dim),
    "flip": _flip,
    "gather": _gather,
    "take": lambda trace, input, index: on_axis(trace, flatten(trace, input), 0, index),
    "index_select": lambda trace, input, dim, index: on_axis(
        trace, input, dim, flatten(trace, index)
    ),
}
