"""Whole commands: what surrounds the arithmetic of a step, Accelerate's switches, and ten times the data."""

import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from unittest import mock

import joblib

from benchmarks import sceneflow
from benchmarks.shapes import toy_shapes
from benchmarks.timing import DEVICE, Result, Row, Turns, race
from common.checkpointer import Checkpointer
from common.devices import emulates_bf16
from recipes.data.shapes.prepared import Shape
from recipes.synthetic.toy_scene import write_toy_scene

GENERATED = {
    "deepsdf": "generated_shapes=20",
    "metasdf": "generated_shapes=8 pretrain=null",
    "nerf": "generated_views=100",
    "sceneflow": "generated_pairs=20",
}
SWITCHES = {
    "bf16": {"ACCELERATE_MIXED_PRECISION": "bf16"},
    "compiled": {"ACCELERATE_DYNAMO_BACKEND": "INDUCTOR"},
}
"""What `accelerate launch` sets for `--mixed_precision bf16` and `--dynamo_backend inductor`."""
TIMED_START = """
import runpy, sys, time, accelerate, torch
began, sys.argv = time.perf_counter(), sys.argv[1:]
try:
    runpy.run_module(sys.argv[0], run_name="__main__")
finally:
    print(time.perf_counter() - began)
"""


@dataclass
class Training:
    """A recipe's own `train` command as a contestant, which takes `steps` steps in each turn."""

    recipe: str
    spec: str
    settings: str
    steps: int
    environment: dict[str, str] = field(default_factory=dict)

    def __call__(self, turns: Turns) -> None:
        save_if_due = Checkpointer.save_if_due

        def save_and_wait(checkpointer: Checkpointer) -> None:
            save_if_due(checkpointer)
            step = checkpointer.state.step
            stopwatch = checkpointer.stopwatch
            if step == 1:
                stopwatch.follow(checkpointer.accelerator, checkpointer.model, checkpointer.optimizer)
            if step == 1 or step % self.steps == 1 % self.steps:
                turns.notes = {phase: x / sum(stopwatch.seconds.values()) for phase, x in stopwatch.seconds.items()}
                if not turns.next():
                    raise SystemExit
                stopwatch.start()

        os.environ.update(self.environment)
        settings = [f"--set={setting}" for setting in f"{self.settings} eval_every=null".split()]
        with (
            tempfile.TemporaryDirectory() as run,
            mock.patch.object(Checkpointer, "save_if_due", save_and_wait),
            joblib.parallel_config(backend="sequential"),  # Idle workers would keep this process alive for minutes.
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.suppress(SystemExit),
        ):
            import_module(f"recipes.{self.recipe}").main(["--spec", self.spec, "--run", run, *settings])


def steps_of(trainings: Sequence[Training], rounds: int = 5, warm_ups: int = 1) -> list[Result]:
    """The time of one step of each."""
    results = race(dict(zip("abcdef", trainings, strict=False)), rounds, warm_ups).values()
    return [replace(x, seconds=x.seconds / training.steps) for x, training in zip(results, trainings, strict=True)]


def overheads() -> Iterator[Row]:
    """Each `fast` spec up to its first checkpoint, on generated data."""
    for recipe, steps in {"deepsdf": 500, "metasdf": 500, "nerf": 1000, "sceneflow": 500}.items():
        (step,) = steps_of([Training(recipe, "fast", GENERATED[recipe], steps)], rounds=1, warm_ups=0)
        shares = ", ".join(f"{phase} {share:.1%}" for phase, share in step.notes.items())
        yield Row(f"`{recipe}` step of `fast`", step, None, shares)


def start_up() -> Iterator[Row]:
    for job, arguments in {"`--help`": ["--help"], "a bad spec refused": ["--spec", "fast", "--set", "sead=1"]}.items():
        commands = ([sys.executable, "-c", TIMED_START, f"recipes.{recipe}", *arguments] for recipe in GENERATED)
        slowest = max(float(subprocess.run(x, capture_output=True).stdout.split()[-1]) for x in commands)
        yield Row(job, Result(slowest, 0), None, "the slowest recipe, beyond importing torch and accelerate")


def switches() -> Iterator[Row]:
    """Each beside the same command without it."""
    trainings = [
        Training("deepsdf", "fast", "generated_shapes=20", 30),
        Training("deepsdf", "paper", "generated_shapes=2 prepared_samples=50000 batch_size=1", 1),
        Training("metasdf", "fast", GENERATED["metasdf"], 8),
        Training("nerf", "fast", "generated_views=40 grid.growth_steps=100", 50),
        Training("nerf", "paper", "generated_views=8 batch_size=128", 1),
        Training("sceneflow", "fast", GENERATED["sceneflow"], 4),
        Training("sceneflow", "paper", "generated_pairs=2 val_share=0", 1),
    ]
    for training in trainings:
        takes_hours = emulates_bf16(DEVICE) and training.spec == "paper"
        names = [name for name in SWITCHES if not (name == "bf16" and takes_hours)]
        plain, *others = steps_of([training, *(replace(training, environment=SWITCHES[x]) for x in names)], 3, 3)
        for name, result in zip(names, others, strict=True):
            yield Row(f"`{training.recipe}` step of `{training.spec}`, {name}", result, plain)


def scale(pair: Path | None) -> Iterator[Row]:
    """Each beside the same with the usual amount of data."""
    with toy_shapes(8) as shapes, tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for shape in shapes:
            shape.prepare(500_000)
        data = {count: f"data={linked_shapes(shapes, folder / str(count), count)}" for count in (500, 5000, 50_000)}
        for recipe, spec, settings, steps, most in (
            ("deepsdf", "paper", "batch_size=4 test_share=0", 1, 50_000),
            ("metasdf", "fast", "pretrain=null test_share=0 val_share=0", 8, 5000),
        ):
            usual, many = steps_of([Training(recipe, spec, f"{data[x]} {settings}", steps) for x in (500, most)], 3)
            yield Row(f"`{recipe}` step of `{spec}`, {most:,} shapes on disk", many, usual, "baseline: 500")

        write_toy_scene(folder / "scene", 100, side=200)
        data = {count: f"data={repeated_views(folder / 'scene', count)}" for count in (100, 1000)}
        usual, many = steps_of([Training("nerf", "fast", settings, 30) for settings in data.values()])
        yield Row("`nerf` step of `fast`, 1,000 views of 200×200", many, usual, "baseline: 100")

    yield from sceneflow.large_cloud(pair)


def linked_shapes(shapes: list[Shape], folder: Path, count: int) -> Path:
    """A prepared folder of many shapes, whose files are links to those of a few."""
    for kind in ("SdfSamples", "SurfaceSamples", "NormalizationParameters"):
        for index in range(count):
            link = Shape(f"toy/all/{index}", folder).file(kind)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(shapes[index % len(shapes)].file(kind))
    return folder


def repeated_views(scene: Path, count: int) -> Path:
    """A capture of many views, which are those of a Blender scene over and over."""
    cameras = json.loads((scene / "transforms_train.json").read_bytes())
    folder = scene.with_name(f"views-{count}")
    frames = [cameras["frames"][index % len(cameras["frames"])] for index in range(count)]
    folder.mkdir()
    for index, frame in enumerate(frames):
        (folder / f"{index}.png").symlink_to(scene / f"{frame['file_path']}.png")
    frames = [frame | {"file_path": f"{index}.png"} for index, frame in enumerate(frames)]
    (folder / "transforms.json").write_text(json.dumps(cameras | {"frames": frames}))
    return folder
