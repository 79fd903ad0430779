"""LPIPS against its authors' package. It needs the extra [lpips], and the Hub."""

from importlib.util import find_spec

import pytest
import torch

from recipes import splats
from recipes.evaluation.lpips import load_lpips
from tests import wall
from tests.helpers import call, results

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("lpips"), reason="the extra [lpips] is missing")]


def test_it_is_the_packages_value():
    """These are from `lpips.LPIPS(net="vgg")` of release 0.1.4, called with `normalize=True`."""
    truth = torch.from_numpy(wall.seen(wall.pose(0))[1]).float()
    values = [load_lpips().between(image, truth) for image in (truth.roll(1, 0), truth.flip(1), 0.9 * truth)]
    assert values == pytest.approx([0.0989641, 0.4310318, 0.0073447], rel=1e-4)


def test_a_run_is_scored_by_it():
    photos = wall.write_wall("wall")
    for steps in (1, 90):
        call(splats, "--spec=fast", f"--run={steps}", data=photos, steps=steps, lpips=True)
    assert 0 < results("90")["metrics"]["lpips"] < results("1")["metrics"]["lpips"]
