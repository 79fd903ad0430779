"""Finding where the scene is, from the training views alone."""

# Axes: V views, P points. While a box is sought, positions count from the scene's origin.

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from common import draws
from common.checkpoints import Checkpoint
from common.console import log
from common.errors import UserError, some
from common.fingerprints import fingerprint
from recipes.data.photos.pixels import Pixels
from recipes.data.photos.placement import origin_of, view_depths
from recipes.data.photos.views import Capture
from recipes.models.radiance.rendering import Scene

OUTSIDE = 6
"""Per cent of what the views look at that may lie beyond each wall of the box."""
LEAST_CLEAR = 0.3
"""The share of clear pixels from which on the images may be those of a lone object."""
CARVING_VIEWS = 32
CARVING_CELLS = 48


def choose_scene(
    spec: Any,
    state: dict[str, Any],
    capture_of: Callable[[], Capture],
    pixels: Pixels | None = None,
    cameras_given: bool = False,
) -> Scene:
    """The scene in a checkpoint's `state`, or else that of the capture.

    Args:
        spec: a `PhotoSpec` that also has the keys `model` and `nerf`.
        state: a checkpoint's state, or {} for a new model.
        capture_of: gives the capture. It is called only if `state` does not say enough.
        pixels: those of the training views, if they have been read already.
        cameras_given: whether the scene is only to be rendered from cameras that are not the capture's.
    """
    learnt = (state["scene"]["near"], state["scene"]["far"]) if "scene" in state else state.get("bounds")
    # An original's weights are for the cameras as they are, unless `export` wrote them with an origin.
    origin = state.get("origin", [0.0] * 3)
    if "scene" in state:
        scene = Scene(**state["scene"])
    elif (extent := state.get("extent")) and not (spec.data or pixels):  # A file of splats needs no photos.
        near, far = learnt or (extent["half_side"] / 100, extent["half_side"] * 100)
        scene = Scene(near, far, extent["center"], [extent["half_side"]] * 3, False, [800, 800], [], origin=origin)
    elif cameras_given and not spec.nerf.ndc and all(known := learnt or (spec.near, spec.far)):
        # An original's checkpoint renders given cameras without its data.
        scene = Scene(known[0], known[1], origin, [known[1]] * 3, False, [800, 800], [], origin=origin)
    else:
        capture = capture_of()
        pixels = pixels or Pixels(capture.train, spec, "cpu")
        scene = find_scene(pixels, learnt or capture.bounds)
        scene = replace(scene, origin=origin) if state else scene
        if state and capture.poses_are_found and not _has_a_camera_at(capture, state.get("landmark"), scene):
            raise UserError(
                f"{spec.data} has no cameras, and those found for it are in a frame of their own. Weights from another "
                "tool will not fit them. Set `data` to the capture, with its cameras, that they were trained on."
            )
    scene = replace(scene, near=spec.near or scene.near, far=spec.far or scene.far)
    if not 0 < scene.near < scene.far:
        raise UserError(f"near is {scene.near:g} and far is {scene.far:g}. Set both, with 0 < near < far.")
    if learnt and (scene.near, scene.far) != tuple(learnt):
        now = f"near and far are {scene.near:g} and {scene.far:g}"
        message = f"{now}, and the checkpoint learnt with {learnt[0]:g} and {learnt[1]:g}."
        if spec.model == "spheres":
            raise UserError(f"{message} They are the radii of its spheres, so set them back.")
        log.info(message)
    if pixels and not any(scene.origin) and any(far_away := origin_of(pixels.views)):
        log.info(
            f"The cameras are {np.linalg.norm(far_away):,.0f} from zero, and the checkpoint learnt with positions of "
            "that size, which costs detail. A run that starts without it counts from the scene instead."
        )
    turned = [view.name for view in pixels.views if view.camera.forward[2] >= 0] if pixels else []
    if turned and spec.model == "nerf" and spec.nerf.ndc:
        raise UserError(f"nerf.ndc is for cameras that look along −z, and {some(turned, 3)} do not. Switch it off.")
    return scene


def is_of_another_capture(checkpoint: Checkpoint, capture: Capture, must_share_views: bool) -> bool:
    """Whether views that the checkpoint learnt from are elsewhere in this capture, or, if asked, not in it at all."""
    if not (scene := checkpoint.state.get("scene")):
        return False
    views, landmarks = capture.train + capture.val + capture.test, scene["landmarks"]
    poses, prints = checkpoint.state.get("split", {}).get("signatures", {}), [fingerprint([x.image]) for x in views]
    uses, size = Counter(prints), max(scene["half_sides"])
    # A photo is known by its content where the checkpoint has that, and else by its name.
    if known := [(view.camera, poses[x]) for view, x in zip(views, prints, strict=True) if x in poses and uses[x] == 1]:
        errors = [np.abs([*((x.position - pose[:3]) / size), *(x.forward - pose[3:])]).max() for x, pose in known]
        return bool(np.median(errors) > 1e-3)
    gaps = [np.abs(view.camera.position - landmarks[view.name]).max() for view in views if view.name in landmarks]
    return bool(np.median(gaps) > 1e-3 * size) if gaps else must_share_views


def _has_a_camera_at(capture: Capture, position: list[float] | None, scene: Scene) -> bool:
    """A file of splats that we wrote says where one of its cameras stood."""
    positions = np.stack([view.camera.position for view in capture.train + capture.val + capture.test])
    return position is not None and np.abs(positions - position).max(axis=1).min() < 1e-3 * max(scene.half_sides)


def find_scene(pixels: Pixels, bounds: tuple[float, float] | None) -> Scene:
    """The box is that of the silhouettes, if the images have alpha, and else holds what most views look at."""
    depths, first = view_depths(pixels.views), pixels.cameras[0]
    origin, seen = origin_of(pixels.views), []
    for camera, depth in zip((x.relative_to(origin) for x in pixels.cameras), depths[:, 1], strict=True):
        x = ((np.linspace(0, camera.width, 9) - camera.cx) / camera.fx).clip(-1.5, 1.5)
        y = ((np.linspace(0, camera.height, 9) - camera.cy) / camera.fy).clip(-1.5, 1.5)
        directions = np.stack(np.broadcast_arrays(x, -y[:, None], -1), axis=-1).reshape(-1, 3)
        seen.append(camera.position + depth * directions @ camera.camera_to_world[:, :3].T)
    low, high = np.percentile(np.concatenate(seen), [OUTSIDE, 100 - OUTSIDE], axis=0)
    center, half_sides = (low + high) / 2, np.full(3, (high - low).max() / 2)
    hull = _silhouettes_box(pixels, origin, center, 3 * half_sides)
    hull = hull and (_silhouettes_box(pixels, origin, hull[0], 1.3 * hull[1]) or hull)
    if is_object := bool(hull and _holds_all_that_is_seen(pixels, origin, *hull)):
        center, half_sides = hull or (center, half_sides)
    near, far = bounds or (0.8 * float(depths[:, 0].min()), 1.2 * float(depths[:, 2].max()))
    size, focal = [first.width, first.height], [first.fx, first.fy]
    landmarks = {view.name: view.camera.position.tolist() for view in pixels.views[:: -(-len(pixels.views) // 8)]}
    return Scene(near, far, (center + origin).tolist(), half_sides.tolist(), is_object, size, focal, landmarks, origin)


def _silhouettes_box(
    pixels: Pixels, origin: list[float], center: np.ndarray, half: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Centre and half sides of what is in most views and in front of no clear pixel; None unless in the given box."""
    axis = torch.linspace(-1, 1, CARVING_CELLS)
    nodes = torch.cartesian_prod(axis, axis, axis)  # [P, 3]
    points = (nodes * torch.tensor(half) + torch.tensor(center)).float()
    carved, sightings = torch.zeros(len(points), dtype=torch.bool), torch.zeros(len(points))
    chosen = np.unique(np.linspace(0, len(pixels.cameras) - 1, CARVING_VIEWS).astype(int)).tolist()
    for index in chosen:
        camera, (rgba, counted) = pixels.cameras[index].relative_to(origin), pixels.image(index)
        solid = ((rgba[..., 3] > 0) | ~counted).cpu()
        if solid.all():
            continue
        # A thin part between the nodes must not be lost, so the silhouette is widened by the size of a cell.
        distance = max(np.linalg.norm(center - camera.position), half.max())
        reach = int(np.ceil(abs(camera.fx) * np.linalg.norm(half) / (CARVING_CELLS - 1) / distance))
        wide = solid.float()
        for _ in range(2):
            wide = F.max_pool1d(wide, 2 * reach + 1, 1, reach).T
        shown, _ = camera.project(points)
        carved |= (shown >= 0) & (wide.flatten()[shown] == 0)
        sightings += shown >= 0
    left = nodes[~carved & (sightings >= len(chosen) / 2)].numpy()
    if not len(left) or np.abs(left).max() == 1:
        return None
    low, high = left.min(axis=0), left.max(axis=0)
    return center + half * (low + high) / 2, half * ((high - low) / 2 + 1 / (CARVING_CELLS - 1))


def _holds_all_that_is_seen(pixels: Pixels, origin: list[float], center: np.ndarray, half: np.ndarray) -> bool:
    """A room may have clear pixels too, such as the corners of undistorted photos or a sky that was cut out."""
    ids = draws.shuffled(np.arange(min(len(pixels), 20_000)), len(pixels), "box")
    rays, rgba, counted = pixels[torch.from_numpy(ids).to(pixels.device)]
    corners = rgba.new_tensor(np.stack([center - half, center + half]).tolist())
    walls = (corners[:, None] - rays.relative_to(origin).origins) / rays.directions
    hits = walls.amin(dim=0).amax(dim=1).clamp(min=0) < walls.amax(dim=0).amin(dim=1)
    if (rgba[:, 3] == 0).float().mean() < LEAST_CLEAR:
        return False
    return bool(hits[rgba[:, 3] * counted > 0.5].float().mean() > 0.995)
