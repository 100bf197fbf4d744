"""Markdown tables from a suite's results."""

from collections.abc import Iterable
from statistics import geometric_mean
from typing import Any

from .suites import Suite, Target
from .workloads import LARGE

Results = dict[str, Any]


def _table(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    header = list(header)
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def _threads(results: Results) -> list[int]:
    return sorted({record["threads"] for record in results["times"]})


def _plural(threads: int) -> str:
    return f"{threads} thread{'s' * (threads > 1)}"


def _verdict(target: Target, results: Results, threads: int) -> str:
    names = [workload.name for workload in target.workloads]
    ratios = [
        (
            min(r["us"][peer]["p50"] for peer in target.peers) / r["us"][target.ours]["p50"],
            r["workload"],
        )
        for r in results["times"]
        if r["threads"] == threads and r["race"] in target.races and r["workload"] in names
    ]
    lowest, where = min(ratios)
    met = lowest >= (target.floor or 0)
    text = f"{lowest:.2f}×"
    if len(names) > 1:
        mean = geometric_mean(ratio for ratio, name in ratios if name in [w.name for w in LARGE])
        met &= mean >= (target.mean or 0)
        text = f"{mean:.2f}× (lowest {text}, {where})"
    return text if met else f"{text} **missed**"


def targets(suite: Suite, results: Results) -> str:
    def wanted(target: Target) -> str:
        bounds = {"mean": target.mean, "each": target.floor}
        return ", ".join(f"{kind} ≥ {bound:.3g}×" for kind, bound in bounds.items() if bound)

    threads = _threads(results)
    rows = (
        [t.title, wanted(t), *(_verdict(t, results, n) for n in threads)] for t in suite.targets
    )
    return _table(["speed-up", "target", *map(_plural, threads)], rows)


def times(results: Results) -> str:
    """Medians in µs, one row for each race and contender; a cell holds each thread count's."""
    cells: dict[tuple[str, str], dict[str, list[str]]] = {}
    for record in results["times"]:
        medians = {name: spread["p50"] for name, spread in record["us"].items()}
        gathers = [medians.pop(name) for name in list(medians) if name.startswith("gather")]
        shown = {name: f"{us:.1f}" if us < 100 else f"{us:.0f}" for name, us in medians.items()}
        if gathers:
            for name, us in {**medians, "gather only": min(gathers)}.items():
                shown[f"{name}, GB/s"] = f"{record['bytes_gathered'] / us / 1000:.1f}"
        for name, text in shown.items():
            row = cells.setdefault((record["race"], name), {})
            row.setdefault(record["workload"], []).append(text)
    workloads = list(dict.fromkeys(record["workload"] for record in results["times"]))
    rows = ([*key, *(" / ".join(row.get(w, [])) for w in workloads)] for key, row in cells.items())
    unit = f"µs on {' / '.join(map(str, _threads(results)))} threads"
    return _table([unit, "", *workloads], rows)


def ratios(results: Results) -> str:
    """torch's median over ours, one row for each workload; a cell holds each thread count's."""
    cells: dict[str, dict[str, list[str]]] = {}
    for record in results["times"]:
        ratio = record["us"]["torch"]["p50"] / record["us"]["fused_pool"]["p50"]
        text = f"**{ratio:.2f}**" if ratio < 0.995 else f"{ratio:.1f}"
        cells.setdefault(record["workload"], {}).setdefault(record["race"], []).append(text)
    races = list(dict.fromkeys(record["race"] for record in results["times"]))
    rows = ([name, *(" / ".join(row.get(r, [])) for r in races)] for name, row in cells.items())
    return _table([f"speed-up on {' / '.join(map(str, _threads(results)))} threads", *races], rows)


def _unit(title: str) -> str:
    return (
        "µs, " if "latency" in title else "" if "bytes" in title or "mapped" in title else "MiB, "
    )


def memory(results: Results) -> str:
    tables = []
    for title, figures in results["memory"].items():
        columns = list(next(iter(figures.values())))
        rows = ([name, *row.values()] for name, row in figures.items())
        tables.append(_table([f"{_unit(title)}{title}", *columns], rows))
    return "\n\n".join(tables)


def everything(suite: Suite, results: Results) -> str:
    machine = ", ".join(f"{key} {value}" for key, value in results["machine"].items())
    tables = [ratios(results)] if suite.as_ratios else [targets(suite, results), times(results)]
    return "\n\n".join(filter(None, [f"Measured with: {machine}.", *tables, memory(results)]))
