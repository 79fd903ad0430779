import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recipes.models.flow.pillar_grid import Grid
from recipes.models.flow.pillars import PillarFlow, PillarSpec
from recipes.models.flow.shares import flow_in_shares
from tests.matching import matching_pair


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return PillarFlow(PillarSpec(cell=0.25, radius=4, width=8))


def test_a_pillar_votes_for_the_displacement_of_each_pillar_in_its_reach():
    source = np.array([[0.5, 0, 0.5]])
    target = source + np.array([[2, 0, -1], [0, 0, 3], [0, 0, 4], [3, 0, 3]])
    ballots = Grid.of(source, target, 1.0, 3, torch.device("cpu")).ballots.tolist()
    assert sorted((x // 7 - 3, x % 7 - 3) for x in ballots) == [(0, 3), (2, -1)]


def test_where_a_scene_is_and_the_order_of_its_points_tell_the_network_nothing(network):
    pair, shift = matching_pair(0), torch.tensor([-64.0, 8, 32])
    source, target = (torch.from_numpy(x).mul(1024).round() / 1024 for x in (pair.source, pair.target))
    here, there = network([source, source.flip(0) + shift], [target, target.flip(0) + shift], votes=True)
    torch.testing.assert_close(here.logits[here.patches], there.logits[there.patches].flip(0), atol=1e-4, rtol=0)
    assert here.logits.std() > 0.1


@given(st.integers(1, 30), st.integers(1, 30), st.sampled_from([0.0, 0.5, 5.0, 500.0]))
def test_any_cloud_gets_a_finite_flow_and_every_weight_a_finite_gradient(network, num_source, num_target, spread):
    generator = torch.Generator().manual_seed(num_source)
    source, target = (spread * torch.rand(count, 3, generator=generator) for count in (num_source, num_target))
    (votes,) = network([source], [target], votes=True)
    assert votes.flow.shape == source.shape and votes.flow.isfinite().all()
    gradients = torch.autograd.grad(sum(votes.losses(torch.ones_like(source)).values()), list(network.parameters()))
    assert all(x.isfinite().all() for x in gradients)


def test_out_of_memory_a_scene_goes_in_slabs_that_keep_each_points_surroundings():
    def to_nearest(sources, targets):
        if len(sources[0]) > 500:
            raise MemoryError
        return [targets[0][torch.cdist(sources[0], targets[0]).argmin(dim=1)] - sources[0]]

    source = torch.cartesian_prod(torch.arange(100.0), torch.zeros(1), torch.arange(10.0))
    rows, step = torch.arange(1000), torch.tensor([0.25, 0, 0])
    flow = flow_in_shares(to_nearest, source, source + step, (rows[1:], rows), None)
    assert not flow[0].any() and (flow[1:] == step).all()
