"""Every CPU benchmark runs, at tiny sizes and beside its peers."""

import json
import os
from pathlib import Path

import pytest
from helpers import run_python

BESIDE_TORCHREC = ["training", "hashed", "distributed", "serving"]


def run_quickly(suite, folder, *options):
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    run = run_python(
        "-m", "perf", "--quick", "--suite", suite, "--output", folder, *options, env=env
    )
    return json.loads((folder / f"{suite}.json").read_text()), run.stdout


@pytest.mark.parametrize(
    "suite", ["models", "sizes", "columns", "operator", "mkl", "sweep", *BESIDE_TORCHREC]
)
def test_benchmarks_run(tmp_path, suite):
    results, _ = run_quickly(suite, tmp_path, "--threads", 1)
    assert results["machine"]["cores"] == os.cpu_count()
    times = [pair for record in results["times"] for pair in record["us"].items()]
    assert all(spread["p50"] > 0 for _, spread in times)
    peers = ("fbgemm", "torchrec") if suite in BESIDE_TORCHREC else ("torch", "tensors")
    assert any(name.startswith(peers) for name, _ in times)


def test_the_sync_benchmarks_run(tmp_path):
    results, tables = run_quickly("sync", tmp_path, "--threads", 1)
    assert all(x["p50"] > 0 for record in results["times"] for x in record["us"].values())
    assert "hashed: 10× the capacity" in tables and "bytes sent" in tables


def test_the_hosts_time_is_measured(tmp_path):
    results, _ = run_quickly("host", tmp_path)
    assert all(x["forward"] < x["step"] for x in results["memory"]["online: host time"].values())


def test_a_part_of_a_suite_runs_alone(tmp_path):
    results, tables = run_quickly("training", tmp_path, "--only", "four", "--workload", "cached")
    measured = [(r["workload"], r["benchmark"], r["threads"]) for r in results["times"]]
    assert measured == [("cached", "four", 1), ("cached", "four", 2)]
    assert not results["memory"]
    assert "against one thread" in tables and "FBGEMM" not in tables
