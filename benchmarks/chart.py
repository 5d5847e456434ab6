#!/usr/bin/env python3
"""Prints the means and the losses in JSON files of peers.py, and draws them as a chart.

    benchmarks/chart.py dense.json variants.json decode.json --output docs/chart.svg

Where several files hold a case's forward pass, or its backward passes, the last of them counts,
with all its contenders: a ratio never mixes two runs.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from peers_suite import drawing, standings
from peers_suite.results import Result, read_json


def _timed_together(result: Result) -> tuple[str, str, bool]:
    return result.grid, result.case, result.pass_name == "fwd"


def joined(runs: Sequence[Sequence[Result]]) -> list[Result]:
    groups: dict[tuple[str, str, bool], list[Result]] = {}
    for run in runs:
        groups |= {_timed_together(result): [] for result in run}
        for result in run:
            groups[_timed_together(result)].append(result)
    results = [result for group in groups.values() for result in group]
    grids = list(dict.fromkeys(result.grid for result in results))
    return sorted(results, key=lambda r: (grids.index(r.grid), r.pass_name != "fwd"))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE.json")
    parser.add_argument("--output", type=Path, metavar="FILE.svg")
    parser.add_argument("--grids", nargs="+", metavar="GRID", help="only these; all by default")
    args = parser.parse_args()
    headers, runs = zip(*map(read_json, args.files), strict=True)
    results = joined(runs)
    if args.grids:
        if missing := sorted(set(args.grids) - {result.grid for result in results}):
            parser.error(f"the files have no results of the grid `{missing[0]}`")
        results = [result for result in results if result.grid in args.grids]
    print(*standings.summary(results), sep="\n")
    if args.output:
        drawing.write_chart(args.output, results, headers)


if __name__ == "__main__":
    main()
