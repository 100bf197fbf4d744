"""Pairs of user and item for the demo: read from a file, or made up."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from . import rows
from .files import DELIMITERS, DataError, numbers, read_cells, read_lines, require, split

ID = r"(id|no|name|key)?"
COLUMN_NAMES = {
    "user": re.compile(rf"(user|customer|visitor|member){ID}|uid"),
    "item": re.compile(rf"(item|movie|artist|product|track|song|book|article){ID}|iid|sku|isbn"),
}


def make_up(users: int = 30_000, items: int = 1_000_000, tastes: int = 100) -> np.ndarray:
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
    is_whole = (table[columns[:2]].fillna("") != "").all(axis=1)
    if not is_whole.all():
        count, line = (~is_whole).sum(), is_whole.idxmin()
        print(f"Left out {count} rows that lack a user or an item, from line {line} on.")
    if not is_whole.any():
        raise DataError("it has no rows with both a user and an item")
    table = rows.whole(table[is_whole], lines, columns)
    rows.refuse_totals(table, _are_notes(table[columns[:2]]))
    for number, line in enumerate(lines[:start]):
        above = dict(enumerate(split(line, delimiter)))
        user, item = (above.get(column, "") for column in columns[:2])
        if user and item and ((user + item).isdigit() or user in table[columns[0]].to_numpy()):
            raise DataError(f"line {number + 1} looks like data, but is above the header")
    pairs = np.stack([pd.factorize(table[column])[0] for column in columns[:2]], axis=1)
    if "weight" not in wanted:
        return pairs, None
    cells = table[columns[2]]
    weights = numbers(cells)
    require(cells, pd.Series(weights >= 0, cells.index), "a weight of 0 or more")
    return pairs, weights


def _are_notes(ids: pd.DataFrame) -> pd.Series:
    """Rows of words among ids that are numbers, and a last row that adds the ids up."""
    is_word = ~ids.apply(lambda cells: cells.str.fullmatch(r"-?[\d.]+"))
    are_notes = is_word.all(axis=1)
    if are_notes.mean() >= 0.5 or is_word[~are_notes].any(axis=None):
        are_notes[:] = False
    if len(ids) > 2:
        last, others = ids.iloc[-1], ids.iloc[:-1]
        is_odd = is_word.iloc[-1] & ~is_word.iloc[:-1].any()
        sums = others.apply(pd.to_numeric, errors="coerce").astype(float).sum(skipna=False)
        is_sum = pd.to_numeric(last, errors="coerce") == sums
        adds_up = (is_odd | is_sum).all() and (is_odd.any() or (len(ids) > 5 and sums.all()))
        are_notes.iloc[-1] |= adds_up or (is_odd & last.str.contains("[ :]")).any()
    return are_notes


def _find_columns(
    lines: list[str], wanted: dict[str, str | None]
) -> tuple[int, str, list[int], list[str]]:
    """The table's first line, its delimiter, the wanted columns, and their names if it has any."""
    heads = [
        (number, delimiter, cells)
        for number, line in enumerate(lines[:30])
        for delimiter in DELIMITERS
        if delimiter in line.strip(delimiter) and len(cells := split(line, delimiter)) > 1
    ]
    for number, delimiter, cells in heads:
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
        return number, delimiter, columns, [cells[i] for i in columns]
    if not heads:
        raise DataError("it has no columns separated by commas, tabs, semicolons or bars")
    # Commas and bars also occur within cells, but on fewer lines, or after the first delimiter.
    counts = Counter(delimiter for _, delimiter, _ in heads)
    number, delimiter, cells = min(heads, key=lambda x: (x[0], -counts[x[1]], len(x[2][0])))
    is_data = all(re.search(r"\d", cell) for cell in cells[:2])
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
