"""Whatever a program can observe is the same on a fused model as on its plain twin."""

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
from fused_programs import OPTIMIZERS, FusedRun
from interpreter import FORMS, draw_steps

pytestmark = [
    pytest.mark.usefixtures("any_size", "one_thread"),
    ODD_BUT_VALID,
    pytest.mark.filterwarnings("ignore:.*has lost its speed-up"),
]
KINDS = ["plain"] * 5 + ["padded", "padded", "pruned", "parametrized"]


def draw(random):
    name, options = random.choice(OPTIMIZERS)
    # The others raise, and how far they have got by then is their own affair.
    takes_sparse = name in ("SGD", "Adagrad") and "momentum" not in options
    forms = [form for form in FORMS if takes_sparse or form[1] == "dense"]
    tables, program = [(random.choice(KINDS), *random.choice(forms)) for _ in range(2)], []
    for _ in range(random.randint(2, 5)):
        for phases in (
            {"before": (0, int(random.random() < 0.2)), "lookup": (0, 2), "fused use": (1, 2)},
            {"use": (0, int(random.random() < 0.3)), "between": (0, 1), "fused any": (0, 1)},
            {"backward": (1, 1), "fused any": (0, 1), "fused after": (0, 2), "after": (0, 2)},
            {"fused any": (0, 2)},
        ):
            program += draw_steps(random, **phases)
        program += [("zero_grad", True)] * (random.random() < 0.7)
    if not takes_sparse:  # for these two, the last argument asks for a dense gradient
        program = [(*x[:-1], True) if x[0] in ("function", "embedding") else x for x in program]
    return tables, program, name, options


def check(how, tables, program, name, options, place=nullcontext):
    make_optimizer = partial(getattr(torch.optim, name), **options)

    def difference(steps):
        with place():
            ours = FusedRun(tables, how, make_optimizer).run(steps)
        return difference_from_torch(
            ours, lambda: FusedRun(tables, "plain", make_optimizer).run(steps), place, 1e-9
        )

    program, found = shrunk(program, difference)
    assert not found, f"check({how!r}, {tables}, {program}, {name!r}, {options})\n{found}"


@pytest.mark.parametrize("how", ["fused", "behind"])
@UNSHRUNK
@seeded
def test_programs(how, random):
    check(how, *draw(random))


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["fused", "behind"])
@ON_TRITON
@seeded
def test_programs_on_triton(how, random):
    check(how, *draw(random), on_triton)
