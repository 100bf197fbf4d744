"""What the compiler makes of every kernel variant. The interpreter cannot show this."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import run_python

pytestmark = pytest.mark.compiler


@pytest.mark.parametrize("name", ["pool", "bags", "group", "accumulate", "dots", "update"])
def test_wide_loads_and_no_spills_or_atomics(name):
    def compile_for(capability):
        env = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
        script = Path(__file__).with_name("compile_kernels.py")
        return run_python(script, capability, name, env=env).stdout.splitlines()

    with ThreadPoolExecutor() as pool:
        sm_80, sm_90 = pool.map(compile_for, (80, 90))
    assert len(sm_80) == len(sm_90) > 0
    for report in map(json.loads, sm_80 + sm_90):
        assert report["spilled"] == report["atomics"] == 0, report
        assert report["registers"] <= 168, report
        assert report["wide loads"] > 0 or report.get("LANES", 1) == 1, report
