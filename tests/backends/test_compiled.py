"""What the compiler makes of the kernels' variants. The interpreter cannot show this."""

import json
import os
from pathlib import Path

import pytest
from helpers import run_python

pytestmark = pytest.mark.compiler

FILES = ["pool", "gather", "keep", "group", "accumulate", "dots", "update"]


def compiled(*arguments, **variables):
    env = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_kernels.py")
    run = run_python("-Werror::FutureWarning", script, *arguments, env=env | variables)
    return list(map(json.loads, run.stdout.splitlines()))


def test_debugging_does_not_assert_on_the_overflow_in_hashes():
    reports = compiled(80, "sample", "update", TRITON_DEBUG="1")
    assert {(x["assertions"], x["enable_fp_fusion"]) for x in reports} == {(0, True)}


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("which", ["sample", pytest.param("all", marks=pytest.mark.exhaustive)])
def test_wide_loads_and_no_spills_or_atomics(which, capability):
    names = [FILES] if which == "sample" else [[x] for x in FILES]  # each within the time limit
    reports = [report for own in names for report in compiled(capability, which, *own)]
    assert len({report["kernel"] for report in reports}) == 9
    for report in reports:
        assert report["spilled"] == report["atomics"] == 0, report
        assert report["registers"] <= 168, report
        assert report["wide loads"] > 0 or report.get("LANES", 1) == 1, report
