"""Markdown tables from a suite's results."""

from collections.abc import Callable, Iterable
from statistics import geometric_mean
from typing import Any

from .records import Bound, Scaling, Suite, Target
from .suites import OURS
from .workloads import LARGE

Results = dict[str, Any]


def table(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    header, rows = list(header), list(rows)
    if not rows:
        return ""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def thread_counts(results: Results) -> list[int]:
    return sorted({record["threads"] for record in results["times"]})


def plural(threads: int) -> str:
    return f"{threads} thread{'s' * (threads > 1)}"


def _all_threads(results: Results) -> str:
    *fewer, most = thread_counts(results)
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
        and target.ours in r["us"]
    ]


def speed_up(target: Target, results: Results, threads: int) -> float:
    """The geometric mean over the large workloads, or the lowest figure of a single workload."""
    ratios = _speed_ups(target, results, threads)
    large = [ratio for ratio, name in ratios if name in [w.name for w in LARGE]]
    large = large or [ratio for ratio, _ in ratios if target.mean]
    return geometric_mean(large) if large and len(target.workloads) > 1 else min(ratios)[0]


def _at(bound: Bound, threads: int) -> float:
    return bound.get(threads, 0) if isinstance(bound, dict) else bound or 0


def _wanted(**bounds: Bound) -> str:
    def text(bound: float | dict[int, float]) -> str:
        if not isinstance(bound, dict):
            return f"{bound:.3g}×"
        only = f" on {plural(*bound)}" if len(bound) == 1 else ""
        return " / ".join(map(text, bound.values())) + only

    return ", ".join(f"{kind} ≥ {text(bound)}" for kind, bound in bounds.items() if bound)


def _verdict(target: Target, results: Results, threads: int) -> str:
    if not (ratios := _speed_ups(target, results, threads)):
        return ""
    lowest, where = min(ratios)
    mean = speed_up(target, results, threads)
    text = f"{mean:.2f}×"
    if len(target.workloads) > 1:
        text += f" ({where})" if mean == lowest else f" (lowest {lowest:.2f}×, {where})"
    met = lowest >= _at(target.floor, threads) and mean >= _at(target.mean, threads)
    return text if met else f"{text} **missed**"


def _scaling_verdict(scaling: Scaling, results: Results, threads: int) -> str:
    medians = {
        (r["threads"], f"{r['workload']}, {r['benchmark']}, {name}"): spread["p50"]
        for r in results["times"]
        for name, spread in r["us"].items()
        if r["benchmark"] in scaling.benchmarks and name in scaling.contenders
    }
    ratios = [(us / medians[threads, where], where) for (n, where), us in medians.items() if n == 1]
    if threads == 1 or not ratios:
        return ""
    lowest, where = min(ratios)
    return f"lowest {lowest:.2f}× ({where})"


def targets(suite: Suite, results: Results) -> str:
    """Those that the results bear on."""
    threads = thread_counts(results)
    rows = [
        [t.title, _wanted(mean=t.mean, each=t.floor), *(_verdict(t, results, n) for n in threads)]
        for t in suite.targets
    ] + [[s.title, "", *(_scaling_verdict(s, results, n) for n in threads)] for s in suite.scalings]
    rows = [row for row in rows if any(row[2:])]
    return table(["speed-up", "target", *map(plural, threads)], rows)


def _by_workload(title: str, results: Results, figures: Callable[[Any], dict[str, str]]) -> str:
    """One row for each benchmark and name of a figure; a cell holds each thread count's."""
    cells: dict[tuple[str, str], dict[str, list[str]]] = {}
    for record in results["times"]:
        for name, text in figures(record).items():
            row = cells.setdefault((record["benchmark"], name), {})
            row.setdefault(record["workload"], []).append(text)
    workloads = list(dict.fromkeys(record["workload"] for record in results["times"]))
    rows = ([*key, *(" / ".join(row.get(w, [])) for w in workloads)] for key, row in cells.items())
    return table([f"{title} on {_all_threads(results)}", "", *workloads], rows) if cells else ""


def _medians(record: dict[str, Any]) -> dict[str, str]:
    medians = {name: spread["p50"] for name, spread in record["us"].items()}
    gathers = [medians.pop(name) for name in list(medians) if name.startswith("gather")]
    shown = {name: f"{us:.1f}" if us < 100 else f"{us:.0f}" for name, us in medians.items()}
    if gathers:
        for name, us in {**medians, "gather only": min(gathers)}.items():
            shown[f"{name}, GB/s"] = f"{record['bytes_gathered'] / us / 1000:.1f}"
    return shown


def _forward_passes(record: dict[str, Any]) -> dict[str, str]:
    us = record["us"]
    return {
        name: f"{us[name]['p50'] / us['forward']['p50']:.1f}" for name in OURS if "forward" in us
    }


def times(results: Results) -> list[str]:
    """Medians in µs, and our steps as multiples of their forward pass where that was timed."""
    return [
        _by_workload("step ÷ forward", results, _forward_passes),
        _by_workload("µs", results, _medians),
    ]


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
    return table([f"speed-up on {_all_threads(results)}", *benchmarks], rows)


def _unit(title: str) -> str:
    has_own = any(word in title for word in ("bytes", "mapped", " in ms", "calls"))
    return "µs, " if "latency" in title or "host time" in title else "" if has_own else "MiB, "


def memory(results: Results, with_times: bool) -> str:
    tables = []
    for title, figures in results["memory"].items():
        if with_times or not ("latency" in title or " in ms" in title):
            columns = list(next(iter(figures.values())))
            rows = ([name, *row.values()] for name, row in figures.items())
            tables.append(table([f"{_unit(title)}{title}", *columns], rows))
    return "\n\n".join(tables)


def machine(results: Results) -> str:
    facts = ", ".join(f"{key} {value}" for key, value in results["machine"].items())
    return f"Measured with: {facts}."


def summary(suite: Suite, results: Results, with_times: bool = False, said: str = "") -> str:
    """Speed-ups and memory, as the manual has them. The machine is left out if it is ``said``."""
    more = [ratios(results)] if suite.as_ratios else times(results) if with_times else []
    tables = [targets(suite, results), *more, memory(results, with_times)]
    return "\n\n".join(filter(None, [machine(results) * (machine(results) != said), *tables]))
