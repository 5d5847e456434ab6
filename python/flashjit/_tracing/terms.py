"""Values in an expression, and their text in the expression language.

Whatever makes a Term is memoised, and Terms compare by identity. So a function that is traced again
arrives at the same Term, through one look-up for each operation, and its text is already known.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from flashjit._errors import InvalidArgument

# The kinds of value, in the order of promotion.
BOOL, INT, REAL = 0, 1, 2
KIND_NAMES = ("bool", "int", "float")

Bounds = tuple[int, int]  # both ends are included

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_KINDS = {torch.bool: BOOL, **dict.fromkeys(_INTEGERS, INT), **dict.fromkeys(_FLOATS, REAL)}
_BOUNDS = {torch.bool: (0, 1), **{x: (torch.iinfo(x).min, torch.iinfo(x).max) for x in _INTEGERS}}

_Function = TypeVar("_Function", bound=Callable[..., object])
_caches: list[Any] = []
_default_type = torch.get_default_dtype()


def memoised(function: _Function) -> _Function:
    """Forgetting a result costs only time: an equal Term has the same text."""
    _caches.append(cache := functools.lru_cache(maxsize=4096)(function))
    return cast(_Function, cache)


def follow_default_type() -> torch.dtype:
    """What is memoised holds for one default float type, which `q / 2` has."""
    global _default_type
    if (dtype := torch.get_default_dtype()) is not _default_type:
        for cache in _caches:
            cache.cache_clear()
        _default_type = dtype
    return dtype


def kind_of(dtype: torch.dtype) -> int:
    if dtype not in _KINDS:
        known = ", ".join(str(x).removeprefix("torch.") for x in _KINDS)
        raise InvalidArgument(
            f"a value in a mask or score function has the type {dtype}; expected one of {known}"
        )
    return _KINDS[dtype]


def bounds_of(dtype: torch.dtype) -> Bounds:
    """For a float, those of the integer that it truncates to."""
    return _BOUNDS.get(dtype, _BOUNDS[torch.int64])


class Term:
    __slots__ = ("bounds", "dtype", "kind", "number", "operands", "sources", "template", "weak")

    def __init__(
        self,
        template: str,
        dtype: torch.dtype,
        operands: tuple["Term", ...] = (),
        sources: int = 0,
        *,
        weak: bool = False,
        number: float | None = None,
        bounds: Bounds | None = None,
    ) -> None:
        self.template = template  # without operands, a name or a constant that needs no brackets
        self.dtype = dtype
        self.kind = kind_of(dtype)
        self.operands = operands
        for operand in operands:
            sources |= operand.sources
        # Bit i is set if the value has a gradient with respect to input i.
        self.sources: int = sources if self.kind == REAL else 0
        self.weak = weak  # a Python number, which takes the type of the tensor that it meets
        self.number = number  # a constant's value
        self.bounds = bounds or bounds_of(dtype)


@memoised
def _constant(spelled: str, value: float) -> Term:
    if isinstance(value, bool):
        return Term(spelled.lower(), torch.bool, weak=True, number=value)
    if isinstance(value, int):
        if not -(2**63) <= value < 2**63:
            raise InvalidArgument(
                f"a mask or score function uses the integer {value}, which does not fit int64"
            )
        return Term(f"({spelled})", torch.int64, weak=True, number=value, bounds=(value, value))
    if math.isnan(value):
        raise InvalidArgument("a mask or score function uses NaN; use -inf to hide a key")
    return Term(f"double({spelled})", torch.float64, weak=True, number=value)


def constant(value: float) -> Term:
    return _constant(repr(value), value)  # the spelling tells 1 from 1.0, and 0.0 from -0.0


def text_of(result: Term) -> str:
    """One `let` for each operation that the result depends on."""
    names: dict[Term, str] = {}
    lets: list[str] = []
    pending = [result]  # a long chain of operations would overflow Python's own stack
    while pending:
        term = pending[-1]
        if unnamed := [operand for operand in term.operands if operand not in names]:
            pending += reversed(unnamed)
        elif pending.pop() in names:
            continue
        elif term.operands:
            names[term] = f"t{len(lets)}"
            text = term.template.format(*[names[operand] for operand in term.operands])
            lets.append(f"let {names[term]} = {text}; ")
        else:
            names[term] = term.template
    return "".join(lets) + names[result]
