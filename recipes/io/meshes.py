"""Meshes from any of the files that hold one."""

import codecs
import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from common.errors import OverLimit, reading, require_at_most
from recipes.io import draco, mesh_files
from recipes.io.glb import plain_glb
from recipes.io.mesh_text import read_off, without_concave_faces
from recipes.io.notices import tell_once
from recipes.io.ply import read_ply
from recipes.io.text import text_of

if TYPE_CHECKING:
    from trimesh import Trimesh

MESH_SUFFIXES = (".obj", ".ply", ".stl", ".off", ".glb", ".drc")
MAX_FILE_BYTES = 2 << 30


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

    kind = path.suffix.lower()[1:]
    content = read_whole(path)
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
    file = io.StringIO(text_of(without_concave_faces(content))) if kind == "obj" else io.BytesIO(content)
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
    if not trimesh.triangles.cross(mesh.vertices[mesh.faces]).any():
        raise ValueError("its triangles have no area")
    return mesh
