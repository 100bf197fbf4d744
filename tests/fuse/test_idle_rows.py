"""Rows that are left behind end up where torch's steps would have taken them."""

import copy
import gc
import itertools
from functools import partial

import long_run
import pytest
import torch
import torch.nn.functional as F
from conftest import NATIVE
from devices import DEVICE
from faults import at_each_place, cut_short
from helpers import T, same_bits
from torch import nn, optim
from torch.testing import assert_close
from twins import ROWS, WIDTH, Net, Twins, adam, ids_at, is_behind, plain_step

import fused_pool as fp
from fused_pool._fuse import idle
from fused_pool._weight.guard import guard_of

pytestmark = [
    pytest.mark.usefixtures("any_size", "one_thread"),
    pytest.mark.filterwarnings("error:.*speed-up"),
]
RULES = [
    ("SGD", {"weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.8, "nesterov": True, "weight_decay": 0.2, "fused": True}),
    ("Adam", {"eps": 1e-3}),
    ("Adam", {"amsgrad": True, "betas": (0.5, 0.99), "eps": 0.1, "foreach": True}),
    ("AdamW", {"weight_decay": 0.3, "eps": 1e-4, "maximize": True, "fused": True}),
    ("AdamW", {"amsgrad": True, "eps": 1e-3}),
    ("RMSprop", {"eps": 1e-3}),
    ("RMSprop", {"centered": True, "momentum": 0.5, "alpha": 0.9, "eps": 0.1}),
]
LAZY = "deferred; a step costs only the rows that are looked up"


@pytest.fixture(autouse=True)
def _old_rows(monkeypatch):
    monkeypatch.setattr(idle, "oldest_age", lambda table: 7)


def rule(name, options, home=optim):
    return partial(getattr(home, name), lr=0.05, **options)


def wide(width, dtype):
    net = Net(nn.Embedding(ROWS, width, padding_idx=3))
    net.layer = nn.Linear(width, 1)
    return net.to(dtype)


def scheduled(model, optimizer, ids):
    loss, group = plain_step(model, optimizer, ids), optimizer.param_groups[0]
    group["lr"] = 0.01 * float(ids[0, 0] % 4)  # which is now and then 0
    if "betas" in group:
        group["betas"] = 0.7 + 0.005 * float(ids[0, 1]), group["betas"][1]
    elif group["momentum"]:
        group["momentum"] = 0.7 + 0.005 * float(ids[0, 1])
    return loss


def follow(make, width, dtype, steps, device="cpu", make_twins=None):
    twins = Twins(wide(width, dtype).to(device), make, make_twins)
    tolerance = {"rtol": 1e-11, "atol": 1e-12} if dtype is torch.float64 else {}
    twins.train(steps, scheduled, looks=False, **tolerance)
    assert is_behind(twins.weight) and LAZY in str(twins.fusion)
    twins.check(**tolerance)


@pytest.mark.parametrize(("name", "options"), RULES)
def test_rules(name, options, isa):
    for width, dtype in (1, torch.float64), (31, torch.float64), (31, torch.float32):
        follow(rule(name, options), width, dtype, 30)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "options"), RULES)
@pytest.mark.parametrize(("width", "dtype"), [(3, torch.float64), (20, torch.float32)])
def test_rules_on_triton(name, options, width, dtype, triton):
    follow(rule(name, options), width, dtype, 12, DEVICE)


@pytest.mark.parametrize(("name", "options"), RULES[::3])
def test_our_optimizers(name, options, device):
    make = rule(name, options, fp.optim)
    follow(make, 4, torch.float64, 12, device)


@pytest.mark.parametrize("home", [optim, fp.optim])
def test_our_modules(home, device):
    def use(tables, ids):
        return tables({"a": ids, "b": ids[:, :1]}).view(-1, WIDTH) + tables.weight_of(ids).mean(0)

    bag = fp.EmbeddingBag(ROWS, WIDTH, mode="sqrtn", padding_idx=2)
    (tables := fp.EmbeddingBagCollection({"a": bag, "b": bag})).weight_of = bag
    twins = Twins(Net(tables, use).double().to(device), rule("AdamW", {"eps": 1e-3}, home))
    assert is_behind(twins.train(9, looks=False).ours.table.weight_of.weight)
    twins.check()


def long_runs():
    """By default one rule of each closed form, the series and the matrix; in full, all of them.

    The baseline kernels have no fused multiply-add, and so round more often.
    """
    best, baseline = NATIVE[0], NATIVE[-1]
    sample = ("AdamW", long_run.OLDEST[1], best), ("SGD", long_run.OLDEST[0], baseline)
    for case in itertools.product(long_run.RULES, long_run.OLDEST, (best, baseline)):
        yield pytest.param(*case, marks=[pytest.mark.exhaustive] * (case not in sample))


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize(("name", "oldest", "isa"), list(long_runs()), indirect=["isa"])
def test_ten_thousand_steps_err_at_most_twice_as_much_as_float32_torch(name, oldest, isa):
    ratios, way = long_run.error_ratios(name, oldest)
    assert LAZY in way and (" but in " not in way or " but in 1 of " in way)
    for key, own in ratios.items():
        assert own.max() <= 2, key


@pytest.mark.parametrize("betas", [(0.9, 0.95), (0.99, 0.999), (0.99, 0.9), (0, 0.9), (0.5, 0)])
def test_any_betas_are_right_and_those_that_outrun_the_series_say_so(betas, monkeypatch):
    monkeypatch.setattr(idle, "oldest_age", lambda table: 1000)
    table, ids = nn.Embedding(ROWS, 9), torch.arange(ROWS)
    upstream = torch.randn(ROWS, 9) * 10.0 ** torch.arange(-12, -3)
    nn.init.zeros_(table.weight)
    ends = []
    for own in table, copy.deepcopy(table), copy.deepcopy(table).double():
        optimizer = optim.Adam(own.parameters(), betas=tuple(map(float, betas)))
        way = fp.fuse(own, optimizer) if own is table else None
        for step in range(400):
            optimizer.zero_grad()
            own(ids[: ROWS if step in (0, 20) else 0]).backward(
                upstream[: ROWS * (step in (0, 20))]
            )
            optimizer.step()
        ends.append((own.weight.detach().double(), str(way)))
    (ours, way), (torchs, _), (exact, _) = ends
    assert ((ours - exact).norm(dim=0) <= 2 * (torchs - exact).norm(dim=0)).all()
    assert "error bound" in way or betas[0] <= 0.9 * betas[1] / 0.95 or betas == (0.99, 0.999)
    assert "error bound" not in way or betas != (0, 0.9)


def test_idle_rows_are_not_touched(monkeypatch):
    monkeypatch.undo()
    model = nn.Embedding(100_000, 32)
    fp.fuse(model, optimizer := optim.AdamW(model.parameters()))
    for step in range(30):
        if step == 2:
            before = (memory := guard_of(model.weight).rows(T([0]))).clone()
        plain_step(lambda ids: model(ids).sum(), optimizer, T([7, 99_999 - step]))
    assert 28 < (memory != before).any(1).sum() < 28 * (2 + 100_000 / 300)
    assert (model.weight != before).any(1).all()


@pytest.mark.parametrize("shape", [(2**13, 64), (2**19, 1), (10**6, 32), (10**9, 128)])
def test_a_row_costs_at_most_four_bytes(shape, monkeypatch):
    monkeypatch.undo()
    table = torch.empty(shape, device="meta")
    assert 2 * shape[0] + (idle.oldest_age(table) + 1) * (200 + 96) <= 4 * shape[0]


def test_nothing_grows_and_stamps_may_wrap():
    twins = Twins(wide(1, torch.float64), rule("AdamW", {"eps": 1e-3})).lag(20)
    laggard = guard_of(twins.weight).behind.catch_up
    steps, sums, lag = laggard.moment
    assert (sums.nbytes, lag.lines.nbytes, lag.stamps.nbytes) == (8 * 200, 8 * 192, 2 * ROWS)
    skipped = (2**15 - 30) // 7 * 7  # as if the run were that much longer
    lag.stamps.view(torch.int16).add_(skipped)
    laggard.moment = type(laggard.moment)(steps + skipped, sums, lag._replace(now=steps + skipped))
    assert twins.lag(30) and laggard.moment.lag.now < 30
    counts = [twins.lag(50) and (gc.collect(), len(gc.get_objects()))[1] for _ in range(2)]
    assert counts[1] - counts[0] < 10 and len(laggard.moment.sums) == 8
    twins.check()


def kept_gradient(model, optimizer, ids):
    if ids[0, 0] % 4 == 0:
        optimizer.zero_grad(set_to_none=bool(ids[0, 1] % 2))
    (loss := model(ids)).backward()
    optimizer.step()
    return loss.detach()


def late_backward(model, optimizer, ids):
    vectors = model.table(ids.flip(0) // 2)
    plain_step(model, optimizer, ids)
    optimizer.zero_grad()
    vectors.sum().backward()
    optimizer.step()
    return vectors.detach()


def micro_batches(model, optimizer, ids):
    optimizer.zero_grad()
    for some in ids:
        model(some).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    return norm


def sometimes_unused(model, optimizer, ids):
    model.table.requires_grad_(bool(ids[0, 0] % 3))
    return plain_step(model, optimizer, ids)


def with_evaluation(model, optimizer, ids):
    with torch.inference_mode():
        weight, others = model.table.weight, ROWS - 1 - ids
        seen = weight[others - ROWS].sum(1) + F.embedding_bag(others.int(), weight, mode="max")
        seen = seen.float().to(weight) + weight.new_ones(1) + ids[0, 0].type_as(weight)
    return seen + optimizer.step(partial(plain_closure, model, optimizer, ids))


def step_in_inference_mode(model, optimizer, ids):
    loss = plain_closure(model, optimizer, ids)
    with torch.inference_mode():
        optimizer.step()
    return loss


def plain_closure(model, optimizer, ids):
    optimizer.zero_grad()
    (loss := model(ids)).backward()
    return loss.detach()


@pytest.mark.parametrize(
    "step",
    [
        kept_gradient,
        late_backward,
        micro_batches,
        sometimes_unused,
        with_evaluation,
        step_in_inference_mode,
    ],
)
def test_loops(step, device, parts):
    twins = Twins(Net().double().to(device), rule("AdamW", {"eps": 1e-3})).lag(10, step)
    assert LAZY in str(twins.fusion) and "used between" not in str(twins.fusion)
    twins.check()


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_max_norm_rescales_only_its_own_rows(kind, device):
    Twins(Net(kind(ROWS, WIDTH, max_norm=0.8)).double().to(device)).lag(10).check()


def test_overflow_skips_the_idle_rows_step_too():
    twins = Twins(Net(), rule("AdamW", {"fused": True, "eps": 1e-3}))
    scalers = {model: torch.amp.GradScaler("cpu", init_scale=64) for model, _ in twins.sides}

    def step(model, optimizer, ids):
        optimizer.zero_grad()
        scalers[model].scale(model(ids) * (torch.inf if twins.steps in (2, 5) else 1)).backward()
        scalers[model].step(optimizer)
        return T(scalers[model].update() or 0)

    twins.lag(8, step).check()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("Adam", [{"weight_decay": 0.1}, {"weight_decay": 0}, {"eps": 1e-9}, {"lr": T(0.01)}]),
        ("SGD", [{"weight_decay": 0.1}, {"momentum": 0.5}, {"momentum": 0}, {"weight_decay": 0}]),
    ],
)
def test_settings_may_change_midway(name, changes):
    twins = Twins(Net().double(), rule(name, {})).train(4, looks=False)
    for change in changes:
        for _, optimizer in twins.sides:
            optimizer.param_groups[0].update(change)
        twins.train(4, looks=False)
    twins.check()


@pytest.mark.parametrize(("name", "options"), [RULES[1], RULES[4], RULES[8]])
def test_what_is_not_finite_stays_as_in_torch(name, options, device, monkeypatch):
    monkeypatch.setattr(idle, "oldest_age", lambda table: 1000)
    net = Net(use=lambda table, ids: table(ids.clamp(min=3)))
    net.table.weight.data[:2] = T([[-torch.inf], [torch.nan]])
    options = options | ({"alpha": 1e-6} if name == "RMSprop" else {})
    twins = Twins(net.to(device), rule(name, options)).train(1, equal_nan=True)
    for model, optimizer in twins.sides:
        for key in optimizer.state[model.table.weight].keys() & {"exp_avg_sq", "square_avg"}:
            optimizer.state[model.table.weight][key][2] = torch.inf
    twins.lag(10).check(equal_nan=True)


def run(model, optimizer, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        ids = (torch.rand(6000, generator=generator) ** 4 * len(model.weight)).long()
        optimizer.zero_grad()
        model(ids.to(model.weight.device)).sin().backward(torch.ones(6000, 24).to(model.weight))
        optimizer.step()
    assert is_behind(model.weight)
    return model.weight.detach(), *map(optimizer.state[model.weight].get, ("exp_avg", "exp_avg_sq"))


def fused_pair(home=optim, device="cpu"):
    torch.manual_seed(0)
    model = nn.Embedding(20_000, 24).to(device)
    fp.fuse(model, optimizer := home.AdamW(model.parameters()))
    return model, optimizer


def test_the_bits_do_not_depend_on_the_threads():
    ends = []
    for threads in 1, 2, 5, 2:
        torch.set_num_threads(threads)
        ends.append(run(*fused_pair(), range(20)))
    assert all(same_bits(a, b) for x in ends for a, b in zip(x, ends[0], strict=True))


@pytest.mark.gpu
@pytest.mark.large
def test_many_programs_that_want_one_row_catch_it_up_once(triton):
    model, optimizer = fused_pair(device=DEVICE)
    twin = copy.deepcopy(model)
    for own, its in (model, optimizer), (twin, optim.AdamW(twin.parameters(), 1e-3)):
        for step in range(4):
            plain_step(lambda ids, x=own: x(ids).sum(), its, T([step], device=DEVICE))
    ids = torch.randint(9, (3000,), device=DEVICE)
    assert is_behind(model.weight)
    assert_close(model(ids), twin(ids), rtol=5e-7, atol=0)


@pytest.mark.parametrize("home", [optim, fp.optim])
@pytest.mark.parametrize(("fuses_first", "maps"), [(False, False), (True, False), (True, True)])
def test_a_resumed_run_has_the_bits_of_the_one_that_saved(fuses_first, maps, home, tmp_path):
    model, optimizer = fused_pair(home)
    run(model, optimizer, range(10))
    checkpoint = model.state_dict(), optimizer.state_dict()  # which both programs go on holding
    torch.save(checkpoint, tmp_path / "saved")
    loaded = torch.load(tmp_path / "saved", mmap=maps)
    other = nn.Embedding(*model.weight.shape)
    others = other, home.AdamW(other.parameters())
    if fuses_first:
        fp.fuse(*others)
    for own, state in zip(others, loaded, strict=True):
        own.load_state_dict(state)
    if not fuses_first:
        fp.fuse(*others)
    assert all(map(same_bits, run(model, optimizer, range(10, 20)), run(*others, range(10, 20))))


def test_defer_without_fuse_sweeps():
    model = fp.Embedding(ROWS, WIDTH)
    optimizer = fp.optim.AdamW(model.parameters(), defer=True)
    for step in range(4):
        before = model.weight.detach().clone()
        plain_step(lambda ids: model(ids).sum(), optimizer, ids_at(step))
        assert type(model.weight) is nn.Parameter and (model.weight != before).all()
    assert {type(x) for x in optimizer.state[model.weight].values()} == {torch.Tensor}


def before_a_step(steps, home):
    torch.manual_seed(0)
    model = Net().double()
    model.layer.requires_grad_(False)
    twins = Twins(model, rule("AdamW", {"eps": 1e-3}, home)).train(steps, looks=False)
    for own, optimizer in twins.sides:
        plain_closure(own, optimizer, ids_at(0))
    return twins


def _step(twins):
    twins.optimizer.step()


@pytest.mark.parametrize("home", [optim, fp.optim])
@pytest.mark.parametrize(
    ("steps", "action"),
    [
        *((steps, _step) for steps in (0, 1, 4)),
        (4, lambda x: x.ours.table(ids_at(9))),
        (4, lambda x: x.weight.sum()),
        (4, lambda x: x.optimizer.state[x.weight]["exp_avg"].sum()),
    ],
)
def test_an_interrupt_leaves_no_row_half_caught_up(steps, action, home):
    outcomes = set()
    for twins in cut_short(partial(before_a_step, steps, home), action, KeyboardInterrupt):
        outcomes.add(int(twins.optimizer.state.get(twins.weight, {}).get("step", 0)) - steps)
        if twins.optimizer.state.get(twins.weight, {}).get("step", 0) > steps:
            twins.twin_optimizer.step()
        gc.collect(1)  # the frames that were cut short may hold an alias
        twins.lag(3).check()
    assert outcomes == ({0, 1} if action is _step else {0})


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("looks_up", [False, True])
def test_a_signal_handler_may_read_at_any_place_in_a_step(looks_up, steps):
    def read(twins):
        twins.kept = twins.ours.table(torch.arange(ROWS)) if looks_up else twins.weight.detach()[:]

    for twins in at_each_place(partial(before_a_step, steps, optim), _step, read):
        twins.twin_optimizer.step()
        if not looks_up:
            assert_close(twins.kept, twins.torchs.table.weight.detach())
        twins.train(2, looks=False).check()


def test_two_optimizers_may_step_one_table():
    def end(fuses):
        torch.manual_seed(0)
        model = Net().double()
        both = [adam(model.parameters()), optim.SGD(model.table.parameters(), 0.1, 0.9)]
        if fuses:
            fp.fuse(model, both)
        for step, which in enumerate(itertools.chain([0] * 4, [1] * 4, [0, 1] * 2)):
            plain_step(model, both[which], ids_at(step))
        return model.state_dict(), [x.state_dict()["state"] for x in both]

    assert_close(end(True), end(False))
