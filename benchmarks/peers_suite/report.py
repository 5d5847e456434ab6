"""The results, as a table."""

import math
import statistics
from collections.abc import Callable, Sequence

from peers_suite.accuracy import baseline
from peers_suite.cases import DOCUMENTS_AS_MASK, DOCUMENTS_PACKED, Case
from peers_suite.contenders import PEERS, Plain
from peers_suite.masks import BOOLEAN, FUNCTIONS, LISTS, MASKS
from peers_suite.results import Result
from peers_suite.standings import standings

Column = tuple[str, str]  # pass, contender
_LABEL_WIDTH = 41
_TENSORS = ("out", "dq", "dk", "dv")
_LISTED_CASES = 8
# The kinds of masks, each with its peer.
_MASK_KINDS = (
    ("mask functions", FUNCTIONS, "flex"),
    ("lists of blocks", LISTS, "flex"),
    ("boolean tensor", (BOOLEAN,), "cudnn"),
)


def _nan_last(ratio: float) -> float:
    return math.inf if math.isnan(ratio) else ratio


class Table:
    """One grid's rates: a row for each case, and a column for each pass and contender."""

    def __init__(
        self, grid: str, columns: Sequence[Column], results: list[Result], cases: Sequence[Case]
    ) -> None:
        self._grid, self._columns, self._results = grid, columns, results
        self._cpu, self._kind = cases[0].device == "cpu", cases[0].kind
        self._baseline = baseline(cases[0]).name
        self._masks = {case.label: case.variant for case in cases if case.variant in MASKS}
        self._models = {case.model: case.label for case in cases}
        self._has_score_functions = cases[0].row is not None
        self._label_width = max(_LABEL_WIDTH, *(len(case.label) for case in cases))

    def _find(self, case: str, column: Column) -> Result | None:
        key = (self._grid, case, *column)
        matches = (r for r in self._results if (r.grid, r.case, r.pass_name, r.contender) == key)
        return next(matches, None)

    def _rate(self, case: str, column: Column) -> float | None:
        """In FLOP/s even when decoding, so that a ratio of two is one of times."""
        result = self._find(case, column)
        return result.tflops if result and result.status == "ok" else None

    def _line(self, label: str, cells: Sequence[str]) -> str:
        line, previous = f"{label:<{self._label_width}}", None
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
        if result.status not in ("ok", "wrong"):
            return "FAIL"
        if result.tflops is None:
            return result.status
        rate = (result.terabytes_per_second or result.tflops) * (1e3 if self._cpu else 1)
        return f"{'!' * (result.status == 'wrong')}{rate:.{(rate < 100) + (rate < 10)}f}"

    def _details(self, case: str) -> dict[str, list[str]]:
        results = [self._find(case, column) for column in self._columns]

        def cells(value: Callable[[Result], float | None], factor: float, digits: int) -> list[str]:
            values = (value(result) if result else None for result in results)
            return ["" if x is None else f"{x * factor:.{digits}f}" for x in values]

        def speeds(base: str) -> list[str]:
            return [self._mean_ratio([case], column, base).strip("~") for column in self._columns]

        seconds = cells(lambda r: statistics.median(r.seconds) if r.seconds else None, 1e6, 1)
        if self._masks or self._has_score_functions:
            seconds = [x.partition(".")[0] for x in seconds]
            bases = (Plain.name, *PEERS)
            return {"microseconds": seconds, **{f"speed / {x}": speeds(x) for x in bases}}
        if self._kind == "decode":
            bases = ("cudnn", "flashinfer", "fi_batch", "fj")
            return {"microseconds": seconds, **{f"speed / {x}": speeds(x) for x in bases}}
        if self._kind == "fp8":
            return {
                "speed / cudnn": speeds("cudnn"),
                "error in %, on its own inputs": cells(lambda r: r.error, 100, 2),
                "error in %, with the inputs' rounding": cells(lambda r: r.total_error, 100, 2),
            }
        return {f"error of {x} / {self._baseline}": self._worst([case], x) for x in _TENSORS}

    def _worst(self, cases: Sequence[str], tensor: str, measure: str = "rms_ratio") -> list[str]:
        """Each column's highest ratio of errors."""

        def cell(column: Column) -> str:
            found = (self._find(case, column) for case in cases)
            ratios = [r.errors[tensor][measure] for r in found if r and tensor in r.errors]
            if not ratios or column[1] == self._baseline:
                return ""
            return f"{max(ratios, key=_nan_last):#.3g}"

        return [cell(column) for column in self._columns]

    def row(self, case: str) -> str:
        lines = [self._line(case, [self._cell(self._find(case, c)) for c in self._columns])]
        details = self._details(case).items()
        lines += [self._line(f"  {label}", cells) for label, cells in details if any(cells)]
        return "\n".join(lines)

    def _mean_ratio(self, cases: Sequence[str], column: Column, base: str) -> str:
        if column[1] in (*PEERS, Plain.name, base):
            return ""
        results = [r for r in self._results if r.grid == self._grid and r.case in cases]
        for x in standings(results, base, column[1]):
            if x.pass_name == column[0]:
                return f"~{x.mean:.2f}" if x.missing else f"{x.mean:.3f}"
        return ""

    def _mask_summary(self) -> list[str]:
        rows = {}
        for title, names, peer in _MASK_KINDS:
            cases = [case for case, name in self._masks.items() if name in names]
            means = [self._mean_ratio(cases, column, peer) for column in self._columns]
            rows[f"{title} / {peer}, geometric mean"] = means
            each = [[self._mean_ratio([x], c, peer) for x in cases] for c in self._columns]
            rows[f"{title} / {peer}, at worst"] = [
                "~" * mean.startswith("~") + min(filter(None, ratios), key=float, default="")
                for mean, ratios in zip(means, each, strict=True)
            ]
        for case, name in self._masks.items():
            if name in LISTS:
                rows[f"rate of {name}"] = [self._cell(self._find(case, c)) for c in self._columns]
        return [self._line(label, cells) for label, cells in rows.items() if any(cells)]

    def _rate_ratios(self, case: str, base: str) -> list[str]:
        pairs = [(self._rate(case, c), self._rate(base, c)) for c in self._columns]
        return [f"{a / b:.3f}" if a and b else "" for a, b in pairs]

    def summary(self, cases: Sequence[str]) -> list[str]:
        if self._masks:
            return self._mask_summary()
        rows = {}
        for base in dict.fromkeys(c for _, c in self._columns if c in PEERS or c == "fj"):
            count = sum(any(self._rate(x, c) for c in self._columns if c[1] == base) for x in cases)
            label = f"geometric mean / {base}, {count} of {len(cases)} cases"
            rows[label] = [self._mean_ratio(cases, column, base) for column in self._columns]
        for by_hand in (case for case in cases if case.endswith("_by_hand")):
            library = by_hand.removesuffix("_by_hand")
            rows["causal by hand / the library's"] = self._rate_ratios(by_hand, library)
        documents = (self._models.get(x, "") for x in (DOCUMENTS_AS_MASK, DOCUMENTS_PACKED))
        rows["documents as a mask / packed"] = self._rate_ratios(*documents)
        for measure in ("rms", "largest"):
            for tensor in _TENSORS:
                label = f"{measure} error of {tensor} / {self._baseline}, at worst"
                rows[label] = self._worst(cases, tensor, f"{measure}_ratio")
        return [self._line(label, cells) for label, cells in rows.items() if any(cells)]


def least_accurate(results: Sequence[Result]) -> list[str]:
    """For each of our contenders in each grid, the cases with the highest ratios of errors."""
    groups: dict[tuple[str, str], dict[str, list[tuple[float, str]]]] = {}
    for r in results:
        for tensor, sizes in () if r.contender in PEERS else r.errors.items():
            ratios = groups.setdefault((r.grid, r.contender), {}).setdefault(r.case, [])
            ratios.append((sizes["rms_ratio"], f"{r.pass_name} {tensor}"))
    lines = []
    for (grid, contender), cases in groups.items():
        worst = [(*max(x, key=lambda x: _nan_last(x[0])), case) for case, x in cases.items()]
        worst.sort(key=lambda x: _nan_last(x[0]), reverse=True)
        lines.append(f"highest ratios of errors of {contender} in {grid}:")
        lines += [f"  {x:6.3f} {what:<8}{case}" for x, what, case in worst[:_LISTED_CASES]]
    return lines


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
