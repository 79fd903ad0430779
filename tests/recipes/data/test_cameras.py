import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from recipes.data.photos import colmap
from recipes.data.photos.transforms import read_cameras, write_transforms
from recipes.data.photos.views import Capture, View
from recipes.models.cameras import Camera, Cameras
from recipes.models.lenses import Lens
from recipes.models.radiance.rendering import Scene
from recipes.outputs.fusion import fuse
from recipes.outputs.images import Render
from recipes.outputs.tours import fly_through, read_tour, tour_note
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


COEFFICIENTS = {"k": -0.1, "k0": 0.04, "k1": -0.08, "k2": 0.02, "k3": 0.01, "k4": -0.004, "k5": 0.003, "k6": 0.002}
COEFFICIENTS |= {"p0": 0.006, "p1": 0.01, "p2": -0.007, "sx1": 0.008, "sy1": -0.005}
COEFFICIENTS |= {"s0": 0.004, "s1": -0.003, "s2": 0.007, "s3": 0.002, "omega": 0.9, "alpha": 0.6, "beta": 1.2}
COEFFICIENTS |= {"f": 11, "fx": 11, "fy": 12, "cx": 6.3, "cy": 4.2, "w": 12, "h": 9}


@pytest.fixture(scope="module")
def colmaps_models():
    """By name, the parameters of every model that COLMAP has."""
    names = "{name: pycolmap.Camera.create_from_model_id(1, x, 9.0, 12, 9).params_info for name, x in"
    found = with_pycolmap(f"{names} pycolmap.CameraModelId.__members__.items() if name != 'INVALID'}}")
    return {model: {x.strip(): COEFFICIENTS[x.strip()] for x in names.split(",")} for model, names in found.items()}


def camera_of(model, params):
    pose = np.vstack([TILTED * [1, -1, -1, 1], [0, 0, 0, 1]])
    return colmap._camera({"model": model, "params": params, "width": 12, "height": 9, "camera_to_world": pose})


def test_rays_of_every_model_of_colmap_go_where_it_projects_them(colmaps_models):
    cases = {}
    for model, params in colmaps_models.items():
        rays = rays_of(camera := camera_of(model, params))
        pixels, depths = camera.project(rays.at(torch.full((108, 1), 2.5))[:, 0])
        assert pixels.tolist() == list(range(108)), model
        np.testing.assert_allclose(depths, 2.5, rtol=1e-5)
        cases[model] = [[*params.values()], (rays.directions.double().numpy() @ TILTED[:, :3] * [1, -1, -1]).tolist()]
    theirs = "pycolmap.Camera(model=model, width=12, height=9, params=params).img_from_cam(np.array(directions))"
    seen = with_pycolmap(f"{{model: {theirs}.tolist() for model, (params, directions) in cases.items()}}", cases=cases)
    assert len(seen) >= 18
    for model, pixels in seen.items():
        expected = np.stack(np.divmod(np.arange(108), 12)[::-1], axis=1) + 0.5
        np.testing.assert_allclose(pixels, expected, atol=1e-3, err_msg=model)


def test_cameras_of_all_models_at_once_and_from_our_own_file_have_the_same_rays(colmaps_models):
    cameras = [camera_of(*pair) for pair in colmaps_models.items()]
    views, pixels = torch.cartesian_prod(torch.arange(len(cameras)), torch.arange(108)).T
    expected = torch.cat([rays_of(camera).directions for camera in cameras])
    torch.testing.assert_close(Cameras(cameras, 0.5).rays(views, pixels).directions, expected)
    capture = Capture([View(str(k), camera, Path(f"{k}.png")) for k, camera in enumerate(cameras)])
    write_transforms(Path("cameras.json"), capture, Path())
    for read in (
        [x for _, x in read_cameras(Path("cameras.json"), (1, 1))],
        read_tour(json.loads(json.dumps(tour_note(cameras, np.ones(len(cameras))))))[0],
    ):
        torch.testing.assert_close(torch.cat([rays_of(camera).directions for camera in read]), expected)


def test_a_turned_mirrored_or_reduced_camera_has_the_rays_of_its_image():
    lens = Lens(radial=(0.1, 0.02), tangential=(0.01, -0.02), prism=(0.01, 0.02, -0.03, 0.04))
    camera = Camera(TILTED, 7, 4, 11, 12, 3.3, 2.2, lens)
    directions = rays_of(camera).directions.view(4, 7, 3)
    torch.testing.assert_close(rays_of(camera.turned()).directions.view(7, 4, 3), directions.rot90())
    torch.testing.assert_close(rays_of(camera.mirrored()).directions.view(4, 7, 3), directions.flip(1))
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

    renders = []
    for position in np.random.default_rng(0).normal(size=(20, 3)):
        rays = rays_of(camera := looking_at_the_origin(3 * position / np.linalg.norm(position)))
        along, speed = (rays.origins * rays.directions).sum(dim=1), rays.directions.square().sum(dim=1)
        depth = ((-along - (along**2 - speed * (9 - 0.7**2)).sqrt()) / speed).nan_to_num(0)
        renders.append(Render(camera, (0.5 + rays.at(depth[:, None]) / 2).view(48, 48, 3), depth.view(48, 48)))
    vertices, faces, colors = fuse(renders, Scene(1, 5, [0.1, 0, 0], [1, 0.9, 0.8], True, [48, 48], []), 48)
    mesh = Trimesh(vertices, faces, process=False)
    assert mesh.is_watertight and mesh.volume == pytest.approx(4 / 3 * np.pi * 0.7**3, rel=0.08)
    assert np.abs(np.linalg.norm(vertices, axis=1) - 0.7).max() < 0.05
    assert np.abs(colors / 255 - (0.5 + vertices / 2)).mean() < 0.02
