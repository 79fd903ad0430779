"""Still pictures of shapes, by casting rays: for the docs, and an oracle for the report's turntable."""

import igl
import numpy as np
from trimesh import Trimesh

from common.report.pictures import BLUE, BONE
from recipes.models.solids import Solid

VIEW = np.array([[0.707, 0.707, 0], [-0.339, 0.339, 0.877], [0.62, -0.62, 0.48]])
"""Right, up and towards the eye: shapes are seen from above and to one side, with z up."""


def render_mesh(vertices: np.ndarray, faces: np.ndarray, colour: tuple[int, int, int], size: int = 256) -> np.ndarray:
    """A mesh in the unit sphere, on white."""
    pixels = np.full((size * size, 3), 255.0)
    if len(faces):
        right, up, towards_eye = VIEW
        x, y = np.meshgrid(np.linspace(-1, 1, size), np.linspace(1, -1, size))
        origins = x.reshape(-1, 1) * right + y.reshape(-1, 1) * up + 3 * towards_eye
        vertices = np.asarray(vertices, np.float64)
        faces = np.asarray(faces, np.int64)
        tree = igl.AABB()
        tree.init(vertices, faces)
        hit_faces = tree.intersect_ray_first(vertices, faces, origins, np.tile(-towards_eye, (len(origins), 1)))[0]
        a, b, c = vertices[faces[hit_faces[hit_faces >= 0]]].transpose(1, 0, 2)
        normals = np.cross(b - a, c - a)
        normals /= (
            np.linalg.norm(normals, axis=1, keepdims=True).clip(min=1e-30) * np.sign(normals @ towards_eye)[:, None]
        )
        light = (normals @ (0.75 * towards_eye + 0.5 * up - 0.43 * right)).clip(0, 1)
        pixels[hit_faces >= 0] = (0.3 + 0.7 * light[:, None]) * colour
    return pixels.reshape(size, size, 3).astype(np.uint8)


def render_points(points: np.ndarray, size: int = 256) -> np.ndarray:
    """[N, 3] points in the unit sphere as dots on white, the nearer the darker."""
    right, up, nearness = VIEW @ points[np.argsort(points @ VIEW[2])].T
    pixels = np.full((size, size, 3), 255, np.uint8)
    for down, across in np.ndindex(2, 2):
        rows, columns = ((np.stack([-up, right]) + 1) / 2 * (size - 1)).clip(0, size - 2).astype(int)
        pixels[rows + down, columns + across] = (90 - 120 * nearness).clip(0, 190)[:, None]
    return pixels


def picture_beside(truth: Solid | None, mesh: Trimesh, cloud: np.ndarray | None = None) -> np.ndarray:
    """The true shape, the input cloud and the mesh."""
    panels = [render_mesh(truth.vertices, np.vstack([truth.boundary, truth.sheets]), BONE)] if truth else []
    panels += [] if cloud is None else [render_points(cloud)]
    return np.hstack([*panels, render_mesh(mesh.vertices, mesh.faces, BLUE)])
