"""Meshes and clouds as people save them."""

from pathlib import Path

import numpy as np
import pytest
import trimesh

from common.errors import UserError
from recipes.io.clouds import read_cloud, read_geometry
from recipes.io.meshes import read_mesh
from recipes.io.ply import write_ply
from tests.helpers import RunsCode

BOX = trimesh.creation.box([1, 2, 3]).apply_translation([5, 0, 0])
POINTS = np.array([[1.5, -2, 3e-3], [4, 5.25, 6], [-7, 8, 9.5], [0, 0.5, 1]])
FORMATS = {"obj": {}, "off": {}, "stl": {}, "stl_ascii": {}, "ply": {}, "ply_ascii": {"encoding": "ascii"}, "glb": {}}


def box_as(kind):
    content = BOX.export(file_type=kind.replace("ply_ascii", "ply"), **FORMATS[kind])
    return content.encode() if isinstance(content, str) else content


def table(separator, header="", decimal=".", row="{}"):
    return header + "\n".join(
        row.format(separator.join(str(x).replace(".", decimal) for x in point)) for point in POINTS
    )


@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_gives_the_mesh(kind):
    content, path = box_as(kind), Path(f"böx 1.{kind[:3].upper()}")
    if kind in ("obj", "off", "stl_ascii", "ply_ascii"):
        content = b"\xef\xbb\xbf" + content.removeprefix(b"# https://github.com/mikedh/trimesh\n").replace(
            b"\n", b"\r\n"
        )
    path.write_bytes(content + b"\n# 5 \xb5m\n" * (kind == "obj"))
    mesh = read_mesh(path)
    assert mesh.volume == pytest.approx(6)
    np.testing.assert_allclose(mesh.bounds, BOX.bounds)


def test_a_scene_is_read_with_its_transforms_and_without_stray_vertices():
    scene = trimesh.Scene()
    stray = trimesh.Trimesh([*BOX.vertices, [99, 99, 99]], BOX.faces, process=False)
    for shift in (0, 10):
        scene.add_geometry(stray, transform=trimesh.transformations.translation_matrix([0, shift, 0]))
    scene.export("scene.glb")
    np.testing.assert_allclose(read_mesh(Path("scene.glb")).bounds, [[4.5, -1, -1.5], [5.5, 11, 1.5]])


@pytest.mark.parametrize("kind", [kind for kind in FORMATS if kind != "obj"])  # OBJ does not say how long it is.
@pytest.mark.parametrize("share", [0, 0.3, 0.92])
def test_a_truncated_mesh_is_refused(kind, share):
    content, path = box_as(kind), Path(f"cut.{kind[:3]}")
    path.write_bytes(content[: int(share * len(content))])
    with pytest.raises(UserError, match=path.name):
        read_geometry(path)


def test_written_meshes_keep_their_precision_far_from_the_origin():
    write_ply(Path("far.ply"), BOX.vertices * 0.001 + 5e6, BOX.faces)
    mesh = trimesh.load_mesh("far.ply", process=False)
    np.testing.assert_array_equal(mesh.vertices, BOX.vertices * 0.001 + 5e6)
    np.testing.assert_array_equal(mesh.faces, BOX.faces)


@pytest.mark.parametrize(
    "text",
    [
        table(" "),
        table("   ", row="  {}  "),
        table("\t", "X\tY\tZ\n"),
        table(",", "\ufeffx,y,z\n"),
        table(", ", "Scan of 2 May 2024\n\n# mm\n"),
        table(";", "Scan;;\nx;y;z\n;;\n", decimal=","),
        table("\t", decimal=","),
        table('","', '"x","y","z"\n', decimal=",", row='"{}"'),
        table(",", ",X (mm),Y (mm),Z (mm)\n", row="7,{}"),
        table(" ", "//X Y Z R G B\n", row="{} 255 0 9"),
        table(" ", "4\n", row="{} 255 0 9\n"),
        table(",", row="{},"),
        table("\t", "id\tlabel\tx\ty\tz\n", row="1\ta b\t{}"),
        table(" ", "Scan 2024 05 02\n"),
    ],
)
def test_text_clouds_read_alike(text):
    Path("cloud.CSV").write_text(text, encoding="utf-8", newline="\r\n")
    cloud = read_cloud(Path("cloud.CSV"))
    np.testing.assert_array_equal(cloud.points, POINTS)
    assert cloud.normals is None


def test_clouds_and_their_normals_come_from_every_format():
    normals = np.eye(3)[[0, 1, 2, 0]]
    write_ply(Path("a.ply"), POINTS, normals=normals)
    np.save("a.npy", np.hstack([POINTS, normals]))
    np.savez("a.npz", points=POINTS, normals=normals, scale=2)
    np.savetxt("a.xyz", np.hstack([POINTS, normals]))
    for path in sorted(Path().glob("a.*")):
        cloud = read_cloud(path)
        np.testing.assert_array_equal(np.hstack([cloud.points, cloud.normals]), np.hstack([POINTS, normals]))
    Path("b.obj").write_text(table(" ", row="v {}"))
    np.testing.assert_array_equal(read_cloud(Path("b.obj")).points, POINTS)


@pytest.mark.parametrize(
    ("name", "content", "told"),
    [
        ("a.xyz", "1 2 3\n4 5 6\n7 8", "has 2 values"),
        ("a.xyz", "1 2 3\n4 nan 6", "number 2"),
        ("a.xyz", "x y z\n", "no line has three numbers"),
        ("a.csv", "1,5,2,5,3,5\n4,2,5,6", "values"),
        ("a.las", "1 2 3", "unknown kind"),
        ("a.obj", "# nothing", "no points"),
        ("a.npy", np.zeros((3, 100)), r"shape \[3, 100\]"),
        ("a.npy", np.zeros((0, 3)), "no points"),
        ("a.npy", np.array([RunsCode()]), "cannot be read"),
    ],
)
def test_a_bad_cloud_is_refused_with_its_cause(name, content, told):
    Path(name).write_text(content) if isinstance(content, str) else np.save(name, content)
    with pytest.raises(UserError, match=f"{name}.*{told}"):
        read_cloud(Path(name))
    assert not Path("ran").exists()
