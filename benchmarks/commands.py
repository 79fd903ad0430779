"""Whole commands besides training, on generated data of one size and of ten times that.

python -m benchmarks.commands [meshes] [shapes] [poses] [scenes] [flows] [experiments]
"""

import json
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import joblib
import numpy as np
import trimesh
from PIL import Image

from benchmarks.corner import photograph_a_corner
from benchmarks.runs import linked_shapes, repeated_views
from benchmarks.shapes import toy_shapes
from benchmarks.timing import Row, Turns, race
from recipes.io.video import write_video
from recipes.outputs.viewer import Viewer
from recipes.synthetic.toy_scene import write_toy_scene
from recipes.synthetic.toy_shapes import write_toy_shapes
from recipes.synthetic.toy_streets import toy_street, write_toy_streets

SPLAT_COLUMNS = "x y z f_dc_0 f_dc_1 f_dc_2 opacity scale_0 scale_1 scale_2 rot_0 rot_1 rot_2 rot_3"


@dataclass
class Commands:
    """A contestant. Each line has a recipe's name, or `compare`, and its arguments. Importing that is not timed."""

    folder: Path
    lines: Sequence[str]

    def __call__(self, turns: Turns) -> None:
        commands = [line.split() for line in self.lines]
        modules = [import_module("common.compare.__main__" if x == "compare" else f"recipes.{x}") for x, *_ in commands]
        os.chdir(self.folder)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Also for the processes of a sweep.
        logging.disable(logging.WARNING)
        while turns.next():
            began = sum(os.times()[:4])
            for module, (_, *words) in zip(modules, commands, strict=True):
                _call(module.main, words)
            turns.notes["processor"] = sum(os.times()[:4]) - began


def _call(main: Callable[[list[str]], None], words: list[str]) -> None:
    with (
        joblib.parallel_config(backend="sequential"),  # Idle workers would keep this process alive for minutes.
        mock.patch.object(Viewer, "work", side_effect=SystemExit(0)),  # By then it is ready for a browser.
    ):
        try:
            main(words)
        except SystemExit as end:
            if end.code:
                raise


class Bench:
    """Commands run in one folder, so that their paths are short and have no spaces."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def do(self, *lines: str) -> None:
        race({"": Commands(self.folder, lines)}, rounds=1, warm_ups=0)

    def row(self, job: str, size: int, line: str, make: Callable[[int], object] = lambda _: None) -> Row:
        """`{n}` in `job` and `line` stands for the size, whose data `make` writes; `{numbers}` counts up to it."""
        make(size), make(10 * size)
        lines = {n: line.format(n=n, numbers=",".join(map(str, range(min(n, 1000))))) for n in (size, 10 * size)}
        commands: dict[str, Callable[[Turns], None]] = {str(n): Commands(self.folder, [x]) for n, x in lines.items()}
        usual, many = race(commands, rounds=1, warm_ups=0).values()
        spent = f"{many.notes['processor']:.1f} s and {usual.notes['processor']:.1f} s of processor time"
        return Row(job.format(n=f"{10 * size:,}"), many, usual, f"baseline: {size:,}; {spent}")


def meshes(bench: Bench) -> Iterator[Row]:
    folder = bench.folder
    line = "deepsdf prepare --spec fast --set data=meshes-{n} --run prepare-{n}"
    yield bench.row("`deepsdf prepare`, {n} meshes", 10, line, lambda n: write_toy_shapes(folder / f"meshes-{n}", n))


def shapes(bench: Bench) -> Iterator[Row]:
    folder = bench.folder
    with toy_shapes(8) as few:
        for count in (30_000, 300_000):
            points, _ = trimesh.sample.sample_surface(trimesh.load_mesh(few[-1].mesh), count, seed=0)
            np.save(folder / f"scan-{count}.npy", points)
        linked_shapes(few[:4], folder / "trained", 4)
        linked_shapes(few[4:], folder / "unseen", 20)
        for recipe, steps in (("deepsdf", 300), ("metasdf", 100)):  # Enough for a surface, on which the time depends.
            bench.do(f"{recipe} --spec fast --set data=trained --set test_share=0 --set steps={steps} --run {recipe}")
            line = f"{recipe} evaluate --resume {recipe} --set data=unseen --run {recipe}-scored-{{n}}"
            line += " --set test_split=split-{n}.json"
            yield bench.row(f"`{recipe} evaluate`, {{n}} shapes", 2, line, partial(_write_split, folder))
            line = f"{recipe} predict --resume {recipe} --input scan-{{n}}.npy --run {recipe}-fitted-{{n}}"
            yield bench.row(f"`{recipe} predict`, a scan of {{n}} points", 30_000, line)
    line = "deepsdf predict --spec single --input scan-{n}.npy --run single-{n}"
    yield bench.row("`deepsdf predict --spec single`, {n} points", 30_000, line)


def _write_split(folder: Path, count: int) -> None:
    (folder / f"split-{count}.json").write_text(json.dumps({"toy": {"all": list(map(str, range(count)))}}))


def poses(bench: Bench) -> Iterator[Row]:
    def walk(count: int) -> list[np.ndarray]:
        along = np.linspace(-1, 1, count)
        photos, _ = photograph_a_corner(np.column_stack([along, 0.5 * np.sin(3 * along), 0.4 * along**2]))
        return [np.dstack([photo] * 3) for photo in photos]

    def photograph(count: int) -> None:
        (bench.folder / f"photos-{count}").mkdir()
        for index, photo in enumerate(walk(count)):
            Image.fromarray(photo).save(bench.folder / f"photos-{count}" / f"{index}.jpg", quality=95)

    def film(count: int) -> None:
        write_video(bench.folder / f"{count}.mp4", walk(count), 320, 240)

    if find_spec("pycolmap"):
        line = "nerf prepare --spec fast --set data=photos-{n} --run posed-{n}"
        yield bench.row("`nerf prepare`, {n} bare photos of 320×240", 15, line, photograph)
        line = "nerf prepare --spec fast --set data={n}.mp4 --set prepared_frames=8 --run filmed-{n}"
        yield bench.row("`nerf prepare`, 8 of a video's {n} frames of 320×240", 300, line, film)


def scenes(bench: Bench) -> Iterator[Row]:
    folder = bench.folder
    random = np.random.default_rng(0)

    def scatter(count: int) -> None:
        rows = random.normal(size=(count, 14)) * np.repeat([0.4, 1, 0.3, 1], [3, 4, 3, 4])
        rows[:, 7:10] -= 4.5
        names = "".join(f"property float {name}\n" for name in SPLAT_COLUMNS.split())
        header = f"ply\nformat binary_little_endian 1.0\nelement vertex {count}\n{names}end_header\n"
        (folder / f"{count}.splat.ply").write_bytes(header.encode() + rows.astype("<f4").tobytes())

    write_toy_scene(folder / "scene", 16, side=200)
    bench.do("nerf --spec fast --set data=scene --set steps=150 --set grid.growth_steps=100 --run grid")
    line = "nerf evaluate --resume grid --set data=views-{n} --set holdout_every=2 --run scored-{n}"
    yield bench.row(
        "`nerf evaluate`, grid, half of {n} views of 200×200", 16, line, partial(repeated_views, folder / "scene")
    )
    line = "nerf predict --resume grid --set video_frames={n} --output {n}-frames.mp4 --run flown-{n}"
    yield bench.row("`nerf predict`, grid, a video of {n} frames", 24, line)

    splats = "--spec fast --set data=scene --resume {n}.splat.ply --run splats-{n}"
    line = f"splats predict {splats} --output {{n}}-again.splat.ply"
    yield bench.row("`splats predict`, {n} splats from and to PLY", 100_000, line, scatter)
    bench.do(f"splats evaluate {splats.format(n=100_000)}")  # Compiles the rasteriser.
    line = f"splats predict {splats} --set resolution=64 --output {{n}}.glb"
    yield bench.row("`splats predict`, {n} splats to a GLB of 64³", 100_000, line)
    if find_spec("viser"):
        yield bench.row("`splats view`, until {n} splats are served", 100_000, f"splats view {splats} --port 0")


def flows(bench: Bench) -> Iterator[Row]:
    def scan(count: int) -> None:
        pair = toy_street(0, beams=64, columns=count // 40, length=40.0, ground=True)
        for name, cloud in (("a", pair.source), ("b", pair.target)):
            np.save(bench.folder / f"{name}-{count}.npy", np.random.default_rng(0).permutation(cloud)[:count])

    bench.do("sceneflow --spec fast --set generated_pairs=4 --set steps=2 --run flow")
    line = "sceneflow evaluate --resume flow --set data=pairs-{n} --set val_share=0.5 --run flow-scored-{n}"
    yield bench.row(
        "`sceneflow evaluate`, half of {n} pairs", 16, line, lambda n: write_toy_streets(bench.folder / f"pairs-{n}", n)
    )
    line = "sceneflow predict --spec label_free --input a-{n}.npy b-{n}.npy --run solved-{n}"
    yield bench.row("`sceneflow predict --spec label_free`, {n} points", 100_000, line, scan)


def experiments(bench: Bench) -> Iterator[Row]:
    starter = "starter --spec demo --set steps=2"
    yield bench.row("`--sweep`, {n} runs of two steps", 3, f"{starter} --sweep seed={{numbers}} --run sweep-{{n}}")

    def train_many(count: int) -> None:
        bench.do(
            *(f"{starter} --set seed={k // 2} --set width={8 + k % 2} --run runs-{count}/{k}" for k in range(count))
        )

    yield bench.row("`common.compare`, {n} runs to a page", 6, "compare runs-{n} --output {n}.html", train_many)

    def train_on(count: int) -> None:
        data = linked_shapes(few, bench.folder / f"linked-{count}", count).name
        settings = f"--set data={data} --set test_share=0 --set steps=1 --set memory_gb=0"
        bench.do(f"deepsdf --spec fast {settings} --run space-{count}")

    with toy_shapes(1) as few:
        line = "deepsdf export --run space-{n} --set format=hub --output shared-{n}"
        yield bench.row("`deepsdf export` to share, {n} shapes", 500, line, train_on)


GROUPS = {group.__name__: group for group in (meshes, shapes, poses, scenes, flows, experiments)}


def rows(groups: Iterable[str] = GROUPS) -> Iterator[Row]:
    for group in groups:
        with tempfile.TemporaryDirectory() as folder:
            yield from GROUPS[group](Bench(Path(folder)))


if __name__ == "__main__":
    print(Row.HEADER)
    for row in rows(sys.argv[1:] or GROUPS):
        print(row, flush=True)
