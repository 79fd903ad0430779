"""Checks every combination of a sweep, and then takes them in turn."""

import argparse
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock

from common import checkpoints
from common.changes import OPERATIONAL_KEYS
from common.console import log, muted
from common.errors import UserError, some
from common.files import plain_name, write_json
from common.locations import resume_key
from common.ownership import is_run
from common.scoring import own_scores, read_scoring
from common.source import sources_in
from common.spec import RunSpec, read_settings
from common.sweep import data, plan
from common.sweep.processes import Processes, program

Parse = Callable[[list[str]], tuple[argparse.Namespace, RunSpec]]


@dataclass
class Member:
    """One run of a sweep."""

    folder: Path
    words: list[str]
    """Its command line."""
    spec: RunSpec
    resume: str | None

    def is_finished(self) -> bool:
        """Whether training with this very spec has ended, and the run's scores are of its last checkpoint."""
        saved = checkpoints.CheckpointFolder(self.folder / "checkpoints")
        with suppress(UserError):  # The run's own command deals with damage.
            if (scores := own_scores(self.folder)) and (scoring := read_scoring(self.folder, scores)) and saved.steps():
                state = checkpoints.read_state(saved.path(saved.steps()[-1]))
                wanted = self.spec.model_dump(mode="json")
                specs = map(self.spec.upgraded, (scoring.spec, read_settings(self.folder / "spec.json")))
                defaults = type(self.spec).model_construct().model_dump(mode="json", warnings=False)
                return (
                    state.get("finished", False)
                    and (scoring.weights, scores.step) == (state["crc32"]["model"], state["step"])
                    and self.resume in (None, state.get("resume"))
                    and all(
                        x.get(key, defaults[key]) == wanted[key]
                        for x in specs
                        for key in wanted.keys() - OPERATIONAL_KEYS
                    )
                )
        return False


class Sweep:
    def __init__(self, args: argparse.Namespace, words: Sequence[str], script: str, parse: Parse) -> None:
        """`words` is the command line that gave `args`. Bad input is refused here, before anything is written."""
        self.args = args
        self.folder = args.run
        self.program = program(script, words)
        if self.folder.is_file():
            raise UserError(f"--run {self.folder} is a file. Name a folder.")
        only_sweep = argparse.ArgumentParser(add_help=False)
        only_sweep.add_argument("--sweep", action="append")
        common_words = only_sweep.parse_known_args(words)[1]
        chosen = plan.combinations(args.sweep)
        pairs = zip(plan.folders(self.folder, chosen), chosen, strict=True)
        self.members = [self._member(folder, combination, common_words, parse) for folder, combination in pairs]
        self._refuse_twins(chosen)
        if args.command == "train":
            self._refuse_edits()
        self.share = self.members[plan.array_share()]
        self._unprepared: set[Path] = set()

    def _member(self, folder: Path, combination: plan.Combination, words: list[str], parse: Parse) -> Member:
        words = [*words, f"--run={folder}", *(f"--set={key}={value}" for key, value in combination.items())]
        if not (self.args.spec or (folder / "spec.json").is_file()) and (self.folder / "spec.json").is_file():
            words.append(f"--spec={self.folder / 'spec.json'}")
        if output := self.args.output:
            is_file = output.suffix and not output.is_dir()
            words.append(f"--output={output.parent / folder.name / output.name if is_file else output / folder.name}")
        with muted():  # The run itself repeats any warning.
            try:
                args, spec = parse(words)
            except UserError as error:
                raise UserError(f"--sweep {_told(combination)}: {str(error).removeprefix('--set: ')}") from None
        resume = None if args.resume == "latest" else args.resume
        return Member(folder, words, spec, resume and resume_key(resume))

    def _refuse_twins(self, chosen: list[plan.Combination]) -> None:
        seen: dict[str, plan.Combination] = {}
        for member, combination in zip(self.members, chosen, strict=True):
            for mark in (plain_name(member.folder.name), repr(member.spec)):
                if (other := seen.setdefault(mark, combination)) is not combination:
                    raise UserError(
                        f"--sweep: {_told(other)} and {_told(combination)} would be the same run. Leave one out."
                    )

    def run(self, can_prepare: bool) -> int:
        """The status: 0 if no run failed; 2 or 3 if all that failed had that, and 2 if they had either; else 1."""
        self.processes = Processes()
        training = self.args.command == "train"
        began = time.monotonic()
        outcomes = dict[Path, str]()
        failures = list[int]()
        if self.processes.is_main and training:
            self._keep_order()
        timed = training and not any(x.partition("=")[0].strip() == "max_minutes" for x in self.args.sweep)
        spent = False  # The first run always gets its time, so that every launch makes progress.
        for number, member in enumerate(self.share, 1):
            minutes = member.spec.max_minutes if timed else None
            left = minutes and minutes - spent * (time.monotonic() - began) / 60
            facts = [training and self._is_finished(member), left, (member.folder / "spec.json").exists()]
            finished, left, has_begun = self.processes.gather(facts)[0]
            if finished and (scores := own_scores(member.folder)) and scores.failed:
                failures.append(3)
                outcomes[member.folder] = f"FAILED its check before: {some(scores.failed)}"
                continue
            if finished or (minutes and left <= 0):
                outcomes[member.folder] = "finished before" if finished else "left, as max_minutes is over"
                continue
            log.info(f"Sweep, run {number} of {len(self.share)}: {member.folder}")
            if can_prepare and self.args.command in ("train", "prepare") and not (has_begun or self.args.output):
                self._prepare(member)
            shorter = [f"--set=max_minutes={left!r}"] if minutes and spent else []
            spent = True
            if status := self.processes.run([*self.program, *member.words, *shorter]):
                failures.append(status)
                outcomes[member.folder] = (
                    f"FAILED with status {status}" if status > 0 else f"FAILED by signal {-status}"
                )
            else:
                stopped = training and member.spec.max_minutes and not self._is_finished(member)
                outcomes[member.folder] = "stopped" if stopped else "finished"
        self._conclude(outcomes)
        self.processes.gather(
            None
        )  # Or the launcher, seeing a failure, would end the main process before it has spoken.
        return 0 if not failures else min(failures) if set(failures) <= {2, 3} else 1

    def _is_finished(self, member: Member) -> bool:
        return self.processes.is_main and member.is_finished()

    def _keep_order(self) -> None:
        """For `common.compare`, whose baseline is the first run."""
        with self._lock(self.folder / plan.BOOKS / "order"):
            names = [*(member.folder.name for member in self.members), *plan.order_of(self.folder)]
            write_json(self.folder / plan.BOOKS / "order.json", list(dict.fromkeys(names)))

    def _prepare(self, member: Member) -> None:
        """The tasks of an array take turns here. If `prepare` fails, each run is left to try by itself."""
        source = data.data_folder(self.folder, self.args.recipe, member.spec)
        is_main = self.processes.is_main
        if source in self._unprepared:
            return
        with ExitStack() as held:
            if is_main:
                held.enter_context(self._lock(source))
            if not self.processes.gather((source / "ready").exists())[0]:
                if self.processes.run([*self.program, *member.words, f"--prepare-in={source}"]) not in (0, 3):
                    return self._unprepared.add(source)
                if is_main:
                    (source / "ready").touch()
        if is_main and (is_run(member.folder) or not any(member.folder.glob("*"))):
            data.lend(source, member.folder)

    def _lock(self, path: Path) -> filelock.BaseFileLock:
        path.parent.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(path.with_suffix(".lock"))

    def _conclude(self, outcomes: dict[Path, str]) -> None:
        task = f", of which this task has {len(self.share)}" * (len(self.share) < len(self.members))
        log.info(f"The sweep has {len(self.members)} run{'s' * (len(self.members) > 1)}{task}:")
        width = max((len(folder.name) for folder in outcomes), default=0)
        for folder, outcome in outcomes.items():
            log.info(f"  {folder.name:<{width}}  {outcome}")
        if failed := [folder for folder, outcome in outcomes.items() if outcome.startswith("FAILED")]:
            log.error(f"{some(failed)}. The messages above, and each run's train.log, say why.")
        elif not all(outcome.startswith("finished") for outcome in outcomes.values()):
            log.info("The same command continues.")
        if self.args.command in ("train", "evaluate") and any(x.startswith("finished") for x in outcomes.values()):
            log.info(f"Next: {shlex.join([self.args.launch[0], '-m', 'common.compare', str(self.folder)])}")

    def _refuse_edits(self) -> None:
        """A finished run would be skipped, and its scores taken for those of today's code."""
        for member in self.members:
            for source in sources_in(member.folder, sys.maxsize)[-1:]:
                if (edited := self.args.source.edits_since(source)) and member.is_finished():
                    raise UserError(
                        f"The code has changed ({some(edited)}) since it trained {member.folder}. "
                        "Name a new --run to train with this code."
                    )


def _told(combination: plan.Combination) -> str:
    return " ".join(f"{key}={value}" for key, value in combination.items())
