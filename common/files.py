"""Finding files, and writing them so that they appear whole or not at all."""

import json
import os
import re
import secrets
import shutil
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import webencodings

from common.errors import UserError

if TYPE_CHECKING:
    from common.ownership import OutputGuard

PARTIAL = re.compile(r"\..*\.[0-9a-f]{8}\.partial")
FORMAT = re.compile(r"(\.(splat|compressed)(?=\.ply$))?\.(?!v\d+$)([a-z][a-z\d]{0,7}|3[a-z]{2}|7z)$")
"""The end of a name that tells a format, as that of `lr=0.01` or `scans.v2` does not."""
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


def require_writable(*paths: Path, labels: Iterable[Path] = (), made_from: Sequence[Path] | None = None) -> None:
    """Before the work: that the command's run may write these. Outside of a command, that nothing is there.

    They will replace only results that were `made_from` files of the same content. By default, that is `--input`.
    """
    if GUARDS:
        GUARDS[-1].check(paths, labels)
        GUARDS[-1].made_from |= {} if made_from is None else dict.fromkeys(paths, made_from)
    elif taken := [path for path in paths if path.exists()]:
        raise UserError(f"{taken[0]} exists. Name another output, or delete it.")


def protect(inputs: Iterable[Path]) -> None:
    """The command is to refuse to replace these."""
    for guard in GUARDS[-1:]:
        guard.protect(inputs)


def is_own(path: Path) -> bool:
    """Whether the command's run wrote this file."""
    return any(guard.is_own(path) for guard in GUARDS[-1:])


def is_of_other_input(path: Path) -> bool:
    """Whether the command's run wrote this file, from other input than `require_writable` has been told of."""
    return any(guard.is_own(path) and not guard.may_replace(path) for guard in GUARDS[-1:])


def move_aside(path: Path) -> Path:
    """To `<name>.old-N`, which is returned."""
    return path.rename(next(x for k in count(1) if not os.path.lexists(x := path.with_name(f"{path.name}.old-{k}"))))


def names_a_file(output: Path, written: Sequence[str]) -> bool:
    """Whether `--output` is a file that ends in one of `written`, rather than a folder. Other formats are refused."""
    if output.is_dir() or not (match := FORMAT.search(output.name.lower())):
        return False
    if match[0] not in written:
        files = f"a file that ends in {' '.join(written)}, or " * bool(written)
        raise UserError(
            f"--output {output}: this command writes no {match[0]} file. Name {files}a folder. "
            "If that is the name of a folder, make it first."
        )
    return True


def clear(path: Path) -> None:
    """In a command, leave no file at `path`: delete the run's own of this input, and move another aside."""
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


def text_of(content: bytes) -> str:
    """A user's text file: UTF-8, or what its byte-order mark says."""
    return webencodings.decode(content, "utf-8", errors="replace")[0]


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
