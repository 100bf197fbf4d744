"""Tables that are already written move onto huge pages, and no other memory does."""

import copy
import ctypes
import functools
import io
import itertools
import mmap
import pickle
import re
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import fused_pool as fp
from fused_pool._core import pages

SMAPS, HUGE_PAGE = Path("/proc/self/smaps"), 2 << 20
SHAPE = 36 * 1024, 256  # 36 MiB, which malloc maps afresh

pytestmark = pytest.mark.skipif(not SMAPS.exists(), reason="needs Linux")


def mappings(tensor):
    """What the system says of the mappings under a tensor."""
    begin = tensor.data_ptr()
    found = re.findall(r"^(\w+)-(\w+) (.*?VmFlags:.*?)$", SMAPS.read_text(), re.M | re.S)
    return "\n".join(
        x for a, b, x in found if int(a, 16) < begin + tensor.nbytes and int(b, 16) > begin
    )


def size(field, tensor):
    return sum(int(x) << 10 for x in re.findall(rf"^{field}: +(\d+)", mappings(tensor), re.M))


@functools.cache
def can_move():
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if not setting.exists() or "[never]" in setting.read_text() or mmap.PAGESIZE != 4096:
        return False
    probe = torch.ones(SHAPE)
    start = ctypes.c_void_p(-(-probe.data_ptr() // HUGE_PAGE) * HUGE_PAGE)
    return ctypes.CDLL(None).madvise(start, ctypes.c_size_t(HUGE_PAGE), 25) == 0  # MADV_COLLAPSE


def assigned(table):
    torch.save(table.state_dict(), file := io.BytesIO())
    table.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=True)
    return table


KINDS = {
    "plain": lambda: fp.EmbeddingBag.from_pretrained(torch.ones(SHAPE)),
    "hashed": lambda: fp.HashedEmbeddingBag(*SHAPE),
    "quantised": lambda: fp.QuantizedEmbeddingBag(torch.ones(SHAPE).view(torch.uint8)),
}
WAYS = {
    "made": lambda table: table,
    "assigned": assigned,
    "copied": copy.deepcopy,
    "unpickled": lambda table: pickle.loads(pickle.dumps(table)),
    "cast": lambda table: table.to(torch.float64),
}
needs_huge_pages = pytest.mark.skipif("not can_move()", reason="the system has no MADV_COLLAPSE")


@needs_huge_pages
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_written_table_moves(kind, way):
    weight = WAYS[way](KINDS[kind]()).state_dict()["weight"]
    assert size("AnonHugePages", weight) >= weight.nbytes // 2


@needs_huge_pages
def test_converting_keeps_the_address_and_the_rows():
    rows = torch.rand(SHAPE)
    table = nn.EmbeddingBag.from_pretrained(rows.clone())
    address = table.weight.data_ptr()
    assert fp.convert(table).weight.data_ptr() == address
    assert size("AnonHugePages", table.weight) >= rows.nbytes // 2
    assert torch.equal(table.weight, rows)


def test_unwritten_rows_take_no_memory():
    memory = mmap.mmap(-1, SHAPE[0] * SHAPE[1] * 4, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Linux merges adjacent mappings whose flags agree, and would count a neighbour's pages too.
    memory.madvise(mmap.MADV_DONTFORK)
    rows = torch.frombuffer(memory, dtype=torch.float32).view(SHAPE)
    rows[::1000] = 1
    rows[: len(rows) // 2].sum()  # maps the page of zeros
    before = size("Rss", rows)
    fp.EmbeddingBag.from_pretrained(rows)
    assert size("Rss", rows) < before + HUGE_PAGE


@pytest.mark.parametrize("mode", ["r", "c", "r+", "shared memory"])
def test_files_and_shared_memory_are_left_alone(tmp_path, mode):
    if mode == "shared memory":
        rows = torch.ones(SHAPE).share_memory_()
    else:
        np.save(tmp_path / "rows.npy", np.ones(SHAPE, np.float32))
        rows = np.load(tmp_path / "rows.npy", mmap_mode=mode)
    table = fp.EmbeddingBag.from_pretrained(rows)
    table.weight.sum()
    before = size("ShmemPmdMapped", table.weight)
    table.to("cpu")
    assert not re.search(r"VmFlags:.* hg", mappings(table.weight))
    assert size("AnonHugePages", table.weight) == 0
    assert size("ShmemPmdMapped", table.weight) == before


def trainer(how):
    """A step, and the tensors that it writes."""
    table = nn.Embedding(*SHAPE) if how == "fused" else fp.Embedding(*SHAPE, sparse=True)
    optimizer = (fp.optim if how == "ours" else torch.optim).Adagrad(table.parameters())
    if how == "fused":
        fp.fuse(table, optimizer)

    def step(ids):
        optimizer.zero_grad()
        table(ids).sum().backward()
        with torch.sparse.check_sparse_tensor_invariants(False):
            optimizer.step()

    step(torch.zeros(1).long())
    return step, [table.weight, *[optimizer.state[table.weight]["sum"]] * (how == "ours")]


def loader(batches, size, **options):
    ids = torch.randint(SHAPE[0], (batches, size))
    return DataLoader(ids, None, num_workers=1, multiprocessing_context="fork", **options)


def huge_share(tensors):
    return min(size("AnonHugePages", x) / x.nbytes for x in tensors)


@needs_huge_pages
@pytest.mark.parametrize("how", ["fused", "ours", "torch's"])
def test_huge_pages_come_back_when_the_workers_have_gone(how):
    step, tensors = trainer(how)
    for ids in loader(5, 100):
        step(ids)
    assert huge_share(tensors) < 0.5  # and the rows that nobody wrote have not been copied
    time.sleep(pages._LOOK_EVERY)
    step(ids)
    assert huge_share(tensors) > 0.8


@needs_huge_pages
def test_huge_pages_come_back_beside_a_worker_once_most_rows_are_copied():
    step, tensors = trainer("ours")
    batches = loader(9, 2000, persistent_workers=True)
    for ids in batches:
        step(ids)
    assert huge_share(tensors) > 0.8


def test_without_a_fork_no_step_looks_at_pages(monkeypatch):
    step, _ = trainer("fused")
    monkeypatch.setattr(pages, "are_split", False)
    monkeypatch.setattr(pages, "ops", None)
    step(torch.arange(9))
    assert not pages.are_split


@needs_huge_pages
def test_a_sweep_beside_a_worker_splits_no_page():
    table = nn.Embedding(*SHAPE)
    fp.fuse(table, optimizer := torch.optim.Adam(table.parameters(), weight_decay=0.1))
    for ids in itertools.chain(torch.zeros(1, 1).long(), loader(1, 1, persistent_workers=True)):
        optimizer.zero_grad()
        table(ids).sum().backward()
        optimizer.step()
        assert huge_share([table.weight, optimizer.state[table.weight]["exp_avg"]]) > 0.8


def test_a_fusion_blames_the_loader_for_the_sweep_after_its_fork():
    table = nn.Embedding(*SHAPE)
    fusion = fp.fuse(table, optimizer := torch.optim.Adam(table.parameters()))
    for batches in torch.zeros(4, 1).long(), loader(1, 1):
        for ids in batches:
            optimizer.zero_grad()
            table(ids).sum().backward()
            optimizer.step()
    assert "as a DataLoader with workers does" in str(fusion)
