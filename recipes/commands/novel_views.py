"""What is made of a trained scene: images for given cameras, a fly-through, a mesh and a file of splats."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.console import log
from common.errors import UserError, some
from common.files import names_a_file
from common.ownership import require_writable
from common.resumable import Results
from common.run import Run
from recipes.commands.scene_meshes import Trained, write_scene_mesh
from recipes.commands.views import open_capture, refinement_in
from recipes.data.photos.images import Fitted
from recipes.data.photos.placement import most_central, view_depths
from recipes.data.photos.transforms import photos_named_in, read_cameras
from recipes.io.inputs import list_inputs
from recipes.io.naming import short_names
from recipes.io.video import write_video
from recipes.models.cameras import Camera
from recipes.models.splats.model import Splats
from recipes.models.splats.surfaces import surface_depth
from recipes.outputs.handover import Handover
from recipes.outputs.images import Render, from_jpeg, to_jpeg
from recipes.outputs.meshes import MESH_FORMATS
from recipes.outputs.splats import write_splats
from recipes.outputs.textured_meshes import textured_files
from recipes.outputs.tours import fly_through, read_tour

SPLAT_FORMATS = (".splat.ply", ".spz", ".html")
SPLAT_MESH_VIEWS, FIELD_MESH_VIEWS = 150, 48
"""A mesh is fused from at most so many views. A field is slow to render."""
FARTHEST = 1000
"""A camera that is more than this many times the scene's size from it is in another frame."""


@dataclass
class Studio:
    """Call its methods on all processes."""

    run: Run
    model: Any
    render: Callable[[Camera, float | None], Render]
    """For a camera, and a pixel centre if it is not to be the spec's."""

    def predict(self, output: Path) -> None:
        if self.run.args.input:
            self.write_views(output)
        elif names_a_file(output, (".mp4", *SPLAT_FORMATS, *MESH_FORMATS)) and output.name.lower().endswith(
            SPLAT_FORMATS
        ):
            self.write_splats(output)
        else:
            self.write_tour(output)

    def render_all(self, cameras: list[Camera], for_a_mesh: bool) -> Iterator[Render]:
        """Render cameras, each on one process. The renders wait on disk, with colours in 8 bits, and come in order."""
        named = {f"view {k} from {x.position.round(3).tolist()}": x for k, x in enumerate(cameras)}
        files = list_inputs(self.run.args.input, (".json",))  # A camera may be turned, or resized, after a stop.
        title = "Measuring depths" if for_a_mesh else "Filming"
        work = Results[tuple[np.ndarray, Tensor]](self.run, title, list(named), self.model, files)
        for name in work.remaining():
            rendered = self.render(named[name], 0.5 if for_a_mesh else None)
            depth = rendered.depth if for_a_mesh else torch.empty(0)
            if for_a_mesh and isinstance(self.model, Splats) and not self.model.scene.is_object:
                depth = surface_depth(self.model, named[name])  # Past an outline, planes would fatten a lone object.
            work[name] = to_jpeg(rendered.image), depth
        return (Render(x, from_jpeg(image), depth) for x, (image, depth) in zip(cameras, work.in_order(), strict=True))

    def write_views(self, folder: Path) -> None:
        """An image and its depths for each camera of the input files; or, for a `folder` that is an MP4, a video."""
        is_video = names_a_file(folder, [".mp4"])
        scene = self.model.scene
        width, height = scene.image_size
        files = list_inputs(self.run.args.input, (".json",))
        frames = [frame for file in files for frame in read_cameras(file, (width, height), self.run.spec.camera_axes)]
        distance = min(np.linalg.norm(camera.position - scene.center) for _, camera in frames)
        if distance > FARTHEST * max(scene.half_sides):
            raise UserError(
                f"The cameras of {some(files)} are {distance:,.0f} from the scene, so they are in another frame. A "
                "shared model does not know its place on a map: set `data` to the capture that it was trained on."
            )
        if is_video:
            return self.film([camera for _, camera in frames], folder)
        cameras = dict(zip(short_names([name for name, _ in frames]), (camera for _, camera in frames), strict=True))
        # Renders are named like the photos that their cameras took, so a careless --output would replace those.
        require_writable(
            *(x for stem in cameras for x in Render.paths(folder, stem)), labels=photos_named_in(files), made_from=files
        )
        work = Results[None](self.run, "Rendering", list(cameras), self.model, files)
        for stem in work.remaining():
            self.render(cameras[stem], None).write(folder, stem)
            work[stem] = None
        log.info(f"Images and depths: {folder}")

    def film(self, path: list[Camera], video: Path) -> None:
        if len(sizes := {(x.width, x.height) for x in path}) > 1 or any(side % 2 for size in sizes for side in size):
            found = some(f"{width}×{height}" for width, height in sorted(sizes))
            raise UserError(f"{video} needs cameras of one size with even sides, and has {found}. Name a folder.")
        require_writable(video, made_from=list_inputs(self.run.args.input, (".json",)))
        frames = (rendered.image for rendered in self.render_all(path, for_a_mesh=False))
        if self.run.is_main:
            write_video(video, frames, path[0].width, path[0].height)
        log.info(f"Video: {video}")

    def write_splats(self, file: Path) -> None:
        if not isinstance(self.model, Splats):
            raise UserError(f"--output {file}: a radiance field has no splats to write. Train with the recipe splats.")
        require_writable(file)
        if file.suffix.lower() != ".ply":
            trained = self._trained()
            self.run.on_main(lambda: self._hand_over(file, trained.cameras, trained.depths))
        elif self.run.is_main:
            write_splats(file, self.model.gaussians, self.model.scene)
        log.info(f"Splats: {file}")

    def _hand_over(self, file: Path, cameras: list[Camera], depths: np.ndarray) -> None:
        spec = self.run.spec
        handed = Handover.of(self.model, cameras, spec.turn, spec.crop)
        if file.suffix.lower() == ".spz":
            handed.write_spz(file)
        else:
            start = most_central(cameras)
            handed.write_page(file, cameras[start], float(depths[start]), spec.background_level)
        log.info(f"{handed.splats.positions.shape[1]:,} of {len(self.model):,} splats are kept.")
        if handed.frame.scale != 1:
            log.info(f"Their lengths are multiplied by {handed.frame.scale:g}, to a size that viewers can show.")

    def write_tour(self, output: Path) -> None:
        """A video along a path through the capture, and a mesh."""
        spec = self.run.spec
        is_video, is_mesh = (not output.is_dir() and output.suffix.lower() in x for x in ([".mp4"], MESH_FORMATS))
        video = (output if is_video else output / "fly-through.mp4") if spec.video_frames and not is_mesh else None
        mesh = (output if is_mesh else output / "nerf-mesh.ply") if spec.resolution and not is_video else None
        if not (video or mesh):
            raise UserError(f"There is nothing to write to {output}: video_frames or resolution is 0.")
        require_writable(*filter(None, [video]), *textured_files(mesh) if mesh else ())
        trained = self._trained()
        if video:
            size = spec.usual_video_size
            if size and trained.cameras[0].height > trained.cameras[0].width:
                size = size[::-1]
            self.film(fly_through(trained.cameras, trained.depths, spec.video_frames, spec.video_size or size), video)
        if mesh:
            most_views = SPLAT_MESH_VIEWS if isinstance(self.model, Splats) else FIELD_MESH_VIEWS
            render = partial(self.render_all, for_a_mesh=True)
            write_scene_mesh(self.run, mesh, self.model.scene, trained, most_views, render)

    def _trained(self) -> Trained:
        run = self.run
        spec = self.run.spec
        state = run.checkpoint_in_use.state if run.checkpoint_in_use else {}
        if state.keys() >= {"shared", "tour"} and spec.data and str(spec.data) == state["spec"]["data"]:
            return Trained(*read_tour(state["tour"]), views=[])
        views = open_capture(run).train
        refinement = refinement_in(run.checkpoint_in_use)
        cameras = [refinement.camera(x.name, x.lens_name, Fitted.of(x, *spec.reduction).camera) for x in views]
        return Trained(cameras, view_depths(views)[:, 1], views)
