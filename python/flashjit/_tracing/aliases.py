"""A traced view holds values of its own, so a change in place cannot reach the other views.

Where PyTorch would show such a change, it is refused.
"""

from typing import Any

from flashjit._errors import InvalidArgument
from flashjit._tracing.terms import Term

_Path = tuple[int | None, ...]  # the leading indices of a view; None stands for anything else


def _may_overlap(first: _Path, second: _Path) -> bool:
    for x, y in zip(first, second, strict=False):
        if x is None or y is None:
            break
        if x != y:
            return False
    return True


def _refusal() -> InvalidArgument:
    return InvalidArgument(
        "a value and a part of it are both in use, and one is changed in place, which cannot be "
        "traced; write x = x + y, not x += y"
    )


class Aliases:
    """Of one value with axes. A `place` is an index of its first axis, or None for all of it."""

    __slots__ = ("_elements", "_has_views", "_path")

    def __init__(self, elements: list[tuple[Any, Term, _Path]], path: _Path = ()) -> None:
        self._elements = elements  # each Proxy taken from the whole, with its first Term
        self._path = path
        self._has_views = False

    def of_view(self, place: int | None) -> "Aliases":
        self._has_views = True
        return Aliases(self._elements, (*self._path, place))

    def add_element(self, element: Any, place: int | None) -> None:
        self._elements.append((element, element._term, (*self._path, place)))

    def check_reading(self, place: int | None) -> None:
        for element, first, path in self._elements:
            if element._term is not first and _may_overlap(path, (*self._path, place)):
                raise _refusal()

    def check_writing(self) -> None:
        if self._path or self._has_views or self._elements:
            raise _refusal()
