"""Collects a call's expressions as text, with the tensors and numbers that they capture."""

import dis
import functools
import math
import numbers
import sys
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from flashjit._errors import InvalidArgument
from flashjit._library import DTYPE_NAMES, FP8_TYPES

# The kinds of value, in the order of promotion.
BOOL, INT, REAL = 0, 1, 2
KIND_NAMES = ("bool", "int", "float")
MAX_INPUT_RANK = 4
_INPUT_TYPES = {dtype: name for dtype, name in DTYPE_NAMES.items() if dtype not in FP8_TYPES}


class Term(NamedTuple):
    """A value in an expression."""

    text: str  # a name or a constant, so that it needs no brackets and can be repeated
    kind: int
    sources: int = 0  # bit i is set if the value has a gradient with respect to input i
    number: float | None = None  # its value at this call, if it is a Python number


def kind_of(dtype: torch.dtype) -> int:
    return REAL if dtype.is_floating_point else BOOL if dtype == torch.bool else INT


def constant(value: float) -> Term:
    if isinstance(value, bool):
        return Term("true" if value else "false", BOOL, number=value)
    if math.isnan(value):
        raise InvalidArgument("a mask or score function uses NaN; use -inf to hide a key")
    return Term(f"({value!r})", INT if isinstance(value, int) else REAL, number=value)


@functools.lru_cache(maxsize=1024)
def _literals(code: CodeType) -> frozenset[tuple[type, float]]:
    loads = (i.argval for i in dis.get_instructions(code) if i.opname.startswith("LOAD_"))
    return frozenset((type(value), value) for value in loads if type(value) in (int, float))


def _is_literal(value: float) -> bool:
    """Whether the function that is using `value` spells it out.

    Every call is traced anew, so a wrong guess costs a compile or some speed, never a result.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith(("flashjit._", "torch.")):
        frame = frame.f_back
    return frame is not None and (type(value), value) in _literals(frame.f_code)


class Trace:
    """The bindings of one call, and the `let` lines of the expression being built."""

    __slots__ = ("_lets", "device", "inputs", "scalars", "tensors", "values")

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.inputs: list[tuple[str, str, int]] = []
        self.tensors: list[torch.Tensor] = []
        self.scalars: list[tuple[str, str]] = []
        self.values: list[float] = []
        self._lets: list[str] = []

    def let(self, text: str, kind: int, sources: int = 0) -> Term:
        name = f"t{len(self._lets)}"
        self._lets.append(f"let {name} = {text}; ")
        return Term(name, kind, sources if kind == REAL else 0)

    def finish(self, result: str) -> str:
        """The whole expression that ends in `result`. The next one starts afresh."""
        lets, self._lets = self._lets, []
        return "".join(lets) + result

    def scalar(self, name: str, value: float) -> Term:
        kind = INT if isinstance(value, int) else REAL
        self.scalars.append((name, KIND_NAMES[kind]))
        self.values.append(value)
        return Term(name, kind, number=value)

    def number(self, value: numbers.Real | float) -> Term:
        """A constant for a literal, and a run-time scalar for a number that may change."""
        if isinstance(value, bool):
            return constant(value)
        plain = int(value) if isinstance(value, numbers.Integral) else float(value)
        fits = -(2**31) <= plain < 2**31 if isinstance(plain, int) else math.isfinite(plain)
        if not fits or _is_literal(plain):
            return constant(plain)
        return self.scalar(f"number{len(self.scalars)}", plain)

    def load(self, tensor: torch.Tensor, indices: Sequence[str], name: str = "") -> Term:
        """One element of a tensor, which becomes an input on first use."""
        place = next((i for i, known in enumerate(self.tensors) if known is tensor), None)
        if place is None:
            place = len(self.tensors)
            self._check_input(tensor, name or f"a captured tensor of shape {list(tensor.shape)}")
            self.inputs.append((name or f"captured{place}", DTYPE_NAMES[tensor.dtype], tensor.ndim))
            self.tensors.append(tensor)
        text = f"{self.inputs[place][0]}[{', '.join(indices)}]"
        return self.let(text, kind_of(tensor.dtype), 1 << place)

    def whole_tensor(self, tensor: torch.Tensor) -> Term:
        """A captured tensor that is used without an index."""
        if tensor.numel() != 1:
            raise InvalidArgument(
                f"a captured tensor of shape {list(tensor.shape)} is used as a whole; a mask or "
                "score function works on one element, so index it, as in t[b, q]"
            )
        if tensor.ndim == 0 and tensor.is_cpu:
            # PyTorch lets such a tensor mix with those of any device.
            if not tensor.requires_grad:
                return self.number(tensor.item())
            tensor = tensor.to(self.device)
        return self.load(tensor.reshape(1), ("0",))

    def _check_input(self, tensor: torch.Tensor, what: str) -> None:
        if tensor.device != self.device:
            raise InvalidArgument(f"{what} is on {tensor.device}, but q is on {self.device}")
        if tensor.dtype not in _INPUT_TYPES:
            known = ", ".join(_INPUT_TYPES.values())
            raise InvalidArgument(f"{what} has the type {tensor.dtype}; expected one of {known}")
        if tensor.ndim > MAX_INPUT_RANK:
            raise InvalidArgument(f"{what} has more than {MAX_INPUT_RANK} axes; merge some")
