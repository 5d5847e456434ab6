"""The results, as a table."""

import statistics
from collections.abc import Callable, Sequence

from peers_suite.cases import Case
from peers_suite.contenders import PEERS
from peers_suite.results import Result

Column = tuple[str, str]  # pass, contender
_LABEL_WIDTH = 41


class Table:
    """One grid's rates: a row for each case, and a column for each pass and contender."""

    def __init__(
        self, grid: str, columns: Sequence[Column], results: list[Result], example: Case
    ) -> None:
        self._grid, self._columns, self._results = grid, columns, results
        self._cpu, self._kind = example.device == "cpu", example.kind

    def _find(self, case: str, column: Column) -> Result | None:
        key = (self._grid, case, *column)
        matches = (r for r in self._results if (r.grid, r.case, r.pass_name, r.contender) == key)
        return next(matches, None)

    def _rate(self, case: str, column: Column) -> float | None:
        """In FLOP/s even when decoding, so that a ratio of two is one of times."""
        result = self._find(case, column)
        return result.tflops if result and result.status == "ok" else None

    def _line(self, label: str, cells: Sequence[str]) -> str:
        line, previous = f"{label:<{_LABEL_WIDTH}}", None
        for (pass_name, contender), cell in zip(self._columns, cells, strict=True):
            line += ("" if pass_name == previous else " |") + cell.rjust(max(7, len(contender) + 1))
            previous = pass_name
        return line.rstrip()

    def header(self) -> str:
        unit = "B/s of K and V" if self._kind == "decode" else "FLOP/s"
        title = f"{self._grid} ({'G' if self._cpu else 'T'}{unit})"
        passes, contenders = zip(*self._columns, strict=True)
        return f"\n{self._line(title, passes)}\n{self._line('', contenders)}"

    def _cell(self, result: Result | None) -> str:
        if result is None or result.status == "refused":
            return ""
        if result.tflops is None or result.status not in ("ok", "wrong"):
            return "FAIL"
        rate = (result.terabytes_per_second or result.tflops) * (1e3 if self._cpu else 1)
        return f"{'!' * (result.status == 'wrong')}{rate:.{(rate < 100) + (rate < 10)}f}"

    def _details(self, case: str) -> dict[str, list[str]]:
        results = [self._find(case, column) for column in self._columns]

        def cells(value: Callable[[Result], float | None], factor: float, digits: int) -> list[str]:
            values = (value(result) if result else None for result in results)
            return ["" if x is None else f"{x * factor:.{digits}f}" for x in values]

        def speeds(base: str) -> list[str]:
            return [self._mean_ratio([case], column, base).strip("~") for column in self._columns]

        if self._kind == "decode":
            seconds = cells(lambda r: statistics.median(r.seconds) if r.seconds else None, 1e6, 1)
            return {"microseconds": seconds, **{f"speed / {x}": speeds(x) for x in ("cudnn", "fj")}}
        if self._kind == "fp8":
            return {
                "speed / cudnn": speeds("cudnn"),
                "error in %, on its own inputs": cells(lambda r: r.error, 100, 2),
                "error in %, with the inputs' rounding": cells(lambda r: r.total_error, 100, 2),
            }
        return {}

    def row(self, case: str) -> str:
        lines = [self._line(case, [self._cell(self._find(case, c)) for c in self._columns])]
        details = self._details(case).items()
        lines += [self._line(f"  {label}", cells) for label, cells in details if any(cells)]
        return "\n".join(lines)

    def _mean_ratio(self, cases: Sequence[str], column: Column, base: str) -> str:
        """Deterministic passes are held against a peer's ordinary backward pass."""
        base_column = ("bwd" if column[0] == "det" and base in PEERS else column[0], base)
        pairs = [(self._rate(case, column), self._rate(case, base_column)) for case in cases]
        ratios = [ours / theirs for ours, theirs in pairs if ours and theirs]
        if column[1] in PEERS or column[1] == base or not ratios:
            return ""
        partial = any(theirs and not ours for ours, theirs in pairs)
        return f"{'~' * partial}{statistics.geometric_mean(ratios):.{2 if partial else 3}f}"

    def summary(self, cases: Sequence[str]) -> list[str]:
        rows = {}
        for base in dict.fromkeys(c for _, c in self._columns if c in PEERS or c == "fj"):
            count = sum(any(self._rate(x, c) for c in self._columns if c[1] == base) for x in cases)
            label = f"geometric mean / {base}, {count} of {len(cases)} cases"
            rows[label] = [self._mean_ratio(cases, column, base) for column in self._columns]
        for by_hand in (case for case in cases if case.endswith("_by_hand")):
            library = by_hand.removesuffix("_by_hand")
            pairs = [(self._rate(by_hand, c), self._rate(library, c)) for c in self._columns]
            rows["causal by hand / the library's"] = [
                f"{a / b:.3f}" if a and b else "" for a, b in pairs
            ]
        return [self._line(label, cells) for label, cells in rows.items() if any(cells)]


def notes(results: Sequence[Result]) -> list[str]:
    """One line for each contender, pass and kind of trouble, with its first case."""
    groups: dict[tuple[str, str, str], list[Result]] = {}
    for result in results:
        if result.status != "ok":
            groups.setdefault((result.contender, result.pass_name, result.status), []).append(
                result
            )
    return [
        f"{' '.join(key)} ({len(group)}x), first at {group[0].case}: {group[0].message[:400]}"
        for key, group in groups.items()
    ]
