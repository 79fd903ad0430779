"""Finding files, and writing them so that they appear whole or not at all."""

import json
import os
import shutil
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from common.errors import UserError


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` once it is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)  # A full disk is reported without one.
        raise
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which then becomes `path`. Nothing that is already there is replaced."""
    if path.exists() and (path.is_file() or any(path.iterdir())):
        raise UserError(f"{path} exists and is not empty. Name a new folder, or delete that one.")
    partial = path.resolve().with_name(f".{path.resolve().name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        yield partial
        partial.replace(path.resolve())
    finally:
        shutil.rmtree(partial, ignore_errors=True)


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


def any_case(folder: Path, relative: str) -> Path:
    """`folder / relative`, with each part spelt as it is on disk, if it is there."""
    for name in Path(relative).parts:
        entries = sorted(folder.iterdir()) if folder.is_dir() and not (folder / name).exists() else []
        folder = next((entry for entry in entries if plain_name(entry.name) == plain_name(name)), folder / name)
    return folder
