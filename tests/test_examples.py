"""The examples and their file readers."""

import re
from pathlib import Path

import clicks
import pytest
import torch
from conftest import HAS_MKL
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
        (["Day 1", "clicks"], "no line has"),
        (CLICK[1:], "line 1 has only 39 of the 40"),
        (["0", *CLICK], "more than 40 columns"),
        (["2", *CLICK[1:]], "line 1 has '2' where a label"),
        ([*CLICK[:-1], "1.2E+7"], "hexadecimal"),
        ([*HEADER[:-1], "C1\n1"], "name C1 once"),
        ([*HEADER[:-2], "C26\n1"], "name C25 once"),
    ],
)
def test_unreadable_click_logs_say_why(tmp_path, cells, message):
    (tmp_path / "data").write_text(",".join(cells))
    with pytest.raises(DataError, match=message):
        criteo.read(tmp_path / "data")


def read(reader, tmp_path, data):
    (tmp_path / "data").write_bytes(data.encode() if isinstance(data, str) else data)
    return reader.read(tmp_path / "data")


@pytest.mark.parametrize(
    ("encoding", "a", "b"),
    [
        ("utf-8", "à", "Å"),
        ("utf-8-sig", "é", "e"),
        ("utf-16", "日", "本"),
        ("cp1252", "a…", "a"),
        ("latin-1", "\x81", "\x8d"),
        ("cp1251", "я", "Я"),
    ],
)
def test_ids_stay_apart_in_any_encoding(tmp_path, encoding, a, b):
    data = f"uid,iid\n{a},{b}\n{b},{a}\n{a},{a}".encode(encoding)
    assert read(interactions, tmp_path, data)[0].tolist() == [[0, 0], [1, 1], [0, 1]]


@pytest.mark.parametrize(
    "data",
    [
        "user,item\n1,5\n\ufeffUser,Item\n2,6\n1,7\n",
        "1;5;4,5\n2;6;4,5\n1;7;3,5\n",
        "user,item,note\n1,5\n2,6,good\n1,7",
        "user,item\n1,5,\n2,6,\n1,7,\nTotal,\nMade in May\n",
        "Rows,5\nuser,item\n1,5\nguest,6\n1,034545104X",
        '"Export\nuser\titem\n1\t"Weird Al" Y\n2\t12" single\n1\tTotal\n',
        'user,item,note\nann,x,"good\nbad, ugly, long"\nbob,y,\nann,z,\n',
        'user,item\n1,"a\nb"\n2,ab\n1,c\n',
        "user,item\ntotal,5\nbob,6\ntotal,11\n",
    ],
)
def test_odd_lines_do_not_change_the_pairs(tmp_path, data):
    assert read(interactions, tmp_path, data)[0].tolist() == [[0, 0], [1, 1], [0, 2]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("user,item,stars\n1,5,4\n6,4\n2,7,3\n", "line 3 has only 2 of the 3"),
        ("user,item,note\n1,55,\n2,66,\n2,7", "line 4 has only 2 of the 3"),
        ("user,item\n1,B00004TZY8\n2,B0000", "line 3 seems cut"),
        ('user,item\n1,"a"\n2,"b', "line 3 opens a quote"),
        ('user,item\n1,"a\n2,b\n3,"c\n4,d\n', "line 2 opens a quote"),
        ('user\titem\n1\t"a\n2\tb\n3\t12"\n4\td\n', "line 2 opens a quote"),
        ('user,item\r1,"a\nb"\r\r\r2,c,d\r', "line 6 has more"),
        ("user,item\n1,5\nitem,user\n6,2\n", "line 3 repeats the header"),
        ("1,5\nuser,item\n2,6\n", "line 1 looks like data"),
        ("ann,x\ncustomer,book\nann,y\n", "line 1 looks like data"),
        ("col1,col2\n1,5\n2,6\n", "line 1 looks like a total or a note"),
        ("user,item\n1,5\nuserId,movieId\n2,6\n", "line 3 looks like"),
        ("user,item\nann,x\nbob,y\nGrand total:,2\n", "line 4 looks like"),
        ("day,user,item\n1,1,5\nSubtotal,1,1\n2,2,6\n", "line 3 looks like"),
        ("user,item\n1,5\n2,6\nYhteensä,11\n", "line 4 looks like"),
        ("user,item\n1,5\n2,6\nMade in,2024\n", "line 4 looks like"),
        ("user,item\n" + "2,3\n" * 5 + "10,15\n", "line 7 looks like"),
    ],
)
def test_lines_that_are_not_whole_pairs_are_named(tmp_path, data, message):
    with pytest.raises(DataError, match=message):
        read(interactions, tmp_path, data)


def click(label=0, count=2, ids=("68fd1e64",) * 26):
    return ",".join(map(str, [label, *[count] * 13, *ids])) + "\n"


NO_IDS, NAMES = [""] * 26, ",".join(HEADER) + "\n"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (click() * 2 + click()[:90], "line 3 has only"),
        (click() * 2 + click()[:-4], "line 3 seems cut"),
        (click() * 20 + click()[:-9], "line 21 seems cut"),
        (click() + click()[2:] + click(), "line 2 has only 39"),
        ((click()[:-10] + "\n") * 3, "line 1 has only 39"),
        ("0,2,2\n" + click(), "line 1 has only 3 "),
        (click()[2:] * 2 + click(), "line 1 has '2' where a label"),
        (click()[:-10] + "\n" + click()[:-10] + "\n" + click(ids=NO_IDS), "line 1 has only 39"),
        (click() + NAMES + click(), "line 2 has 'Label'"),
        (click() + click(1) + click(1, 4, NO_IDS), "line 3 looks like a total"),
        (click() * 2 + click(0, 4, [0] * 26) + click(), "line 3 looks like a total"),
        (click() + click(1) + click(1, "", NO_IDS), "line 3 looks like a total"),
        (NAMES + click(0, 4, NO_IDS) + click() * 2, "line 2 looks like a total"),
        (f"Id,{NAMES}7,{click()}Average,{click(0, 2, NO_IDS)}", "line 3 looks like a total"),
    ],
    ids=lambda value: value if value.startswith("line") else "",
)
def test_lines_that_are_not_whole_clicks_are_named(tmp_path, data, message):
    with pytest.raises(DataError, match=message):
        read(criteo, tmp_path, data)


def test_clicks_with_blank_ends_are_all_read(tmp_path, capsys):
    trimmed = click(ids=["a"] * 25) * 2 + click(1, ids=["a"] * 26)
    log = read(criteo, tmp_path, "1,999 rows\n" + trimmed)
    assert log.ids[:, -2:].tolist() == [[10, -1], [10, -1], [10, 10]]
    assert re.findall(r"\d+", capsys.readouterr().out) == ["1", "2", "2"]
    log = read(criteo, tmp_path, click(1, "", NO_IDS) + click() + click(0, 5, NO_IDS))
    assert log.clicks.tolist() == [1, 0, 0]


def figures(report):
    """The numbers of each line of an example's report."""
    lines, pattern = report.partition("torch\n")[2].split("\n"), r"\d[\d.]*(?:e[-+]\d+)?"
    return {x[:28].strip(): list(map(float, re.findall(pattern, x[28:]))) for x in lines}


def run_example(name, *options):
    return figures(run_python(ROOT / "examples" / name, *options).stdout)


@pytest.mark.parametrize(
    "more", [(), ("--weight-column", "plays"), *[("--backend", "mkl")] * HAS_MKL]
)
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
    rows = ([str(i % 2), *CLICK[1:-1], f"{i:x}"] for i in range(20))
    (tmp_path / "data").write_text("\n".join(map("\t".join, rows)))
    report = run_example("clicks.py", "--data", tmp_path / "data", "--capacity", 8, "--batch", 4)
    assert report["largest gap in loss"][0] < 1e-4
    assert report["evictions"] == [8]


def test_a_trainer_refreshes_a_server_in_another_process():
    output = run_python(ROOT / "examples" / "live.py", "--updates", 3).stdout
    updates = [tuple(map(int, x)) for x in re.findall(r"(\d+) kB, (\d+)% right", output)]
    assert len(updates) == 3 and all(right > 85 for _, right in updates)
    assert updates[2][0] < updates[0][0] / 10
