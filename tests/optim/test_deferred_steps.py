"""Steps with defer=True, against torch's optimizers and against our own without it."""

import copy
import io
import pickle

import pytest
import torch
from faults import cut_short
from formulas import NAMES, RULES, TORCH_RULES, Formula, make
from helpers import HALVES, MODES, T, random_bags, run_python, same_bits
from torch import nn
from torch.testing import assert_close

import fused_pool as fp
from fused_pool._grad.deferred import unmultiplied
from fused_pool.testing import reference

LAYOUTS = pytest.mark.parametrize("sparse", [False, True])


def bag_of(weight, **options):
    return fp.EmbeddingBag.from_pretrained(
        weight.clone(), freeze=False, **{"mode": "sum", "include_last_offset": True, **options}
    )


@LAYOUTS
@pytest.mark.parametrize(("name", "options"), RULES)
def test_every_rule(isa, name, options, sparse):
    """The last table has more rows than a tile and a task."""
    for rows, dim in [(9, 1), (9, 7), (9, 50), (9, 64), (700, 33)]:
        bag = bag_of(torch.randn(rows, dim, dtype=torch.float64), sparse=sparse)
        optimizer = make(name, bag.parameters(), **options, defer=True)
        formula = Formula(name, options, bag.weight)
        for lengths in ([2, 0, 1], [rows, rows], [0], [1]):
            optimizer.zero_grad()
            grad, touched = torch.zeros_like(bag.weight), set()
            for _ in range(2):
                ids, offsets = random_bags(lengths, rows - 1)
                upstream = torch.randn(len(lengths), dim, dtype=torch.float64)
                bag(ids, offsets).backward(upstream)
                grad.index_add_(0, ids, upstream.repeat_interleave(T(lengths), 0))
                touched |= {*ids.tolist()}
            optimizer.step()
            assert unmultiplied(bag.weight.grad)
            formula.step(grad, touched if sparse else range(rows))
            assert_close(bag.weight.detach(), formula.w)


@LAYOUTS
@pytest.mark.parametrize("mode", MODES)
def test_calls_of_every_form_add_up(isa, parts, mode, sparse):
    start = torch.randn(30, 21)
    weight, expected = nn.Parameter(start.clone()), start.double()
    optimizer = fp.optim.SGD([weight], lr=1, defer=True)
    for lengths, weighted, padding in [([3, 0, 9], 0, None), ([2100, 1], 1, 4), ([5], 0, 0)]:
        (ids, offsets), upstream = random_bags(lengths, 30), torch.randn(len(lengths), 21)
        weights = torch.rand(len(ids)) if weighted and mode != "max" else None
        options = {"mode": mode, "padding_idx": padding}
        out = fp.embedding_seq_pool(
            ids, weight, offsets, per_sample_weights=weights, sparse=sparse, **options
        )
        out.backward(upstream)
        by_bag = None if weights is None else weights.split(lengths)
        result = reference(
            ids.split(lengths), start, per_sample_weights=by_bag, grad_output=upstream, **options
        )
        expected[result.rows] -= result.grad_rows
    assert hasattr(unmultiplied(weight.grad).value, "marks") is (parts == "running")
    optimizer.step()
    assert_close(weight.detach(), expected.float(), rtol=1e-5, atol=1e-4)


@LAYOUTS
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", NAMES)
def test_half_tables_round_as_they_do_without(name, dtype, sparse):
    start, ids = torch.randn(900, 24).to(dtype), torch.randint(900, (50, 4))
    upstream, weights = torch.randint(-4, 5, (50, 24)).to(dtype), []  # whose sums are exact
    for defer in (False, True):
        bag = bag_of(start, sparse=sparse)
        optimizer = make(name, bag.parameters(), defer=defer)
        for _ in range(3):
            optimizer.zero_grad()
            bag(ids).backward(upstream)
            optimizer.step()
        weights.append(bag.weight)
    assert same_bits(*weights)


def regression(bag, dtype):
    torch.manual_seed(0)
    return nn.Sequential(bag(300, 12, mode="mean"), nn.Linear(12, 1)).to(dtype)


@pytest.mark.parametrize(("name", "options"), [("Adam", {}), ("AdamW", {"weight_decay": 0.1})])
def test_a_thousand_dense_steps_follow_torchs(name, options):
    """Rows that are left idle early go on moving, until their moments are denormal."""
    torch.set_num_threads(1)
    models = [regression(bag, torch.float32) for bag in (fp.EmbeddingBag, nn.EmbeddingBag)]
    models[0].load_state_dict(models[1].state_dict())
    optimizers = [
        getattr(fp.optim, name)(models[0].parameters(), **options, defer=True),
        getattr(torch.optim, name)(models[1].parameters(), **options),
    ]
    truth = torch.randn(300)
    for step in range(1000):
        ids = torch.randint(300 if step < 20 else 200, (32, 5))
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            (model(ids)[:, 0] - truth[ids].mean(1)).square().mean().backward()
            optimizer.step()
    assert unmultiplied(models[0][0].weight.grad)
    assert_close(*(model.state_dict() for model in models))
    for ours, torchs in zip(*(x.state.values() for x in optimizers), strict=True):
        assert_close(ours["exp_avg_sq"], torchs["exp_avg_sq"], rtol=1e-4, atol=0)
    assert torch.tensor(1e-40) * 2 > 0  # denormal numbers are flushed only within the step


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("name", "options"), TORCH_RULES)
def test_other_dense_parameters_follow_torchs(isa, name, options, dtype):
    ours = [torch.randn(shape, dtype=dtype) for shape in [(), (5,), (40_000,), (70, 3), (2, 3, 4)]]
    ours = [*map(nn.Parameter, [*ours, ours[3].clone().t(), ours[1] * 1j])]
    theirs = copy.deepcopy(ours)
    optimizers = [
        make(name, ours, **options, defer=True),
        getattr(torch.optim, name)(theirs, lr=0.1, **options),
    ]
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.rand_like(a) + 1  # far from 0, where a step's sign hangs on rounding
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert_close(ours, theirs)


@pytest.mark.cache
def test_a_dense_table_gets_no_gradient_of_its_size():
    code = """
        import resource, torch, fused_pool as fp
        bag = fp.EmbeddingBag(2**20, 64)
        optimizer = fp.optim.SGD(bag.parameters(), weight_decay=0.5, defer=True)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        bag(torch.arange(1000).view(100, 10)).sum().backward()
        fp.optim.clip_grad_norm_(bag.parameters(), 1)
        optimizer.step()
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """
    assert int(run_python(code=code).stdout) < 64 * 1024  # KiB, a quarter of the table


def model_and_optimizer(defer=True):
    torch.manual_seed(0)
    tables = {"a": fp.EmbeddingBag(9, 3), "b": fp.HashedEmbeddingBag(9, 2)}
    model = fp.EmbeddingBagCollection(tables, {"x": "a", "y": "b", "z": "a"})
    return model, fp.optim.AdamW(model.parameters(), lr=0.1, defer=defer)


def backward(model, step):
    ids = T([[1, 2], [4, 2]]) + step
    model({"x": ids % 9, "y": ids * 3, "z": ids % 2}).sin().sum().backward()


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        backward(model, step)
        backward(model, step + 5)
        optimizer.step()
    return [p.detach() for p in model.parameters()]


def test_micro_batches_list_the_rows_that_they_touch_and_have_kept(parts):
    """A sum of zero still moves Adam's row, and an evicted row's gradient does not."""
    results = []
    for defer in (False, True):
        torch.manual_seed(0)
        table = fp.HashedEmbeddingBag(4, 2, mode="sum", sparse=True)
        optimizer = fp.optim.Adam(table.parameters(), lr=0.1, defer=defer)
        for step in [[(1, 1), (2, 1), (3, 1)], [(1, 1), (1, -1), (2, 1)], [(3, 1), (1, 1), (2, 1)]]:
            optimizer.zero_grad()
            for raw_id, sign in step:
                table(T([[raw_id]])).mul(sign).sum().backward()
            if step[0][0] == 3:
                table(T([[7, 8]]))  # which evicts 3
                assert table.weight.grad.is_sparse
            optimizer.step()
        results.append((table.state_dict(), optimizer.state_dict()["state"]))
        assert table.weight.grad.coalesce().values().tolist() == [[1, 1]] * 2
    assert_close(*results)


def test_a_collection_with_evictions(parts):
    assert_close(*(train(*model_and_optimizer(defer), range(8)) for defer in (False, True)))


@pytest.mark.parametrize("change", ["reset_parameters", "load_state_dict"])
def test_a_hashed_table_that_is_replaced_before_the_step(parts, change):
    results = []
    for defer in (False, True):
        model, optimizer = model_and_optimizer(defer)
        table = model.embedding_bags["b"]
        state = copy.deepcopy(table.state_dict())
        backward(model, 0)
        table.reset_parameters() if change == "reset_parameters" else table.load_state_dict(state)
        backward(model, 1)
        optimizer.step()
        results.append(model.state_dict())
    assert_close(*results)


def test_it_resumes_bit_for_bit_and_goes_on_deferring():
    model, optimizer = model_and_optimizer()
    train(model, optimizer, range(3))
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    pickled, loaded = pickle.loads(pickle.dumps((model, optimizer))), model_and_optimizer()
    for target, state in zip(loaded, torch.load(io.BytesIO(file.getvalue())), strict=True):
        target.load_state_dict(state)
    expected = train(model, optimizer, range(3, 6))
    for other in (pickled, loaded):
        assert all(map(same_bits, train(*other, range(3, 6)), expected))
        assert all(unmultiplied(p.grad) for p in other[0].parameters())


@pytest.mark.parametrize("saved", [{}, {"defer": False}, {"defer": True}])
@pytest.mark.parametrize("defer", [False, True])
def test_only_a_groups_own_setting_is_saved_and_loaded(defer, saved):
    other = fp.optim.AdamW([{"params": model_and_optimizer()[0].parameters(), **saved}], defer=True)
    model, optimizer = model_and_optimizer(defer)
    optimizer.load_state_dict(other.state_dict())
    backward(model, 0)
    assert {bool(unmultiplied(p.grad)) for p in model.parameters()} == {saved.get("defer", defer)}


def test_it_is_a_setting_of_a_group():
    bags = [fp.EmbeddingBag(3, 2) for _ in range(2)]
    groups = [{"params": bags[0].parameters(), "defer": True}, {"params": bags[1].parameters()}]
    optimizer = fp.optim.SGD(groups)
    for expected in ([True, False], [False, True]):
        optimizer.zero_grad()
        sum(bag(T([[1]])) for bag in bags).sum().backward()
        assert [bool(unmultiplied(bag.weight.grad)) for bag in bags] == expected
        optimizer.param_groups[0]["defer"], optimizer.param_groups[1]["defer"] = False, True
        optimizer.step()
    with pytest.raises(TypeError, match="defer must be True or False"):
        fp.optim.SGD(bags[0].parameters(), defer="no")


def test_a_bad_gradient_raises_before_any_change():
    model, optimizer = model_and_optimizer()
    optimizer.add_param_group({"params": [bad := nn.Parameter(torch.ones(2))]})
    backward(model, 0)
    bad.grad = torch.sparse_coo_tensor([[2]], [1.0], (2,), check_invariants=False)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(IndexError, match="outside its parameter"):
        optimizer.step()
    assert_close(model.state_dict(), before, rtol=0, atol=0)


@LAYOUTS
@pytest.mark.parametrize("action", ["backward", "read", "step"])
def test_an_interrupt_leaves_the_gradient_and_the_step_whole(parts, action, sparse):
    def made():
        bag = bag_of(torch.ones(3, 1), sparse=sparse)
        optimizer = fp.optim.Adam(bag.parameters(), lr=1, defer=True)
        bag(T([[0, 2]])).sum().backward()
        return bag, optimizer, bag(T([[1, 2]])).sum()

    def seen(x):
        x[1].step()
        return repr((x[0].weight, x[0].weight.grad.to_dense(), x[1].state_dict()))

    act = {
        "backward": lambda x: x[2].backward(),
        "read": lambda x: x[0].weight.grad.to_dense(),
        "step": lambda x: x[1].step(),
    }[action]
    act(after := made())
    outcomes = {seen(x) for x in cut_short(made, act, KeyboardInterrupt)}
    assert outcomes and outcomes <= {seen(made()), seen(after)}
