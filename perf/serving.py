"""Quantised tables beside torch's and FBGEMM's, latency, and a mapped table."""

import itertools
import os
import tempfile
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

import fused_pool as fp
from fused_pool.testing import reference

from . import memory
from .timing import Benchmark, Call, check, on_part
from .workloads import ONLINE, Batch, Workload


def _torch_op(bits: int, name: str) -> Any:
    return getattr(torch.ops.quantized, f"embedding_bag_{'byte' if bits == 8 else '4bit'}_{name}")


def _torch_module(packed: Tensor, bits: int) -> Any:
    rows = _torch_op(bits, "unpack")(packed)
    scale, minimum = (
        packed[:, -bits:].contiguous().view(torch.float32 if bits == 8 else torch.half).T
    )
    dtype = torch.quint8 if bits == 8 else torch.quint4x2
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        weight = torch.quantize_per_channel(
            rows, scale.float(), -(minimum.float() / scale), 0, dtype
        )
        return torch.ao.nn.quantized.EmbeddingBag(
            len(rows), rows.shape[1], _weight=weight, include_last_offset=True, dtype=dtype
        )


def _fbgemm(packed: Tensor, bits: int, dim: int) -> Call:
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as tbe

    kind, width = tbe.SparseType[f"INT{bits}"], dim + -dim % (32 // bits)
    module = tbe.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", len(packed), width, kind, tbe.EmbeddingLocation.HOST)],
        device="cpu",
        output_dtype=tbe.SparseType.FP32,
        bounds_check_mode=tbe.BoundsCheckMode.NONE,
    )
    module.initialize_weights()
    ((levels, numbers),) = module.split_embedding_weights()
    levels[:, : packed.shape[1] - bits] = packed[:, :-bits]
    # It keeps the scale and minimum as float16 at both widths.
    trailer = packed[:, -bits:].contiguous()
    numbers.copy_(trailer.view(torch.float32).half().view(torch.uint8) if bits == 8 else trailer)
    return lambda batch: module(*batch)


def _contenders(workload: Workload, bits: int, batch: Batch) -> dict[str, Call]:
    options: dict[str, Any] = {"mode": "sum", "include_last_offset": True}
    ours = fp.quantize(fp.EmbeddingBag.from_pretrained(workload.table(), **options), bits)
    packed: Any = ours.packed.clone()  # type: ignore[operator]
    theirs = _torch_op(bits, "rowwise_offsets").default
    calls: dict[str, Call] = {
        "fused_pool": lambda b: ours(*b),
        "torch": lambda b: theirs(packed, *b, False, 0, False, None, None, True),
        "fbgemm": _fbgemm(packed, bits, workload.dim),
    }
    if workload.name == ONLINE.name:
        module = _torch_module(packed, bits)
        calls["torch module"] = lambda b: module(*b)
    rows, ids = batch.ids.unique(return_inverse=True)
    table = _torch_op(bits, "unpack")(packed[rows])
    expected = reference(Batch(ids, batch.offsets).bags(), table).output
    for name, call in calls.items():
        precision = torch.bfloat16 if name == "fbgemm" else torch.float32
        check(f"{name} at {bits} bits", call(batch)[:, : workload.dim], expected, precision)
    return calls


def forward(workload: Workload) -> Iterator[Benchmark]:
    pairs = [(b, Batch(b.ids.int(), b.offsets.int())) for b in workload.batches()]
    for bits in (8, 4):
        calls = _contenders(workload, bits, pairs[0][1])
        # Each gets int32 ids, which suit all of them best; torch also gets int64.
        contenders = {name: on_part(call, 1) for name, call in calls.items()}
        yield Benchmark(
            f"{bits}-bit", {**contenders, "torch int64": on_part(calls["torch"], 0)}, pairs
        )


def _rankers(ours: fp.QuantizedEmbedding, rows: Tensor) -> dict[str, Call]:
    return {
        "fused_pool": lambda x: x @ ours.weight.T,
        "torch": lambda x: x @ rows.T,
        "torch, transposed": lambda x: (rows @ x.T).T,
    }


def ranking(workload: Workload) -> Iterator[Benchmark]:
    """Scores of all the items. torch has the same values in float32, and both orientations."""
    for bits in (8, 4):
        floats = torch.nn.Embedding.from_pretrained(workload.table())
        ours = fp.QuantizedEmbedding.from_float(floats, bits)
        rows = _torch_op(bits, "unpack")(ours.packed)
        calls = _rankers(ours, rows)
        for users in (1, 16, 256):
            batches = list(torch.randn(4, users, workload.dim))
            expected = batches[0][:4].double() @ rows.double().T
            for name, call in calls.items():
                check(f"{name}'s scores", call(batches[0])[:4], expected)
            yield Benchmark(f"{bits}-bit scores, {users}", calls, batches)


def _latencies(call: Call, batches: list[Batch]) -> list[float]:
    times = []
    for batch in batches:
        start = time.perf_counter()
        call(batch)
        times.append(time.perf_counter() - start)
    return times


def call_latency(workload: Workload) -> dict[str, dict[str, float]]:
    """Of each call, when one or two threads call at once. torch has one thread of its own."""
    torch.set_num_threads(1)
    batches, results = workload.batches(), dict[str, dict[str, float]]()
    for bits in (8, 4):
        calls = _contenders(workload, bits, Batch(*(x.int() for x in batches[0])))
        for callers in (1, 2):
            samples: dict[str, list[float]] = {name: [] for name in calls if name != "fbgemm"}
            with ThreadPoolExecutor(callers) as pool:
                for _, name in itertools.product(range(10), samples):
                    for times in pool.map(_latencies, [calls[name]] * callers, [batches] * callers):
                        samples[name] += times
            for name, p in itertools.product(samples, (50, 99)):
                row = results.setdefault(f"{bits}-bit, {name}", {})
                row[f"p{p}, {callers} calling"] = round(
                    float(np.percentile(samples[name], p)) * 1e6, 1
                )
    return results


def _serve_mapped(path: str, workload: Workload) -> dict[str, float]:
    before, start = memory.status_mib("VmRSS"), time.perf_counter()
    table = np.memmap(path, np.float32, "r").reshape(-1, workload.dim)
    bag = fp.EmbeddingBag.from_pretrained(table, mode="max")
    figures = {"file, MiB": table.nbytes >> 20, "opened in ms": (time.perf_counter() - start) * 1e3}
    for call in range(1, 11):
        if not (bag(torch.randint(len(table), (workload.bags, 20))) == 1).all():
            raise SystemExit("the mapped table gave a wrong result")
        if call in (1, 10):
            figures[f"resident MiB, call {call}"] = memory.status_mib("VmRSS") - before
    return {name: round(x, 1) for name, x in figures.items()}


def mapped_table(workload: Workload) -> dict[str, dict[str, float]]:
    """A table of 10 GB, none of it in the page cache at first, and uniform ids."""
    block = np.ones((workload.rows, workload.dim), np.float32)
    with tempfile.NamedTemporaryFile() as file:
        for _ in range(10**10 // ONLINE.table().nbytes + 1):
            block.tofile(file)
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return {"float32": memory.in_fresh_process(_serve_mapped, file.name, workload)}
