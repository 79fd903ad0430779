"""A comparison as Markdown, LaTeX and CSV."""

import csv
import io
import math
import re
from dataclasses import dataclass
from typing import Any

from common.compare.comparison import Cell, Comparison
from common.compare.groups import text
from common.errors import some
from common.markup import latex, markdown, markdown_table, spreadsheet

ABSENT = "n/a"


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]


def score_tables(comparison: Comparison) -> list[Table]:
    """The scores, and if there are several groups their differences."""
    groups = comparison.groups
    names = comparison.shown
    cells = {group: [comparison.cells[name].get(group) for name in names] for group in groups}
    means = [[group.name, str(len(group.runs)), *map(_mean, cells[group])] for group in groups]
    tables = [Table("Mean ± standard deviation over seeds", ["group", "seeds", *names], means)]
    if differences := [[group.name, *map(_difference, cells[group])] for group in groups[1:]]:
        title = f"Paired difference from {groups[0].name}, with its 95 % interval"
        tables.append(Table(title, ["group", *names], differences))
    return tables


def settings_table(comparison: Comparison) -> Table:
    keys = _keys(comparison)
    rows = [
        [x.name, some(x.runs, 20), *(text(x.settings[key]) if key in x.settings else ABSENT for key in keys)]
        for x in comparison.groups
    ]
    return Table("The runs, and every key in which groups differ", ["group", "runs", *keys], rows)


def other_scores(comparison: Comparison) -> str:
    others = [name for name in comparison.cells if name not in comparison.shown]
    return f"Not shown, unless --score names them: {some(others, 50)}." if others else ""


def to_markdown(comparison: Comparison, brief: bool = False) -> str:
    """`brief` is for the terminal, which has the warnings already."""
    tables = score_tables(comparison)
    # Of a name, keys are left out when there are many.
    is_told = all(f"{key}=" in x.name for x in comparison.groups for key in x.settings if key != "source")
    tables += [] if brief and is_told else [settings_table(comparison)]
    parts = [f"{markdown(table.title)}:\n\n{_markdown_rows(table)}" for table in tables]
    parts += [] if brief else [f"**Warning:** {markdown(warning)}" for warning in comparison.warnings]
    return "\n\n".join(filter(None, [*parts, markdown(other_scores(comparison))])) + "\n"


def _markdown_rows(table: Table) -> str:
    """An interval's brackets are left bare: escaped, they clutter a terminal, and MathJax takes them for a formula."""
    return re.sub(r"\\\[([-+][\w.+-]+, [-+][\w.+-]+)\\\]", r"[\1]  ", markdown_table(table.header, table.rows))


def to_latex(comparison: Comparison) -> str:
    lines = [r"% Needs \usepackage{booktabs}.", *(f"% Warning: {latex(x)}" for x in comparison.warnings)]
    for table in score_tables(comparison):
        rows = [[latex(row[0]), *map(_latex_numbers, row[1:])] for row in table.rows]
        header, *body = (" & ".join(row) + r" \\" for row in [list(map(latex, table.header)), *rows])
        columns = "l" + "r" * (len(table.header) - 1)
        lines += ["", f"% {latex(table.title)}", rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule"]
        lines += [*body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def to_csv(comparison: Comparison) -> str:
    """A row for each group and score, with every digit."""
    keys = _keys(comparison)
    content = io.StringIO()
    columns = ["score", "seeds", "mean", "deviation", "difference", "low", "high", "paired_items", "warnings"]
    rows: list[list[Any]] = [
        ["group", *(f"spec.{key}" if key in ("group", *columns) else key for key in keys), *columns]
    ]
    for group in comparison.groups:
        values = [x if type(x := group.settings.get(key, "")) in (int, float) else text(x) for key in keys]
        for name, cells in comparison.cells.items():
            if cell := cells.get(group):
                found = cell.difference
                paired = [found.mean, *(found.interval or ("", "")), found.num_items] if found else [""] * 4
                deviation = "" if cell.deviation is None else cell.deviation
                warnings = " ".join(comparison.warnings)
                rows.append([group.name, *values, name, cell.num_runs, cell.mean, deviation, *paired, warnings])
    # All text is quoted, since some spreadsheets split at semicolons.
    writer = csv.writer(content, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([spreadsheet(x) if isinstance(x, str) else x for x in row] for row in rows)
    return content.getvalue()


def _keys(comparison: Comparison) -> list[str]:
    return list(dict.fromkeys(key for group in comparison.groups for key in group.settings))


def _mean(cell: Cell | None) -> str:
    if cell is None:
        return ABSENT
    if cell.deviation is None:
        return f"{cell.mean:.4g}"
    form = _form(cell.mean, cell.deviation)
    return f"{cell.mean:{form}} ± {cell.deviation:{form}}"


def _difference(cell: Cell | None) -> str:
    if cell is None or (found := cell.difference) is None:
        return ABSENT
    if found.margin is None or found.interval is None:
        return f"{found.mean:+.3g}"
    form = _form(found.mean, found.margin)
    return f"{found.mean:+{form}} [{found.interval[0]:+{form}}, {found.interval[1]:+{form}}]"


def _form(value: float, spread: float) -> str:
    """As many decimals as give the spread two digits, and the value at most six."""
    size = max(abs(value), spread)
    if not (math.isfinite(value) and math.isfinite(spread) and spread > 0 and 1e-5 < size < 1e7):
        return ".4g"
    return f".{max(0, min(1 - math.floor(math.log10(spread)), 5 - math.floor(math.log10(size))))}f"


def _latex_numbers(cell: str) -> str:
    """Our own digits and signs, and nothing of the user's."""
    if "n" in cell or "e" in cell:  # n/a, nan, inf or an exponent.
        return latex(cell)
    return "$" + cell.replace("±", r"\pm").replace(" [", r"\;[") + "$"
