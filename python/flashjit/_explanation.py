"""What `flashjit.explain` gives."""

from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class Tiles:
    """Head 0 of sequence 0, in the forward kernel's tiles."""

    tile_queries: int
    tile_keys: int
    has_table: bool  # the call skips by a table of the mask, and not by bounds
    empty: int
    partial: int
    full: int
    computed: int | None
    needed: int | None  # those that hold a visible pair
    computed_pairs: int | None
    visible_pairs: int | None
    uncounted: str | None  # why those four are None
    picture_step: int  # the side of the square of tiles that a character shows
    picture: list[str]


@dataclass(frozen=True)
class Read:
    """One read of a tensor by the score function."""

    read: str
    place: str  # "uniform", "query", "key", "diagonal", "tile", "separable" or "scattered"
    slow: dict[str, str]  # by kernel, why it is loaded anew for each score there
    gradient: str | None  # how it is summed, if it is wanted


@dataclass(frozen=True)
class Kernel:
    name: str
    config: dict[str, int]
    threads: int
    shared_bytes: int
    registers: int | None
    spill_bytes: int | None
    not_compiled: str | None  # why those two are None


@dataclass(frozen=True, repr=False)
class Explanation:
    """What a GPU does for one call. It prints as `flashjit explain` does."""

    arch: str
    band: list[str]
    residual: str
    summaries: list[str]
    derivative: str
    tiles: Tiles
    kernels: list[Kernel]
    text: str
    reads: list[Read]
    finite_scores: str | None  # tiles where it is false throughout can be skipped too

    def __repr__(self) -> str:
        return self.text.rstrip("\n")


def _filled(kind: Any, members: dict[str, Any]) -> Any:
    return kind(**{field.name: members.get(field.name) for field in fields(kind)})


def explanation_of(report: dict[str, Any], arch: str) -> Explanation:
    """From the library's JSON."""
    parts = {
        "arch": arch,
        "tiles": _filled(Tiles, report["tiles"]),
        "reads": [_filled(Read, read) for read in report["reads"]],
        "kernels": [_filled(Kernel, kernel) for kernel in report["kernels"]],
    }
    explanation: Explanation = _filled(Explanation, report | parts)
    return explanation
