"""The stand-ins on which a `mask_mod` or a `score_mod` is run in order to trace it."""

import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch.autograd.forward_ad import _set_fwd_grad_enabled

from flashjit._errors import InvalidArgument
from flashjit._tracing import grids
from flashjit._tracing.aliases import Aliases
from flashjit._tracing.axis_operations import AXIS_OPERATIONS, VIEWS
from flashjit._tracing.grids import Grid
from flashjit._tracing.names import cannot_take, name_of, unknown
from flashjit._tracing.operations import OPERATIONS
from flashjit._tracing.promotion import convert
from flashjit._tracing.terms import INT, KIND_NAMES, REAL, Term, constant, kind_of
from flashjit._tracing.trace import Trace, refuse_custom_gradient

_GET_ITEM = torch.Tensor.__getitem__
_is_grad_enabled, _has_tangents = torch.is_grad_enabled, torch._C._is_fwd_grad_enabled
_UNARY = {getattr(torch, name): OPERATIONS[name] for name in ("abs", "exp", "exp2", "log", "tanh")}
# These give the tensor itself if they have nothing to do, so a later change in place reaches both.
_MAY_ALIAS = frozenset(
    (
        *("pos", "positive", "contiguous", "detach", "to", "type", "type_as", "bool"),
        *("byte", "char", "short", "int", "long", "half", "bfloat16", "float", "double"),
    )
)
# Of some of their operands, these read only the type.
_LIKE_THE_SECOND = ("to", "type_as")
_LIKE_THE_FIRST = ("new_tensor", "new_full", "new_zeros", "new_ones")
_NUMPYS_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


class _NoAttribute(InvalidArgument, AttributeError):
    """Lets `hasattr` answer."""


class Proxy:
    """Behaves like a tensor with one element, and records what is done with it."""

    __slots__ = ("_term", "_trace")
    __array_ufunc__ = None  # NumPy's scalars then leave an operation to this class
    shape = torch.Size()
    ndim = 0

    def __init__(self, trace: Trace, term: Term) -> None:
        self._trace = trace
        self._term = term
        # A Function's forward turns off both modes, and Dynamo turns only the first on again.
        if (
            term.sources
            and trace.trains
            and (not _is_grad_enabled() or _has_tangents() < trace.has_tangents)
        ):
            trace.refuse_if_trained(term)

    @property
    def dtype(self) -> torch.dtype:
        return self._term.dtype

    @property
    def device(self) -> torch.device:
        return self._trace.q.device

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[grids.axis_of(self.shape, dim)]

    def numel(self) -> int:
        return math.prod(self.shape)

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> "Proxy":
        last = args[-1] if args else None
        if type(last) is Proxy and not kwargs:  # short cuts for the commonest cases: t[x] and f(x)
            if function is _GET_ITEM and last._term.kind == INT and args[0].ndim == 1:
                return Proxy(last._trace, last._trace.load(args[0], (last._term,)))
            if len(args) == 1 and (operation := _UNARY.get(function)):
                return Proxy(last._trace, operation(last._term))
        trace = _find_trace(args) or _find_trace((kwargs or {}).values())
        assert trace is not None
        if function is _GET_ITEM:
            return _index(trace, args[0], args[1])
        if function is torch.Tensor.where:
            return _wrapped(trace, _grid_of(trace, args[0])).where(*args[1:], **(kwargs or {}))
        if function is torch.nn.functional.embedding:
            return _embedding(trace, args, kwargs or {})
        name = name_of(function)
        if name == "approx.tanh":  # attn-gym's operator, whose Function has the slope of tanh
            with torch.set_grad_enabled(trace.trains), _set_fwd_grad_enabled(trace.has_tangents):
                return _call(trace, "tanh", args, kwargs)
        if name.endswith("custom_function_call"):  # `apply`, under torch.func
            refuse_custom_gradient()
        if name.endswith("_") and isinstance(args[0], Proxy):
            return args[0].__getattr__(name)(*args[1:], **(kwargs or {}))
        return _call(trace, name, args, kwargs)

    def where(self, condition: Any, other: Any) -> "Proxy":
        return _call(self._trace, "where", (condition, self, other), None)

    def __pos__(self) -> "Proxy":
        return self

    def __pow__(self, other: Any) -> "Proxy":
        return _call(self._trace, "pow", (self, other), None)

    def __rpow__(self, other: Any) -> "Proxy":
        return _call(self._trace, "pow", (other, self), None)

    def __ipow__(self, other: Any) -> "Proxy":
        return self._become("pow", (other,))

    def __matmul__(self, other: Any) -> "Proxy":
        return _call(self._trace, "matmul", (self, other), None)

    def __rmatmul__(self, other: Any) -> "Proxy":
        return _call(self._trace, "matmul", (other, self), None)

    def __divmod__(self, other: Any) -> tuple["Proxy", "Proxy"]:
        return self.floor_divide(other), self.remainder(other)

    def _become(self, name: str, args: Any, kwargs: dict[str, Any] | None = None) -> "Proxy":
        """An operation in place, which keeps the type."""
        result = _call(self._trace, name, (self, *args), kwargs)
        kind, own = kind_of(result.dtype), kind_of(self.dtype)
        if kind > own:
            raise InvalidArgument(
                f"`{name}` in place would turn {KIND_NAMES[own]} into {KIND_NAMES[kind]}; "
                "write x = x + y, not x += y"
            )
        self._take(result)
        return self

    def _take(self, result: "Proxy") -> None:
        self._term = convert(result._term, self.dtype)

    def __getattr__(self, name: str) -> Callable[..., "Proxy"]:
        if name.startswith("_"):
            raise AttributeError(name)
        if not callable(getattr(torch.Tensor, name, None)) and name not in OPERATIONS:
            raise _NoAttribute(str(unknown(name)))
        if name.endswith("_") and name[:-1] in OPERATIONS:
            return lambda *args, **kwargs: self._become(name[:-1], args, kwargs)
        return lambda *args, **kwargs: _call(self._trace, name, (self, *args), kwargs)

    def __getitem__(self, index: Any) -> "Proxy":
        return _index(self._trace, self, index)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise InvalidArgument(
            "an assignment to part of a value cannot be traced; write torch.where or torch.stack"
        )

    def __iter__(self) -> Iterator["Proxy"]:
        if not self.shape:
            raise InvalidArgument("a single element is iterated; only a row has elements")
        return iter(self.unbind())

    def __len__(self) -> int:
        raise InvalidArgument(
            "a single element has no length; join elements with torch.stack, not torch.tensor"
        )

    def __bool__(self) -> NoReturn:
        raise InvalidArgument(
            "a Python `if`, `and`, `or`, `not`, `min`, `max` or chained comparison cannot depend "
            "on an index or a score; write torch.where(condition, a, b), `&`, `|`, `~`, "
            "torch.minimum or torch.maximum instead"
        )

    def __index__(self) -> NoReturn:
        raise InvalidArgument(
            "an index or a score has no Python value, so `int`, `float`, `range`, `math`, a slice "
            "and list indexing cannot take it; use x.long(), x.float(), torch's functions, or "
            "index a tensor"
        )

    __int__ = __float__ = __index__


class Rows(Proxy):
    """Behaves like a tensor with axes, such as the `t[b]` of `t[b][q]`."""

    __slots__ = ("_aliases", "_value")

    def __init__(self, trace: Trace, grid: Grid) -> None:
        self._trace = trace
        self._value = grid
        self._aliases = Aliases([])

    def _grid(self, place: int | None = None) -> Grid:
        """`place`: only this index of the first axis is going to be read."""
        self._aliases.check_reading(place)
        return self._value

    @property
    def _term(self) -> Term:  # type: ignore[override]
        if self.numel() != 1:
            raise InvalidArgument(
                f"a value of shape {list(self.shape)} is used where one element is expected; give "
                "each axis an index, or reduce it, as in x.sum() or x.any()"
            )
        return self._grid().at((0,) * self.ndim)

    def _take(self, result: Proxy) -> None:
        self._aliases.check_writing()
        grid = grids.broadcast(_grid_of(self._trace, result), self._value.shape)
        self._value = grids.elementwise("to", grid, self.dtype)

    @property
    def dtype(self) -> torch.dtype:
        return self._value.dtype

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size(self._value.shape)

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self._value.shape)

    @property
    def T(self) -> Proxy:
        return _call(self._trace, "numpy_T", (self,), None)

    @property
    def mT(self) -> Proxy:
        return _call(self._trace, "mT", (self,), None)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __contains__(self, value: Any) -> NoReturn:
        raise InvalidArgument("`in` gives a Python truth value; write (row == x).any() instead")


def _define_unary(name: str) -> None:
    operation = OPERATIONS[name]
    setattr(Proxy, f"__{name}__", lambda self: Proxy(self._trace, operation(self._term)))
    setattr(Rows, f"__{name}__", lambda self: _call(self._trace, name, (self,), None))


def _define_binary(name: str, reflects: bool) -> None:
    known = "truediv" if name == "div" else name
    operation = OPERATIONS[known]

    def in_general(self: Proxy, other: Any) -> Proxy:
        return _call(self._trace, known, (self, other), None)

    def reflected_in_general(self: Proxy, other: Any) -> Proxy:
        return _call(self._trace, known, (other, self), None)

    def operator(self: Proxy, other: Any) -> Proxy:
        trace = self._trace
        if type(other) is Proxy and other._trace is trace:
            return Proxy(trace, operation(self._term, other._term))
        if type(other) is not int and _has_axes(other):
            return in_general(self, other)
        term = self._term
        return Proxy(trace, operation(term, term_of(trace, other, term.dtype is torch.float64)))

    def reflected(self: Proxy, other: Any) -> Proxy:
        if type(other) is not int and _has_axes(other):
            return reflected_in_general(self, other)
        trace, term = self._trace, self._term
        return Proxy(trace, operation(term_of(trace, other, term.dtype is torch.float64), term))

    def divided(self: Proxy, other: Any) -> Proxy:
        return _call(self._trace, "mul", (self.reciprocal(), other), None)

    forms = (Proxy, operator, reflected), (Rows, in_general, reflected_in_general)
    for kind, forward, backward in forms:
        setattr(kind, f"__{name}__", forward)
        if reflects:
            # As on a tensor, n * x is x * n and n / x is (1 / x) * n, which shows in the rounding.
            setattr(kind, f"__r{name}__", {"mul": forward, "truediv": divided}.get(name, backward))
            setattr(kind, f"__i{name}__", lambda self, other: self._become(name, (other,)))


for _name in ("neg", "abs", "invert"):
    _define_unary(_name)
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _define_binary(_name, reflects=False)
for _name in ("add sub mul div truediv floordiv mod and or xor lshift rshift").split():  # noqa: SIM905
    _define_binary(_name, reflects=True)


def _find_trace(values: Any) -> Trace | None:
    for value in values:
        if type(value) is Proxy or type(value) is Rows:
            return value._trace
        if isinstance(value, (tuple, list)) and (trace := _find_trace(value)):
            return trace
    return None


def term_of(trace: Trace, value: Any, wide: bool = False) -> Term:
    """`wide`: the value meets a float64."""
    if type(value) is Proxy and value._trace is trace:
        return value._term
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)):
        return trace.number(value, wide)
    if isinstance(value, torch.Tensor):
        return trace.whole_tensor(value)
    if isinstance(value, numbers.Real):
        return trace.number(value, wide)
    if isinstance(value, Rows) and value._trace is trace:
        return value._term
    if isinstance(value, Proxy):
        raise InvalidArgument("a mask or score function uses a value kept from an earlier call")
    raise InvalidArgument(
        f"a mask or score function gives or uses a {type(value).__name__}; "
        "expected an index, a score, a number or an element of a tensor"
    )


def _has_axes(value: Any) -> bool:
    """A captured tensor with one element counts as that element."""
    return type(value) is Rows or (isinstance(value, torch.Tensor) and value.numel() != 1)


def _grid_of(trace: Trace, value: Any) -> Grid:
    if type(value) is Rows and value._trace is trace:
        return value._grid()
    if isinstance(value, torch.Tensor):
        return grids.captured(trace, value)
    return grids.single(term_of(trace, value))


def _with_grids(trace: Trace, value: Any) -> Any:
    """With a Grid for each tensor."""
    if isinstance(value, (tuple, list)):
        return tuple(_with_grids(trace, entry) for entry in value)
    return _grid_of(trace, value) if isinstance(value, (Proxy, torch.Tensor)) else value


def _wrapped(trace: Trace, grid: Grid) -> Proxy:
    return Rows(trace, grid) if grid.shape else Proxy(trace, grid.at(()))


def _index_entry(trace: Trace, entry: Any) -> Any:
    if entry is None or entry is Ellipsis or type(entry) in (int, slice, torch.SymInt):
        return entry
    if isinstance(entry, (list, tuple)):
        return AXIS_OPERATIONS["stack"](trace, [_grid_of(trace, x) for x in entry])
    return _grid_of(trace, entry) if _has_axes(entry) else term_of(trace, entry)


def _leading(trace: Trace, shape: Any, given: tuple[Any, ...]) -> tuple[Term, ...] | None:
    """For the commonest index, which is an integer for each of the first axes."""
    if len(given) > len(shape):
        return None
    for x in given:
        if type(x) is not int and (type(x) is not Proxy or x._term.kind != INT):
            return None
    return tuple(
        [
            grids.integer_index(trace, shape, axis, x) if type(x) is int else term_of(trace, x)
            for axis, x in enumerate(given)
        ]
    )


def _index(trace: Trace, source: Any, index: Any) -> Proxy:
    given, place = index if type(index) is tuple else (index,), None
    if type(source) is Rows and type(index) is int:
        place = index if index >= 0 else index + len(source)
    leading = _leading(trace, source._value.shape if type(source) is Rows else source.shape, given)
    if leading and isinstance(source, torch.Tensor) and len(leading) == source.ndim:
        return Proxy(trace, trace.load(source, leading))
    grid = _grid_of(trace, source) if place is None else source._grid(place)
    if leading:
        grid = grids.beneath(grid, leading)
    else:
        grid = grids.indexed(trace, grid, [_index_entry(trace, x) for x in given])
    for x in given:
        if isinstance(x, (Proxy, list, torch.Tensor)):  # such an index copies
            return _wrapped(trace, grid)
    return _as_view(source, _wrapped(trace, grid), place)


def _as_view(source: Any, view: Proxy, place: int | None) -> Proxy:
    if type(source) is Rows and type(view) is Rows:
        view._aliases = source._aliases.of_view(place)
    elif type(source) is Rows:
        source._aliases.add_element(view, place)
    elif type(source) is Proxy and type(view) is Rows:
        view._aliases.add_element(source, None)
    elif type(source) is Proxy:
        return source
    return view


def _embedding(trace: Trace, args: Any, options: dict[str, Any]) -> Proxy:
    """A row of an nn.Embedding, as T5's biases are kept."""
    for name, value in options.items():
        if name != "norm_type" and value is not None and value is not False:
            raise InvalidArgument(
                f"`embedding` cannot be traced with {name}; index its weight, as in weight[i]"
            )
    return _index(trace, args[1], args[0])


def _is_wide(value: Any) -> bool:
    return getattr(value, "dtype", value) is torch.float64


def _lift(trace: Trace, value: Any, wide: bool) -> Any:
    if type(value) is not Proxy:
        if value is None or isinstance(value, (str, torch.dtype, torch.device)):
            return value
        if isinstance(value, (tuple, list)):
            return tuple(value)
    return term_of(trace, value, wide)


def _call(trace: Trace, name: str, args: Any, kwargs: dict[str, Any] | None) -> Proxy:
    values = (*args, *kwargs.values()) if kwargs else args
    operation = OPERATIONS.get(name)
    if name in AXIS_OPERATIONS and (
        operation is None or sum(isinstance(x, (Proxy, torch.Tensor)) for x in values) < 2
    ):
        return _call_on_axes(trace, name, args, kwargs or {})  # type: ignore[no-any-return]
    if operation is None:
        raise unknown(name)
    wide = any(map(_is_wide, values))
    with_axes = any(map(_has_axes, values))
    if with_axes:
        terms = [_lift_axes(trace, name, place, x, wide) for place, x in enumerate(values)]
    else:
        terms = [_lift(trace, value, wide) for value in values]
    if name == "pow" and all(
        isinstance(x, (Term, Grid)) and kind_of(x.dtype) < REAL for x in terms
    ):
        # A power of integers is written out as a product or a shift, for which it needs the number.
        terms = [
            constant(int(value)) if isinstance(value, (numbers.Integral, torch.SymInt)) else term
            for value, term in zip(values, terms, strict=True)
        ]
    if kwargs:
        operation = _with_keywords(operation, tuple(kwargs))
    try:
        if with_axes:
            result = _wrapped(trace, grids.mapped(operation, terms))
        else:
            result = Proxy(trace, operation(*terms))
    except (TypeError, AttributeError) as error:
        raise cannot_take(name, error) from None
    if name in _MAY_ALIAS and isinstance(values[0], Proxy) and result.dtype == values[0].dtype:
        return values[0]
    return result


def _with_keywords(operation: Callable[..., Term], names: tuple[str, ...]) -> Callable[..., Term]:
    """Takes its last arguments by position."""
    count = len(names)
    return lambda *all: operation(*all[:-count], **dict(zip(names, all[-count:], strict=True)))


def _lift_axes(trace: Trace, name: str, place: int, value: Any, wide: bool) -> Any:
    if not isinstance(value, (Proxy, torch.Tensor)):
        return _lift(trace, value, wide)
    if name in (_LIKE_THE_SECOND if place else _LIKE_THE_FIRST):
        return convert(constant(0), value.dtype)
    return _grid_of(trace, value)


def _call_on_axes(trace: Trace, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    named = {
        _NUMPYS_KEYWORDS.get(key, key): _with_grids(trace, value)
        for key, value in kwargs.items()
        if key != "out" or value is not None
    }
    try:
        found = AXIS_OPERATIONS[name](trace, *_with_grids(trace, args), **named)
    except InvalidArgument:
        raise
    except (TypeError, ValueError, AttributeError, IndexError, ZeroDivisionError) as error:
        raise cannot_take(name, error) from None
    results = [_wrapped(trace, grid) for grid in (found if isinstance(found, tuple) else (found,))]
    if name in VIEWS and args:
        by_rows = name == "unbind" and (*args[1:], *named.values()) in ((), (0,))
        results = [_as_view(args[0], x, i if by_rows else None) for i, x in enumerate(results)]
    return type(found)(results) if isinstance(found, tuple) else results[0]
