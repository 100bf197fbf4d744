"""Deferred steps on the ``triton`` back end: their results, their waits and their launches."""

import copy
from collections import Counter

import pytest
import torch
from devices import DEVICE
from formulas import NAMES, RULES, Formula, make
from helpers import DTYPES, HALVES, MODES, T, random_bags, same_bits
from streams import watching
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.testing import assert_close

import fused_pool as fp
from fused_pool._grad.deferred import unmultiplied
from fused_pool.testing import reference

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("triton")]
LAYOUTS = pytest.mark.parametrize("sparse", [False, True])


def bag_of(weight, **options):
    options = {"mode": "sum", "include_last_offset": True, **options}
    return fp.EmbeddingBag.from_pretrained(weight.to(DEVICE, copy=True), freeze=False, **options)


def moved(*tensors):
    return [x if x is None else x.to(DEVICE) for x in tensors]


@pytest.mark.parametrize(("name", "options"), RULES)
def test_every_rule(name, options):
    """One step takes sparse and dense tables, with rows of whole vectors and without."""
    kinds = [(7, False), (7, True), (8, False), (8, True)]
    bags = [bag_of(torch.randn(9, dim).double(), sparse=sparse) for dim, sparse in kinds]
    optimizer = make(name, [bag.weight for bag in bags], **options, defer=True)
    formulas = [Formula(name, options, bag.weight.cpu()) for bag in bags]
    model = fp.EmbeddingBagCollection({f"t{i}": bag for i, bag in enumerate(bags)})
    for lengths in ([2, 0, 1], [0], [6, 3]):
        ids, offsets = random_bags(lengths, 8)
        upstream = torch.randn(len(lengths), 30).double()
        optimizer.zero_grad()
        model({f"t{i}": tuple(moved(ids, offsets)) for i in range(4)}).backward(*moved(upstream))
        optimizer.step()
        by_id = upstream.repeat_interleave(T(lengths), 0).split([7, 7, 8, 8], 1)
        for bag, formula, own in zip(bags, formulas, by_id, strict=True):
            grad = torch.zeros_like(formula.w).index_add_(0, ids, own)
            formula.step(grad, ids.tolist() if bag.sparse else range(9))
            assert unmultiplied(bag.weight.grad)
            assert_close(bag.weight.detach().cpu(), formula.w)


@pytest.mark.parametrize("dim", [1, 3, 4, 24, 33, 128, 132, 300])
def test_a_row_wise_rule_at_every_width(dim):
    bag, upstream = bag_of(torch.randn(6, dim), sparse=dim % 2 == 0), torch.randn(2, dim)
    formula = Formula("RowwiseAdagrad", options := {"weight_decay": 0.2}, bag.weight.cpu())
    optimizer = make("RowwiseAdagrad", bag.parameters(), **options, defer=True)
    bag(T([[0, 4], [4, 5]], device=DEVICE)).backward(upstream.to(DEVICE))
    optimizer.step()
    grad = torch.zeros(6, dim).index_add_(0, T([0, 4, 4, 5]), upstream.repeat_interleave(2, 0))
    formula.step(grad.double(), [0, 4, 5] if bag.sparse else range(6))
    assert_close(bag.weight.detach().cpu(), formula.w.float())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", MODES)
def test_calls_of_every_form_add_up(parts, mode, dtype):
    start, is_half = torch.randn(30, 12).to(dtype), dtype in HALVES
    weight, expected = nn.Parameter(start.to(DEVICE, copy=True)), start.double().clone()
    optimizer = fp.optim.SGD([weight], lr=1, defer=True)
    for lengths, weighted, padding in [([3, 0, 9], 0, None), ([7, 1], 1, 4), ([5], 0, 0)]:
        (ids, offsets), upstream = random_bags(lengths, 30), torch.randn(len(lengths), 12).to(dtype)
        weights = torch.rand(len(ids)).to(dtype) if weighted and mode != "max" else None
        options = {"mode": mode, "padding_idx": padding}
        *inputs, by_id = moved(ids, weight, offsets, weights)
        out = fp.embedding_seq_pool(
            *inputs, per_sample_weights=by_id, sparse=not is_half, **options
        )
        out.backward(upstream.to(DEVICE))
        by_bag = None if weights is None else weights.double().split(lengths)
        result = reference(
            ids.split(lengths), start, per_sample_weights=by_bag, grad_output=upstream, **options
        )
        expected[result.rows] -= result.grad_rows
    assert hasattr(unmultiplied(weight.grad).value, "marks") is (parts == "running")
    optimizer.step()
    close = 4 * torch.finfo(dtype).eps  # a gradient and a weight are rounded, the second at random
    assert_close(weight.detach().cpu().double(), expected, rtol=close, atol=close)


@LAYOUTS
@pytest.mark.parametrize("by_frequency", [False, True])
def test_unpooled_tables_follow_torchs(parts, sparse, by_frequency):
    options = {"padding_idx": 2, "scale_grad_by_freq": by_frequency}
    theirs = nn.Embedding(9, 6, **options)
    ours = fp.Embedding(9, 6, **options, sparse=sparse and not by_frequency, device=DEVICE)
    ours.load_state_dict(theirs.state_dict())
    runs = [
        (ours, fp.optim.Adagrad(ours.parameters(), lr=0.1, defer=True)),
        (theirs, torch.optim.Adagrad(theirs.parameters(), lr=0.1)),
    ]
    for ids in torch.randint(9, (2, 3, 4)):
        for table, optimizer in runs:
            optimizer.zero_grad()
            own = ids.to(table.weight.device)
            (table(own).sin().sum() + table(own[0]).square().sum()).backward()
            optimizer.step()
    assert unmultiplied(ours.weight.grad)
    assert_close(ours.weight.cpu(), theirs.weight)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", NAMES)
def test_half_tables_round_as_they_do_without(name, dtype):
    start, ids = torch.randn(20, 8).to(dtype), torch.randint(20, (5, 4), device=DEVICE)
    upstream, weights = torch.randint(-4, 5, (5, 8)).to(DEVICE, dtype), []  # whose sums are exact
    for defer in (False, True):
        bag = bag_of(start, sparse=dtype is torch.float16)
        optimizer = make(name, bag.parameters(), defer=defer)
        for _ in range(2):
            optimizer.zero_grad()
            bag(ids).backward(upstream)
            optimizer.step()
        weights.append(bag.weight)
    assert same_bits(*weights)


@pytest.mark.large
def test_hot_rows_are_summed_in_pieces_and_in_one_order():
    counts = T([4096, 1, 63, 64, 8200, 127, 200])
    ids = torch.repeat_interleave(counts)[torch.randperm(int(counts.sum()))].to(DEVICE)
    results = []
    for upstream in [torch.ones(len(ids), 4), *[torch.randn(len(ids), 4)] * 2]:
        table = fp.Embedding.from_pretrained(torch.zeros(7, 4), False, 6, sparse=True).to(DEVICE)
        optimizer = fp.optim.SGD(table.parameters(), lr=1, defer=True)
        table(ids).backward(upstream.to(DEVICE))
        with watching() as seen:
            optimizer.step()
        results.append(table.weight.detach().cpu())
    assert Counter(seen.work)["_sum"] == 2  # the small pieces, and the large ones
    assert (-results[0][:, 3]).tolist() == [*counts[:6].tolist(), 0]
    assert same_bits(*results[1:])


def test_keys_of_64_bits(monkeypatch):
    monkeypatch.setattr("fused_pool._backends.triton.group._MOST_SHORT_KEYS", 0)
    test_every_rule("Adam", {})


def test_a_dense_table_gets_no_gradient_of_its_size():
    bag = bag_of(torch.ones(4096, 4))
    optimizer = fp.optim.SGD(bag.parameters(), lr=1, weight_decay=0.5, defer=True)
    with watching() as seen:
        bag(T([[1, 1]], device=DEVICE)).sum().backward()
        fp.optim.clip_grad_norm_(bag.parameters(), 100)
        optimizer.step()
    assert seen.largest <= 4096  # a byte for each row
    assert bag.weight[:3, 0].tolist() == [0.5, -1.5, 0.5] and bag.weight[-1, 0] == 0.5


class Model(nn.Module):
    """Tables of every mode, sparse and dense, with inputs of every form, and a dense layer."""

    def __init__(self, count=4, dtype=torch.float32):
        super().__init__()
        tables = {
            f"t{i}": fp.EmbeddingBag(9 + i, 4, mode=MODES[i % 4], sparse=i % 2 == 0)
            for i in range(count)
        }
        self.tables = fp.EmbeddingBagCollection(tables)
        self.words, self.top = fp.Embedding(9, 4, sparse=True), nn.Linear(4 * count, 4)
        self.to(DEVICE, dtype)
        self.offsets, self.weights = moved(T([0, 1, 6]), torch.rand(6, dtype=dtype))

    def forward(self, ids):
        forms = ids, (ids.flatten(), self.offsets), (ids.flatten(), self.offsets, self.weights), ids
        inputs = {name: forms[i % 4] for i, name in enumerate(self.tables.embedding_bags)}
        return (self.top(self.tables(inputs)) * self.words(ids[:, 0])).float().sin().sum()


def train(model, optimizer, ids, clip=None):
    optimizer.zero_grad()
    (loss := model(ids)).backward()
    if clip:
        clip(model.parameters(), 0.5)
    optimizer.step()
    return loss.detach()


def batches(count):
    return torch.randint(9, (count, 2, 3), device=DEVICE)


def everything(model, optimizer):
    return copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])


def are_deferred(model):
    return all(unmultiplied(x.grad) for name, x in model.named_parameters() if "top" not in name)


CLIPS = {"none": None, "ours": fp.optim.clip_grad_norm_, "torch": nn.utils.clip_grad_norm_}
CLIPS["by value"] = fp.optim.clip_grad_value_


@pytest.mark.parametrize("clip", CLIPS)
def test_nothing_is_read_inside_a_block(clip):
    model, (first, second) = Model(), batches(2)
    twin = copy.deepcopy(model)
    optimizer, plain = (make("Adam", x.parameters(), defer=x is model) for x in (model, twin))
    with fp.deferred_checks():
        train(model, optimizer, first, CLIPS[clip])
        with watching(optimizer) as seen:
            train(model, optimizer, second, CLIPS[clip])
    assert not seen.waits and are_deferred(model)
    for ids in first, second:
        train(twin, plain, ids, CLIPS[clip])
    assert_close(everything(model, optimizer), everything(twin, plain))


def test_outside_a_block_only_the_lookups_wait():
    model, (first, second) = Model(), batches(2)
    train(model, optimizer := make("Adam", model.parameters(), defer=True), first)
    optimizer.zero_grad()
    with watching() as forward:
        loss = model(second)
    with watching(optimizer) as rest:
        loss.backward()
        optimizer.step()
    assert len(forward.waits) == 2 and not rest.waits


@pytest.mark.parametrize("clip", ["none", "ours"])
def test_launches_do_not_grow_with_the_tables(clip):
    work = []
    for count in 8, 20:
        model, (first, second) = Model(count), batches(2)
        optimizer = make("Adam", model.parameters(), defer=True)
        with fp.deferred_checks():
            train(model, optimizer, first, CLIPS[clip])
            with watching(optimizer) as seen:
                train(model, optimizer, second, CLIPS[clip])
        work.append(Counter(seen.work))
    assert work[0] == work[1]


@pytest.mark.parametrize("form", ["matrix", "offsets", "lengths", "unpooled", "quantised"])
def test_a_small_call_is_one_launch_and_nothing_else(form):
    table = (fp.Embedding if form == "unpooled" else fp.EmbeddingBag)(9, 8, device=DEVICE)
    table = fp.quantize(table.eval()) if form == "quantised" else table
    ids, bounds = batches(1)[0], T([0, 2], device=DEVICE)
    inputs = {form: bounds} if form in ("offsets", "lengths") else {}
    ids = ids.flatten() if form == "offsets" else ids
    with fp.deferred_checks():
        table(ids, **inputs)
        with watching() as seen:
            table(ids, **inputs)
    assert (seen.work, seen.waits) == (["_gather" if form == "unpooled" else "_pool_one"], [])


@pytest.mark.parametrize("good_steps", [0, 1])
@pytest.mark.parametrize(
    ("name", "options"),
    [("Adam", {}), ("Adam", {"capturable": True}), ("SGD", {"momentum": 0.9, "dampening": 0.5})],
)
def test_no_step_is_taken_from_a_bad_id_on(name, options, good_steps):
    model, all_ids, losses = Model(), batches(2), []
    twin, bad = copy.deepcopy(model), all_ids[0].clone()
    optimizer, other = (make(name, x.parameters(), **options, defer=True) for x in (model, twin))
    bad[1, 2] = 9  # which only the smallest table lacks
    with pytest.raises(IndexError, match=r"ids\[1, 2\] = 9 is outside"), fp.deferred_checks():
        losses += [train(model, optimizer, x) for x in (*all_ids[:good_steps], bad, all_ids[1])]
    assert [bool(x.isnan()) for x in losses] == [False] * good_steps + [True, True]
    train(model, optimizer, all_ids[1])
    for ids in (*all_ids[:good_steps], all_ids[1]):
        train(twin, other, ids)
    assert_close(everything(model, optimizer), everything(twin, other), rtol=0, atol=0)


def test_a_step_that_could_not_skip_itself_raises_first():
    """Without ``defer``, a dense layer is stepped by torch."""
    model, bad = Model(), T([[0, 1, 2], [3, 4, 99]], device=DEVICE)
    groups = [{"params": [*model.tables.parameters(), model.words.weight], "defer": True}]
    optimizer = make("Adam", [*groups, {"params": model.top.parameters()}])
    before, after = everything(model, optimizer), []
    with pytest.raises(IndexError), fp.deferred_checks():
        after.append(train(model, optimizer, bad))
    assert not after
    assert_close(everything(model, optimizer), before, rtol=0, atol=0)


@pytest.mark.parametrize("closure", [None, "by place", "by name"])
def test_torchs_optimizer_beside_ours_raises_first(closure):
    model, bad = Model(), T([[0, 1, 2], [3, 4, 99]], device=DEVICE)
    ours = make("Adam", [*model.tables.parameters(), model.words.weight], defer=True)
    theirs, before = torch.optim.Adam(model.top.parameters()), everything(model, ours)
    with pytest.raises(IndexError), fp.deferred_checks():
        if closure == "by place":
            theirs.step(lambda: train(model, ours, bad))
        elif closure == "by name":
            theirs.step(closure=lambda: train(model, ours, bad))
        else:
            train(model, ours, bad)
            theirs.step()
    assert_close(everything(model, ours), before, rtol=0, atol=0)
    assert not theirs.state and not _global_optimizer_pre_hooks


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gradient_scaler_leaves_it_deferred(dtype):
    results = []
    for defer in False, True:
        torch.manual_seed(0)
        model, scaler = Model(), torch.amp.GradScaler(DEVICE, init_scale=4)
        model.words.to(dtype)  # which, being sparse, has a float32 gradient
        optimizer = make("Adagrad", model.parameters(), eps=0.1, defer=defer)
        for ids, factor in zip(batches(3), [1, torch.inf, 1], strict=True):
            optimizer.zero_grad()
            scaler.scale(model(ids) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            assert are_deferred(model) is defer
        results.append(everything(model, optimizer))
        assert scaler.get_scale() == 2
    assert_close(*results)


def test_values_that_were_taken_from_a_deferred_gradient_are_its_own():
    bag = bag_of(torch.ones(3, 1), sparse=True)
    optimizer = fp.optim.SGD(bag.parameters(), lr=1, defer=True)
    bag(T([[2, 0, 2]], device=DEVICE)).sum().backward()
    values = bag.weight.grad._values()
    assert values.mul_(2).tolist() == [[2], [4]] and values.shape == (2, 1)
    optimizer.step()
    assert bag.weight.tolist() == [[-1], [1], [-3]]
