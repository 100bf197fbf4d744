"""Every CPU benchmark runs, at tiny sizes and beside its peers."""

import json
import os
from pathlib import Path

import pytest
from helpers import run_python

BESIDE_TORCHREC = ["training", "hashed", "distributed", "serving"]


@pytest.mark.parametrize("suite", ["operator", "sweep", *BESIDE_TORCHREC])
def test_benchmarks_run(tmp_path, suite):
    options = "--quick", "--threads", 1, "--suite", suite, "--output", tmp_path
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    run_python("-m", "perf", *options, env=env)
    results = json.loads((tmp_path / f"{suite}.json").read_text())
    assert results["machine"]["cores"] == os.cpu_count()
    times = [pair for record in results["times"] for pair in record["us"].items()]
    assert all(spread["p50"] > 0 for _, spread in times)
    peers = ("fbgemm", "torchrec") if suite in BESIDE_TORCHREC else "torch"
    assert any(name.startswith(peers) for name, _ in times)
