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
from functools import lru_cache, partial
from pathlib import Path
from typing import Literal, Self

import common.threads  # noqa: F401  Before torch: keeps its threads from spinning on a busy machine.

# isort: split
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
from common.prefetch import prefetch
from common.run import Run
from common.schedules import Schedule
from common.state import TrainState
from recipes import SPECS
from recipes.commands.flows import FlowSpec, TrainingPairs, estimate, flow_command
from recipes.data.sweeps.solved import SolvedPair
from recipes.data.sweeps.tasks import Task, register
from recipes.legacy import sceneflow as legacy
from recipes.models.flow import label_free
from recipes.models.flow.hplflownet import HPLFlowNet
from recipes.models.flow.pair import Pair
from recipes.models.flow.pillars import PillarFlow

CPU_POINTS = 8192
"""On a CPU, a micro-batch has about this many source points at most."""
FEW_POINTS = 1024
"""A step on so few is thousands of tiny operations: threads gain nothing, and on a busy machine wait for each other."""
CLEARLY_MOVING = 0.2
"""Metres of flow beyond the rigid part."""
STEPS_AHEAD = 3
SOLVED_PAIRS = 256
"""The solver's flows of this many pairs are kept in memory."""


class Spec(FlowSpec):
    batch_size: PositiveInt = 1
    """Pairs in the whole batch, however many processes share it."""
    loss: Literal["epe", "label_free", "solver", "teacher"] = "epe"
    """The distance from the true flow. Or, without labels: how well the moved source lies on the target; the distance
    from the solver's flow, with still objects set in motion; or that from a mean teacher's, as in DCA-SRSFE."""
    moving_weight: NonNegativeFloat = 0.0
    """HPLFlowNet: adds this much of the mean error of what moves. Where little does, zero flow is otherwise a trap."""
    roughness_weight: NonNegativeFloat = 1.0
    """loss: label_free adds this much of the differences between neighbours' flows."""
    lr: Schedule = Schedule(initial=1e-4)
    """Adam's learning rate: a number or a schedule."""
    reset_lr: bool = False
    """Start the schedule again when resuming. Acts once, not again when the same command continues."""

    @model_validator(mode="after")
    def _aligned_where_needed(self) -> Self:
        if (self.network.kind == "pillars" or self.adapts) and not self.rigid_first:
            raise ValueError("network.kind: pillars and adapting work on aligned clouds; set rigid_first=true")
        return self

    @property
    def adapts(self) -> bool:
        return self.loss in ("solver", "teacher")

    @property
    def trains_votes(self) -> bool:
        """Given labels, the pillar network is also told which of its votes were right."""
        return self.network.kind == "pillars" and self.loss != "label_free"

    @property
    def needs_labels(self) -> bool:
        return self.loss == "epe"

    @property
    def needs_ground(self) -> bool:
        return self.rigid_first or self.loss == "label_free"


def new_network(spec: Spec) -> nn.Module:
    return PillarFlow(spec.network.pillars) if spec.network.kind == "pillars" else HPLFlowNet(spec.network)


def residual_flows(model: nn.Module, tasks: list[Task]) -> list[Tensor]:
    """For each task, the [N, 3] flow on top of its rigid part. It is zero on the rows that the network does not see."""
    flows = model(*Task.shown_clouds(tasks))
    return [torch.zeros_like(task.source).index_copy(0, task.shown[0], x) for task, x in zip(tasks, flows, strict=True)]


def pair_losses(spec: Spec, task: Task, residual: Tensor) -> dict[str, Tensor]:
    """The terms of one pair's loss, in metres."""
    if spec.loss != "label_free" and task.truth is not None:
        errors = (residual - task.truth).norm(dim=1)
        if not spec.moving_weight:
            return {"epe3d": errors.mean()}
        moving = task.truth.norm(dim=1) > CLEARLY_MOVING
        return {"epe3d": errors.mean(), "moving": spec.moving_weight * (errors * moving).sum() / (moving.sum() + 20)}
    # The ground is left out: its rings move with the sensor, and would teach that nothing else does.
    source = task.source[task.non_ground[0]]
    flow = residual[task.non_ground[0]]
    target = task.target[task.non_ground[1]]
    return {
        "chamfer": label_free.chamfer_costs(source + flow, target, spec.label_free.reach).mean() / 2,
        "roughness": spec.roughness_weight * label_free.roughness(source, flow).mean(),
    }


def task_losses(spec: Spec, model: nn.Module, tasks: list[Task]) -> list[dict[str, Tensor]]:
    if not spec.trains_votes:
        return [pair_losses(spec, task, flow) for task, flow in zip(tasks, residual_flows(model, tasks), strict=True)]
    votes = model(*Task.shown_clouds(tasks), votes=True, grids=[task.grid for task in tasks])
    return [x.losses(task.shown_truth) for x, task in zip(votes, tasks, strict=True)]


@retry_on_out_of_memory
def forward_backward(
    spec: Spec, model: nn.Module, indices: Tensor, tasks: list[list[Task]], micro_batches: MicroBatches
) -> dict[str, float]:
    """Leave a batch's gradient on the model. `tasks` are those of `Batches`."""
    accelerator = micro_batches.accelerator
    for batch in micro_batches(indices):  # This process's share, under no_sync.
        if not (chosen := [task for at_position in tasks[batch.span] for task in at_position]):
            continue
        with accelerator.autocast():
            losses = task_losses(spec, model, chosen)
        terms = {name: torch.stack([x[name] for x in losses]).sum() / len(batch.indices) for name in losses[0]}
        loss = sum(terms.values())
        accelerator.backward(loss * batch.weight)
        batch.record(loss=loss, **terms)
    return micro_batches.means


def loss_and_flow(spec: Spec, network: nn.Module, pair: Pair, task: Task) -> tuple[float, Tensor]:
    """For one validation pair."""
    (residual,) = residual_flows(network, [task])
    return sum(term.item() for term in pair_losses(spec, task, residual).values()), task.rigid + residual


def pseudo_labelled(spec: Spec, teacher: nn.Module, pair: Pair) -> Pair:
    """A pair's non-ground points, with pseudo-labels: the teacher's flow, made rigid and fitted to the target."""
    if pair.is_empty:
        return pair
    registration = register(pair).as_fitted()
    flow = estimate(spec, teacher, pair, registration)
    flow = label_free.pseudo_labels(registration, pair.target, pair.has_ground, flow, spec.label_free)
    return replace(pair, flow=flow, ego_motion=registration.fitted, has_ground=False).rows(*registration.non_ground)


class Batches:
    """Draws this process's pairs and aligns them. That is the host's work, which is done ahead of the steps."""

    def __init__(
        self, spec: Spec, pairs: TrainingPairs, teacher: nn.Module | None, micro_batches: MicroBatches
    ) -> None:
        self.spec = spec
        self.pairs = pairs
        self.teacher = teacher
        self.micro_batches = micro_batches
        self.solved = lru_cache(SOLVED_PAIRS)(self.solve)

    def solve(self, index: int) -> SolvedPair | None:
        if not (solved := SolvedPair.of(self.pairs.train.read(index), self.spec.label_free)):
            name = self.pairs.train.entries[index].name
            log.info(f"{name}: its clouds overlap too little to learn from.", extra={"every_process": True})
        return solved

    def __call__(self, step: int, indices: Tensor) -> list[list[Task]]:
        """For each position in the batch, its tasks; none for another process's."""
        spec = self.spec
        device = self.micro_batches.accelerator.device
        tasks: list[list[Task]] = [[] for _ in range(len(indices))]
        for position in self.micro_batches.share(len(indices)):
            drawn = self.draw(int(indices[position]), (spec.seed, "train", step, position))
            tasks[position] = [Task.of(spec, x, device, with_grid=spec.trains_votes) for x in drawn if not x.is_empty]
        return tasks

    def draw(self, index: int, labels: tuple[int | str, ...]) -> list[Pair]:
        """The pairs at one position. `labels` name its random draws."""
        spec = self.spec
        pairs = self.pairs
        if not spec.adapts:
            return [pairs.train.draw(index, spec.needs_labels, *labels, augment=True)]
        # The network is given a changed copy of what was labelled, and keeps learning from simulated pairs beside it.
        random = draws.generator(*labels, "student")
        if self.teacher:
            real = [pseudo_labelled(spec, self.teacher, pairs.train.draw(index, False, *labels))]
        else:
            real = [solved.window(random)] if (solved := self.solved(index)) else []
        real = [spec.augment.apply(pair, random, False) for pair in real]
        chosen = random.permutation(len(pairs.simulated))[: spec.simulated.per_pair].tolist()
        return [*real, *(pairs.simulated.draw(k, True, *labels, k, augment=True) for k in chosen)]


def part_size(spec: Spec, device: torch.device) -> int:
    """The most pairs that go through the network at once."""
    return min(
        HPLFlowNet.MAX_PAIRS, max(1, CPU_POINTS // (spec.points or CPU_POINTS)) if device.type == "cpu" else 1 << 30
    )


def schedule_start(run: Run[Spec], start: Checkpoint | None) -> list[int]:
    """The step and the epoch that the schedule counts from."""
    if start and run.spec.reset_lr and (run.went_back or not start.state["spec"].get("reset_lr")):
        log.info("The schedule starts again.")
        return [start.step, start.state["clock"]["epochs_done"]]
    return start.state.get("schedule_start", [0, 0]) if start else [0, 0]


def train(run: Run[Spec]) -> None:
    spec = run.spec
    accelerator = run.accelerator
    if spec.network.size == "shallow" and spec.points and spec.batch_size * spec.points <= FEW_POINTS:
        set_threads(spec.threads, most=1)
    start = run.starting_point()
    if spec.adapts and not (spec.data and (start or spec.init_from)):
        raise UserError("This adapts a trained network. Give both --set init_from=RUN and --set data=SWEEPS.")
    pairs = TrainingPairs(run, start, with_simulated=spec.adapts)

    torch.manual_seed(spec.seed)
    network = new_network(spec).to(accelerator.device)
    teacher = None
    if spec.loss == "teacher":
        teacher = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(spec.label_free.teacher_decay)).eval()
        accelerator.register_for_checkpointing(teacher)
    if isinstance(network, HPLFlowNet):  # All but its head is sorting and searching, with other sizes at every step.
        compile_if_asked(accelerator, network.head)
    model, optimizer = accelerator.prepare(network, torch.optim.Adam(network.parameters(), fused=True))
    state = TrainState(spec, len(pairs.train))
    since = schedule_start(run, start)
    micro_batches = MicroBatches(accelerator, model, state, part_size(spec, accelerator.device), "points")
    notes = pairs.notes | {"schedule_start": since}

    with Checkpointer(run, model, optimizer, state, start, pairs.evaluations, notes) as checkpointer:
        # A teacher's labels depend on the last step. On a CPU, the cores are all at work on the step already.
        ahead = 0 if teacher or accelerator.device.type == "cpu" else STEPS_AHEAD
        batches = prefetch(state, Batches(spec, pairs, teacher, micro_batches), ahead)
        while True:
            if checkpointer.should_evaluate:
                pairs.validate(checkpointer, partial(loss_and_flow, spec, network))
            if state.finished:
                break
            if teacher:
                teacher.update_parameters(network)  # The first time, it becomes a copy.
            tasks = next(batches)
            checkpointer.stopwatch.lap("data")  # For profile_steps, which knows the other phases by itself.
            optimizer.zero_grad()
            losses = forward_backward(spec, model, state.next_batch(), tasks, micro_batches)
            optimizer.param_groups[0]["lr"] = lr = spec.lr.rate(state, since)
            optimizer.step()
            state.advance(losses["loss"])
            accelerator.log(losses | {"lr": lr}, step=state.step)
            checkpointer.save_if_due()
    pairs.finish(state.step, network, estimate)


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
                train(run)
            else:
                flow_command(run, restore, estimate)


if __name__ == "__main__":
    main()
