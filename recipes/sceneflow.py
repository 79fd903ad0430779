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

import common.threads  # noqa: F401  Before torch: keeps its threads from spinning on a busy machine.

# isort: split
import numpy as np
import torch
from accelerate import Accelerator
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from common import cli, draws
from common.batches import MicroBatches, retry_on_out_of_memory
from common.checkpointer import Checkpointer
from common.checkpoints import Checkpoint
from common.console import log
from common.devices import accelerator_options, compile_if_asked, set_threads
from common.errors import UserError
from common.files import require_writable
from common.metrics import means
from common.report.page import write_report
from common.resumable import Results
from common.run import Run
from common.schedules import Schedule
from common.state import TrainState
from recipes import SPECS
from recipes.data.splits import seeded_share
from recipes.data.sweeps.collection import Entry, Pairs, PairSpec
from recipes.data.sweeps.finding import scoring_split, training_split
from recipes.data.sweeps.pairs import Pair
from recipes.data.sweeps.sequences import Sweeps
from recipes.evaluation.flow import beside_baselines, flow_scores, picture_from_above
from recipes.legacy import sceneflow as legacy
from recipes.models.flow import label_free, lattice
from recipes.models.flow.hplflownet import HPLFlowNet, NetworkSpec
from recipes.models.flow.label_free import Aligned, LabelFreeSpec
from recipes.outputs.flows import FlowFiles

CPU_POINTS = 8192
"""On a CPU, a micro-batch has about this many source points at most."""
FEW_POINTS = 1024
"""A step on so few is thousands of tiny operations: threads gain nothing, and on a busy machine wait for each other."""
NUM_PICTURES = 4

Outcome = tuple[dict[str, float], np.ndarray | None]
"""A pair's scores, and a picture if it is one of those shown."""


class Spec(PairSpec):
    model_keys = tuple(f"network.{key}" for key in NetworkSpec.architecture)
    input_keys = ("rigid_first",)
    start_keys = ("init_from", "network.init", "network.gain")
    inference_keys = ("val_data", "val_dataset")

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
    """Adam's learning rate: a number or a schedule."""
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


def residual_flows(model: nn.Module, tasks: list[Task]) -> list[Tensor]:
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


@retry_on_out_of_memory
def forward_backward(
    spec: Spec, model: nn.Module, indices: Tensor, examples: dict[int, tuple[Pair, Task]], micro_batches: MicroBatches
) -> dict[str, float]:
    """Leave a batch's gradient on the model. `examples` are this process's pairs, by position in the batch."""
    accelerator = micro_batches.accelerator
    for batch in micro_batches(indices):  # All but the last run under no_sync.
        if not (chosen := [examples[position] for position in batch.positions.tolist() if position in examples]):
            continue
        with accelerator.autocast():
            residuals = residual_flows(model, [task for _, task in chosen])
        losses = [pair_losses(spec, *example, residual) for example, residual in zip(chosen, residuals, strict=True)]
        terms = {name: torch.stack([x[name] for x in losses]).sum() / len(batch.indices) for name in losses[0]}
        loss = sum(terms.values())
        accelerator.backward(loss * batch.weight)
        batch.record(loss=loss, **terms)
    return micro_batches.means


def load_examples(
    spec: Spec, pairs: Pairs, indices: Tensor, micro_batches: MicroBatches
) -> dict[int, tuple[Pair, Task]]:
    """Read this process's share of a batch, less the pairs of which no point is left."""
    labels, device = (spec.seed, "train", micro_batches.state.step), micro_batches.accelerator.device
    drawn = {
        position: pairs.draw(int(indices[position]), spec.loss == "epe", *labels, position, augment=True)
        for position in micro_batches.share(len(indices))
    }
    return {position: (pair, Task.of(spec, pair, device)) for position, pair in drawn.items() if not pair.is_empty}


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
    if spec.network.size == "shallow" and spec.points and spec.batch_size * spec.points <= FEW_POINTS:
        set_threads(spec.threads, most=1)
    start = run.starting_point()
    split = training_split(spec, run.folder, run.lineage(start))
    if not split.train:
        raise UserError(f"{spec.data} has only pairs to score, as KITTI does. Use evaluate, or name other `data`.")
    pairs, held_out = (open_pairs(spec, part, spec.loss == "epe") for part in (split.train, split.held_out))
    log.info(f"{len(pairs)} pairs to train on, and {len(held_out)} held out.")

    torch.manual_seed(spec.seed)
    network = HPLFlowNet(spec.network).to(accelerator.device)
    compile_if_asked(accelerator, network.head)  # The rest is sorting and searching, with other sizes at every step.
    model, optimizer = accelerator.prepare(network, torch.optim.Adam(network.parameters(), fused=True))
    state, since = TrainState(spec, len(pairs)), schedule_start(run, start)
    micro_batches = MicroBatches(accelerator, model, state, part_size(spec, accelerator.device), "points")
    evaluations, notes = {"val": spec.eval_every if held_out else None}, {"schedule_start": since, "split": split.note}

    with Checkpointer(run, model, optimizer, state, start, evaluations, notes) as checkpointer:
        while True:
            if checkpointer.should_evaluate:
                with checkpointer.evaluating():
                    items = validate(run, network, held_out)
                    scores = means(items.values())
                    accelerator.log({f"val/{name}": value for name, value in scores.items()}, step=state.step)
                    checkpointer.record_evaluation(scores.get("loss"), items)
            if state.finished:
                break
            indices = state.next_batch()
            examples = load_examples(spec, pairs, indices, micro_batches)
            optimizer.zero_grad()
            losses = forward_backward(spec, model, indices, examples, micro_batches)
            optimizer.param_groups[0]["lr"] = lr = spec.lr.rate(state, since)
            optimizer.step()
            state.advance(losses["loss"])
            accelerator.log(losses | {"lr": lr}, step=state.step)
            checkpointer.save_if_due()
    evaluate(run, network.eval(), state.step, held_out, split.is_held_out)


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


def evaluate(run: Run[Spec], model: HPLFlowNet | None, step: int, pairs: Pairs, held_out: bool = True) -> None:
    """Score every pair beside zero flow and ICP, and write the report."""
    indices = {entry.name: index for index, entry in enumerate(pairs.entries)}
    pictured = seeded_share(list(indices), NUM_PICTURES, 0)
    work = Results[Outcome](
        run, "Evaluating", sorted(indices), model, [file for x in pairs.entries for file in x.files]
    )
    for name in work.remaining():
        if (pair := pairs.draw(indices[name], run.spec.loss == "epe", "val", name)).is_empty:
            work[name] = {}, None
            continue
        scores, rigid = beside_baselines(pair, flow := estimate(run.spec, model, pair))
        work[name] = scores, picture_from_above(pair, flow, rigid) if name in pictured else None
    results, example = work.gather(), pairs.example_input()
    items = {name: results[name][0] for name in sorted(results, key=lambda x: -results[x][0].get("epe3d", np.inf))}
    pictures = {name: picture for name, (_, picture) in results.items() if picture is not None}
    then = ["predict", "--input", *example] if example else []
    run.finish(step, means(items.values()), items if any(items.values()) else {}, pictures, None, then, held_out)


def predict(run: Run[Spec], model: HPLFlowNet | None) -> None:
    """The flow from each input cloud to the next, and a report with pictures of it."""
    spec, sweeps = run.spec, Sweeps(run.args.input, run.spec)
    flows = FlowFiles(run.args.output or run.folder / "predictions", sweeps.files).check(sweeps.labels())
    # A run's own report is that of its training or evaluation, if it has one.
    is_its_report = not (run.is_read_only or (run.folder / "spec.json").exists())
    folder = run.folder if is_its_report else flows.folder if run.is_read_only else run.folder / "predictions"
    require_writable(folder / "report.html", *[folder / "results.json"] * is_its_report)
    sweeps.check(lattice.farthest(spec.network.scales))
    indices = {stem: index for index, stem in enumerate(flows.stems)}
    work = Results[Outcome](run, "Estimating", flows.stems, model, [file for files in sweeps.files for file in files])
    for stem in work.remaining():
        (pair, finite), pictured = sweeps.read(indices[stem]), indices[stem] < NUM_PICTURES
        flows.write(indices[stem], sweeps.as_given(flow := estimate(spec, model, pair), finite))
        scores, rigid = beside_baselines(pair, flow) if pictured or pair.flow is not None else ({}, flow)
        work[stem] = scores, picture_from_above(pair, flow, rigid) if pictured else None
    results = work.gather()
    items = {stem: scores for stem, (scores, _) in results.items() if scores}
    pictures = {stem: picture for stem, (_, picture) in results.items() if picture is not None}
    log.info(f"Flow: {flows.path(0) if len(flows.stems) == 1 else flows.folder}")
    if is_its_report:
        run.finish(0, means(items.values()), items, pictures)
    elif run.is_main:
        summary = {"step": 0, "metrics": means(items.values()), "items": items}
        write_report(folder, run.args.recipe, spec.model_dump(mode="json"), summary, pictures)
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
        with Run(args, spec, Accelerator(**accelerator_options(spec)), legacy.read_checkpoint) as run:
            if args.command == "train":
                return train(run)
            if args.command == "prepare":
                split = training_split(spec, run.folder)
                counts = [len(open_pairs(spec, entries, labelled=False)) for entries in (split.train, split.held_out)]
                return log.info(f"{counts[0]} pairs to train on and {counts[1]} held out. They need no preparing.")
            checkpoint = run.checkpoint() if spec.method == "network" else None
            model = restore(spec, checkpoint).to(run.accelerator.device) if checkpoint else None
            if args.command == "evaluate":
                trained = checkpoint or run.checkpoints.latest()  # The solver is scored on what a network is scored on.
                split = scoring_split(spec, run.folder, [trained] if trained else [])
                pairs = open_pairs(spec, split.held_out, labelled=spec.loss == "epe")
                evaluate(run, model, checkpoint.step if checkpoint else 0, pairs, split.is_held_out or not model)
            elif args.command == "predict":
                predict(run, model)
            elif checkpoint and run.is_main:
                file = legacy.write_checkpoint(args.output, checkpoint, spec.network, spec.lr.initial)
                log.info(f"Checkpoint: {file}")


if __name__ == "__main__":
    main()
