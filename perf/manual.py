"""The manual's tables and the README's chart, from the committed results."""

import json
import re
from pathlib import Path

from . import chart, report
from .suites import SUITES

FOLDER = Path(__file__).parent.parent / "docs"

# The first table's rows by suite: a target's title, what it measures, and its peer.
_OVERVIEW = {
    "sizes": [
        (
            f"one line, {rows} rows, against {peer}",
            f"the one line, in a model with {rows} rows",
            name,
        )
        for rows in ("1M", "10M")
        for peer, name in (
            ("torch's default AdamW", "torch's default AdamW"),
            ("`fused=True`", "torch's fused AdamW"),
        )
    ],
    "models": [
        (
            "one line, `weight[ids]` and an L2 term",
            "the one line, with 1M rows and an L2 term",
            "torch's default Adam",
        ),
        ("one line, `softmax`", "the one line, with a full softmax", "torch's default Adam"),
        ("one line, `small towers`", "the one line, with 10,000 rows", "torch's default Adam"),
        (
            "`dlrm` on embeddings, both lines",
            "our modules and SGD, with 26 small tables called one by one",
            "torch's SGD",
        ),
    ],
    "operator": [
        ("forward sum, same tensor", "a forward sum", "torch"),
        ("forward sum with `padding_idx`", "a forward sum with `padding_idx`", "torch"),
    ],
    "mkl": [("forward, against `native`", 'a forward sum with `backend="mkl"`', "our default")],
    "sweep": [("the lowest sum", "a forward sum, in the worst of many shapes", "torch")],
    "training": [
        ("SGD, against FBGEMM", "a sparse SGD step", "FBGEMM"),
        ("`many` SGD, against FBGEMM", "a sparse SGD step of 260 small tables", "FBGEMM"),
    ],
    "hashed": [
        ("a step, against a plain table's", "a step with raw ids and eviction", "our plain table")
    ],
    "distributed": [
        (
            "`towers` with the one line, against DDP with Adam",
            "a two-tower step with the one line, on two ranks",
            "DDP with Adam",
        ),
        ("`history`, against TorchRec", "a sharded step on two ranks", "TorchRec"),
    ],
    "serving": [
        (
            "8-bit, against the faster peer",
            "a forward sum of 8-bit rows",
            "torch or FBGEMM, whichever is faster",
        ),
        (
            "8-bit scores for 256 users, against float32",
            "256 users' scores for 1M items of 8 bits",
            "torch's float32 product",
        ),
    ],
}


def _overview(all_results: dict[str, report.Results]) -> str:
    """Each row's speed-up on the most threads, from the largest gain down."""
    figures = []
    for name, rows in _OVERVIEW.items():
        results = all_results[name]
        for title, what, peer in rows:
            (target,) = (x for x in SUITES[name].targets if x.title == title)
            ratio = report.speed_up(target, results, max(report.thread_counts(results)))
            figures.append((ratio, what, peer, name))
    lines = (
        [what, peer, f"{ratio:.1f}×" if ratio >= 1 else f"**{ratio:.2f}×**", f"`{name}`"]
        for ratio, what, peer, name in sorted(figures, reverse=True)
    )
    return report.table(["what", "against", "speed-up", "suite"], lines)


def _tables() -> dict[str, str]:
    results = {x.stem: json.loads(x.read_text()) for x in chart.RESULTS.glob("*.json")}
    machine = report.machine(results["sizes"])  # any suite from another one names its own
    tables = {
        name: report.summary(SUITES[name], own, said=machine) for name, own in results.items()
    }
    tables |= {"overview": _overview(results), "machine": machine}
    return dict.fromkeys(SUITES, "Not measured yet.") | tables


def files() -> dict[Path, str]:
    """What each should hold. Tables stand between ``<!-- name -->`` and ``<!-- end -->``."""
    tables, block = _tables(), re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)

    def filled(old: re.Match[str]) -> str:
        return f"<!-- {old[1]} -->\n{tables[old[1]]}\n<!-- end -->"

    pages = {x: block.sub(filled, x.read_text(encoding="utf-8")) for x in FOLDER.glob("*.md")}
    return pages | {FOLDER / "speed.svg": chart.draw()}


def write() -> None:
    for path, text in files().items():
        path.write_text(text, encoding="utf-8")
