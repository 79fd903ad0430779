"""Turning a set of meshes alike.

Some training shapes are joined one by one, each to the joined shape that it is most like, so that unlike shapes are
linked through those between them. Every mesh is then turned to fit that reference.
"""

import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from common.console import progress
from recipes.io.records import Surface
from recipes.models.geometry import Frame
from recipes.models.scans.registration import Poses, Templates, free_axes, icp, random_starts, search

MAX_REFERENCES = 24
NUM_POINTS = 12_000
STARTS_PER_PAIR = 300
STARTS_PER_SHAPE = 3000
FREE = free_axes(True, True, True)


@dataclass
class Alignment:
    points: np.ndarray
    """[T, P, 3] on the reference shapes, turned alike and in the unit sphere."""
    normals: np.ndarray

    @classmethod
    def of_surfaces(cls, surfaces: list[Surface]) -> "Alignment":
        """Each has `NUM_POINTS` in the unit sphere."""
        waiting = list(surfaces)
        joined = [waiting.pop(0)]
        best = [(np.inf, np.eye(3))] * len(waiting)
        with progress("Aligning", len(waiting)) as advance:
            while waiting:
                newest = Templates(joined[-1:])
                found = [_best_fit(newest, surface.points, STARTS_PER_PAIR)[:2] for surface in waiting]
                best = [min(pair, key=lambda fit: fit[0]) for pair in zip(best, found, strict=True)]
                index = int(np.argmin([cost for cost, _ in best]))
                joined.append(_turned(waiting.pop(index), best.pop(index)[1]))
                advance("")
        for index in range(len(joined) if len(joined) > 1 else 0):  # Small errors add up along the links.
            others = Templates(joined[:index] + joined[index + 1 :])
            upright = Poses(torch.eye(3)[None], torch.zeros(1, 3), torch.ones(1))
            joined[index] = _turned(joined[index], _consensus(others, joined[index].points, upright))
        # A plane of symmetry, if the shapes have one, so comes to lie across an axis.
        axes = np.linalg.eigh(np.cov(np.vstack([surface.points for surface in joined]).T))[1].T
        joined = [_turned(surface, axes * np.linalg.det(axes)) for surface in joined]
        return cls(*(np.stack([getattr(x, name) for x in joined]).astype(np.float32) for name in ("points", "normals")))

    @cached_property
    def stamp(self) -> int:
        return 1 + zlib.crc32(self.points.tobytes())

    @cached_property
    def _templates(self) -> Templates:
        return Templates([Surface(*pair) for pair in zip(self.points, self.normals, strict=True)])

    def rotation_of(self, points: np.ndarray) -> np.ndarray:
        """[3, 3] for the [N, 3] points of a whole shape, in random order and in the unit sphere."""
        return _consensus(self._templates, points, _best_fit(self._templates, points, STARTS_PER_SHAPE)[2])


def _turned(surface: Surface, rotation: np.ndarray) -> Surface:
    assert surface.normals is not None
    frame = Frame.around(surface.points, rotation)
    return Surface(frame.normalize(surface.points), frame.turn(surface.normals))


def _best_fit(templates: Templates, points: np.ndarray, num_starts: int) -> tuple[float, np.ndarray, Poses]:
    """The cost, rotation and pose with which a whole shape best covers one of the templates."""
    starts = random_starts(num_starts, FREE, 1, np.random.default_rng(0))
    poses, which = search(templates, starts, torch.from_numpy(points).float(), FREE, num_starts // 40)
    costs = _chamfer(templates, which, poses, points)
    best = poses[[int(costs.argmin())]]
    return costs.min(), best.rotation[0].double().numpy(), best


def _consensus(templates: Templates, points: np.ndarray, start: Poses) -> np.ndarray:
    """The mean of the rotations near `start` that fit each template, the like ones counting most."""
    from scipy.spatial.transform import Rotation

    which = torch.arange(len(templates.surfaces))
    poses, _ = icp(templates, which, start[which * 0], torch.from_numpy(points[:1000]).float(), FREE, 20, 0.05)
    weights = _chamfer(templates, which, poses, points).clip(min=0.05) ** -3
    return Rotation.from_matrix(poses.rotation.numpy()).mean(weights).as_matrix()


def _chamfer(templates: Templates, which: torch.Tensor, poses: Poses, points: np.ndarray) -> np.ndarray:
    """[K] root mean square distances, both ways added."""
    from scipy.spatial import cKDTree

    there = templates.distances(which, poses.place(torch.from_numpy(points[:500]).float()))[0].numpy()
    back = cKDTree(points[:3000]).query(poses.taken_back(templates.marks[which]).numpy())[0]
    return np.sqrt(np.mean(there**2, axis=1)) + np.sqrt(np.mean(back**2, axis=1))
