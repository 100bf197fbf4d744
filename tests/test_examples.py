"""The examples run, learn and match torch."""

import re
from pathlib import Path

import clicks
import pytest
import torch
from conftest import HAS_MKL
from helpers import run_python
from support import criteo, interactions

ROOT = Path(__file__).parent.parent


def figures(report):
    """The numbers of each line of an example's report."""
    lines, pattern = report.partition("torch\n")[2].split("\n"), r"\d[\d.]*(?:e[-+]\d+)?"
    return {x[:28].strip(): list(map(float, re.findall(pattern, x[28:]))) for x in lines}


def run_example(name, *options):
    return figures(run_python(ROOT / "examples" / name, *options).stdout)


@pytest.mark.parametrize("more", [(), ("--weight-column", "plays", *["--backend=mkl"] * HAS_MKL)])
def test_recommender_beats_popularity_and_matches_torch(tmp_path, more):
    pairs = interactions.make_up(users=600, items=2000, tastes=20)
    rows = "".join(f"u{u},i{i},{(u + i) % 7 * 20_000}\n" for u, i in pairs)
    (tmp_path / "data.csv").write_text("who,what,plays\n" + rows)
    options = "--data", tmp_path / "data.csv", "--user-column", "Who", "--item-column", "what"
    report = run_example("recommender.py", *options, *more, "--steps", 80)
    ours, theirs = report["held-out recall@20"]
    assert report["largest gap in loss"][0] < 1e-4
    assert ours > 2 * report["of the most popular"][0]
    others = [theirs, *report["with 8-bit rows"], *report["with 4-bit rows"]]
    assert others == pytest.approx([ours] * 3, abs=0.02)


def test_the_recommenders_large_table_is_deferred(tmp_path):
    rows = "".join(f"u{i % 500},i{i}\n" for i in range(20_000))
    (tmp_path / "data.csv").write_text("user,item\n" + rows)
    run = run_python(
        ROOT / "examples/recommender.py", "--data", tmp_path / "data.csv", "--steps", 9
    )
    assert "Adam: deferred" in run.stdout and "speed-up:" not in run.stderr
    assert figures(run.stdout)["largest gap in loss"][0] < 1e-4


def test_click_model_learns_and_matches_torch(capsys):
    """In float32, one ReLU that rounding tips over parts two runs even of torch's own model."""
    torch.set_default_dtype(torch.float64)
    try:
        with torch.sparse.check_sparse_tensor_invariants(False):
            clicks.compare(criteo.make_up(), 100_000, 2048)
    finally:
        torch.set_default_dtype(torch.float32)
    report = figures(capsys.readouterr().out)
    ours, theirs = report["held-out AUC"]
    assert report["largest gap in loss"][0] < 1e-10
    assert ours == theirs > 0.7


def test_click_model_runs_on_a_file(tmp_path):
    shared = ["", "-2", *["0"] * 10, "7", "", *["0e10"] * 24]
    rows = ([str(i % 2), *shared, f"{i:x}"] for i in range(20))
    (tmp_path / "data").write_text("\n".join(map("\t".join, rows)))
    report = run_example("clicks.py", "--data", tmp_path / "data", "--capacity", 8, "--batch", 4)
    assert report["largest gap in loss"][0] < 1e-4
    assert report["evictions"] == [8]


def test_a_trainer_refreshes_a_server_in_another_process():
    output = run_python(ROOT / "examples" / "live.py", "--updates", 3).stdout
    updates = [tuple(map(int, x)) for x in re.findall(r"(\d+) kB, (\d+)% right", output)]
    assert len(updates) == 3 and all(right > 85 for _, right in updates)
    assert updates[2][0] < updates[0][0] / 10
