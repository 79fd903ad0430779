"""Where a checkpoint's scene lies, and whether a capture is of that place.

A shared scene does not say where on a map it is. Whoever has its photos and their cameras can put it back.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from common.checkpoints import Checkpoint
from common.console import log
from common.errors import UserError, some
from common.fingerprints import fingerprint
from recipes.data.photos.bounds import find_scene
from recipes.data.photos.captures import PhotoSpec
from recipes.data.photos.pixels import Pixels
from recipes.data.photos.placement import FAR, origin_of
from recipes.data.photos.views import Capture
from recipes.models.radiance.rendering import Scene


def choose_scene(
    spec: PhotoSpec,
    state: dict[str, Any],
    capture_of: Callable[[], Capture],
    pixels: Pixels | None = None,
    cameras_given: bool = False,
) -> Scene:
    """The scene in a checkpoint's `state`, or else that of the capture.

    Args:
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
    elif cameras_given and not spec.uses_ndc and (learnt or (spec.near and spec.far)):
        # An original's checkpoint renders given cameras without its data.
        near, far = learnt or (spec.near or 0.0, spec.far or 0.0)
        scene = Scene(near, far, origin, [far] * 3, False, [800, 800], [], origin=origin)
    else:
        capture = capture_of()
        pixels = pixels or Pixels(capture.train, spec, "cpu")
        scene = find_scene(pixels, learnt or capture.bounds, capture.box)
        scene = replace(scene, origin=origin) if state else scene
        if state and capture.poses_are_found and not _has_a_camera_at(capture, state.get("landmark"), scene):
            raise UserError(
                f"{spec.data} has no cameras, and those found for it are in a frame of their own. Weights from another "
                "tool will not fit them. Set `data` to the capture, with its cameras, that they were trained on."
            )
    scene = replace(scene, near=spec.near or scene.near, far=spec.far or scene.far)
    scene = replace(scene, longest_focal=pixels.longest_focal) if pixels else scene
    if not 0 < scene.near < scene.far:
        raise UserError(f"near is {scene.near:g} and far is {scene.far:g}. Set both, with 0 < near < far.")
    if learnt and (scene.near, scene.far) != tuple(learnt):
        now = f"near and far are {scene.near:g} and {scene.far:g}"
        message = f"{now}, and the checkpoint learnt with {learnt[0]:g} and {learnt[1]:g}."
        if spec.bounds_are_learnt:
            raise UserError(f"{message} They are the radii of its spheres, so set them back.")
        log.info(message)
    if pixels and not any(scene.origin) and any(far_away := origin_of(pixels.views)):
        log.info(
            f"The cameras are {np.linalg.norm(far_away):,.0f} from zero, and the checkpoint learnt with positions of "
            "that size, which costs detail. A run that starts without it counts from the scene instead."
        )
    turned = [view.name for view in pixels.views if view.camera.forward[2] >= 0] if pixels else []
    if turned and spec.uses_ndc:
        raise UserError(f"nerf.ndc is for cameras that look along −z, and {some(turned, 3)} do not. Switch it off.")
    return scene


def is_of_another_capture(checkpoint: Checkpoint, capture: Capture, must_share_views: bool) -> bool:
    """Whether views that the checkpoint learnt from are elsewhere in this capture, or, if asked, not in it at all."""
    if not (scene := checkpoint.state.get("scene")):
        return False
    views = capture.train + capture.val + capture.test
    landmarks = scene["landmarks"]
    poses = checkpoint.state.get("split", {}).get("signatures", {})
    prints = [fingerprint([x.image]) for x in views]
    uses = Counter(prints)
    size = max(scene["half_sides"])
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


def hide_place(checkpoint: Checkpoint) -> None:
    """Count all from the scene's origin, and know views by their fingerprints."""
    state = checkpoint.state
    scene = checkpoint.state["scene"]
    if "shared" not in state:
        prints = state.get("split", {}).get("train", {})
        scene["landmarks"] = {prints[name]: x for name, x in scene["landmarks"].items() if prints.get(name)}
    _shift(state, -np.array(scene.get("origin", [0.0] * 3)))
    if np.linalg.norm(scene["center"]) > 100 * FAR * max(1.0, *scene["half_sides"]):
        raise UserError(
            f"The weights of {checkpoint.path} have learnt map coordinates, so sharing them would tell where the "
            "scene is. Train a new run, which counts from the scene."
        )


def restore_place(checkpoint: Checkpoint, capture: Capture) -> None:
    """The reverse, as far as the capture has photos that a shared model knows."""
    if "shared" not in checkpoint.state:
        return
    scene = checkpoint.state["scene"]
    views = capture.train + capture.val + capture.test
    positions = scene["landmarks"] | checkpoint.state.get("split", {}).get("signatures", {})
    known = [(view, x[:3]) for view in views if (x := positions.get(fingerprint([view.image])))]
    if not known:
        return
    scene["landmarks"] = {view.name: position for view, position in known[:: 1 + len(known) // 8]}
    offset = np.median([view.camera.position - position for view, position in known], axis=0)
    if np.linalg.norm(offset) > 1e-3 * max(scene["half_sides"]):
        _shift(checkpoint.state, offset)


def _shift(state: dict[str, Any], offset: np.ndarray) -> None:
    scene = state["scene"]
    scene["origin"], scene["center"] = ((offset + scene.get(key, 0)).tolist() for key in ("origin", "center"))
    scene["landmarks"] = {name: (offset + x).tolist() for name, x in scene["landmarks"].items()}
    for view in state.get("tour", []):
        view["camera_to_world"] = (view["camera_to_world"] + np.outer(offset, [0, 0, 0, 1])).tolist()
    for signature in state.get("split", {}).get("signatures", {}).values():
        signature[:3] = (offset + signature[:3]).tolist()
