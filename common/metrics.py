"""Scores and losses by name: their means, and the rows of a run's `metrics.jsonl`."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from common.console import log

Row = dict[str, Any]

MAX_DRAWN_ROWS = 20_000
"""Of a long history, curves show about this many steps."""


def read_rows(folder: Path, most: int | None = None) -> Iterator[Row]:
    """The rows of a run's `metrics.jsonl`, less any that are damaged.

    With `most`, about so many of the steps' rows, evenly spread and with the last, and all those of evaluations.
    """
    path = folder / "metrics.jsonl"
    num_damaged = 0
    if not path.is_file():
        return
    with path.open("rb") as file:
        stride = 1 + path.stat().st_size // (most * max(50, len(next(file, b"")))) if most else 1
        file.seek(0)
        for number, (line, following) in enumerate(pairwise(chain(file, [b""]))):
            if number % stride and b'"loss"' in line and b'"loss"' in following:
                continue
            if row := parse_row(line):
                yield row
            else:
                num_damaged += 1
    if num_damaged:
        log.warning(f"{path}: leaving out {num_damaged} damaged lines.")


def parse_row(line: bytes) -> Row | None:
    with suppress(ValueError, AttributeError):
        row = json.loads(line)
        if {"step", "epoch"} <= row.keys() and all(isinstance(x, int | float) for x in row.values()):
            return row
    return None


def means(items: Iterable[dict[str, float]]) -> dict[str, float]:
    """The mean of each score, over the items that have it."""
    items = list(items)
    names = dict.fromkeys(name for scores in items for name in scores)
    return {name: fmean(scores[name] for scores in items if name in scores) for name in names}


def higher_is_better(score: str) -> bool | None:
    """By the field's usual names. None for any other."""
    if re.search(r"(?<![a-z])(loss|error|chamfer|distance|epe|outlier|lpips|threeway|bucketed)", score.lower()):
        return False
    return True if re.search(r"(?<![a-z])(psnr|ssim|iou|f_score|acc\d|consistency|inlier)", score.lower()) else None
