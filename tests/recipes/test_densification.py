import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from recipes import splats
from recipes.models.radiance.rendering import Scene
from recipes.models.splats.model import Splats, balls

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
