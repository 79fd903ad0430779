"""The loop of `sceneflow predict`: along each drive, then its trajectory, tracks and map, and the report."""

# Axes: N points of a sweep, T sweeps.

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

import numpy as np
from markupsafe import Markup
from torch import nn

from common.console import log
from common.metrics import means
from common.ownership import is_own, require_writable
from common.report.page import Pictures, write_report
from common.resumable import Results
from common.run import Run
from recipes.data.sweeps.drives import Drive, Recorded, open_drives
from recipes.data.sweeps.poses import MAX_ERROR
from recipes.evaluation.flow import beside_baselines, picture_from_above
from recipes.io.naming import short_names
from recipes.models.flow.drive import STEP_CLASSES, Outcome, Step, follow
from recipes.models.flow.motions import flow_of, homogeneous, transform
from recipes.models.flow.neighbours import evenly
from recipes.models.flow.pair import Pair
from recipes.models.flow.static_map import static_map
from recipes.outputs.drives import NAMES, DriveFiles
from recipes.outputs.flows import FlowFiles
from recipes.outputs.playback import MAX_DOTS, playback
from recipes.outputs.submission import Submission

NUM_SHOWN = 4
"""The report shows this many drives, or single pairs."""
LEAST_OVERLAP = 0.5


@dataclass
class Record:
    """What is kept of a pair until the command ends."""

    scores: dict[str, float]
    failure: str | None
    picture: np.ndarray | None = None
    step: Step | None = None
    dots: np.ndarray | None = None
    """Some of its moving points."""


def predict_drives(
    run: Run, model: nn.Module | None, network: Callable[[Pair], np.ndarray] | None, is_lidar: bool
) -> None:
    """The flow and the scene from each sweep of `--input` to the next. Each drive is followed by one process.

    Args:
        network: gives a pair's [N, 3] flow by `model`. Without one, the flow is the solver's.
        is_lidar: whether the method needs metres and a level frame.
    """
    drives, pose_files = open_drives(run.args.input, run.spec, is_lidar)
    for drive in drives if is_lidar and not _states_unit(run) else []:
        drive.require_metres()
    is_archive = bool(run.args.output) and run.args.output.suffix.lower() == ".zip"
    output = run.folder / "predictions" if is_archive or not run.args.output else run.args.output
    sweeps = [x for d in drives for x in d.recording.sweeps[:-1]]
    sources = [x for d in drives for x in d.recording.sources]
    flows = FlowFiles(output, sweeps, sources).check(x for drive in drives for x in drive.label_files())
    firsts = dict(zip(drives, accumulate((len(x.times) - 1 for x in drives), initial=0), strict=False))
    stems = {drive: flows.stems[first : first + len(drive.times) - 1] for drive, first in firsts.items()}
    submission = Submission(run.args.output, run.spec.masks, flows) if is_archive else None
    drive_files = _drive_files(stems, flows.folder)
    # A run's own report is that of its training or evaluation, if it has one.
    is_its_report = not (run.is_read_only or (run.folder / "spec.json").exists())
    folder = run.folder if is_its_report else flows.folder if run.is_read_only else run.folder / "predictions"
    require_writable(folder / "report.html", *[folder / "results.json"] * is_its_report, made_from=())
    if run.is_main:
        flows.move_other_drive_aside(folder / "report.html", *filter(is_own, (flows.folder / x for x in NAMES)))
    run.accelerator.wait_for_everyone()

    places = {stem: (drive, index) for drive in run.share(drives) for index, stem in enumerate(stems[drive])}
    files = [*dict.fromkeys(x for files in sources for x in files), *pose_files]
    work = Results[Record](run, "Estimating", flows.stems, model, files, (Record, *STEP_CLASSES), share=list(places))

    upcoming = None
    for stem in work.remaining():
        drive, index = places[stem]
        if upcoming != (drive, index):
            done = filter(None, (work[x].step for x in stems[drive][:index]))
            outcomes = follow(drive.scans_from, drive.level, run.spec.label_free, done)
        outcome = next(outcomes)
        upcoming = (drive, index + 1)
        outcome = _by_network(drive, outcome, network, is_lidar) if network else outcome
        source = outcome.source
        target = outcome.target
        to_file = np.linalg.inv(drive.to_model)
        assert isinstance(source, Recorded) and isinstance(target, Recorded)
        failure = source.problem or target.problem or _failure(drive, index, outcome)
        notes = {"seconds": target.time - source.time, "valid": not failure}
        flows.write(firsts[drive] + index, outcome.flow, outcome.scene, source.kept, to_file, **notes)
        labelled = drive.labelled(index, source, target)
        scores = beside_baselines(labelled, outcome.flow)[0] if labelled else {}
        record = Record(scores, failure)
        if drive in drive_files:
            record.step = outcome.step
            record.dots = evenly(source.points[outcome.scene.moving], MAX_DOTS)
        elif drive in drives[:NUM_SHOWN]:
            rigid = outcome.flow - outcome.scene.residual_flow
            pair = labelled or drive.pair(source, target)
            turn = drive.level.frame[:3, :3]
            record.picture = picture_from_above(pair.turned(turn), outcome.flow @ turn.T, rigid @ turn.T)
        work[stem] = record

    pictures: dict[str, np.ndarray | Markup] = {}
    for drive in (x for x in run.share(drives) if x in drive_files):
        if page := _finish(drive, drive_files[drive], stems[drive], work, is_shown=drive in drives[:NUM_SHOWN]):
            pictures[f"{stems[drive][0]} and on"] = page
    pictures = run.gather(pictures)
    items = dict[str, dict[str, float]]()
    for stem, record in zip(flows.stems, work.in_order(), strict=True):
        items |= {stem: record.scores} if record.scores else {}
        run.failed |= {stem: record.failure} if record.failure else {}
        pictures |= {} if record.picture is None else {stem: record.picture}
    log.info(f"Flow: {flows.path(0) if len(flows.stems) == 1 else flows.folder}")
    if submission and run.is_main:
        submission.write()
        log.info(f"Submission: {submission.path}")
    _report(run, None if is_its_report else folder, items, pictures)


def _states_unit(run: Run) -> bool:
    """A trained run's own spec has every key, so that 1 in it says nothing of these files."""
    in_spec = run.args.spec and "metres_per_unit" in run.spec.model_fields_set
    return run.spec.metres_per_unit != 1 or bool(in_spec) or any("metres_per_unit" in x for x in run.args.set)


def _drive_files(stems: dict[Drive, list[str]], folder: Path) -> dict[Drive, DriveFiles]:
    """For each drive of three sweeps or more. Of several drives, each has a folder: as its own, or its first flow."""
    places = [str(drive.recording.name.absolute()) for drive in stems]
    found = {}
    names = short_names(places) if len(set(places)) == len(places) else [x[0] for x in stems.values()]
    for drive, name in zip(stems, names if len(stems) > 1 else [""], strict=True):
        if len(drive.times) > 2:
            found[drive] = DriveFiles(folder / name, np.linalg.inv(drive.to_model))
            sources = dict.fromkeys(x for files in drive.recording.sources for x in files)
            require_writable(*found[drive].paths, made_from=list(sources))
    return found


def _by_network(drive: Drive, outcome: Outcome, network: Callable[[Pair], np.ndarray], is_lidar: bool) -> Outcome:
    """With the network's flow. One for LiDAR is given the pair level, and the sensor's motion that was found."""
    pair = drive.pair(outcome.source, outcome.target)
    ego_motion = outcome.scene.ego_motion
    if pair.is_empty:
        return outcome
    turn = outcome.step.placement.level.frame[:3, :3] if is_lidar else np.eye(3)
    flow = (network(replace(pair, ego_motion=ego_motion).turned(turn) if is_lidar else pair) @ turn).astype(np.float32)
    scene = outcome.scene.with_flow(pair.source, flow - flow_of(pair.source, ego_motion))
    return replace(outcome, flow=flow, scene=scene)


def _failure(drive: Drive, index: int, outcome: Outcome) -> str | None:
    """Why a pair's flow cannot be trusted."""
    if index in drive.gaps:
        return f"a sweep is missing after it, so its flow spans {drive.gaps[index]:.0f} steps."
    if outcome.is_repeated:
        return "the next sweep is a copy of it. Leave that out."
    if outcome.overlap < LEAST_OVERLAP:
        return (
            f"only {outcome.overlap:.0%} of its non-ground points are found in the next cloud. Check that they follow "
            "each other, and the poses and metres_per_unit."
        )
    if len(outcome.free):
        directions = outcome.free @ drive.to_model[:3, :3]
        directions = (directions / np.linalg.norm(directions, axis=1, keepdims=True)).round(1) + 0
        return (
            f"the sweeps do not fix the sensor's motion in the direction {' or '.join(map(str, directions.tolist()))}, "
            "as in a tunnel. Its last velocity was kept. Give its poses with --set poses=FILE."
        )
    if outcome.disagreement > MAX_ERROR / 2:
        gap = outcome.disagreement
        return f"its poses put the scene {gap:.2f} m from where the sweeps show it. poses=null does without."
    return None


def _finish(drive: Drive, files: DriveFiles, stems: list[str], work: Results[Record], is_shown: bool) -> Markup | None:
    """Write the files of a whole drive, and return its playback if it `is_shown`. Records are read one at a time."""
    poses = [np.eye(4)]
    frames = []
    boxes = []
    dots = []
    for record in (work[stem] for stem in stems):
        assert record.step and record.dots is not None
        frames.append(poses[-1] @ np.linalg.inv(record.step.placement.frame))
        boxes.append(_moved_boxes(record.step.boxes, poses[-1]))
        dots.append(transform(record.dots, drive.level.frame @ poses[-1]).astype(np.float32))
        poses.append(poses[-1] @ np.linalg.inv(record.step.ego_motion))
    times = drive.times if drive.recording.times is None or drive.is_backwards else drive.recording.times
    files.write_poses(np.stack(poses), times)
    files.write_tracks(boxes, times)
    points, heights = static_map(
        lambda: ((step.view, pose) for stem, pose in zip(stems, frames, strict=True) if (step := work[stem].step))
    )
    files.write_map(points)
    log.info(f"Trajectory, tracks and map: {', '.join(map(str, files.paths))}")
    if not is_shown:
        return None
    level = drive.level.frame
    sensors = np.array([x[:3, 3] for x in frames])
    boxes = [_moved_boxes(x, level) for x in boxes]
    return playback(transform(points, level), heights, transform(sensors, level), stems, boxes, dots)


def _moved_boxes(boxes: np.ndarray, motion: np.ndarray) -> np.ndarray:
    directions = transform(boxes[:, 8:].reshape(-1, 3), homogeneous(motion[:3, :3])).reshape(-1, 6)
    return np.hstack([boxes[:, :5], transform(boxes[:, 5:8], motion), directions])


def _report(run: Run, folder: Path | None, items: dict[str, dict[str, float]], pictures: Pictures) -> None:
    """As the run's own, or in another `folder`."""
    if folder is None:
        run.finish(0, means(items.values()), items, pictures)
    elif run.is_main:
        summary = {"step": 0, "metrics": means(items.values()), "items": items, "failed": run.failed}
        write_report(folder, run.args.recipe, run.spec.model_dump(mode="json"), summary, pictures)
        log.info(f"Report: {folder / 'report.html'}")
