"""Rows in the format of Criteo's click logs: read from a file, or made up."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .files import DELIMITERS, DataError, numbers, read_cells, read_lines, require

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
    """A label, 13 counts and 26 hexadecimal ids a line, or columns named Label, I1… and C1…."""
    lines, least = read_lines(path), len(_COLUMNS) - 1
    found = ((n, d) for n, line in enumerate(lines[:30]) for d in DELIMITERS
             if line.count(d) >= least and d in line.strip(d))  # fmt: skip
    if (first := next(found, None)) is None:
        raise DataError(f"no line has a label, {COUNTS} counts and {FIELDS} ids")
    start, delimiter = first
    names = [re.sub(r"[\W_]", "", cell.lower()) for cell in lines[start].split(delimiter)]
    has_header = "label" in names
    table = read_cells(lines, start, delimiter, has_header)
    names = names if has_header else _COLUMNS
    if unclear := [name for name in _COLUMNS if names.count(name) != 1]:
        raise DataError(f"its header must name {unclear[0].capitalize()} once")
    if (table.iloc[:, len(names) :] != "").any(axis=None):
        raise DataError(f"it has more than {len(names)} columns, and no header that names them")

    label, *rest = (table[names.index(name)] for name in _COLUMNS)
    require(label, label.str.fullmatch(r"[01]([.,]0+)?"), "a label of 0 or 1")
    counts = np.stack([numbers(cells.replace("", "0")) for cells in rest[:COUNTS]], axis=1)
    for cells in rest[COUNTS:]:
        require(cells, cells.str.fullmatch("[0-9a-fA-F]{0,15}"), "a hexadecimal id")
    ids = [[int(cell, 16) if cell else MISSING for cell in cells] for cells in rest[COUNTS:]]
    clicks = torch.tensor(label.str.startswith("1").tolist()).float()
    return Log(torch.from_numpy(counts).clamp(min=0).log1p(), torch.tensor(ids).long().T, clicks)
