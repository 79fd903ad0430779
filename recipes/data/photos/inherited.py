"""Weights mean something only with the poses that they learnt from, so a run that takes one takes the other."""

from pathlib import Path

from common.files import write_bytes

KEPT = ("transforms.points.ply", "transforms.seen.npz", "transforms.json", "photos.json", "video.json")
"""The last two say what the poses are of. Poses of other photos than `data` has are found anew, as always."""


def inherit_poses(source: str | Path | None, run_folder: Path) -> None:
    """Before reading the capture: give a new run the poses that COLMAP found for the run that `source` is in.

    Finding them again would take time, and with another release of ours or of COLMAP give another frame.

    Args:
        source: an absolute path of a run, a checkpoint or one of its files. Anything else has no effect.
    """
    if not (source and Path(source).is_absolute()):
        return
    kept = run_folder / "prepared"
    near = [Path(source), *Path(source).parents][:5]
    theirs = next((folder / "prepared" for folder in near if (folder / "checkpoints").is_dir()), None)
    has_begun = any(run_folder.glob("checkpoints/step-*")) or any((kept / name).exists() for name in KEPT[-2:])
    if theirs and not has_begun and all((theirs / name).is_file() for name in KEPT[2:4]):
        for name in KEPT:
            if (theirs / name).is_file():
                write_bytes(kept / name, (theirs / name).read_bytes())
