"""Delimited text, as people and spreadsheets save it."""

import codecs
import io
import re
from pathlib import Path

import numpy as np
import pandas as pd

DELIMITERS = ",\t;|"


class DataError(Exception):
    """A file that cannot be used; the message says why."""


def read_lines(path: Path) -> list[str]:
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
    return re.sub("\r+\n?", "\n", text).rstrip("\x1a").split("\n")


def read_cells(lines: list[str], start: int, delimiter: str, has_header: bool) -> pd.DataFrame:
    """The stripped text of each cell from line ``start`` on, by line number, without headers."""
    try:
        table = pd.read_csv(
            io.StringIO("\n".join(lines)),
            sep=delimiter,
            skiprows=start,
            header=None,
            dtype=str,
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        raise DataError(str(error).strip().rpartition("error: ")[2]) from None
    table = table.fillna("").apply(lambda column: column.str.strip())
    table.index += start + 1
    if has_header:
        table = table[(table != table.iloc[0]).any(axis=1)]  # joined files repeat their header
    return table[(table != "").any(axis=1)]


def require(cells: pd.Series, are_good: pd.Series, expected: str) -> None:
    if not are_good.all():
        line = are_good.idxmin()
        raise DataError(f"line {line} has {cells[line]!r} where {expected} is due")


def numbers(cells: pd.Series) -> np.ndarray:
    # To some, 1.234 is over a thousand.
    values = pd.to_numeric(cells.mask(cells.str.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+")), "coerce")
    require(cells, np.isfinite(values), "a plain number, such as 1234 or 0.5,")
    return values.to_numpy(np.float32)
