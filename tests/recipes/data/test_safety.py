"""No list leads out of its folder, and no file runs code."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from common.errors import UserError
from recipes import metasdf
from recipes.data.photos.llff import read_llff
from recipes.data.photos.transforms import read_cameras
from recipes.data.shapes import ifnet
from recipes.data.shapes.prepared import Shape
from recipes.data.splits import read_list, read_split
from recipes.data.sweeps import datasets
from recipes.data.sweeps.pairs import read_pair
from recipes.io.clouds import read_geometry, read_rows
from recipes.io.naming import short_names
from recipes.legacy import deepsdf as their_deepsdf
from recipes.legacy import metasdf as their_metasdf
from recipes.legacy import nerf as their_nerf
from recipes.legacy import sceneflow as their_sceneflow
from recipes.models.metasdf import InnerSpec
from tests.helpers import RunsCode, refusal
from tests.recipes.data.test_captures import POSE
from tests.recipes.data.test_variants import saved

OUTSIDE = ["..", "../a", "a/../../b", "..\\a", " ../a", "C:\\a", "C:a"]
ROOTED = ["/a/b", "\\a\\b", "\\\\a\\b"]


def write_lists(name):
    parts = {part: np.array([name]) for part in ifnet.PARTS}
    np.savez("split.npz", **parts)
    np.savez("cat_splits.npz", chairs=parts)
    saved("demo.lst", f"\ufeff{name}\r\n\r\n")
    return (
        lambda: ifnet.read_parts(Path(), None)[0],
        lambda: ifnet.read_parts(Path(), "chairs")[0],
        lambda: read_list(Path("demo.lst"), "a list"),
    )


@pytest.mark.parametrize("name", OUTSIDE + ROOTED)
def test_no_part_of_a_json_split_leads_outside(name):
    for split in ({name: {"c": ["i"]}}, {"d": {name: ["i"]}}, {"d": {"c": [name]}}):
        with pytest.raises(UserError, match="inside the data folder"):
            read_split(saved("split.json", json.dumps(split)))


@pytest.mark.parametrize("name", OUTSIDE)
def test_no_list_of_fs_sdf_leads_outside(name):
    for read in write_lists(name):
        with pytest.raises(UserError, match="inside the data folder"):
            read()
    assert "inside the data folder" in refusal(metasdf, "predict", "-data_path", ".", "-split_file", "demo.lst")


@pytest.mark.parametrize("name", ROOTED)
def test_a_leading_slash_in_a_list_of_fs_sdf_is_the_data_folder(name):
    assert [read() for read in write_lists(name)] == [["a/b"]] * 3


@pytest.mark.parametrize("kind", [list, tuple, np.array, lambda x: np.array(x, object), lambda x: list(np.array(x))])
def test_pickled_lists_give_their_names_however_they_were_built(kind):
    np.savez("cat_splits.npz", chairs={"train": kind(["/c/é", "/c/22"]), "val": kind([]), "test": kind([b"/c/3"])})
    assert ifnet.read_parts(Path(), "chairs") == [["c/é", "c/22"], [], ["c/3"]]


def test_waymos_list_names_only_its_own_segments():
    saved("outside/0.npz", "x")
    inside = saved("root/scene_flow_data_npz/outside/0.npz", "x")
    for name in ("../../outside", "..\\..\\outside", "/outside", "C:outside"):
        saved("root/ImageSets/train.txt", name)
        assert datasets.list_pairs("waymo", Path("root"), "train", datasets.DatasetSpec()) == [inside]
    for name in ("..", "...tfrecord"):
        saved("root/ImageSets/train.txt", name)
        with pytest.raises(UserError, match="inside the data folder"):
            datasets.list_pairs("waymo", Path("root"), "train", datasets.DatasetSpec())


def test_renders_are_named_inside_their_folder():
    frames = [{"file_path": name, "transform_matrix": POSE} for name in OUTSIDE + ROOTED]
    cameras = read_cameras(saved("path.json", json.dumps({"camera_angle_x": 1, "frames": frames})), (4, 4))
    stems = short_names([name for name, _ in cameras])
    assert {Path("out", f"{stem}.png").resolve().parent for stem in stems} == {Path("out").resolve()}


SHAPE, THEIR_SHAPE = Shape("a", Path()), ifnet.IfNetShape("a", Path(), None, "cloud.npz")
ARRAY_READERS = [
    ("a.npy", read_geometry),
    ("a.npz", read_geometry),
    ("a.npy", read_rows),
    ("a.npz", lambda path: read_pair((path,))),
    ("a.npz", lambda path: datasets.read("lyft", path, datasets.DatasetSpec())),
    ("poses_bounds.npy", lambda path: read_llff(path, 1, False)),
    ("split.npz", lambda _: ifnet.read_parts(Path(), None)),
    ("cat_splits.npz", lambda _: ifnet.read_parts(Path(), "train")),
    ("a/boundary_0.1_samples_sdf.npz", lambda _: THEIR_SHAPE.samples()),
    ("a/cloud.npz", lambda _: THEIR_SHAPE.cloud()),
    ("SdfSamples/a.npz", lambda _: SHAPE.samples()),
    ("NormalizationParameters/a.npz", lambda _: SHAPE.frame()),
    ("Solids/a.npz", lambda _: SHAPE.solid()),
]
CHECKPOINT_READERS = [
    ("ModelParameters/latest.pth", their_deepsdf.read_checkpoint),
    ("a.pth", their_metasdf.read_spec),
    ("a.tar", lambda path: their_metasdf.read_checkpoint(path, InnerSpec())),
    ("a.tar", their_nerf.read_spec),
    ("a.tar", their_nerf.read_checkpoint),
    ("a.pth.tar", their_sceneflow.read_checkpoint),
]


@pytest.mark.parametrize(("name", "read"), ARRAY_READERS)
def test_no_array_runs_code(name, read):
    path, array = saved(name, pickle.dumps(RunsCode())), np.array([RunsCode()])
    with pytest.raises(UserError, match=path.name):
        read(path)
    keys = ("pc1", "pc2", "train", "pos", "offset", "point_cloud" if "cloud" in name else "points")
    np.save(path, array) if path.suffix == ".npy" else np.savez(path, **dict.fromkeys(keys, array))
    with pytest.raises(UserError, match=r"could run code|Object arrays cannot be loaded"):
        read(path)
    assert not Path("ran").exists()


@pytest.mark.parametrize(("name", "read"), CHECKPOINT_READERS)
@pytest.mark.parametrize("zipped", [True, False])
def test_no_checkpoint_runs_code(name, read, zipped):
    torch.save({"epoch": RunsCode()}, path := saved(name, ""), _use_new_zipfile_serialization=zipped)
    with pytest.raises(UserError, match="could run code"):
        read(path)
    assert not Path("ran").exists()
