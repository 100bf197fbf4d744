"""Reads delimited text into a table of strings, and checks its cells."""

import io
import re
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd


class DataError(Exception):
    """The file cannot be used, and the message says why."""


def read_table(path: Path) -> pd.DataFrame:
    """Returns the cells of each line that is not blank, header included, by line number."""
    try:
        # Files that were joined have a byte order mark where each began.
        text = unicodedata.normalize("NFC", path.read_text("utf-8")).replace("\ufeff", "")
    except OSError as error:
        raise DataError(error.strerror) from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise DataError("it is not UTF-8 text; unpack it, or save it as CSV in UTF-8")
    lines = [line.strip(" ") for line in text.split("\n")]
    start = next((n for n, line in enumerate(lines) if re.search(r"\w", line)), None)
    if start is None:
        raise DataError("it is empty")
    first = re.sub('".*?"', "", lines[start])
    sep = "\t" if "\t" in first else [*re.findall("::|[,;|]", first), " "][0]
    # A stray quote would swallow the lines up to the next one.
    quoted = re.compile(r'(?:^|{0}) *"(?:[^"]|"")*("(?={0}|$))?'.format(re.escape(sep)))
    for number, line in enumerate(lines, 1):
        if '"' in line and not all(quoted.findall(line)):
            raise DataError(f"line {number} opens a quote that does not close at the cell's end")
    advice = f"each line needs the columns of line {start + 1}, with no title, note or total"
    try:
        # Only the python engine tells a cell that is missing from one that is empty.
        table = pd.read_csv(
            io.StringIO("\n".join(lines)),
            sep=sep,
            header=None,
            dtype=object,
            engine="python",
            na_filter=False,
            skiprows=start,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        raise DataError(f"{str(error).partition('. ')[0]}; {advice}") from None
    table = table.set_axis(table.index + start + 1).map(str.strip, na_action="ignore")
    table = table[(table.notna() & (table != "")).any(axis=1)]
    if (is_short := table.isna().any(axis=1)).any():
        raise DataError(f"line {is_short.idxmax()} has too few columns; {advice}")
    return table


def require(cells: pd.Series, are_good: pd.Series, expected: str) -> None:
    """Refuses the first cell that is not good, and names its line."""
    if not are_good.all():
        line = are_good.idxmin()
        raise DataError(f"line {line} has {cells[line]!r} where {expected} is due")


def numbers(cells: pd.Series) -> np.ndarray:
    """Converts cells to float32, and refuses any that is not plainly a finite number."""
    # To some, 1.234 is over a thousand.
    values = pd.to_numeric(cells.mask(cells.str.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+")), "coerce")
    require(cells, values.abs() < 1e38, "a plain number, such as 1234 or 0.5,")
    return values.to_numpy(np.float32)
