"""The README's chart of step time against table size, as SVG, from the committed results."""

import json
import math
from pathlib import Path

from .sizes import ONE_LINE
from .workloads import TOWER_SIZES

RESULTS = Path(__file__).with_name("results")
THREADS = 2
# Each line's label and colour, and its benchmark and contender.
_LINES = [
    ("torch", "#969696", "adamw, torch", "torch"),
    ("torch, fused=True", "#e6550d", "adamw, torch fused", "torch fused"),
    ("the one line", "#2171b5", "adamw, torch fused", ONE_LINE),
]
_LEFT, _BOTTOM, _TENFOLD_ROWS, _TENFOLD_TIME = 90, 330, 170, 72  # pixels
_TIMES = 1, 10, 100, 1_000, 10_000  # ms


def _text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "black") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def _x(rows: int) -> float:
    return _LEFT + _TENFOLD_ROWS * math.log10(rows / TOWER_SIZES[0].rows)


def _y(ms: float) -> float:
    return _BOTTOM - _TENFOLD_TIME * math.log10(ms)


def _line(label: str, colour: str, times: list[float]) -> list[str]:
    points = [(_x(size.rows), _y(ms)) for size, ms in zip(TOWER_SIZES, times, strict=True)]
    path, (right, height) = " ".join(f"{x:.0f},{y:.1f}" for x, y in points), points[-1]
    figure = f"{times[-1]:,.{int(times[-1] < 100)}f} ms"
    return [
        f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2.5"/>',
        *(f'<circle cx="{x:.0f}" cy="{y:.1f}" r="3.5" fill="{colour}"/>' for x, y in points),
        _text(right + 10, height + 4, f"{label}: {figure}", "start", colour),
    ]


def draw() -> str:
    records = json.loads((RESULTS / "sizes.json").read_text())["times"]
    us = {(x["benchmark"], x["workload"]): x["us"] for x in records if x["threads"] == THREADS}
    shapes, right = [], _x(TOWER_SIZES[-1].rows)
    for label, colour, benchmark, who in _LINES:
        times = [us[benchmark, size.name][who]["p50"] / 1000 for size in TOWER_SIZES]
        shapes += _line(label, colour, times)
    grid = "".join(f"M{_LEFT} {_y(ms):.0f}H{right:.0f}" for ms in _TIMES)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="800" height="{_BOTTOM + 48}" '
            'font-family="sans-serif" font-size="12">',
            f'<rect width="100%" height="100%" fill="white"/><path d="{grid}" stroke="#ddd"/>',
            _text(_LEFT, 22, "A whole training step with AdamW, on logarithmic scales", "start"),
            *shapes,
            *(_text(_LEFT - 12, _y(ms) + 4, f"{ms:,} ms", "end") for ms in _TIMES),
            *(_text(_x(size.rows), _BOTTOM + 18, f"{size.rows:,}") for size in TOWER_SIZES),
            _text((_LEFT + right) / 2, _BOTTOM + 38, "rows in the table"),
            "</svg>\n",
        ]
    )
