"""Checks that each line of a table is a whole row of data."""

import numpy as np
import pandas as pd

from .files import DataError

_TOTAL = r"(?i)((.* |sub)?totals?|sum|summe|gesamt|average|mean|count)\W*"


def whole(table: pd.DataFrame, lines: list[str], used: list[int]) -> pd.DataFrame:
    """The table with its short lines padded, where they can only have left off empty cells."""
    widths, ends = table.notna().sum(axis=1), table.iloc[:, -1]
    is_short = widths < table.shape[1]
    # A writer that leaves off empty cells does so on every line; people leave off optional columns.
    is_trimmed = 1 < is_short.sum() < len(table) and not (ends == "").any()
    is_optional = (is_short | (ends == "")).sum() >= min(2, len(table))
    is_bad = is_short & ~(is_trimmed | (is_optional & (widths > max(used))))
    last, width = table.index[-1], widths.iloc[-1]
    may_be_cut = last == len(lines) and len(table) > 1  # no line break follows
    is_bad[last] |= may_be_cut and is_short[last] and (widths == width).sum() == 1
    if is_bad.any():
        line = is_bad.idxmax()
        raise DataError(f"line {line} has only {widths[line]} of the {table.shape[1]} columns")
    table = table.fillna("")
    if may_be_cut and width - 1 in used and _is_cut(table[width - 1]):
        raise DataError(
            f"line {last} seems cut short at {table.at[last, width - 1]!r};"
            " if it is whole, end it with a line break"
        )
    if len(padded := table.index[widths <= max(used)]):
        print(f"Padded {len(padded)} short lines with blanks, from line {padded[0]} on.")
    return table


def _is_cut(cells: pd.Series) -> bool:
    """Whether the last cell falls short of a length that the others do not share by chance."""
    lengths = cells.str.len()
    last, others = lengths.iloc[-1], lengths.iloc[:-1]
    if last:
        others = others[others > 0]
    is_fixed = others.nunique() == 1 and (len(others) >= 20 or (last and others.max() >= 8))
    return bool(is_fixed and last < others.max())


def refuse_totals(table: pd.DataFrame, are_totals: pd.Series) -> None:
    """Refuses the rows marked, and those that are a word such as "Total" and then numbers."""
    cells = table.to_numpy()
    places = (cells != "").argmax(axis=1)
    labels = pd.Series(cells[np.arange(len(cells)), places], table.index)
    is_named = labels.str.fullmatch(_TOTAL)
    # Among names it may be one more, unless it comes last and only once.
    if not labels[~is_named].str.contains(r"\d").all():
        is_named &= ~labels.duplicated(keep=False) & (table.index == table.index[-1])
    words = table[is_named].map(lambda cell: any(map(str.isalpha, cell))).sum(axis=1)
    if found := [*are_totals.index[are_totals], *words.index[words == 1]]:
        raise DataError(f"line {min(found)} looks like a total or a note, not data; remove it")
