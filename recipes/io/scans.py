"""Scanners' own formats, each through its library: PCD, LAS and LAZ, and E57. Call these inside `reading`.

Each gives a point for every record of the file, in its order, with NaN for those that the file marks as invalid.
"""

import io
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import needing, require_at_most
from recipes.io.arrays import MAX_ARRAY_BYTES
from recipes.io.mesh_files import HEADER_BYTES, tidy
from recipes.io.meshes import read_content
from recipes.io.placeholders import placeholders
from recipes.io.records import Cloud, colour_bytes, time_field
from recipes.io.text import text_of

CHUNK = 1 << 20
"""Points of a LAS file that are unpacked at once."""
CUT_SHORT = "it has {:,} points, and its header promises {:,}"


def read_pcd(path: Path, max_points: int) -> Cloud:
    """As in PCL, VIEWPOINT tells where the sensor was and does not move the points."""
    from pypcd4 import MetaData, PointCloud

    with path.open("rb") as file:
        start = file.read(HEADER_BYTES)
    if not (data := re.search(rb"(?im)(?:^|\r)[ \t]*DATA[ \t]+(\w+)[ \t]*(\r*\n|\r|\Z)", start)):
        raise ValueError("it has no header that ends with a line DATA")
    lines = (line.split(maxsplit=1) for line in text_of(tidy(start[: data.end()])).split("\n"))
    header = {words[0].upper(): words[1].strip() for words in lines if len(words) == 2}
    if missing := [key for key in ("FIELDS", "SIZE", "TYPE", "POINTS") if key not in header]:
        raise ValueError(f"its header has no line {missing[0]}")
    require_at_most(count := int(header["POINTS"]), max_points, "points")
    if not count:
        raise ValueError("it has no points")
    # pypcd4 needs the keys that older versions of the format leave out, and reads no more than ten lines.
    fields = header["FIELDS"].lower().split()
    encoding = text_of(data[1]).lower()
    repeats = header.get("COUNT", "1 " * len(fields))
    require_at_most(sum(map(int, repeats.split())), 1 << 12, "values a point")
    named = " ".join(
        name if re.fullmatch(r"[xyz]|normal_[xyz]|rgba?", name) else f"f{k}" for k, name in enumerate(fields)
    )
    plain = [f"FIELDS {named}", f"SIZE {header['SIZE']}", f"TYPE {header['TYPE'].upper()}", f"COUNT {repeats}"]
    plain += [f"WIDTH {count}", f"POINTS {count}", f"DATA {encoding}"]
    if not {*"xyz"} <= {*fields}:
        raise ValueError(f"its fields are {header['FIELDS'][:80]}, without x, y and z")
    dtype = MetaData.parse_header(plain).build_dtype()
    require_at_most(size := count * dtype.itemsize, MAX_ARRAY_BYTES, "bytes in one array")
    body = read_content(path)[data.end() - 3 * start.startswith(b"\xef\xbb\xbf") :]
    if encoding == "ascii":  # In doubles: a header's SIZE 4 would round map coordinates, and colours come in any type.
        body = re.sub(rb" +", b" ", tidy(body)).replace(b" \n", b"\n").strip()
        plain[1:3] = "SIZE" + " 8" * len(fields), "TYPE" + " F" * len(fields)
    elif encoding == "binary" and len(body) < size:
        raise ValueError(CUT_SHORT.format(len(body) // dtype.itemsize, count))
    elif encoding != "binary" and int.from_bytes(body[4:8], "little") != size:
        raise ValueError("its compressed data is not of the size that its header promises")
    elif encoding != "binary" and len(body) < 8 + int.from_bytes(body[:4], "little"):
        raise ValueError("it is cut short")
    with warnings.catch_warnings(action="ignore"):  # NumPy's, of text without rows
        cloud = PointCloud.from_fileobj(io.BytesIO("\n".join([*plain, ""]).encode() + body))  # type: ignore[arg-type]
    normals = [f"normal_{axis}" for axis in "xyz"]
    if len(rows := cloud.numpy([*"xyz", *(normals if {*normals} <= {*fields} else [])])) != count:
        raise ValueError(CUT_SHORT.format(len(rows), count))
    sensor = np.array(header.get("VIEWPOINT", "0 0 0").split()[:3], float)
    found = Cloud(rows[:, :3], rows[:, 3:] if rows.shape[1] > 3 else None, None, np.broadcast_to(sensor, (count, 3)))
    if name := next((name for name in ("rgb", "rgba") if name in fields), None):
        found.colours = _unpacked(np.atleast_1d(cloud.pc_data[name]))
    if time := time_field(fields):
        column = f"f{fields.index(time)}"
        found.times = np.atleast_1d(cloud.pc_data[column]) if column in cloud.fields else None
    return found


def _unpacked(colours: np.ndarray) -> np.ndarray | None:
    """PCL packs a colour into four bytes. As text, they are a whole number, or the float that they spell."""
    if colours.itemsize == 8:
        is_whole = ((colours % 1 == 0) & (np.abs(colours) < 2**32)).all()
        colours = colours.astype(np.int64).astype("<u4") if is_whole else colours.astype("<f4")
    return colour_bytes(colours.copy().view(np.uint8).reshape(-1, 4)[:, 2::-1]) if colours.itemsize == 4 else None


def read_las(path: Path, max_points: int) -> Cloud:
    """In doubles, with the header's scale and offset applied. Points flagged as withheld count as deleted."""
    import laspy

    with path.open("rb") as file:
        start = file.read(104)
    if not start.startswith(b"LASF"):
        raise ValueError("it is an unknown kind of file, without the signature of LAS")
    # laspy would make room for any number of these records, and for the header, before it finds that they are absent.
    if not 54 * int.from_bytes(start[100:], "little") <= int.from_bytes(start[96:100], "little") <= path.stat().st_size:
        raise ValueError("it is cut short, or its header is damaged")
    with laspy.open(path, laz_backend=laspy.LazBackend.Lazrs, read_evlrs=False) as file:
        header = file.header
        chunks = [np.empty((0, 3))]
        colours = [np.empty((0, 3), np.uint16)]
        require_at_most(count := header.point_count, max_points, "points")
        stored = (path.stat().st_size - header.offset_to_point_data) // header.point_format.size
        if stored < count and not header.are_points_compressed:
            raise ValueError(CUT_SHORT.format(max(0, stored), count))
        time = time_field(list(header.point_format.dimension_names))
        times = [np.empty(0)]
        for points in file.chunk_iterator(max(1, min(CHUNK, (64 << 20) // header.point_format.size))):
            chunks.append(np.column_stack([points.x, points.y, points.z]))
            chunks[-1][np.asarray(points.withheld, bool)] = np.nan
            times += [np.array(points[time])] if time else []
            if "red" in header.point_format.dimension_names:
                colours.append(np.column_stack([points.red, points.green, points.blue]))
    if len(rows := np.vstack(chunks)) != count:
        raise ValueError(CUT_SHORT.format(len(rows), count))
    return Cloud(rows, colours=colour_bytes(np.vstack(colours)), times=np.concatenate(times) if time else None)


def read_e57(path: Path, max_points: int) -> Cloud:
    """All scans one after another, each placed by its pose."""
    with needing("e57", f"Reading {path}"):
        import pye57

    try:
        with pye57.E57(str(path)) as file:
            headers = [file.get_header(index) for index in range(file.scan_count)]
            require_at_most(sum(header.point_count for header in headers), max_points, "points")
            scans = [_e57_scan(file, header) for header in headers if header.point_count]
    except pye57.libe57.E57Exception as error:  # Its further lines are for the library's developers.
        raise ValueError(str(error).strip().partition("\n")[0]) from None
    rows = np.vstack([np.empty((0, 9)), *scans])
    return Cloud(rows[:, :3], None, colour_bytes(rows[:, 3:6]), rows[:, 6:])


def _e57_scan(file: Any, header: Any) -> np.ndarray:
    """[N, 9] points, colours and the sensor's place.

    pye57's own `read_scan` drops rows, and takes the parts of a pose in the order of the file, not by name.
    """
    from pye57 import libe57
    from pye57.utils import convert_spherical_to_cartesian
    from scipy.spatial.transform import Rotation

    kind = "cartesian" if "cartesianX" in header.point_fields else "spherical"
    axes = [kind + axis for axis in ("XYZ" if kind == "cartesian" else ("Range", "Azimuth", "Elevation"))]
    flags = [name for name in [f"{kind}InvalidState"] if name in header.point_fields]
    columns, buffers = file.make_buffers(axes + flags, header.point_count)
    colours = np.zeros((3, header.point_count))
    sensor = np.zeros(3)
    for name, values in zip(("colorRed", "colorGreen", "colorBlue"), colours, strict=True):
        if name in header.point_fields:  # pye57's own buffers are bytes, and scanners also write 16 bits.
            buffers.append(libe57.SourceDestBuffer(file.image_file, name, values, len(values), True, True))
    reader = header.points.reader(buffers)
    try:
        if (count := reader.read()) != header.point_count:
            raise ValueError(CUT_SHORT.format(count, header.point_count))
    finally:
        reader.close()
    points = np.column_stack([columns[axis] for axis in axes])
    points = points if kind == "cartesian" else convert_spherical_to_cartesian(points)
    invalid = placeholders(points)  # Zeros would be moved by the pose.
    points[invalid | columns[flags[0]].astype(bool) if flags else invalid] = np.nan
    if header.node.isDefined("pose/rotation"):
        rotation = Rotation.from_quat([header["pose"]["rotation"][part].value() for part in "xyzw"])
        points = points @ rotation.as_matrix().T
    if header.node.isDefined("pose/translation"):
        sensor += [header["pose"]["translation"][axis].value() for axis in "xyz"]
    return np.hstack([points + sensor, colours.T, np.broadcast_to(sensor, points.shape)])
