"""A mesh with normals, a texture and a matt material: as a GLB file, or as OBJ, MTL and JPEG files."""

# Axes: V vertices, F faces.

import io
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from common.files import write_bytes
from recipes.outputs.textures import Texture

TEXTURED_FORMATS = (".glb", ".obj")
JPEG: dict[str, Any] = {"quality": 93, "subsampling": 0}


def textured_files(path: Path) -> list[Path]:
    """All that is written for `path`. An OBJ names the others, and readers stumble over spaces in those names."""
    stem = re.sub(r"[^\w.-]", "_", path.stem)
    return [
        path,
        *(path.with_name(f"{stem}{suffix}") for suffix in (".mtl", ".texture.jpg") if path.suffix.lower() == ".obj"),
    ]


def write_textured(path: Path, vertices: np.ndarray, faces: np.ndarray, texture: Texture) -> None:
    from trimesh import Trimesh
    from trimesh.visual import TextureVisuals
    from trimesh.visual.material import PBRMaterial

    normals = Trimesh(vertices, faces, process=False).vertex_normals.copy()
    normals[~normals.any(axis=1)] = 0, 1, 0
    corners = np.column_stack([faces.ravel(), texture.corners.reshape(-1, 2)])
    corners, faces = np.unique(corners, axis=0, return_inverse=True)  # A vertex on a seam is one for each chart.
    old = corners[:, 0].astype(int)
    texture.image.save(jpeg := io.BytesIO(), "jpeg", **JPEG)
    image = Image.open(jpeg)
    image.encoderinfo = dict(JPEG)  # trimesh saves it again, and has no word for the quality.
    material = PBRMaterial("photos", baseColorTexture=image, metallicFactor=0.0, roughnessFactor=1.0)
    visual = TextureVisuals(corners[:, 1:], material)
    mesh = Trimesh(vertices[old], faces.reshape(-1, 3), vertex_normals=normals[old], visual=visual, process=False)
    if path.suffix.lower() == ".glb":
        return write_bytes(path, mesh.export(file_type="glb", include_normals=True))
    _, library, picture = textured_files(path)
    digits = max(6, 6 - int(np.log10(mesh.scale)))
    content = mesh.export(
        file_type="obj", include_normals=True, write_texture=False, mtl_name=library.name, digits=digits
    )
    content = re.sub(r"(?m)^usemtl .*", "usemtl photos", content, count=1)  # Some versions of trimesh lose its name.
    write_bytes(picture, jpeg.getvalue())
    write_bytes(library, f"newmtl photos\nKd 1 1 1\nKs 0 0 0\nillum 1\nmap_Kd {picture.name}\n".encode())
    write_bytes(path, content.encode())
