"""Group runs by the keys in which they differ, and compare each group with that of the first run.

    python -m common.compare runs/baseline runs/changed --output table.tex

It prints the mean ± deviation over seeds, and the paired difference with a 95 % interval over seeds and items.
"""

import argparse
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from common import cli, files
from common.compare.comparison import Comparison, compare
from common.compare.page import to_page
from common.compare.runs import RUN_FILES
from common.compare.tables import to_csv, to_latex, to_markdown
from common.console import log
from common.errors import UserError
from common.markup import one_line
from common.ownership import RECORDS_AWAY, OutputGuard

FORMATS: dict[str, Callable[[Comparison], str]] = {
    ".md": to_markdown,
    ".csv": to_csv,
    ".tex": to_latex,
    ".html": to_page,
}


def write(comparison: Comparison, outputs: Sequence[Path], overwrite: bool) -> None:
    """As in a run, a file that this command did not write is moved aside, and an input is never replaced."""
    inputs = [run.folder / name for x in comparison.groups for run in x.runs for name in (*RUN_FILES, "report.html")]
    guards = {
        x: OutputGuard(x.parent / RECORDS_AWAY, x.parent / RECORDS_AWAY, inputs, None, overwrite) for x in outputs
    }
    for output, guard in guards.items():
        guard.check([output])
    for output, guard in guards.items():
        with ExitStack() as guarded:
            guarded.enter_context(guard)
            files.write_bytes(output, FORMATS[output.suffix.lower()](comparison).encode(errors="backslashreplace"))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m common.compare", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run, a folder of runs, or a results.json")
    parser.add_argument(
        "--output", type=Path, action="append", default=[], metavar="PATH", help=f"a file: {', '.join(FORMATS)}"
    )
    parser.add_argument("--score", action="append", default=[], metavar="NAME", help="show this one; default: the main")
    parser.add_argument("--ignore", action="append", default=[], metavar="KEY", help="runs that differ in it are alike")
    parser.add_argument("--overwrite", action="store_true", help="replace others' files, instead of moving them aside")
    args = parser.parse_intermixed_args(argv)
    with cli.command_line():
        outputs = [output.expanduser() for output in args.output]
        if unknown := [output for output in outputs if output.suffix.lower() not in FORMATS]:
            raise UserError(f"--output {unknown[0]}: its suffix chooses the format. Use one of {', '.join(FORMATS)}.")
        comparison = compare(args.runs, args.score, args.ignore)
        write(comparison, outputs, args.overwrite)
        print(to_markdown(comparison, brief=True), flush=True)
        for warning in comparison.warnings:
            log.warning(one_line(warning))
        for output in outputs:
            log.info(f"Written: {output}")


if __name__ == "__main__":
    main()
