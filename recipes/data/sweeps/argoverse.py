"""The files of Argoverse 2's scene flow challenge: its masks, and its annotations of the points that those flag."""

# Axes: N points of a sweep.

from dataclasses import replace
from functools import cache
from pathlib import Path
from zipfile import ZipFile

import numpy as np

from common.errors import UserError, needing, reading, require_at_most
from recipes.data.sweeps.pairs import FLOW_COLUMNS, MAX_POINTS
from recipes.data.sweeps.recordings import drive_of
from recipes.io.clouds import feather_columns
from recipes.models.flow.pair import Pair


def name_of(sweep: Path) -> str:
    """`<log>/<time>.feather`, under which masks, annotations and submissions keep a sweep."""
    return f"{drive_of(sweep.absolute().parent).name}/{sweep.stem}.feather"


@cache
def _archive(masks: Path, stamp: int) -> ZipFile:
    return ZipFile(masks)


def masked_names(masks: Path) -> list[str]:
    with reading(masks, "Argoverse 2's archive of masks"):
        return [x for x in _archive(masks, masks.stat().st_mtime_ns).namelist() if x.endswith(".feather")]


def read_mask(masks: Path, sweep: Path, count: int) -> np.ndarray:
    """[N] flags of the points that the challenge scores, of a sweep that has `count`."""
    with needing("feather", f"Reading {masks}"):
        from pyarrow import feather
    with reading(masks, f"the mask {name_of(sweep)}"):
        archive = _archive(masks, masks.stat().st_mtime_ns)
        require_at_most(archive.getinfo(name_of(sweep)).file_size, 2 * MAX_POINTS, "bytes in a mask")
        with archive.open(name_of(sweep)) as file:
            mask = feather.read_table(file).column(0).to_numpy().astype(bool)
        if len(mask) != count:
            raise ValueError(f"it has {len(mask)} rows, and {sweep} has {count}")
    return mask


def annotated(pair: Pair, file: Path, sweep: Path, masks: Path | None) -> Pair:
    """With the labels of an annotation file. It has a row for every point, or for each one of the sweep's mask."""
    with reading(file, "Argoverse 2's scene flow annotations"):
        labels = feather_columns(file, (*FLOW_COLUMNS, "category_indices", "is_dynamic", "is_valid"), MAX_POINTS)
    mask = np.ones(count := len(pair.source), bool)
    if len(labels) != count:
        if masks is None:
            raise UserError(
                f"{file} has {len(labels)} rows, and {sweep} has {count}. Name the archive of masks that it was made "
                "with: --set masks=FILE."
            )
        if (mask := read_mask(masks, sweep, count)).sum() != len(labels):
            raise UserError(f"{file} has {len(labels)} rows, and its mask in {masks} has {mask.sum()}. Check both.")
    rows = np.zeros((count, 6), np.float32)
    rows[mask] = labels
    valid = (rows[:, 5] > 0) & np.isfinite(rows).all(axis=1)
    rows[~valid] = 0
    classes = rows[:, 3].astype(int)
    ground = np.zeros(count, bool)  # The masks leave the ground out.
    return replace(pair, flow=rows[:, :3], moving=rows[:, 4] > 0, classes=classes, ground=ground, valid=valid)
