"""The benchmarks run, and the chart shows their results."""

import json
import os
from pathlib import Path

import pytest
from helpers import run_python

ROOT = Path(__file__).parent.parent


@pytest.fixture
def env(tmp_path):
    """Finds the benchmarks without the checkout's fused_pool beside them."""
    (tmp_path / "perf").symlink_to(ROOT / "perf")
    return {**os.environ, "PYTHONPATH": str(tmp_path)}


@pytest.mark.parametrize("suite", ["operator", "sweep"])
def test_benchmarks_run(tmp_path, env, suite):
    options = "--quick", "--threads", 1, "--suite", suite, "--output", tmp_path
    run_python("-m", "perf", *options, env=env)
    results = json.loads((tmp_path / f"{suite}.json").read_text())
    assert results["machine"]["cores"] == os.cpu_count()
    assert all(spread["p50"] > 0 for record in results["times"] for spread in record["us"].values())


def test_chart_shows_the_committed_results(env):
    drawn = run_python(code="from perf import chart; print(chart.draw(), end='')", env=env).stdout
    assert drawn == (ROOT / "docs" / "speed.svg").read_text()
