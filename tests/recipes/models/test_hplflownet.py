import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.plain_sceneflow import PlainFlow, plain_levels, plain_offsets
from recipes.legacy.sceneflow.checkpoints import layout, read_checkpoint
from recipes.models.flow import lattice, layers
from recipes.models.flow.hplflownet import HPLFlowNet, NetworkSpec
from tests.helpers import REFERENCE, reference_flow_state

PAIR = np.load(REFERENCE / "sceneflow" / "pair.npz")
SOURCE, TARGET = torch.from_numpy(PAIR["pc1"]), torch.from_numpy(PAIR["pc2"])
sizes = pytest.mark.parametrize("size", ["full", "shallow"])


def close(ours, expected):
    ours, expected = torch.as_tensor(ours).detach(), torch.as_tensor(expected).detach()
    torch.testing.assert_close(ours.double(), expected.double(), rtol=0, atol=1e-4 * expected.abs().max().item())


def clouds(seed, *counts):
    random = torch.Generator().manual_seed(seed)
    return [torch.randn(count, 3, generator=random) * torch.tensor([1.0, 0.2, 1.5]) for count in counts]


def lively(**settings):
    """A model in which every layer, bias included, has a say in the output."""
    torch.manual_seed(0)
    model = HPLFlowNet(NetworkSpec(init="kaiming", **settings))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model


@sizes
def test_output_loss_and_gradients_are_the_originals(size):
    torch.save({"state_dict": reference_flow_state(size)}, "theirs.pth.tar")
    model = HPLFlowNet(spec := NetworkSpec(size=size))
    read_checkpoint(Path("theirs.pth.tar")).load_weights(model)
    (flow,) = model([SOURCE], [TARGET])
    loss = (flow - torch.from_numpy(PAIR["flow"])).norm(dim=1).mean()
    loss.backward()
    close(flow, PAIR[f"{size}/output"])
    assert loss.item() == pytest.approx(PAIR[f"{size}/loss"], rel=1e-5)
    norms = [model.get_parameter(ours).grad.norm() for _, ours, _ in layout(spec) if isinstance(ours, str)]
    close(torch.stack(norms), PAIR[f"{size}/grad_norms"])
    assert sum(x.numel() for x in model.parameters()) == {"full": 19_303_843, "shallow": 2_192_419}[size]


@sizes
def test_the_lattice_is_the_originals(size):
    numbers = torch.tensor([0] * len(SOURCE) + [1] * len(TARGET))
    levels = lattice.build_levels(torch.cat([SOURCE, TARGET]), numbers, NetworkSpec(size=size).scales)
    counts = [torch.bincount(level.keys // lattice.CLOUD).tolist() for level in levels]
    assert counts == PAIR[f"{size}/vertices"].tolist()
    np.testing.assert_allclose(levels[0].weights[: len(SOURCE)], PAIR[f"{size}/weights_1"], atol=1e-6)
    np.testing.assert_array_equal(levels[0].residuals[: len(SOURCE)], PAIR[f"{size}/delta_1"])


@sizes
def test_the_layout_is_the_originals_state_dict(size):
    manifest = json.loads((REFERENCE / "sceneflow" / f"{size}.json").read_text())["tensors"]
    ours = [(name, list(shape or [length])) for name, length, shape in layout(NetworkSpec(size=size))]
    assert ours == [(name, tensor["shape"]) for name, tensor in manifest.items()]


@given(st.integers(0, 99), st.integers(1, 30), st.sampled_from([0.0, 0.3, 5.0, 1000.0]), st.integers(0, 2))
def test_the_lattice_equals_a_dictionary(seed, count, spread, radius):
    points, scales = spread * clouds(seed, count)[0].clamp(-2, 2), [3, 2, 1, 0.5]
    levels, inputs = (
        lattice.build_levels(points, torch.full((count,), lattice.MAX_CLOUDS - 1), scales),
        np.arange(count),
    )
    for level, plain in zip(levels, plain_levels(points.numpy(), scales), strict=True):
        order = np.lexsort(plain.keys.T[::-1])  # For each of our vertices, its number in the dictionary.
        np.testing.assert_array_equal(order[level.corners], np.array(plain.corners)[inputs])
        np.testing.assert_array_equal(level.weights, np.array(plain.weights)[inputs])
        np.testing.assert_array_equal(level.residuals, np.array(plain.residuals)[inputs])
        around = np.full((len(order), lattice.kernel_size(radius)), -1)
        for offset, (places, vertices) in enumerate(lattice.link(level.keys, level.keys, radius)):
            around[order[places], offset] = order[vertices]
        np.testing.assert_array_equal(around, plain.around(plain.keys[:, None] + plain_offsets(radius)))
        inputs = order


def test_keys_hold_points_at_the_stated_limit():
    scales = NetworkSpec().scales
    points = lattice.farthest(scales) * torch.nn.functional.normalize(clouds(0, 200)[0])
    levels = lattice.build_levels(points, torch.zeros(200, dtype=torch.long), scales)
    assert [len(level.keys) for level in levels] == [len(x.vertices) for x in plain_levels(points.numpy(), scales)]
    assert all(0 <= level.keys.min() <= level.keys.max() < lattice.CLOUD for level in levels)


@pytest.mark.many_cases
@pytest.mark.parametrize(
    "settings",
    [
        {"size": "full"},
        {"size": "full", "last_activation": True, "leaky": False},
        {"size": "shallow", "slice_bias": False, "normalize": False, "last_activation": True},
        {"size": "shallow", "levels": [[3, 2, -1, -1], [2, 0, -1, -1], [1, 1, 2, 1], [0.7, 1, 1, 2], [0.3, 1, 0, 0]]},
    ],
)
def test_every_option_equals_the_plain_version(settings, monkeypatch):
    monkeypatch.setattr(layers, "CPU_ROWS", 50)
    model, (source, target) = lively(**settings), clouds(1, 60, 45)
    flows = model([source], [target])[0], PlainFlow(model, source, target)()
    close(*flows)
    gradients = [torch.autograd.grad(flow.square().sum(), list(model.parameters())) for flow in flows]
    for ours, plain in zip(*gradients, strict=True):
        assert (ours - plain).norm() <= 1e-3 * plain.norm()


def test_a_batch_equals_its_pairs_one_by_one():
    model, sources, targets = lively(size="shallow"), clouds(2, 80, 1, 33), clouds(3, 50, 20, 1)
    for flow, source, target in zip(model(sources, targets), sources, targets, strict=True):
        close(flow, model([source], [target])[0])


@pytest.mark.parametrize(
    ("init", "std"),
    [
        ("xavier", 0.5 * (2 / (15 * (132 + 128))) ** 0.5),
        ("kaiming", (2 / (15 * 132)) ** 0.5),
        ("normal", 0.5),
        ("orthogonal", 0.5 / (15 * 132) ** 0.5),
    ],
)
def test_first_weights_have_the_spread_of_their_rule(init, std):
    model = HPLFlowNet(NetworkSpec(size="shallow", init=init, gain=0.5))
    rows = model.stages[0].up.kernel.weight.detach().transpose(0, 1).flatten(1)
    assert rows.std().item() == pytest.approx(std, rel=0.01)
    assert torch.allclose(rows @ rows.T, 0.25 * torch.eye(128), atol=1e-5) == (init == "orthogonal")
    assert not any(x.any() for name, x in model.named_parameters() if name.endswith("bias"))


def test_the_lattice_is_the_same_under_bf16():
    arguments = SOURCE, torch.zeros(len(SOURCE), dtype=torch.long), NetworkSpec().scales
    with torch.autocast("cpu"):
        mixed = lattice.build_levels(*arguments)
    torch.testing.assert_close(
        *([vars(x) for x in levels] for levels in (mixed, lattice.build_levels(*arguments))), rtol=0, atol=0
    )


def test_a_correlation_that_starts_as_a_difference_gives_nothing_for_like_features():
    network = HPLFlowNet(NetworkSpec(size="shallow", width=0.125, start_as_difference=True))
    weight, features = network.stages[2].correlation.match.kernel.weight, torch.rand(8)
    assert (weight @ features.repeat(2)).abs().max() < 1e-6 < (weight @ torch.rand(16)).abs().mean()


@pytest.mark.parametrize("size", ["shallow", "full"])
@pytest.mark.parametrize("axis", range(3))
def test_started_as_a_matcher_it_follows_a_shift_untrained(size, axis):
    torch.manual_seed(0)
    network = HPLFlowNet(NetworkSpec(size=size, width=0.25, init="kaiming", start_as_difference=True))
    blobs = (20 * torch.rand(12, 1, 3) + 0.3 * torch.randn(12, 20, 3)).flatten(0, 1)
    shift = 0.6 * torch.eye(3)[axis]
    with torch.no_grad():
        forth, back = (x.mean(dim=0) for x in network([blobs, blobs], [blobs + shift, blobs - shift]))
    assert torch.cosine_similarity(forth - back, shift, dim=0) > 0.9
