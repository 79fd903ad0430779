import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from recipes.models.exposure import Exposures

COLORS = 0.1 + 0.5 * torch.rand(6000, 3, generator=torch.Generator().manual_seed(0))
VIEWS = torch.arange(6000) % 3


def fitted(photos, mask=None):
    exposures, rgba = Exposures("abc", "cpu"), torch.nn.functional.pad(photos.clamp(0, 1), (0, 1), value=1)
    exposures.update(exposures.measure(VIEWS, COLORS, rgba, torch.ones(6000) if mask is None else mask))
    return exposures


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.floats(0.5, 2), min_size=3, max_size=3))
def test_gains_are_found_though_bright_pixels_clip(values):
    gains = torch.tensor([values, [1, 1, 1], [1 / x for x in values]])
    exposures = fitted(COLORS * gains[VIEWS])
    assert (exposures.gains[VIEWS] * COLORS + exposures.offsets[VIEWS] - COLORS * gains[VIEWS]).abs().mean() < 0.015


def test_slight_differences_and_masked_pixels_leave_photos_as_they_are():
    mask = (torch.arange(6000) >= 3000).float()
    exposures = fitted(
        COLORS * torch.tensor([[0.99], [1], [1.01]])[VIEWS] + (1 - mask[:, None]) * VIEWS[:, None] / 9, mask
    )
    assert (exposures.gains == 1).all() and (exposures.offsets == 0).all()


def test_a_stored_fit_follows_the_names_of_the_views():
    before, after = fitted(COLORS * torch.tensor([[0.5], [1], [1.5]])[VIEWS]), Exposures("cda", "cpu")
    after.load_state_dict(before.state_dict())
    assert torch.equal(after.sums[[2, 0]], before.sums[[0, 2]]) and not after.sums[1].any()


def test_only_a_clipped_pixel_forgives_more_light():
    clipped = Exposures.clipped_like(torch.tensor([1.5, 0.5, 0.75]), torch.tensor([1, 1, 0.25]))
    assert clipped.tolist() == [1, 0.5, 0.75]
