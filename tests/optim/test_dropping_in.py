"""Our optimizers pass for torch's, in their state, settings and names, and notice every change."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from formulas import NAMES, TORCH_RULES, make
from helpers import T, column, powers
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.testing import assert_close

import fused_pool as fp

DEFERRING = pytest.mark.parametrize("defer", [False, True])


def step(optimizer, table, sparse=False):
    optimizer.zero_grad()
    fp.embedding(T([1, 1, 3]), table, sparse=sparse).sum().backward()
    optimizer.step()


@DEFERRING
@pytest.mark.parametrize("adam", [torch.optim.Adam, fp.optim.Adam])
def test_adamw_stays_decoupled_whatever_state_it_loads(adam, defer):
    optimizer = fp.optim.AdamW([table := powers()], defer=defer)
    optimizer.load_state_dict(adam([powers()], lr=0.1, weight_decay=0.1).state_dict())
    step(optimizer, table)
    assert column(table) == pytest.approx([0.99, 9.8, 99, 989.9])


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_weight_that_is_listed_twice_is_refused():
    table, other, refusal = powers(), powers(), pytest.raises(ValueError, match="listed twice")
    with refusal:
        fp.optim.Adam([table, table])
    optimizer = fp.optim.Adam([table])
    with refusal:
        optimizer.add_param_group({"params": [other, other]})
    assert len(optimizer.param_groups) == 1
    optimizer.param_groups[0]["params"].append(table)
    with refusal:
        step(optimizer, table)
    assert column(table) == [1, 10, 100, 1000]
    stored = pickle.loads(pickle.dumps(optimizer))  # which still opens
    with refusal:
        stored.step()


@DEFERRING
@pytest.mark.parametrize(("name", "options"), TORCH_RULES)
def test_the_state_dict_is_torchs(name, options, defer):
    states = []
    for kinds, own in (torch.optim, {}), (fp.optim, {"defer": defer}):
        optimizer = getattr(kinds, name)([table := powers()], lr=0.01, **options, **own)
        for _ in range(3):
            step(optimizer, table)
        states.append(optimizer.state_dict())
    theirs, ours = states
    assert ours["param_groups"] == theirs["param_groups"]
    assert_close(ours["state"][0], theirs["state"].get(0, {}))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("is_from_torch", [False, True])
@pytest.mark.parametrize(("name", "options"), TORCH_RULES)
def test_distributed_checkpoints_of_either_load(tmp_path, name, options, is_from_torch, flat):
    how = StateDictOptions(flatten_optimizer_state_dict=flat)
    saved, loaded = (nn.ParameterDict({"table": powers()}) for _ in range(2))
    kinds = torch.optim if is_from_torch else fp.optim
    first = getattr(kinds, name)(saved.parameters(), lr=0.01, **options)
    for _ in range(2):
        step(first, saved.table)
    dcp.save(get_optimizer_state_dict(saved, first, options=how), checkpoint_id=tmp_path)

    loaded.load_state_dict(saved.state_dict())
    second = getattr(fp.optim, name)(loaded.parameters(), lr=0.5, **options, defer=True)
    dcp.load(state := get_optimizer_state_dict(loaded, second, options=how), checkpoint_id=tmp_path)
    set_optimizer_state_dict(loaded, second, state, options=how)
    step(first, saved.table)
    step(second, loaded.table)
    assert type(loaded.table.grad) is not torch.Tensor
    assert_close(loaded.table, saved.table)


@pytest.mark.parametrize("name", NAMES)
def test_its_defaults_make_another(name):
    optimizer = make(name, [table := powers()], seed=3, defer=True)
    given = dict(optimizer.defaults)
    step(optimizer, table)
    optimizer.load_state_dict(optimizer.state_dict())
    for each in optimizer, copy.deepcopy(optimizer):
        assert type(each)([powers()], **each.defaults).defaults == given


@pytest.mark.parametrize("sparse", [False, True])
@DEFERRING
def test_ftrl_waits_for_a_warm_up_from_zero(defer, sparse):
    warmed, plain = powers(), powers()
    optimizer = fp.optim.FTRL([warmed], lr=0.5, defer=defer)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(n, 1))
    step(optimizer, warmed, sparse)
    assert column(warmed) == [1, 10, 100, 1000]
    schedule.step()
    step(optimizer, warmed, sparse)
    step(fp.optim.FTRL([plain], lr=0.5), plain, sparse)
    assert_close(warmed, plain)


def test_steps_are_counted_past_float32s_whole_numbers():
    optimizer = fp.optim.Adam([table := powers()])
    step(optimizer, table)
    optimizer.state[table]["step"].fill_(2**24 - 2)
    for _ in range(5):
        step(optimizer, table)
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[table]["step"].item() == 2**24 + 3


def resize(optimizer, table):
    table.data = table.data.repeat(2, 1)
    del optimizer.state[table]


def widen(optimizer, table):
    table.data = table.data.double()
    for name in "exp_avg", "exp_avg_sq":
        optimizer.state[table][name] = optimizer.state[table][name].double()


def turn_on_amsgrad(optimizer, table):
    optimizer.param_groups[0]["amsgrad"] = True
    if type(optimizer) is torch.optim.Adam:  # ours makes the state itself
        optimizer.state[table]["max_exp_avg_sq"] = torch.zeros_like(table)


CHANGES = {
    "lr": lambda o, _: o.param_groups[0].update(lr=0.5),
    "lr in place": lambda o, _: o.param_groups[0]["lr"].fill_(0.5),
    "betas": lambda o, _: o.param_groups[0].update(betas=(0.1, 0.2)),
    "amsgrad": turn_on_amsgrad,
    "a new group": lambda o, _: o.param_groups.__setitem__(0, o.param_groups[0] | {"eps": 1.0}),
    "no parameters": lambda o, _: o.param_groups[0]["params"].clear(),
    "no state": lambda o, _: o.state.clear(),
    "another state": lambda o, p: o.state[p].update(exp_avg=torch.ones_like(p)),
    "step in place": lambda o, p: o.state[p]["step"].zero_(),
    "another step": lambda o, p: o.state[p].update(step=T(7.0)),
    "shape": resize,
    "dtype": widen,
}


@DEFERRING
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_is_followed_as_in_torch(change, defer):
    tables = []
    for kinds, own in (torch.optim, {}), (fp.optim, {"defer": defer}):
        lr = T(0.1) if change == "lr in place" else 0.1
        optimizer = kinds.Adam([table := powers()], lr=lr, weight_decay=0.1, **own)
        for i in range(5):
            if i == 3:
                table.grad = None
                CHANGES[change](optimizer, table)
            step(optimizer, table)
        tables.append(table)
    assert_close(*tables)


def test_a_setting_that_goes_bad_in_place_is_refused():
    optimizer = fp.optim.SGD([table := powers()], lr=(lr := T(1.0)))
    step(optimizer, table)
    lr.neg_()
    with pytest.raises(ValueError, match="lr"):
        step(optimizer, table)
    assert column(table) == [1, 8, 100, 999]


def test_a_group_that_is_no_dict_gets_torchs_error():
    optimizer = fp.optim.SGD([nn.Parameter(torch.ones(2))])
    with pytest.raises(TypeError, match="must be a dict"):
        optimizer.add_param_group(nn.Parameter(torch.ones(2)))
    assert len(optimizer.param_groups) == 1
