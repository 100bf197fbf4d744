"""The examples' readers give the right values, or say why they cannot."""

import pytest
from support import criteo, interactions
from support.files import DataError

PLAIN = "user,item\nann,x\nbob,NA\nann,é\n"
PAIRS = [[0, 0], [1, 1], [0, 2]]


@pytest.fixture
def save(tmp_path):
    def save(data):
        (tmp_path / "data").write_bytes(data.encode() if isinstance(data, str) else data)
        return tmp_path / "data"

    return save


@pytest.mark.parametrize(
    "data",
    [
        PLAIN,
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace(",", ";").replace("\n", "\r"),
        PLAIN.replace(",", "|").rstrip(),
        "1::1193::5::978300760\n2::661::3::978302109\n1::914::3::978301968\n",
        "1 1 2\n2 2 4\n1 3 3.5\n",
        " 1   1\n10   2 \n 1  30\n",
        "196\t242\t3\t881250949\n186\t302\t3\t891717742\n196\t377\t1\t878887116\n",
        "item_id:token\tuser_id:token\trating:float\n5\t1\t3\n6\t2\t3\n7\t1\t3\n",
        '\n,,\n"Rating", "MOVIE ID", User_Id\n5,"a,b", 7\n,,\n4,"""c"",",007\n\n3,d ,7 \n',
        "user,item\n7,NA\n007,7\n7,007\n",
        'user\titem\nLee, A\t12" single\nLee, B\tx\nLee, A\ty\n',
        "1;5;4,5\n2;6;4,5\n\ufeff1;7;3,5\n",
        "1,5,book\n2,6,\n1,7,film\n",
        "ann,x\nbob,y\nann,z\n",
        "user,item\nZo\u00eb,x\nZoe,y\nZoe\u0308,z\n",
        "user,item,2024\nann,x,1\nbob,y,1\nann,z,1\n",
    ],
)
def test_reads_pairs(save, data):
    pairs, weights = interactions.read(save(data))
    assert pairs.tolist() == PAIRS and weights is None


@pytest.mark.parametrize(
    ("header", "user", "item", "weight"),
    [
        ("", "2", "1", "3"),
        ("item,user,plays\n", "2", "1", "3"),
        ("what,who,plays\n", "Who", "1", "PLAYS"),
        ("item_id:token,user_id:token,rating:float\n", None, None, "rating"),
        ("item_id:token,user_id:token,rating:float\n", None, None, "rating:float"),
    ],
)
def test_columns_are_chosen_by_name_or_number(save, header, user, item, weight):
    path = save(header + "5,1,70000\n6,2,0.125\n7,1,0\n")
    pairs, weights = interactions.read(path, user=user, item=item, weight=weight)
    assert pairs.tolist() == PAIRS and weights.tolist() == [70000, 0.125, 0]


@pytest.mark.parametrize(
    ("header", "names"), [("", ["no header"] * 2), ("Movie,uid\n", ["'uid'", "'Movie'"])]
)
def test_the_columns_taken_are_printed(save, capsys, header, names):
    interactions.read(save(header + "5,1\n6,2\n7,1\n"), user="2", item="1")
    assert capsys.readouterr().out.splitlines() == [
        f"Reading users from column 2 ({names[0]}): first '1', 2 distinct.",
        f"Reading items from column 1 ({names[1]}): first '5', 3 distinct.",
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("\n", "empty"),
        (b"PK\x03\x04\x00\x00", "not UTF-8 text; unpack it"),
        *((PLAIN.encode(x), "save it as CSV in UTF-8") for x in ("utf-16", "cp1252")),
        ("user,item\n", "no rows"),
        ("1\n2\n", "no columns for the item"),
        ("who,what\n1,2\n", "line 1 has .* --user-column"),
        ("who,what\nann,x\nwho,what\n", "line 1 has .* --user-column"),
        ("ann,x\nbob,y\n", "if it is data, add a header"),
        ("user,artist,track\n1,2,3\n", "2 columns for the item"),
        ("\n\nuser,item\n1,2\n\n1,2,3\n", "in line 6, saw 3"),
        ("1::2\n\n1::2::3\n", "in line 3, saw 3"),
        ("\nuser,item,stars\n1,5,4\n\n6,4\n", "line 5 has too few columns"),
        ("Export of May\nuser,item\n1,5\n", "columns of line 1, with no title"),
        ("Export,2024\n" + PLAIN, "line 2 looks like the header"),
        ("0,1,2\n1,5,4\n1,6,3\n", "if that is a header"),
        ('user,item\n1,"a"\n2,"b', "line 3 opens a quote"),
        ('user\titem\n1\t"a\n2\tb\n3\t12"\n', "line 2 opens a quote"),
        ('user,item\n1,"Weird Al" Y\n', "line 2 opens a quote"),
        (PLAIN + "\ufeff" + PLAIN, "line 5 repeats the header"),
        (PLAIN + "item,user\n", "line 5 repeats the header"),
        (PLAIN + "Total,\n", "line 5 has '' where a whole id"),
        ("user,item\n1,9.78E+12\n", "line 2 has '9.78E.12' where a whole id"),
        ("user,item\n1,5\n2,6\nYhteensä,11\n", "line 4 has 'Yhteensä' among"),
        ("user,item\nu1,5\nu2,6\nPage 1,11\n", "line 4 has 'Page 1' among"),
        ("day,user,item\n1,1,5\nSubtotal,1,1\n2,2,6\n", "line 3 has 'Subtotal' among"),
    ],
)
def test_unreadable_pairs_say_why(save, data, message):
    with pytest.raises(DataError, match=message):
        interactions.read(save(data))


def test_a_missing_file_says_so(tmp_path):
    with pytest.raises(DataError, match="No such file"):
        interactions.read(tmp_path / "data")


@pytest.mark.parametrize(
    ("user", "message"),
    [*((x, "no columns for the user") for x in ("0", "3", "who")), ("2", "different columns")],
)
def test_wrong_choices_say_why(save, user, message):
    with pytest.raises(DataError, match=message):
        interactions.read(save(PLAIN), user=user)


@pytest.mark.parametrize("bad", ["", "many", "-1", "inf", "1.234", '"1,234"'])
def test_unclear_weights_name_their_line(save, bad):
    with pytest.raises(DataError, match="line 4 has"):
        interactions.read(save(f"user,item,plays\n1,2,7\n\n2,3,{bad}\n"), weight="plays")


CLICK = ["1", "", "-2", *["0"] * 10, "7", "FFFFFFFF", *["0e10"] * 24, ""]
HEADER = ["Label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]


@pytest.mark.parametrize(
    ("sep", "rows"),
    [("\t", [CLICK]), (",", [["Id", *HEADER], ["5", *CLICK]]), (";", [HEADER[::-1], CLICK[::-1]])],
)
def test_reads_click_logs(save, sep, rows):
    log = criteo.read(save("\n".join(map(sep.join, rows))))
    assert log.clicks.tolist() == [1]
    assert log.counts.exp().round().tolist() == [[1] * 12 + [8]]
    assert log.ids.tolist() == [[2**32 - 1, *[0xE10] * 24, -1]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([HEADER], "no rows"),
        ([CLICK[1:]], "line 1 has 39 columns"),
        ([["0", *CLICK]], "line 1 has 41 columns"),
        ([CLICK, CLICK[:-1]], "line 2 has too few columns"),
        ([["2", *CLICK[1:]]], "line 1 has '2' where a label"),
        ([HEADER, CLICK, HEADER], "line 3 has 'Label' where a label"),
        ([["1", "many", *CLICK[2:]]], "line 1 has 'many' where a plain number"),
        ([[*CLICK[:-1], "1.2E+7"]], "hexadecimal"),
        ([[*HEADER[:-1], "C1"], CLICK], "name C1 once"),
        ([CLICK, CLICK[:14] + [""] * 26], "line 2 has no ids"),
    ],
)
def test_unreadable_click_logs_say_why(save, rows, message):
    with pytest.raises(DataError, match=message):
        criteo.read(save("\n".join(map(",".join, rows))))
