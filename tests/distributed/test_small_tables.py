"""A table that `shard_tables` leaves whole gets the mean gradient, whatever befalls its model."""

import copy
import gc
import pickle
import weakref

import torch
from helpers import T, column
from ranks import on_ranks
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
    return DistributedDataParallel(model)


def _histories(rank, world):
    for make in (
        lambda: small(small(Model())),
        lambda: copy.deepcopy(small(Model())),
        lambda: copy.deepcopy(DistributedDataParallel(small(Model()))),
        lambda: DistributedDataParallel(small(Model())).module,
        lambda: DistributedDataParallel(pickle.loads(pickle.dumps(small(Model())))),
        swapped,
        wrapped_twice,
        unfrozen,
        from_inside,
    ):
        model = make()
        for is_nested in False, True:
            model.zero_grad()
            model(rank, is_nested).backward()
            assert column(list(model.parameters())[1].grad) == [0, 0.5, 0], make

    (model := shard_tables(small(Model())))(1).backward()
    assert column(list(model.parameters())[1].grad) == [[0, 0], [1]][rank]

    (model := small(Model()))(rank).backward()
    weight, pickled = weakref.ref(model.small.weight), pickle.dumps(model)
    del model
    gc.collect()
    assert weight() is None
    return pickled


def test_it_is_averaged_and_then_freed():
    pickled = on_ranks(2, _histories, timeout=20)[0]
    assert b"fused_pool" not in pickled
    (model := pickle.loads(pickled))(1).backward()  # with no process group
    assert column(model.small.weight.grad) == [0, 1, 0]
