"""What each method's paper is about, over three seeds, beside a baseline that trains for as long.

    python -m benchmarks.claims FOLDER [meta-learning] [matching] [adaptation] [--drives DIR --scored PATH...]

Runs are kept in FOLDER, and those that are finished are not made again. Each has one core.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mean

import numpy as np
from joblib import Parallel, delayed

from benchmarks import claim_data
from benchmarks.furniture import write_furniture
from common.compare.comparison import compare
from common.compare.statistics import difference
from common.metrics import read_rows
from common.workers import cores_per_process
from recipes.data.sweeps.pairs import read_pair
from recipes.synthetic.lidar import Drive
from recipes.synthetic.simulated import HELD_OUT_SEEDS, write_pair

CLAIMS = ("meta-learning", "matching", "adaptation")
SEEDS = range(3)
NUM_SHAPES, TEST_SHAPES = 600, 20
Arms = Mapping[str, Sequence[Path]]
"""By name, a setting's runs. The first is the baseline."""


def command(recipe: str, *words: object) -> None:
    """It is passed over if its `--run` has scores. Words with `=` are settings."""
    arguments = [f"--set={x}" if isinstance(x, str) and "=" in x else str(x) for x in (*words, "threads=1")]
    if not Path(arguments[arguments.index("--run") + 1], "results.json").exists():
        line = [sys.executable, "-m", f"recipes.{recipe}", *arguments]
        done = subprocess.run(line, capture_output=True, text=True, env=os.environ | {"IGL_NUM_THREADS": "1"})
        if done.returncode:
            raise RuntimeError(f"{' '.join(line)}\n{done.stdout[-1000:]}{done.stderr}")


def in_parallel(recipe: str, commands: Sequence[Sequence[object]]) -> None:
    Parallel(cores_per_process(), backend="threading")(delayed(command)(recipe, *words) for words in commands)


def train(recipe: str, folder: Path, settings: Mapping[str, Sequence[object]]) -> Arms:
    arms = {name: [folder / name / str(seed) for seed in SEEDS] for name in settings}
    runs = [(name, seed) for seed in SEEDS for name in settings]
    in_parallel(recipe, [(*settings[x], "--run", arms[x][seed], f"seed={seed}", "eval_every=null") for x, seed in runs])
    return arms


def scored_on(pairs: Path, arms: Arms) -> Arms:
    """The flow networks' scores on other pairs."""
    scored = {name: [run.with_name(f"{run.name}-on-{pairs.name}") for run in runs] for name, runs in arms.items()}
    runs = [pair for name in arms for pair in zip(arms[name], scored[name], strict=True)]
    in_parallel("sceneflow", [("evaluate", "--resume", a, "--run", b, f"val_data={pairs}") for a, b in runs])
    return scored


def show(title: str, score: str, arms: Arms, trained: Arms | None = None) -> None:
    print(f"\n{title}\n\n| Setting | Training, s | {score} | Difference, with its 95 % interval |\n|---|---|---|---|")
    first = next(iter(arms.values()))
    for name, runs in arms.items():
        cell = [*compare([*dict.fromkeys([*first, *runs])], [score]).cells[score].values()][-1]
        if cell.num_runs != len(runs):
            raise RuntimeError(f"The runs of {name} were made by different code. Delete them.")
        gap = f"{found.mean:+.4f} ± {found.margin:.4f}" if (found := cell.difference) and found.margin else ""
        seconds = mean(max(row.get("seconds", 0) for row in read_rows(run)) for run in (trained or arms)[name])
        print(f"| {name} | {seconds:.0f} | {cell.mean:.4f} | {gap} |", flush=True)


def meta_learning(folder: Path) -> None:
    """A quarter of `dense`, on generated furniture. A meta-training step costs 1.6 to 1.9 supervised ones."""
    meshes = folder / "furniture"
    data = folder / "prepared"
    write_furniture(meshes, NUM_SHAPES)
    preparing = "--spec", "dense", "--run", folder / "preparing", f"data={meshes}", "prepared_samples=20000"
    command("metasdf", "prepare", *preparing, "--output", data)
    names = sorted((path.stem for path in meshes.iterdir()), key=lambda name: name.split("-")[1])
    (split := folder / "test.json").write_text(json.dumps({"meshes": {"all": names[:TEST_SHAPES]}}))
    for points, steps in ((300, 1230), (3000, 1330)):
        both = "--spec", "dense", f"data={data}", f"test_split={split}", f"points={points}", "val_share=0"
        rest = "augment.rotation=0", "lr.ramp=30", "resolution=96"
        settings = {
            "supervised": (*both, *rest, f"pretrain={steps}", f"steps={steps}"),
            "meta-learnt": (*both, *rest, "pretrain=700", "steps=1030"),
        }
        arms = train("metasdf", folder / f"{points}-points", settings)
        show(f"FS-SDF on {TEST_SHAPES} unseen shapes, from {points} points", "iou", arms)


def matching(folder: Path) -> None:
    """The bundled HPLFlowNets on their held-out pairs, and on the same with each object's motion reversed."""
    simulated = "simulated.streets=100", "simulated.held_out=8"
    arms = train("sceneflow", folder, {"fast": ("--spec", "fast", *simulated), "demo": ("--spec", "demo")})
    for name, runs in arms.items():
        data = next(runs[0].glob("generated-*"))
        control = folder / "shuffled" / name
        control.mkdir(parents=True, exist_ok=True)
        items = json.loads((runs[0] / "results.json").read_bytes())["items"]
        for item in items:
            write_pair(control / Path(item).name, claim_data.with_reversed_motions(read_pair((data / item,))))
        icp = item_scores(runs[:1], "epe3d_moving_icp")
        print(f"\nHPLFlowNet's `{name}` on the moving points of {icp.shape[1]} pairs, where ICP has {icp.mean():.3f}\n")
        for targets, scored in (("true", runs), ("shuffled", scored_on(control, {name: runs})[name])):
            errors = item_scores(scored, "epe3d_moving")
            gap = difference(errors, icp, same_seeds=False)
            print(f"- With {targets} targets: {errors.mean():.3f}, or {gap.mean:+.3f} ± {gap.margin:.3f}", flush=True)


def item_scores(runs: Sequence[Path], score: str) -> np.ndarray:
    """[runs, items], in the order of the items' names."""
    results = (json.loads((run / "results.json").read_bytes())["items"] for run in runs)
    return np.array([[item[score] for _, item in sorted(items.items()) if score in item] for items in results])


def adaptation(folder: Path, drives: Path | None, scored: Sequence[Path]) -> None:
    """Without `drives`, both the unlabelled pairs and the scored ones are simulated."""
    source = folder / "simulated"
    command("sceneflow", "--spec", "simulated", "--run", source, "eval_every=null")
    if not drives:
        drives, *scored = folder / "unlabelled", folder / "labelled"
        for part, seeds in ((drives, range(12, 72)), (scored[0], range(12))):
            part.mkdir(exist_ok=True)
            for seed in seeds:
                pair = Drive(2 * HELD_OUT_SEEDS + seed, "twin32").pair()
                write_pair(part / f"{seed}.npz", replace(pair, ego_motion=None))
    generated = next(source.glob("generated-*"))
    adapt = "--spec", "adapt", f"init_from={source}", f"data={drives}", "simulated.streets=600", "simulated.held_out=12"
    settings = {
        "more simulation": ("--spec", "simulated", f"init_from={source}", "steps=3500", "lr.initial=1.5e-3"),
        "mean teacher": (*adapt, "loss=teacher", "steps=250", "lr.initial=1e-3"),
        "solver": adapt,
    }
    for run in (folder / name / str(seed) for name in settings for seed in SEEDS):
        if not run.exists():  # They all learn from the same streets.
            run.mkdir(parents=True)
            (run / generated.name).symlink_to(generated)
    arms = {"simulated": [source], **train("sceneflow", folder, settings)}
    for path in scored:
        pairs = claim_data.labelled_pairs(path, folder / path.name) if (path / "labels").is_dir() else path
        show(f"The pillar network on {path.name}", "epe3d_moving", scored_on(pairs, arms), arms)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.claims", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("claims", nargs="*", default=CLAIMS, help=f"by default {' '.join(CLAIMS)}")
    parser.add_argument("--drives", type=Path, help="a folder of unlabelled sweeps to adapt to")
    parser.add_argument("--scored", type=Path, nargs="+", default=[], help="labelled pairs; or see benchmarks.odometry")
    args = parser.parse_args(argv)
    if unknown := set(args.claims) - {*CLAIMS}:
        parser.error(f"there is no claim {', '.join(sorted(unknown))}")
    folder = args.folder.absolute()
    if "meta-learning" in args.claims:
        meta_learning(folder / "meta-learning")
    if "matching" in args.claims:
        matching(folder / "matching")
    if "adaptation" in args.claims:
        adaptation(folder / "adaptation", args.drives, args.scored)


if __name__ == "__main__":
    main()
