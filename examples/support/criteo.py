"""Rows in the format of Criteo's click logs: read from a file, or made up."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from . import rows
from .files import DELIMITERS, DataError, numbers, read_cells, read_lines, require, split

COUNTS, FIELDS = 13, 26
MISSING = -1
_COLUMNS = ["label", *(f"i{i + 1}" for i in range(COUNTS)), *(f"c{i + 1}" for i in range(FIELDS))]
_LABEL = r"[01]([.,]0+)?"


class Log(NamedTuple):
    counts: Tensor  # [n, COUNTS], as logarithms
    ids: Tensor  # [n, FIELDS]
    clicks: Tensor  # [n]

    def rows(self, which: slice | Tensor) -> "Log":
        return Log(*(x[which] for x in self))


def make_up(rows: int = 100_000) -> Log:
    """The fields have from 10 to a million ids, few of them common. Each id sways the click."""
    torch.manual_seed(0)
    ranks = (torch.logspace(1, 6, FIELDS) ** torch.rand(rows, FIELDS)).long()
    counts, is_missing = torch.randn(rows, COUNTS).abs(), torch.rand(rows, FIELDS) < 0.1
    effects = torch.randn(10**6 + FIELDS)[ranks + torch.arange(FIELDS)].masked_fill(is_missing, 0)
    clicks = torch.bernoulli((0.4 * effects.sum(1) - counts[:, 0]).sigmoid())
    return Log(counts, (ranks * 0x9E3779B1 % 2**32).masked_fill(is_missing, MISSING), clicks)


def read(path: Path) -> Log:
    """A label, 13 counts and 26 hexadecimal ids a line, or columns named Label, I1… and C1…."""
    lines = read_lines(path)
    start, delimiter = _find_table(lines)
    names = [re.sub(r"[\W_]", "", cell.lower()) for cell in split(lines[start], delimiter)]
    has_header = "label" in names
    table = read_cells(lines, start, delimiter, has_header, len(_COLUMNS))
    names = names if has_header else _COLUMNS
    if unclear := [name for name in _COLUMNS if names.count(name) != 1]:
        raise DataError(f"its header must name {unclear[0].capitalize()} once")
    if (table.iloc[:, len(names) :].fillna("") != "").any(axis=None):
        raise DataError(f"it has more than {len(names)} columns, and no header that names them")
    used = [names.index(name) for name in _COLUMNS]
    table = rows.whole(table.iloc[:, : len(names)], lines, used)
    rows.refuse_totals(table, _are_sums(table[used]))

    label, *rest = (table[column] for column in used)
    require(label, label.str.fullmatch(_LABEL), "a label of 0 or 1")
    counts = np.stack([numbers(cells.replace("", "0")) for cells in rest[:COUNTS]], axis=1)
    for cells in rest[COUNTS:]:
        require(cells, cells.str.fullmatch("[0-9a-fA-F]{0,15}"), "a hexadecimal id")
    ids = [[int(cell, 16) if cell else MISSING for cell in cells] for cells in rest[COUNTS:]]
    clicks = torch.tensor(label.str.startswith("1").tolist()).float()
    return Log(torch.from_numpy(counts).clamp(min=0).log1p(), torch.tensor(ids).long().T, clicks)


def _find_table(lines: list[str]) -> tuple[int, str]:
    """The first line that is a header or any part of a row, and the delimiter."""
    delimiter = max(DELIMITERS, key="".join(lines[:60]).count)
    for number, line in enumerate(lines[:30]):
        cells = split(line, delimiter)
        filled = [cell for cell in cells if cell]
        values = sum(bool(re.fullmatch(r"(?i)-?[\da-f][\da-f.,]*", cell)) for cell in filled)
        is_wide = len(filled) > COUNTS and (len(cells) >= len(_COLUMNS) or "label" in line.lower())
        is_begun = len(cells) > 1 and re.fullmatch(_LABEL, cells[0]) and values == len(filled)
        if is_wide or is_begun or values > COUNTS:
            return number, delimiter
    raise DataError(f"no line has a label, {COUNTS} counts and {FIELDS} ids")


def _are_sums(table: pd.DataFrame) -> pd.Series:
    """Rows whose label and counts add up those above them, or all others, and not by chance."""
    values = table.iloc[:, : 1 + COUNTS].apply(pd.to_numeric, errors="coerce")
    filled, lacks_ids = values.fillna(0), (table.iloc[:, 1 + COUNTS :] == "").all(axis=1)
    is_last = (table.index == table.index[-1]) & (len(table) > 1)
    is_bare = lacks_ids & (is_last | (filled.iloc[:, 1:] != 0).any(axis=1))
    is_term, found = filled != 0, False
    for sums, terms in (filled.cumsum(), is_term.cumsum()), (filled.sum(), is_term.sum()):
        adds_up = (np.isclose(filled, sums - filled) | values.isna()).all(axis=1)
        found |= adds_up & (is_bare | ((is_term & (terms > 2)).sum(axis=1) > 1))
    return found
