"""Corrections of the training views' poses and lenses, which are learnt along with a scene."""

# Axes: V views, N points. A correction has 10 numbers: a turn and a move of the camera, in the scene's axes; then the
# logarithm of a factor for its focal lengths, a shift of its principal point in focal lengths, and one of its k1.

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recipes.models.cameras import Camera
from recipes.models.splats.formulas import Viewpoint
from recipes.models.transfers import send

SIZE, POSE = 10, 6
BETAS = 0.5, 0.9
LENS_RATE = 0.05
"""A lens learns at this share of a pose's rate, since all of its views add to it."""
SHRINKAGE = 0.3
"""Each step also goes this share of a full step towards zero. So only a steady gradient moves an exact camera."""


def corrected(camera: Camera, correction: np.ndarray) -> Camera:
    """A lens that is not OpenCV's usual one stays as it is."""
    from scipy.spatial.transform import Rotation

    turn, move, (zoom, x, y, k1) = np.split(correction, [3, POSE])
    axes = Rotation.from_rotvec(turn).as_matrix() @ camera.camera_to_world[:, :3]
    camera = replace(camera, camera_to_world=np.column_stack([axes, camera.position + move]))
    if not (correction[POSE:].any() and camera.lens.is_usual):
        return camera
    first, *others = camera.lens.radial or (0.0,)
    return replace(
        camera,
        fx=camera.fx * np.exp(zoom),
        fy=camera.fy * np.exp(zoom),
        cx=camera.cx + camera.fx * x,
        cy=camera.cy + camera.fy * y,
        lens=replace(camera.lens, radial=(first + k1, *others)),
    )


class CameraProbe(torch.autograd.Function):
    """Passes [3, N] points on. The probe gets the gradient of a correction, since to move them is to move the view."""

    @staticmethod
    def forward(context: Any, points: Tensor, probe: Tensor, view: Viewpoint) -> Tensor:
        context.save_for_backward(points)
        context.view = view
        return points.view_as(points)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        (points,) = context.saved_tensors
        (gradient,) = gradients
        view = context.view
        new = partial(send, like=points)
        offsets = points - new(view.position)[:, None]
        moments = gradient @ offsets.T
        torque = (moments - moments.T).roll((-1, 1), (0, 1)).diagonal()
        own = new(view.world_to_camera) @ offsets
        across = new(np.linalg.inv(view.world_to_camera).T[:2]) @ gradient
        outward = (across * own[:2]).sum(dim=0)
        squared_radii = (own[:2].square().sum(dim=0) / (own[2].square() + 1e-20)).clamp(max=view.field[4] ** 2)
        lens = [outward.sum()[None], across @ own[2], (outward @ squared_radii)[None]]
        return gradient, torch.cat([torque, -gradient.sum(dim=1), *lens]), None


class Refinement:
    """A correction of each view's pose, and of each lens that views share. Register it for checkpointing.

    Each has Adam's moments, and steps only when it is in a batch. The poses' corrections have a mean of zero, so the
    scene stays in the frame of the cameras as they were given. Views and lenses are known by name.
    """

    def __init__(self, names: Sequence[str], lenses: Sequence[str], depth: float = 1.0) -> None:
        """`depth` is how far off things typically are. A move by that much counts as a turn of one radian."""
        self.names = list(names)
        self.lenses = list(lenses)
        self._rates = np.repeat([1, depth, LENS_RATE], [3, 3, SIZE - POSE])
        self._state = np.zeros((4, len(names), SIZE))
        """The corrections, the two moments and the number of steps."""

    def camera(self, name: str, lens: str, camera: Camera) -> Camera:
        """A view's camera, at any size, as it is refined by now. One that was not trained on keeps its pose."""
        return corrected(camera, self._state_of(name, lens)[0])

    def probes(self, device: torch.device) -> Tensor:
        """[V, 10], of which a view's row is its `camera_probe`."""
        return torch.zeros(len(self.names), SIZE, device=device, requires_grad=True)

    def step(self, gradients: Tensor, lr: float) -> None:
        """With the gradient that the `probes` have after a whole batch."""
        gradient = gradients.cpu().double().numpy()
        _, lens_of = np.unique(self.lenses, return_inverse=True)
        gradient[:, POSE:] = np.column_stack([np.bincount(lens_of, x)[lens_of] for x in gradient[:, POSE:].T])
        used = (gradient != 0) & np.isfinite(gradient)
        values, first, second, count = self._state[:, used]
        count += 1
        first += (1 - BETAS[0]) * (gradient[used] - first)
        second += (1 - BETAS[1]) * (gradient[used] ** 2 - second)
        rates = lr * self._rates[used.nonzero()[1]]
        values -= rates * first / (1 - BETAS[0] ** count) / np.sqrt(second / (1 - BETAS[1] ** count))
        values -= values.clip(-SHRINKAGE * rates, SHRINKAGE * rates)
        self._state[:, used] = values, first, second, count
        self._state[0, :, :POSE] -= self._state[0, :, :POSE].mean(axis=0)

    def state_dict(self) -> dict[str, Any]:
        return {"names": self.names, "lenses": self.lenses, "state": torch.from_numpy(self._state.copy())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        stored = self.of(state)
        self._state = np.stack(list(map(stored._state_of, self.names, self.lenses)), axis=1)

    @classmethod
    def of(cls, state: dict[str, Any]) -> "Refinement":
        """From a `state_dict`."""
        refinement = cls(state["names"], state["lenses"])
        refinement._state = state["state"].numpy()
        return refinement

    def _state_of(self, name: str, lens: str) -> np.ndarray:
        state = np.zeros((4, SIZE))
        if name in self.names:
            state[:, :POSE] = self._state[:, self.names.index(name), :POSE]
        if lens in self.lenses:
            state[:, POSE:] = self._state[:, self.lenses.index(lens), POSE:]
        return state
