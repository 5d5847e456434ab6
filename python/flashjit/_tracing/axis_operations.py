"""PyTorch's operations that rearrange or reduce axes.

Each takes the trace and then PyTorch's own parameters, with a Grid for every tensor. Python numbers
stay as they are.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from flashjit._tracing import grids, reductions
from flashjit._tracing.grids import Grid, Place, axis_of, elementwise
from flashjit._tracing.terms import REAL, Term, constant, kind_of
from flashjit._tracing.trace import Trace, from_start

_ALL = slice(None)


def _cast(x: Grid, dtype: torch.dtype | None) -> Grid:
    return x if dtype is None or dtype == x.dtype else elementwise("to", x, dtype)


def _wide(x: Grid) -> Grid:
    """PyTorch sums 16-bit floats in float32, and rounds once."""
    return _cast(x, torch.float32) if x.dtype in (torch.float16, torch.bfloat16) else x


def _floats(x: Grid) -> Grid:
    if kind_of(x.dtype) != REAL:
        raise TypeError(f"it needs floats, not {x.dtype}")
    return _wide(x)


def _grid(trace: Trace, value: Any) -> Grid:
    return value if isinstance(value, Grid) else grids.single(trace.number(value, False))


def _listed(sizes: tuple[Any, ...]) -> tuple[int, ...]:
    return tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], (tuple, list)) else sizes


def _on_axis(trace: Trace, input: Grid, dim: int, entry: Any) -> Grid:
    return grids.indexed(trace, input, [*[_ALL] * axis_of(input.shape, dim), entry])


def _reshape(trace: Trace, input: Grid, *sizes: Any, shape: Any = None) -> Grid:
    return grids.reshaped(trace, input, _listed(sizes if shape is None else (shape,)))


def _unsqueeze(trace: Trace, input: Grid, dim: int) -> Grid:
    axis = axis_of((*input.shape, 1), dim)
    return grids.indexed(trace, input, [*[_ALL] * axis, None])


def _squeeze(trace: Trace, input: Grid, dim: Any = None) -> Grid:
    dims = range(len(input.shape)) if dim is None else _listed((dim,))
    axes = [axis_of(input.shape, x) for x in dims]
    kept = [size for axis, size in enumerate(input.shape) if axis not in axes or size != 1]
    return _reshape(trace, input, kept)


def _flatten(trace: Trace, input: Grid, start_dim: int = 0, end_dim: int = -1) -> Grid:
    shape = input.shape
    first, end = axis_of(shape, start_dim), axis_of(shape, end_dim) + 1
    return _reshape(trace, input, (*shape[:first], math.prod(shape[first:end]), *shape[end:]))


def _expand(trace: Trace, input: Grid, *sizes: Any) -> Grid:
    sizes = _listed(sizes)
    own = (*[1] * len(sizes), *input.shape)[len(input.shape) :]
    return grids.broadcast(
        input, tuple(x if size == -1 else size for size, x in zip(sizes, own, strict=True))
    )


def _transpose(trace: Trace, input: Grid, dim0: int, dim1: int) -> Grid:
    first, second = axis_of(input.shape, dim0), axis_of(input.shape, dim1)
    swap = {first: second, second: first}
    return grids.permuted(input, [swap.get(axis, axis) for axis in range(len(input.shape))])


def _unbind(trace: Trace, input: Grid, dim: int = 0) -> tuple[Grid, ...]:
    places = grids.written_out(input.shape[axis_of(input.shape, dim)])
    return tuple(_on_axis(trace, input, dim, constant(place)) for place in places)


def _split(trace: Trace, input: Grid, split_size: Any, dim: int = 0) -> tuple[Grid, ...]:
    size = input.shape[axis_of(input.shape, dim)]
    if isinstance(split_size, (tuple, list)):
        if sum(split_size) != size:
            raise TypeError(f"the parts {list(split_size)} do not add up to {size}")
        starts = [sum(split_size[:part]) for part in range(len(split_size))]
    else:
        starts = list(range(0, size, split_size))
    parts = map(slice, starts, [*starts[1:], size])
    return tuple(_on_axis(trace, input, dim, part) for part in parts)


def _chunk(trace: Trace, input: Grid, chunks: int, dim: int = 0) -> tuple[Grid, ...]:
    return _split(trace, input, -(-input.shape[axis_of(input.shape, dim)] // chunks), dim)


def _stack(trace: Trace, tensors: Sequence[Grid], dim: int = 0) -> Grid:
    return grids.joined([_unsqueeze(trace, x, dim) for x in tensors], dim)


def _flip(trace: Trace, input: Grid, *listed: Any, dims: Any = None) -> Grid:
    for dim in _listed(listed if dims is None else (dims,)):
        input = _stack(trace, _unbind(trace, input, dim)[::-1], dim)
    return input


def _gather(trace: Trace, input: Grid, dim: int, index: Grid) -> Grid:
    input, picks = (x if x.shape else _flatten(trace, x) for x in (input, index))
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

    return _reshape(trace, Grid(picks.shape, input.dtype, at, picks.listed), index.shape)


def _accumulation(name: str, neutral: int) -> Callable[..., Grid]:
    def accumulate(
        trace: Trace, input: Grid, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
    ) -> Grid:
        dtype = dtype or (input.dtype if input.dtype.is_floating_point else torch.int64)
        terms = _wide(_cast(input, dtype))
        return _cast(reductions.folded(trace, terms, dim, keepdim, name, neutral), dtype)

    return accumulate


def _logical(name: str, neutral: bool) -> Callable[..., Grid]:
    def reduce(trace: Trace, input: Grid, dim: Any = None, keepdim: bool = False) -> Grid:
        result = reductions.folded(trace, _cast(input, torch.bool), dim, keepdim, name, neutral)
        return _cast(result, torch.uint8 if input.dtype == torch.uint8 else None)

    return reduce


def _extreme(name: str) -> Callable[..., Grid]:
    return lambda trace, input, dim=None, keepdim=False: reductions.folded(
        trace, input, dim, keepdim, name, None
    )


def _place_of_extreme(beyond: str) -> Callable[..., Grid]:
    return lambda trace, input, dim=None, keepdim=False: reductions.first_extreme(
        input, dim, keepdim, beyond
    )[1]


def _extreme_and_place(name: str, beyond: str) -> Callable[..., Any]:
    def reduce(trace: Trace, input: Grid, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return _extreme(name)(trace, input)
        found = reductions.first_extreme(input, dim, keepdim, beyond)
        if not input.dtype.is_floating_point:  # no gradient has to follow the index
            found = _extreme(name)(trace, input, dim, keepdim), found[1]
        return getattr(torch.return_types, name)(found)

    return reduce


_sum, _any, _amax = _accumulation("add", 0), _logical("or", False), _extreme("max")


def _mean(
    trace: Trace, input: Grid, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Grid:
    input = _cast(input, dtype)
    total = _sum(trace, _floats(input), dim, keepdim)
    count = int(math.prod(input.shape) // max(math.prod(total.shape), 1))
    return _cast(elementwise("div", total, constant(count)), input.dtype)


def _cumsum(trace: Trace, input: Grid, dim: int, *, dtype: Any = None) -> Grid:
    dtype = dtype or (input.dtype if input.dtype.is_floating_point else torch.int64)
    return _cast(reductions.running(_wide(_cast(input, dtype)), dim, "add"), dtype)


def _shifted(trace: Trace, input: Grid, dim: Any) -> tuple[Grid, Grid]:
    """A shift after which no exponential overflows, and the exponentials."""
    most = _amax(trace, input, dim, True)
    shift = elementwise("where", elementwise("isinf", most), constant(0), most)
    return shift, elementwise("exp", elementwise("sub", input, shift))


def _logsumexp(trace: Trace, input: Grid, dim: Any, keepdim: bool = False) -> Grid:
    input = input if input.dtype.is_floating_point else _cast(input, torch.get_default_dtype())
    shift, powers = _shifted(trace, _wide(input), dim)
    logarithm = elementwise("log", _sum(trace, powers, dim, keepdim))
    return _cast(
        elementwise("add", logarithm, _reshape(trace, shift, logarithm.shape)), input.dtype
    )


def _softmax(trace: Trace, input: Grid, dim: int, dtype: Any = None, _stacklevel: int = 0) -> Grid:
    input = _cast(input, dtype)
    _, powers = _shifted(trace, _floats(input), int(dim))
    return _cast(elementwise("div", powers, _sum(trace, powers, dim, True)), input.dtype)


def _vector_norm(
    trace: Trace, x: Grid, ord: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Grid:
    x = _cast(x, dtype)
    wide = _floats(x)
    if ord == 2:
        squares = _sum(trace, elementwise("square", wide), dim, keepdim)
        # The slope at 0 is 0, as PyTorch's is: a token is at no distance from itself.
        is_zero = elementwise("eq", squares, constant(0))
        norm = elementwise("where", is_zero, constant(0), elementwise("sqrt", squares))
    elif ord in (1, math.inf):
        norm = (_sum if ord == 1 else _amax)(trace, elementwise("abs", wide), dim, keepdim)
    else:
        raise TypeError(f"the order is {ord}, and not 1, 2 or inf")
    return _cast(norm, x.dtype)


def _norm(trace: Trace, input: Grid, p: Any = "fro", *rest: Any, **named: Any) -> Grid:
    return _vector_norm(trace, input, 2 if p in ("fro", None) else p, *rest, **named)


def _linalg_norm(
    trace: Trace, input: Grid, ord: Any = None, dim: Any = None, *rest: Any, **named: Any
) -> Grid:
    if ord not in (None, "fro") and len(input.shape if dim is None else _listed((dim,))) != 1:
        raise TypeError("of a matrix, only the Frobenius norm is known")
    return _norm(trace, input, ord, dim, *rest, **named)


def _normalize(trace: Trace, input: Grid, p: Any = 2, dim: Any = 1, eps: float = 1e-12) -> Grid:
    norm = _vector_norm(trace, input, p, dim, True)
    return elementwise("div", input, elementwise("clamp_min", norm, constant(eps)))


def _vecdot(trace: Trace, x: Grid, y: Grid, *, dim: int = -1) -> Grid:
    dtype = torch.promote_types(x.dtype, y.dtype)
    return _cast(_sum(trace, elementwise("mul", _wide(x), _wide(y)), dim), dtype)


def _cosine_similarity(trace: Trace, x1: Grid, x2: Grid, dim: int = 1, eps: float = 1e-8) -> Grid:
    shape = grids.broadcast_shape((x1.shape, x2.shape))
    x1, x2 = (_normalize(trace, grids.broadcast(x, shape), 2, dim, eps) for x in (x1, x2))
    return _sum(trace, elementwise("mul", x1, x2), dim)


def _matmul(trace: Trace, input: Grid, other: Grid) -> Grid:
    inner = other.shape[-2:-1] or other.shape
    if not inner or input.shape[-1:] != inner:
        raise TypeError(f"the shapes {list(input.shape)} and {list(other.shape)} do not fit")
    if len(other.shape) > 1:
        other = _transpose(trace, other, -1, -2)
        if len(input.shape) > 1:
            input, other = _unsqueeze(trace, input, -2), _unsqueeze(trace, other, -3)
    return _vecdot(trace, input, other)


def _dot(trace: Trace, input: Grid, tensor: Grid) -> Grid:
    if len(input.shape) != 1 or len(tensor.shape) != 1:
        raise TypeError("it needs two vectors")
    return _matmul(trace, input, tensor)


def _linear(trace: Trace, input: Grid, weight: Grid, bias: Grid | None = None) -> Grid:
    product = _matmul(trace, _wide(input), _transpose(trace, _wide(weight), 0, -1))
    return _cast(product if bias is None else elementwise("add", product, bias), input.dtype)


def _isin(
    trace: Trace,
    elements: Any,
    test_elements: Any,
    *,
    assume_unique: bool = False,
    invert: bool = False,
) -> Grid:
    elements, tests = _grid(trace, elements), _grid(trace, test_elements)
    dtype = elementwise("add", elements, tests).dtype if not tests.shape else None
    elements = _unsqueeze(trace, elements, -1) if elements.shape else elements
    equal = elementwise("eq", _cast(elements, dtype), _flatten(trace, _cast(tests, dtype)))
    found = _any(trace, equal, -1)
    return elementwise("logical_not", found) if invert else found


def _searchsorted(
    trace: Trace,
    sorted_sequence: Grid,
    input: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
) -> Grid:
    edges, values = sorted_sequence, _grid(trace, input)
    dtype = torch.promote_types(edges.dtype, values.dtype)
    if not values.shape:
        dtype = elementwise("add", edges, values).dtype
    right = right or side == "right"
    counts = reductions.searched(trace, _cast(edges, dtype), _cast(values, dtype), right)
    return _cast(counts, torch.int32 if out_int32 else None)


# These give views, so a later change in place reaches both.
_VIEWS: dict[str, Callable[..., Any]] = {
    "view reshape": _reshape,
    "flatten ravel": _flatten,
    "unsqueeze": _unsqueeze,
    "squeeze": _squeeze,
    "expand broadcast_to": _expand,
    "expand_as": lambda trace, input, other: grids.broadcast(input, other.shape),
    "permute": lambda trace, input, *dims: grids.permuted(input, _listed(dims)),
    "transpose": _transpose,
    "t": lambda trace, input: _transpose(trace, input, 0, -1),
    "select": lambda trace, input, dim, index: _on_axis(trace, input, dim, index),
    "unbind": _unbind,
    "split": _split,
    "chunk": _chunk,
}
_OTHERS: dict[str, Callable[..., Any]] = {
    "stack": _stack,
    "cat concat concatenate": lambda trace, tensors, dim=0: grids.joined(tensors, dim),
    "flip": _flip,
    "gather": _gather,
    "take": lambda trace, input, index: _on_axis(trace, _flatten(trace, input), 0, index),
    "index_select": lambda trace, input, dim, index: _on_axis(
        trace, input, dim, _flatten(trace, index)
    ),
    "sum": _sum,
    "prod": _accumulation("mul", 1),
    "mean": _mean,
    "cumsum": _cumsum,
    "count_nonzero": lambda trace, input, dim=None: _sum(trace, _cast(input, torch.bool), dim),
    "any": _any,
    "all": _logical("and", True),
    "amax": _amax,
    "amin": _extreme("min"),
    "max": _extreme_and_place("max", "gt"),
    "min": _extreme_and_place("min", "lt"),
    "argmax": _place_of_extreme("gt"),
    "argmin": _place_of_extreme("lt"),
    "logsumexp": _logsumexp,
    "softmax": _softmax,
    "norm": _norm,
    "linalg_norm": _linalg_norm,
    "linalg_vector_norm": _vector_norm,
    "dist": lambda trace, input, other, p=2: _norm(trace, elementwise("sub", input, other), p),
    "normalize": _normalize,
    "cosine_similarity": _cosine_similarity,
    "dot vdot inner": _dot,
    "linalg_vecdot": _vecdot,
    "matmul mv mm": _matmul,
    "linear": _linear,
    "isin": _isin,
    "searchsorted": _searchsorted,
    "bucketize": lambda trace, input, boundaries, **named: _searchsorted(
        trace, boundaries, input, **named
    ),
}
VIEWS = frozenset(name for names in _VIEWS for name in names.split())
AXIS_OPERATIONS = {name: x for names, x in (_VIEWS | _OTHERS).items() for name in names.split()}
