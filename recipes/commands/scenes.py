"""What the recipes for photos share: their keys, the views to train on, and the commands besides `train`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import safetensors.torch
import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import nn

from common import draws
from common.checkpointer import Checkpointer
from common.checkpoints import Checkpoint
from common.console import log
from common.errors import FailedChecks, UserError, reading
from common.files import names_a_file, write_bytes
from common.metrics import means
from common.ownership import require_writable
from common.run import TRIAL_STEPS, Run
from common.serialization import to_safetensors
from recipes.commands.novel_views import Studio
from recipes.commands.places import choose_scene, hide_place, is_of_another_capture, restore_place
from recipes.commands.renders import Renderer, evaluate_renders, evaluate_views, score_views
from recipes.commands.viewing import view_in_browser
from recipes.commands.views import open_capture, refinement_in, split_views
from recipes.data.photos import transforms
from recipes.data.photos.captures import PhotoSpec
from recipes.data.photos.depths import DepthMaps, depths_of_views, measured_maps, small_picture
from recipes.data.photos.pixels import Pixels
from recipes.data.photos.placement import view_depths
from recipes.data.photos.points import point_files
from recipes.data.photos.quality import capture_faults, capture_problems
from recipes.data.photos.views import Capture
from recipes.evaluation.lpips import load_lpips
from recipes.evaluation.scene_check import unexplained
from recipes.legacy import releases
from recipes.legacy.nerf import write_checkpoint
from recipes.models.cameras import Camera, spread
from recipes.models.depth_maps import SWEPT_VIEWS
from recipes.models.radiance.rendering import Scene
from recipes.models.radiance.sketch import depths_of_field, sketch_grid
from recipes.models.refinement import Refinement
from recipes.models.splats.formulas import Gaussians
from recipes.models.splats.initialisation import first_splats
from recipes.models.splats.model import Splats
from recipes.outputs.capture_map import describe_capture
from recipes.outputs.images import Render, render_paths
from recipes.outputs.tours import TOUR_VIEWS, tour_note

USEFUL_POINTS = 100
"""Fewer count as none."""
LEAST_STEREO = 0.05
"""Without points, stereo must find the depths of this share of the pixels to be used."""

VideoSide = Annotated[int, Field(ge=16, le=8192, multiple_of=2)]


class SceneSpec(PhotoSpec):
    """With the keys that the commands read."""

    model_keys: ClassVar[tuple[str, ...]] = ("pixel_center", "spherify")
    input_keys: ClassVar[tuple[str, ...]] = ("background",)
    inference_keys: ClassVar[tuple[str, ...]] = (
        "val_views",
        "aligned_scores",
        "lpips",
        "video_frames",
        "video_size",
        "resolution",
        "test_every",
        "turn",
        "crop",
    )
    scores_others = True
    usual_video_size: ClassVar[tuple[int, int] | None] = None
    """The long and the short side. None is the size of the training views."""

    background: Literal["black", "white"] = "white"
    """What shows where a ray meets nothing, and through an image's alpha."""
    val_views: PositiveInt | None = 4
    """At most this many views are scored at eval_every."""
    aligned_scores: bool = False
    """Also score the right half of each held-out view from a pose that is fitted to its left half."""
    lpips: bool = False
    """Also score the held-out views by LPIPS with VGG. It needs the extra [lpips], and weights from the Hub."""
    video_frames: int = Field(default=120, ge=0, le=100_000)
    """predict: frames of the fly-through, at 30 a second; 0 for no video."""
    video_size: tuple[VideoSide, VideoSide] | None = None
    """predict: its width and height; by default 1080p for splats, and the training views' for a radiance field."""
    resolution: int = Field(default=160, ge=0, le=512)
    """predict: nodes along the longest side of the mesh's grid; 0 for no mesh."""
    turn: tuple[float, float, float] = (0, 0, 0)
    """predict to .spz, .html, .glb or .obj: turn the upright scene by these degrees about x, then y (up), then z."""
    crop: PositiveFloat | None = None
    """predict to .spz, .html or a mesh: keep what is within this multiple of the subject's box."""

    @model_validator(mode="after")
    def _fine_enough(self) -> Self:
        if 0 < self.resolution < 8:
            raise ValueError("resolution must be 8 or more, or 0 for no mesh")
        return self

    @property
    def background_level(self) -> float:
        return float(self.background == "white")

    @classmethod
    def upgraded(cls, stored: dict[str, Any]) -> dict[str, Any]:
        return releases.scene_settings(stored)

    def prepare_to_share(self, checkpoint: Checkpoint) -> None:
        hide_place(checkpoint)
        extras = checkpoint.extra_state()  # Exposures and poses are those of named photos, and stay behind.
        for _, state in (x for x in extras["registered"] if x[0] == "Exposures"):
            state.update(names=[], sums=state["sums"][:0])
        for _, state in (x for x in extras["registered"] if x[0] == "Refinement"):
            state.update(names=[""] * len(state["names"]))
        checkpoint.set_extra_state(extras)


class TrainingViews:
    """From a spec to all that training needs of the photos. Make it, and call it, on all processes."""

    def __init__(self, run: Run, start: Checkpoint | None) -> None:
        spec = run.spec
        if spec.lpips:
            load_lpips()  # Now, so that no training is lost to a missing package.
        capture = open_capture(run)
        # Weights mean something only in the scene that they were learnt in, so it comes along with them.
        sources = run.lineage(start)
        for source in sources:
            restore_place(source, capture)
        spec.camera_axes = spec.camera_axes or capture.camera_axes
        past = [x for x in sources if not is_of_another_capture(x, capture, must_share_views=True)]
        if start and not past:
            raise UserError(f"{start.path} learnt from other cameras than those of `data`. Name another --run.")
        split = split_views(run, capture, past, training=True)
        require_writable(*render_paths(run.folder / "renders", split.held_out))

        self.source = sources[0] if sources else None
        """The checkpoint whose weights training starts from: `start`, or that of `init_from`."""
        self.names = [view.name for view in split.train]
        self.pixels = Pixels(split.train, spec, run.accelerator.device)
        self.points = capture.points
        self.depth_maps: DepthMaps | None = None
        self.typical_depth = float(np.median(view_depths(split.train)[:, 1]))
        self.refinement = Refinement(self.names, [view.lens_name for view in split.train], self.typical_depth)
        """It corrects nothing unless it is stepped."""
        self._run = run
        self._is_held_out = split.is_held_out
        self._held_out = Pixels(split.held_out, spec, "cpu") if split.held_out else None
        self._is_validated = bool(capture.val and capture.test and spec.eval_every)
        self._watched = Pixels(capture.val, spec, "cpu") if self._is_validated else self._held_out
        self.scene = choose_scene(spec, past[0].state if past else {}, lambda: capture, self.pixels)
        log.info(f"{len(split.train)} training views, with {len(self.pixels):,} pixels, of {self.scene}.")
        run.show_data(*describe_capture(capture, split.held_out))
        run.failed |= capture_faults(capture)

        self.evaluations = {"val" if capture.val else "test": spec.eval_every if self._watched else None}
        toured = spread(len(split.train), TOUR_VIEWS)
        tour = tour_note([self.pixels.cameras[index] for index in toured], view_depths(split.train)[toured, 1])
        self.notes: dict[str, Any] = {"scene": asdict(self.scene), "split": split.note, "tour": tour}
        if self._is_validated:
            self.notes["val_split"] = {"held_out": {view.name: "" for view in capture.val}}

    def refined(self, index: int, camera: Camera) -> Camera:
        """A training view's camera, at any size, with what `refinement` has learnt of it."""
        return self.refinement.camera(self.names[index], self.refinement.lenses[index], camera)

    def find_depths(self, without_points: bool = False) -> None:
        """Sets `depth_maps`: measured ones, or else by stereo. The run keeps those for as long as its cameras stay.

        Stereo needs the capture's points, unless it is to work `without_points`. A lone object then gets none.
        """
        if any(view.depth_file for view in self.pixels.views):
            self.depth_maps = DepthMaps(self.pixels, measured_maps(self.pixels.on_cpu()))
            return
        points = self.points if self.points and len(self.points.positions) >= USEFUL_POINTS else None
        if not points and (self.scene.is_object or not without_points):
            return
        cameras = [(x.camera_to_world.tolist(), x.intrinsics) for x in self.pixels.cameras]

        def make(file: Path) -> None:
            with _on_one_thread() as threads:
                maps = depths_of_views(self.pixels.on_cpu(), points, self.scene.origin, threads)
            write_bytes(file, to_safetensors({str(index): x for index, x in enumerate(maps)}))

        file = self._run.made_once(
            f"depths/{draws.key(repr(cameras), len(points.positions) if points else 0):x}.safetensors", make
        )
        with reading(file, "depth maps, which may be deleted"):
            stored = safetensors.torch.load(file.read_bytes())
            maps = [stored[str(index)] for index in range(len(cameras))]
        known = torch.cat([x[x > 0] for x in maps])
        if points or len(known) > LEAST_STEREO * sum(maps[k].numel() for k in spread(len(maps), SWEPT_VIEWS)):
            self.depth_maps = DepthMaps(self.pixels, maps)
        if points or not self.depth_maps:
            return
        self.typical_depth = float(known.median())  # So far this, and `near`, were guessed from the cameras.
        if not (self.source or self._run.spec.near):
            self.scene = replace(self.scene, near=min(self.scene.near, 0.8 * float(np.percentile(known, 1))))
            self.notes["scene"] = asdict(self.scene)

    def first_splats(self, budget: int, degree: int, sketch_steps: int) -> Gaussians:
        """On the `depth_maps`, or else on the surfaces that a small grid finds in `sketch_steps` steps."""
        seed = self._run.spec.seed
        origin = self.scene.origin

        @_on_one_thread()
        def make() -> Gaussians:
            pixels = self.pixels.on_cpu()
            chosen = spread(len(self.names), SWEPT_VIEWS)
            pictures = [small_picture(pixels, index, origin) for index in chosen]
            if self.depth_maps:
                maps = [self.depth_maps.maps[index] for index in chosen]
                points = (self.points.positions, self.points.colors) if self.points else None
                return first_splats(pictures, maps, points, self.scene, budget, degree, seed)
            field = sketch_grid(pixels, self.names, self.scene, sketch_steps, seed)
            maps = [depths_of_field(field, x.camera.relative_to([-shift for shift in origin])) for x in pictures]
            return first_splats(pictures, maps, None, self.scene, budget, degree, seed)

        return self._run.on_main(make)

    def validate(self, checkpointer: Checkpointer, model: nn.Module, render: Renderer) -> None:
        """The evaluation that is due in training: score a few views, and log and record that."""
        assert self._watched
        run = self._run
        (part,) = self.evaluations
        with checkpointer.evaluating():
            items, pictures = score_views(run, model, render, self._watched, self.refinement, run.spec.val_views)
            scores = means(items.values())
            run.accelerator.log({f"{part}/{name}": x for name, x in scores.items()}, step=checkpointer.state.step)
            checkpointer.record_evaluation(-scores.get("psnr", 0) if self._is_validated else None, items, pictures)

    def finish(self, step: int, model: nn.Module, render: Renderer) -> None:
        """After training: check that the model explains its photos, score the held-out views and write the report."""
        run = self._run
        spec = run.spec
        model.eval()
        if step >= TRIAL_STEPS:
            cause = unexplained(
                lambda camera: render(spec, model, camera, 0.5).color,
                self.pixels,
                self._held_out,
                spec.background_level,
            )
            if cause:
                run.reject_model(cause)
        evaluate_views(run, model, render, step, self._held_out, self.refinement, self._is_held_out)


def scene_command(run: Run, restore: Callable[[Any, Checkpoint, Scene], Any], render: Renderer) -> None:
    """`prepare`, `evaluate`, `predict`, `view` or `export`. `restore` gives the model of a checkpoint."""
    args = run.args
    spec = run.spec
    if args.command == "prepare":
        if args.output:
            names_a_file(args.output, [".json"])
        return prepare_capture(open_capture(run), args.output if run.is_main else None)
    if args.command == "evaluate" and args.input:
        return evaluate_renders(run)

    def load() -> tuple[Checkpoint, Any]:
        checkpoint = run.checkpoint()
        if "shared" in checkpoint.state and spec.data and spec.data.exists():
            restore_place(checkpoint, open_capture(run))
        scene = choose_scene(spec, checkpoint.state, partial(open_capture, run), cameras_given=bool(args.input))
        return checkpoint, restore(spec, checkpoint, scene).to(run.accelerator.device)

    if args.command == "view":
        return view_in_browser(run, load, partial(render, spec))
    checkpoint, model = load()
    if args.command == "evaluate":
        capture = open_capture(run)
        if is_of_another_capture(checkpoint, capture, must_share_views=False):
            raise UserError(
                f"The cameras of {spec.data} are not where {checkpoint.path} learnt that they are, so they "
                "are in another frame. Set `data` to the capture that it was trained on."
            )
        split = split_views(run, capture, [checkpoint], training=False)
        run.show_data(*describe_capture(capture, split.held_out))
        pixels = Pixels(split.held_out, spec, "cpu")
        evaluate_views(run, model, render, checkpoint.step, pixels, refinement_in(checkpoint), split.is_held_out)
    elif args.command == "predict":
        Studio(run, model, partial(render, spec, model)).predict(args.output or run.folder / "predictions")
    elif isinstance(model, Splats):
        is_file = names_a_file(args.output, [".ply", ".splat.ply"])
        Studio(run, model, render).write_splats(args.output if is_file else args.output / "point_cloud.ply")
    elif run.is_main:
        log.info(f"Checkpoint: {write_checkpoint(args.output, checkpoint, spec.model_dump(mode='json'), model.scene)}")


def prepare_capture(capture: Capture, output: Path | None) -> None:
    """The `prepare` command. Given an `output`, it writes the cameras and points as they are used, for any layout."""
    log.info(f"{len(capture.train)} views to train on, and {len(capture.val + capture.test)} held out.")
    for problem in capture_problems(capture):
        log.info(problem)
    if output:
        file = output if names_a_file(output, [".json"]) else output / "transforms.json"
        require_writable(file, *point_files(file) if capture.points else ())
        transforms.write_transforms(file, capture, file.resolve().parent)
        log.info(f"Cameras: {file}")
    if faults := capture_faults(capture):
        raise FailedChecks(faults)


def render_file(spec: SceneSpec, model: Any, path: str | Path, render: Renderer) -> dict[str, Render]:
    """By name, what each camera of a file in `transforms.json` form sees."""
    cameras = transforms.read_cameras(Path(path), tuple(model.scene.image_size), spec.camera_axes)
    return {name: render(spec, model, camera) for name, camera in cameras}


@contextmanager
def _on_one_thread() -> Iterator[int]:
    """For work that picks and counts, where a rounding that depends on the number of cores would change much.

    It gives the number of threads that PyTorch had.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield threads
    finally:
        torch.set_num_threads(threads)
