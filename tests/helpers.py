"""Running recipes as users do, and reading what they leave."""

import contextlib
import io
import json
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import safetensors.torch
import torch
import trimesh
from scipy.spatial import cKDTree

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "tests" / "reference"

DATA = {"deepsdf": "prepared", "metasdf": "prepared", "nerf": "photos", "splats": "photos", "sceneflow": "streets"}
"""The fixture that has each recipe's data."""
TINY = {}
"""Each recipe's spec for a run of a second or two, with every source of randomness on."""
TINY["deepsdf"] = """
steps: 12
batch_size: 5
samples_per_shape: 33
test_share: 0
code_length: 6
code_bound: 0.9
eikonal_weight: 0.002
max_grad_norm: 0.5
clamp_prediction: false
decoder: {dims: [24, 24, 24], latent_in: [2], latent_dropout: true}
decoder_lr: {kind: step, initial: 2e-3, interval: 3}
checkpoint_every: 4
fit: {steps: 4, samples: 64}
resolution: 16
scan: {starts: 32}
"""
TINY["metasdf"] = """
steps: 12
pretrain: 5
batch_size: 5
points: 40
queries: 33
test_share: 0
val_share: 0
noise: 0.01
augment: {rotation: 30, stretch: 0.1, mirror: true}
encoder: {voxels: 16, width: 0.125}
decoder: {dims: [16, 16]}
inner: {steps: 2, lr: 1e-3, divisor: 40}
lr: 1e-4
checkpoint_every: 4
resolution: 12
"""
TINY["nerf"] = """
steps: 12
batch_size: 37
grid: {resolution: 40, growth_steps: 8, density_channels: 2, color_channels: 3, width: 8}
nerf: {depth: 3, width: 8, skips: [0], fine_depth: 2, fine_width: 8, frequencies: 2, samples: 8, fine_samples: 5,
       density_noise: 0.5}
spheres: {depth: 2, width: 8, frequencies: 2, samples: 6, shells: 2, jitter: true, density_noise: 0.5}
random_background: true
distortion_weight: 0.01
precrop_steps: 3
lr: 2e-3
checkpoint_every: 4
"""
TINY["splats"] = """
steps: 12
batch_size: 5
splats: {sketch_steps: 4, grow_every: 3, budget: 200}
random_background: true
lr: 2e-3
checkpoint_every: 4
"""
TINY["sceneflow"] = """
steps: 12
batch_size: 5
points: 24
val_share: 0
network: {size: shallow, width: 0.0625, init: kaiming}
augment:
  together: {angle: 0.2, shift: 1, scale: [0.9, 1.1], jitter: 0.01}
  target: {angle: 0.02, shift: 0.3}
checkpoint_every: 4
"""


def arguments(args, settings):
    """Keyword `a__b=1` becomes `--set a.b=1`."""
    return [*map(str, args), *(f"--set={key.replace('__', '.')}={value}" for key, value in settings.items())]


def call(recipe, *args, **settings):
    """Run a command in this process. Returns all that it printed."""
    with contextlib.redirect_stdout(printed := io.StringIO()), contextlib.redirect_stderr(printed):
        try:
            recipe.main(arguments(args, settings))
        except SystemExit as stop:
            assert not stop.code, printed.getvalue()
    return printed.getvalue()


def refusal(recipe, *args, **settings):
    """The one message of a command that must end with status 2."""
    with contextlib.redirect_stderr(printed := io.StringIO()), pytest.raises(SystemExit) as stop:
        recipe.main(arguments(args, settings))
    assert stop.value.code == 2
    (message,) = [line for line in printed.getvalue().splitlines() if not line.startswith("warning:")]
    return message


def failure(recipe, *args, **settings):
    """The last lines of a command that must end with status 3, which name what failed."""
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed), pytest.raises(SystemExit) as stop:
        recipe.main(arguments(args, settings))
    assert stop.value.code == 3, printed.getvalue()
    last = printed.getvalue().partition("failed: ")[2].splitlines()
    assert last and all(line.startswith("failed: ") for line in last[1:])
    return "\n".join(last)


def attempt(recipe, *args, **settings):
    """As `call`, for a model that has hardly learnt, whose results may well fail their check."""
    with contextlib.redirect_stdout(printed := io.StringIO()), contextlib.redirect_stderr(printed):
        try:
            recipe.main(arguments(args, settings))
        except SystemExit as stop:
            assert stop.code in (0, 3), printed.getvalue()
    return printed.getvalue()


def start(recipe, *args, processes=1, **settings):
    """Start a command in processes of its own."""
    command = [sys.executable]
    if processes > 1:
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        config = ROOT / "accelerate_configs" / "two_cpu_processes.yaml"
        command += ["-m", "accelerate.commands.launch", "--config_file", config]
        command += ["--num_processes", processes, "--main_process_port", port]
    command += [recipe.__file__, *arguments(args, settings)]
    return subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def launch(recipe, *args, processes=2, **settings):
    """Run a command in real processes. Returns all that it printed."""
    process = start(recipe, *args, processes=processes, **settings)
    try:
        printed, _ = process.communicate(timeout=300)
    finally:
        process.terminate()
    assert process.returncode == 0, printed
    return printed


def assert_ends(process):
    """Of a `psutil.Process` that is no child of ours. One that is dying closes its pipes a moment before it is gone."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for _ in range(100):
            if process.status() == psutil.STATUS_ZOMBIE:
                return
            time.sleep(0.05)
        process.kill()
        pytest.fail(f"{process} lives on")


def rows(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def losses(run):
    return [row["loss"] for row in rows(run) if "loss" in row]


def results(run):
    return json.loads(Path(run, "results.json").read_text())


def steps(run):
    return sorted(int(path.name[5:]) for path in Path(run, "checkpoints").glob("step-*"))


def weights(run, step=None):
    file = Path(run, "checkpoints", f"step-{step or steps(run)[-1]}", "model.safetensors")
    return safetensors.torch.load(file.read_bytes())


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def with_validation_views(photos):
    """A copy of the fixture, three of whose training views are for validation."""
    content = json.loads((photos / "transforms_train.json").read_text())
    folder = Path(shutil.copytree(photos, "validated"))
    for part, frames in (("train", content["frames"][3:]), ("val", content["frames"][:3])):
        (folder / f"transforms_{part}.json").write_text(json.dumps(content | {"frames": frames}))
    return folder


def give_every_field_a_surface(monkeypatch):
    """A ball, since a model that has hardly learnt may have none. Scans are then fitted to it in few steps."""
    monkeypatch.setattr("recipes.models.scans.shape_prior.STAGES", ((2, 50, 1),))
    for module in ("recipes.models.deepsdf", "recipes.metasdf"):
        monkeypatch.setattr(f"{module}.extract_mesh", lambda *_, **__: trimesh.creation.icosphere(2))


def gap(first, second):
    """Mean distance between two surfaces, both ways, as a share of the first one's size."""
    a, b = (trimesh.sample.sample_surface(mesh, 20000, seed=0)[0] for mesh in (first, second))
    return (cKDTree(a).query(b)[0].mean() + cKDTree(b).query(a)[0].mean()) / 2 / first.scale


class RunsCode:
    """Unpickling it makes a file called `ran`."""

    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def reference_flow_state(size):
    """HPLFlowNet's state dict with the seeded weights behind the reference outputs."""
    manifest = json.loads((REFERENCE / "sceneflow" / f"{size}.json").read_text())
    random, state = np.random.RandomState(manifest["seed"]), {}
    for name, tensor in manifest["tensors"].items():
        values = tensor["std"] * random.standard_normal(tensor["shape"]) if tensor["std"] else None
        state[f"module.{name}"] = torch.arange(*tensor["shape"]) if values is None else torch.from_numpy(values).float()
    return state
