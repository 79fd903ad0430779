"""Where two short runs that should agree do not."""

import math
from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor

from common.checkpoints import Checkpoint, CheckpointFolder
from common.metrics import read_rows

LOGGED_TOLERANCE, TENSOR_TOLERANCE = 1e-3, 2e-2
"""Relative. Adam turns the rounding of a gradient that is nearly zero into a whole step, so tensors get more room."""


def first_difference(run: Path, reference: Path, exact: bool) -> str | None:
    """In what was logged, or else in the last checkpoint."""
    rows = list(read_rows(run))
    expected = list(read_rows(reference))
    if len(rows) != len(expected):
        return f"it logged {len(rows)} rows, not {len(expected)}"
    for row, wanted in zip(rows, expected, strict=True):
        for name in (name for name in wanted if not name.endswith("seconds")):
            found = row.get(name, math.nan)
            tolerance = LOGGED_TOLERANCE * (not exact)
            # A term that is nearly zero, or counts cases, is judged by the size of the loss.
            if not math.isclose(found, wanted[name], rel_tol=tolerance, abs_tol=tolerance * abs(wanted.get("loss", 0))):
                return f"{name} is {found:.7g} at step {row['step']}, not {wanted[name]:.7g}"
    ours, theirs = (_groups(CheckpointFolder(x / "checkpoints").latest()) for x in (run, reference))
    for name, tensor in theirs.items():
        if name not in ours or ours[name].shape != tensor.shape:
            return f"{name} ended with another shape"
        if (gap := (ours[name] - tensor).norm()) > TENSOR_TOLERANCE * (not exact) * tensor.norm():
            return f"{name} ended {gap / tensor.norm():.2%} off"
    return None


def _groups(checkpoint: Checkpoint | None) -> dict[str, Tensor]:
    """All trained weights as one vector, each kind of moment as another, and whatever else by itself."""
    assert checkpoint
    groups = defaultdict(list)
    trained = {key.rpartition("/")[0] for key in checkpoint.optimizer}
    for name, tensor in sorted(checkpoint.model.items()):
        groups["the weights" if name in trained else name].append(tensor)
    for key, tensor in sorted(checkpoint.optimizer.items()):
        groups[f"the optimiser's {key.rpartition('/')[2]}"].append(tensor)
    for _, tensor in sorted(checkpoint.extras.items()):
        groups["what else is prepared or registered"].append(tensor)
    return {name: torch.cat([x.flatten().double() for x in tensors]) for name, tensors in groups.items()}
