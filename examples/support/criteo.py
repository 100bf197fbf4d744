"""Reads rows in the format of Criteo's click logs from a file, or makes them up."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .files import DataError, numbers, read_table, require

COUNTS, FIELDS = 13, 26
MISSING = -1
_COLUMNS = ["label", *(f"i{i + 1}" for i in range(COUNTS)), *(f"c{i + 1}" for i in range(FIELDS))]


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
    """Reads a label, 13 counts and 26 hexadecimal ids a line, or columns named Label, I1…, C1…."""
    table = read_table(path)
    names = table.iloc[0].str.lower().tolist()
    if "label" in names:
        if unclear := [name for name in _COLUMNS if names.count(name) != 1]:
            raise DataError(f"its header must name {unclear[0].capitalize()} once")
        table = table.iloc[1:, [names.index(name) for name in _COLUMNS]]
        print("Reading the columns named Label, I1 to I13 and C1 to C26.")
    elif len(names) == len(_COLUMNS):
        print("Reading labels from column 1, counts from 2 to 14 and ids from 15 to 40.")
    else:
        raise DataError(
            f"line {table.index[0]} has {len(names)} columns; it needs a label, {COUNTS} counts and"
            f" {FIELDS} ids, or the names Label, I1 to I13 and C1 to C26, with no title above"
        )
    if table.empty:
        raise DataError("it has no rows")
    label, *rest = (table[column] for column in table)
    require(label, label.str.fullmatch(r"[01]([.,]0+)?"), "a label of 0 or 1")
    counts = np.stack([numbers(cells.replace("", "0")) for cells in rest[:COUNTS]], axis=1)
    for cells in rest[COUNTS:]:
        require(cells, cells.str.fullmatch("[0-9a-fA-F]{0,15}"), "a hexadecimal id")
    if (is_bare := (table.iloc[:, -FIELDS:] == "").all(axis=1)).any():
        raise DataError(f"line {is_bare.idxmax()} has no ids, like a total; remove it")
    ids = [[int(cell, 16) if cell else MISSING for cell in cells] for cells in rest[COUNTS:]]
    clicks = torch.tensor(label.str.startswith("1").tolist()).float()
    return Log(torch.from_numpy(counts).clamp(min=0).log1p(), torch.tensor(ids).long().T, clicks)
