"""The stand-ins on which a `mask_mod` or a `score_mod` is run in order to trace it."""

import numbers
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from flashjit._errors import InvalidArgument
from flashjit._operations import OPERATIONS, convert
from flashjit._trace import BOOL, INT, KIND_NAMES, REAL, Term, Trace

_INDICES = tuple(Term(name, INT) for name in ("batch", "head", "q", "kv"))
_DTYPES = (torch.bool, torch.int64, torch.float32)

_INDEX_IT = "index a captured tensor instead, as in table[i] or table[b, q]"
_ALTERNATIVES = {
    "item": "use the value as it is",
    "detach": "detach the captured tensor before it is indexed",
    **dict.fromkeys(("all", "any"), "join conditions with & and |"),
    **dict.fromkeys(("embedding", "gather", "index_select", "take"), _INDEX_IT),
}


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
        return _DTYPES[_term_of(self._trace, self).kind]

    @property
    def device(self) -> torch.device:
        return self._trace.device

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> "Proxy":
        name = getattr(function, "__name__", str(function))
        trace = _find_trace((*args, *(kwargs or {}).values()))
        assert trace is not None
        if name == "__getitem__":
            return _index(trace, args[0], (), args[1])
        if function is torch.Tensor.where:
            return Proxy(trace, _term_of(trace, args[0])).where(*args[1:], **(kwargs or {}))
        return _call(trace, name[2:-2] if name.endswith("__") else name, args, kwargs or {})

    def where(self, condition: Any, other: Any) -> "Proxy":
        return _call(self._trace, "where", (condition, self, other), {})

    def __getattr__(self, name: str) -> Callable[..., "Proxy"]:
        if name.startswith("_"):
            raise AttributeError(name)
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

    def __init__(self, trace: Trace, tensor: torch.Tensor, indices: tuple[str, ...]) -> None:
        self._trace = trace
        self._tensor = tensor
        self._indices = indices

    def __getitem__(self, index: Any) -> Proxy:
        return _index(self._trace, self._tensor, self._indices, index)


def _define_operator(method: str, name: str, reflected: bool = False) -> None:
    operation = OPERATIONS[name]

    def operator(self: Proxy, *other: Any) -> Proxy:
        trace = self._trace
        operands = (*other, self) if reflected else (self, *other)
        return Proxy(trace, operation(trace, *[_term_of(trace, x) for x in operands]))

    setattr(Proxy, method, operator)


for _name in ("neg", "pos", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge"):
    _define_operator(f"__{_name}__", _name)
for _name in ("add sub mul truediv floordiv mod pow and or xor lshift rshift").split():  # noqa: SIM905
    _define_operator(f"__{_name}__", _name)
    _define_operator(f"__r{_name}__", _name, reflected=True)


def _find_trace(values: Any) -> Trace | None:
    for value in values:
        if isinstance(value, Proxy):
            return value._trace
        if isinstance(value, (tuple, list)) and (trace := _find_trace(value)):
            return trace
    return None


def _term_of(trace: Trace, value: Any) -> Term:
    if type(value) is Proxy and value._trace is trace:
        return value._term
    if isinstance(value, (int, float, numbers.Real)):
        return trace.number(value)
    if isinstance(value, torch.Tensor):
        return trace.whole_tensor(value)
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


def _index(trace: Trace, tensor: torch.Tensor, earlier: tuple[str, ...], index: Any) -> Proxy:
    indices = list(earlier)
    for entry in index if isinstance(index, tuple) else (index,):
        if entry is None or entry is Ellipsis or isinstance(entry, (slice, list)):
            raise InvalidArgument(
                f"a captured tensor is indexed with {entry!r}; give one integer for each axis"
            )
        term = _term_of(trace, entry)
        if term.kind != INT:
            raise InvalidArgument(
                f"a captured tensor is indexed with a {KIND_NAMES[term.kind]}; write i.long()"
            )
        indices.append(term.text)
    if len(indices) > tensor.ndim:
        raise _wrong_index_count(tensor, len(indices))
    if len(indices) < tensor.ndim:
        return _PartlyIndexed(trace, tensor, tuple(indices))
    return Proxy(trace, trace.load(tensor, indices))


def _call(trace: Trace, name: str, args: Any, kwargs: dict[str, Any]) -> Proxy:
    operation = OPERATIONS.get(name.removeprefix("special_"))
    if operation is None:
        raise _unknown(name)

    def lift(value: Any) -> Any:
        is_option = value is None or isinstance(
            value, (str, tuple, list, torch.dtype, torch.device)
        )
        return value if is_option else _term_of(trace, value)

    try:
        lifted = {key: lift(value) for key, value in kwargs.items()}
        return Proxy(trace, operation(trace, *map(lift, args), **lifted))
    except TypeError as error:
        raise InvalidArgument(
            f"`{name}` cannot be traced with these arguments ({error}); use its element-wise form"
        ) from None


def _unknown(name: str) -> InvalidArgument:
    if name.removesuffix("_") in OPERATIONS or name.removeprefix("i") in OPERATIONS:
        advice = "it works in place, so write x = f(x) instead"
    else:
        advice = _ALTERNATIVES.get(name) or (
            "compute it beforehand into a tensor and index that, or build it from: "
            + ", ".join(sorted(known for known in OPERATIONS if hasattr(torch.Tensor, known)))
        )
    return InvalidArgument(f"`{name}` cannot be traced in a mask or score function; {advice}")


def _run(trace: Trace, function: Any, name: str, parameters: tuple[Term, ...]) -> Term:
    if not callable(function):
        raise InvalidArgument(
            f"{name} is a {type(function).__name__}; expected the function itself "
            "(there is no block mask to build)"
        )
    return _term_of(trace, function(*[Proxy(trace, term) for term in parameters]))


def trace_mask(trace: Trace, mask_mod: Callable[..., Any]) -> Term:
    result = _run(trace, mask_mod, "mask_mod", _INDICES)
    if result.kind != BOOL:
        raise InvalidArgument(
            f"mask_mod returns a number ({KIND_NAMES[result.kind]}); expected a truth value, "
            "such as x != 0"
        )
    return result


def trace_score(trace: Trace, score_mod: Callable[..., Any], score: Term) -> Term:
    result = _run(trace, score_mod, "score_mod", (score, *_INDICES))
    if result.kind == BOOL:
        raise InvalidArgument("score_mod returns a truth value; a mask goes in mask_mod")
    return convert(trace, result, REAL)
