"""Delimited text, as people and spreadsheets save it."""

import csv
import re
from pathlib import Path

import numpy as np
import pandas as pd
from bs4 import UnicodeDammit

DELIMITERS = ",\t;|"
# Each keeps distinct ids distinct and the last takes any bytes, so nothing is left to statistics.
ENCODINGS = ["utf-8", "windows-1252", "latin-1"]

csv.field_size_limit(2**31 - 1)


class DataError(Exception):
    """A file that cannot be used; the message says why."""


def read_lines(path: Path) -> list[str]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DataError(error.strerror) from None
    text = data and UnicodeDammit(data, user_encodings=ENCODINGS).unicode_markup
    if not isinstance(text, str) or not text.strip():
        raise DataError("it is empty")
    if "\0" in text:
        raise DataError("it is not plain text; unpack it, or save it as CSV")
    # Joined files keep the marks that began and ended each.
    return [line.strip("\ufeff\x1a") for line in re.split("\r*\n|\r", text)]


def split(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def read_cells(
    lines: list[str], start: int, delimiter: str, has_header: bool, least: int = 0
) -> pd.DataFrame:
    """The stripped text of each cell from line ``start`` on, by line number, without headers.

    It has the first line's columns, or ``least``. Those that a line lacks are None, not empty.
    """
    # The added line shows up a quote that the last line leaves open.
    lines = [*lines, ""]
    ended = (line + "\n" for line in lines[start:])
    reader = csv.reader(ended, delimiter=delimiter, skipinitialspace=True)
    rows, end = {}, start
    for cells in reader:
        begin, end = end, start + reader.line_num
        if end - begin > 1 and _has_stray_quote(lines[begin:end], delimiter):
            raise DataError(f"line {begin + 1} opens a quote that it does not close")
        if any(cells := [cell.strip() for cell in cells]):
            rows[begin + 1] = cells
    first = rows.pop(start + 1) if has_header else rows[start + 1]
    names = sorted(name.casefold() for name in first if name)
    width = max(len(first), least)
    for line, cells in list(rows.items()):
        if any(cells[width:]):
            raise DataError(f"line {line} has more than {width} columns")
        may_repeat = has_header and (not cells[0] or cells[0].casefold() in names)
        if may_repeat and names == sorted(cell.casefold() for cell in cells if cell):
            if any(a.casefold() != b.casefold() for a, b in zip(cells, first, strict=False)):
                raise DataError(f"line {line} repeats the header in another order")
            del rows[line]
    if not rows:
        raise DataError("it has no rows")
    if titles := [n + 1 for n in range(start) if lines[n].strip(DELIMITERS + " ")]:
        print(f"Left out the text above the table, down to line {titles[-1]}.")
    padded = [cells[:width] + [None] * (width - len(cells)) for cells in rows.values()]
    return pd.DataFrame(padded, list(rows), dtype=object)


def _has_stray_quote(lines: list[str], delimiter: str) -> bool:
    """Whether lines that quotes join into one row are something else than a cell of prose."""
    try:
        (cells,) = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    except csv.Error:
        return True
    # Two stray quotes can pair up. The lines from one to the other are then all laid out as rows.
    layouts = {(line.count(delimiter), line.count(delimiter + " ")) for line in lines if line}
    return len(layouts) == 1 and layouts.pop()[0] >= max(len(cells) - 1, 1)


def require(cells: pd.Series, are_good: pd.Series, expected: str) -> None:
    if not are_good.all():
        line = are_good.idxmin()
        raise DataError(f"line {line} has {cells[line]!r} where {expected} is due")


def numbers(cells: pd.Series) -> np.ndarray:
    # To some, 1.234 is over a thousand.
    values = pd.to_numeric(cells.mask(cells.str.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+")), "coerce")
    require(cells, values.abs() < 1e38, "a plain number, such as 1234 or 0.5,")
    return values.to_numpy(np.float32)
