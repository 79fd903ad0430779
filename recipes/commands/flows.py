"""For scene flow: the keys, the pairs to train on, and the commands besides `train`."""

# Axes: N source points.

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from common.checkpointer import Checkpointer
from common.checkpoints import Checkpoint
from common.console import log
from common.errors import UserError
from common.metrics import means
from common.resumable import Results
from common.run import Run
from recipes.commands.drives import predict_drives
from recipes.commands.pictured import Pictured
from recipes.commands.splits import record_of, require_same_data
from recipes.data.held_out import UNKNOWN, Record, Split, Splitter
from recipes.data.splits import seeded_share
from recipes.data.sweeps.collection import Entry, Pairs, PairSpec, require_near
from recipes.data.sweeps.finding import (
    given_apart,
    is_test_split,
    own_parts,
    signature_of_pair,
    simulated_pairs,
    split_pairs,
)
from recipes.data.sweeps.others import GivenFlows
from recipes.data.sweeps.tasks import Task, register
from recipes.evaluation import argoverse
from recipes.evaluation.flow import beside_baselines, flow_scores, picture_from_above
from recipes.io.paths import any_case
from recipes.legacy import releases
from recipes.legacy.sceneflow import write_checkpoint
from recipes.models.flow import label_free, lattice
from recipes.models.flow.alignment import Registration
from recipes.models.flow.hplflownet import NetworkSpec
from recipes.models.flow.objects import LabelFreeSpec
from recipes.models.flow.pair import Pair
from recipes.models.flow.shares import flow_in_shares

NUM_PICTURES = 4
RULE_KEYS = ("dataset", "val_data", "val_dataset", "val_share", "datasets")

Estimate = Callable[[Any, nn.Module | None, Pair], np.ndarray]
"""As `estimate`."""
Outcome = tuple[dict[str, float], np.ndarray | None, np.ndarray | None]
"""A pair's scores; a picture if it is one of those shown; and its tally for Argoverse 2's scores."""


class FlowSpec(PairSpec):
    """With the keys that the commands read."""

    model_keys: ClassVar[tuple[str, ...]] = tuple(f"network.{key}" for key in NetworkSpec.architecture)
    input_keys: ClassVar[tuple[str, ...]] = ("rigid_first",)
    inference_keys: ClassVar[tuple[str, ...]] = ("val_data", "val_dataset", "period", "deskew", "topic")
    start_keys = ("init_from", "network.init", "network.gain", "network.start_as_difference")
    scores_others = True

    method: Literal["network", "label_free"] = "network"
    """A trained network, or an optimisation for each pair that needs no checkpoint."""
    network: NetworkSpec = NetworkSpec()
    """HPLFlowNet, or the pillar network."""
    label_free: LabelFreeSpec = LabelFreeSpec()
    """The optimisation. It also serves the losses that need no labels."""
    rigid_first: bool = False
    """Find the sensor's motion by ICP and give it to the ground. The network sees the rest, and learns what is left."""

    @property
    def needs_labels(self) -> bool:
        """Whether a pair without a true flow is refused."""
        return True

    @property
    def needs_ground(self) -> bool:
        """Whether a `Task` is to know its `non_ground` rows."""
        return self.rigid_first

    def prepare_to_share(self, checkpoint: Checkpoint) -> None:
        checkpoint.state.pop("pairs", None)


class TrainingPairs:
    """From a spec to all that training needs of the pairs. Make it, and call it, on all processes."""

    def __init__(self, run: Run, start: Checkpoint | None, with_simulated: bool = False) -> None:
        spec = run.spec
        split = _training_split(run, run.lineage(start))
        if not split.train:
            raise UserError(f"{spec.data} has only pairs to score, as KITTI does. Use evaluate, or name other `data`.")
        self.train = _open_pairs(spec, split.train, spec.needs_labels)
        self._held_out = _open_pairs(spec, split.held_out, spec.needs_labels)
        log.info(f"{len(self.train)} pairs to train on, and {len(self._held_out)} held out.")
        self.simulated = run.on_main(lambda: simulated_pairs(spec, run.folder)) if with_simulated else Pairs([], spec)
        self.evaluations = {"val": spec.eval_every if self._held_out else None}
        self.notes: dict[str, Any] = {"split": split.note}
        self._run = run
        self._is_held_out = split.is_held_out

    def validate(self, checkpointer: Checkpointer, score: Callable[[Pair, Task], tuple[float, Tensor]]) -> None:
        """The evaluation that is due in training, on the same points every time.

        `score` gives a pair's loss, which chooses the best checkpoint, and its [N, 3] flow.
        """
        run = self._run
        pairs = self._held_out
        part = "test" if is_test_split(run.spec, pairs.entries) else "val"
        with checkpointer.evaluating(), torch.no_grad():
            items = {}
            for index in run.share(range(len(pairs))):
                name = pairs.entries[index].name
                if not (pair := pairs.draw(index, run.spec.needs_labels, "val", name).labelled).is_empty:
                    loss, flow = score(pair, Task.of(run.spec, pair, run.accelerator.device))
                    items[name] = {"loss": loss} | ({} if pair.flow is None else flow_scores(pair, flow.cpu().numpy()))
            items = dict(sorted(run.gather(items).items(), key=lambda item: -item[1]["loss"]))
            scores = means(items.values())
            run.accelerator.log({f"{part}/{name}": x for name, x in scores.items()}, step=checkpointer.state.step)
            checkpointer.record_evaluation(None if part == "test" else scores.get("loss"), items)

    def finish(self, step: int, model: nn.Module, estimate: Estimate) -> None:
        """After training: score the held-out pairs, and write the report."""
        _evaluate(self._run, model.eval(), estimate, step, self._held_out, self._is_held_out)


def flow_command(run: Run, restore: Callable[[Any, Checkpoint], nn.Module], estimate: Estimate) -> None:
    """`prepare`, `evaluate`, `predict` or `export`. `restore` gives the network of a checkpoint."""
    args = run.args
    spec = run.spec
    if args.command == "prepare":
        if args.output:
            raise UserError("Pairs need no preparing, so nothing would be written. Leave out --output.")
        split = _training_split(run, [])
        counts = [len(_open_pairs(spec, entries, labelled=False)) for entries in (split.train, split.held_out)]
        return log.info(f"{counts[0]} pairs to train on and {counts[1]} held out. They need no preparing.")
    of_others = args.command == "evaluate" and args.input
    checkpoint = run.checkpoint() if spec.method == "network" and not of_others else None
    model = restore(spec, checkpoint).to(run.accelerator.device) if checkpoint else None
    if args.command == "evaluate":
        trained = checkpoint or run.checkpoints.latest()  # The solver is scored on what a network is scored on.
        split = _scoring_split(run, [trained] if trained else [])
        pairs = _open_pairs(spec, split.held_out, spec.needs_labels)
        _evaluate(run, model, estimate, checkpoint.step if checkpoint else 0, pairs, split.is_held_out or not model)
    elif args.command == "predict":
        _predict(run, model, estimate)
    elif checkpoint and run.is_main:
        log.info(f"Checkpoint: {write_checkpoint(args.output, checkpoint, spec.network, spec.lr.initial)}")


@torch.no_grad()
def estimate(
    spec: FlowSpec, model: nn.Module | None, pair: Pair, registration: Registration | None = None
) -> np.ndarray:
    """[N, 3] flow of every source point: by the network, or else by the label-free solver."""
    if model is None:
        return label_free.solve(pair.source, pair.target, spec.label_free, pair.has_ground, pair.ego_motion)
    is_registered = spec.network.kind == "pillars" or (spec.rigid_first and pair.ego_motion is not None)
    registration = (registration or register(pair)) if is_registered else None
    task = Task.of(spec, pair, next(model.parameters()).device, registration)
    residual = flow_in_shares(model, task.source, task.target, task.shown, spec.points).cpu().numpy()
    return registration.whole_flow(residual) if registration else task.rigid.cpu().numpy() + residual


def _evaluate(run: Run, model: nn.Module | None, estimate: Estimate, step: int, pairs: Pairs, held_out: bool) -> None:
    """Score every pair beside zero flow and ICP, and write the report."""
    indices = {entry.name: index for index, entry in enumerate(pairs.entries)}
    pictured = Pictured(seeded_share(list(indices), NUM_PICTURES, 0))
    sources = [f for x in pairs.entries for f in x.files]
    given = GivenFlows(pairs, run.args.input) if run.args.input else None  # Another method's.
    sources += pairs.pose_files + (given.files if given else [])
    work = Results[Outcome](run, "Evaluating", sorted(indices), model, sources)
    for name in work.remaining():
        if (pair := pairs.draw(indices[name], run.spec.needs_labels, "val", name)).labelled.is_empty:
            work[name] = {}, None, None
            continue
        flow = given.draw(indices[name], True, "val", name).flow if given else estimate(run.spec, model, pair)
        assert flow is not None
        scores, rigid = beside_baselines(pair, flow)
        is_pictured = pictured.wants(name, scores.get("epe3d", np.inf))
        picture = picture_from_above(pair, flow, rigid) if is_pictured else None
        work[name] = scores, picture, argoverse.tally(pair, flow, rigid)
    results = work.gather()
    example = pairs.example_input()
    items = {name: results[name][0] for name in sorted(results, key=lambda x: -results[x][0].get("epe3d", np.inf))}
    pictures = {name: picture for name in pictured.among(items) if (picture := results[name][1]) is not None}
    metrics = means(items.values()) | argoverse.scores([tally for *_, tally in results.values() if tally is not None])
    then = ["predict", "--input", *example] if example else []
    run.finish(step, metrics, items if any(items.values()) else {}, pictures, None, then, held_out)


def _predict(run: Run, model: nn.Module | None, estimate: Estimate) -> None:
    """The flow and the scene from each input cloud to the next. The solver gives a drive's poses, tracks and map."""
    is_lidar = model is None or run.spec.network.kind == "pillars"

    def network(pair: Pair) -> np.ndarray:
        require_near(pair, lattice.farthest(run.spec.network.scales), run.args.input)
        return estimate(run.spec, model, pair)

    predict_drives(run, model, network if model else None, is_lidar)


def _open_pairs(spec: FlowSpec, entries: list[Entry], labelled: bool) -> Pairs:
    posed = spec.method == "label_free" or spec.network.kind == "pillars"
    return Pairs(entries, spec, lattice.farthest(spec.network.scales), posed).check(labelled)


def _training_split(run: Run, past: Sequence[Checkpoint]) -> Split[Entry]:
    spec = run.spec
    train, val, drawn = run.on_main(lambda: split_pairs(spec, run.folder))
    splitter = _splitter(run, train, val, past, apart=bool(spec.val_data or spec.val_dataset))
    require_same_data(splitter, past)
    return splitter.for_training(drawn)


def _scoring_split(run: Run, past: Sequence[Checkpoint]) -> Split[Entry]:
    """The data's own held-out part; else the pairs that were held out of it; else all that were not trained on."""
    spec = run.spec
    if val := run.on_main(lambda: given_apart(spec, run.folder)):
        log.info(f"Scoring {spec.val_data or spec.val_dataset}. To score `data`, set val_data and val_dataset to null.")
        return _splitter(run, [], val, past, apart=True).for_scoring(drawn=False, partly=True)
    train, val = run.on_main(lambda: own_parts(spec, run.folder))
    splitter = _splitter(run, train if val else [], val or train, past, apart=False)
    if not (val or splitter.own):
        log.info(f"Scoring every pair of {spec.data or 'the generated data'}.")
        if train[0].dataset and past and not splitter.past:  # An original may well have learnt from this training set.
            splitter.past = [UNKNOWN]
    return splitter.for_scoring(drawn=not val and bool(splitter.own and splitter.own.held_out))


def _splitter(
    run: Run, train: list[Entry], val: list[Entry], past: Sequence[Checkpoint], apart: bool
) -> Splitter[Entry]:
    """Pairs that are `apart` come from other data, whose names mean nothing here."""
    others = set(val if apart else [])

    def describe(entry: Entry) -> tuple[str, Sequence[Path]]:
        files = [any_case(x, "pc1.npy") if x.is_dir() else x for x in entry.files]
        return f"val_data:{entry.name}" if entry in others else entry.name, files

    today = record_of(run.spec.model_dump(mode="json"), RULE_KEYS)
    records = []
    for state in (checkpoint.state for checkpoint in past):
        if "split" in state:
            records.append(Record(**state["split"]))
        elif not apart and (names := releases.pair_names(state, today.data, train + val)):
            records.append(record_of(state["spec"], RULE_KEYS, names))
        elif "shared" in state:
            records.append(UNKNOWN)
    return Splitter(train, val, describe, signature_of_pair, today, records, "pairs", map_names=run.map)
