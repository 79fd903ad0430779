"""The frame that puts a shape in the unit sphere, and points on a mesh."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from recipes.io.records import Surface

if TYPE_CHECKING:
    from trimesh import Trimesh


RADIUS = 1 / 1.03
"""Where the farthest vertex of a normalised shape lies."""


@dataclass
class Frame:
    """normalised = rotation @ (own + offset) · scale. The default leaves points as they are."""

    offset: np.ndarray | float = 0.0
    scale: float = 1.0
    rotation: np.ndarray | None = None

    @classmethod
    def around(cls, points: np.ndarray, rotation: np.ndarray | None = None) -> "Frame":
        """DeepSDF's frame for [N, 3] points: the bounding box is centred, and the farthest point at `RADIUS`."""
        if rotation is not None:
            return (turned := cls(rotation=rotation)).then(cls.around(turned.normalize(points)))
        offset = -(points.min(axis=0) + points.max(axis=0)) / 2
        return cls(offset, RADIUS / float(np.linalg.norm(points + offset, axis=1).max()))

    def normalize(self, points: np.ndarray) -> np.ndarray:
        return self.turn((points + self.offset) * self.scale)

    def restore(self, points: np.ndarray) -> np.ndarray:
        return (points if self.rotation is None else points @ self.rotation) / self.scale - self.offset

    def turn(self, directions: np.ndarray) -> np.ndarray:
        return directions if self.rotation is None else directions @ self.rotation.T

    def then(self, other: "Frame") -> "Frame":
        """First this one, then the other."""
        rotation = other.rotation if self.rotation is None else other.turn(self.rotation.T).T
        return Frame(-self.restore(other.restore(np.zeros(3))), self.scale * other.scale, rotation)

    def undone(self) -> "Frame":
        """The frame that takes normalised points back."""
        return Frame(-self.normalize(np.zeros(3)), 1 / self.scale, None if self.rotation is None else self.rotation.T)

    def towards(self, other: "Frame", share: float) -> "Frame":
        """The frame of a shape whose position, size and turn are `share` of the way to those of the other."""
        from scipy.spatial.transform import Rotation, Slerp

        offset = self.offset + share * (other.offset - self.offset)
        rotation = None
        if self.rotation is not None or other.rotation is not None:
            ends = Rotation.from_matrix([frame.turn(np.eye(3)).T for frame in (self, other)])
            rotation = Slerp([0, 1], ends)(share).as_matrix()
        return Frame(offset, 1 / ((1 - share) / self.scale + share / other.scale), rotation)


def areas_and_normals(vertices: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[F] areas and [F, 3] unit normals; zero for a degenerate face."""
    a, b, c = np.asarray(vertices)[faces].transpose(1, 0, 2)
    cross = np.cross(b - a, c - a)
    lengths = np.linalg.norm(cross, axis=1)
    return lengths / 2, cross / lengths.clip(min=1e-300)[:, None]


def points_on(vertices: np.ndarray, faces: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """[F, 3]: one uniformly random point of each face."""
    return np.einsum("fk,fkd->fd", random.dirichlet(np.ones(3), len(faces)), np.asarray(vertices)[faces])


def sample_surface(vertices: np.ndarray, faces: np.ndarray, count: int, random: np.random.Generator) -> Surface:
    """Independent points, uniform by area, with the normals of their faces."""
    areas, normals = areas_and_normals(vertices, faces)
    chosen = random.permutation(np.repeat(np.arange(len(faces)), random.multinomial(count, areas / areas.sum())))
    return Surface(points_on(vertices, np.asarray(faces)[chosen], random), normals[chosen])


def colours_of(mesh: "Trimesh") -> np.ndarray | None:
    """[V, 3] bytes, if its vertices have colours."""
    return np.asarray(mesh.visual.vertex_colors)[:, :3] if mesh.visual.kind == "vertex" else None
