"""Finding a capture and its scene by a `Run`, where `read_capture` and `choose_scene` now take a spec."""

from dataclasses import replace
from pathlib import Path

from common.checkpoints import Checkpoint
from common.errors import UserError, some
from common.run import Run
from recipes.compat.runs import past_of
from recipes.data.photos.bounds import choose_scene
from recipes.data.photos.captures import prepare_capture, read_capture
from recipes.data.photos.inherited import inherit_poses
from recipes.data.photos.pixels import Pixels
from recipes.data.photos.split import split_views
from recipes.data.photos.views import Capture
from recipes.models.radiance.rendering import Scene
from recipes.outputs.images import SIGNATURE, Shot


def find_capture(run: Run) -> Capture:
    inherit_poses(run.resume or run.spec.init_from, run.folder)
    capture = read_capture(run.spec, run.folder, keep_poses=bool(run.checkpoints.steps()))
    if not (capture.split_is_drawn and run.args.command in ("train", "evaluate")):
        return capture
    split = split_views(run.spec, capture, past_of(run), training=True)
    return replace(capture, train=split.train, test=split.held_out)


def prepare(run: Run) -> None:
    prepare_capture(find_capture(run), run.args.output if run.is_main else None)


def scene_for(
    run: Run, checkpoint: Checkpoint | None, capture: Capture | None = None, pixels: Pixels | None = None
) -> Scene:
    state = checkpoint.state if checkpoint else {}
    return choose_scene(run.spec, state, lambda: capture or find_capture(run), pixels, bool(run.args.input))


def refuse_to_replace(folder: Path, stems: list[str]) -> None:
    def is_a_render(picture: Path) -> bool:
        return picture.is_file() and SIGNATURE.encode() in picture.read_bytes()[:100]

    files = [path for stem in stems for path in Shot.paths(folder, stem)]
    if others := [path for path in files if path.exists() and not is_a_render(path.with_suffix(".png"))]:
        raise UserError(f"A render would replace {some(others, 3)}, which is not one. Choose another --output.")
