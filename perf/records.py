"""What a suite and its targets are. `suites` lists them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from .timing import Benchmark
from .workloads import Workload

Bound = float | dict[int, float] | None  # one for all thread counts, or for each that has one


@dataclass
class Target:
    """The fastest peer's time over ours, in the named benchmarks."""

    title: str
    benchmarks: list[str]
    workloads: list[Workload]
    mean: Bound = None  # geometric, over the large workloads if there are any
    floor: Bound = None  # for every benchmark and workload
    peers: tuple[str, ...] = ("torch",)
    ours: str = "fused_pool"


@dataclass
class Scaling:
    """The lowest of these contenders' time on one thread over their time on more."""

    title: str
    benchmarks: list[str]
    contenders: tuple[str, ...]


@dataclass
class Suite:
    benchmarks: list[tuple[Callable[[Workload], Iterator[Benchmark]], list[Workload]]]
    memory: list[tuple[Callable[[Workload], Any], Workload]]
    targets: list[Target]
    as_ratios: bool = False  # a row of speed-ups for each workload, in place of its times
    pace: float = 1  # the share of --seconds that each of its benchmarks gets
    scalings: list[Scaling] = field(default_factory=list)

    def part(self, functions: list[str] | None, workloads: list[str] | None) -> "Suite":
        """Only the functions and workloads of these names. None stands for all."""

        def wanted(function: Callable[..., Any], workload: Workload) -> bool:
            choices = (function.__name__, functions), (workload.name, workloads)
            return all(names is None or name in names for name, names in choices)

        benchmarks = [(f, [w]) for f, own in self.benchmarks for w in own if wanted(f, w)]
        return replace(self, benchmarks=benchmarks, memory=[x for x in self.memory if wanted(*x)])
