"""Both ways to ask the owners, rows and partial sums, against torch's own lookups."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import MODES, random_bags
from ranks import on_ranks
from test_sharding import _single_bags, _trains_as_one_process
from torch.testing import assert_close

import fused_pool as fp
from fused_pool._core.bags import Bags
from fused_pool._extension import kernels, ops, supported_isas
from fused_pool.distributed import _replies, shard
from fused_pool.distributed._requests import Asking

ROWS, DIM = 5000, 24


def pooled(weight, bags, mode, padding):
    results = []
    for ids in bags:
        rows = F.embedding(ids[ids != padding], weight)
        if mode == "max" and len(rows):
            results.append(rows.amax(0))
        else:
            power = {"mean": 1, "sqrtn": 0.5}.get(mode, 0)
            results.append(rows.sum(0) / max(len(rows), 1) ** power)
    return torch.stack(results)


def forms(seed):
    """Long bags in each input form, with what they hold."""
    torch.manual_seed(seed)
    lengths = torch.tensor([0, 3, 1, 2500 * (seed % 2), *[60] * 8])
    ids, offsets = random_bags(lengths, ROWS)
    ids[::7] = 3
    bags, padded = ids.split(lengths.tolist()), torch.randint(ROWS, (12, 70))
    lengths = lengths.clamp(max=70)
    cut = padded.where(torch.arange(70) < lengths[:, None], -5)
    yield (ids, offsets[:-1]), {}, bags
    yield (ids.int(),), {"lengths": offsets.diff().int()}, bags
    yield (
        (padded.view(3, 4, 70).transpose(0, 1),),
        {},
        padded.view(3, 4, 70).transpose(0, 1).flatten(0, 1),
    )
    yield (cut,), {"lengths": lengths}, [x[:n] for x, n in zip(cut, lengths, strict=True)]


def floats_sent(call):
    sizes, send = [], dist.all_to_all_single

    def counted(result, data, *rest, **options):
        sizes.append(data.numel() * data.is_floating_point())
        return send(result, data, *rest, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_to_all_single", counted)
        out = call()
    dist.all_reduce(total := torch.tensor(sum(sizes)))
    return out, int(total)


def _long_bags(rank, world):
    isas = itertools.cycle(supported_isas())
    for mode, padding, dtype in itertools.product(MODES, [None, 3], [torch.float32, torch.float64]):
        ops._use_isa(next(isas))
        # Their sums are exact, and no two tie for a maximum.
        weight = torch.rand(ROWS, DIM, generator=torch.manual_seed(0)).argsort(0).to(dtype) - 2500
        table = shard(
            fp.EmbeddingBag.from_pretrained(weight, False, mode=mode, padding_idx=padding)
        )
        weight = weight.double().requires_grad_()
        for calls in zip(*map(forms, range(world)), strict=True):
            arguments, options, _ = calls[rank]
            out, sent = floats_sent(lambda: table(*arguments, **options))  # noqa: B023
            if world > 1:
                assert (sent <= world * world * 12 * DIM) == (mode != "max")
            expected = [
                pooled(weight, bags, mode, -1 if padding is None else 3) for *_, bags in calls
            ]
            step = 0 if mode == "sum" else 4 * torch.finfo(dtype).eps
            assert_close(out.flatten(0, -2).double(), expected[rank], rtol=step, atol=ROWS * step)
            factors = torch.arange(12.0 * DIM).double().view(12, DIM)
            (ours,) = torch.autograd.grad(
                out, [*table.parameters()], factors.view_as(out).to(dtype)
            )
            (theirs,) = torch.autograd.grad(sum(expected) / world, weight, factors)
            assert_close(
                ours.to_local(),
                theirs[rank::world].to(dtype),
                rtol=100 * torch.finfo(dtype).eps,
                atol=0,
            )


@pytest.mark.parametrize("world", [1, 2, 3])
def test_long_bags_are_summed_by_their_owners(world):
    on_ranks(world, _long_bags)


def inputs(rank):
    """The first rank has long bags, and the second has the same few ids in all of them."""
    torch.manual_seed(rank)
    long, short = torch.randint(5 if rank else ROWS, (2, 40, 50)), torch.randint(ROWS, (40, 1))
    return {"a": long[0], "short": short, "b": long[1], "raw": short % 9, "wide": long[0]}


def _each_its_own_way(rank, world):
    for frozen, learns_weights in (False, False), (True, False), (False, True):
        torch.manual_seed(0)
        how = {"dtype": torch.float64, "sparse": True}
        tables = {
            "long": fp.EmbeddingBag(ROWS, DIM, **how),
            "short": fp.EmbeddingBag(ROWS, 3, **how),
        }
        tables["wide"] = fp.EmbeddingBag(ROWS, 65, mode="sqrtn", **how).requires_grad_(not frozen)
        tables["raw"] = fp.HashedEmbeddingBag(50, 2, **how)
        whole = fp.EmbeddingBagCollection(
            tables, {x: "long" if len(x) == 1 else x for x in inputs(0)}
        )
        sharded, batches = shard(copy.deepcopy(whole)), list(map(inputs, range(world)))
        weights = torch.ones(40, 1, dtype=torch.float64, requires_grad=learns_weights)
        batches[0]["short"] = {"ids": batches[0]["short"], "weights": 2 * weights}
        for model, own in (sharded, batches[rank : rank + 1]), (whole, batches):
            optimizer = fp.optim.SGD(model.parameters(), 0.1)
            (sum(model(x).sin().sum() for x in own) / len(own)).backward(retain_graph=True)
            optimizer.step()
        assert_close(sharded(inputs(rank)), whole(inputs(rank)))


def test_each_rank_and_table_may_ask_in_another_way():
    on_ranks(2, _each_its_own_way)


@pytest.mark.parametrize("ranks", [1, 2, 64, 130])
def test_the_requests_hold_each_bags_ids(ranks):
    ids = torch.randperm(20_000, generator=torch.manual_seed(0)).view(4, -1)
    for rows, bags in (20_000, ids), (20_000, ids.view(-1, 1)), (20_000, ids % 50):
        asking = Asking([Bags(bags, None, None, False, -1)], rows, 64, None, False, True)
        message, sizes, (sums,), entries = kernels.request([asking], ranks)
        assert sums == (bags is ids)
        asked = []
        for rank, (share, (count, _)) in enumerate(
            zip(message.split(sizes[:, 0, 1].tolist()), sizes[:, 0], strict=True)
        ):
            own = share[count:].split(share[:count].tolist()) if sums else share[:, None]
            asked += [(x * ranks + rank).tolist() for x in own]
        places = entries[0].split(entries[1].diff().tolist()) if sums else entries[0]
        found = [sorted(x for place in own for x in asked[place]) for own in places]
        assert found == bags.sort().values.tolist()


def _without_native_calls(rank, world):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_replies, "NATIVE", ())
        _trains_as_one_process(rank, world)
        return _single_bags(rank, world)


def test_the_way_that_other_devices_take():
    assert on_ranks(2, _without_native_calls) == [[3001, 0], [3001, 6002]]
