"""NPY and NPZ files. NumPy allocates whatever a header promises, so that is checked first."""

import io
import math
import threading
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from common.errors import require_at_most

MAX_ARRAY_BYTES = 2 << 30
MAX_ROWS = 50_000_000
HEADER_BYTES = 1 << 14
"""More than NumPy allows a header."""
CHUNK = 1 << 22
_PARSING = threading.Lock()
"""NumPy reads a header with `ast`, which in Python 3.11 can fail when two threads are in it."""


class Archive(np.lib.npyio.NpzFile):
    """An NPZ file that checks each array as it is asked for. Make and use it inside `reading`."""

    def __init__(self, path: Path, max_rows: int = MAX_ROWS, max_bytes: int = MAX_ARRAY_BYTES) -> None:
        super().__init__(path)  # type: ignore[arg-type]
        self.max_rows = max_rows
        self.max_bytes = max_bytes

    def __getitem__(self, key: str) -> np.ndarray:
        size = self.size_of(key)
        assert self.zip
        with self.zip.open(f"{key}.npy") as file:
            return _read(file, size, self.max_rows, self.max_bytes)

    def size_of(self, key: str) -> int:
        """The bytes of an array once it is unpacked, with its header."""
        if key not in self.files:
            raise ValueError(f"it has no array {key}")
        assert self.zip
        return self.zip.getinfo(f"{key}.npy").file_size


def read_array(path: Path, max_rows: int = MAX_ROWS, max_bytes: int = MAX_ARRAY_BYTES) -> np.ndarray:
    """The array of an NPY file. Call it inside `reading`."""
    with path.open("rb") as file:
        return _read(file, path.stat().st_size, max_rows, max_bytes)


def _read(file: IO[bytes], size: int, max_rows: int, max_bytes: int) -> np.ndarray:
    header = io.BytesIO(file.read(HEADER_BYTES))
    read_header = npy.read_array_header_1_0 if npy.read_magic(header) == (1, 0) else npy.read_array_header_2_0
    with _PARSING:
        shape, is_fortran, dtype = read_header(header)
    if dtype.hasobject:
        raise ValueError("it holds Python objects, which could run code and are not loaded")
    require_at_most(max(shape, default=1), max_rows, "rows")
    require_at_most(promised := math.prod(shape) * dtype.itemsize, max_bytes, "bytes in one array")
    if header.tell() + promised > size:
        raise ValueError(f"it is cut short: it has fewer values than the {list(shape)} that its header promises")
    file.seek(header.tell())
    content = np.empty(promised, np.uint8)
    for start in range(0, promised, CHUNK):
        content[start : start + CHUNK] = np.frombuffer(file.read(min(CHUNK, promised - start)), np.uint8)
    return np.ndarray(shape, dtype, content, order="F" if is_fortran else "C")
