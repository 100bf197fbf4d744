"""A table that `shard_tables` leaves whole gets the mean gradient, whatever befalls its model."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from helpers import T, column
from ranks import on_ranks, scenario
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from fused_pool.distributed import shard_tables


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.small = nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, sparse=True)
        self.shift = nn.Parameter(torch.zeros(1))

    def forward(self, rank, is_nested=False):
        """Only the second rank uses the table."""

        def add(x):
            return x + self.small(T([1]))[0]

        x = self.shift * 1
        return (checkpoint(add, x, use_reentrant=True) if is_nested else add(x)) if rank else x


def small(model):
    return shard_tables(model, min_rows=4)


def swapped():
    torch.__future__.set_swap_module_params_on_conversion(True)
    model = small(Model()).double()
    torch.__future__.set_swap_module_params_on_conversion(False)
    return DistributedDataParallel(model)


def wrapped_twice():
    first = DistributedDataParallel(small(Model()))
    DistributedDataParallel(first.module)
    gc.collect()
    return first


def unfrozen():
    (model := Model()).small.requires_grad_(False)
    return DistributedDataParallel(small(model)).requires_grad_()


def from_inside():
    small((model := Model()).small)
    return DistributedDataParallel(small(model))


HISTORIES = {
    "twice": lambda: small(small(Model())),
    "copied": lambda: copy.deepcopy(small(Model())),
    "copied, then wrapped": lambda: DistributedDataParallel(copy.deepcopy(small(Model()))),
    "wrapped, then copied": lambda: copy.deepcopy(DistributedDataParallel(small(Model()))),
    "unwrapped": lambda: DistributedDataParallel(small(Model())).module,
    "pickled": lambda: DistributedDataParallel(small(pickle.loads(pickle.dumps(small(Model()))))),
    **{x.__name__: x for x in (swapped, wrapped_twice, unfrozen, from_inside)},
}


@pytest.mark.parametrize("history", HISTORIES)
@scenario()
def test_it_is_averaged(rank, history):
    model = HISTORIES[history]()
    for is_nested in False, True:
        model.zero_grad()
        model(rank, is_nested).backward()
        assert column(list(model.parameters())[1].grad) == [0, 0.5, 0]


@scenario()
def test_ddp_copies_it_from_the_first_rank(rank):
    nn.init.constant_((model := small(Model())).small.weight, 5 + rank)
    assert DistributedDataParallel(model)(1) == 5


@scenario()
def test_a_ddp_around_a_larger_model_averages_it_itself(rank):
    wrapped = DistributedDataParallel(nn.Sequential(small(nn.Embedding(2, 1))))
    wrapped(T([rank])).backward()
    assert column(wrapped.module[0].weight.grad) == [0.5, 0.5]


def _freed(rank, world):
    (model := shard_tables(small(Model())))(1).backward()
    assert column(list(model.parameters())[1].grad) == [[0, 0], [1]][rank]

    (model := small(Model()))(rank).backward()
    weight, pickled = weakref.ref(model.small.weight), pickle.dumps(model)
    del model
    gc.collect()
    assert weight() is None
    return pickled


def test_it_can_be_sharded_later_and_is_freed():
    pickled = on_ranks(2, _freed, timeout=20)[0]
    assert b"fused_pool" not in pickled
    (model := pickle.loads(pickled))(1).backward()  # with no process group
    assert column(model.small.weight.grad) == [0, 1, 0]
