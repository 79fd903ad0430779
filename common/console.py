"""What the terminal and `train.log` show."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich import get_console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

log = logging.getLogger("neural_3d_recipes")

SECONDS_BETWEEN_LINES = 30


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # The streams are looked up each time, as a progress bar replaces them while it is drawn.
        if record.levelno >= logging.WARNING:
            kind = "warning" if record.levelno == logging.WARNING else "failed"
            print(f"{kind}: {record.getMessage()}", file=sys.stderr, flush=True)
        else:
            print(record.getMessage(), flush=True)


class _File(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A message that cannot be written is on the terminal too. A full disk is told by what must be written."""


@contextmanager
def _handling(handler: logging.Handler) -> Iterator[None]:
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        with suppress(OSError):
            handler.close()


@contextmanager
def logging_to_terminal(is_main: bool) -> Iterator[None]:
    """Other processes speak only with `extra={"every_process": True}`."""

    def speaks(record: logging.LogRecord) -> bool:
        return is_main or hasattr(record, "every_process")

    log.setLevel(logging.DEBUG)
    log.addFilter(speaks)
    try:
        with _handling(_Terminal(logging.INFO)):
            yield
    finally:
        log.removeFilter(speaks)


@contextmanager
def muted() -> Iterator[None]:
    """For work that is only tried out, whose warnings would mislead or come twice."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


@contextmanager
def logging_to_file(path: Path) -> Iterator[None]:
    handler = _File(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    with _handling(handler):
        yield


@contextmanager
def progress(title: str, total: int, done: int = 0, show: bool = True) -> Iterator[Callable[..., None]]:
    """A bar with the time left, or a line now and then in a log file. Yields `advance(note="")`."""
    console = get_console()  # On stdout: the launcher pipes stderr. Bars on one console can be nested.
    columns = TextColumn(title), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True)
    bar = Progress(
        *columns,
        TextColumn("{task.description}", markup=False),
        console=console,
        refresh_per_second=2,
        speed_estimate_period=120,
        disable=not (show and console.is_terminal and done < total),
    )
    task = bar.add_task("", total=total, completed=done)
    last_line = time.monotonic()

    def advance(note: str = "") -> None:
        nonlocal last_line
        bar.update(task, advance=1, description=note)
        if time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            state = bar.tasks[0]
            line = f"{title} {state.completed:.0f}/{total}, {(state.time_remaining or 0) / 60:.1f} min left  {note}"
            log.log(logging.DEBUG if console.is_terminal else logging.INFO, line)

    if bar.disable:
        yield advance
    else:
        with bar:
            yield advance
