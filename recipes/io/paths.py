"""File names as other systems spell them."""

from pathlib import Path

from common.files import plain_name


def any_case(folder: Path, relative: str) -> Path:
    """`folder / relative`, with each part spelt as it is on disk, if it is there."""
    for name in Path(relative).parts:
        entries = sorted(folder.iterdir()) if folder.is_dir() and not (folder / name).exists() else []
        folder = next((entry for entry in entries if plain_name(entry.name) == plain_name(name)), folder / name)
    return folder
