"""Finding files, and writing them so that they appear whole or not at all."""

import json
import os
import re
import secrets
import shutil
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from common.errors import UserError

if TYPE_CHECKING:
    from common.ownership import OutputGuard

PARTIAL = re.compile(r"\..*\.[0-9a-f]{8}\.partial")
GUARDS: list["OutputGuard"] = []
"""That of the run that is open, if one is. All writes thus obey it, also those that a copy of a recipe adds."""


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """A binary file that becomes `path` once it is complete and on disk. In a command, see `common.ownership`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _partial(path)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        for guard in GUARDS[-1:]:
            guard.before_replacing(path, partial)
        partial.replace(path)
    except OSError as error:
        error.filename = str(path)  # A full disk is reported without one.
        raise
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which then becomes `path`. Nothing that is already there is replaced."""
    if path.exists() and (path.is_file() or any(path.iterdir())):
        raise UserError(f"{path} exists and is not empty. Name a new folder, or delete that one.")
    partial = _partial(path.resolve())
    try:
        partial.mkdir(parents=True)
        yield partial
        sync_folder(partial)
        partial.replace(path.resolve())
        sync_folder(partial.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def require_writable(*paths: Path, labels: Iterable[Path] = ()) -> None:
    """Before the work: that the command's run may write these. Outside of a command, that nothing is there."""
    if GUARDS:
        GUARDS[-1].check(paths, labels)
    elif taken := [path for path in paths if path.exists()]:
        raise UserError(f"{taken[0]} exists. Name another output, or delete it.")


def protect(inputs: Iterable[Path]) -> None:
    """The command is to refuse to replace these."""
    for guard in GUARDS[-1:]:
        guard.protect(inputs)


def is_own(path: Path) -> bool:
    """Whether the command's run wrote this file."""
    return any(guard.is_own(path) for guard in GUARDS[-1:])


def clear(path: Path) -> None:
    """In a command, leave no file at `path`: delete the run's own, and move another aside."""
    for guard in GUARDS[-1:]:
        guard.make_room(path)


@contextmanager
def written_elsewhere(groups: Sequence[Sequence[Path]], is_marked: Callable[[Path], bool]) -> Iterator[None]:
    """Around workers, whose writes no guard sees. A group's first file, if `is_marked`, says that we made it."""
    guards = GUARDS[:]
    for guard in guards[-1:]:
        guard.claim(groups, is_marked)
    GUARDS.clear()
    try:
        yield
    finally:
        GUARDS.extend(guards)


def _partial(path: Path) -> Path:
    """A name that no other process writes to."""
    return path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.partial")


def sync_folder(folder: Path) -> None:
    """Until its folder is on disk too, a power cut can undo a rename."""
    with suppress(OSError):  # Windows and some network file systems cannot.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as file:
        file.write(content)


def write_json(path: Path, content: Any) -> None:
    write_bytes(path, json.dumps(content, indent=2).encode() + b"\n")


def visible_files(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Files under `folder` with these suffixes in any letter case, sorted, less hidden ones such as `._x.obj`."""
    found: list[Path] = []
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        visited.add(Path(parent).resolve())
        shown = (name for name in folders if name[0] != "." and name != "__MACOSX")
        folders[:] = sorted(name for name in shown if Path(parent, name).resolve() not in visited)
        found += [Path(parent, name) for name in names if name[0] != "." and name.lower().endswith(suffixes)]
    return sorted(found)


def natural_order(path: Path) -> list[str]:
    """A sort key that puts sweep9 before sweep10."""
    return [part.zfill(32) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name.lower())]


def plain_name(name: str) -> str:
    """Equal for names that macOS takes to be the same: in any letter case, with accents composed or not."""
    return unicodedata.normalize("NFC", name).casefold()


def any_case(folder: Path, relative: str) -> Path:
    """`folder / relative`, with each part spelt as it is on disk, if it is there."""
    for name in Path(relative).parts:
        entries = sorted(folder.iterdir()) if folder.is_dir() and not (folder / name).exists() else []
        folder = next((entry for entry in entries if plain_name(entry.name) == plain_name(name)), folder / name)
    return folder
