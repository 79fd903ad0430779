import os
import resource
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from recipes import deepsdf
from recipes.synthetic.toy_scene import write_toy_scene
from recipes.synthetic.toy_streets import write_toy_streets
from tests.helpers import DATA, TINY, call

# Two workers and their launches share the cores, and threads that wait for a core are very slow.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
collect_ignore = ["slurm"]  # It runs only when it is named, as by `make test-slurm`.


def pytest_addoption(parser):
    parser.addoption("--recipe", help="run tests/promises on this script, in place of the bundled recipes")
    parser.addoption("--like", default="deepsdf", help="the bundled recipe whose tiny spec and data it can use")


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def caplog(caplog):
    caplog.set_level("INFO", "neural_3d_recipes")
    return caplog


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


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """A generated scene in Blender's layout, of 16 views and 2 more to test. Tests only read it."""
    write_toy_scene(folder := tmp_path_factory.mktemp("photos") / "scene", 16, side=16)
    return folder


@pytest.fixture(scope="session")
def streets(tmp_path_factory):
    """Twelve generated pairs of clouds. Tests only read them."""
    write_toy_streets(folder := tmp_path_factory.mktemp("streets") / "pairs", 12)
    return folder


@pytest.fixture
def tiny_spec(request, tmp_path):
    """Gives the arguments for a tiny run of a recipe."""

    def arguments(recipe):
        name = recipe.__name__.split(".")[-1]
        data = request.getfixturevalue(DATA[name])
        (tmp_path / "tiny.yaml").write_text(f"data: {data}\n{TINY[name]}")
        return "--spec", tmp_path / "tiny.yaml"

    return arguments


@pytest.fixture
def tiny(tiny_spec):
    return tiny_spec(deepsdf)


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        pytest.skip("chromium is not on the path")
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        pytest.skip("Chromium does not start under ulimit -v")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser):
    """Opens a report. Afterwards, it must have asked for no other file and raised no error."""
    page, requests, errors = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    yield lambda path: page.goto(Path(path).resolve().as_uri()) and page
    page.close()
    assert not errors and [url.rpartition("/")[2] for url in requests] == ["report.html"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Slow are all but the first of `many_cases`, and what needs a recipe's `trained`, which takes minutes."""
    items.sort(key=lambda item: item.path.name != "test_docs.py")  # The longest first, so the workers end together.
    seen = set()
    for item in items:
        if item.get_closest_marker("many_cases"):
            if item.function in seen:
                item.add_marker(pytest.mark.slow)
            seen.add(item.function)
        if item.path.name in ("test_deepsdf.py", "test_metasdf.py") and "trained" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
