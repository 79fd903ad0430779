"""What an accelerator needs of a step, as far as a CPU can show it.

Tensors on the `meta` device have no values, so work on them fails if it reads one back or mixes in a CPU tensor.
"""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator

from benchmarks.deepsdf import trainer
from common import draws
from recipes import deepsdf, metasdf, nerf
from recipes.data.shapes.prepared import Shape
from recipes.data.shapes.sdf_samples import SampleStore, _places
from recipes.data.splits import read_split
from recipes.models import linear
from recipes.models.deepsdf import Decoder
from recipes.models.radiance.rendering import Rays, Scene

empty = partial(torch.empty, device="meta")
PLACES = torch.arange(2, device="meta")


def assert_all_learn(model, loss):
    loss.backward()
    assert all(x.grad is not None and x.grad.is_meta for x in model.parameters())


def test_deepsdfs_loss_never_waits_for_the_host(monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # It does not know that device.
    spec = deepsdf.Spec(eikonal_weight=0.1)
    decoder = Decoder(spec.decoder, 256).to("meta")
    terms = deepsdf.loss_terms(spec, decoder, empty(2, 256), empty(2, 9, 4), draws.integers(PLACES, 9), 1)
    assert_all_learn(decoder, sum(terms.values()))


def test_nor_does_metasdfs():
    spec = metasdf.Spec(inner={"steps": 2})
    model = metasdf.MetaLearner(spec).to("meta")
    assert_all_learn(model, model(empty(2, 300, 4), empty(2, 5000, 4), 2)[0].sum())


@pytest.mark.parametrize(("kind", "loss"), [("nerf", "CoarseColor_L2"), ("spheres", "Density_Reg")])
def test_nor_do_those_of_nerfs_networks(kind, loss):
    spec, draw = nerf.Spec(model=kind, loss=["Color_L2", loss]), partial(draws.uniform, PLACES)
    model = nerf.new_model(spec, Scene(2, 6, [0] * 3, [1] * 3, True, [9, 9], [9, 9])).to("meta")
    rendering = model(Rays(empty(2, 3), empty(2, 3)), draw)
    assert_all_learn(model, sum(nerf.ray_losses(spec, model, rendering, empty(2, 4), draw, 0).values()).sum())


def test_deepsdf_exchanges_the_decoder_and_the_batchs_codes_however_many_shapes_there_are(prepared, monkeypatch):
    shape, sent = Shape(read_split(prepared / "splits/train.json")[0], prepared), []
    spec = deepsdf.Spec(steps=1, batch_size=4, samples_per_shape=8)
    monkeypatch.setattr(Accelerator, "num_processes", 2)  # With no wrapper, all goes through `reduce`.
    monkeypatch.setattr(Accelerator, "reduce", lambda _, tensor, how: sent.append(tensor.nbytes) or tensor)
    for count in (4, 400):
        trainer(spec, SampleStore([shape] * count, 0, torch.device("cpu")), Accelerator(cpu=True))[1]()
    assert sent == [4 * (1_843_195 + 4 * 256)] * 2


def test_a_device_finds_the_samples_that_numpy_does():
    starts, counts, shape_ids = torch.tensor([[0, 5], [12, 15]]), torch.tensor([[5, 7], [3, 9]]), torch.tensor([1, 0])
    tables = starts, counts, shape_ids, torch.tensor([[4, 10, 2], [11, 6, 5]])
    expected = [[12 + 1, 15 + 1, 12 + 2], [1, 5 + 6, 0]]
    assert _places(*tables).tolist() == _places(*(x.numpy() for x in tables)).tolist() == expected
    assert _places(*(x.to("meta") for x in tables)).shape == (2, 3)


@pytest.mark.parametrize("as_convolution", [False, True])
def test_a_large_product_is_the_product(monkeypatch, as_convolution):
    monkeypatch.setattr(linear, "ON_AMD", True)
    monkeypatch.setattr(linear, "HAS_AVX512", as_convolution)
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(x, generator=generator, requires_grad=True) for x in ((2, 300, 130), (140, 130), (140,))]
    found, expected = (
        (y := product(*inputs), torch.autograd.grad(y.square().mean(), inputs)) for product in (linear.linear, F.linear)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    x, gradient, total = inputs[0].detach().flatten(0, 1), expected[0].detach().flatten(0, 1), torch.ones(140, 130)
    linear.add_weight_gradient(total, x, gradient)
    torch.testing.assert_close(total, 1 + gradient.T @ x, rtol=1e-4, atol=1e-2)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="PyTorch has no oneDNN")
@pytest.mark.parametrize("has_avx512", [False, True])
def test_it_reaches_onednn_only_with_avx512_and_on_one_thread_too(monkeypatch, has_avx512):
    monkeypatch.setattr(linear, "ON_AMD", True)
    monkeypatch.setattr(linear, "HAS_AVX512", has_avx512)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        linear.linear(torch.ones(512, 128), torch.ones(128, 128))
    assert torch.get_num_threads() == 1
    assert ("aten::mkldnn_convolution" in {x.name for x in profile.events()}) == has_avx512
