"""Faces with many corners, and the layouts of PLY, OFF, OBJ and STL."""

import struct

import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from common.errors import UserError
from recipes.io.clouds import read_cloud, read_geometry, read_rows
from recipes.io.meshes import read_mesh
from recipes.io.polygons import Polygons
from tests.recipes.io.reader_helpers import CLOUD, INPUTS, MAP_OFFSET, lines, saved

KINDS = ["obj", "negative.obj", "off", "ascii.ply", "binary_little_endian.ply", "binary_big_endian.ply"]
U = [(0, 0), (3, 0), (3, 3), (2, 3), (2, 1), (1, 1), (1, 3), (0, 3)]
DART = [(0, 0), (2, 1), (4, 0), (2, 3)]
BOX = trimesh.creation.box([1, 2, 3])


def prism(outline):
    """Of height 1."""
    n = len(outline)
    sides = [[k, (k + 1) % n, (k + 1) % n + n, k + n] for k in range(n)]
    vertices = np.array([(x, y, z) for z in (0, 1) for x, y in outline], float)
    return vertices, [[*range(n)][::-1], [*range(n, 2 * n)], *sides]


def written(kind, vertices, faces):
    """In PLY, other lists and values surround the indices."""
    if kind.endswith("obj"):
        first = 1 if kind == "obj" else -len(vertices)
        rows = "".join(lines([np.add(x, first)], start="f ") for x in faces)
        return saved("a.obj", lines(vertices, start="v ") + rows)
    if kind == "off":
        rows = "".join(lines([[len(x), *x, 255, 0, 0]]) for x in faces)
        return saved("a.off", f"OFF\n{len(vertices)} {len(faces)} 0\n{lines(vertices)}{rows}")
    header = f"ply\nformat {kind[:-4]} 1.0\nelement vertex {len(vertices)}\n"
    header += "".join(f"property double {axis}\n" for axis in "xyz") + f"element face {len(faces)}\n"
    header += "property short flags\nproperty list uchar int vertex_indices\nproperty list int float texcoord\n"
    header += "element nothing 0\nend_header\n"
    rows = [[7, len(x), *x, 2 * len(x), *[1] * 2 * len(x)] for x in faces]
    if kind == "ascii.ply":
        return saved("a.ply", header + lines(vertices) + "".join(lines([row]) for row in rows))
    order = "<" if "little" in kind else ">"
    body = b"".join(struct.pack(f"{order}hB{row[1]}ii{2 * row[1]}f", *row) for row in rows)
    return saved("a.ply", header.encode() + vertices.astype(f"{order}f8").tobytes() + body)


@pytest.mark.parametrize(
    ("name", "triangles", "volume"),
    [("channel.obj", 28, 7), ("hexagon.off", 20, 2.598), ("house.ply", 14, 1.167), ("trailer.stl", 320, 0.971)],
)
def test_meshes_of_other_programs(name, triangles, volume):
    mesh = read_mesh(INPUTS / name)
    assert (len(mesh.faces), mesh.volume) == (triangles, pytest.approx(volume, abs=1e-3))
    assert name != "channel.obj" or mesh.area == pytest.approx(30)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("outline", "area", "volume"), [(U, 30, 7), (DART, 8 + 2 * 5**0.5 + 2 * 13**0.5, 4)])
def test_a_concave_cap_spans_no_notch_even_in_map_coordinates(kind, outline, area, volume):
    vertices, faces = prism(outline)
    mesh = read_geometry(written(kind, vertices + MAP_OFFSET, faces)).apply_translation(-MAP_OFFSET)
    assert (mesh.area, mesh.volume) == pytest.approx((area, volume))
    assert mesh.is_watertight and mesh.is_winding_consistent


@given(st.integers(0, 10**6), st.integers(4, 40))
def test_triangles_cover_any_simple_polygon_once(seed, count):
    random = np.random.default_rng(seed)
    ring = random.uniform(0.1, 1, count) * np.exp(2j * np.pi * (np.arange(count) + random.random(count) / 2) / count)
    turn = Rotation.random(random_state=seed)
    vertices = turn.apply(np.column_stack([ring.real, ring.imag, np.zeros(count)]))
    a, b, c = vertices[Polygons.of_lists([range(count)]).triangles(vertices).T]
    areas = np.cross(b - a, c - a) @ turn.apply([0, 0, 1]) / 2
    assert areas.min() > -1e-9 and areas.sum() == pytest.approx((ring.conj() * np.roll(ring, -1)).imag.sum() / 2)


def test_convex_faces_are_split_in_trimeshs_order():
    vertices, faces = prism([(0, 0), (2, 0), (3, 1), (1, 3), (-1, 1)])
    for chosen in (faces[2:], [*faces, [0, 1, 2]]):
        np.testing.assert_array_equal(
            Polygons.of_lists(chosen).triangles(vertices), trimesh.geometry.triangulate_quads(chosen)
        )


def test_an_obj_may_mix_the_forms_of_its_corners():
    vertices, _ = prism([(0, 0), (2, 0), (3, 1), (2, 2), (0, 2), (-1, 1)])
    text = lines(vertices, start="v ") + "vt 0 0\nf 7/1 8/1 11/1\nf -12 -11 -10 -9 -8 -7\n"
    assert read_mesh(saved("a.obj", text)).area == pytest.approx(2 + 6)


@pytest.mark.parametrize("kind", KINDS)
def test_a_face_with_a_missing_vertex_is_refused(kind):
    vertices, faces = prism(U)
    for index in (16, -1):
        with pytest.raises(UserError, match="face"):
            read_mesh(written(kind, vertices, [*faces, [0, 1, 2, index]]))


@pytest.mark.parametrize("kind", KINDS[2:])
def test_a_ply_of_another_length_than_its_header_says_is_refused(kind):
    content = written(kind, *prism(U)).read_bytes()
    for spoilt in (content[:-3], content[:-60], content.replace(b"face 10", b"face 9")):
        with pytest.raises(UserError, match=r"a\.ply.*header"):
            read_mesh(saved("a.ply", spoilt))


def test_a_spoilt_last_coordinate_is_no_comment():
    with pytest.raises(UserError, match="not finite"):
        read_mesh(saved("a.obj", "v 0 0 0\nv 1 0 -1.#IND00\nv 0 1 0\nf 1 2 3"))


def test_a_ply_of_strips():
    header = "ply\nformat ascii 1.0\nelement vertex 8\n" + "".join(f"property float {axis}\n" for axis in "xyz")
    header += "element tristrips 1\nproperty list int int vertex_indices\nend_header\n"
    corners = lines([(x, y, 0) for x in range(4) for y in (1, 0)])
    mesh = read_mesh(saved("a.ply", header + corners + "10 0 1 2 3 4 -1 4 5 6 7\n"))
    assert mesh.area == 2.5 and (mesh.face_normals == [0, 0, 1]).all()


def test_pcls_ply_is_read_and_keeps_its_doubles():
    points = read_cloud(INPUTS / "pcl_binary.ply").points
    assert len(points) == 600
    np.testing.assert_allclose([points.min(0), points.max(0)], [[3.704, 1.8, 0.35], [4.3, 2.199, 0.65]], atol=1e-3)
    header, end, body = (INPUTS / "pcl_binary.ply").read_bytes().partition(b"end_header\n")
    content = header.replace(b"float", b"double", 3) + end + (points + MAP_OFFSET).tobytes() + body[600 * 12 :]
    np.testing.assert_array_equal(read_rows(saved("a.ply", content)), points + MAP_OFFSET)


def test_map_coordinates_in_a_text_ply_are_not_rounded_to_floats():
    header = "ply\nformat ascii 1.0\nelement vertex 40\n" + "".join(f"property float {axis}\n" for axis in "xyz")
    path = saved("a.ply", f"{header}end_header\n{lines(CLOUD + MAP_OFFSET)}")
    np.testing.assert_allclose(read_cloud(path).points - MAP_OFFSET, CLOUD, atol=1e-4)


@pytest.mark.parametrize("trailer", [b"\n", bytes(100), b"endsolid box".ljust(50), b"\xff" * 50])
def test_bytes_after_a_binary_stl_are_no_triangles(trailer):
    content = b"solid box".ljust(80) + BOX.export(file_type="stl")[80:] + trailer
    np.testing.assert_array_equal(read_mesh(saved("a.stl", content)).triangles, BOX.triangles)


@pytest.mark.parametrize("count", [0, 5])
def test_an_stl_whose_count_is_too_low_loses_no_triangle(count):
    content = bytes(80) + struct.pack("<I", count) + BOX.export(file_type="stl")[84:]
    np.testing.assert_array_equal(read_mesh(saved("a.stl", content)).triangles, BOX.triangles)


def test_an_stl_that_is_cut_short_says_so():
    for content in (BOX.export(file_type="stl")[:-50], (BOX.export(file_type="stl_ascii") * 2)[:-300]):
        with pytest.raises(UserError, match="cut short"):
            read_mesh(saved("a.stl", content))
