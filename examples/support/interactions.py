"""Reads pairs of user and item from a file, or makes them up."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from .files import DataError, numbers, read_table, require

USUAL_NAMES = {
    "user": "(user|customer|visitor|member)(id|no|name|key)?|uid",
    "item": "(item|movie|artist|product|track|song|book|article)(id|no|name|key)?|iid|sku|isbn",
}


def make_up(users: int = 30_000, items: int = 1_000_000, tastes: int = 100) -> np.ndarray:
    """Each user has two tastes, and mostly picks the popular items of those."""
    rng = np.random.default_rng(0)
    user = np.repeat(np.arange(users), rng.integers(10, 120, users))
    taste = rng.integers(tastes, size=(users, 2))[user, rng.integers(2, size=len(user))]
    taste = np.where(rng.random(len(user)) < 0.2, rng.integers(tastes, size=len(user)), taste)
    rank = ((items // tastes) ** rng.random(len(user))).astype(int) - 1
    return np.stack([user, rng.permutation(items)[rank * tastes + taste]], axis=1)


def read(path: Path, **chosen: str | None) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns ``[n, 2]`` numbers of users and items, whose ids are text, and ``[n]`` weights.

    The keywords choose the ``user``, ``item`` and ``weight`` columns, by name or by number from 1.
    The first two default to their usual names, or without a header to columns 1 and 2.
    """
    table = read_table(path)
    wanted = dict.fromkeys(USUAL_NAMES, "") | {role: x for role, x in chosen.items() if x}
    first, has_header = table.iloc[0], _has_header(table, wanted)
    columns = {role: _column(first, role, x, has_header) for role, x in wanted.items()}
    if len(set(columns.values())) < len(columns):
        raise DataError(f"the {' and the '.join(columns)} must be different columns")
    if has_header:
        table = table.iloc[1:]
        if table.empty:
            raise DataError("it has no rows")
        if (repeats := table.isin(first.tolist())[[*columns.values()]].all(axis=1)).any():
            raise DataError(f"line {repeats.idxmax()} repeats the header; remove it")
    for line, row in table.head(10).iterrows():
        if all(_named(row, role) for role in USUAL_NAMES) and not has_header:
            raise DataError(f"line {line} looks like the header; remove the lines above it")
    for role, column in columns.items():
        cells = table[column]
        sample = f"first {cells.iloc[0]!r}, {cells.nunique():,} distinct"
        name = repr(first[column]) if has_header else "no header"
        print(f"Reading {role}s from column {column + 1} ({name}): {sample}.")
    ids = [table[columns[role]] for role in USUAL_NAMES]
    for cells in ids:
        # A spreadsheet rounds long ids to the likes of 9.78E+12, which merges them.
        require(cells, ~cells.str.fullmatch(r"|\d[.,]\d+E\+\d+"), "a whole id")
    for column in {0, columns["user"], columns["item"]}:  # a total's label is in the first
        _refuse_words(table[column])
    pairs = np.stack([pd.factorize(cells)[0] for cells in ids], axis=1)
    if "weight" not in columns:
        return pairs, None
    cells = table[columns["weight"]]
    weights = numbers(cells)
    require(cells, pd.Series(weights >= 0, cells.index), "a weight of 0 or more")
    return pairs, weights


def _named(header: pd.Series, role: str, name: str = "") -> list[int]:
    """Lists the columns of this name, or of a usual one, whatever the case and punctuation."""
    # RecBole adds a type to each name.
    plain = [re.sub(r":(token|float)$|[\W_]", "", x.casefold()) for x in (name, *header)]
    pattern = plain[0] if name else USUAL_NAMES[role]
    return [i for i, x in enumerate(plain[1:]) if re.fullmatch(pattern, x)]


def _has_header(table: pd.DataFrame, wanted: dict[str, str]) -> bool:
    """Tells whether the first line is a header, and refuses a file that does not show it."""
    first = table.iloc[0]
    usual = [_named(first, role) for role in USUAL_NAMES]
    if all(usual) or any(x and not x.isdecimal() for x in wanted.values()):
        return True
    is_same = table == first
    recurs = is_same.loc[~is_same.all(axis=1), first != ""].any(axis=None)
    is_count = first.tolist()[:3] == ["0", "1", "2"]  # pandas' header for unnamed columns
    if not is_count and (recurs or first.str.fullmatch(r"-?[\d.]+").any()):
        return False
    if any(usual):
        return True
    raise DataError(
        f"line {first.name} has {first.tolist()}: if that is a header or a title, name columns with"
        " --user-column and --item-column, or remove it; if it is data, add a header"
    )


def _column(first: pd.Series, role: str, choice: str, has_header: bool) -> int:
    """Finds a role's column, counted from 0."""
    if not (choice or has_header):
        choice = "1" if role == "user" else "2"
    if choice.isdecimal():
        found = [int(choice) - 1] if 1 <= int(choice) <= len(first) else []
    else:
        found = _named(first, role, choice)
    if len(found) != 1:
        raise DataError(
            f"line {first.name} has {len(found) or 'no'} columns for the {role} among"
            f" {first.tolist()}; give --{role}-column a name, or a number from 1"
        )
    return found[0]


def _refuse_words(cells: pd.Series) -> None:
    """Refuses words among ids that are otherwise all numbered alike, such as 7 or u7."""
    ids = cells[~cells.isin(["", "NA"])].drop_duplicates()
    is_word = ~ids.str.fullmatch(r"\S*\d\S*")
    forms = ids[~is_word].str.replace(r"\d+", "0", regex=True)
    if is_word.any() and forms.nunique() == 1 and cells.isin(ids[is_word]).mean() < 0.5:
        line = is_word.idxmax()
        raise DataError(
            f"line {line} has {ids[line]!r} among numbered ids;"
            " remove it if it is a total, a note or a header, or else number it too"
        )
