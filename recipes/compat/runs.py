"""What the adapters that take a `Run` have in common."""

from common.checkpoints import Checkpoint
from common.run import Run


def past_of(run: Run) -> list[Checkpoint]:
    """The checkpoint that the command has opened, if it has."""
    checkpoint = getattr(run, "checkpoint_in_use", None)
    return [checkpoint] if checkpoint else []
