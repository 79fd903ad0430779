"""`predict` to a mesh: the training views' depths are fused, and a GLB or OBJ file gets a texture from the photos."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path

import numpy as np
import torch.nn.functional as F

from common.console import log
from common.errors import FailedChecks
from common.run import Run
from recipes.data.photos.images import Fitted
from recipes.data.photos.measured import read_map
from recipes.data.photos.placement import up_direction
from recipes.data.photos.views import View
from recipes.models.cameras import Camera, spread
from recipes.models.radiance.rendering import Scene
from recipes.outputs.fusion import confirmed, fuse
from recipes.outputs.images import Render
from recipes.outputs.meshes import write_mesh
from recipes.outputs.sky import without_sky
from recipes.outputs.textured_meshes import TEXTURED_FORMATS, write_textured
from recipes.outputs.textures import Texture, cut_texture, relit
from recipes.outputs.upright import Upright

PHOTO_SIDE = 2048


@dataclass
class Trained:
    """The training cameras, as they were refined."""

    cameras: list[Camera]
    depths: np.ndarray
    """Of what each looks at."""
    views: list[View]
    """There are none for a shared model, which comes without its photos."""


def write_scene_mesh(
    run: Run, file: Path, scene: Scene, trained: Trained, most_views: int, render: Callable[..., Iterator[Render]]
) -> None:
    """Call it on all processes. `render` takes a list of cameras."""
    spec = run.spec
    chosen = spread(len(trained.cameras), most_views)
    cameras = [trained.cameras[index] for index in chosen]
    views = [trained.views[index] for index in chosen if trained.views]
    scales = [min(1, spec.resolution / max(x.width, x.height)) for x in cameras]
    rendering = render([x.resized(ceil(k * x.width), ceil(k * x.height)) for x, k in zip(cameras, scales, strict=True)])
    if not run.is_main:
        return
    renders = list(rendering)
    measured = any(view.depth_file for view in views)
    if scene.is_object:
        solid = renders
    elif measured:  # A sensor is more exact than a model that learnt from it.
        solid = [_measured(x, view) if view.depth_file else x for x, view in zip(renders, views, strict=True)]
        solid = confirmed(solid, scene.origin, measured)
    else:
        up = up_direction(cameras)
        solid = confirmed([without_sky(x, up) for x in renders], scene.origin)
    box = replace(scene, half_sides=[half * (spec.crop or 1) for half in scene.half_sides])
    vertices, faces, colors = fuse(solid, box, spec.resolution, measured)
    if not len(faces):
        raise FailedChecks({str(file): "the model has no surface. Train longer, or set resolution=0."})
    if file.suffix.lower() in TEXTURED_FORMATS:
        texture = _texture(vertices - scene.origin, faces, colors, renders, views, scene.origin)
        write_textured(file, Upright.of(scene, trained.cameras, vertices, spec.turn).points(vertices), faces, texture)
    else:
        write_mesh(file, vertices, faces, colors)
    log.info(f"Mesh: {file}")


def _measured(rendered: Render, view: View) -> Render:
    """With the sensor's depths. Gaps of a pixel or two in them get a neighbour's."""
    depth = read_map(view, rendered.camera)[None]
    closed = -F.max_pool2d(-F.max_pool2d(depth, 3, 1, 1), 3, 1, 1)
    return replace(rendered, depth=depth.where(depth > 0, closed)[0])


def _texture(
    vertices: np.ndarray,
    faces: np.ndarray,
    colors: np.ndarray,
    renders: list[Render],
    views: list[View],
    origin: list[float],
) -> Texture:
    """The `vertices` count from the `origin`. Without `views`, the renders stand in for the photos."""
    from trimesh import Trimesh

    renders = [replace(x, camera=x.camera.relative_to(origin)) for x in renders]

    def photo_of(index: int) -> tuple[Camera, np.ndarray]:
        rendered = renders[index]
        if not views:
            return rendered.camera, rendered.image
        fitted = Fitted.of(views[index], 1, PHOTO_SIDE)
        rgba = fitted.pixels()
        is_shown = (rgba[..., 3] == 255) & fitted.mask()
        photo = relit(rgba[..., :3] / np.float32(255), is_shown, rendered)
        return rendered.camera.resized(fitted.camera.width, fitted.camera.height), photo

    return cut_texture(Trimesh(vertices, faces, process=False), colors, renders, photo_of)
