"""What is over a limit is refused by a real process that has too little memory to read it."""

import io
import json
import os
import struct
import zipfile
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import trimesh
from pyarrow import feather

from benchmarks.processes import Job
from common.errors import UserError
from common.spec import make_spec, read_settings
from recipes import deepsdf, metasdf, nerf, sceneflow
from recipes.io import mesh_files
from recipes.io.clouds import read_geometry, read_rows
from recipes.io.ply import write_ply
from tests.promises.faults import cap_memory
from tests.recipes.data.test_captures import write_capture, write_colmap
from tests.recipes.data.test_variants import saved
from tests.recipes.io.test_files import BOX, POINTS, box_as

ALIASES = "a0: &a0 [1]\n" + "".join(f"a{k + 1}: &a{k + 1} [{f'*a{k},' * 9}]\n" for k in range(12))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{k + 1}: &a{k + 1} {{<<: [{f'*a{k},' * 9}]}}\n" for k in range(12))
PLY = "ply\nformat binary_little_endian 1.0\nelement vertex {}\nproperty float x\nelement face {}\nend_header\n"


def refused(recipe, *args):
    megabytes = 2000 if "a.feather" in args else 400  # Arrow's threads reserve address space. Its file holds 3,000.
    with Job(recipe.__file__, args, before=partial(cap_memory, megabytes)) as job:
        assert job.wait(60) == [2], job.printed
        assert job.printed.count("error: ") == 1 and "Traceback" not in job.printed
        return job.printed


def padded(name, content, size):
    """A file that is long without taking room on the disk."""
    os.truncate(path := saved(name, content), size)
    return path


def npy_header(*shape):
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), {"descr": "<f8", "fortran_order": False, "shape": shape})
    return file.getvalue()


def archive(name, **members):
    with zipfile.ZipFile(saved(name, ""), "w") as file:
        for key, content in members.items():
            file.writestr(f"{key}.npy", content)


def packed_zeros():
    batch = pyarrow.record_batch({axis: np.zeros(1 << 20, np.float32) for axis in "xyz"})
    feather.write_feather(pyarrow.Table.from_batches([batch] * 256), "a.feather", chunksize=1 << 20)


@pytest.mark.parametrize(
    ("recipe", "name", "text", "told"),
    [
        (deepsdf, "a.yaml", ALIASES, "aliases"),
        (sceneflow, "a.yaml", "arch: HPLFlowNet\n" + MERGES, "aliases"),
        (metasdf, "a.yaml", "decoder: &a {dims: *a}", "32 levels"),
        (deepsdf, "specs.json", '{"NetworkSpecs": ' + "[" * 32 + "]" * 32 + "}", "32 levels"),
        (deepsdf, "specs.json", "[" * 500_000, "nested too deeply"),
        (deepsdf, "specs.json", None, "1 MiB"),
        (nerf, "a.ini", None, "1 MiB"),
    ],
    ids=["aliases", "merges", "cycle", "deep", "deeper", "long json", "long ini"],
)
def test_a_spec_over_a_limit(recipe, name, text, told):
    saved(name, text) if text else padded(name, "", 1 << 30)
    assert told in refused(recipe, "--spec", name)


def test_aliases_within_the_limit_are_read():
    assert read_settings(saved("a.yaml", "a: &a {x: 1}\nb: {<<: *a, y: 2}")) == {"a": {"x": 1}, "b": {"x": 1, "y": 2}}


@pytest.mark.parametrize(
    ("recipe", "key", "most"),
    [
        (deepsdf, "resolution", 1024),
        (deepsdf, "eval_resolution", 1024),
        (metasdf, "resolution", 1024),
        (metasdf, "encoder.voxels", 512),
        (nerf, "resolution", 512),
        (nerf, "grid.resolution", 512),
    ],
)
def test_a_grid_over_its_limit_is_refused_with_the_spec(recipe, key, most):
    with pytest.raises(UserError, match=f"{key} is {most + 1}.*{most}"):
        make_spec(recipe.Spec, {}, [f"{key}={most + 1}"], "spec")


@pytest.mark.many_cases
@pytest.mark.parametrize(
    ("name", "write", "told"),
    [
        ("a.npy", lambda: padded("a.npy", npy_header(40_000_000, 3), 1 << 30), "limit of 5,000,000"),
        ("a.npy", lambda: saved("a.npy", npy_header(5_000_000, 16)), "cut short"),
        ("a.npz", lambda: archive("a.npz", points=npy_header(1 << 20, 1 << 20)), "limit of 2,147,483,648"),
        ("a.bin", lambda: padded("a.bin", "", 1 << 30), "limit of 5,000,000"),
        ("a.ply", lambda: padded("a.ply", PLY.format(5_000_001, 0), 1 << 30), "limit of 5,000,000"),
        ("a.xyz", lambda: saved("a.xyz", "1 2 3\n" * 5_000_001), "limit of 5,000,000"),
        ("a.xyz", lambda: padded("a.xyz", "", 3 << 30), "2 GiB"),
        ("a.feather", packed_zeros, "limit of 5,000,000"),
    ],
)
def test_a_sweep_over_a_limit(name, write, told):
    write()
    np.save("b.npy", POINTS)
    assert told in refused(sceneflow, "predict", "--spec", "label_free", "--input", name, "b.npy")


def test_meshes_over_a_limit():
    padded("data/faces.ply", PLY.format(3, 50_000_001), 1 << 30)
    saved("data/points.off", "OFF\n50000002 1 0\n")
    listing = json.dumps({"accessors": [{"type": "VEC3", "componentType": 5126, "count": 50_000_003}]}).encode()
    saved("data/points.glb", b"glTF" + struct.pack("<3I4s", 2, 20 + len(listing), len(listing), b"JSON") + listing)
    printed = refused(deepsdf, "prepare", "--spec", "fast", "--set", "data=data")
    for count in ("50,000,001 faces", "50,000,002 points", "50,000,003 points"):
        assert f"{count}, over the limit of 50,000,000" in printed


def test_faces_are_counted_in_obj_and_each_time_a_scene_places_them(monkeypatch):
    scene = trimesh.Scene({"box": BOX})
    scene.graph.update("again", geometry="box")
    scene.export("twice.glb")
    monkeypatch.setattr(mesh_files, "MAX_FACES", 12)
    assert len(read_geometry(saved("once.obj", box_as("obj"))).faces) == 12
    for path in (Path("twice.glb"), saved("twice.obj", box_as("obj") * 2)):
        with pytest.raises(UserError, match="24 faces, over the limit of 12"):
            read_geometry(path)


def test_a_cloud_at_the_limit_is_read():
    np.save("a.npy", POINTS)
    np.savez_compressed("a.npz", POINTS)
    np.savetxt("a.xyz", POINTS)
    write_ply(Path("a.ply"), POINTS)
    feather.write_feather(pyarrow.table(dict(zip("xyz", POINTS.T, strict=True))), "a.feather")
    for path in sorted(Path().glob("a.*")):
        np.testing.assert_array_equal(read_rows(path, 4), POINTS)
        with pytest.raises(UserError, match="over the limit of 3"):
            read_rows(path, 3)


def test_splits_over_a_limit():
    saved("data/a.obj", box_as("obj"))
    padded("split.json", "", 1 << 30)
    assert "64 MiB" in refused(deepsdf, "--spec", "fast", "--set", "data=data", "--set", "train_split=split.json")
    archive("data/split.npz", train=npy_header(40_000_000))
    assert "limit of 268,435,456" in refused(metasdf, "--spec", "fast", "--set", "data=data")


@pytest.mark.many_cases
@pytest.mark.parametrize(
    ("name", "start", "told"),
    [
        ("transforms.json", "", "256 MiB"),
        ("train.json", '{"centers"', "256 MiB"),
        ("poses_bounds.npy", npy_header(10_000_000, 17), "limit of 268,435,456"),
        ("sparse/0/points3D.txt", "", "limit of 8,589,934,592"),
    ],
    ids=["transforms", "fovnerf", "llff", "colmap"],
)
def test_cameras_over_a_limit(name, start, told):
    if name.startswith("sparse"):
        write_colmap()
    padded(f"data/{name}", start, 9 << 30)
    assert told in refused(nerf, "prepare", "--spec", "fast", "--set", "data=data")


@pytest.mark.parametrize("scale", [1200, 9000])  # Pillow itself warns of the first and refuses the second.
def test_an_image_over_the_limit(scale):
    write_capture([{}, {}])
    for file in Path("data/images").iterdir():
        content = file.read_bytes()
        header = b"IHDR" + struct.pack(">2I", 12 * scale, 8 * scale) + content[24:29]
        file.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    printed = refused(nerf, "--spec", "fast", "--set", "data=data")
    assert "limit of 134,217,728" in printed and "Warning" not in printed
