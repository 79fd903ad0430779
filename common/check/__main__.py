"""Train a recipe for a few steps, plain, resumed, accumulated and on two processes, and compare.

    python -m common.check my_recipe.py --spec demo

It runs on the CPU, in a temporary folder. The status is 1 if a promise is broken.
"""

import argparse
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from common import cli
from common.check.differences import first_difference
from common.checkpoints import CheckpointFolder
from common.errors import UserError
from common.spec import read_settings

RESUME_ADVICE = (
    "Something that lasts between steps is not saved. Give it to accelerator.prepare or "
    "accelerator.register_for_checkpointing before the Checkpointer, or make it a function of state.step."
)
SPLIT_ADVICE = (
    "Something depends on how the batch is split. The loss must be a mean over the micro-batch's own items, times "
    "batch.weight; batch normalisation, or a term between items, cannot be. Random numbers must come from "
    "batch.uniform, batch.normal or batch.integers, not from torch.rand, nn.Dropout or np.random."
)
MIN_BATCH = 3
"""A smaller batch could not be split unevenly."""


class Trial:
    """Short runs of one recipe, each in a folder of its name."""

    def __init__(self, recipe: Path, arguments: list[str], folder: Path) -> None:
        self.recipe = recipe
        self.arguments = arguments
        self.folder = folder
        self.printed: list[str] = []

    def train(self, name: str, last_step: int, accumulation: int = 1, processes: int = 1) -> str | None:
        """Returns the error, if it fails."""
        if (first := self.folder / "plain").exists() and not (self.folder / name).exists():  # For its prepared data.
            shutil.copytree(first, self.folder / name, ignore=shutil.ignore_patterns("checkpoints", "tensorboard"))
        command = [sys.executable]
        if processes > 1:
            with socket.create_server(("127.0.0.1", 0)) as server:
                address = ["--master-addr=127.0.0.1", f"--master-port={server.getsockname()[1]}"]
            command += ["-m", "torch.distributed.run", f"--nproc-per-node={processes}", *address]
        command += [*["--"] * (processes > 1), str(self.recipe), *self.arguments, f"--stop-after={last_step}"]
        settings = (
            f"gradient_accumulation_steps={accumulation} device=cpu log_with=[] max_minutes= step_timeout_minutes=3"
        )
        command += [f"--run={self.folder / name}", *(f"--set={setting}" for setting in settings.split())]
        environment = os.environ | {"ACCELERATE_USE_CPU": "true"}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)
        self.printed += (lines := (done.stdout + done.stderr).splitlines())
        if not done.returncode:
            return None
        errors = (line for line in lines if "Error: " in line or "error: " in line)
        cause = next((line for line in errors if "another process" not in line), lines[-1] if lines else "no message")
        return cause.removeprefix("error: ")

    def train_plain(self, last_step: int) -> str | None:
        """The run that the others are compared with. It sets their batch size."""
        if failure := self.train("plain", last_step):
            return failure
        if read_settings(self.folder / "plain" / "spec.json")["batch_size"] >= MIN_BATCH:
            return None
        shutil.rmtree(self.folder / "plain" / "checkpoints", ignore_errors=True)
        self.arguments = [*self.arguments, f"--set=batch_size={MIN_BATCH}"]
        return self.train("plain", last_step)

    def compare(self, name: str, exact: bool) -> str | None:
        return first_difference(self.folder / name, self.folder / "plain", exact)

    def lines(self, start: str) -> list[str]:
        return list(dict.fromkeys(x.removeprefix(start) for x in self.printed if x.startswith(start)))


def check(trial: Trial, steps: int) -> bool:
    """Prints a line for each promise. Returns whether all hold."""
    if failure := trial.train_plain(steps):
        if not (trial.folder / "plain").exists():
            raise UserError(failure)
        print(f"BROKEN  It trains: {failure}")
        return False
    if not (saved := CheckpointFolder(trial.folder / "plain" / "checkpoints").steps()):
        print("BROKEN  A run is never lost: it left no checkpoint. Train inside a Checkpointer, and call save_if_due.")
        return False
    steps = saved[-1]
    print(f"ok      It trains, for {steps} steps.", flush=True)
    kept = True
    for name, promise, launches, advice in (
        ("resumed", "A run is never lost, stopped and resumed", [(max(1, steps // 2),), (steps,)], RESUME_ADVICE),
        ("accumulated", "Same result anywhere, with accumulation", [(steps, 5)], SPLIT_ADVICE),
        ("shared", "Same result anywhere, on two processes", [(steps, 1, 2)], SPLIT_ADVICE),
    ):
        failure = next(filter(None, (trial.train(name, *launch) for launch in launches)), None)
        difference = None if failure else trial.compare(name, exact=name == "resumed")
        problem = failure or (difference and f"{difference}.\n        {advice}")
        print(f"BROKEN  {promise}: {problem}" if problem else f"ok      {promise}.", flush=True)
        kept &= not problem
    for warning in trial.lines("warning: "):
        print(f"warning: {warning}")
    return kept


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m common.check", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("recipe", type=Path, metavar="RECIPE.py")
    parser.add_argument("--spec", required=True, metavar="FILE|NAME")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change a spec key")
    parser.add_argument("--steps", type=int, default=8, help="raise it past the step at which an edit sets in")
    args = parser.parse_args(argv)
    with cli.command_line(), tempfile.TemporaryDirectory() as folder:
        if not args.recipe.is_file():
            raise UserError(f"{args.recipe}: no such file. Name a recipe's script.")
        if args.steps < 2:
            raise UserError(f"--steps is {args.steps}, and a run of fewer than 2 cannot be stopped half way.")
        arguments = [f"--spec={args.spec}", *(f"--set={setting}" for setting in args.set)]
        sys.exit(0 if check(Trial(args.recipe, arguments, Path(folder)), args.steps) else 1)


if __name__ == "__main__":
    main()
