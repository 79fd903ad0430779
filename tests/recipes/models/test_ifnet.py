import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from recipes.models.ifnet import NEIGHBOURS, STEP, Encoder, EncoderSpec
from recipes.models.metasdf import DecoderSpec, InnerSpec, MetaSDF


@given(st.integers(0, 999), st.integers(2, 9), st.sampled_from([("five_level", "border"), ("three_level", "zeros")]))
def test_features_and_their_gradients_are_those_of_grid_sample(seed, side, kind_and_padding):
    (kind, padding), generator = kind_and_padding, torch.Generator().manual_seed(seed)
    volume = torch.randn(2, side, side, side, 3, generator=generator, requires_grad=True)
    points = 1.6 * torch.rand(2, 40, 3, generator=generator) - 0.8
    features = Encoder(EncoderSpec(kind=kind, width=0.01)).features([volume], points)

    grid = 2 * (points[:, :, None] + STEP[kind] * torch.tensor(NEIGHBOURS)).flip(-1)[:, None]
    expected = F.grid_sample(volume.permute(0, 4, 1, 2, 3), grid, padding_mode=padding, align_corners=True)
    expected = expected[:, :, 0].permute(0, 2, 3, 1).flatten(2)
    torch.testing.assert_close(features, expected, rtol=0, atol=1e-5)
    weights = torch.randn(expected.shape, generator=generator)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, volume, weights) for x in (features, expected)), rtol=0, atol=1e-4
    )


def test_a_fixed_norm_is_centred_by_calibration_and_then_stays():
    encoder, clouds = Encoder(EncoderSpec(voxels=16, width=0.25)).train(), torch.rand(3, 200, 3) - 0.5
    volumes = encoder(clouds, calibrate=True)
    assert all(volume.mean(dim=(0, 1, 2, 3)).abs().max() < 1e-3 for volume in volumes[1:])
    for alone, in_batch in zip(encoder(clouds[:1]), volumes, strict=True):
        torch.testing.assert_close(alone, in_batch[:1], rtol=0, atol=1e-3)


@pytest.mark.parametrize("kind", ["five_level", "three_level"])
@pytest.mark.parametrize("adapted", [False, True])
def test_the_first_layer_on_the_nodes_gives_the_same_outputs_and_gradients(kind, adapted, monkeypatch):
    torch.manual_seed(0)
    model = MetaSDF(EncoderSpec(kind=kind, voxels=16, width=0.5), DecoderSpec(dims=(8, 8)), InnerSpec()).double()
    volumes, points = model.encode(torch.rand(2, 99, 3).double() - 0.5), 1.4 * torch.rand(2, 50, 3).double() - 0.7
    weights = [x * torch.rand(2, *x.shape) for x in model.decoder.parameters()] if adapted else None
    read, features = [], model.encoder.features
    monkeypatch.setattr(model.encoder, "features", lambda *args: read.append(len(args[0])) or features(*args))
    leaves = [*model.encoder.parameters(), *model.decoder.parameters()]
    found, expected = (
        (outputs, torch.autograd.grad(outputs.square().sum(), leaves, retain_graph=True))
        for outputs in (model.field(volumes, weights, 10**6)(points), model.decoder(features(volumes, points), weights))
    )
    assert read == [len(volumes) - 2]
    torch.testing.assert_close(found, expected)
