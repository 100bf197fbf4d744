"""Compares two runs of a random program, and shrinks one on which they differ."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from devices import DEVICE, HAS_GPU, as_default
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from interpreter import TURNED_DENSE

# Remarks on programs that are odd but valid.
ODD_BUT_VALID = pytest.mark.filterwarnings(
    "ignore:None of the inputs have requires_grad",
    "ignore:Full backward hook is firing",
    "ignore:Using backward.. with create_graph",
)
# Drawn step by step, most programs are near copies of the one before, and find far less. So
# Hypothesis draws a seed, and `shrunk` does the shrinking.
seeded = given(random=st.randoms(use_true_random=True))
UNSHRUNK = settings(phases=[Phase.generate])
ON_TRITON = settings(UNSHRUNK, max_examples=max(UNSHRUNK.max_examples // (1 if HAS_GPU else 5), 1))


def first_difference(ours, torchs, tolerance):
    """The first thing that two runs saw differently, or None."""

    def nearly(x):
        return pytest.approx(x, rel=tolerance, abs=tolerance) if isinstance(x, float) else x

    for step in sorted(ours.keys() | torchs.keys()):
        if "raised" in ours[step] and "raised" in torchs[step]:
            continue
        for observer in ["raised", *ours[step], *torchs[step]]:
            got, expected = (side[step].get(observer, []) for side in (ours, torchs))
            if got == [TURNED_DENSE]:
                continue
            if got != expected and (observer == "raised" or got != list(map(nearly, expected))):
                return f"in step {step}, {observer}:\n  ours    {got}\n  torch's {expected}"
    return None


def difference_from_torch(ours, run_torchs, place, tolerance):
    """`first_difference` from torch on the CPU, unless torch on the GPU does as we do there.

    It refuses other things there, such as ``max_norm`` without ids.
    """
    found = first_difference(ours, run_torchs(), tolerance)
    if not (found and HAS_GPU and place is on_triton):
        return found
    with place():
        return first_difference(ours, run_torchs(), tolerance) and found


def shrunk(program, difference):
    """The program without the steps that its difference does not need, and that difference."""
    if found := difference(program):
        for i in [*reversed(range(len(program)))] * 2:
            shorter = program[:i] + program[i + 1 :]
            if still := difference(shorter):
                program, found = shorter, still
    return program, found


@contextmanager
def on_triton():
    with as_default("triton"), torch.device(DEVICE) if HAS_GPU else nullcontext():
        yield
