"""The vertices and polygons of a PLY file.

NumPy reads the values. The layout is worked out here, since trimesh takes every list to be as long as the first, and
miniply rounds coordinates to float32 and gives no polygons.
"""

import re
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.files import write_bytes
from recipes.io.polygons import Polygons
from recipes.io.records import Cloud, colour_bytes, time_field
from recipes.io.text import text_of

TYPES = {"char": "b", "uchar": "B", "short": "h", "ushort": "H", "int": "i", "uint": "I", "float": "f", "double": "d"}
TYPES |= {"int8": "b", "uint8": "B", "int16": "h", "uint16": "H", "int32": "i", "uint32": "I", "int64": "q"}
TYPES |= {"uint64": "Q", "float16": "e", "float32": "f", "float64": "d"}
BYTE_ORDERS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}
CUT_SHORT = "it is cut short: it has fewer values than its header promises"

Columns = dict[str, np.ndarray | Polygons]
"""An element's single values and its lists of whole numbers, by name."""


@dataclass
class Property:
    name: str
    code: str
    """The type of its values, as `struct` and NumPy spell it."""
    size_code: str = ""
    """That of its length, if it is a list."""


def read_ply(content: bytes) -> tuple[Cloud, Polygons]:
    """The vertices and the faces. `content` is what `mesh_files.checked` returns."""
    found = read_elements(content)

    def columns(*choices: str) -> np.ndarray | None:
        names = next((x for x in map(str.split, choices) if {*x} <= found["vertex"].keys()), None)
        return None if names is None else np.column_stack([np.asarray(found["vertex"][name]) for name in names])

    points = columns("x y z")
    colours = columns("red green blue", "r g b", "diffuse_red diffuse_green diffuse_blue")
    assert points is not None
    cloud = Cloud(points, columns("nx ny nz"), None if colours is None else colour_bytes(colours))
    if (name := time_field(found["vertex"])) and isinstance(times := found["vertex"][name], np.ndarray):
        cloud.times = times
    return cloud, _faces(found)


def read_elements(content: bytes) -> dict[str, Columns]:
    """The columns of each element, by names in lower case. `vertex` is among them, and has x, y and z."""
    header, _, body = content.partition(b"end_header")
    order, elements = _layout(text_of(header).lower())
    if order and not body.lstrip(b" \r").startswith(b"\n"):
        raise ValueError("no line break follows end_header")
    body = body.partition(b"\n")[2]
    lines = [] if order else body.split(b"\n")
    at = 0
    found = {}
    for name, count, properties in elements:
        if not (count and properties):
            continue
        if order:
            found[name], at = _binary(body, at, count, properties, order)
            continue
        if name in ("vertex", "face", "tristrips"):
            found[name] = _text(lines[at : at + count], properties)
        at += count
    # A file that went through a change of line ends has grown too, and every value after the first change is wrong.
    if order and body[at:] not in (b"", b"\n", b"\r\n") and (body[at:].strip(b"\0") or b"\r\n" in body):
        raise ValueError(f"it has {len(body) - at:,} bytes more than its header accounts for")
    if not order and any(re.match(rb"\S+ +\S+ +\S", line) and line[:1] in b"-+.0123456789" for line in lines[at:]):
        raise ValueError("it has more rows than its header promises")
    vertex = found.get("vertex", {})
    if not {*"xyz"} <= vertex.keys():
        raise ValueError("its vertices have no x, y and z" if vertex else "it has no points")
    return found


def _layout(header: str) -> tuple[str, list[tuple[str, int, list[Property]]]]:
    """The byte order, which is empty for text, and each element's name, count and properties."""
    order = None
    elements = list[tuple[str, int, list[Property]]]()
    for line in header.splitlines():
        match line.split():
            case ["format", name, *_] if name in BYTE_ORDERS:
                order = BYTE_ORDERS[name]
            case ["element", name, count] if count.isdecimal():
                elements.append((name, int(count), []))
            case ["property", kind, name] if elements and kind in TYPES:
                elements[-1][2].append(Property(name, TYPES[kind]))
            case ["property", "list", size, kind, name] if elements and size in TYPES and kind in TYPES:
                elements[-1][2].append(Property(name, TYPES[kind], TYPES[size]))
            case ["format" | "element" | "property", *_]:
                raise ValueError(f"its header's line '{line[:80]}' is not PLY")
    if order is None:
        raise ValueError("its header names no format")
    return order, elements


def _binary(body: bytes, start: int, count: int, properties: list[Property], order: str) -> tuple[Columns, int]:
    """An element's columns, and where it ends."""
    if start + count * struct.calcsize(order + "".join(x.size_code or x.code for x in properties)) > len(body):
        raise ValueError(CUT_SHORT)
    # Most files have rows of one length, which are a single array.
    fields: list[tuple] = []
    for index, (x, size) in enumerate(zip(properties, _walk(body, start, 1, properties, order)[1][0], strict=True)):
        fields += [(f"size{index}", order + x.size_code)] if x.size_code else []
        fields.append((f"values{index}", order + x.code, (size,)))
    if (end := start + count * np.dtype(fields).itemsize) <= len(body):
        rows = np.frombuffer(body, fields, count, start)
        if all((rows[name] == rows[name][0]).all() for name, *_ in fields if name.startswith("size")):
            values = [rows[f"values{index}"] for index in range(len(properties))]
            return _columns(properties, [(np.full(count, x.shape[1]), x.ravel()) for x in values]), end
    starts, sizes, end = _walk(body, start, count, properties, order)
    lists = []
    for x, first, size in zip(properties, starts.T, sizes.T, strict=True):
        dtype = np.dtype(order + x.code)
        anywhere = np.ndarray(max(0, len(body) - dtype.itemsize + 1), dtype, body, strides=(1,))
        within = np.arange(size.sum()) - np.repeat(size.cumsum() - size, size)
        lists.append((size, anywhere[np.repeat(first, size) + dtype.itemsize * within]))
    return _columns(properties, lists), end


def _walk(
    body: bytes, at: int, count: int, properties: list[Property], order: str
) -> tuple[np.ndarray, np.ndarray, int]:
    """For each row and property, where its values start and how many they are; and where the last row ends."""
    steps = [(struct.Struct(order + x.size_code), struct.calcsize(order + x.code)) for x in properties]
    places = []
    for _ in range(count):
        for length, width in steps:
            if at + length.size > len(body):
                raise ValueError(CUT_SHORT)
            if (size := int(length.unpack_from(body, at)[0]) if length.size else 1) < 0:
                raise ValueError("a list has a negative length")
            places += [at + length.size, size]
            at += length.size + size * width
    if at > len(body):
        raise ValueError(CUT_SHORT)
    starts, sizes = np.array(places).reshape(count, -1, 2).transpose(2, 0, 1)
    return starts, sizes, at


def _text(lines: list[bytes], properties: list[Property]) -> Columns:
    widths = np.array([len(line.split()) for line in lines])
    values = np.fromstring(b" ".join(lines), sep=" ")
    ends = widths.cumsum()
    if len(values) != ends[-1]:
        raise ValueError("a value is not a plain number")
    at = ends - widths
    lists = []

    def require(fits: np.ndarray) -> None:
        if not fits.all():
            row = text_of(lines[fits.argmin()][:80]).strip()
            raise ValueError(f"the row '{row}' does not have the values that the header names")

    for x in properties:
        sizes = np.ones(len(lines), np.int64)
        if x.size_code:
            require(at < ends)
            require((values[at] >= 0) & (values[at] < widths))
            sizes = values[at].astype(np.int64)
            at = at + 1
        require(at + sizes <= ends)
        column = values[np.repeat(at - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum())]
        lists.append((sizes, _single(column) if x.code == "f" else column))
        at = at + sizes
    # Some writers add a colour to a face without a word in the header. Vertices must at least be alike.
    require((widths == widths.min()) | any(x.size_code for x in properties))
    return _columns(properties, lists)


def _single(values: np.ndarray) -> np.ndarray:
    """In float32 as the header says, unless that would lose what was written, as of map coordinates."""
    with np.errstate(all="ignore"):
        rounded = values.astype(np.float32)
        finite = values[np.isfinite(values)]
        return values if len(finite) and (np.abs(rounded - values) > 1e-5 * np.ptp(finite)).any() else rounded


def _columns(properties: list[Property], lists: list[tuple[np.ndarray, np.ndarray]]) -> Columns:
    columns: Columns = {}
    for x, (sizes, values) in zip(properties, lists, strict=True):
        if not x.size_code:
            columns[x.name] = values
        elif x.code not in "efd" or x.name.startswith("vertex_ind"):
            if (values % 1 != 0).any():
                raise ValueError(f"its {x.name} are not whole numbers")
            columns[x.name] = Polygons(sizes, values.astype(np.int64))
    return columns


def _faces(found: dict[str, Columns]) -> Polygons:
    element = "face" if "face" in found else "tristrips"
    lists = {name: x for name, x in found.get(element, {}).items() if isinstance(x, Polygons)}
    names = [name for name in lists if name.startswith("vertex_ind")] or list(lists)
    if element not in found:
        return Polygons.of_lists([])
    if len(names) != 1:
        raise ValueError("its faces have no list vertex_indices")
    return lists[names[0]] if element == "face" else lists[names[0]].as_strips()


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
        rows["count"] = 3
        rows["corners"] = faces
        body += rows.tobytes()
    write_bytes(path, "\n".join([*header, "end_header\n"]).encode() + body)
