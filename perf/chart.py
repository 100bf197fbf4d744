"""The README's chart, as SVG, from the committed results."""

import json
import math
from html import escape
from pathlib import Path

from . import report
from .suites import SUITES

RESULTS = Path(__file__).with_name("results")
_COLOURS = {1: "#9ecae1", 2: "#2171b5"}  # by the number of threads
_LEFT, _TOP, _ROW, _DOUBLING = 350, 44, 36, 70  # pixels


def _text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def _bar(start: float, end: float, y: float, threads: int, label: str) -> str:
    place = f'x="{min(start, end):.1f}" y="{y}" width="{abs(end - start):.1f}" height="13"'
    return f'<rect {place} fill="{_COLOURS[threads]}"/>' + _text(max(start, end) + 5, y + 11, label)


def _x(speed_up: float) -> float:
    return _LEFT + _DOUBLING * math.log2(speed_up)


def draw() -> str:
    shapes = [_bar(110 * n + 240, 110 * n + 253, 12, n, report.plural(n)) for n in _COLOURS]
    y = _TOP
    for name in ("training", "operator", "serving"):
        results = json.loads((RESULTS / f"{name}.json").read_text())
        for target in SUITES[name].targets:
            if target.headline:
                shapes.append(_text(_LEFT - 24, y + 18, target.headline, "end"))
                for n in _COLOURS:
                    ratio = report.speed_up(target, results, n)
                    shapes.append(_bar(_LEFT, _x(ratio), y + 14 * (n - 1), n, f"{ratio:.1f}×"))
                y += _ROW
    ticks = [2**i for i in range(6)]
    lines = "".join(f"M{_x(tick):.0f} {_TOP - 6}V{y}" for tick in ticks)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{y + 44}" '
            'font-family="sans-serif" font-size="12">',
            f'<rect width="100%" height="100%" fill="white"/><path d="{lines}" stroke="#ddd"/>',
            *shapes,
            *(_text(_x(tick), y + 15, f"{tick}×", "middle") for tick in ticks),
            _text(_x(2**2.5), y + 34, "speed-up, on a logarithmic scale", "middle"),
            "</svg>\n",
        ]
    )
