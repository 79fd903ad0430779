import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from recipes import splats
from recipes.models.cameras import Camera
from recipes.models.radiance.rendering import Scene
from recipes.models.splats.model import Splats, balls
from recipes.models.splats.original import Original, OriginalSpec

SCENE = Scene(1, 9, [0] * 3, [1] * 3, False, [8, 8], [8, 8])


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 60), st.integers(1, 90))
def test_a_round_prunes_the_faint_splits_by_gradient_and_keeps_each_ones_moments(count, target):
    random, numbers = torch.Generator().manual_seed(count), torch.arange(count).float()
    opacities = torch.where(numbers % 5 == 4, 1e-3, 0.5 + numbers / 200)
    model = Splats(SCENE, balls(torch.zeros(count, 3), torch.ones(count), torch.ones(count, 3), opacities, 1))
    optimizer = torch.optim.Adam([{"params": [x]} for x in model.parameters()], lr=0)
    gradients = 1 + torch.rand(count, generator=random)
    for x in model.parameters():
        x.grad = numbers.expand_as(x).clone()
    optimizer.step()
    model.colors.data[0] = numbers
    model.screen_gradients.copy_(gradients)

    splats.densify(model, optimizer, target)
    parents = model.colors[0].detach()
    copies = torch.bincount(parents.long(), minlength=count)
    assert 1 <= len(model) <= target and not copies[4::5].any()
    assert [group["params"][0] for group in optimizer.param_groups] == list(model.parameters())
    for x in model.parameters():
        torch.testing.assert_close(optimizer.state[x]["exp_avg"], 0.1 * parents.expand_as(x))
    if (copies == 2).any() and (copies == 1).any():
        assert gradients[copies == 2].min() > gradients[copies == 1].max()
    torch.testing.assert_close(model.positions.sum(dim=1), torch.zeros(3))  # Halves lie on both sides of their parent.


def test_the_papers_rule_clones_the_small_splits_the_large_prunes_and_resets():
    cameras = [Camera(np.eye(3, 4) + np.outer([x, 0, 9], [0, 0, 0, 1]), 20, 10, 9, 9, 10, 5) for x in (-10, 10)]
    original = Original(OriginalSpec(grow_from=0, reset_every=2), cameras, 100, 0, is_white=False)
    sizes = torch.tensor([0.05, 0.5, 0.05, 0.05, 2.0])  # Small, large, calm, faint and huge, in an extent of 11.
    opacities = torch.tensor([0.5, 0.5, 0.5, 0.004, 0.5])
    model = Splats(SCENE, balls(torch.tensor([[10.0, 0, 0]] * 5), sizes, torch.ones(5, 3), opacities, 0))
    optimizer = torch.optim.Adam(model.parameters(), lr=0)
    for x in model.parameters():
        x.grad = torch.ones_like(x)
    optimizer.step()
    model.colors.data[0] = torch.arange(5)
    for _ in range(2):  # In half images of 10 and 5 pixels, these are 2.2e-4, 2.5e-4 and 1.5e-4.
        original.record(model, cameras[1], 1e-6 * torch.tensor([[22.0, 0, 0, 0, 0], [0, 50, 30, 0, 0]]))
    original.record(model, cameras[0], torch.zeros(2, 5))  # It has none of them in sight.

    original.control(model, optimizer, 1, 1)
    assert model.colors[0].tolist() == [0, 2, 4, 0, 1, 1]
    assert model.scales[1].exp().tolist() == pytest.approx([0.05, 0.05, 2, 0.05, 0.5 / 1.6, 0.5 / 1.6])
    assert (model.positions[1] != 0).tolist() == [False] * 4 + [True] * 2
    assert (optimizer.state[model.colors]["exp_avg"][0] != 0).tolist() == [True] * 3 + [False] * 3
    original.control(model, optimizer, 4, 1)
    assert model.colors[0].tolist() == [0, 2, 0, 1, 1]
    assert model.opacities[0].sigmoid().tolist() == pytest.approx([0.01] * 5)
