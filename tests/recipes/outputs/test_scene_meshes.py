"""A scene's mesh as a GLB file."""

from pathlib import Path

import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

from recipes.data.photos import toy_scene
from recipes.data.photos.cameras import Camera
from recipes.data.photos.placement import up_direction
from recipes.outputs.meshes import write_mesh

TURN = Rotation.from_rotvec([0.9, -2.0, 0.4]).as_matrix()


def cameras_of(longitudes, latitude):
    return [Camera(TURN @ toy_scene._pose(x, latitude)[:3], 8, 8, 8, 8, 4, 4) for x in longitudes]


@pytest.mark.parametrize(("arc", "latitude"), [(3, 0.3), (0.7, 0.6), (0.7, -0.4), (0, 0)])
def test_up_is_found_from_cameras_that_look_down_or_up_and_one_that_lies_on_its_side(arc, latitude):
    cameras = cameras_of(np.linspace(-arc, arc, 20), latitude)
    assert np.degrees(np.arccos(up_direction([*cameras, cameras[3].turned()]) @ TURN[:, 2])) < 3


@pytest.mark.parametrize("offset", [0, 5e6])
def test_a_glb_stands_upright_at_its_size_and_has_linear_colours(offset):
    cone = trimesh.creation.cone(0.5, 2)
    colors = np.tile(np.array([255, 188, 0], np.uint8), (len(cone.vertices), 1))  # 188 is half of the light.
    write_mesh(Path("scene.glb"), cone.vertices @ TURN.T + offset, cone.faces, colors, TURN[:, 2])
    mesh = trimesh.load_scene("scene.glb", process=False).to_mesh()
    np.testing.assert_allclose(mesh.vertices[:, 1] - mesh.vertices[:, 1].min(), cone.vertices[:, 2], atol=1e-5)
    assert mesh.apply_translation(-mesh.vertices[0]).volume == pytest.approx(cone.volume)
    assert np.abs(mesh.visual.vertex_colors - np.array([255, 128, 0, 255])).max() <= 1
