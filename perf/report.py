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


def plural(threads: int) -> str:
    return f"{threads} thread{'s' * (threads > 1)}"


def _all_threads(results: Results) -> str:
    *fewer, most = _threads(results)
    return " / ".join([*map(str, fewer), plural(most)])


def _speed_ups(target: Target, results: Results, threads: int) -> list[tuple[float, str]]:
    names = [workload.name for workload in target.workloads]
    return [
        (
            min(r["us"][peer]["p50"] for peer in target.peers) / r["us"][target.ours]["p50"],
            r["workload"],
        )
        for r in results["times"]
        if r["threads"] == threads
        and r["benchmark"] in target.benchmarks
        and r["workload"] in names
    ]


def speed_up(target: Target, results: Results, threads: int) -> float:
    """The geometric mean over the large workloads, or the lowest figure of a single workload."""
    ratios = _speed_ups(target, results, threads)
    if len(target.workloads) == 1:
        return min(ratios)[0]
    return geometric_mean(ratio for ratio, name in ratios if name in [w.name for w in LARGE])


def _verdict(target: Target, results: Results, threads: int) -> str:
    lowest, where = min(_speed_ups(target, results, threads))
    mean = speed_up(target, results, threads)
    text = f"{mean:.2f}×" + f" (lowest {lowest:.2f}×, {where})" * (len(target.workloads) > 1)
    met = lowest >= (target.floor or 0) and mean >= (target.mean or 0)
    return text if met else f"{text} **missed**"


def targets(suite: Suite, results: Results) -> str:
    def wanted(target: Target) -> str:
        bounds = {"mean": target.mean, "each": target.floor}
        return ", ".join(f"{kind} ≥ {bound:.3g}×" for kind, bound in bounds.items() if bound)

    threads = _threads(results)
    rows = (
        [t.title, wanted(t), *(_verdict(t, results, n) for n in threads)] for t in suite.targets
    )
    return _table(["speed-up", "target", *map(plural, threads)], rows)


def times(results: Results) -> str:
    """Medians in µs, one row for each benchmark and contender; a cell holds each thread count's."""
    cells: dict[tuple[str, str], dict[str, list[str]]] = {}
    for record in results["times"]:
        medians = {name: spread["p50"] for name, spread in record["us"].items()}
        gathers = [medians.pop(name) for name in list(medians) if name.startswith("gather")]
        shown = {name: f"{us:.1f}" if us < 100 else f"{us:.0f}" for name, us in medians.items()}
        if gathers:
            for name, us in {**medians, "gather only": min(gathers)}.items():
                shown[f"{name}, GB/s"] = f"{record['bytes_gathered'] / us / 1000:.1f}"
        for name, text in shown.items():
            row = cells.setdefault((record["benchmark"], name), {})
            row.setdefault(record["workload"], []).append(text)
    workloads = list(dict.fromkeys(record["workload"] for record in results["times"]))
    rows = ([*key, *(" / ".join(row.get(w, [])) for w in workloads)] for key, row in cells.items())
    return _table([f"µs on {_all_threads(results)}", "", *workloads], rows)


def ratios(results: Results) -> str:
    """torch's median over ours, one row for each workload; a cell holds each thread count's."""
    cells: dict[str, dict[str, list[str]]] = {}
    for record in results["times"]:
        ratio = record["us"]["torch"]["p50"] / record["us"]["fused_pool"]["p50"]
        text = f"**{ratio:.2f}**" if ratio < 0.995 else f"{ratio:.1f}"
        cells.setdefault(record["workload"], {}).setdefault(record["benchmark"], []).append(text)
    benchmarks = list(dict.fromkeys(record["benchmark"] for record in results["times"]))
    rows = (
        [name, *(" / ".join(row.get(r, [])) for r in benchmarks)] for name, row in cells.items()
    )
    return _table([f"speed-up on {_all_threads(results)}", *benchmarks], rows)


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
