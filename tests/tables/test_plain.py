"""The drop-ins beside torch's own."""

import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers import HALVES, T, random_bags
from torch import nn
from torch.testing import assert_close

import fused_pool as fp

IDS, STARTS = T([1, 2, 4, 5, 4, 3, 2, 9]), T([0, 4, 4])


def defaults(function):
    parameters = inspect.signature(function).parameters.values()
    return [(p.name, p.default) for p in parameters if p.kind is not p.KEYWORD_ONLY]


def test_signatures_are_torchs():
    assert defaults(fp.embedding_bag) == defaults(F.embedding_bag)
    assert defaults(fp.EmbeddingBag) == defaults(nn.EmbeddingBag)
    assert defaults(fp.EmbeddingBag.forward) == defaults(nn.EmbeddingBag.forward)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mode": "sum", "sparse": True},
        {"mode": "max", "padding_idx": -1},
        {"padding_idx": 4, "include_last_offset": True},
        {"max_norm": 0.7, "norm_type": 1.0, "padding_idx": 2},
        {"dtype": torch.float64},
    ],
)
def test_trains_as_torch_does(options):
    results = []
    for kind in (fp.EmbeddingBag, nn.EmbeddingBag):
        torch.manual_seed(1)
        bag = kind(10, 6, **options)
        optimizer = torch.optim.SGD(bag.parameters(), 0.1)
        for _ in range(3):
            ids, offsets = random_bags([3, 0, 5], 10)
            outs = [
                bag(ids, offsets if bag.include_last_offset else offsets[:-1]),
                bag(ids.view(2, 4).int()),
                bag(torch.nested.nested_tensor_from_jagged(ids, offsets)),
            ]
            optimizer.zero_grad()
            torch.cat(outs).sin().sum().backward()
            optimizer.step()
        results.append((outs, bag.weight))
    assert_close(*results)


def test_state_dicts_load_both_ways():
    ours, theirs = fp.EmbeddingBag(10, 3), nn.EmbeddingBag(10, 3)
    for target, source in [(ours, nn.EmbeddingBag(10, 3)), (theirs, ours)]:
        target.load_state_dict(source.state_dict())
        assert_close(target(IDS, STARTS), source(IDS, STARTS))


def test_from_pretrained_shares_the_tensor():
    table = torch.randn(10, 3)
    bag = fp.EmbeddingBag.from_pretrained(table, mode="sqrtn")
    assert type(bag) is fp.EmbeddingBag
    assert bag.weight.data_ptr() == table.data_ptr()
    assert not bag.weight.requires_grad
    assert_close(bag(IDS, lengths=T([4, 4])), table[IDS].view(2, 4, 3).sum(1) / 2)


@pytest.mark.parametrize("options", [{"mode": "min"}, {"padding_idx": 10}])
def test_bad_options_fail_at_construction(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fp.EmbeddingBag(10, 3, **options)


def assigned(bag):
    other = fp.EmbeddingBag(10, 3, sparse=True, device="meta")
    other.load_state_dict(copy.deepcopy(bag.state_dict()), assign=True)
    return other


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "clone", [lambda bag: bag, copy.deepcopy, lambda bag: pickle.loads(pickle.dumps(bag)), assigned]
)
def test_sparse_half_tables_accumulate_in_float32(dtype, clone):
    original = fp.EmbeddingBag(10, 3, sparse=True, dtype=dtype)
    bag = clone(original)
    assert torch.equal(bag(IDS, STARTS), original(IDS, STARTS))
    for _ in range(2):
        bag(torch.zeros(3001, 1, dtype=torch.long)).sum().backward()
    assert bag.weight.grad.dtype == torch.float32
    assert bag.weight.grad.to_dense()[0, 0] == 6002


@pytest.mark.parametrize("sparse", [False, True])
def test_changing_dtype_with_a_gradient_pending(sparse):
    bag = fp.EmbeddingBag(10, 3, mode="sum", sparse=sparse)
    for step, dtype in enumerate([torch.half, torch.double, torch.bfloat16, torch.float], 1):
        bag.to(dtype)(T([[1]])).sum().backward()
        assert bag.weight.grad.dtype == (torch.float32 if sparse and dtype in HALVES else dtype)
        assert bag.weight.grad.to_dense()[1, 0] == step


@pytest.mark.parametrize("sparse", [False, True])
def test_meta_device(sparse):
    with torch.device("meta"):
        bag = fp.EmbeddingBag(10, 3, padding_idx=0, sparse=sparse)
    out = bag(IDS.to("meta"), STARTS.to("meta"))
    assert (out.is_meta, out.shape) == (True, (3, 3))
    out.sum().backward()
    assert (bag.weight.grad.shape, bag.weight.grad.is_sparse) == ((10, 3), sparse)
    bag.to_empty(device="cpu").reset_parameters()
    assert_close(bag(IDS, STARTS), F.embedding_bag(IDS, bag.weight, STARTS))


def test_max_norm_is_seen_by_autograd():
    bag = fp.EmbeddingBag(10, 3, max_norm=0.1)
    square = bag.weight.square()
    bag(IDS, STARTS)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        square.sum().backward()


def test_max_norm_spares_ids_past_a_rows_length():
    bag = fp.EmbeddingBag.from_pretrained(torch.full((3, 1), 5.0), max_norm=1.0)
    bag(T([[0, 1, 99]]), lengths=T([1]))
    assert_close(bag.weight.flatten(), T([1.0, 5, 5]))


def test_convert():
    model = nn.ModuleDict({"a": nn.EmbeddingBag(10, 3), "b": nn.Sequential(nn.EmbeddingBag(10, 3))})
    model["again"] = model["a"]
    calls = []
    model["a"].register_forward_hook(lambda *_: calls.append(1))
    parameters, before = list(model.parameters()), model["a"](IDS, STARTS)
    assert fp.convert(model) is model
    assert type(model["again"]) is type(model["b"][0]) is fp.EmbeddingBag
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert_close(model["a"](IDS, lengths=T([4, 0, 4])), before)
    assert len(calls) == 2
    assert type(fp.convert(nn.EmbeddingBag(2, 2))) is fp.EmbeddingBag


def test_convert_leaves_subclasses_with_a_warning():
    class Custom(nn.EmbeddingBag):
        pass

    with pytest.warns(UserWarning, match="was not converted"):
        assert type(fp.convert(Custom(2, 2))) is Custom


def test_parametrized_table():
    bag = nn.utils.parametrizations.weight_norm(fp.EmbeddingBag(10, 3))
    assert_close(bag(IDS, STARTS), F.embedding_bag(IDS, bag.weight, STARTS))
    bag.double()(IDS, STARTS).sum().backward()
    assert all(p.grad is not None for p in bag.parameters())


def test_fx_symbolic_trace():
    model = nn.Sequential(fp.EmbeddingBag(10, 3, sparse=True), nn.ReLU())
    traced = pickle.loads(pickle.dumps(torch.fx.symbolic_trace(model)))
    assert_close(traced(IDS.view(2, 4)), model(IDS.view(2, 4)))
