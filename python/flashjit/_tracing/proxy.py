"""The stand-ins on which a `mask_mod` or a `score_mod` is run in order to trace it."""

import numbers
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from flashjit._errors import InvalidArgument
from flashjit._tracing.operations import OPERATIONS
from flashjit._tracing.promotion import convert
from flashjit._tracing.terms import INT, KIND_NAMES, REAL, Term, constant, memoised
from flashjit._tracing.trace import Trace

_GET_ITEM = torch.Tensor.__getitem__
_UNARY = {getattr(torch, name): OPERATIONS[name] for name in ("abs", "exp", "exp2", "log", "tanh")}
# These give the tensor itself if they have nothing to do, so a later change in place reaches both.
_MAY_ALIAS = frozenset(
    (
        *("pos", "positive", "contiguous", "squeeze", "detach", "to", "type", "type_as", "bool"),
        *("byte", "char", "short", "int", "long", "half", "bfloat16", "float", "double"),
    )
)

_INDEX_IT = "index a captured tensor instead, as in table[i] or table[b, q]"
_ALTERNATIVES = {
    "item": "use the value as it is",
    **dict.fromkeys(("sum", "mean", "dot", "norm"), "write the terms out, as in t[q, 0] + t[q, 1]"),
    "isin": "compare with each value and join with |, or index a table of truth values",
    **dict.fromkeys(("all", "any"), "join conditions with & and |"),
    **dict.fromkeys(("gather", "index_select", "take"), _INDEX_IT),
}


class _OutOfRange(InvalidArgument, IndexError):
    """Ends a loop that counts on an IndexError, as it would end over a tensor."""


class Proxy:
    """Behaves like a tensor with one element, and records what is done with it."""

    __slots__ = ("_term", "_trace")
    __array_ufunc__ = None  # NumPy's scalars then leave an operation to this class
    shape = torch.Size()
    ndim = 0

    def __init__(self, trace: Trace, term: Term) -> None:
        self._trace = trace
        self._term = term

    @property
    def dtype(self) -> torch.dtype:
        return self._term.dtype

    @property
    def device(self) -> torch.device:
        return self._trace.q.device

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
            return _index(trace, args[0], (), args[1])
        if function is torch.Tensor.where:
            return Proxy(trace, term_of(trace, args[0])).where(*args[1:], **(kwargs or {}))
        if function is torch.nn.functional.embedding:
            return _embedding(trace, args, kwargs or {})
        name = _name_of(function)
        if name.endswith("_") and type(args[0]) is Proxy:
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

    def __divmod__(self, other: Any) -> tuple["Proxy", "Proxy"]:
        return self.floor_divide(other), self.remainder(other)

    def _become(self, name: str, args: Any, kwargs: dict[str, Any] | None = None) -> "Proxy":
        """An operation in place, which keeps the type."""
        term, kind = _call(self._trace, name, (self, *args), kwargs)._term, self._term.kind
        if term.kind > kind:
            raise InvalidArgument(
                f"`{name}` in place would turn {KIND_NAMES[kind]} into "
                f"{KIND_NAMES[term.kind]}; write x = x + y, not x += y"
            )
        self._term = convert(term, self._term.dtype)
        return self

    def __getattr__(self, name: str) -> Callable[..., "Proxy"]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name.endswith("_") and name[:-1] in OPERATIONS:
            return lambda *args, **kwargs: self._become(name[:-1], args, kwargs)
        return lambda *args, **kwargs: _call(self._trace, name, (self, *args), kwargs)

    def __getitem__(self, index: Any) -> "Proxy":
        raise InvalidArgument("a single element is indexed; give a tensor one index for each axis")

    def __bool__(self) -> NoReturn:
        raise InvalidArgument(
            "a Python `if`, `and`, `or`, `not`, `min`, `max` or chained comparison cannot depend "
            "on an index or a score; write torch.where(condition, a, b), `&`, `|`, `~`, "
            "torch.minimum or torch.maximum instead"
        )

    def __index__(self) -> NoReturn:
        raise InvalidArgument(
            "an index or a score has no Python value, so `int`, `float`, `range`, `math` and list "
            "indexing cannot take it; use x.long(), x.float(), torch's functions, or index a tensor"
        )

    __int__ = __float__ = __index__


class _PartlyIndexed(Proxy):
    """The `t[b]` of `t[b][q]`."""

    __slots__ = ("_indices", "_tensor")

    def __init__(self, trace: Trace, tensor: torch.Tensor, indices: tuple[Term, ...]) -> None:
        self._trace = trace
        self._tensor = tensor
        self._indices = indices

    @property
    def _term(self) -> NoReturn:  # type: ignore[override]
        raise _wrong_index_count(self._tensor, len(self._indices))

    def __getitem__(self, index: Any) -> Proxy:
        return _index(self._trace, self._tensor, self._indices, index)

    @property
    def dtype(self) -> torch.dtype:
        return self._tensor.dtype

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self._tensor.shape[len(self._indices) :]

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def unbind(self, dim: int = 0) -> tuple[Proxy, ...]:
        """What torch.compile turns a loop into."""
        if dim not in (0, -self.ndim):
            raise InvalidArgument(f"`unbind` cannot be traced along axis {dim}, only the first")
        return tuple(self)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Proxy]:
        for place in range(len(self)):
            yield _part(self._trace, self._tensor, (*self._indices, constant(place)))


def _define_unary(name: str) -> None:
    operation = OPERATIONS[name]
    setattr(Proxy, f"__{name}__", lambda self: Proxy(self._trace, operation(self._term)))


def _define_binary(name: str, reflects: bool) -> None:
    operation = OPERATIONS["truediv" if name == "div" else name]

    def operator(self: Proxy, other: Any) -> Proxy:
        trace = self._trace
        if type(other) is Proxy and other._trace is trace:
            return Proxy(trace, operation(self._term, other._term))
        term = self._term
        return Proxy(trace, operation(term, term_of(trace, other, term.dtype is torch.float64)))

    def reflected(self: Proxy, other: Any) -> Proxy:
        trace, term = self._trace, self._term
        return Proxy(trace, operation(term_of(trace, other, term.dtype is torch.float64), term))

    def divided(self: Proxy, other: Any) -> Proxy:
        return _call(self._trace, "mul", (self.reciprocal(), other), None)

    setattr(Proxy, f"__{name}__", operator)
    if reflects:
        # As on a tensor, n * x is x * n and n / x is (1 / x) * n, which shows in the rounding.
        setattr(Proxy, f"__r{name}__", {"mul": operator, "truediv": divided}.get(name, reflected))
        setattr(Proxy, f"__i{name}__", lambda self, other: self._become(name, (other,)))


for _name in ("neg", "abs", "invert"):
    _define_unary(_name)
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _define_binary(_name, reflects=False)
for _name in ("add sub mul div truediv floordiv mod and or xor lshift rshift").split():  # noqa: SIM905
    _define_binary(_name, reflects=True)


def _find_trace(values: Any) -> Trace | None:
    for value in values:
        if type(value) is Proxy or type(value) is _PartlyIndexed:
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
    if isinstance(value, _PartlyIndexed):
        raise _wrong_index_count(value._tensor, len(value._indices))
    if isinstance(value, Proxy):
        raise InvalidArgument("a mask or score function uses a value kept from an earlier call")
    raise InvalidArgument(
        f"a mask or score function gives or uses a {type(value).__name__}; "
        "expected an index, a score, a number or an element of a tensor"
    )


def _wrong_index_count(tensor: torch.Tensor, count: int) -> InvalidArgument:
    return InvalidArgument(
        f"a captured tensor of shape {list(tensor.shape)} needs {tensor.ndim} indices, not {count}"
    )


def _check_index(tensor: torch.Tensor, axis: int, index: int) -> None:
    size = tensor.shape[axis]
    if type(size) is int and not -size <= index < size:
        raise _OutOfRange(
            f"a captured tensor of shape {list(tensor.shape)} has no index {index} on axis {axis}"
        )


def _index(trace: Trace, tensor: torch.Tensor, indices: tuple[Term, ...], index: Any) -> Proxy:
    for entry in index if type(index) is tuple else (index,):
        if entry is None or entry is Ellipsis or type(entry) in (slice, list):
            raise InvalidArgument(
                f"a captured tensor is indexed with {entry!r}; give one integer for each axis"
            )
        term = term_of(trace, entry)
        if term.kind != INT:
            raise InvalidArgument(
                f"a captured tensor is indexed with a {KIND_NAMES[term.kind]}; write i.long()"
            )
        if type(entry) is int and len(indices) < tensor.ndim:
            _check_index(tensor, len(indices), entry)
        indices += (term,)
    return _part(trace, tensor, indices)


def _part(trace: Trace, tensor: torch.Tensor, indices: tuple[Term, ...]) -> Proxy:
    missing = tensor.ndim - len(indices)
    if missing < 0:
        raise _wrong_index_count(tensor, len(indices))
    if missing:
        return _PartlyIndexed(trace, tensor, indices)
    return Proxy(trace, trace.load(tensor, indices))


def _embedding(trace: Trace, args: Any, options: dict[str, Any]) -> Proxy:
    """A row of an nn.Embedding, as T5's biases are kept."""
    for name, value in options.items():
        if name != "norm_type" and value is not None and value is not False:
            raise InvalidArgument(f"`embedding` cannot be traced with {name}; {_INDEX_IT}")
    return _index(trace, args[1], (), args[0])


@memoised
def _name_of(function: Any) -> str:
    """Another library's operator keeps its prefix: it may mean anything, whatever its name."""
    if isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return str(getattr(function, "overloadpacket", function)).removeprefix("aten.")
    name: str = getattr(function, "__name__", None) or str(function)
    return name.strip("_") if name.endswith("__") else name.removeprefix("special_")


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
    operation = OPERATIONS.get(name)
    if operation is None:
        raise _unknown(name)
    wide = any(map(_is_wide, (*args, *kwargs.values()) if kwargs else args))
    terms = [_lift(trace, value, wide) for value in args]
    named = {key: _lift(trace, value, wide) for key, value in kwargs.items()} if kwargs else {}
    if name == "pow" and all(isinstance(x, Term) and x.kind < REAL for x in terms):
        # A power of integers is written out as a product or a shift, for which it needs the number.
        terms = [
            constant(int(value)) if isinstance(value, (numbers.Integral, torch.SymInt)) else term
            for value, term in zip(args, terms, strict=True)
        ]
    try:
        result = operation(*terms, **named)
    except (TypeError, AttributeError) as error:
        raise InvalidArgument(
            f"`{name}` cannot be traced with these arguments ({error}); use its element-wise form"
        ) from None
    if name in _MAY_ALIAS and args and result is terms[0] and isinstance(args[0], Proxy):
        return args[0]
    return Proxy(trace, result)


def _unknown(name: str) -> InvalidArgument:
    if name.removesuffix("_") in OPERATIONS or name.removeprefix("i") in OPERATIONS:
        advice = "it would change a captured tensor in place, so write x = f(x) instead"
    else:
        advice = _ALTERNATIVES.get(name) or (
            "compute it beforehand into a tensor and index that, or build it from: "
            + ", ".join(sorted(known for known in OPERATIONS if hasattr(torch.Tensor, known)))
        )
    return InvalidArgument(f"`{name}` cannot be traced in a mask or score function; {advice}")
