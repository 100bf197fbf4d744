"""A fused optimizer stays the one that it was, and steps as it would have."""

import copy
import gc
import weakref
from functools import partial

import pytest
import torch
from devices import DEVICE
from faults import cut_short
from formulas import OWN_RULES, TORCH_RULES
from helpers import T, same_bits
from torch import nn, optim
from torch.testing import assert_close
from twins import ROWS, WIDTH, Net, Twins, adam, ids_at, is_behind, plain_step

import fused_pool as fp

pytestmark = [pytest.mark.usefixtures("any_size"), pytest.mark.filterwarnings("error:.*speed-up")]
KERNELS = [("SGD", {"momentum": 0.5}), ("Adam", {}), ("AdamW", {"amsgrad": True})]
KERNELS = [(name, own | {how: True}) for name, own in KERNELS for how in ("fused", "foreach")]
SPARSE_RULES = [
    ("SparseAdam", {"eps": 0.01}),
    ("SparseAdam", {"maximize": True, "betas": (0.5, 0.6)}),
    ("Adagrad", {"lr_decay": 0.1, "maximize": True}),
]


def rule(name, options, home=optim):
    return partial(getattr(home, name), lr=0.1, **options)


def with_l2(table, ids):
    return table(ids) + 0.01 * table.weight.square().sum()


def sparse_net():
    net = Net(nn.Embedding(ROWS, WIDTH, sparse=True, padding_idx=7)).double()
    net.layer.requires_grad_(False)
    return net


@pytest.mark.parametrize("use", [None, with_l2])
@pytest.mark.parametrize(("name", "options"), TORCH_RULES + KERNELS)
def test_torchs_rules(name, options, use, isa):
    assert Twins(Net(use=use).double(), rule(name, options)).train(5).is_deferred()


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "options"), TORCH_RULES + KERNELS)
def test_torchs_rules_on_triton(name, options, triton):
    net = Net(use=with_l2).double()
    if options.get("fused") or name == "Adagrad":  # whose state would stay behind
        net.to(DEVICE)
    twins = Twins(net, rule(name, options))
    for model, _ in twins.sides:
        model.to(DEVICE)
    assert twins.train().is_deferred()


@pytest.mark.parametrize(("name", "options"), SPARSE_RULES)
def test_torchs_rules_for_sparse_gradients(name, options, device):
    twins = Twins(sparse_net().to(device), rule(name, options)).train(5)
    assert twins.is_deferred() and "only the rows" in str(twins.fusion)


@pytest.mark.gpu
@pytest.mark.parametrize("fused", [False, True])
def test_a_step_on_triton_reads_nothing_from_the_device(fused, triton):
    twins = Twins(Net().to(DEVICE), rule("Adam", {"fused": fused})).train(2)
    twins.ours.layer.requires_grad_(False)  # torch reads its own counts, which are on the host
    ids = ids_at(0, DEVICE)
    if DEVICE == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            plain_step(twins.ours, twins.optimizer, ids)
    finally:
        if DEVICE == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    assert is_behind(twins.weight) and twins.optimizer.state[twins.weight]["step"] == 5


@pytest.mark.parametrize("use", [None, with_l2])
@pytest.mark.parametrize("defer", [False, True])
@pytest.mark.parametrize(("name", "options"), [*TORCH_RULES[2::3], *OWN_RULES])
def test_our_rules(name, options, defer, use):
    make = rule(name, options, fp.optim)
    twins = Twins(Net(use=use).double(), partial(make, defer=defer), make).train(5)
    assert twins.is_deferred()


def test_our_modules_under_torchs_optimizer():
    twins = Twins(Net(fp.EmbeddingBag(ROWS, WIDTH)).double()).train()
    assert twins.is_deferred()
    twins = Twins(Net(fp.EmbeddingBag(ROWS, WIDTH)).double(), optim.Adagrad).train()
    assert twins.is_deferred() and type(twins.weight) is nn.Parameter  # it needs no guard


@pytest.mark.parametrize("make", [adam, rule("Adam", {}, fp.optim), rule("SGD", {"momentum": 0.9})])
def test_other_parameters_keep_their_bits(make):
    model = nn.ModuleDict({"table": nn.Embedding(ROWS, WIDTH), "tall": nn.Linear(WIDTH, ROWS)})
    both = model, copy.deepcopy(model)
    optimizers = [make(x.parameters()) for x in both]
    fusion = fp.fuse(model, optimizers[0])
    for step in range(4):
        for own, optimizer in zip(both, optimizers, strict=True):
            optimizer.zero_grad()
            dense = (
                own.tall(ids_at(step)[:, :WIDTH].float()).sin().sum() + own.tall.weight.norm() * 0.3
            )
            (own.table(ids_at(step)).sin().sum() + dense).backward()
            optimizer.step()
    assert all(map(same_bits, *(x.tall.parameters() for x in both)))
    assert "tall.weight [40 × 2]" in str(fusion) and "has not been looked up" in str(fusion)


@pytest.mark.parametrize("fuses_first", [False, True])
def test_groups_schedulers_and_hooks(fuses_first):
    def run(fuses):
        torch.manual_seed(0)
        model, seen = Net().double(), []
        groups = [{"params": model.layer.parameters()}, {"params": [model.table.weight], "lr": 0.3}]
        optimizer, weight = optim.AdamW(groups, eps=1e-3), model.table.weight
        if fuses and fuses_first:
            fp.fuse(model, optimizer)
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.3], 6)
        optimizer.register_step_pre_hook(lambda *_: seen.append(weight.grad.mul_(2).norm()))
        optimizer.register_step_post_hook(lambda *_: seen.append(weight.grad.norm() + weight.sum()))
        if fuses and not fuses_first:
            fp.fuse(model, optimizer)
        for step in range(5):
            plain_step(model, optimizer, ids_at(step))
            scheduler.step()
        assert type(optimizer) is optim.AdamW and len(seen) == 10
        assert (type(weight.grad) is not torch.Tensor) == fuses
        return seen, optimizer.state_dict()["state"], weight.data

    assert_close(run(True), run(False))


@pytest.mark.parametrize("by_name", [False, True])
def test_closures(by_name):
    def step(model, optimizer, ids):
        def closure():
            optimizer.zero_grad()
            (loss := model(ids)).backward()
            return loss

        return optimizer.step(closure=closure) if by_name else optimizer.step(closure)

    assert Twins().train(step=step).is_deferred()


@pytest.mark.parametrize("use", [None, with_l2])
@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_mixed_precision_and_overflow(fused, unscales, use):
    twins = Twins(Net(use=use), rule("Adam", {"fused": fused, "eps": 1e-3}))
    scalers = {model: torch.amp.GradScaler("cpu", init_scale=64) for model, _ in twins.sides}

    def step(model, optimizer, ids):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(ids)
        scalers[model].scale(loss * (torch.inf if twins.steps in (1, 3) else 1)).backward()
        if unscales:
            scalers[model].unscale_(optimizer)
        scalers[model].step(optimizer)
        scalers[model].update()
        return T(scalers[model].get_scale())

    assert twins.train(5, step).is_deferred()
    assert twins.optimizer.state[twins.weight]["step"] == 3


def test_several_optimizers_and_a_later_group():
    def run(fuses):
        torch.manual_seed(0)
        model = Net().double()
        both = [adam(model.table.parameters()), optim.RMSprop(model.layer.parameters(), eps=0.1)]
        fusion = fuses and fp.fuse(model, both)
        both[1].add_param_group({"params": [model.table.weight]})
        for step in range(3):
            plain_step(model, both[0], ids_at(step))
            both[1].step()
        assert not fuses or str(fusion).count("deferred; a step") == 2
        return model.state_dict()

    assert_close(run(True), run(False))


def test_state_goes_to_and_from_a_plain_optimizer():
    twins = Twins().train()
    states = [copy.deepcopy(optimizer.state_dict()) for _, optimizer in twins.sides]
    for (_, optimizer), state in zip(twins.sides, reversed(states), strict=True):
        optimizer.load_state_dict(state)
    assert twins.train().is_deferred()
    assert list(states[0]["state"][0]) == list(states[1]["state"][0])


class OwnAdam(optim.Adam):
    def step(self):
        self.param_groups[0]["params"][0].grad.add_(0.125)
        super().step()


class OurOwnAdam(fp.optim.Adam):
    def step(self):
        super().step()


@pytest.mark.parametrize(
    ("make", "net", "reason"),
    [
        (optim.NAdam, Net, "we lack NAdam's rule"),
        (OwnAdam, Net, "we lack OwnAdam's rule"),
        (OurOwnAdam, Net, "we lack OurOwnAdam's rule"),
        (lambda own: adam([*own] * 2), Net, "List it once"),
        (adam, lambda: Net().bfloat16(), "Keep the table in float32"),
        (rule("SGD", {"momentum": 0.9}), sparse_net, "sparse=False"),
    ],
)
def test_what_we_lack_is_left_to_torch(make, net, reason):
    with pytest.warns(UserWarning) as caught:
        twins = Twins(net(), make).train(rtol=0, atol=0)
    (message,) = (str(x.message) for x in caught if "speed-up" in str(x.message))
    assert reason in message and type(twins.weight) is nn.Parameter


def test_a_setting_that_we_lack_may_come_later():
    twins = Twins().train()
    for _, optimizer in twins.sides:
        optimizer.defaults["novel"] = optimizer.param_groups[0]["novel"] = True
    with pytest.warns(match="we lack Adam's setting novel"):
        assert not twins.train().is_deferred()


@pytest.mark.parametrize(
    ("make", "sparse"),
    [(adam, True), (optim.SparseAdam, False), (rule("Adagrad", {"weight_decay": 1}), True)],
)
def test_a_gradient_that_torch_refuses_is_refused(make, sparse):
    def use(table, ids):
        return nn.functional.embedding(ids, table.weight, sparse=sparse)

    twins, messages = Twins(Net(use=use), make), []
    for side in twins.sides:
        with pytest.raises(RuntimeError) as caught:
            plain_step(*side, ids_at(0))
        messages.append(str(caught.value))
    assert messages[0] == messages[1] and same_bits(twins.weight, twins.torchs.table.weight)


def test_a_step_that_failed_in_torch_steps_no_table_twice():
    twins = Twins().train()
    for model, optimizer in twins.sides:
        optimizer.zero_grad()
        model(ids_at(0)).backward()
        good, model.layer.bias.grad = model.layer.bias.grad, model.layer.bias.grad.to_sparse()
        with pytest.raises(RuntimeError, match="sparse"):
            optimizer.step()
        model.layer.bias.grad = good
        optimizer.step()
    assert twins.train().is_deferred()


@pytest.mark.parametrize("steps", [0, 1])
def test_an_interrupt_leaves_a_tables_step_whole_or_untaken(steps):
    def made():
        torch.manual_seed(0)
        twins = Twins(Net(use=with_l2)).train(steps)
        twins.optimizer.zero_grad()
        twins.ours(ids_at(0)).backward()
        return twins

    def seen(x):
        assert torch.is_grad_enabled()
        return repr((x.weight, x.optimizer.state.get(x.weight) or None))

    (after := made()).optimizer.step()
    outcomes = {seen(x) for x in cut_short(made, lambda x: x.optimizer.step(), KeyboardInterrupt)}
    assert outcomes == {seen(made()), seen(after)}


def test_fusing_again_steps_once():
    twins = Twins().train()
    old, new = twins.fusion, fp.fuse(twins.ours, twins.optimizer)
    assert (
        twins.train().is_deferred()
        and "Adam: deferred" in str(old)
        and "Adam: deferred" in str(new)
    )
    old.remove()
    assert twins.train().is_deferred() and "in no optimizer" in str(old)
    new.remove()
    assert type(twins.weight) is nn.Parameter


def test_two_models_may_share_an_optimizer():
    def run(fuses):
        torch.manual_seed(0)
        models = nn.ModuleList([Net(), Net()]).double()
        optimizer = adam(models.parameters())
        for model in models if fuses else ():
            fp.fuse(model, optimizer)
        for step in range(3):
            plain_step(lambda ids: sum(model(ids) for model in models), optimizer, ids_at(step))
        assert all((type(x.table.weight.grad) is not torch.Tensor) == fuses for x in models)
        return models.state_dict(), list(optimizer.state_dict()["state"])

    assert_close(run(True), run(False))


@pytest.mark.parametrize("steps", [False, True])
def test_an_l2_terms_gradient_keeps_no_table_alive(steps):
    twins = Twins(Net(use=with_l2)).train(steps)
    twins.ours(ids_at(0)).backward()
    gone = weakref.ref(twins.weight)
    del twins
    gc.collect()
    assert gone() is None


def test_it_lasts_as_long_as_the_optimizer_and_holds_nothing_longer():
    model = Net()
    fp.fuse(model, optimizer := adam(model.parameters()))
    gc.collect()
    plain_step(model, optimizer, ids_at(0))
    assert type(model.table.weight.grad) is not torch.Tensor
    gone = weakref.ref(optimizer.state[model.table.weight]["exp_avg"])
    del optimizer
    assert gone() is None and type(model.table.weight) is nn.Parameter


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda model, optimizer: fp.fuse(optimizer, model), TypeError),
        (lambda model, _: fp.fuse(model, optim.Adam), TypeError),
        (lambda model, _: fp.fuse(model, model.parameters()), TypeError),
        (lambda model, x: fp.fuse(model, [x, optim.lr_scheduler.StepLR(x, 1)]), TypeError),
        (lambda model, _: fp.fuse(model, []), ValueError),
        (lambda model, _: fp.fuse(model, adam(Net().parameters())), ValueError),
    ],
)
def test_bad_arguments_change_nothing(call, error):
    optimizer = adam((model := Net()).parameters())
    with pytest.raises(error, match=r"model|optim"):
        call(model, optimizer)
    assert type(model.table.weight) is nn.Parameter
