"""Sharing a model, as a folder and through a stand-in for the Hub on 127.0.0.1."""

import hashlib
import json
import re
import runpy
import shlex
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import trimesh
import yaml
from huggingface_hub import constants
from markdown_it import MarkdownIt

from common.compare import __main__ as compare
from common.errors import UserError
from recipes import starter
from tests.helpers import (
    DATA,
    ROOT,
    TINY,
    assert_identical,
    attempt,
    call,
    contents,
    losses,
    refusal,
    results,
    steps,
    weights,
)

SHORT = ("--spec", "demo", "--set", "steps=4", "--set", "batch_size=8", "--set", "eval_every=null")
FILES = {"README.md", "model.safetensors", "results.json", "spec.json", "state.json", "starter.py"}


class Hub(BaseHTTPRequestHandler):
    """Serves `/<owner>/<name>/resolve/<revision>/<file>`. A repository is a list of commits, each a dictionary."""

    def do_GET(self):
        self.server.asked.append(self.path)
        _, owner, name, _, revision, file = [*self.path.split("/"), "", "", ""][:6]
        commits = {f"{k + 1:040}": x for k, x in enumerate(self.server.models.get(f"{owner}/{name}", []))}
        commit = max(commits, default="") if revision == "main" else revision
        content = commits.get(commit, {}).get(Path(file))
        self.send_response(404 if content is None else 200)
        if content is None:
            missing = "Entry" if commit in commits else "Revision" if commits else "Repo"
            self.send_header("X-Error-Code", f"{missing}NotFound")
        else:
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", f'"{hashlib.sha1(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        self.wfile.write(content if content and self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """For every test here, so that none can reach the real one."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.models, server.asked, address = {}, [], f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_PROGRESS_BARS": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("starter") / "run"
    call(starter, *SHORT, "--run", folder, checkpoint_every=2, threads=1)
    return folder


@pytest.fixture
def shared(trained):
    shutil.copytree(trained, "run")
    export()
    return Path("model")


def export(*args, recipe=starter, **settings):
    return call(recipe, "export", "--run", "run", "--output", "model", *args, format="hub", **settings)


def follow_card(number, monkeypatch, data=None):
    """Runs one of the card's commands with the script in the folder, as its reader would."""
    blocks = [x.content for x in MarkdownIt().parse(Path("model/README.md").read_text()) if x.type == "code_block"]
    _, script, *words = shlex.split(blocks[number])
    with monkeypatch.context() as inside:
        inside.chdir("model")
        call(SimpleNamespace(**runpy.run_path(script)), *(re.sub("/path/to/.*", str(data), word) for word in words))


def test_the_cards_commands_repeat_the_scores_and_the_training(shared, monkeypatch):
    assert {path.name for path in shared.iterdir()} == FILES
    assert f"{results('run')['metrics']['sdf_error']:.5g}" in (shared / "README.md").read_text()
    follow_card(0, monkeypatch)
    follow_card(1, monkeypatch)
    assert results("scored") == results("run") and losses("trained") == losses("run")
    assert "count once" in call(compare, "run", "model")


def test_a_folder_or_an_address_serves_load_run_resume_and_init_from(shared, hub):
    hub.models["me/torus"] = [contents(shared)]
    for name, source in (("a", "model"), ("b", "hf://me/torus")):
        assert_identical(starter.load_run(source)[1].state_dict(), weights("run"))
        call(starter, "evaluate", "--resume", source, "--run", f"{name}-scored")
        assert results(f"{name}-scored") == results("run")
        assert "optimiser starts afresh" in call(starter, "--resume", source, "--run", f"{name}-on", steps=6)
        call(starter, *SHORT, "--run", f"{name}-from", init_from=source)
    call(starter, "--resume", "run", "--run", "on", steps=6, reset_optimizer=True)
    call(starter, *SHORT, "--run", "from", init_from="run")
    for name in ("a-on", "b-on", "a-from", "b-from"):
        assert_identical(weights(name), weights(name[2:]))
    assert json.loads(Path("b-from/spec.json").read_text())["init_from"] == "hf://me/torus"
    assert "acts only when a run begins" in refusal(starter, "--run", "b-from", steps=9, init_from="hf://me/other")
    assert {path.rpartition("/")[2] for path in hub.asked} == {"state.json", "model.safetensors"}


def test_a_new_revision_is_fetched_and_does_not_send_a_continued_run_back(shared, hub, monkeypatch):
    hub.models["me/torus"] = [contents(shared)]
    call(starter, "--resume", "hf://me/torus", steps=7, max_minutes=1e-9)
    export("--resume", 2)
    hub.models["me/torus"].append(contents(shared))
    assert "Continuing from step 5" in call(starter, "--resume", "hf://me/torus", steps=7)
    assert steps("runs/starter/me-torus-resumed")[-1] == 7
    assert_identical(starter.load_run("hf://me/torus")[1].state_dict(), weights("run", 2))
    assert_identical(starter.load_run(f"hf://me/torus@{1:040}")[1].state_dict(), weights("run", 4))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_identical(starter.load_run("hf://me/torus")[1].state_dict(), weights("run", 2))
    assert "not in the cache" in refusal(starter, "evaluate", "--resume", "hf://me/other")


def test_what_cannot_be_fetched_or_read_is_refused(shared, hub):
    whole, state = contents(shared), json.loads((shared / "state.json").read_text())
    hub.models = {
        "me/torus": [whole],
        "me/other": [{Path("pytorch_model.bin"): b"x"}],
        "me/cut": [whole | {Path("model.safetensors"): whole[Path("model.safetensors")][:-4]}],
        "me/odd": [whole | {Path("state.json"): json.dumps(state | {"spec": [1]}).encode()}],
    }
    for address, message in {
        "me": "hf://owner/name",
        "me/absent": "no such model",
        "me/torus@v9": "no revision v9",
        "me/other": "has no state.json",
        "me/cut": "checksum differs",
        "me/odd": "wrong type",
        "me/a b": "cannot be fetched",
    }.items():
        assert message in refusal(starter, "evaluate", "--resume", f"hf://{address}")
    with pytest.raises(UserError, match=r"Open it with recipes\.starter\.load_run"):
        import_module("recipes.nerf").load_run("hf://me/torus")
    assert "format=hub" in refusal(starter, "export", "--run", "run", "--output", "x")


def test_a_strangers_spec_does_not_choose_trackers(shared):
    state = json.loads((shared / "state.json").read_text())
    assert "threads" not in state["spec"]
    state["spec"]["log_with"] = ["wandb"]
    (shared / "state.json").write_text(json.dumps(state))
    assert starter.load_run(shared)[0].log_with == ()


def test_the_card_has_only_scores_of_these_weights(shared):
    exporting = "export", "--run", "run", "--output", "model", "--resume", 2
    assert "Leave out --set lr" in refusal(starter, *exporting, format="hub", lr=0.5)
    assert "no scores" in export("--resume", 2)
    assert not (shared / "results.json").exists() and "sdf_error" not in (shared / "README.md").read_text()
    assert json.loads((shared / "spec.json").read_text())["lr"] == 3e-3
    call(starter, *SHORT, "--run", "other", seed=1)
    call(starter, "evaluate", "--run", "run", "--resume", "other")  # The same step, in this run's results.json.
    assert "no scores" in export()
    call(starter, "evaluate", "--run", "run")
    own = results("run")
    Path("run/results.json").rename("run/own-results.json")
    Path("run/results.json").write_text(json.dumps(own | {"metrics": {"sdf_error": 9.0}, "input": ["/theirs"]}))
    export()
    assert results(shared)["metrics"] == own["metrics"]


def test_a_description_stays_text(shared):
    text = "---\n# <script>alert(1)</script> ![x](http://y/z.png) | `a` **b**"
    export(description=text)
    _, metadata, card = (shared / "README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(metadata).keys() == {"library_name", "tags"}
    (paragraph,) = [x for x in MarkdownIt().parse(card) if "script>" in x.content.replace("\\", "")]
    assert [(x.type, x.content) for x in paragraph.children] == [("text", text.replace("\n", " "))]


def test_a_cards_edits_stay_while_its_scores_follow_the_weights(shared):
    card, first = shared / "README.md", f"{results('run')['metrics']['sdf_error']:.5g}"
    edited = (
        card.read_text().replace("tags:", "license: mit\ntags:").replace("## Use", "## How to use it") + "Cite me.\n"
    )
    card.write_bytes(edited.replace("\n", "\r\n").encode("utf-8-sig"))
    call(starter, "--run", "run", steps=9)
    export()
    text = card.read_text()
    assert all(line in text.splitlines() for line in ("license: mit", "## How to use it", "Cite me."))
    assert "at step 9" in text and first not in text and f"{results('run')['metrics']['sdf_error']:.5g}" in text
    export("--overwrite")
    assert "Cite me." not in card.read_text()


def test_others_files_are_kept(shared):
    (shared / "README.md").write_text("My own card.")
    (shared / "starter.py").write_text("# My own script.")
    (shared / "results.json.old-1").write_text("What an earlier release moved aside.")
    export()
    export()
    assert (shared / "README.md").read_text() == "My own card.\n" and {path.name for path in shared.iterdir()} == FILES
    assert Path("model.old-1/starter.py").read_text() == "# My own script." and len(contents("model.old-1")) == 2
    before = contents("run/checkpoints")
    for output in ("run", "run/checkpoints/step-4", "model/README.md", "hf://me/torus"):
        refusal(starter, "export", "--run", "run", "--output", output, format="hub")
    refusal(starter, "export", "--resume", "model", "--output", "model", format="hub")
    assert contents("run/checkpoints") == before


def test_a_copys_second_network_is_shared_without_its_optimiser():
    anchor = "    model, optimizer = accelerator.prepare(model, optimizer)\n"
    more = (
        "    scale = torch.ones(3, requires_grad=True)\n    second = accelerator.prepare(torch.optim.Adam([scale]))\n"
        "    scale.sum().backward()\n    second.step()\n"
    )
    Path("method.py").write_text(Path(starter.__file__).read_text().replace(anchor, anchor + more))
    copy = SimpleNamespace(**runpy.run_path("method.py"))
    call(copy, *SHORT, "--run", "run")
    export(recipe=copy)
    extras = copy.cli.open_run(copy.Spec, "model")[1].extras
    torch.testing.assert_close(list(extras.values()), [torch.full((3,), 0.999)])  # Adam's first step is its rate.
    assert Path("model/method.py").read_text() == Path("method.py").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", TINY)
def test_each_recipe_is_shared_without_paths_and_gives_the_same_results(name, tiny_spec, request, monkeypatch, hub):
    recipe, data = import_module(f"recipes.{name}"), request.getfixturevalue(DATA[name])
    settings = {
        "deepsdf": {"steps": 150, "decoder_lr": 2e-3, "test_share": 0.1},
        "metasdf": {"steps": 40, "pretrain": 38, "lr": 3e-3},
        "nerf": {"video_frames": 3, "resolution": 0},
        "splats": {"video_frames": 3, "resolution": 0},
        "sceneflow": {"val_share": 0.1},
    }[name]
    call(recipe, *tiny_spec(recipe), "--run", "run", **settings)
    if name == "nerf":  # The card's command must then have this key too.
        call(recipe, "evaluate", "--run", "run", downscale=2)
    export(recipe=recipe)
    assert not any(str(data.parents[1]).encode() in content for content in contents("model").values())
    hub.models["me/model"] = [contents("model")]
    assert_identical(recipe.load_run("hf://me/model")[1].state_dict(), weights("run"))

    np.savetxt("cloud.xyz", trimesh.creation.icosphere(2).vertices)
    np.savetxt("moved.xyz", trimesh.creation.icosphere(2).vertices + 0.1)
    inputs = {"nerf": [], "splats": [], "sceneflow": ["--input", "cloud.xyz", "moved.xyz"]}.get(
        name, ["--input", "cloud.xyz"]
    )
    attempt(recipe, "predict", "--run", "run", *inputs, "--output", "ours")
    attempt(recipe, "predict", "--resume", "hf://me/model", *inputs, "--output", "theirs")
    for folder in ("ours", "theirs"):  # The page lists the settings, whose paths differ.
        Path(folder, "report.html").unlink(missing_ok=True)
    assert contents("ours") == contents("theirs") != {}
    assert "/path/to/" in refusal(recipe, "evaluate", "--resume", "model", "--run", "lost")
    if name != "metasdf":  # Its data and splits are DeepSDF's, and its scores take long.
        follow_card(0, monkeypatch, data)
        assert results("scored") == results("run") and results("run")["metrics"]


def test_a_run_of_release_0_1_is_shared():
    recipe = import_module("recipes.sceneflow")
    shutil.copytree(ROOT / "tests" / "stored" / "sceneflow" / "run", "run")
    export(recipe=recipe)
    assert_identical(recipe.load_run("model")[1].state_dict(), weights("run"))
