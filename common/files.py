"""Finding files, and writing them so that they appear whole or not at all."""

import json
import os
import re
import secrets
import shutil
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from common.errors import UserError
from common.ownership import OutputGuard

FORMAT = re.compile(r"(\.(splat|compressed)(?=\.ply$))?\.(?!v\d+$)([a-z][a-z\d]{0,7}|3[a-z]{2}|7z)$")
"""The end of a name that tells a format, as that of `lr=0.01` or `scans.v2` does not."""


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
        if guard := OutputGuard.active:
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


def plain_name(name: str) -> str:
    """Equal for names that macOS takes to be the same: in any letter case, with accents composed or not."""
    return unicodedata.normalize("NFC", name).casefold()


def natural_order(path: Path) -> list[str]:
    """A sort key that puts sweep9 before sweep10."""
    return [part.zfill(32) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name.lower())]
