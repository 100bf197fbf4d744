"""The examples and their file readers."""

import re
from pathlib import Path

import clicks
import pytest
import torch
from helpers import run_python
from support import criteo, interactions
from support.files import DataError

ROOT = Path(__file__).parent.parent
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
    assert interactions.read(tmp_path / "data")[0].tolist() == [[0, 0], [1, 1], [0, 2]]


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
    with pytest.raises(DataError, match=message):
        interactions.read(tmp_path / "data")


@pytest.mark.parametrize("bad", ["", "many", "-1", "inf", "1.234", '"1,234"'])
def test_unclear_weights_name_their_line(tmp_path, bad):
    (tmp_path / "data").write_text("user,item,plays\n1,2,70000\n\n1,3,0.125\n")
    assert interactions.read(tmp_path / "data", weight="Plays")[1].tolist() == [70000, 0.125]
    with (tmp_path / "data").open("a") as file:
        file.write(f"2,3,{bad}\n")
    with pytest.raises(DataError, match="line 5 has"):
        interactions.read(tmp_path / "data", weight="Plays")


CLICK = ["1", "", "-2", *["0"] * 10, "7", "", *["0e10"] * 24, "FFFFFFFF"]
HEADER = ["Label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]


@pytest.mark.parametrize(
    "lines",
    [
        ["\t".join(CLICK)],
        ["Day 1", ",".join(["Id", *HEADER]), ",".join(["5", *CLICK]), ""],
        [";".join(reversed(HEADER)), ";".join(reversed(CLICK))],
    ],
)
def test_reads_click_logs(tmp_path, lines):
    (tmp_path / "data").write_text("\n".join(lines))
    log = criteo.read(tmp_path / "data")
    assert log.clicks.tolist() == [1]
    assert log.counts.exp().round().tolist() == [[1] * 12 + [8]]
    assert log.ids.tolist() == [[-1, *[0xE10] * 24, 2**32 - 1]]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (CLICK[1:], "no line has"),
        (["0", *CLICK], "more than 40 columns"),
        (["2", *CLICK[1:]], "line 1 has '2' where a label"),
        ([*CLICK[:-1], "1.2E+7"], "hexadecimal"),
        ([*HEADER[:-1], "C1"], "name C1 once"),
    ],
)
def test_unreadable_click_logs_say_why(tmp_path, cells, message):
    (tmp_path / "data").write_text(",".join(cells))
    with pytest.raises(DataError, match=message):
        criteo.read(tmp_path / "data")


def figures(report):
    """The numbers of each line of an example's report."""
    lines, pattern = report.partition("torch\n")[2].split("\n"), r"\d[\d.]*(?:e[-+]\d+)?"
    return {x[:28].strip(): list(map(float, re.findall(pattern, x[28:]))) for x in lines}


def run_example(name, *options):
    return figures(run_python(ROOT / "examples" / name, *options).stdout)


@pytest.mark.parametrize("weights", [(), ("--weight-column", "plays")])
def test_recommender_beats_popularity_and_matches_torch(tmp_path, weights):
    pairs = interactions.make_up(users=600, items=2000, tastes=20)
    rows = "".join(f"u{u},i{i},{(u + i) % 7 * 20_000}\n" for u, i in pairs)
    (tmp_path / "data.csv").write_text("who,what,plays\n" + rows)
    options = "--data", tmp_path / "data.csv", "--user-column", "Who", "--item-column", "what"
    report = run_example("recommender.py", *options, *weights, "--steps", 40)
    ours, theirs = report["held-out recall@20"]
    assert report["largest gap in loss"][0] < 1e-4
    assert ours > 2 * report["of the most popular"][0]
    others = [theirs, *report["with 8-bit rows"], *report["with 4-bit rows"]]
    assert others == pytest.approx([ours] * 3, abs=0.02)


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
    rows = ([str(i % 2), *CLICK[1:-1], f"{i:x}"] for i in range(20))
    (tmp_path / "data").write_text("\n".join(map("\t".join, rows)))
    report = run_example("clicks.py", "--data", tmp_path / "data", "--capacity", 8, "--batch", 4)
    assert report["largest gap in loss"][0] < 1e-4
    assert report["evictions"] == [8]
