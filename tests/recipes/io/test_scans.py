"""PCD, LAS, LAZ and E57 clouds, and the rows that scanners write for beams without a return."""

import sys
from pathlib import Path

import laspy
import numpy as np
import pytest
import trimesh
from pypcd4 import Encoding, PointCloud

from common.errors import UserError
from recipes.io.clouds import read_cloud, read_rows
from tests.recipes.io.reader_helpers import CLOUD, INPUTS, MAP_OFFSET, lines, saved

PCD = "# größe\nVERSION .5\nFIELDS rgb x y z\nSIZE 4 4 4 4\nTYPE U F F F\nWIDTH {0}\nPOINTS {0}\nDATA ascii\n"


def write(name, points=CLOUD):
    if name.endswith(".pcd"):
        PointCloud.from_points(points, [*"xyz"], [np.float64] * 3).save(name, Encoding(name[:-4]))
    elif name.endswith(".e57"):
        with pytest.importorskip("pye57").E57(name, "w") as file:
            file.write_scan_raw(columns_of(points - points[0]), translation=points[0])
    else:
        cloud = laspy.create(point_format=6)
        cloud.header.offsets, cloud.header.scales = points[0].round(), np.full(3, 1e-3)
        cloud.x, cloud.y, cloud.z = points.T
        cloud.write(name)
    return Path(name)


def columns_of(points):
    return {f"cartesian{axis}": column.copy() for axis, column in zip("XYZ", points.T, strict=True)}


NAMES = ["ascii.pcd", "binary.pcd", "binary_compressed.pcd", "a.las", "a.laz", "a.e57"]


@pytest.mark.parametrize("name", NAMES)
def test_map_coordinates_keep_their_millimetres(name):
    path = write(name, CLOUD + MAP_OFFSET).rename(name.upper())
    for points in (read_cloud(path).points, read_rows(path, 40)):
        np.testing.assert_allclose(points - MAP_OFFSET, CLOUD, atol=1e-6)
    with pytest.raises(UserError, match="40 points, over the limit of 39"):
        read_rows(path, 39)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("share", [0.05, 0.5, 0.9])
def test_a_scan_that_is_cut_short_is_refused(name, share):
    content = write(name).read_bytes()
    with pytest.raises(UserError, match=name):
        read_cloud(saved(name, content[: int(share * len(content))]))


def test_an_old_pcd_from_windows_with_holes(caplog):
    text = PCD.format(41) + "7\tnan\tnan\tnan\n" + lines(CLOUD + MAP_OFFSET, "  ", "4.2108e+06 ")
    path = saved("a.pcd", "\ufeff" + text.replace("\n", " \r\n"))
    np.testing.assert_array_equal(read_cloud(path).points, CLOUD + MAP_OFFSET)
    assert "1 of its 41 rows" in caplog.text and np.isnan(read_rows(path)[0]).all()


def test_a_pcd_has_normals_and_may_have_one_point():
    normals = np.eye(3)[np.arange(40) % 3]
    fields = ["normal_x", "normal_y", "normal_z", "x", "y", "z"]
    PointCloud.from_points(np.hstack([normals, CLOUD]), fields, [np.float32] * 6).save("a.pcd")
    np.testing.assert_array_equal(read_cloud(Path("a.pcd")).normals, normals)
    assert read_rows(saved("b.pcd", PCD.format(1) + "0 1 2 3")).tolist() == [[1, 2, 3]]


def test_each_scan_of_an_e57_is_placed_by_its_pose():
    invalid = {"cartesianInvalidState": np.int8(np.arange(40) == 3) * 2}
    with pytest.importorskip("pye57").E57("a.e57", "w") as file:
        file.write_scan_raw(columns_of(CLOUD) | invalid)
        quarter_turn = np.array([1, 0, 0, 1]) / 2**0.5
        file.write_scan_raw(
            columns_of(np.vstack([CLOUD, np.zeros((9, 3))])), rotation=quarter_turn, translation=MAP_OFFSET
        )
    expected = np.vstack([np.delete(CLOUD, 3, axis=0), CLOUD[:, [1, 0, 2]] * [-1, 1, 1] + MAP_OFFSET])
    np.testing.assert_allclose(read_cloud(Path("a.e57")).points, expected, atol=1e-6, rtol=0)
    assert len(read_rows(Path("a.e57"))) == 89


def test_without_pye57_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pye57", None)
    with pytest.raises(UserError, match=r"a\.e57.*\[e57\]"):
        read_cloud(saved("a.e57", "ASTM-E57"))


def test_real_scans(real_data):
    assert [len(read_cloud(real_data / "scans" / name).points) for name in ("milk.pcd", "bun000.ply")] == [12575, 40256]


def test_rows_of_zeros_are_left_out_of_a_shape(caplog):
    rows = np.loadtxt(path := saved("a.xyz", (INPUTS / "scan_zeros.xyz").read_bytes()))
    np.testing.assert_array_equal(read_cloud(path).points, rows[rows.any(axis=1)])
    assert "600 of its 1200 rows, such as 0 0 0" in caplog.text


@pytest.mark.parametrize(
    ("shift", "row", "count"), [(0, 0, 9), (20, 0, 1), (20, 0, 5000), (0, -9999, 3), (0, 0.5, 20), (0, np.nan, 2)]
)
def test_other_placeholders_are_left_out_too(shift, row, count):
    np.save("a.npy", np.vstack([np.full((count, 3), row), CLOUD + shift]))
    np.testing.assert_array_equal(read_cloud(Path("a.npy")).points, CLOUD + shift)


@pytest.mark.parametrize("value", [-9999, np.finfo(np.float32).max])
def test_so_are_a_few_among_many_points(value):
    points = np.random.default_rng(0).normal(size=(50_000, 3)).astype(np.float32)
    np.save("a.npy", np.insert(points, [7, 30_000], value, axis=0))
    np.testing.assert_array_equal(read_cloud(Path("a.npy")).points, points)


def test_a_real_point_at_the_origin_stays(caplog):
    box = trimesh.creation.box(bounds=[[0, 0, 0], [1, 2, 3]])
    for points in (box.vertices, box.triangles.reshape(-1, 3), np.vstack([CLOUD, [0, 0, 0]]), np.tile(CLOUD, (9, 1))):
        np.save("a.npy", points)
        np.testing.assert_array_equal(read_cloud(Path("a.npy")).points, points)
    assert not caplog.text
