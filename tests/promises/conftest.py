"""The promises, for any recipe: `pytest tests/promises --recipe my_method.py --like nerf` checks a copy.

The tests know a recipe only by its command line and its run folder.
"""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.helpers import DATA, ROOT, TINY
from tests.promises.cases import MODELS, NOT_FOR_SPLATS, SCORED, Case


def pytest_generate_tests(metafunc):
    """`case` is each recipe, `model` each kind of model in each, and `one` a single recipe.

    What all recipes share is tested quickly on NeRF; the others are slow tests unless marked `each_recipe`.
    """
    like = metafunc.config.getoption("like") if metafunc.config.getoption("recipe") else None
    every = {"case": list(TINY), "model": [*TINY, *MODELS], "one": [like or "nerf"]}
    for fixture in every.keys() & set(metafunc.fixturenames):
        names = [name for name in every[fixture] if like in (None, name.split("-")[0])]
        quick = names if like or metafunc.definition.get_closest_marker("each_recipe") else ["nerf"]
        marked = [pytest.param(x, marks=[] if x in quick and x in TINY else pytest.mark.slow) for x in names]
        metafunc.parametrize(fixture, marked, indirect=True)


@pytest.fixture
def case(request, tmp_path):
    name, own = request.param.split("-")[0], request.config.getoption("recipe")
    if name == "splats" and (reason := NOT_FOR_SPLATS.get(request.node.originalname)):
        pytest.skip(reason)
    script = Path(request.config.invocation_params.dir, own) if own else ROOT / "recipes" / f"{name}.py"
    (spec := tmp_path / "tiny.yaml").write_text(f"data: {request.getfixturevalue(DATA[name])}\n{TINY[name]}")
    recipe = SimpleNamespace(__file__=str(script), main=runpy.run_path(str(script))["main"])
    return Case(name, recipe, spec, MODELS.get(request.param, {}), SCORED[name])


model = one = case
