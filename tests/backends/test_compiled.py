"""What the compiler makes of the kernels' variants. The interpreter cannot show this."""

import json
import os
from pathlib import Path

import pytest
from helpers import run_python

pytestmark = pytest.mark.compiler

FILES = ["pool", "bags", "group", "accumulate", "dots", "update"]


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("which", ["sample", pytest.param("all", marks=pytest.mark.exhaustive)])
def test_wide_loads_and_no_spills_or_atomics(which, capability):
    env = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    script, names = Path(__file__).with_name("compile_kernels.py"), [FILES]
    names = names if which == "sample" else [[name] for name in FILES]  # each within the time limit
    outputs = [run_python(script, capability, which, *x, env=env).stdout for x in names]
    reports = list(map(json.loads, "".join(outputs).splitlines()))
    assert len({report["kernel"] for report in reports}) == 9
    for report in reports:
        assert report["spilled"] == report["atomics"] == 0, report
        assert report["registers"] <= 168, report
        assert report["wide loads"] > 0 or report.get("LANES", 1) == 1, report
