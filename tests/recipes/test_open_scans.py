"""`single` on what is not one closed object: sheets, rooms and maps, with their colours and sensors."""

import csv
import shutil
from pathlib import Path

import laspy
import numpy as np
import pytest
import trimesh
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation

from benchmarks import open_scans
from benchmarks.scans import error
from recipes import deepsdf
from recipes.data.shapes import scanned
from recipes.io.clouds import read_geometry
from recipes.io.meshes import read_mesh
from recipes.io.ply import write_ply
from recipes.models.scans.support import above_support
from tests.helpers import ROOT, call, refusal

RED, BLUE = (200, 30, 10), (0, 90, 255)


def meshed(path, output="mesh.ply", **settings):
    call(deepsdf, "predict", "--spec", "single", "--input", path, "--output", output, resolution=64, **settings)
    return trimesh.load_mesh(output, process=False)


def hills(count=4000):
    x, y = np.random.default_rng(0).uniform(-1, 1, (2, count))
    return np.column_stack([x, y, height(x, y)])


def height(x, y):
    return 0.1 * np.sin(3 * x) * np.cos(2 * y)


def on_ball(count, seed=0):
    points = np.random.default_rng(seed).normal(size=(count, 3))
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def write_pcd(path, points, viewpoint=(0, 0, 0), colours=None, kind="U"):
    header = ["FIELDS x y z", "SIZE 4 4 4", "TYPE F F F"]
    rows = [" ".join(map(str, row)) for row in points]
    if colours is not None:
        header = [line + more for line, more in zip(header, (" rgb", " 4", f" {kind}"), strict=True)]
        packed = (colours.astype(int) @ [1 << 16, 1 << 8, 1]).astype("<u4")
        rows = [f"{row} {x}" for row, x in zip(rows, packed if kind == "U" else packed.view("<f4"), strict=True)]
    header += [f"VIEWPOINT {' '.join(map(str, viewpoint))} 1 0 0 0", f"POINTS {len(rows)}", "DATA ascii"]
    Path(path).write_text("\n".join([*header, *rows, ""]))
    return path


@pytest.mark.slow
def test_a_terrain_stays_an_open_sheet_in_its_place_on_the_map_with_small_holes_closed():
    points, place = hills(6000), np.array([512_700.123, 5_403_547.456, 300])
    small, large = np.hypot(points[:, 0] - 0.5, points[:, 1]) < 0.07, np.hypot(points[:, 0] + 0.4, points[:, 1]) < 0.3
    np.save("map.npy", (kept := points[~small & ~large]) + place)
    mesh = meshed("map.npy")
    x, y, z = (mesh.vertices - place).T
    assert np.abs(z - height(x, y)).mean() < 1e-3 and mesh.face_normals[:, 2].min() > 0
    assert mesh.euler_number == 0 and mesh.area == pytest.approx(4 - np.pi * 0.3**2, rel=0.12)
    assert cKDTree(kept).query(mesh.vertices - place)[0].max() < 0.09
    closed = meshed("map.npy", "closed.ply", scan__closed=True, scan__faces=5000).apply_translation(-place)
    assert closed.is_watertight and closed.volume > 0.2


@pytest.mark.parametrize("side", [1, -1])
def test_two_flat_objects_stay_apart_and_face_the_sensor(side):
    points = hills(3000) * [1, 1, 0] + [0, 0, 1]
    mesh = meshed(write_pcd("two.pcd", points[np.abs(points[:, 0]) > 0.15], (0, 0, 1 + 2 * side)))
    assert mesh.body_count == 2 and np.abs(mesh.vertices[:, 2] - 1).max() < 1e-3
    assert (side * mesh.face_normals[:, 2]).min() > 0.9


@pytest.mark.slow
def test_a_scanner_at_the_origin_is_known_by_its_density_and_a_ball_around_it_is_no_room():
    rays = on_ball(15_000)
    np.save("room.npy", rays / (np.abs(rays) / [6, 3, 1.2]).max(axis=1, keepdims=True))
    room = meshed("room.npy")
    assert np.mean((room.face_normals * room.triangles_center).sum(axis=1) < 0) > 0.99
    ball = meshed(write_pcd("ball.pcd", on_ball(3000)), "ball.ply")
    assert ball.is_watertight and ball.volume == pytest.approx(4 / 3 * np.pi, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["ply", "glb", "obj"])
def test_colours_reach_the_mesh_and_the_report_at_the_face_count_asked_for(suffix):
    points = hills()
    write_ply(Path("scan.ply"), points, colors=np.where(points[:, :1] > 0, RED, BLUE))
    mesh = meshed("scan.ply", f"mesh.{suffix}", scan__faces=1000)
    assert 900 < len(mesh.faces) <= 1000 and "data-vertex-colours" in Path("report.html").read_text()
    linear = np.round(255 * ((np.array([RED, BLUE]) / 255 + 0.055) / 1.055) ** 2.4)
    for side, colour in zip((1, -1), linear if suffix == "glb" else (RED, BLUE), strict=True):
        assert np.abs(mesh.visual.vertex_colors[side * mesh.vertices[:, 0] > 0.1, :3] - np.array(colour)).max() <= 1


def test_colours_are_read_as_each_format_has_them():
    points, colours = hills(20).round(3), np.tile([RED, BLUE], (10, 1))
    np.savetxt("plain.xyz", np.hstack([points, colours]))
    np.savetxt("shares.xyz", np.hstack([points, on_ball(20), colours / 255]))
    np.savetxt("leica.pts", np.hstack([points, np.full((20, 1), -300), colours]), header="20", comments="")
    np.savetxt("named.csv", np.hstack([colours[:, ::-1], points]), delimiter=",", header="Blue,Green,Red,X,Y,Z")
    las = laspy.create(point_format=2)
    las.xyz, (las.red, las.green, las.blue) = points, 257 * colours.T
    las.write("wide.las")
    write_pcd("whole.pcd", points, colours=colours)
    write_pcd("float.pcd", points, colours=colours, kind="F")
    for path in Path().iterdir():
        np.testing.assert_array_equal(read_geometry(path).colours, colours, path.name)


def test_each_scan_of_an_e57_has_its_own_sensor():
    pye57 = pytest.importorskip("pye57")
    with pye57.E57("two.e57", mode="w") as file:
        for place, colour in ([1.0, 2, 3], RED), ([-4.0, 0, 0], BLUE):
            data = dict(zip(("cartesianX", "cartesianY", "cartesianZ"), hills(9).T.copy(), strict=True))
            data |= {f"color{name}": np.full(9, x) for name, x in zip(("Red", "Green", "Blue"), colour, strict=True)}
            file.write_scan_raw(data, rotation=np.array([1.0, 0, 0, 0]), translation=np.array(place))
    cloud = read_geometry(Path("two.e57"))
    np.testing.assert_array_equal(cloud.sensors[[0, -1]], [[1, 2, 3], [-4, 0, 0]])
    np.testing.assert_array_equal(cloud.colours[[0, -1]], [RED, BLUE])


def test_degrees_and_a_line_are_refused():
    shutil.copy(ROOT / "tests/inputs/degrees.laz", "rock.laz")
    np.save("line.npy", np.linspace([0, 0, 0], [1, 2, 3], 200))
    assert "in degrees" in refusal(deepsdf, "predict", "--spec", "single", "--input", "rock.laz")
    assert "on one line" in refusal(deepsdf, "predict", "--spec", "single", "--input", "line.npy")


@pytest.mark.slow
@pytest.mark.parametrize("with_normals", [False, True])
def test_fine_ribs_keep_their_height_also_where_points_are_merged(with_normals, monkeypatch):
    monkeypatch.setattr(open_scans, "RADIUS", 12)
    monkeypatch.setattr(scanned, "MAX_POINTS", 30_000)
    points = open_scans.ribbed_sphere(100_000)
    write_ply(Path("ribs.ply"), points, normals=-on_ball(100_000) if with_normals else None)
    mesh = meshed("ribs.ply")
    assert mesh.is_watertight and mesh.volume > 0 and 0.9 < open_scans.share_of_ribs(mesh) < 1.05


@pytest.mark.slow
def test_noise_of_three_percent_is_averaged_away():
    ring = trimesh.creation.torus(1, 0.4, 96, 48)
    points = trimesh.sample.sample_surface(ring, 20_000, seed=3)[0]
    np.save("ring.npy", np.random.default_rng(3).normal(points, 0.03 * 2.8))
    mesh = meshed("ring.npy")
    assert (mesh.is_watertight, mesh.euler_number) == (True, 0)
    assert error(mesh, ring, 2000) < 0.6  # The points are 2.4 % off.


@pytest.mark.slow
@pytest.mark.parametrize(("name", "poisson"), [("room_scan1", 0.151), ("samp11-utm-ground", 0.070)])
def test_real_scans_are_as_near_as_poisson_and_little_is_invented(real_data, name, poisson):
    points = np.unique(read_geometry(real_data / f"scans/open/{name}.pcd").points, axis=0)
    left_out, given = np.split(np.random.default_rng(0).permutation(points), [len(points) // 10])
    np.save("scan.npy", given)
    call(deepsdf, "predict", "--spec", "single", "--input", "scan.npy", "--output", "mesh.ply")
    distance, invented = open_scans.error_and_invented(read_mesh(Path("mesh.ply")), given, left_out)
    assert distance < poisson and invented < 0.03
    assert not next(csv.DictReader(Path("fits.csv").read_text().splitlines()))["warning"]


@pytest.mark.parametrize("seed", range(3))
def test_what_stands_on_a_plane_is_found_at_any_tilt(seed):
    ball = 0.25 * on_ball(2000, seed) + [0.2, 0, 0.25]
    table = np.random.default_rng(seed).normal(hills(6000) * [0.7, 0.7, 0], 0.001)
    points = np.vstack([ball, table])
    above = above_support(points @ Rotation.random(random_state=seed).as_matrix())
    assert above[points[:, 2] > 0.015].all() and above[2000:].mean() < 0.002
    assert above_support(on_ball(2000, seed)) is None


@pytest.mark.parametrize("count", [600, 20_000])
@pytest.mark.parametrize(
    "shape",
    [
        trimesh.creation.torus(0.85, 0.13),
        trimesh.creation.box([1.3, 1.3, 0.5]),
        trimesh.creation.cone(0.9, 0.8),
        trimesh.creation.cylinder(0.8, 0.6),
    ],
    ids=["ring", "box", "cone", "cylinder"],
)
def test_a_flat_side_of_an_object_is_no_table(shape, count):
    assert above_support(trimesh.sample.sample_surface(shape, count, seed=0)[0]) is None
