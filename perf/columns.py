"""A batch as a slice of an Arrow list array, beside the same batch as tensors."""

from collections.abc import Iterator

import torch

from fused_pool.testing import reference

from . import trainers
from .timing import Benchmark, check, on_part
from .workloads import Workload, joined


def arrow(workload: Workload) -> Iterator[Benchmark]:
    import pyarrow as pa

    tensors = workload.batches()
    ids, offsets = joined(tensors)
    whole = pa.ListArray.from_arrays(offsets.int().numpy(), ids.numpy())
    batches = [(x, (whole.slice(i * workload.bags, workload.bags),)) for i, x in enumerate(tensors)]
    trainer = trainers.ours(workload, "sgd", defer=True)
    calls = {"forward": torch.no_grad()(trainer.forward), "step": trainer.step}
    expected = reference(batches[0][0].bags(), trainer.tables()[0]).output
    for form in batches[0]:
        check("a form of ids", calls["forward"](form), expected)
    for name, call in calls.items():
        yield Benchmark(name, {"tensors": on_part(call, 0), "arrow": on_part(call, 1)}, batches)
