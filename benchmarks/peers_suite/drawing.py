"""The chart: a bar for each grid's geometric mean, and a dot for each of its shapes."""

import itertools
import math
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

from peers_suite.results import Result
from peers_suite.standings import PEER_TITLES, Standing, headlines

_WIDTH, _LEFT, _RIGHT, _TOP, _ROW, _GAP = 800, 300, 720, 72, 22, 14
_GRID_TITLES = {
    "odd": "Odd shapes",
    "varlen": "Packed sequences",
    "variants": "Masks and scores",
    "decode": "Decoding",
    "fp8": "fp8, against bf16",
    "peaked": "Peaked scores",
    "activations": "Trained activations",
    "cpu": "CPU",
}
_PASS_TITLES = {"fwd": "forward", "bwd": "backward", "det": "deterministic"}
# Light and dark. The chart brings its own paper, so it is legible on a page of either kind.
_COLOURS = {
    "paper": ("#ffffff", "#0d1117"),
    "ink": ("#1f2328", "#e6edf3"),
    "faint": ("#59636e", "#9da7b3"),
    "rule": ("#d8dee4", "#30363d"),
    "fwd": ("#7db7f5", "#2a6cc2"),
    "bwd": ("#f5b26b", "#b0601a"),
    "det": ("#f9d9b5", "#75471f"),
}


def _shape(tag: str, colour: str, text: str = "", **attributes: float | str) -> str:
    listed = " ".join(
        f'{name.replace("_", "-")}="{round(value, 1) if isinstance(value, float) else value}"'
        for name, value in attributes.items()
    )
    return f'<{tag} class="{colour}" fill="{_COLOURS[colour][0]}" {listed}>{escape(text)}</{tag}>'


def _label(colour: str, text: str, x: float, y: float, **attributes: float | str) -> str:
    return _shape("text", colour, text, x=x, y=y, **attributes)


def _row(standing: Standing, y: int, unit: float) -> list[str]:
    mean = f"{standing.mean:.2f}\N{MULTIPLICATION SIGN}{'*' * bool(standing.missing)}"
    return [
        _label("faint", _PASS_TITLES[standing.pass_name], _LEFT - 10, y + 15, text_anchor="end"),
        _shape("rect", standing.pass_name, x=_LEFT, y=y + 2, width=standing.mean * unit, height=18),
        *(
            _shape("circle", "ink", cx=_LEFT + speed * unit, cy=y + 11, r=2.3, opacity="0.75")
            for speed in standing.speeds.values()
        ),
        _label("ink", mean, _WIDTH - 20, y + 15, text_anchor="end", font_weight="bold"),
    ]


def _axis(bottom: int, most: float, step: float, unit: float) -> list[str]:
    parts = []
    for speed in (i * step for i in range(round(most / step) + 1)):
        x, tick = _LEFT + speed * unit, f"{speed:g}\N{MULTIPLICATION SIGN}"
        parts.append(_shape("rect", "rule", x=x - 0.5, y=_TOP, width=1, height=bottom - _TOP))
        parts.append(_label("faint", tick, x, bottom + 16, text_anchor="middle"))
    return parts


def chart(rows: Sequence[Standing], machine: str) -> str:
    fastest = max(1, *(speed for row in rows for speed in row.speeds.values()))
    step = 0.5 * math.ceil(fastest / 4)
    most = math.ceil(fastest / step) * step
    unit, y, bars = (_RIGHT - _LEFT) / most, _TOP + 4, []
    for (grid, peer), group in itertools.groupby(rows, key=lambda row: (row.grid, row.theirs)):
        title, start = _GRID_TITLES.get(grid, grid.capitalize()), y
        bars.append(_label("ink", title, 20, y + 15, font_weight="bold"))
        bars.append(_label("faint", f"over {PEER_TITLES[peer]}", 20, y + 32, font_size=12))
        for standing in group:
            bars += _row(standing, y, unit)
            y += _ROW
        y = max(y, start + 34) + _GAP
    bottom, height = y - _GAP, y + 22
    note = "Bars are geometric means, dots are single shapes, and the line is the peer's speed."
    note += " *Lacks some shapes." * any(row.missing for row in rows)
    dark = "".join(f".{name}{{fill:{pair[1]}}}" for name, pair in _COLOURS.items())
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" '
            f'width="{_WIDTH}" height="{height}" font-size="13" '
            'font-family="Helvetica, Arial, sans-serif">',
            f"<style>@media (prefers-color-scheme: dark){{{dark}}}</style>",
            _shape("rect", "paper", width=_WIDTH, height=height, rx=8),
            _label("ink", f"flashjit's speed on {machine}", 20, 30, font_size=17, font_weight=700),
            _label("faint", note, 20, 51),
            *_axis(bottom, most, step, unit),
            *bars,
            _shape("rect", "ink", x=_LEFT + unit - 0.5, y=_TOP, width=1, height=bottom - _TOP),
            "</svg>\n",
        ]
    )


def write_chart(path: Path, results: Sequence[Result], headers: Sequence[dict[str, Any]]) -> None:
    if not (rows := headlines(results)):
        raise SystemExit("nothing to draw: no case has a good result of both flashjit and a peer")
    machines = dict.fromkeys(str(header.get("gpu", "the CPU")) for header in headers)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(chart(rows, " and ".join(machines)), encoding="utf-8")
