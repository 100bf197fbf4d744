"""Pairs of user and item for the demo: read from a file, or made up."""

import codecs
import csv
import io
import re
from pathlib import Path

import numpy as np
import pandas as pd

ID = r"(id|no|name|key)?"
COLUMN_NAMES = {
    "user": re.compile(rf"(user|customer|visitor|member){ID}|uid"),
    "item": re.compile(rf"(item|movie|artist|product|track|song|book|article){ID}|iid|sku|isbn"),
}


class DataError(Exception):
    """A file that cannot be used; the message says why."""


def make_up(users: int = 30_000, items: int = 100_000, tastes: int = 100) -> np.ndarray:
    """Each user has two tastes, and mostly picks the popular items of those."""
    rng = np.random.default_rng(0)
    user = np.repeat(np.arange(users), rng.integers(10, 120, users))
    taste = rng.integers(tastes, size=(users, 2))[user, rng.integers(2, size=len(user))]
    taste = np.where(rng.random(len(user)) < 0.2, rng.integers(tastes, size=len(user)), taste)
    rank = ((items // tastes) ** rng.random(len(user))).astype(int) - 1
    return np.stack([user, rng.permutation(items)[rank * tastes + taste]], axis=1)


def read(path: Path, user_column: str | None = None, item_column: str | None = None) -> np.ndarray:
    """``[n, 2]`` numbers of users and items, from a delimited text file whose ids may be text."""
    lines = _decode(path).split("\n")
    start, delimiter, columns, has_header = _find_columns(lines, user_column, item_column)
    try:
        table = pd.read_csv(
            io.StringIO("\n".join(lines)),
            sep=delimiter,
            skiprows=start,
            header=None,
            dtype=str,
            keep_default_na=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        raise DataError(str(error).strip().rpartition("error: ")[2]) from None
    pairs = table[columns].fillna("").apply(lambda column: column.str.strip())
    if has_header:
        print("Reading users from {!r} and items from {!r}.".format(*pairs.iloc[0]))
        pairs = pairs[(pairs != pairs.iloc[0]).any(axis=1)]  # joined files repeat their header
    else:
        print("The file has no header: reading users from column 1 and items from column 2.")
    filled = (pairs != "").sum(axis=1)
    if partial := int((filled == 1).sum()):
        print(f"Left out {partial} rows that lack a user or an item.")
    pairs = pairs[filled == 2]
    if pairs.empty:
        raise DataError("it has no rows with both a user and an item")
    return np.stack([pd.factorize(pairs[column])[0] for column in columns], axis=1)


def _decode(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DataError(error.strerror) from None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("latin-1")  # ids only have to stay distinct, so any 8-bit code will do
    if "\0" in text:
        raise DataError("it is not plain text; unpack it, or save it as CSV")
    if not text.strip():
        raise DataError("it is empty")
    return re.sub("\r+\n?", "\n", text).rstrip("\x1a")


def _find_columns(
    lines: list[str], user_column: str | None, item_column: str | None
) -> tuple[int, str, list[int], bool]:
    """The table's first line, its delimiter, the two columns, and whether that line is a header."""
    rows = [
        (
            number,
            delimiter,
            next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True)),
        )
        for number, line in enumerate(lines[:30])
        for delimiter in ",\t;|"
        if delimiter in line.strip(delimiter)
    ]
    for number, delimiter, cells in rows:
        found = [_matches(cells, "user", user_column), _matches(cells, "item", item_column)]
        if not all(found):
            continue
        for role, matches in zip(COLUMN_NAMES, found, strict=True):
            if len(matches) > 1:
                names = " and ".join(repr(cells[i]) for i in matches)
                raise DataError(f"{names} could each be the {role}; choose with --{role}-column")
        if found[0] == found[1]:
            raise DataError("the user and the item must be different columns")
        return number, delimiter, [found[0][0], found[1][0]], True
    if not rows:
        raise DataError("it has no columns separated by commas, tabs, semicolons or bars")
    number, delimiter, cells = rows[0]
    is_data = len(cells) > 1 and all(re.search(r"\d", cell) for cell in cells[:2])
    if is_data and not (user_column or item_column):
        return number, delimiter, [0, 1], False
    raise DataError(
        f"found no user and item columns among {cells}; name them with --user-column and "
        "--item-column"
    )


def _matches(cells: list[str], role: str, wanted: str | None) -> list[int]:
    def plain(name: str) -> str:
        return re.sub(r"[\W_]", "", name.casefold())

    pattern = re.compile(re.escape(plain(wanted))) if wanted else COLUMN_NAMES[role]
    return [i for i, cell in enumerate(cells) if pattern.fullmatch(plain(cell))]
