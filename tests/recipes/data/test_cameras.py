import itertools
import math

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from recipes.data.photos.cameras import Camera, Cameras
from recipes.data.photos.flight import fly_through
from recipes.models.radiance.rendering import Scene
from recipes.outputs.fusion import fuse
from recipes.outputs.images import Shot
from tests.colmap import with_pycolmap

LEVEL = np.eye(4)[:3]
TILTED = np.column_stack([Rotation.from_rotvec([0.3, -0.8, 0.5]).as_matrix(), [1, 2, 3]])


def rays_of(camera, center=0.5):
    pixels = torch.arange(camera.width * camera.height)
    return Cameras([camera], center).rays(0 * pixels, pixels)


def looking_at_the_origin(position, side=48):
    back = position / np.linalg.norm(position)
    right = np.cross([0, 0, 1], back) / np.linalg.norm(np.cross([0, 0, 1], back))
    return Camera(
        np.column_stack([right, np.cross(back, right), back, position]), side, side, 60, 60, side / 2, side / 2
    )


@pytest.mark.parametrize(("center", "first"), [(0.5, [-0.15, 0.025, -1]), (0.0, [-0.2, 0.05, -1])])
def test_the_first_pixel_is_up_and_left_of_a_camera_that_looks_along_minus_z(center, first):
    rays = rays_of(Camera(LEVEL, 4, 2, 10, 20, 2, 1), center)
    assert rays.directions[0].tolist() == pytest.approx(first)
    assert (rays.directions[5] - rays.directions[0]).tolist() == pytest.approx([0.1, -0.05, 0])


@pytest.mark.parametrize("model", ["OPENCV", "OPENCV_FISHEYE"])
def test_rays_through_a_distorting_lens_go_where_colmap_projects_them(model):
    fisheye, cases = model == "OPENCV_FISHEYE", []
    for k1, k2, *rest in itertools.product([-0.2, 0, 0.3], [-0.05, 0.05], [-0.01, 0.01], [-0.01, 0.01]):
        radial, tangential = ((k1, k2, *rest), (0, 0)) if fisheye else ((k1, k2, 0, 0), tuple(rest))
        camera = Camera(TILTED, 12, 9, 11, 12, 6.3, 4.2, radial, tangential, fisheye)
        rays = rays_of(camera)
        pixels, depths = camera.project(rays.at(torch.full((108, 1), 2.5))[:, 0])
        assert pixels.tolist() == list(range(108))
        np.testing.assert_allclose(depths, 2.5, rtol=1e-5)
        directions = rays.directions.double().numpy() @ TILTED[:, :3] * [1, -1, -1]
        cases.append([[11, 12, 6.3, 4.2, k1, k2, *rest], directions.tolist()])
    theirs = "pycolmap.Camera(model=model, width=12, height=9, params=params).img_from_cam(np.array(directions))"
    for seen in with_pycolmap(f"[{theirs}.tolist() for params, directions in cases]", model=model, cases=cases):
        np.testing.assert_allclose(seen, np.stack(np.divmod(np.arange(108), 12)[::-1], axis=1) + 0.5, atol=1e-3)


def test_a_turned_or_reduced_camera_has_the_rays_of_its_image():
    camera = Camera(TILTED, 7, 4, 11, 12, 3.3, 2.2, (0.1, 0.02, 0, 0), (0.01, -0.02))
    directions = rays_of(camera).directions.view(4, 7, 3)
    torch.testing.assert_close(rays_of(camera.turned()).directions.view(7, 4, 3), directions.rot90())
    torch.testing.assert_close(rays_of(camera.reduced(3)).directions, directions[1, [1, 4]])


def test_the_path_through_an_orbit_in_any_order_is_an_even_orbit():
    angles = np.random.default_rng(0).permutation(40) * 2 * np.pi / 40
    cameras = [looking_at_the_origin(np.array([4 * math.cos(x), 4 * math.sin(x), 2]), side=47) for x in angles]
    path = fly_through(cameras, np.full(40, math.hypot(4, 2)), 60)
    positions = np.stack([camera.position for camera in path])
    steps = np.linalg.norm(positions - np.roll(positions, 1, axis=0), axis=1)
    np.testing.assert_allclose(steps, 2 * np.pi * 4 / 60, rtol=0.1)
    for camera in path:
        np.testing.assert_allclose(
            camera.camera_to_world, looking_at_the_origin(camera.position).camera_to_world, atol=1e-6
        )
    assert (path[0].width, path[0].height) == (48, 48)


def test_fusing_views_of_a_ball_gives_that_ball_closed_outward_and_coloured():
    from trimesh import Trimesh

    shots = []
    for position in np.random.default_rng(0).normal(size=(20, 3)):
        rays = rays_of(camera := looking_at_the_origin(3 * position / np.linalg.norm(position)))
        along, speed = (rays.origins * rays.directions).sum(dim=1), rays.directions.square().sum(dim=1)
        depth = ((-along - (along**2 - speed * (9 - 0.7**2)).sqrt()) / speed).nan_to_num(0)
        shots.append(Shot(camera, (0.5 + rays.at(depth[:, None]) / 2).view(48, 48, 3), depth.view(48, 48)))
    vertices, faces, colors = fuse(shots, Scene(1, 5, [0.1, 0, 0], [1, 0.9, 0.8], True, [48, 48], []), 48)
    mesh = Trimesh(vertices, faces, process=False)
    assert mesh.is_watertight and mesh.volume == pytest.approx(4 / 3 * np.pi * 0.7**3, rel=0.08)
    assert np.abs(np.linalg.norm(vertices, axis=1) - 0.7).max() < 0.05
    assert np.abs(colors / 255 - (0.5 + vertices / 2)).mean() < 0.02
