"""From a run's spec and checkpoints to its capture, and to the views that it trains on and holds out.

Call these on all processes.
"""

from collections.abc import Sequence

from common.checkpoints import Checkpoint
from common.console import log
from common.run import Run
from recipes.commands.splits import record_of, require_same_data
from recipes.data.held_out import UNKNOWN, Record, Split, Splitter
from recipes.data.photos.captures import read_capture
from recipes.data.photos.inherited import inherit_poses
from recipes.data.photos.views import Capture, View
from recipes.legacy import releases
from recipes.models.refinement import Refinement

RULE_KEYS = ("holdout_every", "test_every")


def open_capture(run: Run) -> Capture:
    """Frames are chosen and poses found, or the scene is generated, if the run does not have them yet."""

    def read() -> Capture:
        inherit_poses(run.resume or run.spec.init_from, run.folder)
        return read_capture(run.spec, run.folder, keep_poses=bool(run.checkpoints.steps()))

    return run.on_main(read)


def split_views(run: Run, capture: Capture, past: Sequence[Checkpoint], training: bool) -> Split[View]:
    """`past` is the checkpoint in use, if there is one of this capture."""
    records = [record for checkpoint in past if (record := _record_in(checkpoint, capture))]
    splitter = Splitter(
        capture.train,
        capture.test or capture.val,
        lambda view: (view.name, [view.image]),
        lambda view: [*view.camera.position.tolist(), *view.camera.forward.tolist()],
        record_of(run.spec.model_dump(mode="json"), RULE_KEYS),
        records,
        "views",
        same_if="name",
        map_names=run.map,
    )
    if training:
        require_same_data(splitter, past)
        return splitter.for_training(capture.split_is_drawn)
    split = splitter.for_scoring(capture.split_is_drawn)
    if split.held_out:
        return split
    log.info("No view is held out, so these are scores of all views in `data`.")
    splitter.train = []
    splitter.held_out = capture.train
    return splitter.for_scoring(drawn=False, partly=True) if records else Split([], capture.train, False, {})


def _record_in(checkpoint: Checkpoint, capture: Capture) -> Record | None:
    state = checkpoint.state
    if "split" in state:
        return Record(**state["split"])
    if "scene" not in state or "shared" in state:
        # An original keeps to the split that comes with the data. A file of splats may be of any tool.
        return UNKNOWN if capture.split_is_drawn or "extent" in state else None
    trained, held_out = releases.view_names(checkpoint, capture)
    return record_of(state["spec"], RULE_KEYS if held_out else (), (trained, held_out))


def refinement_in(checkpoint: Checkpoint | None) -> Refinement:
    """What a run has learnt of its cameras, which may be nothing."""
    registered = checkpoint.registered() if checkpoint else {}
    return Refinement.of(registered["Refinement"]) if "Refinement" in registered else Refinement([], [])
