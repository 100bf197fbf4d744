"""Inside DDP, all the ranks start their collectives in one order, whatever their graphs."""

import copy
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from devices import DEVICE
from helpers import T, column, own
from ranks import scenario
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fused_pool as fp
from fused_pool.distributed import shard_tables

OPTIONS = pytest.mark.parametrize("option", ["find_unused_parameters", "static_graph"])


class Uneven(nn.Module):
    """A layer that comes before the tables, and that only the second rank uses."""

    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.early, self.head, self.reentrant = nn.Linear(1, 2), nn.Linear(2, 1), reentrant
        self.table, self.raw = nn.Embedding(9, 2), fp.HashedEmbedding(20, 2, sparse=False, seed=0)

    def look_up(self, x, rank):
        # On the first rank, the table is asked for the same ids twice.
        return (x * self.table(T([rank, 5])) * self.table(T([0, 5])) + self.raw(T([7]))).sin()

    def forward(self, rank):
        x = self.early(torch.ones(1)) if rank else torch.ones(2, requires_grad=True)
        if self.reentrant is None:
            return self.head(self.look_up(x, rank)).sum()
        return self.head(checkpoint(self.look_up, x, rank, use_reentrant=self.reentrant)).sum()


def check(rank, group=None, reentrant=None, **options):
    model = shard_tables(Uneven(reentrant), group)
    wrapped = DistributedDataParallel(model, process_group=group, **options)
    for _ in range(3):
        wrapped.zero_grad()
        wrapped(rank).backward()
    ((whole := Uneven())(0) + whole(1)).div(2).backward()
    *dense, table, raw = (p.grad for p in whole.parameters())
    *own_dense, own_table, own_raw = (p.grad for p in wrapped.parameters())
    assert_close([*own_dense, own(own_table)], [*dense, table[rank::2]])
    assert_close(own_raw.norm(), raw.norm())


@OPTIONS
@scenario()
def test_ranks_whose_graphs_differ(rank, option):
    groups = dist.get_pg_count()
    check(rank, **{option: True})
    assert dist.get_pg_count() == groups


@OPTIONS
@pytest.mark.parametrize("reentrant", [False, True])
@scenario()
def test_a_checkpointed_table_beside_a_layer_that_one_rank_skips(rank, option, reentrant):
    check(rank, reentrant=reentrant, **{option: True})


@scenario()
def test_a_group_whose_ranks_are_not_sorted(rank):
    options = {"sort_ranks": False} if "sort_ranks" in dist.new_group.__doc__ else {}
    group = dist.new_group([1, 0], **options)
    check(dist.get_rank(group), group, find_unused_parameters=True)


@scenario(3)
def test_groups_that_overlap(rank):
    for ranks in [0, 1], [1, 2]:
        group = dist.new_group(ranks)
        if rank in ranks:
            check(dist.get_rank(group), group, find_unused_parameters=True)


def wrapped_table(**options):
    table = nn.Embedding.from_pretrained(torch.ones(4, 1), False, **options)
    return DistributedDataParallel(shard_tables(table)), next(table.parameters())


@pytest.mark.parametrize("sparse", [False, True])
@scenario()
def test_autograd_means_what_it_does_outside_ddp(rank, sparse):
    (wrapped, weight), seen, ids = wrapped_table(sparse=sparse), [], T([rank, 2])
    expected = [[0.5, 1], [0.5, 0]][rank]
    (grad,) = torch.autograd.grad(wrapped(ids).sum(), weight)
    assert column(grad) == expected and weight.grad is None

    scale = torch.ones(1, requires_grad=True)
    (wrapped(ids) * scale).sum().backward(inputs=[scale])
    assert weight.grad is None

    weight.register_hook(lambda grad: seen.append(column(grad)) or 2 * grad)
    weight.register_post_accumulate_grad_hook(lambda x: seen.append(column(x.grad)))
    (loss := wrapped(ids).sum()).backward(retain_graph=True)
    loss.backward(inputs=[weight])
    assert seen == [[n * x for x in expected] for n in (1, 2, 1, 4)]
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()

    assert [name for name, _ in wrapped.module.named_modules()] == ["", f"rank{rank}of2"]


@scenario()
def test_a_failed_pass_leaves_nothing_for_the_next(rank):
    (wrapped, weight), early = wrapped_table(), torch.ones(1, requires_grad=True) * 1
    early.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (wrapped(T([0])) * early).sum().backward()
    wrapped(T([1])).sum().backward()
    assert column(weight.grad) == [rank, 0]
    held = weakref.ref(weight)
    del wrapped, weight
    gc.collect()
    assert held() is None


@scenario()
def test_a_repeat_with_other_ids_is_refused(rank):
    class Random(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.ids = nn.Embedding(4, 1), iter(range(4))

        def forward(self):
            return checkpoint(lambda: self.table(T([next(self.ids)])).sin(), use_reentrant=False)

    with pytest.raises(RuntimeError, match="outside the checkpoint"):
        DistributedDataParallel(shard_tables(Random()))().backward()


@pytest.mark.parametrize("inner", ["compiled", "checkpointed"])
@scenario()
def test_wrappers_between_the_model_and_ddp(rank, inner):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = shard_tables(nn.Sequential(nn.Embedding.from_pretrained(torch.ones(4, 1), False)))
    middle = (
        torch.compile(model, backend="eager") if inner == "compiled" else checkpoint_wrapper(model)
    )
    DistributedDataParallel(middle)(T([rank, 2])).sum().backward()
    assert column(next(model.parameters()).grad) == [[0.5, 1], [0.5, 0]][rank]


@scenario()
def test_many_checkpointed_calls_and_a_copy_of_ddp(rank):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding.from_pretrained(torch.zeros(2, 1), False)

        def forward(self):
            step = lambda: self.table(T([rank])).sin()  # noqa: E731
            return sum(checkpoint(step, use_reentrant=False) for _ in range(70))

    wrapped = copy.deepcopy(DistributedDataParallel(shard_tables(Recurrent())))
    for _ in range(2):
        wrapped().backward()
    assert column(next(wrapped.parameters()).grad) == [70]
    assert len(wrapped.module.table._recent._calls) == 70


@scenario()
def test_ddp_never_looks_at_the_shards_device(rank):
    model = shard_tables(nn.Sequential(nn.Embedding(4, 1), nn.Linear(1, 1)))
    model[0].to("meta")
    assert DistributedDataParallel(model).device_type == "cpu"


class Split(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(4, 2), nn.Linear(2, 1, device=DEVICE)

    def forward(self, ids):
        return self.head(self.table(ids.cpu()).to(DEVICE)).sum()


@pytest.mark.gpu
@scenario()
def test_shards_on_the_host_beside_layers_on_the_device(rank):
    model = shard_tables(copy.deepcopy(whole := Split()))
    (_wrapped := DistributedDataParallel(model))(T([rank])).backward()
    whole(T([0, 1])).div(2).backward()
    assert_close(own(next(model.parameters()).grad), whole.table.weight.grad[rank::2])
    assert_close(model.head.weight.grad, whole.head.weight.grad)
