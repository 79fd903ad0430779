"""Notes on a file that may be read many times, as sweeps are in training."""

from functools import lru_cache
from pathlib import Path

from common.console import log


def tell_once(path: Path, message: str) -> None:
    """Once for as long as the file or folder does not change."""
    _tell(f"{path}: {message}", path.absolute(), path.stat().st_mtime_ns)


@lru_cache(1 << 16)
def _tell(message: str, path: Path, changed: int) -> None:
    log.info(message)
