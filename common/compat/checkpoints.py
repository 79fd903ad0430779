"""`Shelf`, which is now `CheckpointFolder`."""

from common.checkpoints import CheckpointFolder

Shelf = CheckpointFolder
