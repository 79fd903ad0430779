"""Following a run's checkpoints from another process. It only reads, and takes no lock."""

from collections.abc import Callable
from typing import TypeVar

from common.checkpoints import CheckpointFolder
from common.console import log
from common.errors import UserError

Loaded = TypeVar("Loaded")


def following(load: Callable[[], Loaded], folder: CheckpointFolder | None) -> Callable[[], Loaded | None]:
    """A function that calls `load` if the folder's latest checkpoint is another than before, and else gives None.

    Without a `folder`, it loads once. Only the first load may fail; a later failure is a warning.
    """
    seen: tuple[int, ...] | None = None

    def poll() -> Loaded | None:
        nonlocal seen
        if (latest := _latest(folder) if folder else ()) in (None, seen):
            return None
        is_first = seen is None
        seen = latest
        try:
            return load()
        except UserError as error:
            if is_first:
                raise
            log.info(f"{error} The checkpoint before it is still shown.")
            return None

    if folder and not folder.steps():
        if not (folder.folder.parent / "spec.json").is_file():
            raise UserError(f"{folder.folder.parent} has no run. Train first, or name a checkpoint with --resume.")
        log.info(f"Waiting for the first checkpoint of {folder.folder.parent}. Ctrl-C ends this.")
    return poll


def _latest(folder: CheckpointFolder) -> tuple[int, ...] | None:
    """With its time, since a run that goes back writes the same step again."""
    try:
        step = folder.steps()[-1]
        return step, (folder.path(step) / "model.safetensors").stat().st_mtime_ns
    except IndexError:
        return None
    except OSError:  # It is damaged, or was deleted this instant. Loading passes over it.
        return step, 0
