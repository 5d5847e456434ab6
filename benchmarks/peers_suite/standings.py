"""How flashjit stands against its peers: a grid's means, and the shapes where it loses."""

import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from peers_suite.results import Result

PEER_TITLES = {
    "cudnn": "cuDNN",
    "flex": "FlexAttention",
    "fa2": "FlashAttention-2",
    "fa4": "FlashAttention-4",
    "flashinfer": "FlashInfer",
    "fi_batch": "FlashInfer's BatchAttention",
    "efficient": "memory-efficient SDPA",
    "torch": "PyTorch",
}
# A shape is listed if flashjit's speed is below this share of the other contender's.
_LOSS_LIMITS = {"cudnn": 0.98, "flex": 0.98, "fa4": 0.99, "flashinfer": 0.99, "tuned": 0.97}


class Standing(NamedTuple):
    grid: str
    pass_name: str
    ours: str
    theirs: str
    speeds: dict[str, float]  # by case: their time over ours
    missing: int  # cases where theirs has a good result and ours has none

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.speeds.values())


def _rates(results: Sequence[Result], *key: str) -> dict[str, float]:
    chosen = (r for r in results if (r.grid, r.pass_name, r.contender) == key)
    return {r.case: r.tflops for r in chosen if r.status == "ok" and r.tflops}


def standings(results: Sequence[Result], theirs: str, ours: str = "") -> Iterator[Standing]:
    """For each grid and pass. A deterministic pass is held against a peer's ordinary one.

    By default `ours` is flashjit as it comes, and in fp8 where the grid has that.
    """
    for grid, pass_name in dict.fromkeys((r.grid, r.pass_name) for r in results):
        in_fp8 = any((r.grid, r.contender) == (grid, "e4m3") for r in results)
        name = ours or ("e4m3" if in_fp8 else "fj")
        their_pass = "bwd" if pass_name == "det" and theirs in PEER_TITLES else pass_name
        their_rates = _rates(results, grid, their_pass, theirs)
        our_rates = _rates(results, grid, pass_name, name)
        speeds = {x: rate / their_rates[x] for x, rate in our_rates.items() if x in their_rates}
        if speeds:
            yield Standing(grid, pass_name, name, theirs, speeds, len(their_rates) - len(speeds))


def headlines(results: Sequence[Result]) -> list[Standing]:
    """Each grid against the peer that runs most of its cases; among equals, the first."""
    chosen: dict[tuple[str, str], Standing] = {}
    for standing in (x for peer in PEER_TITLES for x in standings(results, peer)):
        if len(standing.speeds) > len(chosen.setdefault(standing[:2], standing).speeds):
            chosen[standing[:2]] = standing
    order = dict.fromkeys((r.grid, r.pass_name) for r in results)
    return [chosen[key] for key in order if key in chosen]


def _line(x: Standing) -> str:
    missing = f", WITHOUT {x.missing} that failed or did not run" * bool(x.missing)
    spread = f"{min(x.speeds.values()):.2f} to {max(x.speeds.values()):.2f}"
    return (
        f"  {x.grid:<12}{x.pass_name} {x.ours:>8} / {x.theirs:<6}{x.mean:6.3f}  "
        f"({len(x.speeds)} cases, {spread}{missing})"
    )


def summary(results: Sequence[Result]) -> list[str]:
    means = [*headlines(results), *standings(results, "tuned")]
    means += standings(results, "fa2", "portable")
    lines = ["geometric means of speed:", *map(_line, means)] if means else []
    for theirs, limit in _LOSS_LIMITS.items():
        if compared := list(standings(results, theirs)):
            losses = [
                f"  {x.grid:<12}{x.pass_name} {case:<41} {speed:.3f}"
                for x in compared
                for case, speed in x.speeds.items()
                if speed < limit
            ]
            lines += [f"more than {1 - limit:.0%} slower than {theirs}: {len(losses)}", *losses]
    return lines
