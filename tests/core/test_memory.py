"""Input past a limit, memory that runs out, and memory that cannot be written."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from helpers import T, column, run_python

import fused_pool as fp


@pytest.mark.cache
def test_limits_come_before_copies_and_the_cache_gives_way():
    code = """
        import resource, pytest, torch, fused_pool as fp
        torch.set_num_threads(1)
        zero, table, MiB = torch.zeros((), dtype=torch.long), torch.ones(4, 1024), 1 << 20
        big = torch.ones(1, 1024).expand(20 * 1024, -1).requires_grad_()  # 80 MiB as a gradient
        optimizer = fp.optim.Adagrad([big])
        fp.embedding_bag(zero.expand(1, 1), table.clone().requires_grad_()).sum().backward()
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 200 * MiB, -1))

        none, many, most = zero.expand(0), zero.expand(2**31), zero.expand(2**31 - 1)
        modules = fp.EmbeddingBag(4, 1024), fp.HashedEmbeddingBag(4, 1024)
        for module in (*modules, *map(fp.quantize, modules)):
            for ids, options in [
                (none, {"lengths": many}),
                (none, {"lengths": most}),
                (none, {"offsets": many}),
                (many, {"offsets": zero[None]}),
                (most[:, None], {}),
            ]:
                with pytest.raises(ValueError, match="more than the limit"):
                    module(ids, **options)
            with pytest.raises(ValueError, match="more than the limit"):
                fp.EmbeddingBagCollection({"a": module})({"a": (none, most)})
        with pytest.raises(ValueError, match="table rows"):
            fp.embedding_bag(zero.expand(1, 1), torch.ones(()).expand(2**32 + 1, 2))

        for allocate in (
            lambda: torch.autograd.grad(fp.embedding_bag(zero.expand(1, 1), big).sum(), big),
            lambda: fp.embedding_bag(zero.expand(len(big), 1), table),
            lambda: fp.optim._state.new_state(optimizer._rules[0].STATES[0], big),
        ):
            fp.empty_cache()
            idle = [fp._extension.ops._cpu_empty([16 * MiB], torch.uint8) for _ in range(9)]
            del idle
            assert fp._extension.ops._cached_bytes() > 150 * MiB
            allocate()
    """
    run_python(code=code)


def test_too_many_ids_are_refused_in_every_form_before_they_are_copied():
    bag, hashed, rows = fp.EmbeddingBag(4, 2), fp.HashedEmbeddingBag(4, 2), torch.ones(1, 2)
    collection = fp.EmbeddingBagCollection({"a": bag})
    lists, chunk = [[0] * 10**5] * 25_000, pa.array(np.zeros(10**6, np.int64))
    chunks = pa.chunked_array([pa.ListArray.from_arrays([0, 10**6], chunk)] * 2500)
    starts, sizes = torch.zeros(25_001).long(), torch.full((25_000,), 10**5)
    overlapping = torch.nested.nested_tensor_from_jagged(torch.zeros(10**5).long(), starts, sizes)
    bags = [lists, [np.zeros(10**5, int)] * 25_000, pd.Series(lists), overlapping, chunks]
    bags.append(pl.from_arrow(chunks, rechunk=False))
    singles = [pa.chunked_array([chunk] * 2500), np.broadcast_to(0, 2**31), range(2**31)]
    singles.append(T(0).expand(2**31))
    calls = [partial(bag, x) for x in bags] + [partial(fp.embedding, x, rows) for x in singles]
    calls += [partial(collection, {"a": x}) for x in bags + singles]
    calls += [partial(hashed.assign, x, rows.expand(len(x), -1)) for x in singles]
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts afresh
    before = peak_mib()
    for call in calls:
        with pytest.raises(ValueError, match="more than the limit"):
            call()
    assert peak_mib() < before + 500


def peak_mib():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


def test_a_read_only_map_is_refused_to_every_writer(tmp_path):
    """In a process of its own, which a write would kill."""
    code = f"""
        import numpy as np, pytest, torch, fused_pool as fp
        def mapped(array):
            np.save(path := {str(tmp_path)!r} + f"/{{array.dtype}}.npy", array)
            return np.load(path, mmap_mode="r")

        rows = torch.from_numpy(mapped(np.ones((4, 2), "f")))
        bag = fp.EmbeddingBag.from_pretrained(rows)
        ids = torch.tensor([[1]])
        bag.requires_grad_()(ids).sum().backward()
        assert bag.weight.grad.sum() == 2
        packed = fp.QuantizedEmbeddingBag(mapped(fp.quantize(bag).packed.numpy()))
        bag.max_norm = 0.5
        fp.distributed.save("saved", packed)
        for write in (
            fp.optim.SGD(bag.parameters()).step,
            torch.optim.SGD(bag.parameters()).step,
            bag.reset_parameters,
            lambda: bag(ids),
            lambda: fp.distributed.load("saved", packed),
            lambda: bag.load_state_dict({{"weight": rows + 1}}),
            lambda: packed.load_state_dict(fp.quantize(bag).state_dict()),
        ):
            with pytest.raises((ValueError, RuntimeError), match="mmap_mode='c'"):
                write()
        for table in (bag, packed):  # which writes nothing
            table.load_state_dict(table.state_dict())
        assert fp.embedding_bag(ids, rows, max_norm=2).sum() == 2
        bag.load_state_dict({{"weight": torch.ones(4, 2)}}, assign=True)
        bag(ids)
    """
    run_python(code=code)


def test_memory_that_can_be_written_is_trained(tmp_path):
    np.save(tmp_path / "table.npy", flagged := np.ones((2, 1), "f"))
    flagged.flags.writeable = False  # as pandas marks its views
    for array in (np.load(tmp_path / "table.npy", mmap_mode="c"), flagged):
        bag = fp.EmbeddingBag.from_pretrained(array).requires_grad_()
        bag(T([[1]])).backward()
        fp.optim.SGD(bag.parameters(), 1).step()
        assert column(torch.tensor(array)) == [1, 0]
