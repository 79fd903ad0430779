"""From a spec's `data` to the pairs to train on and those to score."""

import math
import re
import zlib
from dataclasses import replace
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from common import draws
from common.console import log
from common.errors import UserError, some
from common.files import any_case, visible_files
from common.run import Run
from recipes.data.clouds import ROW_SUFFIXES
from recipes.data.splits import seeded_share
from recipes.data.sweeps.collection import Entry, PairSpec
from recipes.data.sweeps.datasets import FOLDERS, Dataset, list_pairs
from recipes.data.sweeps.pairs import guess_up, is_archive_of_a_pair, read_pair
from recipes.data.sweeps.recordings import successive, sweeps_among
from recipes.data.sweeps.toy_streets import write_toy_streets

SWEEP_SUFFIXES = ROW_SUFFIXES
NOT_SWEEPS = ("annotations", "city_se3", "egovehicle", "intrinsics", "flow_labels")
"""How the names of Argoverse 2's other feather files begin."""
HELD_OUT_FOLDERS = ("val", "valid", "validation", "test")


def find_pairs(run: Run) -> tuple[list[Entry], list[Entry]]:
    """Training and held-out pairs. Data without a split gives up `val_share`."""
    spec: PairSpec = run.spec
    train, val = _listed(_data(run), spec.dataset, spec)
    if val := _given_apart(run) or val:
        return train, val
    count = min(len(train) - 1, math.ceil(spec.val_share * len(train)))
    # Consecutive sweeps share a cloud and a scene, so of those the last ones are held out, not scattered ones.
    consecutive = any(first.files[-1] == second.files[0] for first, second in pairwise(train))
    names = [entry.name for entry in train]
    chosen = set(names[len(names) - count :] if consecutive else seeded_share(names, count, 0))
    return [x for x in train if x.name not in chosen], [x for x in train if x.name in chosen]


def note_of(train: list[Entry], val: list[Entry]) -> dict[str, Any]:
    """For a checkpoint to know its data again, wherever that then lies, and which of it was held out."""
    return {"fingerprint": _fingerprint(train + val), "held_out": [entry.name for entry in val]}


def pairs_to_score(run: Run, note: dict[str, Any] | None) -> list[Entry]:
    """The data's own held-out part; else the pairs that the `note` says were held out of it; else all."""
    spec: PairSpec = run.spec
    if val := _given_apart(run):
        log.info(f"Scoring {spec.val_data or spec.val_dataset}. To score `data`, set val_data and val_dataset to null.")
        return val
    train, val = _listed(data := _data(run), spec.dataset, spec)
    is_its_own = note and not val and note["fingerprint"] == _fingerprint(train)
    if note and is_its_own:
        held_out = set(note["held_out"])
        val = [entry for entry in train if entry.name in held_out]
    if not val and (is_its_own or train[0].dataset):
        log.warning(f"{data} has only training pairs, so these may not be scores of unseen ones.")
    elif not val:
        log.info(f"Scoring every pair of {data}.")
    return val or train


def natural_order(path: Path) -> list[str]:
    """Puts sweep9 before sweep10."""
    return [part.zfill(32) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name.lower())]


def _fingerprint(entries: list[Entry]) -> int:
    sample = min(entries, key=lambda entry: entry.name).files[0]
    content = (any_case(sample, "pc1.npy") if sample.is_dir() else sample).read_bytes()
    return draws.key(zlib.crc32(content), *sorted(entry.name for entry in entries))


def _given_apart(run: Run) -> list[Entry]:
    spec: PairSpec = run.spec
    if not (spec.val_data or spec.val_dataset):
        return []
    others, val = _listed(spec.val_data or _data(run), spec.val_dataset, spec)
    return val or (others if spec.val_data else [])


def _data(run: Run) -> Path:
    spec: PairSpec = run.spec
    if spec.data:
        return spec.data
    if not spec.generated_pairs:
        raise UserError("`data` is not set. Name your folder of pairs with --set data=DIR.")
    return run.made_once(
        f"generated-{spec.generated_pairs}", lambda folder: write_toy_streets(folder, spec.generated_pairs)
    )


def _listed(data: Path, dataset: Dataset | None, spec: PairSpec) -> tuple[list[Entry], list[Entry]]:
    """The pairs of the data's own `train` and `val` parts. Without parts, all are the first."""
    if not data.exists():
        raise UserError(f"data: there is no {data}. Check the path.")
    roots = {name: root for name in ([dataset] if dataset else FOLDERS) if (root := _root(data, name))}
    if len(roots) > 1:
        raise UserError(f"{data} holds {some(roots)}. Choose one with --set dataset=NAME.")
    if dataset := dataset or next(iter(roots), None):
        root = roots.get(dataset, data)
        paths = (
            [x for x in list_pairs(dataset, root, split, spec.datasets) if x.is_relative_to(data)]
            for split in ("train", "val")
        )
        train, val = ([Entry(x.relative_to(root).as_posix(), (x,), dataset) for x in part] for part in paths)
    else:
        entries = _plain(data, spec.up)
        train, *others = (
            [x for x in entries if x.name.lower().startswith(f"{part}/")] for part in ("train", *HELD_OUT_FOLDERS)
        )
        train, val = (train, next(filter(None, others), [])) if train else (entries, [])
    if not (train or val):
        sweeps = f"two sweeps of one log, as {' '.join(SWEEP_SUFFIXES)}"
        kind = f"{dataset}, in {FOLDERS[dataset]}" if dataset else f"pc1.npy and pc2.npy, .npz files or {sweeps}"
        raise UserError(f"{data} has no pairs ({kind}). Check `data`.")
    return train, val


def _root(data: Path, dataset: Dataset) -> Path | None:
    """A data set's own folder, which `data` may hold, be or lie in. A user's own may well be called waymo."""
    inner = {"waymo": "scene_flow_data_npz", "lyft": "lyft_scene_flow"}.get(dataset, ".")
    places = (data / FOLDERS[dataset], data, *data.parents)
    return next((path for path in places if path.name == FOLDERS[dataset] and (path / inner).is_dir()), None)


def _plain(data: Path, up: str) -> list[Entry]:
    """A folder holds one pair, archives of pairs, or sweeps whose names give their order in time."""
    files = sweeps_among(visible_files(data, SWEEP_SUFFIXES)) if data.is_dir() else [data]
    files = [x for x in files if not (x.suffix.lower() == ".feather" and x.name.lower().startswith(NOT_SWEEPS))]
    entries, root = [], data if data.is_dir() else data.parent
    for folder, group in groupby(sorted(files, key=lambda x: (x.parent, natural_order(x))), key=lambda x: x.parent):
        members = list(group)
        named = {file.stem.lower(): file for file in members}
        if {"pc1", "pc2"} & named.keys():
            clouds = tuple(named.get(name, folder / f"{name}.npy") for name in ("pc1", "pc2"))
            entries.append(Entry(folder.relative_to(root).as_posix() if folder != root else root.name, clouds))
        else:
            groups = [(x,) for x in members] if is_archive_of_a_pair(members[0]) else successive(members)
            entries += [Entry(x[0].relative_to(root).as_posix(), tuple(x)) for x in groups]
    if entries and up == "auto":
        up = guess_up(entries[0].files[0], read_pair(entries[0].files).source)
        log.info(f"Taking {up} to be up in {data}.")
    return [replace(entry, up=up) for entry in entries]
