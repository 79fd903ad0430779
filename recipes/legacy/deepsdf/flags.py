"""`-e`, `-c` and `--batch_split`, and naming an experiment folder where a spec, run or checkpoint is expected."""

import argparse
from pathlib import Path

from common.checkpoints import CheckpointFolder
from common.errors import UserError, some
from common.locations import run_folder
from recipes.legacy.deepsdf.experiments import experiment_of


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("flags of the original")
    group.add_argument("-e", "--experiment", type=Path, metavar="DIR", help="a folder with specs.json; it is only read")
    group.add_argument(
        "-c", "--continue", "--checkpoint", dest="epoch", metavar="latest|EPOCH", help="start from there"
    )
    group.add_argument("--batch_split", metavar="K", help="gradient_accumulation_steps")


def translate_flags(args: argparse.Namespace) -> None:
    if args.batch_split:
        args.set.insert(0, f"gradient_accumulation_steps={args.batch_split}")
    if args.experiment and args.spec:
        raise UserError("-e and --spec both name a spec. Keep one of them.")
    if args.epoch and args.resume:
        raise UserError("-c and --resume both name a checkpoint. Keep one of them.")
    if args.experiment and not (args.experiment / "specs.json").is_file():
        raise UserError(f"-e {args.experiment}: there is no specs.json in it. Name an experiment's folder.")

    folders = [args.experiment, args.spec and Path(args.spec)]
    if not (args.spec or (args.run and (args.run / "spec.json").exists())):
        folders += [args.run, args.resume and experiment_of(Path(args.resume).expanduser())]
    for folder in filter(None, folders):
        if (folder / "specs.json").is_file():
            args.spec = str(folder / "specs.json")
            break

    saved = Path(args.spec or ".").parent / "ModelParameters"
    own = CheckpointFolder(run_folder(args) / "checkpoints")
    if args.epoch not in (None, "latest"):
        file = saved / f"{args.epoch}.pth"
        args.resume = str(file) if file.is_file() else _step_of_epoch(own, args.epoch, saved)
    elif args.resume in (None, "latest") and not own.steps():
        wanted = args.epoch or args.resume or args.command != "train" or run_folder(args) == saved.parent
        if args.spec and (args.epoch or (wanted and saved.is_dir())):
            args.resume = str(saved.parent)


def _step_of_epoch(own: CheckpointFolder, epoch: str, saved: Path) -> str:
    ends = {str(number): step for number, step in own.epoch_ends().items()}
    if epoch not in ends:
        known = dict.fromkeys([*(path.stem for path in sorted(saved.glob("[!.]*.pth"))), *ends])
        raise UserError(f"-c {epoch}: no checkpoint of that epoch. There are: {some(known, 50) or 'none'}.")
    return str(ends[epoch])
