"""A shared scene does not say where on a map it lies. Whoever has its photos and their cameras can put it back."""

from typing import Any

import numpy as np

from common.checkpoints import Checkpoint
from common.errors import UserError
from common.fingerprints import fingerprint
from recipes.data.photos.placement import FAR
from recipes.data.photos.views import Capture


def hide_place(checkpoint: Checkpoint) -> None:
    """Count all from the scene's origin, and know views by their fingerprints."""
    state, scene = checkpoint.state, checkpoint.state["scene"]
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
    scene, views = checkpoint.state["scene"], capture.train + capture.val + capture.test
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
