"""The tensors and numbers that a call's mask and score functions capture."""

import ctypes
import dis
import numbers
import sys
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor

from flashjit._errors import InvalidArgument
from flashjit._tracing.operations import OPERATIONS
from flashjit._tracing.promotion import convert
from flashjit._tracing.terms import (
    INT,
    REAL,
    Term,
    bounds_of,
    constant,
    follow_default_type,
    kind_of,
    memoised,
)

# The inputs that options give. Captured tensors are numbered after them.
OPTION_INPUTS = ("alibi_slopes", "bias")
# What `score_mod` is given: the score after softcap, ALiBi and the bias.
INCOMING = Term("incoming", torch.float32, sources=(1 << len(OPTION_INPUTS)) - 1)

_Literals = frozenset[tuple[type, float]]
_MOST_FUNCTIONS = 1024
# A variant has 32 scalars, of which the options take up to 3, and 16 inputs of up to 4 axes.
_MOST_SCALARS, _MOST_LONE_ELEMENTS, _MOST_AXES = 29, 8, 4
_LARGEST_FP32 = torch.finfo(torch.float32).max
# By the address of the code, since hashing code is slow; the entry keeps that address taken.
_literals: dict[int, tuple[CodeType, _Literals | None]] = {}


def input_name(place: int) -> str:
    return OPTION_INPUTS[place] if place < len(OPTION_INPUTS) else f"captured{place}"


def number_name(place: int, kind: int) -> str:
    return f"{'integer' if kind == INT else 'real'}{place}"


@memoised
def _scalar(place: int, kind: int) -> Term:
    if kind == REAL:
        return Term(number_name(place, kind), torch.float32, weak=True)
    return Term(number_name(place, kind), torch.int64, weak=True, bounds=bounds_of(torch.int32))


@memoised
def _as_number(element: Term) -> Term:
    dtype = torch.int64 if element.kind == INT else element.dtype
    return Term("{0}", dtype, (element,), weak=True, bounds=element.bounds)


@memoised
def _sum_of_parts(*parts: Term) -> Term:
    return Term("double({0}) + {1} + {2}", torch.float64, parts, weak=True)


@memoised
def _joined_words(high: Term, low: Term) -> Term:
    return Term("({0} << 32) | ({1} & 4294967295)", torch.int64, (high, low), weak=True)


def _to_fp32(value: float) -> float:
    return ctypes.c_float(value).value


@memoised
def _element(place: int, dtype: torch.dtype, *indices: Term) -> Term:
    template = f"{input_name(place)}[{', '.join(['{}'] * len(indices))}]"
    if dtype == torch.float64:
        template = f"double({template})"
    return Term(template, dtype, indices, 1 << place)


def _read_literals(frame: FrameType) -> tuple[CodeType, _Literals | None]:
    """None for the tracer's and PyTorch's own code, which only passes numbers on."""
    code, found = frame.f_code, None
    if not frame.f_globals.get("__name__", "").startswith(("flashjit._tracing.", "torch.")):
        loads = (i.argval for i in dis.get_instructions(code) if i.opname.startswith("LOAD_"))
        found = frozenset((type(value), value) for value in loads if type(value) in (int, float))
    if len(_literals) >= _MOST_FUNCTIONS:
        _literals.clear()
    _literals[id(code)] = code, found
    return code, found


def _is_literal(value: float) -> bool:
    """Whether the function that is using `value` spells it out.

    Every call is traced anew, so a wrong guess costs a compile or some speed, never a result.
    """
    frame: FrameType | None = sys._getframe(4)  # at least an operator and two helpers lie between
    while frame:
        _, found = _literals.get(id(frame.f_code)) or _read_literals(frame)
        if found is not None:
            return (type(value), value) in found
        frame = frame.f_back
    return False


def _table_of(entries: list[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(entries[0], Tensor):
        return torch.stack([x.reshape(()) if x.ndim else x for x in entries])
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        # A replayed copy would read host memory that is gone by then.
        return torch.stack([torch.full((), x, dtype=dtype, device=device) for x in entries])
    return torch.tensor(entries, dtype=dtype, device="cpu").to(device, non_blocking=True)


def from_start(trace: "Trace", index: Term, size: int) -> Term:
    """An index that may count from the end, as one that does not."""
    if index.bounds[0] >= 0:
        return index
    index = convert(index, torch.int64)
    wrapped = OPERATIONS["add"](index, trace.varying_integer(size))
    return OPERATIONS["where"](OPERATIONS["lt"](index, constant(0)), wrapped, index)


def refuse_custom_gradient() -> NoReturn:
    raise InvalidArgument(
        "torch.no_grad and the backward of an autograd.Function cannot be traced in a "
        "score function; write it with PyTorch's own operations"
    )


def _is_trained(tensor: Any) -> bool:
    """torch.vmap hides that a tensor requires a gradient."""
    while isinstance(tensor, Tensor) and torch._C._functorch.is_batchedtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return isinstance(tensor, Tensor) and tensor.requires_grad


def trains_score(given: Sequence[Any]) -> bool:
    """Of a call's own tensors, q and k come first, and the `OPTION_INPUTS` last."""
    return any(_is_trained(x) for x in (*given[:2], *given[-len(OPTION_INPUTS) :]))


class Trace:
    __slots__ = (
        "_default_is_wide",
        "_given",
        "_merged",
        "_tables",
        "has_tangents",
        "in_graph",
        "numbers",
        "q",
        "tensors",
        "trains",
    )

    def __init__(self, given: Sequence[Any], in_graph: bool = False) -> None:
        """`in_graph`: torch.compile has already told constants from the numbers that vary."""
        self._given = given
        self.q: Tensor = given[0]
        self.in_graph = in_graph
        self.trains = torch.is_grad_enabled()
        self.has_tangents = torch._C._is_fwd_grad_enabled()
        self.tensors: list[Tensor] = []
        self.numbers: list[Any] = []
        # Values that found no place of their own, by type and class: their input, and its entries.
        self._tables: dict[tuple[torch.dtype, bool], tuple[int, list[Any]]] = {}
        self._merged: dict[int, tuple[Tensor, int, Tensor, Term]] = {}
        self._default_is_wide = follow_default_type() is torch.float64

    def refuse_if_trained(self, term: Term) -> None:
        """For a value that is computed with gradients turned off."""
        inputs = [[x] for x in self.tensors]
        for place, entries in self._tables.values():
            inputs[place] = entries
        if (term.sources & INCOMING.sources and trains_score(self._given)) or any(
            term.sources >> place & 1 and any(map(_is_trained, tensors))
            for place, tensors in enumerate(inputs, len(OPTION_INPUTS))
        ):
            refuse_custom_gradient()

    def _entry(self, value: Any, dtype: torch.dtype) -> Term:
        """Adds a number or a lone element to a table, which is one input however long it grows."""
        key = dtype, isinstance(value, Tensor)
        if key not in self._tables:
            self._tables[key] = len(self.tensors), []
            self.tensors.append(None)  # type: ignore[arg-type]
        place, entries = self._tables[key]
        entries.append(value)
        return _element(len(OPTION_INPUTS) + place, dtype, constant(len(entries) - 1))

    def finish(self) -> None:
        for (dtype, _), (place, entries) in self._tables.items():
            self.tensors[place] = _table_of(entries, dtype, self.q.device)

    def varying_integer(self, value: int) -> Term:
        """A size, which never causes a compile."""
        return self._scalar(value, INT)

    def _scalar(self, value: Any, kind: int) -> Term:
        if len(self.numbers) == _MOST_SCALARS:
            return _as_number(self._entry(value, torch.int32 if kind == INT else torch.float32))
        self.numbers.append(value)
        return _scalar(len(self.numbers) - 1, kind)

    def _varying(self, value: float, wide: bool) -> Term | None:
        """From as many run-time scalars, which have 32 bits, as it needs. None if none will do."""
        if type(value) is int:
            if -(2**31) <= value < 2**31:
                return self._scalar(value, INT)
            if not -(2**63) <= value < 2**63:
                return None
            words = value >> 32, ctypes.c_int32(value).value
            return _joined_words(*[self._scalar(word, INT) for word in words])
        if not abs(value) <= _LARGEST_FP32:
            return None
        if not wide:
            return self._scalar(value, REAL)
        high = _to_fp32(value)
        middle = _to_fp32(value - high)
        low = _to_fp32(value - high - middle)
        if high + middle + low != value:
            return None
        return _sum_of_parts(*[self._scalar(part, REAL) for part in (high, middle, low)])

    def number(self, value: Any, wide: bool) -> Term:
        """A constant for a literal, and a run-time scalar for a number that may change.

        `wide`: it meets a float64, and so needs all its bits.
        """
        wide = wide or self._default_is_wide
        if type(value) is not int and type(value) is not float:
            if isinstance(value, (bool, torch.SymBool)):
                return constant(bool(value))
            if isinstance(value, torch.SymInt):
                return self._scalar(value, INT)
            if isinstance(value, torch.SymFloat):
                return self._varying(float(value), wide) or constant(float(value))
            value = int(value) if isinstance(value, numbers.Integral) else float(value)
        if self.in_graph or _is_literal(value):
            return constant(value)
        return self._varying(value, wide) or constant(value)

    def load(self, tensor: Tensor, indices: tuple[Term, ...]) -> Term:
        """One element of a tensor, which becomes an input on first use."""
        if len(indices) > _MOST_AXES:
            return self._load_merged(tensor, indices)
        place = len(OPTION_INPUTS)
        for known in self.tensors:
            if known is tensor:
                break
            place += 1
        else:
            self.tensors.append(tensor)
        return _element(place, tensor.dtype, *indices)

    def _load_merged(self, tensor: Tensor, indices: tuple[Term, ...]) -> Term:
        """Reads two neighbouring axes as one: the first two that need no copy, if there are any."""
        if id(tensor) not in self._merged:
            sizes, strides = tensor.shape, tensor.stride()
            in_place = (
                i
                for i in range(tensor.ndim - 1)
                if strides[i] == strides[i + 1] * sizes[i + 1] or 1 in sizes[i : i + 2]
            )
            axis = next(in_place, 0)
            merged, size = tensor.flatten(axis, axis + 1), self.varying_integer(sizes[axis + 1])
            self._merged[id(tensor)] = tensor, axis, merged, size
        _, axis, merged, size = self._merged[id(tensor)]
        outer, inner = (convert(x, torch.int64) for x in indices[axis : axis + 2])
        add, multiply, subtract, clamp = (OPERATIONS[x] for x in ("add", "mul", "sub", "clamp"))
        inner = from_start(self, inner, tensor.shape[axis + 1])
        # A negative outer index counts from the end of the merged axis just as well.
        index = add(multiply(outer, size), clamp(inner, constant(0), subtract(size, constant(1))))
        return self.load(merged, (*indices[:axis], index, *indices[axis + 2 :]))

    def whole_tensor(self, tensor: Tensor) -> Term:
        """A captured tensor that is used without an index."""
        if tensor.numel() != 1:
            raise InvalidArgument(
                f"a captured tensor of shape {list(tensor.shape)} is used as a whole; a mask or "
                "score function works on one element, so index it, as in t[b, q], or reduce it"
            )
        if tensor.ndim == 0 and tensor.is_cpu and not self.q.is_cpu:
            # PyTorch lets such a tensor mix with those of any device. As a number it needs no copy.
            if type(tensor) is Tensor and not (tensor.requires_grad or self.in_graph):
                value = tensor.item() if kind_of(tensor.dtype) == REAL else int(tensor)
                if term := self._varying(value, tensor.dtype == torch.float64):
                    return convert(term, tensor.dtype)
            tensor = tensor.to(self.q.device)
        if len(self.tensors) >= _MOST_LONE_ELEMENTS and tensor.device == self.q.device:
            return self._entry(tensor, tensor.dtype)
        if tensor.ndim > _MOST_AXES:
            tensor = tensor.reshape(1)
        return self.load(tensor, (constant(0),) * max(tensor.ndim, 1))
