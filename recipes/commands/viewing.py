"""The `view` command: a run's latest checkpoint in a browser."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from common.checkpoints import Checkpoint
from common.errors import UserError
from common.run import Run
from recipes.commands.following import following
from recipes.commands.places import is_of_another_capture
from recipes.commands.views import open_capture
from recipes.data.photos.images import Fitted
from recipes.data.photos.placement import view_depths
from recipes.data.photos.views import Capture
from recipes.models.cameras import Camera
from recipes.models.splats.model import Splats
from recipes.outputs.images import Render
from recipes.outputs.splats import for_browser
from recipes.outputs.tours import read_tour
from recipes.outputs.viewer import Shown, serve

Photos = tuple[list[str], list[Camera], np.ndarray]
"""Their names, their cameras and the [V] typical depths in them."""


def view_in_browser(run: Run, load: Callable[[], tuple[Checkpoint, Any]], render: Callable[..., Render]) -> None:
    """`load` gives the latest checkpoint and its model, and `render` takes that and a camera."""
    if run.accelerator.num_processes > 1:
        raise UserError("view runs in one process. Start it with python, not with a launcher.")
    photos: Photos | None = None

    def shown() -> Shown:
        nonlocal photos
        checkpoint, model = load()
        photos = photos or _photos(run, checkpoint)
        names, cameras, depths = photos
        splats = for_browser(model.gaussians, model.scene.origin) if isinstance(model, Splats) else None
        own = partial(render, model, pixel_center=0.5)
        return Shown(checkpoint.step, model.scene, cameras, depths, own, splats, run.spec.background_level, names)

    poll = following(shown, None if run.resume else run.checkpoints)
    output = run.args.output or run.folder / "paths"
    serve(poll, run.folder.resolve().name, output, run.args.port, run.command_words("predict"))


def _photos(run: Run, checkpoint: Checkpoint) -> Photos:
    """All those of the capture. If that is not at hand, the few nameless cameras that the checkpoint has."""
    state = checkpoint.state
    if "tour" not in state:
        return _named(open_capture(run), state)
    if "shared" not in state:
        with suppress(UserError):
            capture = open_capture(run)
            if not is_of_another_capture(checkpoint, capture, must_share_views=False):
                return _named(capture, state)
    return [], *read_tour(state["tour"])


def _named(capture: Capture, state: dict[str, Any]) -> Photos:
    views = sorted({x.name: x for x in capture.train + capture.val + capture.test}.values(), key=lambda x: x.name)
    trained = state["split"]["train"] if "split" in state else {view.name for view in capture.train}
    names = [view.name if view.name in trained else f"{view.name} (held out)" for view in views]
    return names, [Fitted.of(view, 1, None).camera for view in views], view_depths(views)[:, 1]
