"""Large clouds go through the flow network in blocks, which changes the memory and nothing else."""

import pytest
import torch

from benchmarks.plain_sceneflow import PlainFlow
from recipes.models.flow import blocks, lattice
from recipes.models.flow.hplflownet import HPLFlowNet, NetworkSpec


def model_and_clouds(count, spread, **settings):
    torch.manual_seed(0)
    model = HPLFlowNet(NetworkSpec(init="kaiming", **{"width": 1 / 32} | settings))
    with torch.no_grad():
        for name, x in model.named_parameters():
            if name.endswith("bias"):
                x.normal_(std=0.1)
    return model, spread * torch.randn(count, 3), spread * torch.randn(count - 7, 3)


def gradients(model, flow):
    return torch.autograd.grad(flow.square().sum(), list(model.parameters()))


@pytest.mark.parametrize(
    ("spread", "settings"),
    [(1, {}), (0.1, {"leaky": False, "slice_bias": False, "normalize": False})],
    ids=["sparse", "dense"],
)
def test_blocks_give_the_plain_versions_flow_and_gradients(spread, settings, monkeypatch):
    monkeypatch.setitem(blocks.BLOCK_ROWS, "cpu", 23)
    monkeypatch.setattr(lattice, "MANY_LINKS", 1000)
    model, source, target = model_and_clouds(70, spread, **settings)
    ours, plain = model([source], [target])[0], PlainFlow(model, source, target)()
    assert (ours - plain).norm() <= 1e-5 * plain.norm()
    for found, expected in zip(gradients(model, ours), gradients(model, plain), strict=True):
        assert (found - expected).norm() <= 1e-4 * expected.norm()
    with torch.no_grad():
        torch.testing.assert_close(model([source], [target])[0], ours, rtol=0, atol=0)


def test_blocks_under_bf16_are_as_near_to_float32_as_whole_layers_are(monkeypatch):
    model, source, target = model_and_clouds(70, 0.5)
    found = []
    for rows, mixed in ((23, True), (10_000, True), (10_000, False)):
        monkeypatch.setitem(blocks.BLOCK_ROWS, "cpu", rows)
        with torch.autocast("cpu", enabled=mixed):
            (flow,) = model([source], [target])
        found.append(torch.cat([x.flatten() for x in gradients(model, flow)]))
    in_blocks, whole = ((x - found[2]).norm() / found[2].norm() for x in found[:2])
    assert in_blocks <= 1.5 * whole


def test_no_activation_of_the_widest_layers_is_kept_for_the_gradient(monkeypatch):
    monkeypatch.setitem(blocks.BLOCK_ROWS, "cpu", 96)
    (model, source, target), shapes = model_and_clouds(300, 1, width=1 / 8), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape) or x, lambda x: x):
        model([source], [target])
    assert [tuple(x) for x in shapes if x[-1] == 128 and x[0] >= 300] == [(300, 128)]  # The head's input.
