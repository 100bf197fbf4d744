"""The rules against torch's optimizers and plain formulas, and their state."""

import copy
import inspect
import io
import math
import pickle
import warnings

import pytest
import torch
from formulas import NAMES, OWN_RULES, RULES, TORCH_RULES, Formula, make
from helpers import HALVES, T, column, powers, same_bits
from torch import nn
from torch.testing import assert_close

import fused_pool as fp


def sparse(rows, values, shape):
    indices = torch.as_tensor(rows, dtype=torch.long)[None]
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("name", "options"), RULES)
def test_sparse_steps(default_backend, name, options, dtype):
    for shape in [(9,), (9, 1), (9, 7), (9, 16), (9, 32), (9, 50), (9, 64), (9, 2, 3)]:
        parameter = nn.Parameter(torch.randn(shape, dtype=dtype))
        first = parameter.detach().clone()
        optimizer, formula = make(name, [parameter], **options), Formula(name, options, parameter)
        for count in [3, 12, 0, 5, 1, 6]:
            rows = torch.randint(8, (count,)).tolist()  # unsorted, with repeats
            parameter.grad = sparse(rows, torch.randn(count, *shape[1:], dtype=dtype), shape)
            formula.step(parameter.grad.double().to_dense(), rows)
            optimizer.step()
            assert_close(parameter.detach(), formula.w.to(dtype))
        assert torch.equal(parameter[8], first[8])


@pytest.mark.parametrize(
    ("name", "options", "how"),
    [
        (*rule, how)
        for rule in TORCH_RULES
        for how in ({}, {"foreach": True}, {"fused": True})
        if not (rule[0] == "RMSprop" and "fused" in how)  # which it does not have
    ],
)
def test_dense_steps_are_torchs_own(name, options, how):
    ours = [nn.Parameter(torch.randn(shape)) for shape in [(), (5,), (4, 3)]]
    theirs = copy.deepcopy(ours)
    optimizers = [
        make(name, ours, **options, **how),
        getattr(torch.optim, name)(theirs, lr=0.1, **options, **how),
    ]
    for step in range(4):
        for i, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            if i <= step or "fused" in how:  # torch's fused SGD cannot start its buffers apart
                a.grad = torch.randn_like(a)
                b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
        assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "options"), OWN_RULES)
@pytest.mark.parametrize("transposed", [False, True])
def test_dense_and_sparse_steps_mixed(default_backend, name, options, transposed):
    for shape in [(6,), (6, 5), (6, 2, 3)]:
        data = torch.randn(shape[::-1]).transpose(0, -1) if transposed else torch.randn(shape)
        parameter = nn.Parameter(data)
        optimizer, formula = make(name, [parameter], **options), Formula(name, options, parameter)
        for step in range(4):
            rows = [1, 4] if step % 2 else list(range(6))
            grad = sparse(rows, torch.randn(len(rows), *shape[1:]), shape)
            parameter.grad = grad if step % 2 else grad.to_dense()
            formula.step(grad.double().to_dense(), rows)
            optimizer.step()
            assert_close(parameter.detach(), formula.w.float())


@pytest.mark.parametrize("name", NAMES)
def test_scalar_and_empty_parameters(default_backend, name):
    scalar, vector = nn.Parameter(T(2.0)), nn.Parameter(T([2.0]))
    parameters = [scalar, vector, nn.Parameter(torch.zeros(0, 3)), nn.Parameter(torch.zeros(3, 0))]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    make(name, parameters).step()
    assert scalar.item() == vector.item() != 2


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "RMSprop", "Adam", "AdamW"])
def test_arguments_are_torchs(name):
    def arguments(kind):
        return [(p.name, p.default) for p in inspect.signature(kind).parameters.values()]

    assert arguments(getattr(fp.optim, name)) == [
        *arguments(getattr(torch.optim, name)),
        *[("capturable", False)] * (name in ("SGD", "Adagrad")),
        ("seed", 0),
        ("defer", False),
    ]


def test_known_answers():
    def train(name, passes=1, **options):
        table = powers()
        optimizer = make(name, [table], **options)
        for _ in range(passes):
            fp.embedding_seq_pool(T([[1]]), table, sparse=True).sum().backward()
        optimizer.step()
        return column(table)

    assert train("AdamW", weight_decay=0.1) == [1, pytest.approx(9.8), 100, 1000]
    assert train("Adagrad", passes=2, lr=1) == [1, 9, 100, 1000]


def test_momentum_state_does_not_grow():
    bag = fp.EmbeddingBag(50, 2, sparse=True)
    optimizer = fp.optim.SGD(bag.parameters(), momentum=0.9)
    for _ in range(200):
        optimizer.zero_grad()
        bag(torch.randint(50, (4, 3))).sum().backward()
        optimizer.step()
    assert optimizer.state[bag.weight]["momentum_buffer"].untyped_storage().nbytes() == 50 * 2 * 4


def test_gradient_that_lists_elements(default_backend):
    parameter = nn.Parameter(torch.ones(3, 2))
    parameter.grad = torch.sparse_coo_tensor(
        [[2, 0, 2], [1, 0, 1]], [1.0, 2, 3], (3, 2), check_invariants=True
    )
    fp.optim.SGD([parameter], lr=1, weight_decay=0.5).step()
    assert parameter.tolist() == [[-1.5, 0.5], [1, 1], [0.5, -3.5]]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("start", [1.0, -3.0, 0.0])
@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.large
def test_small_updates_of_half_tables_are_not_lost(default_backend, dtype, start, dense):
    parameter = nn.Parameter(torch.full((200, 51), start, dtype=dtype))
    spacing = torch.finfo(dtype).eps * (abs(start) or torch.finfo(torch.float16).tiny)
    optimizer = fp.optim.SGD([parameter], lr=spacing / 16)
    parameter.grad = (
        torch.ones_like(parameter) if dense else torch.ones_like(parameter).to_sparse(1)
    )
    for _ in range(64):
        optimizer.step()
    moved = (start - parameter.double()) / spacing
    assert moved.mean().item() == pytest.approx(4, abs=0.1)
    # The noise is independent between rows and between columns.
    assert (moved.mean(0) - 4).abs().max() < 0.7
    assert (moved.mean(1) - 4).abs().max() < 1.4


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.large
def test_rounding_keeps_every_exact_value(default_backend, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(-1, 32)
    parameter = nn.Parameter(values.clone())
    parameter.grad = torch.zeros_like(parameter)
    fp.optim.SGD([parameter]).step()
    assert_close(parameter.detach(), values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("name", "options"), RULES)
def test_half_step_is_the_float32_step_rounded(default_backend, name, options, dtype):
    half = nn.Parameter(torch.randn(9, 21).to(dtype))
    wide = nn.Parameter(half.float())
    half.grad = sparse([1, 5], torch.randn(2, 21).to(dtype), (9, 21))
    wide.grad = half.grad.float()
    optimizer = make(name, [half, wide], **options)
    optimizer.step()
    assert_close(half.float(), wide, rtol=torch.finfo(dtype).eps, atol=2**-24)
    assert_close(optimizer.state[half], {"step": T(1.0), **optimizer.state[wide]})


def model_and_optimizer(name, options, dtype):
    model = nn.Sequential(fp.EmbeddingBag(3000, 19, sparse=True), nn.Linear(19, 2)).to(dtype)
    return model, make(name, model.parameters(), **{"lr": 0.01, **options})


def train(model, optimizer, steps):
    for step in steps:
        ids = torch.randint(3000, (300, 9), generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        model(ids).float().sin().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("name", "options"), RULES)
def test_resumes_bit_for_bit(name, options, dtype):
    model, optimizer = model_and_optimizer(name, {**options, "seed": 5}, dtype)
    train(model, optimizer, range(3))
    file = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    pickled = pickle.loads(pickle.dumps((model, optimizer)))
    train(model, optimizer, range(3, 6))

    loaded = model_and_optimizer(name, {}, dtype)
    file.seek(0)
    for target, state in zip(loaded, torch.load(file, weights_only=True), strict=True):
        target.load_state_dict(state)
    for other_model, other_optimizer in (loaded, pickled):
        states = [x for state in other_optimizer.state.values() for x in state.values()]
        assert all(x.dtype == torch.float32 for x in states if torch.is_tensor(x))
        train(other_model, other_optimizer, range(3, 6))
        assert all(map(same_bits, model.parameters(), other_model.parameters()))


def test_rounding_depends_on_the_seed_and_not_on_threads(isa):
    def result(seed, threads):
        torch.set_num_threads(threads)
        parameter = nn.Parameter(torch.ones(9000, 16, dtype=torch.float16))
        parameter.grad = torch.ones_like(parameter).to_sparse(1)
        fp.optim.Adam([parameter], lr=1e-4, seed=seed).step()
        return parameter

    assert same_bits(result(1, 1), result(1, 2))
    assert not same_bits(result(1, 1), result(2, 1))


@pytest.mark.parametrize(("name", "options"), TORCH_RULES)
def test_state_moves_to_and_from_torchs_optimizer(name, options):
    kinds = [getattr(torch.optim, name), getattr(fp.optim, name)]
    results = []
    for order in ([0, 0, 0], [0, 1, 0], [1, 0, 1]):
        torch.manual_seed(0)
        parameter, state = nn.Parameter(torch.randn(4, 3)), None
        for kind in order:
            optimizer = kinds[kind]([parameter], lr=0.1, **options)
            if state:
                optimizer.load_state_dict(state)
            parameter.grad = torch.randn(4, 3)
            optimizer.step()
            state = optimizer.state_dict()
        results.append(parameter)
    assert all(same_bits(results[0], other) for other in results)


def test_state_that_does_not_fit_is_refused_whole():
    parameter = nn.Parameter(torch.ones(4, 3))
    parameter.grad = torch.ones(4, 3)
    optimizer, *others = (make(name, [parameter]) for name in ("RowwiseAdagrad", "Adagrad", "Adam"))
    for each in (optimizer, *others):
        each.step()
    before, newer = copy.deepcopy(optimizer.state_dict()), copy.deepcopy(optimizer.state_dict())
    newer["param_groups"][0]["format_version"] = 2
    saved = [other.state_dict() for other in others] + [newer]
    for state, message in zip(saved, [r"shape \[4\]", "keeps", "version 2"], strict=True):
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(state)
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]
    assert_close(optimizer.state_dict()["state"], before["state"])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"lr": -1}),
        ("SGD", {"lr": math.nan}),
        ("SGD", {"lr": "0.1"}),
        ("SGD", {"nesterov": True}),
        ("SGD", {"differentiable": True}),
        ("SGD", {"seed": 1.5}),
        ("Adagrad", {"eps": -1}),
        ("Adam", {"betas": (0.9, 1.0)}),
        ("Adam", {"betas": 0.9}),
        ("AdamW", {"weight_decay": math.inf}),
        ("RMSprop", {"alpha": -1}),
        ("FTRL", {"l1": -1}),
    ],
)
def test_bad_settings_raise_before_any_change(name, options):
    a, b = powers(), powers()
    refusal = pytest.raises((TypeError, ValueError), match=next(iter(options)))
    with refusal:
        make(name, [a], **options)
    with refusal:
        make(name, [{"params": [a], **options}])
    optimizer = make(name, [{"params": [a]}, {"params": [b]}])
    optimizer.step()
    a.grad, b.grad = torch.ones(4, 1), torch.ones(4, 1)
    optimizer.param_groups[1].update(options)
    with refusal:
        optimizer.step()
    assert column(a) == column(b) == [1, 10, 100, 1000]


@pytest.mark.parametrize("rows", [[4], [-1], [2, 2**40, 1], [0, -(2**63)], [-(2**63), 2**63 - 1]])
def test_malformed_gradient_raises_before_any_change(default_backend, rows):
    a, b, c = powers(), powers(), powers()
    a.grad, b.grad = torch.ones(4, 1), sparse([1], torch.ones(1, 1), (4, 1))
    c.grad = sparse(rows, torch.ones(len(rows), 1), (4, 1))
    optimizer = fp.optim.Adam([a, b, c])
    for action in (optimizer.step, lambda: fp.optim.clip_grad_norm_([a, b, c], 0.1)):
        with pytest.raises(IndexError, match="outside its parameter of shape"):
            action()
    assert column(a) == column(b) == [1, 10, 100, 1000]
    assert (column(a.grad), column(b.grad)) == ([1, 1, 1, 1], [0, 1, 0, 0])
    assert not optimizer.state


def test_step_is_seen_by_autograd():
    table = powers()
    square = table.square()
    table.grad = sparse([1], torch.ones(1, 1), (4, 1))
    fp.optim.SGD([table]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        square.sum().backward()


@pytest.mark.parametrize("name", NAMES)
def test_a_step_is_not_recorded(name):
    parameter = nn.Parameter(torch.ones(2, 1))
    parameter.grad = sparse([0], torch.ones(1, 1), (2, 1))
    before = torch.is_warn_always_enabled()
    torch.set_warn_always(True)
    try:
        optimizer = make(name, [parameter])
        optimizer.param_groups[0]["lr"] = T(0.1, requires_grad=True)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            optimizer.step()
    finally:
        torch.set_warn_always(before)
    assert parameter[0] < 1 and parameter[1] == 1
