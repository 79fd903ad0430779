"""GLB files as optimisers write them, and Draco."""

import json
import struct
import sys

import numpy as np
import pytest
import trimesh

from common.errors import UserError
from recipes.io.clouds import read_cloud, read_rows
from recipes.io.meshes import read_mesh
from tests.recipes.io.reader_helpers import CLOUD, INPUTS, saved

SQUARE = np.float32([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]])
FLOATS = {"bufferView": 0, "componentType": 5126, "count": 4, "type": "VEC3"}


def glb(arrays, accessors=(FLOATS,), part=(), mesh=(), node=(), **more):
    """One primitive, by default a fan, with a buffer view for each array."""
    views, body = [], b""
    for array in arrays:
        views.append({"buffer": 0, "byteOffset": len(body), "byteLength": array.nbytes})
        body += array.tobytes() + bytes(-array.nbytes % 4)
    listing = {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0} | dict(node)],
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0}, "mode": 6} | dict(part)]} | dict(mesh)],
        "accessors": accessors,
        "bufferViews": views,
        "buffers": [{"byteLength": len(body)}],
    }
    text = json.dumps(listing | more).encode()
    text += b" " * (-len(text) % 4)
    head = struct.pack("<4s3I4s", b"glTF", 2, 28 + len(text) + len(body), len(text), b"JSON")
    return saved("a.glb", head + text + struct.pack("<I4s", len(body), b"BIN") + body)


def test_a_quantised_table_has_its_legs_at_the_corners():
    mesh = read_mesh(INPUTS / "table_quantized.glb")
    np.testing.assert_allclose(mesh.bounds, [[-1, 0, -0.5], [1, 0.8, 0.5]], atol=1e-4)
    assert mesh.volume == pytest.approx(2 * 0.1 + 4 * 0.7 * 0.01, abs=1e-4)


@pytest.mark.parametrize(("kind", "dtype"), [(5120, "i1"), (5121, "u1"), (5122, "<i2"), (5123, "<u2")])
@pytest.mark.parametrize("normalized", [True, False])
def test_integers_stand_for_fractions_only_if_normalised(kind, dtype, normalized):
    most = np.iinfo(dtype).max
    path = glb([SQUARE.astype(dtype) * most], [FLOATS | {"componentType": kind, "normalized": normalized}])
    np.testing.assert_array_equal(read_mesh(path).vertices, SQUARE * (1 if normalized else most))


@pytest.mark.parametrize(("mode", "order"), [(4, [0, 1, 2, 0, 2, 3]), (5, [0, 1, 3, 2]), (6, [0, 1, 2, 3])])
def test_lists_strips_and_fans_give_one_square(mode, order):
    indices = {"bufferView": 1, "componentType": 5121, "count": len(order), "type": "SCALAR"}
    for mesh in (
        read_mesh(glb([SQUARE, np.uint8(order)], [FLOATS, indices], {"mode": mode, "indices": 1})),
        read_mesh(glb([SQUARE[order]], [FLOATS | {"count": len(order)}], {"mode": mode})),
    ):
        assert mesh.area == 1 and (mesh.face_normals == [0, 0, 1]).all()


@pytest.mark.parametrize("over_zeros", [False, True])
def test_a_sparse_accessor_replaces_its_rows(over_zeros):
    sparse = {"count": 3, "indices": {"bufferView": 1, "componentType": 5121}, "values": {"bufferView": 2}}
    accessor = {key: value for key, value in FLOATS.items() if not (over_zeros and key == "bufferView")}
    path = glb([SQUARE, np.uint8([1, 2, 3]), 2 * SQUARE[1:]], [accessor | {"sparse": sparse}])
    np.testing.assert_array_equal(read_mesh(path).vertices, 2 * SQUARE)


def test_morph_weights_count_and_a_camera_hides_nothing():
    camera = {"type": "perspective", "perspective": {"yfov": 1, "znear": 1, "aspectRatio": 1}}
    node = {"camera": 0, "translation": [0, 0, 5]}
    path = glb([SQUARE], part={"targets": [{"POSITION": 0}]}, mesh={"weights": [0.5]}, node=node, cameras=[camera])
    np.testing.assert_array_equal(read_mesh(path).vertices, 1.5 * SQUARE + [0, 0, 5])


def test_an_extension_that_changes_geometry_is_refused_by_name():
    assert read_mesh(glb([SQUARE], extensionsRequired=["KHR_texture_basisu"])).area == 1
    with pytest.raises(UserError, match=r"a\.glb.*EXT_meshopt_compression"):
        read_mesh(glb([SQUARE], extensionsRequired=["EXT_meshopt_compression"]))
    with pytest.raises(UserError, match="EXT_mesh_gpu_instancing"):
        read_mesh(glb([SQUARE], node={"extensions": {"EXT_mesh_gpu_instancing": {}}}))
    with pytest.raises(UserError, match=r"another file, b\.bin"):
        read_mesh(glb([SQUARE], buffers=[{"uri": "b.bin"}]))


def test_draco_is_read_inside_glb_and_alone():
    draco = pytest.importorskip("DracoPy")
    mesh = read_mesh(INPUTS / "draco.glb")
    assert len(mesh.faces) == 320
    np.testing.assert_allclose(mesh.bounds, [[-1, -0.6, -0.4], [1, 0.6, 0.4]], atol=1e-3)
    box = trimesh.creation.box([1, 2, 3])
    content = draco.encode(box.vertices, box.faces)
    assert read_mesh(saved("a.DRC", content)).volume == pytest.approx(6, abs=0.01)
    with pytest.raises(UserError, match=r"cut\.drc.*Draco"):
        read_mesh(saved("cut.drc", content[:30]))
    path = saved("b.drc", draco.encode(CLOUD, preserve_order=True))
    np.testing.assert_allclose([read_cloud(path).points, read_rows(path)], [CLOUD, CLOUD], atol=1e-3)


def test_without_dracopy_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "DracoPy", None)
    with pytest.raises(UserError, match=r"draco\.glb is compressed with Draco.*\[draco\]"):
        read_mesh(INPUTS / "draco.glb")
