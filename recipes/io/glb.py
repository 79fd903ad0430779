"""A GLB file rewritten as plain triangles, which is all that trimesh reads rightly.

It takes normalised integers at face value, and passes over sparse accessors, fans and the weights of morph targets.
"""

import base64
import json
import struct
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import require_at_most, some
from recipes.io.draco import decode
from recipes.io.polygons import Polygons

TYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
TRIANGLES = 4
STRIP = 5
FAN = 6
DRACO = "KHR_draco_mesh_compression"
INSTANCING = "EXT_mesh_gpu_instancing"
UNDERSTOOD = (DRACO, "KHR_mesh_quantization")
OF_APPEARANCE = ("material", "texture", "light", "technique", "image", "animation", "xmp")
"""An extension with one of these in its name leaves the geometry alone."""


def listing_of(content: bytes) -> dict[str, Any]:
    """The JSON part."""
    if len(content) < 20 or content[:8] != b"glTF\2\0\0\0":
        raise ValueError("it does not begin as a GLB file of glTF 2 does")
    if (end := 20 + int.from_bytes(content[12:16], "little")) > len(content):
        raise ValueError("it is cut short")
    return json.loads(content[20:end].rstrip(b"\0"))


def plain_glb(content: bytes, path: Path, max_vertices: int, max_faces: int) -> bytes:
    """The same nodes, with positions in float32 and lists of triangles, and nothing else."""
    source = _Source(content, path)
    listing = source.listing
    arrays = list[np.ndarray]()
    meshes = list[dict[str, Any]]()
    _require_understood(listing)
    num_vertices = num_faces = 0
    for mesh in listing.get("meshes", []):
        meshes.append({"name": mesh.get("name", "GLTF"), "primitives": []})
        for part in mesh["primitives"]:
            if part.get("mode", TRIANGLES) in (TRIANGLES, STRIP, FAN) and "POSITION" in part["attributes"]:
                vertices, faces = source.triangles(part, mesh.get("weights", []))
                require_at_most(num_vertices := num_vertices + len(vertices), max_vertices, "corners")
                require_at_most(num_faces := num_faces + len(faces), max_faces, "faces")
                if len(faces):
                    meshes[-1]["primitives"].append(
                        {"attributes": {"POSITION": len(arrays)}, "indices": len(arrays) + 1}
                    )
                    arrays += [vertices.astype("<f4"), faces.astype("<u4").ravel()]
    if not arrays:
        raise ValueError("it has no triangles")
    kept = ("name", "mesh", "children", "matrix", "translation", "rotation", "scale")  # A camera would hide its node.
    plain: dict[str, Any] = {key: listing[key] for key in ("scene", "scenes") if key in listing}
    plain["nodes"] = [{key: node[key] for key in kept if key in node} for node in listing.get("nodes", [])]
    if "scenes" not in plain:
        children = {child for node in plain["nodes"] for child in node.get("children", [])}
        plain["scenes"] = [{"nodes": [index for index in range(len(plain["nodes"])) if index not in children]}]
    return _packed(plain | {"meshes": meshes}, arrays)


class _Source:
    def __init__(self, content: bytes, path: Path) -> None:
        self.listing = listing_of(content)
        self.path = path
        start = 28 + int.from_bytes(content[12:16], "little")
        self._buffers = {None: memoryview(content)[start:]}

    def triangles(self, part: dict[str, Any], weights: list[float]) -> tuple[np.ndarray, np.ndarray]:
        """[V, 3] vertices and [F, 3] faces of a primitive."""
        position = self.listing["accessors"][part["attributes"]["POSITION"]]
        mode = part.get("mode", TRIANGLES)
        if (draco := part.get("extensions", {}).get(DRACO)) and "bufferView" not in position:
            vertices, faces = decode(bytes(self._view(draco["bufferView"])), self.path)
            vertices = _scaled(vertices, position)
            corners = faces.ravel()
            mode = TRIANGLES
        else:
            vertices = self._values(position, 3)
            indices = self.listing["accessors"][part["indices"]] if "indices" in part else None
            corners = self._values(indices, 1).ravel() if indices else np.arange(len(vertices))
        for weight, target in zip(weights, part.get("targets", []), strict=False):
            if weight and "POSITION" in target:
                vertices = vertices + weight * self._values(self.listing["accessors"][target["POSITION"]], 3)
        if len(corners) and corners.max() >= len(vertices):
            raise ValueError("a face refers to a vertex that is not there")
        if mode == STRIP:
            corners = Polygons(np.array([len(corners)]), corners.astype(np.int64)).as_strips().corners
        elif mode == FAN:
            corners = np.column_stack([np.repeat(corners[:1], len(corners[2:])), corners[1:-1], corners[2:]])
        return vertices, corners.reshape(-1, 3)

    def _values(self, accessor: dict[str, Any], width: int) -> np.ndarray:
        count = accessor["count"]
        kind = accessor["componentType"]
        stored = "bufferView" in accessor
        values = self._array(accessor, kind, count, width) if stored else np.zeros((count, width), TYPES[kind])
        if sparse := accessor.get("sparse"):
            rows = self._array(sparse["indices"], sparse["indices"]["componentType"], sparse["count"], 1)
            values[rows.ravel()] = self._array(sparse["values"], kind, sparse["count"], width)
        return _scaled(values, accessor)

    def _array(self, place: dict[str, Any], kind: int, count: int, width: int) -> np.ndarray:
        dtype = np.dtype(TYPES[kind])
        view = self._view(place["bufferView"])
        start = place.get("byteOffset", 0)
        stride = self.listing["bufferViews"][place["bufferView"]].get("byteStride") or width * dtype.itemsize
        if count and start + (count - 1) * stride + width * dtype.itemsize > len(view):
            raise ValueError("an accessor has more values than its buffer")
        return np.ndarray((count, width), dtype, view, start, (stride, dtype.itemsize)).copy()

    def _view(self, index: int) -> memoryview:
        view = self.listing["bufferViews"][index]
        uri = self.listing["buffers"][view["buffer"]].get("uri")
        if uri not in self._buffers:
            if not uri.startswith("data:"):
                raise ValueError(f"its geometry is in another file, {uri[:80]}; export it as one GLB file")
            self._buffers[uri] = memoryview(base64.b64decode(uri.partition(",")[2]))
        start = view.get("byteOffset", 0)
        if len(part := self._buffers[uri][start : start + view["byteLength"]]) < view["byteLength"]:
            raise ValueError("it is cut short")
        return part


def _scaled(values: np.ndarray, accessor: dict[str, Any]) -> np.ndarray:
    """Normalised integers stand for 0 to 1, or for -1 to 1 if they have a sign."""
    if not accessor.get("normalized") or accessor["componentType"] == 5126:
        return values
    return (values / np.iinfo(TYPES[accessor["componentType"]]).max).clip(min=-1)


def _require_understood(listing: dict[str, Any]) -> None:
    needed = set(listing.get("extensionsRequired", []))
    needed |= {INSTANCING for node in listing.get("nodes", []) if INSTANCING in node.get("extensions", {})}
    if unknown := sorted(x for x in needed - {*UNDERSTOOD} if not any(word in x.lower() for word in OF_APPEARANCE)):
        raise ValueError(f"its geometry needs {some(unknown)}, which is not read; export it without that")


def _packed(listing: dict[str, Any], arrays: list[np.ndarray]) -> bytes:
    """A GLB file whose accessors are these [V, 3] floats and [3 F] indices."""
    views = []
    accessors = []
    size = 0
    for index, array in enumerate(arrays):
        kind = {"componentType": 5126, "type": "VEC3"} if array.ndim == 2 else {"componentType": 5125, "type": "SCALAR"}
        accessors.append({"bufferView": index, "count": len(array), **kind})
        views.append({"buffer": 0, "byteOffset": size, "byteLength": array.nbytes})
        size += array.nbytes
    parts = {
        "asset": {"version": "2.0"},
        "accessors": accessors,
        "bufferViews": views,
        "buffers": [{"byteLength": size}],
    }
    text = json.dumps(listing | parts).encode()
    text += b" " * (-len(text) % 4)
    head = struct.pack("<4s3I4s", b"glTF", 2, 28 + len(text) + size, len(text), b"JSON")
    return b"".join([head, text, struct.pack("<I4s", size, b"BIN"), *(array.tobytes() for array in arrays)])
