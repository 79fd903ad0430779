import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from recipes.models.flow import label_free
from recipes.models.flow.alignment import Registration
from recipes.models.flow.motions import homogeneous, transform
from recipes.models.flow.objects import LabelFreeSpec
from recipes.models.flow.rigid import icp_flow
from recipes.synthetic.toy_streets import toy_street


@pytest.fixture(scope="module")
def street():
    return toy_street(11, beams=32, columns=700, length=24, ground=True)


def test_icp_finds_the_sensors_motion_despite_traffic_and_the_rings_on_the_ground(street):
    errors = np.linalg.norm(icp_flow(street.source, street.target) - street.flow, axis=1)
    assert street.moving.mean() > 0.05 and errors[~street.moving].mean() < 0.02


def test_the_solver_finds_what_moves_and_leaves_the_rest(street):
    errors = np.linalg.norm(label_free.solve(street.source, street.target, LabelFreeSpec()) - street.flow, axis=1)
    assert errors[street.moving].mean() < 0.15 and errors[~street.moving].mean() < 0.02


@given(st.integers(1, 30), st.integers(1, 30), st.sampled_from([0.0, 0.5, 5.0, 500.0]))
def test_any_cloud_however_small_or_flat_gets_a_finite_flow(num_source, num_target, spread):
    random = np.random.default_rng(num_source)
    source, target = (spread * random.random((count, 3), np.float32) for count in (num_source, num_target))
    flow = label_free.solve(source, target, LabelFreeSpec(steps=2))
    assert flow.shape == source.shape and np.isfinite(flow).all()


def test_the_loss_is_the_robust_chamfer_distance_over_all_pairs():
    moved, target = torch.rand(50, 3, generator=torch.Generator().manual_seed(0)).split([20, 30])
    gaps = ((moved[:, None] - target) * torch.tensor([1, 0.5, 1])).norm(dim=2)
    costs = 0.3 * torch.tanh((gaps**2 + 0.02**2).sqrt() / 0.3)
    expected = costs.amin(dim=0).sum() + costs.amin(dim=1).sum()
    torch.testing.assert_close(label_free.chamfer_costs(moved, target, 0.3).sum(), expected)


@pytest.mark.parametrize(("degrees", "ahead"), [(-9, 1), (8, 3), (0, 4)])
def test_the_sensors_motion_is_found_in_a_sharp_turn_and_on_a_motorway(street, degrees, ahead):
    further = homogeneous(Rotation.from_euler("y", degrees, degrees=True).as_matrix(), [0, 0, -ahead])
    found = Registration.between(street.source, transform(street.target, further), True, None)
    errors = np.linalg.norm(street.source + found.rigid - transform(street.source + street.flow, further), axis=1)
    assert errors[~street.moving].mean() < 0.01
