"""How every point moves between two clouds: HPLFlowNet (Gu et al. 2019), a pillar network, and a label-free solver.

    accelerate launch recipes/sceneflow.py --spec demo
    accelerate launch recipes/sceneflow.py predict --spec label_free --input DRIVE
    accelerate launch recipes/sceneflow.py --spec simulated
    accelerate launch recipes/sceneflow.py --spec adapt --set init_from=runs/sceneflow/simulated --set data=SWEEPS
    accelerate launch recipes/sceneflow.py --spec fast --set data=PAIRS
    accelerate launch recipes/sceneflow.py --spec configs/train_on_ft3d.yaml

The flow of a point of the source cloud leads to where that point is in the target cloud's frame, so it includes the
sensor's own motion. Inside, lengths are metres, and x is left, y up and z ahead.
"""

# Axes: B pairs, N source points, M target points.

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, Self

import common.threads  # noqa: F401  Before torch: keeps its threads from spinning on a busy machine.

# isort: split
import numpy as np
import torch
from accelerate import Accelerator
from pydantic import NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from common import cli, draws
from common.batches import MicroBatches, retry_on_out_of_memory
from common.checkpointer import Checkpointer
from common.checkpoints import Checkpoint
from common.console import log
from common.devices import accelerator_options, compile_if_asked, set_threads
from common.errors import UserError
from common.metrics import means
from common.resumable import Results
from common.run import Run
from common.schedules import Schedule
from common.state import TrainState
from recipes import SPECS
from recipes.commands.drives import predict_drives
from recipes.data.splits import seeded_share
from recipes.data.sweeps.collection import Entry, Pairs, PairSpec, require_near
from recipes.data.sweeps.finding import is_test_split, scoring_split, simulated_pairs, training_split
from recipes.data.sweeps.others import GivenFlows
from recipes.data.sweeps.tasks import Task, register, shown_clouds
from recipes.evaluation import argoverse
from recipes.evaluation.flow import beside_baselines, flow_scores, picture_from_above
from recipes.legacy import sceneflow as legacy
from recipes.models.flow import label_free, lattice
from recipes.models.flow.alignment import Registration
from recipes.models.flow.hplflownet import HPLFlowNet, NetworkSpec
from recipes.models.flow.objects import LabelFreeSpec
from recipes.models.flow.pair import Pair
from recipes.models.flow.pillars import PillarFlow
from recipes.models.flow.shares import flow_in_shares

CPU_POINTS = 8192
"""On a CPU, a micro-batch has about this many source points at most."""
FEW_POINTS = 1024
"""A step on so few is thousands of tiny operations: threads gain nothing, and on a busy machine wait for each other."""
NUM_PICTURES = 4

Example = tuple[Pair, Task]
Outcome = tuple[dict[str, float], np.ndarray | None, np.ndarray | None]
"""A pair's scores; a picture if it is one of those shown; and its tally for Argoverse 2's scores."""


class Spec(PairSpec):
    model_keys = tuple(f"network.{key}" for key in NetworkSpec.architecture)
    input_keys = ("rigid_first",)
    start_keys = ("init_from", "network.init", "network.gain", "network.start_as_difference")
    scores_others = True
    inference_keys = ("val_data", "val_dataset", "period", "deskew", "topic")

    method: Literal["network", "label_free"] = "network"
    """A trained network, or an optimisation for each pair that needs no checkpoint."""
    network: NetworkSpec = NetworkSpec()
    """HPLFlowNet, or the pillar network."""
    label_free: LabelFreeSpec = LabelFreeSpec()
    """The optimisation. It also serves the losses that need no labels."""
    rigid_first: bool = False
    """Find the sensor's motion by ICP and give it to the ground. The network sees the rest, and learns what is left."""
    batch_size: PositiveInt = 1
    """Pairs in the whole batch, however many processes share it."""
    loss: Literal["epe", "label_free", "teacher"] = "epe"
    """The distance from the true flow. Or, without labels: how well the moved source lies on the target; or the
    distance from a mean teacher's flow, made rigid and fitted to the target, as in DCA-SRSFE."""
    roughness_weight: NonNegativeFloat = 1.0
    """loss: label_free adds this much of the differences between neighbours' flows."""
    lr: Schedule = Schedule(initial=1e-4)
    """Adam's learning rate: a number or a schedule."""
    reset_lr: bool = False
    """Start the schedule again when resuming. Acts once, not again when the same command continues."""

    @model_validator(mode="after")
    def _aligned_where_needed(self) -> Self:
        if (self.network.kind == "pillars" or self.loss == "teacher") and not self.rigid_first:
            raise ValueError("network.kind: pillars and loss: teacher work on aligned clouds; set rigid_first=true")
        return self


def new_network(spec: Spec) -> nn.Module:
    return PillarFlow(spec.network.pillars) if spec.network.kind == "pillars" else HPLFlowNet(spec.network)


def residual_flows(model: nn.Module, tasks: list[Task]) -> list[Tensor]:
    """For each task, the [N, 3] flow on top of its rigid part. It is zero on the rows that the network does not see."""
    flows = model(*shown_clouds(tasks))
    return [torch.zeros_like(task.source).index_copy(0, task.shown[0], x) for task, x in zip(tasks, flows, strict=True)]


def pair_losses(spec: Spec, pair: Pair, task: Task, residual: Tensor) -> dict[str, Tensor]:
    """The terms of one pair's loss, in metres."""
    if spec.loss != "label_free" and pair.flow is not None:
        return {"epe3d": (task.rigid + residual - task.rigid.new_tensor(pair.flow)).norm(dim=1).mean()}
    # The ground is left out: its rings move with the sensor, and would teach that nothing else does.
    source, flow, target = task.source[task.standing[0]], residual[task.standing[0]], task.target[task.standing[1]]
    return {
        "chamfer": label_free.chamfer_costs(source + flow, target, spec.label_free.reach).mean() / 2,
        "roughness": spec.roughness_weight * label_free.roughness(source, flow).mean(),
    }


def example_losses(spec: Spec, model: nn.Module, examples: list[Example]) -> list[dict[str, Tensor]]:
    """Given labels, the pillar network is also told which of its votes were right."""
    tasks = [task for _, task in examples]
    if spec.network.kind != "pillars" or spec.loss == "label_free":
        return [pair_losses(spec, *x, flow) for x, flow in zip(examples, residual_flows(model, tasks), strict=True)]
    truths = [(task.rigid.new_tensor(pair.flow) - task.rigid)[task.shown[0]] for pair, task in examples]
    return [votes.losses(truth) for votes, truth in zip(model(*shown_clouds(tasks), votes=True), truths, strict=True)]


@retry_on_out_of_memory
def forward_backward(
    spec: Spec, model: nn.Module, indices: Tensor, examples: dict[int, list[Example]], micro_batches: MicroBatches
) -> dict[str, float]:
    """Leave a batch's gradient on the model. `examples` are this process's pairs, by position in the batch."""
    accelerator = micro_batches.accelerator
    for batch in micro_batches(indices):  # All but the last run under no_sync.
        if not (chosen := [example for position in batch.positions.tolist() for example in examples[position]]):
            continue
        with accelerator.autocast():
            losses = example_losses(spec, model, chosen)
        terms = {name: torch.stack([x[name] for x in losses]).sum() / len(batch.indices) for name in losses[0]}
        loss = sum(terms.values())
        accelerator.backward(loss * batch.weight)
        batch.record(loss=loss, **terms)
    return micro_batches.means


def taught(spec: Spec, teacher: nn.Module, pair: Pair) -> Pair:
    """What stands on a pair's ground, labelled with the teacher's flow made rigid and fitted to the target."""
    if pair.is_empty:
        return pair
    registration = register(pair).as_fitted()
    flow = estimate(spec, teacher, pair, registration)
    flow = label_free.pseudo_labels(registration, pair.target, pair.has_ground, flow, spec.label_free)
    return replace(pair, flow=flow, ego_motion=registration.fitted, has_ground=False).rows(*registration.standing)


def draw_pairs(
    spec: Spec, pairs: Pairs, index: int, labels: tuple[int | str, ...], teacher: nn.Module | None, simulated: Pairs
) -> list[Pair]:
    """The pairs at one position of a batch. `labels` name its random draws."""
    if teacher is None:
        return [pairs.draw(index, spec.loss == "epe", *labels, augment=True)]
    # The student is given a changed copy of what the teacher saw, and keeps learning from labelled pairs beside it.
    random = draws.generator(*labels, "student")
    student = spec.augment.apply(taught(spec, teacher, pairs.draw(index, False, *labels)), random, False)
    chosen = random.permutation(len(simulated))[: spec.simulated.per_pair].tolist()
    return [student, *(simulated.draw(k, True, *labels, k, augment=True) for k in chosen)]


def part_size(spec: Spec, device: torch.device) -> int:
    """The most pairs that go through the network at once."""
    return min(
        lattice.MAX_CLOUDS // 2, max(1, CPU_POINTS // (spec.points or CPU_POINTS)) if device.type == "cpu" else 1 << 30
    )


def open_pairs(spec: Spec, entries: list[Entry], labelled: bool) -> Pairs:
    posed = spec.method == "label_free" or spec.network.kind == "pillars"
    return Pairs(entries, spec, lattice.farthest(spec.network.scales), posed).check(labelled)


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
    if spec.loss == "teacher" and not (spec.data and (start or spec.init_from)):
        raise UserError("loss: teacher adapts a trained network. Give both --set init_from=RUN and --set data=SWEEPS.")
    split = training_split(spec, run.folder, run.lineage(start))
    if not split.train:
        raise UserError(f"{spec.data} has only pairs to score, as KITTI does. Use evaluate, or name other `data`.")
    pairs, held_out = (open_pairs(spec, part, spec.loss == "epe") for part in (split.train, split.held_out))
    log.info(f"{len(pairs)} pairs to train on, and {len(held_out)} held out.")

    torch.manual_seed(spec.seed)
    network, teacher, simulated = new_network(spec).to(accelerator.device), None, Pairs([], spec)
    if spec.loss == "teacher":
        teacher = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(spec.label_free.teacher_decay)).eval()
        accelerator.register_for_checkpointing(teacher)
        simulated = simulated_pairs(spec, run.folder)
    if isinstance(network, HPLFlowNet):  # All but its head is sorting and searching, with other sizes at every step.
        compile_if_asked(accelerator, network.head)
    model, optimizer = accelerator.prepare(network, torch.optim.Adam(network.parameters(), fused=True))
    state, since = TrainState(spec, len(pairs)), schedule_start(run, start)
    micro_batches = MicroBatches(accelerator, model, state, part_size(spec, accelerator.device), "points")
    part = "test" if is_test_split(spec, split.held_out) else "val"
    evaluations, notes = {"val": spec.eval_every if held_out else None}, {"schedule_start": since, "split": split.note}

    with Checkpointer(run, model, optimizer, state, start, evaluations, notes) as checkpointer:
        while True:
            if checkpointer.should_evaluate:
                with checkpointer.evaluating():
                    items = validate(run, network, held_out)
                    scores = means(items.values())
                    accelerator.log({f"{part}/{name}": value for name, value in scores.items()}, step=state.step)
                    checkpointer.record_evaluation(None if part == "test" else scores.get("loss"), items)
            if state.finished:
                break
            if teacher:
                teacher.update_parameters(network)  # The first time, it becomes a copy.
            indices, examples = state.next_batch(), {}
            for position in micro_batches.share(len(indices)):
                labels = spec.seed, "train", state.step, position
                drawn = draw_pairs(spec, pairs, int(indices[position]), labels, teacher, simulated)
                checkpointer.stopwatch.lap("data")  # For profile_steps, which knows the other phases by itself.
                examples[position] = [(x, Task.of(spec, x, accelerator.device)) for x in drawn if not x.is_empty]
                checkpointer.stopwatch.lap("align")
            optimizer.zero_grad()
            losses = forward_backward(spec, model, indices, examples, micro_batches)
            optimizer.param_groups[0]["lr"] = lr = spec.lr.rate(state, since)
            optimizer.step()
            state.advance(losses["loss"])
            accelerator.log(losses | {"lr": lr}, step=state.step)
            checkpointer.save_if_due()
    evaluate(run, network.eval(), state.step, held_out, split.is_held_out)


@torch.no_grad()
def validate(run: Run[Spec], model: nn.Module, pairs: Pairs) -> dict[str, dict[str, float]]:
    """Each pair's loss, and its scores if there are labels, on the same points every time. The worst is first."""
    items = {}
    for index in run.share(range(len(pairs))):
        name = pairs.entries[index].name
        if (pair := pairs.draw(index, run.spec.loss == "epe", "val", name).labelled).is_empty:
            continue
        (residual,) = residual_flows(model, [task := Task.of(run.spec, pair, run.accelerator.device)])
        items[name] = {"loss": sum(term.item() for term in pair_losses(run.spec, pair, task, residual).values())}
        items[name] |= {} if pair.flow is None else flow_scores(pair, (task.rigid + residual).cpu().numpy())
    return dict(sorted(run.gather(items).items(), key=lambda item: -item[1]["loss"]))


@torch.no_grad()
def estimate(spec: Spec, model: nn.Module | None, pair: Pair, registration: Registration | None = None) -> np.ndarray:
    """[N, 3] flow of every source point: by the network, or else by the label-free solver."""
    if model is None:
        return label_free.solve(pair.source, pair.target, spec.label_free, pair.has_ground, pair.ego_motion)
    is_registered = spec.network.kind == "pillars" or (spec.rigid_first and pair.ego_motion is not None)
    registration = (registration or register(pair)) if is_registered else None
    task = Task.of(spec, pair, next(model.parameters()).device, registration)
    residual = flow_in_shares(model, task.source, task.target, task.shown, spec.points).cpu().numpy()
    return registration.whole_flow(residual) if registration else task.rigid.cpu().numpy() + residual


def evaluate(run: Run[Spec], model: nn.Module | None, step: int, pairs: Pairs, held_out: bool = True) -> None:
    """Score every pair beside zero flow and ICP, and write the report."""
    indices = {entry.name: index for index, entry in enumerate(pairs.entries)}
    pictured, sources = seeded_share(list(indices), NUM_PICTURES, 0), [f for x in pairs.entries for f in x.files]
    given = GivenFlows(pairs, run.args.input) if run.args.input else None  # Another method's.
    sources += pairs.pose_files + (given.files if given else [])
    work = Results[Outcome](run, "Evaluating", sorted(indices), model, sources)
    for name in work.remaining():
        if (pair := pairs.draw(indices[name], run.spec.loss == "epe", "val", name)).labelled.is_empty:
            work[name] = {}, None, None
            continue
        flow = given.draw(indices[name], True, "val", name).flow if given else estimate(run.spec, model, pair)
        assert flow is not None
        scores, rigid = beside_baselines(pair, flow)
        picture = picture_from_above(pair, flow, rigid) if name in pictured else None
        work[name] = scores, picture, argoverse.tally(pair, flow, rigid)
    results, example = work.gather(), pairs.example_input()
    items = {name: results[name][0] for name in sorted(results, key=lambda x: -results[x][0].get("epe3d", np.inf))}
    pictures = {name: picture for name, (_, picture, _) in results.items() if picture is not None}
    metrics = means(items.values()) | argoverse.scores([tally for *_, tally in results.values() if tally is not None])
    then = ["predict", "--input", *example] if example else []
    run.finish(step, metrics, items if any(items.values()) else {}, pictures, None, then, held_out)


def predict(run: Run[Spec], model: nn.Module | None) -> None:
    """The flow and the scene from each input cloud to the next. The solver gives a drive's poses, tracks and map."""
    is_lidar = model is None or run.spec.network.kind == "pillars"

    def network(pair: Pair) -> np.ndarray:
        require_near(pair, lattice.farthest(run.spec.network.scales), run.args.input)
        return estimate(run.spec, model, pair)

    predict_drives(run, model, network if model else None, is_lidar)


def restore(spec: Spec, checkpoint: Checkpoint) -> nn.Module:
    model = new_network(spec)
    checkpoint.load_weights(model)
    return model.eval()


def load_run(path: str | Path) -> tuple[Spec, nn.Module]:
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
                if args.output:
                    raise UserError("Pairs need no preparing, so nothing would be written. Leave out --output.")
                split = training_split(spec, run.folder)
                counts = [len(open_pairs(spec, entries, labelled=False)) for entries in (split.train, split.held_out)]
                return log.info(f"{counts[0]} pairs to train on and {counts[1]} held out. They need no preparing.")
            of_others = args.command == "evaluate" and args.input
            checkpoint = run.checkpoint() if spec.method == "network" and not of_others else None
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
