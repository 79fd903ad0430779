"""Inputs as editors, spreadsheets and other systems leave them: the right value, or the cause."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from common.errors import UserError
from common.files import visible_files
from common.spec import make_spec, read_settings
from recipes import metasdf
from recipes.data.splits import MeshFolder
from recipes.data.sweeps.datasets import DatasetSpec, list_pairs
from recipes.data.sweeps.pairs import read_pair
from recipes.io.clouds import read_cloud
from recipes.io.meshes import read_mesh
from recipes.legacy import nerf
from tests.colmap import with_pycolmap
from tests.helpers import REFERENCE
from tests.recipes.data.test_captures import capture_of, write_capture, write_colmap
from tests.recipes.io.test_files import BOX, POINTS, box_as, table


def saved(name, content):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def test_yaml_takes_neither_a_class_for_octal_nor_a_folder_for_a_date():
    settings = read_settings(saved("a.yaml", "category: 03001627\nseed: 010\ndata: 2024-05-02"))
    spec = make_spec(metasdf.Spec, settings, ["batch_size=012"], "a.yaml")
    assert (spec.category, spec.seed, spec.data.name, spec.batch_size) == ("03001627", 10, "2024-05-02", 12)


def test_an_originals_config_may_have_quotes_and_be_utf16():
    text = '\ufeffMODEL = "NeRF"\r\nskips = "[2, 3]"\r\nlr = 1e-4 ; größe\r\n'
    settings = nerf.read_spec(saved("A.INI", text))
    assert (settings["nerf"]["skips"], settings["lr"]["initial"]) == ([2, 3], 0.0001)
    assert nerf.read_spec(saved("b.ini", text[1:].encode("utf-16"))) == settings


@pytest.mark.parametrize(
    "text",
    [
        table(" ", "x y z\n", row="{} 255 0 9"),
        table(" ", "# x y z in mm\n"),
        table(" ", "# columns: x y z\n"),
        table(" ", "4 3\n"),
        table(",", "id,x,y,z\n,mm,mm,mm\n", row="7,{}"),
        table(",", "ID,east,north,up\n", row="7,{}"),
        table(";", decimal=",").replace("-", "−"),
        "\tx\ty\tz\n" + "".join(f"{2 * k}\t{x}\t{y}\t{z}\n" for k, (x, y, z) in enumerate(POINTS)),
        "".join(f"{k + 1},{x},{y},{z}\n" for k, (x, y, z) in enumerate(POINTS)),
        "Point,Easting,Northing,Height\n" + "".join(f"{k},{x},{y},{z}\n" for k, (x, y, z) in enumerate(POINTS)),
        table(" ", "Scan of my room\n", row="{} 7"),
    ],
)
def test_the_right_columns_of_a_text_cloud_are_taken(text):
    np.testing.assert_array_equal(read_cloud(saved("a.txt", text)).points, POINTS)


@pytest.mark.parametrize(
    ("text", "told"),
    [
        (table(",", "x,y,z\nn/a,2,3\n"), "'n/a', which is not"),
        (table(",", ",2,3\n"), "the row ',2,3'"),
        (table(",", "#DIV/0!,2,3\n"), "#DIV/0!"),
        (table("\t", "\t2.5\t3\n"), "'2.5 3'"),
        (table(",", row="{},1") + "\n?,1,2,3", "last row"),
        (table(",", "id,x,y,z\n", row="7,{}") + "\nTotal,1,2,3", "Total"),
        (table(",", "0,1,2\n"), "column numbers"),
        (table(",", ",0,1,2\n", row="7,{}"), "column numbers"),
        (table(";") + "\n2,500;1;1", "thousands"),
        (table(",", "time,east,north,up\n", row="0.5,{}"), "where x, y and z are"),
        (table(" ", "t pos_x pos_y pos_z\n", row="0.5 {}"), "where x, y and z are"),
    ],
)
def test_a_doubtful_row_is_neither_dropped_nor_guessed(text, told):
    with pytest.raises(UserError, match=told):
        read_cloud(saved("a.csv", text))


@pytest.mark.parametrize("kind", ["obj", "off", "stl_ascii", "ply_ascii"])
@pytest.mark.parametrize(
    "change", [(b" ", b"\t"), (b"\n", b"\n  "), (b"\n", b"\r"), (b"\n", b"\r\r\n"), (b".", b","), (b"\n", b" # \\\n")]
)
def test_the_layout_of_a_text_mesh_does_not_matter(kind, change):
    mesh = read_mesh(saved(f"a.{kind[:3]}", box_as(kind).replace(*change)))
    np.testing.assert_array_equal(mesh.triangles, BOX.triangles)


@pytest.mark.parametrize(("kind", "word"), [("ply", b"comment"), ("ply_ascii", b"comment"), ("stl_ascii", b"solid")])
def test_a_comment_or_name_in_a_mesh_may_say_anything(kind, word):
    content = box_as(kind).replace(word, word + " vertex größe ".encode("cp1252"), 1)
    np.testing.assert_array_equal(read_mesh(saved(f"a.{kind[:3]}", content)).triangles, BOX.triangles)


def test_an_obj_keeps_indented_vertices_and_counts_back_from_each_face():
    text = "".join(f"v 0 0 {z}\n v 1 0 {z}\nv 0 1 \\\n  {z}\nf -3 -2 -1\n" for z in (0, 5))
    assert read_mesh(saved("a.obj", text)).triangles.tolist() == [[[0, 0, z], [1, 0, z], [0, 1, z]] for z in (0, 5)]


def test_a_word_among_a_meshs_numbers_is_told():
    with pytest.raises(UserError, match=r"not a plain number|to float: .1\.234\.5"):
        read_mesh(saved("a.obj", "v 0 0 0\nv 1,234.5 0 0\nv 0 1 0\nf 1 2 3"))


def test_what_macos_adds_is_passed_over_and_its_accents_are_matched():
    for name in ("Cafe\u0301 1.OBJ", "._Cafe\u0301 1.OBJ", ".DS_Store", "__MACOSX/b.obj"):
        saved(f"data/{name}", "x")
    assert visible_files(Path("data"), (".obj",)) == [Path("data/Cafe\u0301 1.OBJ")]
    assert MeshFolder(Path("data")).find("set/class/café 1") == Path("data/Cafe\u0301 1.OBJ")


def test_labels_and_normals_are_found_in_any_letter_case():
    for name, rows in (("PC1", POINTS), ("PC2", POINTS), ("Flow", POINTS + 1)):
        np.save(name, rows)
    np.testing.assert_array_equal(read_pair((Path("PC1.npy"), Path("PC2.npy"))).flow, POINTS + 1)
    np.savez("a.npz", Points=POINTS, Normals=np.eye(3)[[0, 1, 2, 0]])
    np.testing.assert_array_equal(read_cloud(Path("a.npz")).normals, np.eye(3)[[0, 1, 2, 0]])


def test_a_listed_segment_that_is_absent_is_told(caplog):
    saved("ImageSets/train.txt", "\ufeffD:\\raw\\a.tfrecord\r\n\r\nlost.tfrecord\r\n")
    file = saved("scene_flow_data_npz/a/0.npz", "x")
    assert list_pairs("waymo", Path(), "train", DatasetSpec()) == [file]
    assert "left out: lost" in caplog.text


def test_colmaps_text_may_be_saved_by_any_editor_and_name_photos_with_spaces():
    (expected,) = capture_of(write_colmap()).train
    for file in Path("data/sparse/0").iterdir():
        saved(file, "\ufeff" + file.read_text().replace("00.png", "é 0.png").replace("\n", "\r\n"))
    Path("data/images/00.png").rename("data/images/é 0.png")
    Path("data/sparse").rename("data/Sparse")
    (view,) = capture_of("data").train
    assert (view.image.name, view.camera.intrinsics, view.depths) == (
        "é 0.png",
        expected.camera.intrinsics,
        expected.depths,
    )


@pytest.mark.parametrize("name", ["cameras.bin", "images.bin", "points3D.bin", "points3D.txt"])
def test_a_colmap_model_that_is_cut_short_is_refused(name):
    write_colmap()
    if name.endswith(".bin"):
        with_pycolmap("pycolmap.Reconstruction('data/sparse/0').write_binary('data/sparse/0')")
    file = Path("data/sparse/0", name)
    file.write_bytes(file.read_bytes()[:-24])
    with pytest.raises(UserError, match="cut short"):
        capture_of("data")


def test_fovnerfs_cameras_are_not_passed_over_in_utf16_or_when_lost():
    shutil.copytree(REFERENCE / "nerf" / "fov", "data")
    content = Path("data/train.json").read_text()
    saved("data/train.json", content.encode("utf-16"))
    positions = np.abs([view.camera.position for view in capture_of("data").train])
    np.testing.assert_array_equal(positions, np.abs(json.loads(content)["centers"]))
    saved("data/train.json", "")
    with pytest.raises(UserError, match=r"train\.json: the file is empty"):
        capture_of("data")


def test_llffs_photos_are_found_in_any_letter_case_among_hidden_files():
    shutil.copytree(REFERENCE / "nerf" / "llff" / "data", "data")
    Path("data/images").rename("data/Images")
    Image.new("RGB", (1, 1)).save("data/Images/._000.png")
    assert [x.name for x in capture_of("data", holdout_every=None).train] == [f"{k:03}.png" for k in range(10)]


def test_an_angle_in_degrees_is_not_taken_for_radians():
    with pytest.raises(UserError, match="camera_angle_x is 40, and must be in radians"):
        capture_of(write_capture(top={"camera_angle_x": 40}))
