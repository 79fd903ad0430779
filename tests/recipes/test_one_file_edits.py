"""What researchers change is an edit to a copy of the recipe, with only the names of docs/api.md."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import trimesh

from recipes import deepsdf, splats
from tests import wall
from tests.helpers import ROOT, assert_identical, attempt, call, losses, refusal, rows, weights

CLONING = """
@torch.no_grad()
def densify(splats, optimizer, target):
    often_seen = splats.num_seen.argsort(descending=True, stable=True)[:10]
    splats.select(torch.cat([torch.arange(len(splats)), often_seen]), optimizer)
    splats.num_seen.zero_()


def counting(splats):
    splats.register_buffer("num_seen", torch.zeros(len(splats)))
    return splats


def largest("""

DEPTH_LOSS = """
def depth_loss(surface, views, view):
    known = views.depth_maps.depth(view, surface.raster.depth.shape)
    return ((surface.raster.depth - FACTOR * known).abs() * known.sign()).mean()


def dropout("""

DECODER = """
class FilmDecoder(nn.Module):
    def __init__(self, code_length):
        super().__init__()
        self.first = nn.Linear(3, 32)
        self.gains = nn.Linear(code_length, 32)
        self.rest = nn.Sequential(nn.Softplus(), nn.Linear(32, 1))

    def forward(self, codes, points, dropout_keys=None):
        offsets = self.rest(self.first(points) * (1 + self.gains(codes)[:, None]))[..., 0]
        return points.norm(dim=2) - 0.5 + 0.1 * offsets


def new_model("""


def edited(recipe, *changes):
    source = Path(recipe.__file__).read_text()
    for old, new in changes:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    Path("mine.py").write_text(source)
    return SimpleNamespace(main=runpy.run_path("mine.py")["main"])


@pytest.mark.slow
def test_another_densification_rule_with_a_statistic_of_its_own_resumes_exactly(tiny_spec):
    counted = "        splats.num_seen.add_(gradients[0] > 0)\n"
    mine = edited(
        splats,
        ("\ndef largest(", CLONING),
        ("splats = new_model(spec, views, original)", "splats = counting(new_model(spec, views, original))"),
        ("Splats.like(scene, checkpoint.model)", "counting(Splats.like(scene, checkpoint.model))"),
        (
            "        if original:\n            original.record",
            f"{counted}        if original:\n            original.record",
        ),
    )
    call(mine, *tiny_spec(splats), "--run", "run")
    assert np.diff([row["splats"] for row in rows("run") if "loss" in row]).tolist() == [0, 0, 10] * 2 + [0] * 5
    call(mine, *tiny_spec(splats), "--run", "resumed", "--resume", "run/checkpoints/step-4")
    assert_identical(weights("resumed"), weights("run"))
    assert weights("run")["num_seen"].max() == 6
    call(mine, "evaluate", "--run", "run")


def test_the_rule_that_the_docs_show_clones_and_resets(tiny_spec):
    (rule,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "api.md").read_text())
    mine = edited(splats, ("\ndef largest(", f"\n{rule}\n\ndef largest("))
    call(mine, *tiny_spec(splats), "--run", "run", steps=3, splats__grow_until=1, splats__pixels_per_splat=1)
    assert weights("run")["opacities"].max() <= -4.6
    assert weights("run")["opacities"].shape[1] > rows("run")[0]["splats"]


@pytest.mark.slow
def test_another_depth_loss_moves_the_splats():
    photos = wall.write_wall("wall")
    depths = {}
    for run, factor in (("near", "0.9"), ("far", "1.1")):
        mine = edited(splats, ("\ndef dropout(", DEPTH_LOSS.replace("FACTOR", factor)))
        attempt(mine, "--spec=fast", "--run", run, data=photos, steps=100, depth_weight=3)
        attempt(mine, "predict", "--run", run, "--input=wall/transforms.json", "--output", f"{run}-views")
        depths[run] = np.load(f"{run}-views/depth/3.npy")
    assert (depths["far"] > depths["near"]).mean() > 0.8


@pytest.mark.slow
def test_another_decoder_is_trained_and_fitted_to_a_scan(tiny):
    mine = edited(
        deepsdf,
        ("\ndef new_model(", DECODER),
        ("decoder = Decoder(spec.decoder, spec.code_length)", "decoder = FilmDecoder(spec.code_length)"),
    )
    call(mine, *tiny, "--run", "run", steps=60, decoder_lr=1e-2)
    assert np.mean(losses("run")[-10:]) < 0.8 * np.mean(losses("run")[:10]) and "decoder.gains.weight" in weights("run")
    np.savetxt("ball.xyz", 3 * trimesh.creation.icosphere(3).vertices)
    attempt(mine, "predict", "--run", "run", "--input", "ball.xyz", "--output", "ball.ply")
    assert np.median(np.linalg.norm(trimesh.load("ball.ply").vertices, axis=1)) == pytest.approx(3, rel=0.03)
    assert "format=hub" in refusal(mine, "export", "--run", "run", "--output", "theirs")


def test_model_keys_may_name_a_group_and_nothing_that_is_no_key(tiny):
    mine = edited(deepsdf, ('"code_length", *(', '"code_length", "fit", *('))
    call(mine, *tiny, "--run", "run", steps=1)
    assert "was trained with fit.steps=4 (now 5)" in refusal(mine, "evaluate", "--run", "run", fit__steps=5)
    misspelt = edited(deepsdf, ('"code_length", *(', '"code_lenght", *('))
    assert "Did you mean 'code_length'?" in refusal(misspelt, *tiny)
