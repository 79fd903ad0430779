"""Point clouds as text, as scanners, scripts and spreadsheets save them."""

import csv
import re
from collections.abc import Iterator

import numpy as np

NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}[.,]\d{3}(?![\deE])")
COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")
"""A spreadsheet's #N/A or #DIV/0! is a spoilt value."""
AXES = ("x", "y", "z", "nx", "ny", "nz")


def text_rows(text: str) -> np.ndarray:
    """Rows of numbers under any title. A header with x, y and z chooses the columns; else they are the first."""
    stripped = map(str.strip, text.replace("\t", " ").replace("−", "-").splitlines())
    lines = [line for line in stripped if line.strip(' ,;"')]
    full = (line for line in reversed(lines) if not COMMENT.match(line) and len(_numeric(line, _delimiter(line))) >= 3)
    if (last := next(full, None)) is None:
        raise ValueError("no line has three numbers; save it as UTF-8 text with x, y and z on each line")
    delimiter = _delimiter(last)
    first = _first_row(lines, last, delimiter)
    rows = [line for line in lines[first:] if not COMMENT.match(line)]
    if re.fullmatch(r",?0,1,2(,3(,4(,5)?)?)?", rows[0]) and "." in last:
        raise ValueError(f"its first row, '{rows[0]}', may be a point or column numbers; put a header with x,y,z there")
    if 0 in _numeric(rows[0], delimiter) and 0 not in _numeric(rows[-1], delimiter):
        raise ValueError(f"its last row, '{rows[-1][:80]}', does not begin with a number as the first does")
    columns = _columns(lines[:first], rows, delimiter)
    return np.fromiter(_values(rows, columns, delimiter), float).reshape(-1, len(columns))


def _first_row(lines: list[str], last: str, delimiter: str) -> int:
    """Where the points begin. A row with a spoilt value is one of them, to be refused and not taken for a title."""
    numeric, width = _numeric(last, delimiter), len(_cells(last, delimiter))
    whole = next(
        k for k, line in enumerate(lines) if not COMMENT.match(line) and _numeric(line, delimiter)[:3] == numeric[:3]
    )
    first = whole
    for k in (k for k in reversed(range(whole)) if not COMMENT.match(lines[k])):
        cells, found = _cells(lines[k], delimiter), _numeric(lines[k], delimiter)
        has_a_word = len(cells) == width and len({*found} & {*numeric}) >= 2
        has_a_gap = len(cells) == len(found) == width - 1 and "." in lines[k]  # Whole numbers may be counts.
        if not (has_a_word or has_a_gap):
            break
        first = k
    return first


def _columns(above: list[str], rows: list[str], delimiter: str) -> list[int]:
    """Those of x, y, z and perhaps the normal, given the lines above the rows."""
    width = len(_cells(rows[0], delimiter))
    headers = [_names(line, delimiter) for line in above[-2:]]  # The lower one may have the units.
    names = next((names for names in reversed(headers) if {*AXES[:3]} <= {*names}), None)
    if names is None:
        named = [names for names in headers if len(names) == width > 3]
        start = int(width > 3 and (any(x[0] in ("", "id", "index") for x in named) or _counts_up(rows, delimiter)))
        for names in named if width - start > 3 else []:
            # Among spaces, words as many as the columns may be a title.
            if {*AXES[:3]} <= {name[-1:] for name in names} or (delimiter != " " and all(names[start:])):
                raise ValueError(f"its header, '{' '.join(names)[:80]}', does not say where x, y and z are; name them")
        return list(range(start, start + (6 if width - start >= 6 else 3)))
    columns, unnamed = [names.index(axis) for axis in AXES if axis in names], width - len(names)
    # Among spaces, a label or a title can be several words, and an index can be without a name.
    if delimiter != " " or (min(columns) == 0 and not _has_index(rows, delimiter)):
        return columns
    return [column + max(unnamed, -min(columns)) for column in columns]


def _counts_up(rows: list[str], delimiter: str) -> bool:
    """Whether the first column numbers the rows."""
    cells = [_cells(row, delimiter)[0] for row in rows[:1000]]
    return len(cells) > 3 and cells[0].isdecimal() and cells == [str(int(cells[0]) + k) for k in range(len(cells))]


def _has_index(rows: list[str], delimiter: str) -> bool:
    """Whether the first column holds labels, or whole numbers that all differ."""
    cells = [_cells(row, delimiter)[0] for row in rows[:1000]]
    return not any(map(NUMBER.fullmatch, cells)) or (all(map(str.isdecimal, cells)) and len({*cells}) == len(cells))


def _values(rows: list[str], columns: list[int], delimiter: str) -> Iterator[float]:
    width, with_point, with_comma = len(_cells(rows[0], delimiter)), "", ""
    if max(columns) >= width:
        raise ValueError(f"the row '{rows[0][:80]}' has {width} values, which is too few")
    for row in rows:
        if len(cells := _cells(row, delimiter)) != width:
            raise ValueError(f"the row '{row[:80]}' has {len(cells)} values, and '{rows[0][:80]}' has {width}")
        for cell in (cells[column] for column in columns):
            with_point, with_comma = cell if "." in cell else with_point, cell if "," in cell else with_comma
            try:
                yield float(cell.replace(",", "."))
            except ValueError:
                raise ValueError(f"the row '{row[:80]}' has '{cell[:40]}', which is not a plain number") from None
    if with_point and with_comma and THOUSANDS.search(f"{with_point} {with_comma}"):
        raise ValueError(f"it has both {with_point} and {with_comma}; save it without marks between thousands")


def _names(line: str, delimiter: str) -> list[str]:
    """A header's names, less their units."""
    cells = _cells(line.lstrip("#/ ").lower(), delimiter)
    return [re.sub(r"\s*[(\[].*", "", name) for name in cells if name[:1] not in ("(", "[")]


def _delimiter(line: str) -> str:
    """Where semicolons or spaces part the numbers, a comma is a decimal mark."""
    return ";" if ";" in line else " " if re.search(r'\d"? +"?[-+.\d]', line) or "," not in line else ","


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _numeric(line: str, delimiter: str) -> list[int]:
    """The columns that hold numbers."""
    return [column for column, cell in enumerate(_cells(line, delimiter)) if NUMBER.fullmatch(cell)]
