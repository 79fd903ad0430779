"""Draco's compressed geometry, in a `.drc` file or inside a GLB file."""

from pathlib import Path

import numpy as np

from common.errors import needing


def decode(content: bytes, path: Path) -> tuple[np.ndarray, np.ndarray]:
    """[V, 3] vertices and [F, 3] faces, of which a cloud has none. Call it inside `reading`."""
    with needing("draco", f"{path} is compressed with Draco, and reading it"):
        import DracoPy
    try:
        geometry = DracoPy.decode(content)
    except (DracoPy.FileTypeException, ValueError):
        raise ValueError("its Draco data is damaged, or of an unknown version") from None
    return np.reshape(geometry.points, (-1, 3)), np.array(getattr(geometry, "faces", []), np.int64).reshape(-1, 3)
