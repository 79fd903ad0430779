import os
from pathlib import Path

import pytest
from hypothesis import settings

from recipes import deepsdf
from tests.helpers import TINY, call

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("NEURAL_3D_DATA", "absent"))
    if not folder.is_dir():
        pytest.skip("NEURAL_3D_DATA does not name the folder of real data")
    return folder.resolve()


@pytest.fixture(scope="session")
def prepared(tmp_path_factory):
    """Twelve generated shapes in the prepared layout. Tests only read it."""
    folder = tmp_path_factory.mktemp("shapes")
    settings = {"generated_shapes": 12, "prepared_samples": 20000}
    call(deepsdf, "prepare", "--spec", "demo", "--run", folder / "run", "--output", folder / "prepared", **settings)
    return folder / "prepared"


@pytest.fixture
def tiny_spec(prepared, tmp_path):
    """Gives the arguments for a tiny run of a recipe."""

    def arguments(recipe):
        (tmp_path / "tiny.yaml").write_text(f"data: {prepared}\n{TINY[recipe.__name__.split('.')[-1]]}")
        return "--spec", tmp_path / "tiny.yaml"

    return arguments


@pytest.fixture
def tiny(tiny_spec):
    return tiny_spec(deepsdf)
