"""Which views a run trains on and which it holds out, whatever has happened to the photos since."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from common.checkpoints import Checkpoint
from common.console import log
from common.files import write_bytes
from common.ownership import RECORDS
from recipes.data.held_out import UNKNOWN, Record, Split, Splitter
from recipes.data.photos.captures import PhotoSpec
from recipes.data.photos.views import Capture, View

RULE_KEYS = ("holdout_every", "test_every")


def split_views(spec: PhotoSpec, capture: Capture, past: Sequence[Checkpoint], training: bool) -> Split[View]:
    """`past` is the checkpoint in use, if there is one of this capture."""
    settings = spec.model_dump(mode="json")
    records = [record for checkpoint in past if (record := _record_of(checkpoint, capture))]
    splitter = Splitter(
        capture.train,
        capture.test or capture.val,
        lambda view: (view.name, [view.image]),
        lambda view: [*view.camera.position.tolist(), *view.camera.forward.tolist()],
        Record(settings["data"], [settings[key] for key in RULE_KEYS]),
        records,
        "views",
        same_if="name",
    )
    if training:
        splitter.require_same_data(past)
        return splitter.for_training(capture.split_is_drawn)
    split = splitter.for_scoring(capture.split_is_drawn)
    if split.held_out:
        return split
    log.info("No view is held out, so these are scores of all views in `data`.")
    splitter.train, splitter.held_out = [], capture.train
    return splitter.for_scoring(drawn=False, partly=True) if records else Split([], capture.train, False, {})


def _record_of(checkpoint: Checkpoint, capture: Capture) -> Record | None:
    """Release 0.1 kept the names of a few training views in the checkpoint, and those that it scored in the results."""
    state: dict[str, Any] = checkpoint.state
    if "split" in state:
        return Record(**state["split"])
    if "scene" not in state or "shared" in state:
        # An original keeps to the split that comes with the data. A file of splats may be of any tool.
        return UNKNOWN if capture.split_is_drawn or "extent" in state else None
    if not capture.split_is_drawn:
        names = [view.name for view in capture.train]
        return Record(state["spec"]["data"], [], dict.fromkeys([*names, *state["scene"]["landmarks"]], ""))
    trained, scored = set(state["scene"]["landmarks"]), list[str]()
    with suppress(OSError, ValueError, LookupError, TypeError):
        run = checkpoint.path.parents[1]
        if (kept := run / RECORDS / "first-results.json").parent.is_dir() and not kept.exists():
            with suppress(OSError):  # This command may well replace the results.
                write_bytes(kept, (run / "results.json").read_bytes())
        scored = sorted(json.loads((kept if kept.exists() else run / "results.json").read_bytes())["items"])
    if not scored or trained & set(scored):
        same_split = trained == {view.name for view in capture.train[:: -(-len(capture.train) // 8)]}
        scored = [view.name for view in capture.test if same_split]
    names = sorted(view.name for view in capture.train + capture.test if view.name not in scored)
    rule = [state["spec"][key] for key in RULE_KEYS] if scored else []
    return Record(state["spec"]["data"], rule, dict.fromkeys(names, ""), dict.fromkeys(scored, ""))
