"""Sets today's split of a run's data beside the one that its checkpoints remember."""

from collections.abc import Sequence
from typing import Any

from common.checkpoints import Checkpoint
from common.errors import some
from common.fingerprints import other_data
from recipes.data.held_out import UNKNOWN, Record, Splitter


def require_same_data(splitter: Splitter, past: Sequence[Checkpoint]) -> None:
    """If a run goes on: all that it was trained on must be there, or, where it has always been, most of that."""
    if not (past and past[0].is_continued):
        return
    record = splitter.past[0] if splitter.past else UNKNOWN
    was_here = past[0].state["spec"]["data"] == splitter.today.data
    gone = splitter.gone(record)
    if 2 * len(gone) > len(record.train) or (not was_here and (gone or not record.train)):
        how = f"{len(gone)} of the {len(record.train)} {splitter.noun} are missing or changed: {some(gone, 3)}"
        raise other_data(past[0], splitter.today.data, how * bool(gone))


def record_of(
    settings: dict[str, Any], rule_keys: Sequence[str], names: tuple[list[str], list[str]] = ([], [])
) -> Record:
    """One that knows its items by name alone. `rule_keys` are the keys that choose the split."""
    rule = [settings.get(key) for key in rule_keys]
    return Record(settings.get("data"), rule, dict.fromkeys(names[0], ""), dict.fromkeys(names[1], ""))
