"""Knowing data again by its content, wherever it lies and whatever it is called."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from common.checkpoints import Checkpoint
from common.errors import UserError
from common.files import visible_files

NUM_WINDOWS, WINDOW_BYTES = 8, 1 << 14
"""Of a larger file only so many stretches are read, since a data set may be terabytes."""
NUM_SAMPLED = 64


def fingerprint(files: Sequence[Path]) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for path in filter(Path.is_file, files):
        size = path.stat().st_size
        step = max(WINDOW_BYTES, (size - WINDOW_BYTES) // (NUM_WINDOWS - 1))
        digest.update(str(size).encode())
        with path.open("rb", buffering=0) as file:
            for start in range(0, size, step):
                file.seek(start)
                digest.update(file.read(WINDOW_BYTES))
    return f"{files[0].suffix.lower()}:{digest.hexdigest()}" if any(map(Path.is_file, files)) else ""


def sample_files(data: Path, suffixes: tuple[str, ...], run_folder: Path) -> dict[str, str]:
    """The fingerprints of a few files of a folder, by their paths in it; or that of a single file."""
    files = visible_files(data, suffixes) if data.is_dir() else [data]
    files = [file for file in files if not file.is_relative_to(run_folder.resolve())]
    return {file.relative_to(data).as_posix(): fingerprint([file]) for file in files[:: 1 + len(files) // NUM_SAMPLED]}


def same_files(sampled: dict[str, str], data: Path) -> bool:
    return all(fingerprint([data / name]) == known for name, known in sampled.items())


def other_data(start: Checkpoint, data: object, how: str = "") -> UserError:
    """For a run that is to go on with other data than it began with."""
    was = start.state["spec"]["data"] or "generated data"
    now = "what is there now" if was == str(data) else f"`data`, {data or 'which is generated'},"
    return UserError(
        f"{start.path} was trained on {was}, and {now} is not the same{f' ({how})' if how else ''}. Set `data` to "
        "that, wherever it lies. To train on other data, name a new --run, with init_from to keep the weights."
    )
