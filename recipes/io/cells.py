"""The cells of a line of text, and the numbers that people and spreadsheets write in them."""

import csv
import re

UNSIGNED = r"(?:(?:\d+(?:\.\d*|,\d+)?|[.,]\d+)(?:[ed][-+]?\d+)?|nan|inf)"
NUMBER = re.compile(rf"[-+]?{UNSIGNED}", re.IGNORECASE)
GROUPED = re.compile(r"([-+]?[1-9]\d{0,2})((?:[ '’]\d{3})+|(?:,\d{3})+(?=\.)|(?:\.\d{3})+(?=,))([.,]\d+)?")
"""A number whose marks between thousands cannot be decimal marks: 1 234,5 or 1'234 or 1,234.5."""
FULL_WIDTH = {chr(0xFEE0 + ord(sign)): sign for sign in "0123456789.,;+"}
LOOKALIKES = str.maketrans(
    dict.fromkeys("−–‐‑－", "-") | dict.fromkeys("\ufeff\u200b\u200e\u200f\x1a") | {"\u3000": " "} | FULL_WIDTH
)
NARROW_SPACES = re.compile("[\xa0\u2009\u202f]")
NARROW_THOUSANDS = re.compile(rf"(?<![\d.])[1-9]\d{{0,2}}(?:{NARROW_SPACES.pattern}\d{{3}}(?!\d))+")


def plain_lines(text: str) -> list[str]:
    """Those that hold anything, with ASCII's minus and space, and without brackets around a whole row."""
    if not text.isascii() or "\x1a" in text:
        text = text.translate(LOOKALIKES)
        text = NARROW_THOUSANDS.sub(lambda number: NARROW_SPACES.sub("'", number[0]), text)
        text = NARROW_SPACES.sub(" ", text)
    lines = [line.strip(" ") for line in text.splitlines() if line.strip(' \t,;|"[]`')]
    if "(" in text or "[" in text:
        return [row[1] if (row := re.fullmatch(r"[(\[ ]++([^()\[\]]+)[)\]]+,?", line)) else line for line in lines]
    return lines


def delimiter_of(line: str) -> str | None:
    """What parts a line into three numbers or more. Where semicolons or spaces do, a comma is a decimal mark."""
    for delimiter in (";", "|", "\t"):
        parts = cells(line, delimiter) if delimiter in line else []
        among_spaces = delimiter == "\t" and any(len(numeric(x.split())) > 1 and not plain(x) for x in parts)
        if len(numeric(parts)) >= 3 and not among_spaces:
            return delimiter
    words = cells(line, " ")
    if len(numeric(words)) == len(words) >= 3:
        return " "
    if re.fullmatch(r"[-+]?\d+(,\d+)?(, +[-+]?\d+(,\d+)?){2,}", line) and re.search(r"\d,\d", line):
        return ", "
    if len(numeric(cells(line, ","))) >= 3:
        return ","
    return " " if len(numeric(words)) >= 3 else None


def cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        line = line.replace("\t", " ").strip()
    elif delimiter == ", ":
        line = line.replace(", ", ";")
        delimiter = ";"
    parts = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in parts]


def numeric(parts: list[str]) -> list[int]:
    """The columns that hold numbers."""
    return [column for column, cell in enumerate(parts) if plain(cell)]


def plain(cell: str) -> str | None:
    """The number with its sign in front and nothing between thousands, but still with its own decimal mark."""
    if NUMBER.fullmatch(cell):
        return cell
    cell = cell.strip("'")  # A spreadsheet's mark for text, or Python's quotes
    if cell[:1] == "(" and cell[-1:] == ")":
        cell = "-" + cell[1:-1].strip()
    elif cell[-1:] in ("-", "+"):
        cell = cell[-1] + cell[:-1]
    if grouped := GROUPED.fullmatch(cell):
        cell = grouped[1] + re.sub(r"\D", "", grouped[2]) + (grouped[3] or "")
    return cell if NUMBER.fullmatch(cell) else None
