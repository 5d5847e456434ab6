"""PyTorch's operations that rearrange or reduce axes.

Each takes the trace and then PyTorch's own parameters, with a Grid for every tensor. Python numbers
stay as they are.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from flashjit._tracing import grids, layouts, reductions
from flashjit._tracing.grids import Grid, elementwise
from flashjit._tracing.layouts import as_tuple, flatten, on_axis, reshape, transpose, unsqueeze
from flashjit._tracing.terms import REAL, constant, kind_of
from flashjit._tracing.trace import Trace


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
    return _cast(elementwise("add", logarithm, reshape(trace, shift, logarithm.shape)), input.dtype)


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
    if ord not in (None, "fro") and len(input.shape if dim is None else as_tuple((dim,))) != 1:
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
        other = transpose(trace, other, -1, -2)
        if len(input.shape) > 1:
            input, other = unsqueeze(trace, input, -2), unsqueeze(trace, other, -3)
    return _vecdot(trace, input, other)


def _dot(trace: Trace, input: Grid, tensor: Grid) -> Grid:
    if len(input.shape) != 1 or len(tensor.shape) != 1:
        raise TypeError("it needs two vectors")
    return _matmul(trace, input, tensor)


def _linear(trace: Trace, input: Grid, weight: Grid, bias: Grid | None = None) -> Grid:
    product = _matmul(trace, _wide(input), transpose(trace, _wide(weight), 0, -1))
    return _cast(product if bias is None else elementwise("add", product, bias), input.dtype)


def _einsum(trace: Trace, equation: str, *operands: Any) -> Grid:
    operands = as_tuple(operands)
    left, arrow, kept = equation.replace(" ", "").partition("->")
    if "." in left:
        raise TypeError("name each axis, without ...")
    if not arrow:
        kept = "".join(sorted(x for x in left if x != "," and left.count(x) == 1))
    order = kept + "".join(sorted(set(left) - set(kept + ",")))

    def aligned(x: Grid, names: str) -> Grid:
        if len(set(names)) != len(names):
            raise TypeError("a diagonal is not supported")
        x = grids.permuted(x, [names.index(name) for name in order if name in names])
        return grids.indexed(trace, x, [slice(None) if name in names else None for name in order])

    factors = [aligned(_wide(x), names) for x, names in zip(operands, left.split(","), strict=True)]
    product = functools.reduce(functools.partial(elementwise, "mul"), factors)
    summed = tuple(range(len(kept), len(order)))
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in operands])
    return _cast(_sum(trace, product, summed) if summed else product, dtype)


def _diff(trace: Trace, input: Grid, *, dim: int = -1) -> Grid:
    later, earlier = (on_axis(trace, input, dim, x) for x in (slice(1, None), slice(-1)))
    return elementwise("xor" if input.dtype == torch.bool else "sub", later, earlier)


def _pairwise_distance(
    trace: Trace, x1: Grid, x2: Grid, p: Any = 2, eps: float = 1e-6, keepdim: bool = False
) -> Grid:
    difference = elementwise("add", elementwise("sub", x1, x2), constant(eps))
    return _vector_norm(trace, difference, p, -1, keepdim)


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
    elements = unsqueeze(trace, elements, -1) if elements.shape else elements
    equal = elementwise("eq", _cast(elements, dtype), flatten(trace, _cast(tests, dtype)))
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


_BY_NAMES: dict[str, Callable[..., Any]] = {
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
    "einsum": _einsum,
    "outer": lambda trace, input, vec2: _einsum(trace, "i,j->ij", input, vec2),
    "diff": _diff,
    "pairwise_distance": _pairwise_distance,
    "linear": _linear,
    "isin": _isin,
    "searchsorted": _searchsorted,
    "bucketize": lambda trace, input, boundaries, **named: _searchsorted(
        trace, boundaries, input, **named
    ),
}
AXIS_OPERATIONS = {
    name: operation
    for names, operation in (layouts.VIEWS | layouts.COPIES | _BY_NAMES).items()
    for name in names.split()
}
VIEWS = frozenset(" ".join(layouts.VIEWS).split())
