"""What is measured, and the targets."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from . import distributed, gpu, hashed, memory, pooling, serving, sweep, training
from .timing import Benchmark
from .workloads import GPU_HISTORY, GPU_WIDE, HISTORY, LARGE, ONLINE, RAW, SKEWED, TABLES, Workload


@dataclass
class Target:
    """The fastest peer's time over ours, in the named benchmarks."""

    title: str
    benchmarks: list[str]
    workloads: list[Workload]
    mean: float | None = None  # geometric, over the large workloads if there are several
    floor: float | None = None  # for every benchmark and workload
    peers: tuple[str, ...] = ("torch",)
    ours: str = "fused_pool"
    headline: str = ""  # its label in the README's chart


@dataclass
class Suite:
    benchmarks: list[tuple[Callable[[Workload], Iterator[Benchmark]], list[Workload]]]
    memory: list[tuple[Callable[[Workload], Any], Workload]]
    targets: list[Target]
    as_ratios: bool = False  # a row of speed-ups for each workload, in place of its times
    pace: float = 1  # the share of --seconds that each of its benchmarks gets


_HALVES = [f"{mode} {dtype}" for mode in ("sum", "mean") for dtype in ("float16", "bfloat16")]
_FBGEMM = ("fbgemm", "fbgemm int32")
_TORCHREC = ("torchrec", "torchrec, every 10")
_SHARDINGS = ("torchrec table_wise", "torchrec column_wise")
_QUANTISED = ("torch", "torch int64", "fbgemm")
_UNEVEN = [*LARGE, SKEWED]


def _gpu_targets(dtype: str) -> list[Target]:
    forward, step, backward = ([f"{name} {dtype}"] for name in ("forward", "step", "backward"))
    wide, both = [GPU_WIDE], [GPU_WIDE, GPU_HISTORY]
    hot = ("all distinct",), "four distinct"
    return [
        Target(f"{dtype} forward, against a copy", forward, wide, None, 0.8, ("copy",)),
        Target(f"{dtype} forward, against torch", forward, both, None, 1.5),
        Target(f"{dtype} row-wise Adagrad, against torch's Adagrad", step, both, None, 3),
        Target(f"{dtype} backward, four ids against all distinct", backward, wide, None, 0.5, *hot),
    ]


SUITES = {
    "operator": Suite(
        benchmarks=[
            (pooling.forward, [*_UNEVEN, ONLINE]),
            (pooling.backward, [*_UNEVEN, ONLINE]),
            (pooling.ten_times_the_batch, [HISTORY]),
        ],
        memory=[(memory.backward_peaks, HISTORY)],
        targets=[
            Target(
                "forward sum, same tensor",
                ["sum"],
                _UNEVEN,
                1.2,
                1.0,
                headline="forward sum, against torch",
            ),
            Target(
                "forward mean, same tensor",
                ["mean"],
                _UNEVEN,
                1.2,
                1.0,
                headline="forward mean, against torch",
            ),
            Target("forward sum and mean, half types", _HALVES, _UNEVEN, floor=1.0),
            Target("forward sum, `fp.EmbeddingBag`'s own storage", ["module"], LARGE, 1.35),
            Target(
                "forward sum with `padding_idx`",
                ["padding"],
                LARGE,
                10,
                headline="forward sum with padding_idx, against torch",
            ),
            Target("forward max", ["max"], LARGE, 10, headline="forward max, against torch"),
            Target("forward and sparse backward", ["sparse backward"], LARGE, 8),
            Target("forward and dense backward", ["dense backward"], LARGE, 2),
            Target("`online`, one call", ["sum", "module", "module, training"], [ONLINE], floor=1),
        ],
    ),
    "training": Suite(
        benchmarks=[
            (training.steps, [*LARGE, ONLINE]),
            (training.accumulation, LARGE),
            (training.many_tables, [TABLES]),
            (training.ten_times_the_rows, [HISTORY]),
        ],
        memory=[(memory.training_peaks, HISTORY), (memory.long_run, HISTORY)],
        targets=[
            Target(
                "SGD, against FBGEMM",
                ["sgd"],
                LARGE,
                3,
                1.8,
                _FBGEMM,
                headline="SGD step, against FBGEMM",
            ),
            Target(
                "row-wise Adagrad, against FBGEMM",
                ["rowwise"],
                LARGE,
                5,
                3,
                _FBGEMM,
                headline="row-wise Adagrad step, against FBGEMM",
            ),
            Target(
                "Adam, against torch's `SparseAdam`",
                ["adam"],
                LARGE,
                10,
                headline="Adam step, against torch's SparseAdam",
            ),
            Target("`tables` forward, against FBGEMM", ["forward"], [TABLES], None, 2, _FBGEMM),
            Target(
                "`tables` row-wise Adagrad, against FBGEMM", ["rowwise"], [TABLES], None, 4, _FBGEMM
            ),
            Target(
                "`online` SGD, against the faster peer",
                ["sgd"],
                [ONLINE],
                None,
                1.2,
                ("torch", *_FBGEMM),
            ),
            Target(
                "four micro-batches, against four steps", ["four"], LARGE, 1 / 1.5, None, ("steps",)
            ),
            Target(
                "one table used twice, against two steps",
                ["twice"],
                LARGE,
                1 / 1.5,
                None,
                ("steps",),
            ),
            Target(
                "`history` with 10× the rows, against 1×",
                ["rows"],
                [HISTORY],
                None,
                1 / 1.5,
                ("1×",),
                "10×",
            ),
        ],
    ),
    "hashed": Suite(
        benchmarks=[(hashed.benchmarks, [RAW]), (hashed.eviction, [RAW])],
        memory=[(hashed.bytes_a_row, RAW)],
        targets=[
            Target("mapping, against TorchRec", ["map"], [RAW], None, 10, _TORCHREC),
            Target("a step, against a plain table's", ["step"], [RAW], None, 1 / 1.6, ("plain",)),
            *(
                Target(
                    f"{ids} ids, against random", ["patterns"], [RAW], None, 0.5, ("random",), ids
                )
                for ids in ("sequential", "multiples of 2³²")
            ),
        ],
    ),
    "distributed": Suite(
        benchmarks=[(distributed.steps, [HISTORY, TABLES])],
        memory=[(distributed.a_step_on_one_rank, HISTORY)],
        targets=[
            Target(f"`{w.name}`, against TorchRec", ["rowwise"], [w], None, 2, _SHARDINGS)
            for w in (HISTORY, TABLES)
        ],
    ),
    "serving": Suite(
        benchmarks=[(serving.forward, [*LARGE, ONLINE])],
        memory=[(serving.call_latency, ONLINE), (serving.mapped_table, ONLINE)],
        targets=[
            Target(
                "8-bit, against the faster peer",
                ["8-bit"],
                LARGE,
                1.2,
                None,
                _QUANTISED,
                headline="8-bit forward sum, against the faster of the two",
            ),
            Target("4-bit, against the faster peer", ["4-bit"], LARGE, 1.5, None, _QUANTISED),
        ],
    ),
    "sweep": Suite(
        benchmarks=[(sweep.benchmarks, sweep.CELLS)],
        memory=[],
        targets=[],
        as_ratios=True,
        pace=0.15,
    ),
    "gpu": Suite(
        benchmarks=[(gpu.benchmarks, [GPU_WIDE, GPU_HISTORY])],
        memory=[],
        targets=[target for dtype in gpu.DTYPES for target in _gpu_targets(dtype)],
    ),
}
