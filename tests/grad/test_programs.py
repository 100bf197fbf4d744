"""Whatever a training program can observe is the same on our modules as on torch's."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from comparing import (
    ODD_BUT_VALID,
    ON_TRITON,
    UNSHRUNK,
    difference_from_torch,
    on_triton,
    seeded,
    shrunk,
)
from hypothesis import settings
from interpreter import Run, draw_steps, draw_tables

import fused_pool as fp

DEFERRING = partial(fp.optim.SGD, defer=True)
pytestmark = [
    pytest.mark.parametrize(
        ("make_optimizer", "parts"),
        [
            pytest.param(fp.optim.SGD, "listed", id="plain"),
            pytest.param(DEFERRING, "listed", id="defer"),
            pytest.param(DEFERRING, "running", id="running", marks=pytest.mark.exhaustive),
        ],
        indirect=["parts"],
    ),
    pytest.mark.usefixtures("parts", "one_thread"),
    ODD_BUT_VALID,
    pytest.mark.filterwarnings("ignore:table .* has hooks"),
]


def check(tables, program, make_optimizer, place=nullcontext):
    def difference(steps):
        with place():
            ours = Run(tables, True, make_optimizer).run(steps)
        # Clipping and means with padding round.
        return difference_from_torch(
            ours, lambda: Run(tables, False, torch.optim.SGD).run(steps), place, 1e-12
        )

    program, found = shrunk(program, difference)
    assert not found, f"check({tables}, {program}, ...)\n{found}"


def draw_program(random):
    program = []
    for _ in range(random.randint(2, 4)):
        program += draw_steps(random, before=(0, 1), lookup=(1, 2), use=(0, 2))
        program += draw_steps(random, between=(0, 3), backward=(1, 1), after=(0, 3))
    return draw_tables(random), program


@UNSHRUNK
@seeded
def test_programs(random, make_optimizer):
    check(*draw_program(random), make_optimizer)


@pytest.mark.gpu
@ON_TRITON
@seeded
def test_programs_on_triton(random, make_optimizer):
    check(*draw_program(random), make_optimizer, on_triton)


@settings(UNSHRUNK, max_examples=max(UNSHRUNK.max_examples // 8, 1))
@seeded
def test_backward_passes_in_several_threads(random, make_optimizer):
    # A recomputation is a call, and calls of a hashed or a pruned table must not overlap.
    uses = [
        tuple("bare" if x in ("checkpoint", "reentrant") else x for x in step)
        for step in draw_steps(random, use=(3, 5))
    ]
    check(draw_tables(random), [*uses, ("backward_in_threads",), ("step",)], make_optimizer)


LOOKUP, BACKWARD = ("module", 0, 0, None, "bare"), ("backward", "linear", False)
# Other versions of Hypothesis draw other seeds, and few programs have these orders.
RARE = {
    "frozen": [LOOKUP, BACKWARD, LOOKUP, ("toggle_frozen", 0), BACKWARD],
    "node_hook": [LOOKUP, LOOKUP, ("node_hook", -1, 0, False), BACKWARD],
    "alias": [LOOKUP, BACKWARD, ("alias",), LOOKUP, BACKWARD],
    "alias_and_inner_pass": [
        *(LOOKUP, BACKWARD, ("alias",), ("accumulated_hook", 0, 2)),
        *((*LOOKUP[:-1], "reentrant"), LOOKUP, BACKWARD),
    ],
}


@pytest.mark.parametrize("kind", ["plain", "hashed"])
@pytest.mark.parametrize("name", RARE)
def test_rare_programs(name, kind, make_optimizer):
    check([(kind, "sum", "sparse")] * 2, RARE[name], make_optimizer)
