"""Mesh files, and the frame that puts a shape in the unit sphere."""

import codecs
import io
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from common.errors import OverLimit, reading, require_at_most
from common.files import write_bytes
from common.metrics import Surface
from recipes.data import draco, mesh_files
from recipes.data.glb import plain_glb
from recipes.data.mesh_text import read_off, without_concave_faces
from recipes.data.notices import tell_once
from recipes.data.ply import read_ply

if TYPE_CHECKING:
    from trimesh import Trimesh

MESH_SUFFIXES = (".obj", ".ply", ".stl", ".off", ".glb", ".drc")
MAX_FILE_BYTES = 2 << 30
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

        offset, rotation = self.offset + share * (other.offset - self.offset), None
        if self.rotation is not None or other.rotation is not None:
            ends = Rotation.from_matrix([frame.turn(np.eye(3)).T for frame in (self, other)])
            rotation = Slerp([0, 1], ends)(share).as_matrix()
        return Frame(offset, 1 / ((1 - share) / self.scale + share / other.scale), rotation)


def read_content(path: Path) -> bytes:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise OverLimit("it is over the limit of 2 GiB")
    return path.read_bytes().removeprefix(codecs.BOM_UTF8)


def read_whole(path: Path, max_vertices: int = mesh_files.MAX_VERTICES) -> bytes:
    """The content of a mesh file that is within the limits and not cut short, in the layout that its parser needs."""
    if (kind := path.suffix.lower()[1:]) in ("ply", "off"):
        with path.open("rb") as file:
            mesh_files.require_small(kind, file.read(mesh_files.HEADER_BYTES), max_vertices)
    return mesh_files.checked(kind, read_content(path), max_vertices)


def read_scene(path: Path) -> Any:
    """The file's geometry as a trimesh scene, without materials. Call it inside `reading`."""
    import trimesh

    kind, content = path.suffix.lower()[1:], read_whole(path)
    if kind == "drc":
        return scene_of(*draco.decode(content, path))
    if kind in ("ply", "off"):
        rows, polygons = read_ply(content) if kind == "ply" else read_off(content)
        points = rows[:, :3] if isinstance(rows, np.ndarray) else rows.points
        return scene_of(points, polygons.triangles(points))
    if kind == "glb":
        content = plain_glb(content, path, 3 * mesh_files.MAX_FACES, mesh_files.MAX_FACES)
    if kind == "stl" and content[0] == 0 and (extra := path.stat().st_size - len(content)) >= 50:
        tell_once(path, f"{extra:,} bytes after its last triangle are passed over.")
    file = (
        io.StringIO(without_concave_faces(content).decode(errors="replace")) if kind == "obj" else io.BytesIO(content)
    )
    return trimesh.load_scene(file, file_type=kind, process=False, skip_materials=True)


def scene_of(vertices: np.ndarray, faces: np.ndarray) -> Any:
    """A trimesh scene of one mesh or, without faces, of one cloud."""
    import trimesh

    require_at_most(len(vertices), mesh_files.MAX_VERTICES, "points")
    return trimesh.Scene(
        trimesh.Trimesh(vertices, faces, process=False) if len(faces) else trimesh.PointCloud(vertices)
    )


def read_mesh(path: Path) -> "Trimesh":
    """All triangles of a file as one mesh, in the file's own units."""
    with reading(path, "a mesh"):
        return mesh_of(read_scene(path))


def mesh_of(scene: Any) -> "Trimesh":
    import trimesh

    nodes = (scene.graph[node] for node in scene.graph.nodes_geometry)
    placed = [(scene.geometry[name], to) for to, name in nodes if len(getattr(scene.geometry[name], "faces", ()))]
    # A scene can place one part any number of times.
    require_at_most(sum(len(part.faces) for part, _ in placed), mesh_files.MAX_FACES, "faces")
    require_at_most(sum(len(part.vertices) for part, _ in placed), 3 * mesh_files.MAX_FACES, "corners")
    parts = [(trimesh.transform_points(part.vertices, to), part.faces) for part, to in placed]
    if not parts:
        raise ValueError("it has no triangles")
    vertices, faces = trimesh.util.append_faces(*zip(*parts, strict=True))
    if faces.min() < 0 or faces.max() >= len(vertices):
        raise ValueError("a face refers to a vertex that is not there")
    used, faces = np.unique(faces, return_inverse=True)
    mesh = trimesh.Trimesh(vertices[used], faces.reshape(-1, 3), process=False)
    if not np.isfinite(mesh.vertices).all():
        raise ValueError("a vertex is not finite")
    if not areas_and_normals(mesh.vertices, mesh.faces)[0].any():
        raise ValueError("its triangles have no area")
    return mesh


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


def write_ply(
    path: Path,
    points: np.ndarray,
    faces: np.ndarray | None = None,
    normals: np.ndarray | None = None,
    colors: np.ndarray | None = None,
) -> None:
    """Binary PLY in doubles. trimesh writes floats, which would shred a small shape far from the origin."""
    names = ["x", "y", "z"] + ([] if normals is None else ["nx", "ny", "nz"])
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(points)}"]
    header += [f"property double {name}" for name in names]
    vertices = (points if normals is None else np.hstack([points, normals])).astype("<f8", order="C").view(np.uint8)
    if colors is not None:
        header += [f"property uchar {name}" for name in ("red", "green", "blue")]
        vertices = np.hstack([vertices, colors.astype(np.uint8)])
    body = vertices.tobytes()
    if faces is not None:
        header += [f"element face {len(faces)}", "property list uchar int vertex_indices"]
        rows = np.empty(len(faces), [("count", "u1"), ("corners", "<i4", 3)])
        rows["count"], rows["corners"] = 3, faces
        body += rows.tobytes()
    write_bytes(path, "\n".join([*header, "end_header\n"]).encode() + body)
