"""A mesh file's bytes before they are parsed: how much they promise, and text in one plain layout."""

import codecs
import re

import numpy as np

from common.errors import require_at_most
from recipes.io.glb import listing_of
from recipes.io.text import text_of

MAX_VERTICES = 50_000_000
MAX_FACES = 50_000_000
HEADER_BYTES = 1 << 16
END_HEADER = re.compile(rb"(?i)[\r\n][ \t]*end_header")
STL_TRIANGLE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", 9), ("attribute", "<u2")])


def require_small(kind: str, content: bytes, max_vertices: int) -> tuple[int, int]:
    """Returns the numbers of vertices and faces. Of PLY and OFF, the first `HEADER_BYTES` are enough."""
    vertices, faces = _counts(kind, content)
    require_at_most(vertices, max_vertices, "points")
    require_at_most(faces, MAX_FACES, "faces")
    return vertices, faces


def checked(kind: str, content: bytes, max_vertices: int) -> bytes:
    """Raises ValueError if the file is over a limit or cut short, of which trimesh would return what is left."""
    vertices, faces = require_small(kind, content, max_vertices)
    if kind == "ply":
        if not (found := END_HEADER.search(content)):
            raise ValueError("it has no end_header; if it is text, save it as UTF-8")
        header = content[: found.start() + 1]
        end = b"end_header"
        body = content[found.end() :]
        header = re.sub(rb"\n(comment|obj_info).*", b"", tidy(header).lower().lstrip())  # They may be in any encoding.
        if not re.search(rb"(?i)format +ascii", header):
            return header + end + body
        content = header + end + tidy(body)
        promised = header.count(b"\n") + 1 + sum(map(int, re.findall(rb"\nelement +\w+ +(\d+)", header)))
        return _with_lines(content, promised)
    if kind == "off":
        counts = re.search(rb"(?i)OFF\s*\d+\s+\d+", content := tidy(content).lstrip())
        return _with_lines(content, content.count(b"\n", 0, counts.end()) + 1 + vertices + faces if counts else 0)
    if kind == "obj":
        content = b"\n" + tidy(content).replace(b"\\\n", b" ").strip()
        content = content.replace(b"\nV ", b"\nv ").replace(b"\nF ", b"\nf ")
        # Only positions count. Without the others, trimesh cannot take `f 1/1 2/2 3/3` for a hexagon.
        return _absolute_indices(re.sub(rb"/[-\d/]*", b"", content))
    return _whole_stl(content) if kind == "stl" else content


def _whole_stl(content: bytes) -> bytes:
    """Binary with just its triangles, or tidy text. Text cannot pass for binary: it would spell a count too large."""
    count = int.from_bytes(content[80:84], "little")
    room = (len(content) - 84) // STL_TRIANGLE.itemsize
    if count > room:
        if b"\0" in content[:1000]:
            raise ValueError(
                f"it is cut short, at {max(0, room):,} of {count:,} triangles; or it is text, but not UTF-8"
            )
        text = re.sub(rb"solid.*", b"solid", tidy(content).lower())  # A name may hold a keyword, in any encoding.
        if b"vertex" in text.rpartition(b"endsolid")[2]:
            raise ValueError("it is cut short: it has no last endsolid")
        if len(re.findall(rb"vertex +\S+ +\S+ +\S+ *\n", text)) != 3 * text.count(b"endloop"):
            raise ValueError("a facet does not have three vertices, each on a line with three numbers")
        return text_of(text).encode() + b"\n"
    # A writer that cannot seek leaves the count too low. What follows is then whole triangles, with their normals.
    rest = np.frombuffer(content, STL_TRIANGLE, room, 84)[count:]
    if len(content) == 84 + room * STL_TRIANGLE.itemsize and rest["corners"].any():
        with np.errstate(all="ignore"):
            lengths = np.linalg.norm(rest["normal"], axis=1)
            count = room if ((lengths == 0) | (np.abs(lengths - 1) < 0.01)).all() else count
    return bytes(80) + count.to_bytes(4, "little") + content[84 : 84 + count * STL_TRIANGLE.itemsize]


def _counts(kind: str, content: bytes) -> tuple[int, int]:
    """Vertices and faces, as far as they can be told without parsing. An STL file is bounded by its size."""
    start = tidy(content[:HEADER_BYTES]) if kind in ("ply", "off") else b""
    if kind == "ply":
        elements = dict(re.findall(rb"\nelement +(\w+) +(\d+)", start.lower().partition(b"\nend_header")[0]))
        return int(elements.get(b"vertex", 0)), int(elements.get(b"face", 0))
    if kind == "off" and (counts := re.search(rb"(?i)OFF\s*(\d+)\s+(\d+)", start)):
        return int(counts[1]), int(counts[2])
    if kind == "obj":
        vertices, faces = (sum(content.count(bytes([x, gap])) for x in key for gap in b" \t") for key in (b"vV", b"fF"))
        return vertices, faces
    if kind == "glb" and content.startswith(b"glTF"):
        accessors = listing_of(content).get("accessors", [])
        points = max((x["count"] for x in accessors if x["type"] != "SCALAR"), default=0)
        return points, sum(x["count"] for x in accessors if x["type"] == "SCALAR") // 3
    return 0, 0


def tidy(text: bytes) -> bytes:
    """Without comments, blank lines, indents, tabs and decimal commas. trimesh would skip an indented vertex."""
    text = text.translate(bytes.maketrans(b"\r\t,", b"\n .")).replace("−".encode(), b"-")
    text = text.replace(codecs.BOM_UTF8, b"").replace("\N{NO-BREAK SPACE}".encode(), b" ").removesuffix(b"\x1a")
    text = re.sub(rb"1\.#(INF|IND|QNAN)\d*", b"nan", text)  # From Microsoft's C library, and no comment.
    return re.sub(rb"\n\s+", b"\n", re.sub(rb"#.*", b"", text))


def _with_lines(content: bytes, promised: int) -> bytes:
    if content.rstrip().count(b"\n") + 1 < promised:
        raise ValueError("it is cut short: it has fewer lines than its header promises")
    return content


def _absolute_indices(obj: bytes) -> bytes:
    """A negative index counts back from its own line, and trimesh would count from the end of the file."""
    if re.search(rb"\nf(?: ++[^0\s]\S*+)*+ ++0(?!\S)", obj):
        raise ValueError("a face refers to vertex 0, and OBJ counts from 1")
    if not re.search(rb"\nf [^\n-]*-", obj):
        return obj
    lines = obj.split(b"\n")
    count = 0
    for number, line in enumerate(lines):
        count += line.startswith(b"v ")
        if line.startswith(b"f "):
            corners = [int(corner) for corner in line.split()[1:]]
            if min(corners, default=0) < -count:
                raise ValueError("a face refers to a vertex that is not there")
            lines[number] = b"f" + b"".join(b" %d" % (k if k > 0 else count + 1 + k) for k in corners)
    return b"\n".join(lines)
