"""The demo, its file reader, the benchmarks and the manual's code all run."""

import importlib.util
import json
import os
import re
from pathlib import Path

import pytest
from helpers import run_python

ROOT = Path(__file__).parent.parent
spec = importlib.util.spec_from_file_location("interactions", ROOT / "examples/interactions.py")
interactions = importlib.util.module_from_spec(spec)
spec.loader.exec_module(interactions)

PLAIN = "user,item\nann,x\nbob,NA\nann,é\n"


@pytest.mark.parametrize(
    "data",
    [
        PLAIN.encode(),
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace(",", "\t").encode("utf-16"),
        PLAIN.replace(",", ";").replace("\n", "\r").encode("cp1252"),
        b'Export, May\n\n"Rating", "MOVIE ID", User_Id\n5,"a,b", 7\n,,\n4,c,07\n3,d ,7 \n',
        b"sep=;\nuserID;artistID\n1;5\nuserID;artistID\n2;6\n3;\n1;7",
        b"10\t5\t1\n20\t6\t1\n10\t7\t1\n",
    ],
)
def test_reads_files_as_people_save_them(tmp_path, data):
    (tmp_path / "data").write_bytes(data)
    assert interactions.read(tmp_path / "data").tolist() == [[0, 0], [1, 1], [0, 2]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "No such file"),
        (b"\n", "empty"),
        (b"PK\x03\x04\x00\x00", "not plain text"),
        (b"user item\n1 2\n", "no columns separated"),
        (b"who,what\n1,2\n", "--user-column"),
        (b"user,artist,track\n1,2,3\n", "'artist' and 'track' could each be the item"),
        (b"user,item\n", "no rows"),
        (b"user,item\n1,2\n1,2,3\n", "line 3"),
    ],
)
def test_unreadable_files_say_why(tmp_path, data, message):
    if data is not None:
        (tmp_path / "data").write_bytes(data)
    with pytest.raises(interactions.DataError, match=message):
        interactions.read(tmp_path / "data")


def test_demo_beats_popularity_and_matches_torch(tmp_path):
    pairs = interactions.make_up(users=600, items=2000, tastes=20)
    (tmp_path / "data.csv").write_text("who,what\n" + "".join(f"u{u},i{i}\n" for u, i in pairs))
    options = "--data", tmp_path / "data.csv", "--user-column", "Who", "--item-column", "what"
    output = run_python(ROOT / "examples/recommender.py", *options, "--steps", 40).stdout
    ours, theirs, *small, popular = map(
        float, re.findall(r"^.{18} +(\d\.\d{3})", output, re.MULTILINE)
    )
    assert ours > 2 * popular
    assert [theirs, *small] == pytest.approx([ours] * 3, abs=0.02)


def test_benchmarks_run(tmp_path):
    (tmp_path / "perf").symlink_to(ROOT / "perf")  # without the checkout's fused_pool beside it
    options = "--quick", "--threads", 1, "--suite", "operator", "--output", tmp_path
    run_python("-m", "perf", *options, env={**os.environ, "PYTHONPATH": str(tmp_path)})
    results = json.loads((tmp_path / "operator.json").read_text())
    assert results["machine"]["cores"] == os.cpu_count()
    assert all(spread["p50"] > 0 for record in results["times"] for spread in record["us"].values())


def test_code_in_the_manual_runs():
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    samples = [re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for page in pages]
    assert samples[0]
    run_python(code="\n".join(f"exec({''.join(page)!r}, {{}})" for page in samples))
