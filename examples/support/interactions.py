"""Pairs of user and item for the demo: read from a file, or made up."""

import csv
import re
from pathlib import Path

import numpy as np
import pandas as pd

from .files import DELIMITERS, DataError, numbers, read_cells, read_lines, require

ID = r"(id|no|name|key)?"
COLUMN_NAMES = {
    "user": re.compile(rf"(user|customer|visitor|member){ID}|uid"),
    "item": re.compile(rf"(item|movie|artist|product|track|song|book|article){ID}|iid|sku|isbn"),
}


def make_up(users: int = 30_000, items: int = 100_000, tastes: int = 100) -> np.ndarray:
    """Each user has two tastes, and mostly picks the popular items of those."""
    rng = np.random.default_rng(0)
    user = np.repeat(np.arange(users), rng.integers(10, 120, users))
    taste = rng.integers(tastes, size=(users, 2))[user, rng.integers(2, size=len(user))]
    taste = np.where(rng.random(len(user)) < 0.2, rng.integers(tastes, size=len(user)), taste)
    rank = ((items // tastes) ** rng.random(len(user))).astype(int) - 1
    return np.stack([user, rng.permutation(items)[rank * tastes + taste]], axis=1)


def read(path: Path, **named: str | None) -> tuple[np.ndarray, np.ndarray | None]:
    """``[n, 2]`` numbers of users and items, whose ids may be text, and ``[n]`` weights.

    The keywords name the ``user``, ``item`` and ``weight`` columns. Only the first two are guessed.
    """
    lines = read_lines(path)
    wanted = dict.fromkeys(COLUMN_NAMES) | {role: name for role, name in named.items() if name}
    start, delimiter, columns, header = _find_columns(lines, wanted)
    table = read_cells(lines, start, delimiter, bool(header))
    sources = map(repr, header) if header else ("column 1", "column 2")
    print(
        "Reading", ", ".join(f"{r}s from {x}" for r, x in zip(wanted, sources, strict=True)) + "."
    )
    is_whole = (table[columns[:2]] != "").all(axis=1)
    if not is_whole.all():
        print(f"Left out {(~is_whole).sum()} rows that lack a user or an item.")
    table = table[is_whole]
    if table.empty:
        raise DataError("it has no rows with both a user and an item")
    pairs = np.stack([pd.factorize(table[column])[0] for column in columns[:2]], axis=1)
    if "weight" not in wanted:
        return pairs, None
    cells = table[columns[2]]
    weights = numbers(cells)
    require(cells, pd.Series(weights >= 0, cells.index), "a weight of 0 or more")
    return pairs, weights


def _find_columns(
    lines: list[str], wanted: dict[str, str | None]
) -> tuple[int, str, list[int], list[str]]:
    """The table's first line, its delimiter, the wanted columns, and their names if it has any."""
    rows = [
        (
            number,
            delimiter,
            next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True)),
        )
        for number, line in enumerate(lines[:30])
        for delimiter in DELIMITERS
        if delimiter in line.strip(delimiter)
    ]
    for number, delimiter, cells in rows:
        found = [_matches(cells, role, name) for role, name in wanted.items()]
        if not all(found):
            continue
        for role, matches in zip(wanted, found, strict=True):
            if len(matches) > 1:
                names = " and ".join(repr(cells[i]) for i in matches)
                raise DataError(f"{names} could each be the {role}; choose with --{role}-column")
        columns = [matches[0] for matches in found]
        if len(set(columns)) < len(columns):
            raise DataError(f"the {' and the '.join(wanted)} must be different columns")
        return number, delimiter, columns, [cells[i].strip() for i in columns]
    if not rows:
        raise DataError("it has no columns separated by commas, tabs, semicolons or bars")
    number, delimiter, cells = rows[0]
    is_data = len(cells) > 1 and all(re.search(r"\d", cell) for cell in cells[:2])
    if is_data and not any(wanted.values()):
        return number, delimiter, [0, 1], []
    flags = " and ".join(f"--{role}-column" for role in wanted)
    raise DataError(
        f"found no {' and '.join(wanted)} columns among {cells}; name them with {flags}"
    )


def _matches(cells: list[str], role: str, wanted: str | None) -> list[int]:
    def plain(name: str) -> str:
        return re.sub(r"[\W_]", "", name.casefold())

    pattern = re.compile(re.escape(plain(wanted))) if wanted else COLUMN_NAMES[role]
    return [i for i, cell in enumerate(cells) if pattern.fullmatch(plain(cell))]
