"""Where messages and shards lie, by the group's back ends."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from helpers import T
from ranks import on_ranks

import fused_pool as fp
from fused_pool._core import ranks
from fused_pool.distributed import shard


@pytest.mark.parametrize(
    ("configuration", "messages", "tables"),
    [
        ("cpu:gloo,cuda:gloo", "cpu", "cpu"),
        ("cuda:nccl", "cuda:3", "cuda:3"),
        ("cpu:gloo,cuda:nccl", "cpu", "cuda:3"),
        ("cuda:gloo", "cuda:3", "cuda:3"),
    ],
)
def test_devices_follow_the_configuration(monkeypatch, configuration, messages, tables):
    monkeypatch.setattr(dist, "get_backend", lambda _: "undefined")
    monkeypatch.setattr(dist, "get_backend_config", lambda _: configuration)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    assert (str(ranks.device_of(None)), str(ranks.table_device(None))) == (messages, tables)
    for devices, expected in [
        (["cpu", "cpu"], messages),
        (["cuda:1", "cuda:1"], "cuda:1"),
        (["cuda:1", "cpu"], messages),
    ]:
        tensors = [SimpleNamespace(device=torch.device(x)) for x in devices]
        assert str(ranks.carrier(tensors, None)) == expected


def _without_a_back_end(rank, world, folder):
    dist.destroy_process_group()
    for number, backend in enumerate([None, "cpu:gloo"]):
        dist.init_process_group(backend, f"file://{folder}/{number}", rank=rank, world_size=world)
        table = shard(fp.EmbeddingBag(4, 2, device="meta"))
        assert table(T([[0, 1]], device=ranks.table_device(None))).shape == (1, 2)
        dist.barrier()
        dist.destroy_process_group()


def test_groups_that_have_no_plain_name(tmp_path):
    on_ranks(1, _without_a_back_end, tmp_path)
