"""Tables of numbers as text, as scanners, scripts and spreadsheets save them: point clouds and poses.

Every line but a comment, a header and a title above that is read, or the file is refused.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from common.console import log
from recipes.io.cells import cells, delimiter_of, numeric, plain, plain_lines

THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}[.,]\d{3}(?![\deE])")
ERROR_CELL = r"#(?:(?i:N/?[AVDB])\b|[A-Z/0¡¿Ä-Ü]+[!?]|#+[,;|\t]|#+ (?!.*[a-z]{3}) *\S+ +\S)"
"""A spreadsheet's #N/A, #DIV/0! or #### is a spoilt value, not a comment."""
SPOILT = re.compile(rf"{ERROR_CELL}|(?i:n/?a|null|none|error|[?-]|#+)$")
COMMENT = re.compile(rf"\s*(?!{ERROR_CELL})(?:#|//|%)")
COUNT = re.compile(r'\s*"?(\d{1,12})"?[\s,;]*')
"""The line before each scan of a PTS file."""
AXES = ("x", "y", "z", "nx", "ny", "nz")
RGB = ("r", "g", "b")
SHORT = {"red": "r", "green": "g", "blue": "b"}
SAMPLE = 1000
"""The rows from which the meaning of a column is judged."""

Tell = Callable[[str], object]


@dataclass(frozen=True)
class Columns:
    """Which columns of a table are wanted."""

    choices: tuple[tuple[str, ...], ...]
    """A header has all names of one of these. The first such gives the columns, in its order."""
    unnamed: Callable[[list[list[str]], list[list[str]], str], list[int]]
    """Chooses them without such a header, from the words of the lines above, the first rows, and the delimiter."""
    plain_name: Callable[[str], str] = str
    """For other spellings of a name."""

    def names(self, line: str, delimiter: str) -> list[str]:
        """Those of a header, less their units."""
        parts = (name for name in cells(line.lstrip("#/% ").lower(), delimiter) if name[:1] not in ("(", "["))
        return [self.plain_name(re.split(r"[(\[]", name)[0].strip(" '")) for name in parts]

    def among(self, names: list[str]) -> tuple[str, ...]:
        return next((choice for choice in self.choices if {*choice} <= {*names}), ())

    def is_header(self, line: str) -> bool:
        return any(self.among(self.names(line, delimiter)) for delimiter in ";|\t, ")


def text_rows(text: str, tell: Tell = log.info) -> np.ndarray:
    """A cloud's rows. A header with x, y and z chooses the columns; else they are the first."""
    scans = [read_table(scan, OF_A_CLOUD, tell) for scan in _scans(plain_lines(text))]
    width = min(scan.shape[1] for scan in scans)
    return np.vstack([scan[:, :width] for scan in scans])


def _scans(lines: list[str]) -> list[list[str]]:
    """The lines of each scan, if every scan follows its count as in PTS. Else all lines."""
    starts = [k for k, line in enumerate(lines) if COUNT.fullmatch(line)]
    if not starts or any(not COMMENT.match(line) for line in lines[: starts[0]]):
        return [lines]
    scans = [lines[start + 1 : end] for start, end in pairwise([*starts, len(lines)])]
    promised = [int(lines[start].strip('\t ,;"')) for start in starts]
    found = [sum(not COMMENT.match(line) for line in scan) for scan in scans]
    if len(scans) == 1 and found != promised:
        if not any(map(OF_A_CLOUD.is_header, scans[0][:1])) or found[0] != promised[0] + 1:
            raise ValueError(
                f"its first line says {promised[0]}, and {found[0]} rows follow; if it is whole, delete that line"
            )
    elif wrong := [(a, b) for a, b in zip(promised, found, strict=True) if a != b]:
        raise ValueError(f"the line '{wrong[0][0]}' is not a point, nor the count of the {wrong[0][1]} rows after it")
    scans[0] = lines[: starts[0]] + scans[0]  # A comment may be the header.
    return [scan for scan, count in zip(scans, found, strict=True) if count] or [[]]


def read_table(lines: list[str], wanted: Columns, tell: Tell = log.info) -> np.ndarray:
    """The `wanted` columns of the rows under any title, from `plain_lines`. Raises ValueError."""
    full = ((line, x) for line in reversed(lines) if not COMMENT.match(line) and (x := delimiter_of(line)))
    last, delimiter = next(full, ("", ""))
    if not last:
        raise ValueError("no line has three numbers; save it as text with a row on each line")
    if (
        delimiter == "\t"
        and len({x.count("\t") for x in lines[-SAMPLE:] if delimiter_of(x) and not COMMENT.match(x)}) > 1
    ):
        delimiter = " "  # The tabs only align the columns.
    first = _first_row(lines, last, delimiter, wanted)
    above = lines[:first]
    header = next((line for line in reversed(above) if wanted.is_header(line)), None)
    # Files that were joined repeat their header.
    rows = [line for line in lines[first:] if not COMMENT.match(line) and line != header]
    top = cells(rows[0], delimiter)
    bottom = cells(rows[-1], delimiter)
    if [*filter(None, top)] == [str(k) for k in range(len([*filter(None, top)]))] and delimiter != " " and "." in last:
        raise ValueError(f"its first row, '{rows[0]}', may be a point or column numbers; put a header with x,y,z there")
    if 0 in numeric(top) and 0 not in numeric(bottom):
        raise ValueError(f"its last row, '{_shown(rows[-1])}', does not begin with a number as the first does")
    sample = [cells(row, delimiter) for row in rows[:SAMPLE]]
    columns = _columns(above, header, sample, delimiter, wanted)
    values = _values(rows, columns, delimiter)
    _require_plain_marks(sample, columns, delimiter)
    for line in (unread := _doubtful(above, header, len(top), delimiter)):
        is_under_header = header in above[: above.index(line)]
        if is_under_header or (len(parts := cells(line, delimiter)) == len(top) and any(map(SPOILT.match, parts))):
            raise ValueError(f"the row '{_shown(line)}' is not {len(top)} plain numbers")
    if unread:
        tell(f"{len(unread)} lines above its first row are taken for a title, beginning with '{_shown(unread[0])}'.")
    return values


def _first_row(lines: list[str], last: str, delimiter: str, wanted: Columns) -> int:
    """Where the rows begin. A row with a spoilt value is one of them, to be refused and not taken for a title."""
    numbers = numeric(cells(last, delimiter))
    width = len(cells(last, delimiter))
    whole = (
        k
        for k, line in enumerate(lines)
        if not COMMENT.match(line) and numeric(cells(line, delimiter))[:3] == numbers[:3]
    )
    first = next(whole)
    # A title may be numbers too, such as a date. The header that follows it tells.
    header = next(
        (k for k, line in enumerate(lines[: first + 10]) if wanted.is_header(line) and not COMMENT.match(line)), 0
    )
    while first < header:
        first = next(whole, len(lines))
    if first == len(lines):
        raise ValueError(f"no rows follow its header, '{_shown(lines[header])}'")
    for k in (k for k in reversed(range(first)) if not COMMENT.match(lines[k])):
        found = numeric(parts := cells(lines[k], delimiter))
        has_a_word = len(parts) == width and len({*found} & {*numbers}) >= 2
        has_a_gap = len(parts) == len(found) == width - 1 and "." in lines[k]  # Whole numbers may be counts.
        if not (has_a_word or has_a_gap):
            break
        first = k
    return first


def _doubtful(above: list[str], header: str | None, width: int, delimiter: str) -> list[str]:
    """Those lines above the rows that may be spoilt rows: all but a header, its units, and words above it."""
    if header:
        at = above.index(header)
        below = [line for line in above[at + 1 :] if line != header and not _are_units(cells(line, delimiter))]
        lines = [line for line in above[:at] if delimiter_of(line)] + below
    else:
        names = cells(above[-1], delimiter) if above else []
        named = len({*names}) == len(names) == width and all(re.fullmatch(r"([^\W\d].*)?", name) for name in names)
        lines = [line for line in above[: len(above) - named] if not re.fullmatch(r'"?sep=."?', line)]
    return [line for line in lines if not COMMENT.match(line)]


def _are_units(parts: list[str]) -> bool:
    return (
        sum(bool(re.fullmatch(r"(?i)[(\[]?([mcdkµu]?m|ft|in|\w*met(er|re)s?|feet|inch(es)?)[)\]]?", x)) for x in parts)
        >= 3
    )


def _columns(
    above: list[str], header: str | None, sample: list[list[str]], delimiter: str, wanted: Columns
) -> list[int]:
    """Those that are wanted, given the lines above the rows and the cells of the first rows."""
    width = len(sample[0])
    if header is None:
        return wanted.unnamed([wanted.names(line, delimiter) for line in above[-2:]], sample, delimiter)
    names = wanted.names(header, delimiter)
    spaced = delimiter == " "
    if not wanted.among(names) or (delimiter == "\t" and len(names) != width):
        names = wanted.names(re.sub(r"[,;|]", " ", header), " ")
        spaced = True
    columns = [names.index(axis) for axis in wanted.among(names)]
    unnamed = width - len(names)
    if not spaced and any(any(row[len(names) :]) for row in sample):
        if unnamed == 1 and _has_index(sample):  # As R writes them
            return [column + 1 for column in columns]
        if delimiter == ",":
            raise ValueError(
                f"its header names {len(names)} columns and its rows have {width}; are commas inside its numbers?"
            )
    # Among spaces, a label or a title can be several words, and an index can be without a name.
    if not spaced or (min(columns) == 0 and not (unnamed > 0 and _has_index(sample))):
        return columns
    return [column + max(unnamed, -min(columns)) for column in columns]


def _unnamed_columns(headers: list[list[str]], sample: list[list[str]], delimiter: str) -> list[int]:
    """The first that hold numbers, after any index. Of seven, as in PTS, the fourth is an intensity."""
    width = len(sample[0])
    filled = after_labels(sample)
    named = [[names[k] for k in filled] for names in headers if len(names) == width and len(filled) > 3]
    numbered = len(filled) > 3 and _numbers_the_rows([[row[k] for k in filled] for row in sample if len(row) == width])
    start = int(numbered or any(names[0] in ("", "id", "index") for names in named))
    for names in named if len(filled) - start > 3 else []:
        # Among spaces, words as many as the columns may be a title.
        if {*AXES[:3]} <= {name[-1:] for name in names} or (delimiter != " " and all(names[start:])):
            raise ValueError(f"its header, '{' '.join(names)[:80]}', does not say where x, y and z are; name them")
    columns = filled[start : start + 10]
    if len(columns) < 3:
        raise ValueError("it has fewer than three columns of numbers")
    count = next((n for n in (10, 9, 7, 6) if {*columns[:n]} <= {*numeric(sample[0])} and n <= len(columns)), 3)
    return columns[:count]


OF_A_CLOUD = Columns((AXES + RGB, AXES, AXES[:3] + RGB, AXES[:3]), _unnamed_columns, lambda x: SHORT.get(x, x))


def after_labels(sample: list[list[str]]) -> list[int]:
    """The columns that hold anything, from the first that holds numbers."""
    filled = [k for k in range(len(sample[0])) if any(row[k : k + 1] != [""] for row in sample)]
    while len(filled) > 3 and not any(numeric(row[filled[0] :][:1]) for row in sample):
        filled.pop(0)
    return filled


def _numbers_the_rows(sample: list[list[str]]) -> bool:
    """Whether the first column counts up, or holds whole numbers that all differ before three that have decimals."""
    firsts = [row[0].removesuffix(".0") for row in sample]
    if len(firsts) <= 3 or not all(map(str.isdecimal, firsts)) or len({*firsts}) < len(firsts):
        return False
    decimals = all(any("." in row[k] or "," in row[k] for row in sample) for k in (1, 2, 3))
    return (decimals and sample[0][0].isdecimal()) or all(int(b) == int(a) + 1 for a, b in pairwise(firsts))


def _has_index(sample: list[list[str]]) -> bool:
    """Whether the first column holds labels, or whole numbers that all differ."""
    firsts = [row[0] for row in sample]
    return not numeric(firsts) or (all(map(str.isdecimal, firsts)) and len({*firsts}) == len(firsts))


def _values(rows: list[str], columns: list[int], delimiter: str) -> np.ndarray:
    if max(columns) >= (width := len(cells(rows[0], delimiter))):
        raise ValueError(f"the row '{_shown(rows[0])}' has {width} values, which is too few")
    if len(delimiter) == 1:
        with suppress(ValueError):  # Most files are plain numbers only.
            return np.loadtxt(rows, delimiter=delimiter.strip(" ") or None, comments=None, ndmin=2)[:, columns]
    return np.fromiter(_spelt_values(rows, columns, width, delimiter), float).reshape(-1, len(columns))


def _spelt_values(rows: list[str], columns: list[int], width: int, delimiter: str) -> Iterator[float]:
    with_point = ""
    with_comma = ""
    doubtful = ""
    for row in rows:
        parts = cells(row, delimiter)
        if len(parts) != width and (len(parts) < width or any(parts[width:])):
            raise ValueError(f"the row '{_shown(row)}' has {len(parts)} values, and '{_shown(rows[0])}' has {width}")
        for cell in (parts[column] for column in columns):
            if not (number := plain(cell)):
                raise ValueError(f"the row '{_shown(row)}' has '{cell[:40]}', which is not a plain number")
            with_point = number if "." in number else with_point
            with_comma = number if "," in number else with_comma
            doubtful = doubtful or (number if THOUSANDS.search(number) else "")
            yield float(number.lower().replace(",", ".").replace("d", "e"))
    if with_point and with_comma and doubtful:
        other = with_comma if "." in doubtful else with_point
        raise ValueError(f"it has both {doubtful} and {other}; save it without marks between thousands")


def _require_plain_marks(sample: list[list[str]], columns: list[int], delimiter: str) -> None:
    """Refuse whole numbers whose commas or points may have been taken for something else."""
    chosen = [[row[k] for row in sample] for k in columns[:3]]
    marked = [cell for column in chosen for cell in column if "." in cell or "," in cell]
    if marked and all(THOUSANDS.fullmatch(cell.strip("-+()")) for cell in marked):
        for column in chosen:
            bare = next((cell for cell in column if re.fullmatch(r"[-+]?[1-9]\d{1,2}", cell)), None)
            if bare and (grouped := next((cell for cell in column if "." in cell or "," in cell), None)):
                raise ValueError(f"it has both {bare} and {grouped}; save it without marks between thousands")
    if delimiter == "," and len(sample[0]) > 3:
        padded = (cell for row in sample for cell in row[columns[0] + 1 :][:5] if re.fullmatch(r"0\d+(\.\d+)?", cell))
        if (cell := next(padded, None)) and not all("." in row[columns[0]] for row in sample):
            raise ValueError(f"its value '{cell}' looks like the rest of a number; part the columns by semicolons")


def _shown(line: str) -> str:
    return " ".join(line[:200].split())[:80]
