"""A mesh file's bytes before trimesh has them: how much they promise, and text in the layout that it expects."""

import json
import re

from common.errors import require_at_most

MAX_VERTICES = 50_000_000
MAX_FACES = 50_000_000
HEADER_BYTES = 1 << 16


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
        header, end, body = content.partition(b"end_header")
        if not end:
            raise ValueError("it has no end_header")
        header = re.sub(rb"\n(comment|obj_info).*", b"", _tidy(header))  # They may be in any encoding.
        if b"format ascii" not in header:
            return header + end + body
        content = header + end + _tidy(body)
        promised = header.count(b"\n") + 1 + sum(map(int, re.findall(rb"\nelement +\w+ +(\d+)", header)))
        return _with_lines(content, promised)
    if kind == "off":
        counts = re.search(rb"OFF\s*\d+\s+\d+", content := _tidy(content).lstrip())
        return _with_lines(content, content.count(b"\n", 0, counts.end()) + 1 + vertices + faces if counts else 0)
    if kind == "obj":
        return _absolute_indices(_tidy(content).replace(b"\\\n", b" "))
    if kind == "stl" and len(content) != 84 + 50 * int.from_bytes(content[80:84], "little"):
        return re.sub(rb"solid.*", b"solid", _tidy(content).lower())  # A name may hold a keyword, in any encoding.
    return content


def _counts(kind: str, content: bytes) -> tuple[int, int]:
    """Vertices and faces, as far as they can be told without parsing. An STL file is bounded by its size."""
    start = _tidy(content[:HEADER_BYTES]) if kind in ("ply", "off") else b""
    if kind == "ply":
        elements = dict(re.findall(rb"\nelement +(\w+) +(\d+)", start.partition(b"end_header")[0]))
        return int(elements.get(b"vertex", 0)), int(elements.get(b"face", 0))
    if kind == "off" and (counts := re.search(rb"OFF\s*(\d+)\s+(\d+)", start)):
        return int(counts[1]), int(counts[2])
    if kind == "obj":
        return content.count(b"v "), content.count(b"f ")
    if kind == "glb" and content.startswith(b"glTF"):
        accessors = json.loads(content[20 : 20 + int.from_bytes(content[12:16], "little")]).get("accessors", [])
        points = max((x["count"] for x in accessors if x["type"] != "SCALAR"), default=0)
        return points, sum(x["count"] for x in accessors if x["type"] == "SCALAR") // 3
    return 0, 0


def _tidy(text: bytes) -> bytes:
    """Without comments, blank lines, indents, tabs and decimal commas. trimesh skips an indented vertex in silence."""
    text = text.translate(bytes.maketrans(b"\r\t,", b"\n ."))
    return re.sub(rb"\n\s+", b"\n", re.sub(rb"#.*", b"", text))


def _with_lines(content: bytes, promised: int) -> bytes:
    if content.rstrip().count(b"\n") + 1 < promised:
        raise ValueError("it is cut short: it has fewer lines than its header promises")
    return content


def _absolute_indices(obj: bytes) -> bytes:
    """A negative index counts back from its own line, and trimesh would count from the end of the file."""
    if not re.search(rb"\nf [^\n-]*-", obj):
        return obj
    lines, count = obj.lstrip().split(b"\n"), 0
    for number, line in enumerate(lines):
        count += line.startswith(b"v ")
        if line.startswith(b"f "):
            corners = [int(corner.partition(b"/")[0]) for corner in line.split()[1:]]
            if min(corners, default=0) < -count:
                raise ValueError("a face refers to a vertex that is not there")
            lines[number] = b"f" + b"".join(b" %d" % (k if k > 0 else count + 1 + k) for k in corners)
    return b"\n".join(lines)
