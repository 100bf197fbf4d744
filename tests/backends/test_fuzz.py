"""Anyone can call torch.ops. With any arguments, a native function must answer or raise.

The sanitizer run is what shows that it stays in bounds.
"""

import dataclasses
import random

import pytest
import torch
from hypothesis import settings

from fused_pool._backends.idle import Lag
from fused_pool._backends.rules import Adagrad, Adam, RmsProp, Rule, Update
from fused_pool._core.bags import Bags, Lookup, Options
from fused_pool._core.changes import commit
from fused_pool._core.modes import MAX, MEAN, SQRTN, SUM, UNPOOLED, Mode
from fused_pool._core.packed import Packed
from fused_pool._core.parts import Erasure, Gradient, Product, Rows
from fused_pool._extension import accepted, kernels, ops
from fused_pool._index import stored
from fused_pool._index.map import BATCH, EDIT, build
from fused_pool.distributed._combine import Use
from fused_pool.distributed._exchange import Layout
from fused_pool.distributed._replies import Served
from fused_pool.distributed._requests import Asking

NUMBERS = [-1, 0, 1, 2, 3, 4, 8, 2**31, -(2**63), 2**63 - 1]
DTYPES = [torch.int64, torch.int32, torch.float32, torch.float64, torch.float16, torch.uint8]


def valid_calls():
    ids, offsets, table = torch.tensor([0, 3, 3, 1]), torch.tensor([0, 1, 4]), torch.ones(4, 3)
    bags, grad, rows = Bags(ids, offsets, None, False, 1), table[:2], torch.tensor([[0, 2]])
    packed, lines = torch.zeros(4, 6, dtype=torch.uint8), Bags(ids[:, None], None, None, False, -1)
    mean = Lookup(table, ids.float(), bags, Options(MEAN))
    most = Lookup(table, None, bags, Options(MAX))
    product = Product(grad, bags, ids.float(), None, Options(MEAN), 4)
    winners = Product(grad, bags, None, grad.int(), Options(MAX), 4)
    parts = Gradient((product, Erasure(rows[0]), Rows(rows, grad + 1)), (4, 3), torch.float32, True)
    marks, rule = packed[:, 0].clone(), Adagrad(1.0, 0.0, 0.1, 1.0)
    update = Update(table, Rows(rows, grad + 1), rule, (table + 1,), marks=marks)
    optional = RmsProp(1.0, 0.0, 0.1, 0.9, 0.1, 1.0, 0.0, 1.0), (table + 1, None, table * 0)
    message = torch.tensor([0, 3, 1, 2, 3, 1, 0])
    layout = Layout(torch.tensor([[[2, 2]], [[2, 5]]]), 1, None, None)
    uses, flats = [Use(0, None, bags._replace(padding=4), Options(MEAN))] * 2, [grad.flatten()] * 2
    long = Bags(torch.arange(40)[None], None, None, False, -1)
    drift = Adam(1.0, 0.0, 0.1, 0.1, 0.9, 0.1, 1.0, 1.0, 1.0).drift()
    sums, ages = kernels.advance(None, drift, 1, torch.float32)
    lag = Lag(table, (table + 1, table + 2, None), torch.zeros(2).int(), 1, ages, True)
    own = build(stored.fitted(stored.state_of(torch.tensor([0, 1, 4]), 4), 4, 7), 0)
    plan = own.plan(2, BATCH, ids[:1])
    return {
        "pool": [[mean], True, False, True],
        "pool many": [[most, mean._replace(options=Options(SUM))], True, False, False],
        "pool packed": [[Lookup(Packed(packed, 4, 3), ids.float(), bags, Options(SQRTN))], 0, 0, 0],
        "pool unpooled": [[Lookup(table, None, lines, Options(UNPOOLED))], False, False, True],
        "dots": [grad, table, bags],
        "scores": [grad, Packed(packed, 4, 3)],
        "check_bounds": [bags],
        "accumulate": [[parts, parts._replace(parts=(winners,))], False],
        "accumulate dense": [[parts._replace(dtype=torch.float16, sparse=False)], False],
        "keep": [[parts._replace(parts=(product._replace(grad=torch.ones(2, 6)[:, 3:]),))]],
        "step": [[update]],
        "step dense": [[Update(table, table + 2, *optional)]],
        "step deferred": [[update._replace(grad=parts)]],
        "step sweeping": [[update._replace(grad=parts, sweeps=True, flushes=True)]],
        "step lagging": [[update._replace(grad=parts, lag=lag)]],
        "advance": [sums, drift, 5, torch.float32],
        "catch_up": [lag, [ids, rows.int()], 1, 3],
        "request": [[Asking([bags, lines], 4, 8, 1, True, False)], 3],
        "request sums": [[Asking([long], 40, 2**14, 1, False, True)], 3],
        "reply": [message, layout, [Served(table, 1, 1, True, None)]],
        "combine": [flats, layout, [3], uses],
        "spread": [grad.repeat(1, 2), layout, [3], uses],
        "_cpu_owners": [ids, 3],
        "draw_rows": [table, ids, ids, 1, 1.0],
        "ids_checksum": [ids, ids],
        "add_candidates": [own.candidates, rows],
        "map_build": [own._replace(handle=None), 1],
        "map_build again": [own, 1],
        "map_is_current": [own],
        "map_find": [own, ids, 1],
        "map_plan": [own, ids.repeat(2), 1, BATCH, 2, None, 3],
        "map_plan edit": [own, ids[:2], None, EDIT, 1, ids, 3],
        "map_apply": [own, plan.number, plan.found.rows, 3],
        "map_older_than": [own, 1],
        "map_births": [own, ids],
        "_cpu_take_marks": [marks.repeat(20)],
        "_cpu_hash_rows": [packed.repeat(1, 3)],
    }


def call(name, arguments):
    if name.startswith("_"):
        return getattr(ops, name)(*arguments)
    return accepted(getattr(kernels, name.split()[0])(*arguments))


def count_leaves(value):
    return sum(map(count_leaves, value)) if isinstance(value, list | tuple) else 1


def any_place(values, rng):
    """An index, drawn so that a field deep inside a record is as likely as one at the top."""
    return rng.choices(range(len(values)), map(count_leaves, values))[0]


def damaged(value, rng):
    if isinstance(value, Rule):  # the wrong count of numbers, or a rule that does not exist
        other = type(rng.choice(["Adagrad", "Adam", "Other"]), (), {})()
        vars(other).update(enumerate(damaged((*vars(value).values(),), rng)))
        return other
    if isinstance(value, Mode):
        return dataclasses.replace(value, code=rng.choice(NUMBERS))
    if isinstance(value, torch.dtype):
        return rng.choice(DTYPES)
    if hasattr(value, "_fields"):
        name = value._fields[any_place(value, rng)]
        return value._replace(**{name: damaged(getattr(value, name), rng)})
    if type(value) in (list, tuple):
        at, times = any_place(value, rng), rng.choice([0, 1, 1, 1, 2])
        return type(value)([*value[:at], *[damaged(value[at], rng)] * times, *value[at + 1 :]])
    if type(value) is int:
        return rng.choice(NUMBERS)
    if type(value) is bool:
        return not value
    if not isinstance(value, torch.Tensor):
        return torch.tensor([1, 3]) if value is None else value
    changed = value.clone()
    changed.view(-1)[rng.randrange(value.numel())] = torch.tensor(rng.choice(NUMBERS)).to(
        value.dtype
    )
    shapes = value[:0], value[1:], value[..., ::2], value[None], value.transpose(0, -1), value.sum()
    return rng.choice([changed, changed, changed, value.to(rng.choice(DTYPES)), rng.choice(shapes)])


@pytest.mark.parametrize("name", valid_calls())
def test_damaged_arguments(name):
    rng, outcomes = random.Random(0), set()
    call(name, valid := valid_calls()[name])
    for _ in range(8 * settings().max_examples):
        valid = valid_calls()[name] if name.startswith("map") else valid  # which a call changes
        arguments = list(valid)
        for i in rng.sample(range(len(valid)), rng.randint(1, min(2, len(valid)))):
            arguments[i] = damaged(valid[i], rng)
        if name == "accumulate dense" and any(2**31 in x.shape for x in arguments[0]):
            continue  # a valid request for a dense gradient of 12 GiB, on which ASan aborts
        try:
            result = call(name, arguments)
        except (IndexError, ValueError, RuntimeError):
            outcomes.add("raised")
            continue
        outcomes.add("answered")
        if name.startswith("map_plan") and kernels.map_is_current(arguments[0]) is True:
            # Whatever it has planned must be safe to apply.
            kernels.map_claim(arguments[0], result[1])
            kernels.map_apply(arguments[0], result[1], result[0][0], 3)
        if name.startswith("map_build"):
            own = arguments[0]._replace(handle=result)
            plan = own.plan(own.born + 2, BATCH, torch.tensor([7, 8, 9]))
            commit(own.applying(plan, own.born + 2, []))
    assert outcomes == {"raised", "answered"}
