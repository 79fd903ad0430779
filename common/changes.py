"""Which changes to its spec a run can take when its training goes on, and from which step each holds."""

from pathlib import Path
from typing import Any

from common.checkpoints import Checkpoint
from common.errors import UserError, some
from common.spec import RunSpec, flatten, hub_address, is_among

OPERATIONAL_KEYS = {
    "gradient_accumulation_steps",
    "max_minutes",
    "threads",
    "device",
    "log_with",
    "step_timeout_minutes",
}
"""Keys that say how to run, not what: changing them leaves a command the same command."""
BOOKKEEPING_KEYS = {
    *("description", "profile_steps", "checkpoint_every", "keep_checkpoints"),
    *("snapshot_every", "snapshots", "eval_every"),
}

Changes = dict[str, tuple[Any, Any]]


def changes_since(checkpoint: Checkpoint, spec: RunSpec) -> Changes:
    """The old and the new value of each key in which a spec differs from a checkpoint's."""
    old = flatten(checkpoint.state.get("spec", {}))
    new = flatten(spec.model_dump(mode="json"))
    if "format_version" in checkpoint.state:  # A key that was added since then had its default.
        old = flatten(type(spec).model_construct().model_dump(mode="json", warnings=False)) | old
    return {key: (old[key], new[key]) for key in new if key in old and old[key] != new[key]}


def check_fits(checkpoint: Checkpoint, spec: RunSpec) -> Changes:
    """Refuse a spec that gives the weights another meaning. Returns the other changes."""
    changes = changes_since(checkpoint, spec)
    misfits = [f"{key}={was} (now {now})" for key, (was, now) in changes.items() if is_among(key, spec.model_keys)]
    if misfits:
        raise UserError(
            f"{checkpoint.path} was trained with {some(misfits)}. Set that back, or start another --run, "
            "with init_from to keep the weights that fit."
        )
    return changes


def refuse_futile(start: Checkpoint, spec: RunSpec, changes: Changes, edited: list[str]) -> None:
    """A change that cannot take effect, to a key or to the `edited` files, would make the run say what is not so."""
    changes = {key: pair for key, pair in changes.items() if not _has_moved(spec, key, pair[0])}
    if late := [key for key, (_, now) in changes.items() if is_among(key, spec.start_keys) and now is not None]:
        raise UserError(f"{some(late)} acts only when a run begins, and {start.path} is past that. Name a new --run.")
    epochs_done = start.state["clock"]["epochs_done"]
    finished = epochs_done >= spec.epochs if spec.epochs else start.step >= (spec.steps or 0)
    if not finished or spec.profile_steps:
        return
    if edited:
        raise UserError(
            f"The code has changed ({some(edited)}) since it trained {start.path}, which has no step left to take. "
            "Name a new --run to train with this code, or use evaluate to score the old weights with it."
        )
    # Whether `data` is the same is told by its content.
    free = {"data", *OPERATIONAL_KEYS, *BOOKKEEPING_KEYS, *spec.start_keys, *(spec.inference_keys or ())}
    if spec.steps == start.step or (spec.epochs == epochs_done and not start.state["clock"]["items_done"]):
        free |= {"steps", "epochs"}  # The run ends where it stands.
    judged = [key for key in changes if spec.inference_keys is not None or key in RunSpec.model_fields]
    if futile := [f"{key}={changes[key][1]} (it was {changes[key][0]})" for key in judged if not is_among(key, free)]:
        raise UserError(
            f"{start.path} has no step left to take, so {some(futile)} would change nothing. Name a new --run to train "
            "with that, raise steps to train on, or use evaluate to score with it."
        )


def history(start: Checkpoint, changes: Changes) -> list[dict[str, Any]]:
    """Every change so far that bears on results, oldest first."""
    new = {key: pair for key, pair in changes.items() if key not in OPERATIONAL_KEYS | BOOKKEEPING_KEYS}
    entries = [{"key": key, "was": was, "now": now, "from_step": start.step + 1} for key, (was, now) in new.items()]
    return start.state.get("changes", []) + entries


def _has_moved(spec: RunSpec, key: str, was: Any) -> bool:
    """A path that is no longer there is taken to be the same files in a new place."""
    is_path = isinstance(getattr(spec, key, None), Path) and isinstance(was, str)
    return is_path and not (hub_address(was) or Path(was).exists())
