"""A user's text as text: in Markdown, LaTeX and a spreadsheet."""

import re
from collections.abc import Sequence

LATEX = {
    **{sign: f"\\{sign}" for sign in "#$%&_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # After a row's end, these would be its arguments.
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
}


def one_line(text: str) -> str:
    """Without line breaks, and without what a terminal would obey."""
    return " ".join("".join(x if x.isprintable() else " " for x in text).split())


def markdown(text: str) -> str:
    """Also what GitHub and the Hub make links or formulas of. An underscore inside a word means nothing, and stays."""
    signs = r"[\\`*\[\]<>|&~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
    escaped = re.sub(signs, r"\\\g<0>", one_line(text), flags=re.IGNORECASE)
    return re.sub(r"^(\d+(?=[.)](?: |$))|(?=[-+](?![\d.])))", r"\1\\", escaped)  # At the start, a list or a rule.


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Padded, so that it reads well in a terminal too."""
    cells = [list(map(markdown, row)) for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", "".join(LATEX.get(x, x) for x in one_line(text)))


def spreadsheet(text: str) -> str:
    """A spreadsheet would take a cell that begins with one of these for a formula."""
    text = one_line(text)
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text
