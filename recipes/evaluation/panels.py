"""Meshes and clouds for a report, cut down to a size that a page can hold. The report's script draws them."""

import base64
from dataclasses import dataclass, replace

import numpy as np

MAX_FACES = 16_000
MAX_POINTS = 3_000
REACH = 2.0
"""Coordinates are stored in 16 bits, from minus this to this."""


@dataclass
class Panel:
    """One shape in about the unit sphere. The panels of a list are shown side by side, and turn together."""

    label: str
    colour: tuple[int, int, int]
    vertices: str
    """Base64 of little-endian int16 x, y and z."""
    faces: str | None
    """Base64 of little-endian uint16 corners; None for a cloud."""
    dots: str | None = None
    """Points to draw over a mesh, like `vertices`."""
    dot_colours: str | None = None
    """Base64 of their red, green and blue bytes."""
    vertex_colours: str | None = None
    """Likewise, in place of `colour`."""

    @classmethod
    def of_mesh(
        cls,
        label: str,
        colour: tuple[int, int, int],
        vertices: np.ndarray,
        faces: np.ndarray,
        colours: np.ndarray | None = None,
    ) -> "Panel":
        rows, faces = simplified(np.hstack([vertices] if colours is None else [vertices, colours]), np.asarray(faces))
        painted = None if colours is None else _text(rows[:, 3:].round().astype(np.uint8))
        return cls(label, colour, _positions(rows[:, :3]), _text(faces.astype("<u2")), vertex_colours=painted)

    @classmethod
    def of_cloud(cls, label: str, colour: tuple[int, int, int], points: np.ndarray) -> "Panel":
        return cls(label, colour, _positions(np.random.default_rng(0).permutation(points)[:MAX_POINTS]), None)

    def with_dots(self, points: np.ndarray, colours: np.ndarray) -> "Panel":
        """The first of these [N, 3] points, each in its own colour."""
        dots = _positions(points[:MAX_POINTS])
        colours = colours[:MAX_POINTS].astype(np.uint8)
        return replace(self, dots=dots, dot_colours=_text(colours))


def simplified(vertices: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """At most `MAX_FACES` faces, by merging the vertices in each cell of a grid. It asks nothing of the topology.

    Columns after x, y and z are averaged too.
    """
    cell = 1 / 128
    while len(faces) > MAX_FACES:
        cells = ((vertices[:, :3].clip(-REACH, REACH) + REACH) / cell).astype(np.int64) @ [1 << 40, 1 << 20, 1]
        _, merged, counts = np.unique(cells, return_inverse=True, return_counts=True)
        corners = np.sort(merged[faces], axis=1)
        corners = corners[(np.diff(corners, axis=1) > 0).all(axis=1)]
        if len(corners) > 4 * MAX_FACES or len(corners := _distinct(corners, len(counts))) > MAX_FACES:
            cell *= max(1.05, np.sqrt(len(corners) / MAX_FACES))
        else:
            vertices = np.column_stack([np.bincount(merged, axis) / counts for axis in vertices.T])
            faces = corners
    used, faces = np.unique(faces, return_inverse=True)
    return vertices[used], faces.reshape(-1, 3)


def _distinct(faces: np.ndarray, num_vertices: int) -> np.ndarray:
    return faces[np.unique(np.ravel_multi_index(tuple(faces.T), (num_vertices,) * 3), return_index=True)[1]]


def _positions(points: np.ndarray) -> str:
    return _text((points.clip(-REACH, REACH) * (32767 / REACH)).round().astype("<i2"))


def _text(array: np.ndarray) -> str:
    return base64.b64encode(array.tobytes()).decode()
