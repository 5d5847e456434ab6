"""Values in an expression, and their text in the expression language.

Whatever makes a Term is memoised, and Terms compare by identity. So a function that is traced again
arrives at the same Term, through one look-up for each operation, and its text is already known.
"""

import functools
import math
from collections.abc import Callable
from typing import TypeVar, cast

import torch

from flashjit._errors import InvalidArgument

# The kinds of value, in the order of promotion.
BOOL, INT, REAL = 0, 1, 2
KIND_NAMES = ("bool", "int", "float")

_Function = TypeVar("_Function", bound=Callable[..., object])


def memoised(function: _Function) -> _Function:
    """Forgetting a result costs only time: an equal Term has the same text."""
    return cast(_Function, functools.lru_cache(maxsize=4096)(function))


class Term:
    __slots__ = ("kind", "number", "operands", "sources", "template")

    def __init__(
        self,
        template: str,
        kind: int,
        operands: tuple["Term", ...] = (),
        sources: int = 0,
        number: float | None = None,
    ) -> None:
        self.template = template  # without operands, a name or a constant that needs no brackets
        self.kind = kind
        self.operands = operands
        for operand in operands:
            sources |= operand.sources
        # Bit i is set if the value has a gradient with respect to input i.
        self.sources: int = sources if kind == REAL else 0
        self.number = number  # a constant's value


def kind_of(dtype: torch.dtype) -> int:
    return REAL if dtype.is_floating_point else BOOL if dtype == torch.bool else INT


@memoised
def _constant(spelled: str, value: float) -> Term:
    if isinstance(value, bool):
        return Term(spelled.lower(), BOOL, number=value)
    if math.isnan(value):
        raise InvalidArgument("a mask or score function uses NaN; use -inf to hide a key")
    return Term(f"({spelled})", INT if isinstance(value, int) else REAL, number=value)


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
