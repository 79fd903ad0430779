"""The polygons of OBJ and OFF files. Both take what `mesh_files.checked` returns."""

import re

import numpy as np

from recipes.io.polygons import Polygons
from recipes.io.text import text_of

POLYGON = re.compile(rb"\nf((?: ++\S++){4,})")


def without_concave_faces(obj: bytes) -> bytes:
    """With triangles for each face that trimesh would split wrongly. The other faces stay as they are."""
    if not POLYGON.search(obj):
        return obj
    vertices = _vertices(re.findall(rb"\nv (.*)", obj))
    pieces = POLYGON.split(obj)  # Every second one is the corners of a polygon.
    polygons = Polygons.of_lists(piece.split() for piece in pieces[1::2])
    polygons.corners -= 1
    for number, triangles in polygons.clipped(vertices).items():
        pieces[2 * number + 1] = b"\nf".join(b" %d %d %d" % tuple(triangle) for triangle in triangles + 1)
    pieces[1::2] = [b"\nf" + piece for piece in pieces[1::2]]
    return b"".join(pieces)


def read_off(off: bytes) -> tuple[np.ndarray, Polygons]:
    """[V, 3] vertices and the faces. Normals and colours after either are passed over."""
    if not (header := re.match(rb"(?i)(?:ST)?C?N?OFF\s*(\d+)\s+(\d+).*\n?", off)):
        raise ValueError("it does not begin with OFF and the numbers of vertices and faces, in text")
    lines = off[header.end() :].split(b"\n")
    num_vertices = int(header[1])
    num_faces = int(header[2])
    if any(re.match(rb"[-+.\d]\S* +\S+ +\S", line) for line in lines[num_vertices + num_faces :]):
        raise ValueError("it has more rows than its header promises")
    return _vertices(lines[:num_vertices]), Polygons.of_lists(map(_corners, lines[num_vertices:][:num_faces]))


def _vertices(lines: list[bytes]) -> np.ndarray:
    if not lines:
        raise ValueError("it has no points")
    try:
        return np.loadtxt(lines, usecols=(0, 1, 2), ndmin=2, encoding="latin-1")
    except ValueError:
        raise ValueError("a value of a vertex is missing, or not a plain number") from None


def _corners(line: bytes) -> list[bytes]:
    size, *values = line.split()
    if not size.isdigit() or len(corners := values[: int(size)]) < int(size) or not b"0".join(corners).isdigit():
        raise ValueError(f"the face '{text_of(line[:80])}' is not a count and as many indices")
    return corners
