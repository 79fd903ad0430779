"""Failures that the user can mend, each told in one message."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

PLAIN_CAUSES: dict[type | str, str] = {
    RecursionError: "it is nested too deeply",
    UnicodeDecodeError: "it has text that is not UTF-8",
    "string or file could not be read to its end due to unmatched data": "a value is not a plain number",
}
"""Our words for a parser's error, by its type or its own words."""


class UserError(Exception):
    """Ends a command with status 2. The message names the file or key, what was found and what to do."""


class FailedChecks(Exception):
    """Ends a command with status 3: it did all that it could, and these results failed their own check."""

    def __init__(self, causes: Mapping[str, str]) -> None:
        """By the name of each result, why it cannot be used."""
        super().__init__(some(causes))
        self.causes = dict(causes)


class OverLimit(ValueError):
    """An input is larger than docs/inputs.md allows. `reading` adds the file's name."""


def require_at_most(count: int, limit: int, unit: str) -> None:
    """Call it inside `reading`, before anything of that size is made."""
    if count > limit:
        raise OverLimit(f"it has {count:,} {unit}, over the limit of {limit:,}")


@contextmanager
def reading(path: Path, kind: str, max_bytes: int | None = None) -> Iterator[None]:
    """Turn whatever a parser raises on `path` into an error that names it. `kind` is what it should hold."""
    if not path.is_file():
        raise UserError(f"{path}: no such file. Expected {kind}; check the path.")
    if path.stat().st_size == 0:
        raise UserError(f"{path}: the file is empty. Expected {kind}; restore it or make it again.")
    try:
        if max_bytes and path.stat().st_size > max_bytes:
            raise OverLimit(f"it is over the limit of {max_bytes >> 20:,} MiB")
        yield
    except (UserError, MemoryError):
        raise
    except OverLimit as error:
        raise UserError(f"{path}: cannot be read as {kind}: {error}. Reduce it, or check that it is whole.") from None
    except Exception as error:  # Parsers raise anything from KeyError to struct.error on a damaged file.
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        cause = PLAIN_CAUSES.get(type(error)) or PLAIN_CAUSES.get(cause, cause)
        raise UserError(f"{path}: cannot be read as {kind} ({cause}). Mend it, restore it or make it again.") from error


@contextmanager
def needing(extra: str, job: str) -> Iterator[None]:
    """Around the import of a library that comes with one of the package's extras."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UserError(f"{job} needs {error.name}. Run: pip install 'neural-3d-recipes[{extra}]'") from None


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few names, for a message."""
    listed = [str(name) for name in names]
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")
