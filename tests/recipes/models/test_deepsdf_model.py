import pytest
import torch

from common import draws
from recipes.models.deepsdf import Decoder, DecoderSpec, KeyedDropout, ShapeSpace, bent


def test_dropout_is_unbiased_and_independent_between_units_points_and_layers():
    dropout, keys = KeyedDropout(0.2, 64), draws.integers(torch.arange(4), 5000, "test") >> 24
    first, second = (dropout(torch.ones(4, 5000, 64), keys, layer).flatten(0, 1) for layer in (0, 1))
    assert (first == 0).float().mean().item() == pytest.approx(0.2, abs=0.005)
    assert first.mean().item() == pytest.approx(1, abs=0.005)
    correlations = torch.corrcoef(torch.cat([first, second, first.roll(1, 0)], dim=1).T) - torch.eye(192)
    assert correlations.abs().max() < 0.05


def test_relu_and_dropout_in_one_give_the_same_values_and_first_and_second_derivatives():
    dropout, keys = KeyedDropout(0.2, 32), draws.integers(torch.arange(2), 50, "test") >> 24
    x, found = torch.randn(2, 50, 32, requires_grad=True), []
    for result in (dropout(x.relu(), keys, 3), dropout.after_relu(x, keys, 3)):
        (slopes,) = torch.autograd.grad(result.sin().sum(), x, create_graph=True)
        found.append([result, slopes, *torch.autograd.grad(slopes.square().sum(), x)])
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_there_is_no_dropout_without_keys():
    decoder = Decoder(DecoderSpec(dims=(16, 16), latent_in=(), latent_dropout=True), 4)
    codes, points = torch.randn(2, 4), torch.randn(2, 9, 3)
    assert torch.equal(decoder(codes, points), decoder(codes, points))
    assert not torch.equal(decoder(codes, points), decoder(codes, points, draws.integers(torch.arange(2), 9)))


def test_a_bend_is_the_polynomial_that_stored_codes_were_trained_with():
    generator = torch.Generator().manual_seed(0)
    points, bends = torch.randn(2, 7, 3, generator=generator), torch.randn(2, 60, generator=generator)
    x, y, z = points.unbind(-1)
    pure = [0.3 + 0 * x, x, y, z, x**2, y**2, z**2, x**3, y**3, z**3]
    mixed = [x * y, x * z, y * z, x * x * y, x * x * z, x * y * y, y * y * z, x * z * z, y * z * z, x * y * z]
    terms = torch.stack(pure + [2 * term for term in mixed], dim=-1)
    torch.testing.assert_close(bent(points, bends), points + terms @ bends.view(2, 20, 3))


def test_codes_are_bounded_as_an_embedding_bounds_them():
    codes = torch.randn(20, 8, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.embedding(torch.arange(20), codes.clone(), max_norm=2.5)
    torch.testing.assert_close(ShapeSpace(torch.nn.Identity(), codes, 2.5, band=0.1, warp=0).codes(), expected)
