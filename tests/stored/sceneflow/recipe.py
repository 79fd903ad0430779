"""HPLFlowNet (Gu et al. 2019), and a solver that needs no labels: how every point moves between two clouds.

    accelerate launch recipes/sceneflow.py --spec demo
    accelerate launch recipes/sceneflow.py predict --spec label_free --input 000000.bin 000001.bin
    accelerate launch recipes/sceneflow.py --spec fast --set data=PAIRS
    accelerate launch recipes/sceneflow.py --spec configs/train_on_ft3d.yaml

The flow of a point of the source cloud leads to where that point is in the target cloud's frame, so it includes the
sensor's own motion. Inside, lengths are metres, and x is left, y up and z ahead.
"""

# Axes: B pairs, N source points, M target points.

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from accelerate import Accelerator
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from common import cli, draws
from common.batches import Cut
from common.checkpoints import Checkpoint
from common.clock import Clock
from common.console import log, progress
from common.devices import accelerator_options, compile_if_asked
from common.errors import UserError
from common.logbook import Logbook
from common.metrics import means
from common.profiling import Stopwatch
from common.report import write_report
from common.run import Run
from common.schedules import Schedule
from recipes import SPECS
from recipes.data.splits import seeded_share
from recipes.data.sweeps.collection import Entry, Pairs, PairSpec
from recipes.data.sweeps.finding import find_pairs, note_of, pairs_to_score
from recipes.data.sweeps.pairs import Pair
from recipes.data.sweeps.scores import beside_baselines, flow_scores, picture_from_above
from recipes.data.sweeps.sequences import Inputs
from recipes.legacy import sceneflow as legacy
from recipes.models.flow import label_free, lattice
from recipes.models.flow.hplflownet import HPLFlowNet, NetworkSpec
from recipes.models.flow.label_free import Aligned, LabelFreeSpec

CPU_POINTS = 8192
"""On a CPU, a part of a batch has about this many source points at most."""
NUM_PICTURES = 4


class Spec(PairSpec):
    model_keys = tuple(f"network.{key}" for key in NetworkSpec.architecture)
    input_keys = ("rigid_first",)

    method: Literal["network", "label_free"] = "network"
    """A trained network, or an optimisation for each pair that needs no checkpoint."""
    network: NetworkSpec = NetworkSpec()
    """HPLFlowNet."""
    label_free: LabelFreeSpec = LabelFreeSpec()
    """The optimisation. Its `reach` is also that of loss: label_free."""
    rigid_first: bool = False
    """Find the sensor's motion by ICP and give it to the ground. The network sees the rest, and learns what is left."""
    batch_size: PositiveInt = 1
    """Pairs in the whole batch, however many processes share it."""
    loss: Literal["epe", "label_free"] = "epe"
    """The mean distance from the true flow; or, without labels, how well the moved source lies on the target."""
    roughness_weight: NonNegativeFloat = 1.0
    """loss: label_free adds this much of the differences between neighbours' flows."""
    lr: Schedule = Schedule(initial=1e-4)
    """Adam's rate: a number or a schedule."""
    reset_lr: bool = False
    """Start the schedule again when resuming. Acts once, not again when the same command continues."""


@dataclass
class Task:
    """What the network is given of a pair, on its device."""

    source: Tensor
    """[N, 3], moved by `rigid`."""
    target: Tensor
    rigid: Tensor
    """[N, 3] the part of the flow that is known beforehand."""
    standing: tuple[Tensor, Tensor]
    """Rows of the source and of the target that are not ground, if that was asked; else all."""
    shown: tuple[Tensor, Tensor]
    """Rows that the network sees."""

    @classmethod
    def of(cls, spec: Spec, pair: Pair, device: torch.device) -> "Task":
        everything = [np.arange(len(cloud)) for cloud in (pair.source, pair.target)]
        rigid, standing = np.zeros_like(pair.source), everything
        if spec.rigid_first or spec.loss == "label_free":
            aligned = Aligned.of(pair.source, pair.target, pair.has_ground)
            rigid = aligned.rigid if spec.rigid_first else rigid
            standing = list(map(np.flatnonzero, aligned.standing)) if all(map(np.any, aligned.standing)) else everything
        arrays = pair.source + rigid, pair.target, rigid, *standing, *(standing if spec.rigid_first else everything)
        source, target, known, *rows = (torch.from_numpy(x).to(device) for x in arrays)
        return cls(source, target, known, (rows[0], rows[1]), (rows[2], rows[3]))


def residual_flows(model: HPLFlowNet, tasks: list[Task]) -> list[Tensor]:
    """For each task, the [N, 3] flow on top of its rigid part. It is zero on the rows that the network does not see."""
    flows = model([task.source[task.shown[0]] for task in tasks], [task.target[task.shown[1]] for task in tasks])
    return [torch.zeros_like(task.source).index_copy(0, task.shown[0], x) for task, x in zip(tasks, flows, strict=True)]


def pair_losses(spec: Spec, pair: Pair, task: Task, residual: Tensor) -> dict[str, Tensor]:
    """The terms of one pair's loss, in metres."""
    if spec.loss == "epe":
        return {
            "epe3d": (task.rigid + residual - torch.as_tensor(pair.flow, device=residual.device)).norm(dim=1).mean()
        }
    # The ground is left out: its rings move with the sensor, and would teach that nothing else does.
    source, flow, target = task.source[task.standing[0]], residual[task.standing[0]], task.target[task.standing[1]]
    return {
        "chamfer": label_free.chamfer_costs(source + flow, target, spec.label_free.reach).mean() / 2,
        "roughness": spec.roughness_weight * label_free.roughness(source, flow).mean(),
    }


def train_step(
    spec: Spec,
    model: HPLFlowNet,
    optimizer: torch.optim.Optimizer,
    pairs: Pairs,
    clock: Clock,
    cut: Cut,
    stopwatch: Stopwatch,
) -> dict[str, float]:
    """One update at the optimiser's rate. Returns the loss, a mean over pairs, and its terms."""
    accelerator, ids = cut.accelerator, clock.next_batch().tolist()
    for places in cut.parts(len(ids), list(model.parameters())):
        with cut.retry_if_out_of_memory():
            drawn = [
                pairs.draw(ids[place], spec.loss == "epe", spec.seed, "train", clock.step, place, augment=True)
                for place in places.tolist()
            ]
            if not (drawn := [pair for pair in drawn if not pair.is_empty]):
                continue
            stopwatch.lap("data")
            tasks = [Task.of(spec, pair, accelerator.device) for pair in drawn]
            stopwatch.lap("align")
            with accelerator.autocast():
                residuals = residual_flows(model, tasks)
            stopwatch.lap("forward")
            losses = [pair_losses(spec, *members) for members in zip(drawn, tasks, residuals, strict=True)]
            terms = {name: torch.stack([loss[name] for loss in losses]).sum() / len(ids) for name in losses[0]}
            stopwatch.lap("loss")
            accelerator.backward(sum(terms.values()))
            cut.add(terms)
            stopwatch.lap("backward")
    values = cut.sum()
    optimizer.step()
    stopwatch.lap("update")
    return values


def part_size(spec: Spec, device: torch.device) -> int:
    """The most pairs that go through the network at once."""
    return min(
        lattice.MAX_CLOUDS // 2, max(1, CPU_POINTS // (spec.points or CPU_POINTS)) if device.type == "cpu" else 1 << 30
    )


def open_pairs(spec: Spec, entries: list[Entry], labelled: bool) -> Pairs:
    return Pairs(entries, spec, lattice.farthest(spec.network.scales)).check(labelled)


def schedule_start(run: Run[Spec], start: Checkpoint | None) -> list[int]:
    """The step and the epoch that the schedule counts from."""
    if start and run.spec.reset_lr and (run.went_back or not start.state["spec"].get("reset_lr")):
        log.info("The schedule starts again.")
        return [start.step, start.state["clock"]["epochs_done"]]
    return start.state.get("schedule_start", [0, 0]) if start else [0, 0]


def train(run: Run[Spec]) -> None:
    spec, accelerator = run.spec, run.accelerator
    start, entries = run.starting_point(), find_pairs(run)
    if not entries[0]:
        raise UserError(f"{spec.data} has only pairs to score, as KITTI does. Use evaluate, or name other `data`.")
    pairs, held_out = (open_pairs(spec, part, spec.loss == "epe") for part in entries)
    torch.manual_seed(spec.seed)
    model = HPLFlowNet(spec.network).to(accelerator.device)
    compile_if_asked(accelerator, model.head)  # The rest is sorting and searching, with other sizes at every step.
    optimizer = accelerator.prepare(torch.optim.Adam(model.parameters(), fused=True))
    clock, since = Clock(spec, len(pairs)), schedule_start(run, start)
    log.info(f"{len(pairs)} pairs to train on, and {len(held_out)} held out.")

    evaluations = {"val": spec.eval_every if held_out else None}
    notes = {"schedule_start": since, "pairs": note_of(*entries)}
    with Logbook(run, model, optimizer, clock, start, evaluations, notes) as book:
        cut = Cut(
            accelerator, spec.gradient_accumulation_steps, part_size(spec, accelerator.device), "points", book.stop
        )
        while book.running:
            if book.due:
                with book.scoring():
                    items = validate(run, model, held_out)
                    scores = {f"val/{name}": value for name, value in means(items.values()).items()}
                    book.record_scores(scores, scores.get("val/loss"), items)
            else:
                optimizer.param_groups[0]["lr"] = rate = spec.lr.rate(clock, since)
                book.record_step(train_step(spec, model, optimizer, pairs, clock, cut, book.stopwatch) | {"lr": rate})
    evaluate(run, model.eval(), clock.step, held_out)


@torch.no_grad()
def validate(run: Run[Spec], model: HPLFlowNet, pairs: Pairs) -> dict[str, dict[str, float]]:
    """Each pair's loss, and its scores if there are labels, on the same points every time. The worst is first."""
    items = {}
    for index in run.share(range(len(pairs))):
        name = pairs.entries[index].name
        if (pair := pairs.draw(index, run.spec.loss == "epe", "val", name)).is_empty:
            continue
        (residual,) = residual_flows(model, [task := Task.of(run.spec, pair, run.accelerator.device)])
        items[name] = {"loss": sum(term.item() for term in pair_losses(run.spec, pair, task, residual).values())}
        items[name] |= {} if pair.flow is None else flow_scores(pair, (task.rigid + residual).cpu().numpy())
    return dict(sorted(run.gather(items).items(), key=lambda item: -item[1]["loss"]))


@torch.no_grad()
def estimate(spec: Spec, model: HPLFlowNet | None, pair: Pair) -> np.ndarray:
    """[N, 3] flow of every source point: by the network, or else by the label-free solver."""
    if model is None:
        return label_free.solve(pair.source, pair.target, spec.label_free, pair.has_ground)
    task, random = Task.of(spec, pair, next(model.parameters()).device), draws.generator("shares")
    # The clouds are dealt into random shares, each as dense as the clouds that the network learnt from.
    counts = [max(1, round(len(cloud) / (spec.points or len(cloud)))) for cloud in (pair.source, pair.target)]
    sources, targets = (
        rows[random.permutation(len(rows))].chunk(n) for rows, n in zip(task.shown, counts, strict=True)
    )
    shares = (replace(task, shown=shown) for shown in zip(sources, cycle(targets)))
    return sum((residual_flows(model, [share])[0] for share in shares), task.rigid).cpu().numpy()


def evaluate(run: Run[Spec], model: HPLFlowNet | None, step: int, pairs: Pairs) -> None:
    """Score every pair beside zero flow and ICP, and write the report."""
    names, items, shown = [entry.name for entry in pairs.entries], {}, {}
    pictured = seeded_share(names, NUM_PICTURES, 0)
    with progress("Evaluating", len(run.share(names)), show=run.is_main) as advance:
        for index in run.share(range(len(names))):
            name, pair = names[index], pairs.draw(index, run.spec.loss == "epe", "val", names[index])
            if not pair.is_empty:
                items[name], rigid = beside_baselines(pair, flow := estimate(run.spec, model, pair))
                if name in pictured:
                    shown[name] = picture_from_above(pair, flow, rigid)
            items.setdefault(name, {})
            advance(name)
    items = dict(sorted(run.gather(items).items(), key=lambda item: -item[1].get("epe3d", np.inf)))
    then = ["predict", "--input", *pairs.example_input()]
    run.finish(step, means(items.values()), items if any(items.values()) else {}, run.gather(shown), then=then)


def predict(run: Run[Spec], model: HPLFlowNet | None) -> None:
    """The flow from each input cloud to the next, and a report with pictures of it."""
    spec, items, shown = run.spec, {}, {}
    inputs = Inputs(run.args.input, run.args.output or run.folder / "predictions", spec)
    inputs.check(lattice.farthest(spec.network.scales))
    with progress("Estimating", len(run.share(inputs.stems)), show=run.is_main) as advance:
        for index in run.share(range(len(inputs.stems))):
            stem, (pair, finite) = inputs.stems[index], inputs.read(index)
            inputs.write(index, flow := estimate(spec, model, pair), finite)
            if index < NUM_PICTURES or pair.flow is not None:
                scores, rigid = beside_baselines(pair, flow)
                if scores:
                    items[stem] = scores
                if index < NUM_PICTURES:
                    shown[stem] = picture_from_above(pair, flow, rigid)
            advance(stem)
    items, shown = run.gather(items), run.gather(shown)
    log.info(f"Flow: {inputs.path(0) if len(inputs.stems) == 1 else inputs.folder}")
    if not (run.folder / "spec.json").exists():
        run.finish(0, means(items.values()), items, shown)
    elif run.is_main:  # The run's own report is that of its training or evaluation.
        results = {"step": 0, "metrics": means(items.values()), "items": items}
        (folder := run.folder / "predictions").mkdir(exist_ok=True)
        write_report(folder, run.args.recipe, spec.model_dump(mode="json"), results, shown)
        log.info(f"Report: {folder / 'report.html'}")


def restore(spec: Spec, checkpoint: Checkpoint) -> HPLFlowNet:
    model = HPLFlowNet(spec.network)
    checkpoint.load_weights(model)
    return model.eval()


def load_run(path: str | Path) -> tuple[Spec, HPLFlowNet]:
    """For a notebook: the spec and the trained network, on the CPU, of a run or of one of its checkpoints."""
    spec, checkpoint = cli.open_run(Spec, path)
    return spec, restore(spec, checkpoint)


def main(argv: Sequence[str] | None = None) -> None:
    with cli.command_line():
        args, spec = cli.parse(Spec, __file__, __doc__, SPECS / "sceneflow", legacy, argv)
        if spec.method == "label_free" and args.command in ("train", "export"):
            raise UserError(f"method: label_free has no weights to {args.command}. Use predict or evaluate.")
        with Run(args, spec, Accelerator(**accelerator_options()), legacy.read_checkpoint) as run:
            if args.command == "train":
                return train(run)
            if args.command == "prepare":
                counts = [len(open_pairs(spec, entries, labelled=False)) for entries in find_pairs(run)]
                return log.info(f"{counts[0]} pairs to train on and {counts[1]} held out. They need no preparing.")
            checkpoint = run.checkpoint() if spec.method == "network" else None
            model = restore(spec, checkpoint).to(run.accelerator.device) if checkpoint else None
            if args.command == "evaluate":
                trained = checkpoint or run.shelf.latest()  # The solver is scored on what a network is scored on.
                entries = pairs_to_score(run, trained.state.get("pairs") if trained else None)
                pairs = open_pairs(spec, entries, labelled=spec.loss == "epe")
                evaluate(run, model, checkpoint.step if checkpoint else 0, pairs)
            elif args.command == "predict":
                predict(run, model)
            elif checkpoint and run.is_main:
                file = legacy.write_checkpoint(args.output, checkpoint, spec.network, spec.lr.initial)
                log.info(f"Checkpoint: {file}")


if __name__ == "__main__":
    main()
