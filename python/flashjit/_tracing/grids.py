"""Values with axes, such as the row `t[q]`, and the ways to rearrange them.

The language has no axes. So a Grid is a function from indices to a Term, and only the elements that
the result needs are ever traced.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from flashjit._errors import InvalidArgument
from flashjit._tracing.operations import OPERATIONS
from flashjit._tracing.promotion import convert
from flashjit._tracing.terms import INT, KIND_NAMES, Term, constant, kind_of, memoised
from flashjit._tracing.trace import Trace, from_start

Index = int | Term  # an int is never negative, and a Term may count from the end
Place = tuple[Index, ...]
Shape = tuple[int, ...]
MOST_WRITTEN_OUT = 1024

_add, _mul, _where = (OPERATIONS[name] for name in ("add", "mul", "where"))


class OutOfRange(InvalidArgument, IndexError):
    """Ends a loop that counts on an IndexError, as it would end over a tensor."""


@dataclass(slots=True)
class Grid:
    shape: Shape
    dtype: torch.dtype
    at: Callable[[Place], Term]
    listed: bool = False  # the function spells out its sizes, so they do not change between calls


def term_at(index: Index) -> Term:
    return index if isinstance(index, Term) else constant(index)


def single(term: Term) -> Grid:
    return Grid((), term.dtype, lambda place: term)


def captured(trace: Trace, tensor: Tensor) -> Grid:
    if tensor.ndim == 0:
        return single(trace.whole_tensor(tensor))
    return Grid(
        tuple(tensor.shape),
        tensor.dtype,
        lambda place: trace.load(tensor, tuple(map(term_at, place))),
    )


def axis_of(shape: Sequence[int], dim: int) -> int:
    rank = max(len(shape), 1)
    if not -rank <= dim < rank:
        raise InvalidArgument(f"a traced value of shape {list(shape)} has no axis {dim}")
    return dim % rank


def written_out(count: int) -> range:
    if count > MOST_WRITTEN_OUT:
        raise InvalidArgument(
            f"a mask or score function works on {count} elements at once, and each is written "
            f"out; expected at most {MOST_WRITTEN_OUT}, so compute a table beforehand and index it"
        )
    return range(count)


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if result[axis] == 1:
                result[axis] = shape[axis]
            elif shape[axis] != 1 and shape[axis] != result[axis]:
                raise InvalidArgument(
                    f"traced values of the shapes {[list(x) for x in shapes]} do not broadcast"
                )
    return tuple(result)


def broadcast(grid: Grid, shape: Shape) -> Grid:
    if grid.shape == shape:
        return grid
    if broadcast_shape((grid.shape, shape)) != shape:
        raise InvalidArgument(f"the shape {list(grid.shape)} does not expand to {list(shape)}")
    first = len(shape) - len(grid.shape)
    varies = [size == whole for size, whole in zip(grid.shape, shape[first:], strict=True)]

    def at(place: Place) -> Term:
        return grid.at(tuple(i if x else 0 for i, x in zip(place[first:], varies, strict=True)))

    return replace(grid, shape=shape, at=at)


@memoised
def _any_value(dtype: torch.dtype) -> Term:
    return Term("unknown", dtype)


@memoised
def _without_width(term: Term) -> Term:
    return term if term.weak else Term("{0}", term.dtype, (term,), weak=True, bounds=term.bounds)


def mapped(operation: Callable[..., Term], operands: Sequence[Any]) -> Grid:
    """An element-wise operation on Grids, Terms and options."""
    operands = [x.at(()) if isinstance(x, Grid) and not x.shape else x for x in operands]
    grids = [x for x in operands if isinstance(x, Grid)]
    if not grids:
        return single(operation(*operands))
    shape = broadcast_shape([x.shape for x in grids])
    # Beside a tensor with axes, one without is promoted as a Python number is.
    kind = max(kind_of(x.dtype) for x in grids)
    operands = [_without_width(x) if type(x) is Term and x.kind <= kind else x for x in operands]
    operands = [broadcast(x, shape) if isinstance(x, Grid) else x for x in operands]
    dtype = operation(*[_any_value(x.dtype) if isinstance(x, Grid) else x for x in operands]).dtype

    @functools.cache  # a value that is used twice is traced once
    def at(place: Place) -> Term:
        return operation(*[x.at(place) if isinstance(x, Grid) else x for x in operands])

    return Grid(shape, dtype, at, any(x.listed for x in grids))


def elementwise(name: str, *operands: Any) -> Grid:
    return mapped(OPERATIONS[name], operands)


def _stepped(trace: Trace, size: int, start: int, step: int) -> Callable[[Index], Index]:
    """From an index into a slice of `size` elements to one into the whole."""
    number = functools.cache(lambda value: trace.number(value, False))

    def whole(index: Index) -> Index:
        if isinstance(index, Term):
            index = from_start(trace, index, size)
        elif start == 0 and step == 1:
            return index
        offset = term_at(index) if step == 1 else _mul(term_at(index), number(step))
        return offset if start == 0 else _add(offset, number(start))

    return whole


def integer_index(trace: Trace, shape: Shape, axis: int, index: int) -> Term:
    size = shape[axis]
    if type(size) is int and type(index) is int and not -size <= index < size:
        raise OutOfRange(f"a tensor of shape {list(shape)} has no index {index} on axis {axis}")
    return trace.number(index, False)


def _spelled_out(grid: Grid, entries: Sequence[Any]) -> list[Any]:
    """With a slice for each axis that the entries leave out."""
    count = sum(x is not None and x is not Ellipsis for x in entries)
    if count > len(grid.shape):
        raise InvalidArgument(
            f"a tensor of shape {list(grid.shape)} needs {len(grid.shape)} indices, not {count}"
        )
    gap = next((i for i, x in enumerate(entries) if x is Ellipsis), len(entries))
    return [*entries[:gap], *[slice(None)] * (len(grid.shape) - count), *entries[gap + 1 :]]


def beneath(grid: Grid, leading: Place) -> Grid:
    """`grid[leading]`."""
    at = grid.at
    return Grid(grid.shape[len(leading) :], grid.dtype, lambda x: at(leading + x), grid.listed)


def indexed(trace: Trace, grid: Grid, entries: Sequence[Any]) -> Grid:
    """`grid[entries]`, with a Grid or a Term for each tensor among the entries."""
    entries = [x.at(()) if isinstance(x, Grid) and not x.shape else x for x in entries]
    for x in entries:
        if isinstance(x, (Grid, Term)) and (kind := kind_of(x.dtype)) != INT:
            raise InvalidArgument(f"a tensor is indexed with a {KIND_NAMES[kind]}; write i.long()")
    entries = _spelled_out(grid, entries)
    picks = [x for x in entries if isinstance(x, Grid)]
    picked = broadcast_shape([x.shape for x in picks]) if picks else ()
    # The axes of index tensors take those tensors' place, or lead if slices part them.
    kept = [x for x in entries if x is None or isinstance(x, (slice, Grid))]
    places = [i for i, x in enumerate(kept) if isinstance(x, Grid)]
    lead = places[0] if places and places[-1] - places[0] == len(places) - 1 else 0
    sizes: list[int] = []
    readers: list[Callable[[Place, Place], Index]] = []  # from the sliced and the picked axes

    def add(entry: Any, own: int, axis: int) -> None:
        if isinstance(entry, slice):
            size = grid.shape[axis]
            if entry.start is entry.stop is entry.step is None:
                sizes.append(size)
                readers.append(lambda sliced, _: sliced[own])
                return
            start, stop, step = entry.indices(size)
            if step < 1:
                raise InvalidArgument(f"a slice has the step {step}; use flip")
            sizes.append(len(range(start, stop, step)))
            whole = _stepped(trace, sizes[-1], start, step)
            readers.append(lambda sliced, _: whole(sliced[own]))
        elif isinstance(entry, Grid):
            pick = broadcast(entry, picked)
            readers.append(lambda _, place: pick.at(place))
        else:
            index = entry if type(entry) is Term else integer_index(trace, grid.shape, axis, entry)
            readers.append(lambda *_: index)

    for entry in entries:
        if entry is None:
            sizes.append(1)
        else:
            add(entry, len(sizes), len(readers))

    def at(place: Place) -> Term:
        end = lead + len(picked)
        sliced = place[:lead] + place[end:]
        return grid.at(tuple(read(sliced, place[lead:end]) for read in readers))

    return Grid((*sizes[:lead], *picked, *sizes[lead:]), grid.dtype, at, grid.listed)


def chosen(index: Index, count: int, option: Callable[[int], Term]) -> Term:
    """`option(index)`, where an index that is out of range is clamped."""
    if isinstance(index, Term) and index.number is not None:
        index = int(index.number) + count * (index.number < 0)
    if not isinstance(index, Term):
        return option(min(max(index, 0), count - 1))
    if index.bounds[0] < 0:
        index = _where(OPERATIONS["lt"](index, constant(0)), _add(index, constant(count)), index)
    result = option(0)
    for place in written_out(count)[1:]:
        result = _where(OPERATIONS["ge"](index, constant(place)), option(place), result)
    return result


def joined(grids: Sequence[Grid], dim: int) -> Grid:
    """`torch.cat`."""
    axis = axis_of(grids[0].shape, dim)
    others = [(x.shape[:axis], x.shape[axis + 1 :], len(x.shape)) for x in grids]
    if not grids[0].shape or any(x != others[0] for x in others):
        raise InvalidArgument(
            f"traced values of the shapes {[list(x.shape) for x in grids]} cannot be joined"
        )
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in grids])
    parts = [(x, place) for x in grids for place in written_out(x.shape[axis])]

    def at(place: Place) -> Term:
        def option(index: int) -> Term:
            part, within = parts[index]
            return convert(part.at((*place[:axis], within, *place[axis + 1 :])), dtype)

        return chosen(place[axis], len(parts), option)

    first = grids[0].shape
    return Grid((*first[:axis], len(parts), *first[axis + 1 :]), dtype, at, listed=True)


def permuted(grid: Grid, dims: Sequence[int]) -> Grid:
    axes = [axis_of(grid.shape, dim) for dim in dims]
    if sorted(axes) != list(range(len(grid.shape))):
        raise InvalidArgument(f"{list(dims)} is no order of the axes of {list(grid.shape)}")
    sources = [axes.index(axis) for axis in range(len(axes))]
    return replace(
        grid,
        shape=tuple(grid.shape[axis] for axis in axes),
        at=lambda place: grid.at(tuple(place[source] for source in sources)),
    )


def reshaped(trace: Trace, grid: Grid, shape: Shape) -> Grid:
    count = math.prod(grid.shape)
    shape = tuple(count // max(-math.prod(shape), 1) if size == -1 else size for size in shape)
    if math.prod(shape) != count or any(size < 0 for size in shape):
        raise InvalidArgument(f"the shape {list(grid.shape)} cannot become {list(shape)}")
    if shape == grid.shape:
        return grid
    new, old = ([i for i, size in enumerate(x) if size != 1] for x in (shape, grid.shape))
    sizes = [grid.shape[axis] for axis in old]
    number = functools.cache(lambda value: trace.number(value, False))

    def cut_anew(indices: list[Any]) -> list[Any]:
        flat: Any = 0
        if not any(isinstance(x, Term) for x in indices):
            for index, axis in zip(indices, new, strict=True):
                flat = flat * int(shape[axis]) + index
            return [flat // int(math.prod(sizes[i + 1 :])) % int(x) for i, x in enumerate(sizes)]
        for index, axis in zip(indices, new, strict=True):
            index = from_start(trace, term_at(index), shape[axis])
            flat = index if axis == new[0] else _add(_mul(flat, number(int(shape[axis]))), index)
        parts = []
        for size in map(int, reversed(sizes[1:])):
            parts.append(OPERATIONS["mod"](flat, number(size)))
            flat = OPERATIONS["floordiv"](flat, number(size))
        return [flat, *reversed(parts)]

    def at(place: Place) -> Term:
        indices = [place[axis] for axis in new]
        if [shape[axis] for axis in new] != sizes:
            indices = cut_anew(indices)
        found = dict(zip(old, indices, strict=True))
        return grid.at(tuple(found.get(axis, 0) for axis in range(len(grid.shape))))

    return replace(grid, shape=shape, at=at)
