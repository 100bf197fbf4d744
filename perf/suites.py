"""What is measured, and the targets. A row that has no bound is only a published figure."""

from typing import Any

from . import (
    accumulation,
    columns,
    distributed,
    gpu,
    hashed,
    host,
    memory,
    mkl,
    models,
    pooling,
    serving,
    sizes,
    sweep,
    sync,
    training,
)
from .records import Scaling, Suite, Target
from .training import FBGEMM
from .workloads import (
    CATALOGUE,
    DEEP_FM,
    DLRM,
    GPU_HISTORY,
    GPU_SMALL,
    GPU_TOWERS,
    GPU_WIDE,
    HISTORY,
    LARGE,
    LARGE_TOWERS,
    MANY,
    ONLINE,
    RAW,
    SKEWED,
    SMALL_TOWERS,
    SOFTMAX,
    TABLES,
    TINY_TOWERS,
    TOWER_SIZES,
    TOWERS,
    USUAL,
    Workload,
)

_HALVES = [f"{mode} {dtype}" for mode in ("sum", "mean") for dtype in ("float16", "bfloat16")]
_TORCHREC = ("torchrec", "torchrec, every 10")
_SHARDINGS = ("torchrec table_wise", "torchrec column_wise")
_QUANTISED = ("torch", "torch int64", "fbgemm")
_UNEVEN = [*LARGE, SKEWED]
_BUT_WIDE = LARGE[1:]  # 400 batches of `wide` would add minutes
OURS = ("deferred", "fused_pool")
_STEPS = ["sgd", "rowwise", "adam", "dense adam", "dense adamw", "twice", "four", "four hundred"]


def _deferred(
    title: str, benchmark: str, workloads: list[Workload], peers: tuple[str, ...], **more: Any
) -> Target:
    return Target(title, [benchmark], workloads, peers=peers, ours="deferred", **more)


def _step_targets() -> list[Target]:
    return [
        _deferred("SGD, against FBGEMM", "sgd", LARGE, FBGEMM, mean={1: 1.9}),
        Target("the same without `defer`", ["sgd"], LARGE, {1: 1.9}, None, FBGEMM),
        _deferred("row-wise Adagrad, against FBGEMM", "rowwise", LARGE, FBGEMM),
        Target("the same without `defer`", ["rowwise"], LARGE, peers=FBGEMM),
        _deferred("Adam, against torch's `SparseAdam`", "adam", LARGE, ("torch",), mean={2: 10}),
        Target("`tables` forward, against FBGEMM", ["forward"], [TABLES], None, {2: 2}, FBGEMM),
        _deferred("`tables` row-wise Adagrad, against FBGEMM", "rowwise", [TABLES], FBGEMM),
        _deferred("`many` SGD, against FBGEMM", "sgd", [MANY], FBGEMM),
        _deferred("SGD, against torch's sparse SGD", "sgd", LARGE, ("torch",)),
        _deferred(
            "`online` SGD, against the faster peer", "sgd", [ONLINE], ("torch", *FBGEMM), floor=1.2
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
        _deferred("SGD beside a busy process, against FBGEMM", "busy", [HISTORY], FBGEMM),
    ]


def _dense_targets() -> list[Target]:
    usual, default, fused = [USUAL], ("torch",), ("torch fused",)
    return [
        _deferred(
            "dense Adam, against torch's default", "dense adam", usual, default, floor={2: 12}
        ),
        _deferred("the same against `fused=True`", "dense adam", usual, fused, floor={2: 4}),
        Target(
            "dense Adam without `defer`, against `fused=True`", ["dense adam"], usual, peers=fused
        ),
        _deferred(
            "dense AdamW, against torch's default", "dense adamw", usual, default, floor={2: 12}
        ),
        _deferred("the same against `fused=True`", "dense adamw", usual, fused, floor={2: 4}),
        Target(
            "dense Adam after 1,000 steps, against early on",
            ["aged"],
            usual,
            peers=("early",),
            ours="late",
        ),
    ]


def _accumulation_targets() -> list[Target]:
    plain, deferred = ("steps",), ("deferred steps",)
    return [
        _deferred("one table used twice, against two steps", "twice", LARGE, plain, mean=1 / 1.5),
        Target("4 micro-batches without `defer`, against 4 steps", ["four"], LARGE, peers=plain),
        _deferred("4 micro-batches, against 4 steps", "four", LARGE, plain, mean=1),
        _deferred("the same against deferred steps", "four", LARGE, deferred),
        _deferred("400 micro-batches, against 400 steps", "four hundred", _BUT_WIDE, plain),
        _deferred("the same against deferred steps", "four hundred", _BUT_WIDE, deferred),
    ]


def _one_line(what: str, names: list[str], own: list[Workload], **more: Any) -> Target:
    return Target(f"one line, {what}", names, own, ours="one line", **more)


def _model_targets() -> list[Target]:
    both, default, fused = [TOWERS, DEEP_FM], ("torch",), ("torch fused",)
    return [
        _one_line("against torch's default Adam", ["adam"], both, mean={2: 10.7}),
        _one_line("against `fused=True`", ["adam"], both, peers=fused, mean={2: 4}),
        _one_line("against the two lines", ["adam"], both, peers=("deferred",)),
        _one_line("`weight[ids]` and `F.embedding`", ["indexed"], [TOWERS], floor={2: 10}),
        _one_line("coupled `weight_decay`", ["coupled"], [TOWERS]),
        _one_line("that against `fused=True`", ["coupled"], [TOWERS], peers=fused),
        _one_line("`weight[ids]` and an L2 term", ["l2"], [TOWERS], floor={2: 6}),
        _one_line("the same against `fused=True`", ["l2"], [TOWERS], peers=fused),
        *(
            _one_line(f"`{x.name}`", ["adam"], [x], floor={2: 0.95})
            for x in (SMALL_TOWERS, TINY_TOWERS, SOFTMAX)
        ),
        _one_line("`dlrm`", ["sgd, bags", "sgd, embeddings"], [DLRM], floor={2: 0.95}),
        _deferred("two lines, against torch's default Adam", "adam", both, default, mean={2: 10}),
        _deferred("the same against `fused=True`", "adam", both, fused, mean={2: 4}),
        _deferred("`small towers`, against the faster", "adam", [SMALL_TOWERS], default + fused),
        *(
            Target(f"`dlrm` on {kind}, {how}", [f"sgd, {kind}"], [DLRM], floor=floor, ours=ours)
            for kind in ("bags", "embeddings")
            for how, floor, ours in (
                ("`convert` alone", None, "converted"),
                ("both lines", 1.0 if kind == "embeddings" else None, "deferred"),
            )
        ),
    ]


def _size_targets() -> list[Target]:
    def against(peer: str, what: str, own: list[Workload], **bounds: Any) -> Target:
        return _one_line(what, [f"adamw, {peer}"], own, peers=(peer,), **bounds)

    def flat(title: str, name: str, peer: str, ours: str) -> Target:
        return Target(title, [name], [TOWERS], None, {2: 1 / 1.3}, (peer,), ours)

    both = [TOWERS, DEEP_FM]
    return [
        against("torch", "1M rows, against torch's default AdamW", both, mean={2: 22}),
        against("torch fused", "1M rows, against `fused=True`", both, mean={2: 8}),
        against("torch", "10M rows, against torch's default AdamW", [LARGE_TOWERS]),
        against("torch fused", "10M rows, against `fused=True`", [LARGE_TOWERS], floor={2: 80}),
        against("lazy", "1M rows, against our lazy AdamW", both, mean={2: 1 / 1.4}),
        flat("10× the rows, against 1×", "rows", "1×", "10×"),
        flat("step 10,000, against step 100", "steps", "early", "late"),
        flat("after an epoch with a forked worker, against none", "fork", "unforked", "forked"),
    ]


def _sync_targets() -> list[Target]:
    def both(title: str, name: str, floor: float | None, peer: str, ours: str) -> list[Target]:
        return [
            Target(f"{kind}: {title}", [f"{kind} {name}"], [HISTORY], None, floor, (peer,), ours)
            for kind in sync.KINDS
        ]

    steps = [f"{kind} {name}" for kind in sync.KINDS for name in ("step", "deferred step")]
    return [
        *both("publishing and applying, against all rows", "refresh", 30, "all", "float"),
        *both("the same with `bits=8`", "refresh", 30, "all", "packed"),
        *both("10× the capacity, against 1×", "capacity", 0.5, "1×", "10×"),
        *both("the first call, against the usual", "call", 1 / 3, "usual", "first"),
        *both("the same with 8 bags", "small call", None, "usual", "first"),
        *both("the same against an idle server's", "small call", None, "after 3 ms idle", "first"),
        Target("the slowest tracked step", steps, [HISTORY], None, 1 / 1.05, ("bare",), "tracked"),
    ]


def _ranking_targets() -> list[Target]:
    return [
        Target(
            f"{bits}-bit scores for {users} user{'s' * (users > 1)}, against float32",
            [f"{bits}-bit scores, {users}"],
            [CATALOGUE],
            floor=1 if bits == 8 and users != 16 else None,
            peers=("torch", "torch, transposed"),
        )
        for bits in (8, 4)
        for users in (1, 16, 256)
    ]


def _mkl_targets() -> list[Target]:
    def forward(title: str, peers: tuple[str, ...], **more: Any) -> Target:
        return Target(title, ["sum"], _UNEVEN, peers=peers, ours="mkl", **more)

    def both(title: str, peer: str) -> Target:
        return Target(title, ["sparse backward"], LARGE, peers=(peer,), ours="mkl")

    return [
        forward("forward, against MKL's bare product", mkl.BARE, floor=1 / 1.25),
        Target("the same for `online`", ["sum"], [ONLINE], peers=mkl.BARE, ours="mkl"),
        forward("forward, against the unmerged product", ("bare, unmerged",)),
        forward("forward, against torch", ("torch",)),
        forward("forward, against `native`", ("native",)),
        both("forward and sparse backward, against torch", "torch"),
        both("the same against `native`", "native"),
    ]


def _gpu_targets(dtype: str) -> list[Target]:
    forward, step, backward = ([f"{name} {dtype}"] for name in ("forward", "step", "backward"))
    wide, both = [GPU_WIDE], [GPU_WIDE, GPU_HISTORY]
    of_copy, of_step = (0.8, 4) if dtype == "float32" else (None, None)
    hot = ("all distinct",), "four distinct"
    return [
        Target(f"{dtype} forward, against a copy", forward, wide, None, of_copy, ("copy",)),
        Target(f"{dtype} forward, against torch", forward, both, None, 1.5),
        Target(f"{dtype} `cusparse` forward, against torch", forward, both, ours="cusparse"),
        Target(f"{dtype} row-wise Adagrad, against torch's Adagrad", step, both, None, of_step),
        Target(f"{dtype}, the same at 4,096 bags", step, [GPU_SMALL], None, 1),
        Target(f"{dtype} small forward, against torch", forward, [GPU_SMALL, ONLINE], None, 1),
        Target(f"{dtype} backward, four ids against all distinct", backward, wide, None, 0.5, *hot),
    ]


SUITES = {
    "models": Suite(
        benchmarks=[
            (models.towers, [TOWERS, SMALL_TOWERS, TINY_TOWERS]),
            (models.indexed_towers, [TOWERS]),
            (models.coupled_decay, [TOWERS]),
            (models.softmax, [SOFTMAX]),
            (models.factorisation, [DEEP_FM]),
            (models.dlrm, [DLRM]),
        ],
        memory=[],
        targets=_model_targets(),
        pace=5,
    ),
    "sizes": Suite(
        benchmarks=[
            (sizes.adamw, [*TOWER_SIZES, DEEP_FM]),
            (sizes.lazy_adamw, [TOWERS, DEEP_FM]),
            (sizes.ten_times_the_rows, [TOWERS]),
            (sizes.ten_thousand_steps, [TOWERS]),
            (sizes.after_a_fork, [TOWERS]),
        ],
        memory=[],
        targets=_size_targets(),
        pace=5,
    ),
    "columns": Suite(
        benchmarks=[(columns.arrow, [*LARGE, ONLINE])],
        memory=[],
        targets=[
            Target(f"{what}, against tensors", [name], own, None, floor, ("tensors",), "arrow")
            for name in ("forward", "step")
            for what, own, floor in ((name, LARGE, 1 / 1.2), (f"`online` {name}", [ONLINE], None))
        ],
    ),
    "operator": Suite(
        benchmarks=[
            (pooling.forward, [*_UNEVEN, ONLINE]),
            (pooling.backward, [*_UNEVEN, ONLINE]),
            (pooling.ten_times_the_batch, [HISTORY]),
        ],
        memory=[(memory.backward_peaks, HISTORY)],
        targets=[
            Target("forward sum, same tensor", ["sum"], _UNEVEN, 1.2, 1.0),
            Target("forward mean, same tensor", ["mean"], _UNEVEN, 1.2, 1.0),
            Target("forward sum and mean, half types", _HALVES, _UNEVEN),
            Target("forward sum, `fp.EmbeddingBag`'s own storage", ["module"], LARGE, 1.35),
            Target(
                "forward sum, converted `wide` and `history`", ["converted"], LARGE[:2], floor=1.2
            ),
            Target("forward sum with `padding_idx`", ["padding"], LARGE, 10),
            Target("forward max", ["max"], LARGE, 10),
            Target("forward and sparse backward", ["sparse backward"], LARGE),
            Target("forward and dense backward", ["dense backward"], LARGE, 2),
            *(
                Target(
                    f"{name}: 10× the batch, against 1×",
                    [f"batch size, {name}"],
                    [HISTORY],
                    peers=("1×",),
                    ours="10×",
                )
                for name in ("forward", "sparse backward")
            ),
            Target("`online`, one call", ["sum", "module", "module, training"], [ONLINE]),
        ],
    ),
    "mkl": Suite(
        benchmarks=[(mkl.forward, [*_UNEVEN, ONLINE]), (mkl.backward, LARGE)],
        memory=[],
        targets=_mkl_targets(),
    ),
    "training": Suite(
        benchmarks=[
            (training.sgd, [*LARGE, ONLINE, MANY]),
            (training.rowwise, [*LARGE, ONLINE, TABLES]),
            (training.adam, [*LARGE, ONLINE]),
            (training.forward, [TABLES]),
            (training.rows, [HISTORY]),
            (training.busy, [HISTORY]),
            (training.dense_adam, [USUAL]),
            (training.dense_adamw, [USUAL]),
            (training.aged, [USUAL]),
            (accumulation.twice, LARGE),
            (accumulation.four, LARGE),
            (accumulation.four_hundred, _BUT_WIDE),
        ],
        memory=[
            (memory.training_peaks, HISTORY),
            (memory.long_run, HISTORY),
            (training.python_calls, ONLINE),
        ],
        targets=[*_step_targets(), *_dense_targets(), *_accumulation_targets()],
        scalings=[
            Scaling("our steps, against one thread", _STEPS, OURS),
            Scaling("the same beside a busy process", ["busy"], OURS),
        ],
    ),
    "hashed": Suite(
        benchmarks=[
            (hashed.benchmarks, [RAW]),
            (hashed.small_calls, [ONLINE]),
            (hashed.eviction, [RAW]),
        ],
        memory=[(hashed.bytes_a_row, RAW)],
        targets=[
            Target("mapping, against TorchRec", ["map"], [RAW], None, 10, _TORCHREC),
            Target("a step, against a plain table's", ["step"], [RAW], peers=("plain",)),
            *(
                Target(
                    f"a small {x} call, likewise", [f"{x} call"], [ONLINE], None, 0.5, ("plain",)
                )
                for x in ("training", "serving", "quantised")
            ),
            Target("a small call that evicts", ["evicting call"], [ONLINE], peers=("plain",)),
            Target(
                "evicting with 10× the capacity, against 1×",
                ["capacity"],
                [RAW],
                peers=("1×",),
                ours="10×",
            ),
            *(
                Target(
                    f"{ids} ids, against random", ["patterns"], [RAW], None, 0.5, ("random",), ids
                )
                for ids in ("sequential", "multiples of 2³²")
            ),
        ],
    ),
    "distributed": Suite(
        benchmarks=[
            (distributed.in_ddp, [TOWERS]),
            (distributed.steps, [HISTORY, TABLES]),
            (distributed.alone, [TABLES]),
        ],
        memory=[
            (distributed.a_step_on_one_rank, HISTORY),
            (distributed.counted_for_a_billion_rows, HISTORY),
            (distributed.load_in_ms, MANY),
        ],
        targets=[
            Target(
                "`towers` with the one line, against DDP with Adam",
                ["ddp"],
                [TOWERS],
                None,
                10,
                ours="one line",
            ),
            Target(
                "`towers` with the one line, against DDP with `fused=True`",
                ["ddp"],
                [TOWERS],
                peers=("torch fused",),
                ours="one line",
            ),
            *(
                Target(f"`{w.name}`, against TorchRec", ["rowwise"], [w], None, 1.8, _SHARDINGS)
                for w in (HISTORY, TABLES)
            ),
            Target(
                "`tables` on one rank, against unsharded",
                ["one rank"],
                [TABLES],
                None,
                0.5,
                ("unsharded",),
            ),
        ],
    ),
    "serving": Suite(
        benchmarks=[(serving.forward, [*LARGE, ONLINE]), (serving.ranking, [CATALOGUE])],
        memory=[(serving.call_latency, ONLINE), (serving.mapped_table, ONLINE)],
        targets=[
            Target("8-bit, against the faster peer", ["8-bit"], LARGE, 1.2, None, _QUANTISED),
            Target("4-bit, against the faster peer", ["4-bit"], LARGE, 1.5, None, _QUANTISED),
            Target("`online`, against torch's operator", ["8-bit", "4-bit"], [ONLINE]),
            Target(
                "the same against its module", ["8-bit", "4-bit"], [ONLINE], peers=("torch module",)
            ),
            *_ranking_targets(),
        ],
    ),
    "sync": Suite(
        benchmarks=[(x, [HISTORY]) for x in (sync.refresh, sync.capacity, sync.step)],
        memory=[(sync.bytes_sent, HISTORY)],
        targets=_sync_targets(),
        pace=20,
    ),
    "sweep": Suite(
        benchmarks=[(sweep.benchmarks, sweep.CELLS)],
        memory=[],
        targets=[
            *(Target(f"the lowest {name}", [name], sweep.CELLS) for name in ("sum", "weighted")),
            *(
                Target(f"the lowest {name}", [name], sweep.CELLS, floor=0.95)
                for name in ("mean", "max", "dense backward", "sparse SGD step")
            ),
        ],
        as_ratios=True,
        pace=0.15,
    ),
    "host": Suite(benchmarks=[], memory=[(host.host_time, ONLINE)], targets=[]),
    "gpu": Suite(
        benchmarks=[
            (gpu.benchmarks, [GPU_WIDE, GPU_HISTORY, GPU_SMALL, ONLINE]),
            (gpu.towers, [GPU_TOWERS]),
        ],
        memory=[],
        targets=[
            *(target for dtype in gpu.DTYPES for target in _gpu_targets(dtype)),
            _deferred(
                "two lines, against fused Adam", "adam", [GPU_TOWERS], ("torch fused",), floor=2
            ),
            _one_line(
                "against fused Adam", ["adam"], [GPU_TOWERS], peers=("torch fused",), floor=2
            ),
        ],
    ),
}
