"""The files that `--input` stands for."""

from pathlib import Path

from common.errors import UserError
from common.files import natural_order, visible_files
from common.ownership import is_own, protect

FITS_TABLE = "fits.csv"
"""What the shape recipes leave beside their meshes. It is no cloud, whichever run wrote it."""


def list_inputs(paths: list[Path], suffixes: tuple[str, ...]) -> list[Path]:
    """Files as they are, and for a folder all the files under it, in natural order.

    Results that the run has left among them are passed over. No file of the list will be replaced.
    """
    files = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
            continue
        found = [file for file in visible_files(path, suffixes) if file.name != FITS_TABLE]
        if not (found := [file for file in found if not is_own(file)] or found):
            raise UserError(f"--input {path} has no files of these kinds: {' '.join(suffixes)}. Check the path.")
        files += sorted(found, key=lambda file: [natural_order(Path(part)) for part in file.parts])
    protect(files)
    return files
