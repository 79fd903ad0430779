"""From a spec's `data` to the pairs to train on and those to score."""

import math
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np

from common.console import log
from common.errors import UserError, some
from common.files import visible_files
from common.ownership import is_own
from recipes.data.held_out import moments_of
from recipes.data.splits import seeded_share
from recipes.data.sweeps.argoverse import name_of
from recipes.data.sweeps.collection import Entry, Pairs, PairSpec
from recipes.data.sweeps.datasets import FOLDERS, Dataset, list_pairs
from recipes.data.sweeps.pairs import guess_up, is_archive_of_a_pair, read_pair
from recipes.data.sweeps.recordings import in_time_order, successive, sweeps_among, with_key_frames
from recipes.io.bags import BAG_SUFFIXES, is_bag
from recipes.io.clouds import ROW_SUFFIXES
from recipes.synthetic.simulated import write_simulated
from recipes.synthetic.toy_streets import write_toy_streets

SWEEP_SUFFIXES = ROW_SUFFIXES
NOT_SWEEPS = ("annotations", "city_se3", "egovehicle", "intrinsics", "flow_labels")
"""How the names of Argoverse 2's other feather files begin."""
VALIDATION_FOLDERS = ("val", "valid", "validation")


def split_pairs(spec: PairSpec, cache: Path) -> tuple[list[Entry], list[Entry], bool]:
    """Training and held-out pairs, and whether the split is drawn: data without one gives up `val_share`.

    Args:
        cache: the folder that keeps generated pairs.
    """
    train, val = own_parts(spec, cache)
    if val := given_apart(spec, cache) or val:
        return train, val, False
    count = min(len(train) - 1, math.ceil(spec.val_share * len(train)))
    # Consecutive sweeps share a cloud and a scene, so of those the last ones are held out, not scattered ones.
    consecutive = any(first.files[-1] == second.files[0] for first, second in pairwise(train))
    names = [entry.name for entry in train]
    chosen = set(names[len(names) - count :] if consecutive else seeded_share(names, count, 0))
    return [x for x in train if x.name not in chosen], [x for x in train if x.name in chosen], True


def own_parts(spec: PairSpec, cache: Path) -> tuple[list[Entry], list[Entry]]:
    """The pairs of the data's own `train` and `val` parts. Without parts, all are the first."""
    return _listed(_data(spec, cache), spec.dataset, spec)


def is_test_split(spec: PairSpec, held_out: list[Entry]) -> bool:
    """Whether the held-out pairs are for the test, and so must not choose the best checkpoint."""
    return not (spec.val_data or spec.val_dataset) and any(x.name.lower().startswith("test/") for x in held_out)


def signature_of_pair(entry: Entry) -> list[float]:
    """The originals' data sets have none: they are large, and are read as they lie."""
    with suppress(UserError):  # A bad pair is refused when it is needed.
        if not entry.dataset and not (pair := (raw := read_pair(entry.files)).rows(*raw.finite)).is_empty:
            source = pair.source.astype(float)
            target = pair.target.astype(float)
            shift = np.linalg.norm(target.mean(axis=0) - source.mean(axis=0)) / (source.var(axis=0).sum() ** 0.5 or 1)
            return [*moments_of(source), *moments_of(target), float(shift)]
    return []


def given_apart(spec: PairSpec, cache: Path) -> list[Entry]:
    """The held-out pairs of `val_data` or `val_dataset`, if either is set."""
    if not (spec.val_data or spec.val_dataset):
        return []
    others, val = _listed(spec.val_data or _data(spec, cache), spec.val_dataset, spec)
    return val or (others if spec.val_data else [])


def _data(spec: PairSpec, cache: Path) -> Path:
    if spec.data:
        return spec.data
    if spec.simulated.streets:
        if not (folder := cache / spec.simulated.folder_name).exists():
            write_simulated(folder, spec.simulated)
    elif not spec.generated_pairs:
        raise UserError("`data` is not set. Name your folder of pairs with --set data=DIR.")
    elif not (folder := cache / f"generated-{spec.generated_pairs}").exists():
        write_toy_streets(folder, spec.generated_pairs)
    return folder


def simulated_pairs(spec: PairSpec, cache: Path) -> Pairs:
    """The simulated pairs to train on, whatever `data` is and says of its own files."""
    own = PairSpec(simulated=spec.simulated, points=spec.points, augment=spec.augment)
    return Pairs(own_parts(own, cache)[0] if spec.simulated.streets else [], own)


def _listed(data: Path, dataset: Dataset | None, spec: PairSpec) -> tuple[list[Entry], list[Entry]]:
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
        if spec.annotations and entries:
            entries = [x for x in entries if (spec.annotations / name_of(x.files[0])).is_file()]
            if not entries:
                raise UserError(f"annotations: {spec.annotations} has no <log>/<time>.feather for a sweep of {data}.")
        train, *others = (
            [x for x in entries if x.name.lower().startswith(f"{part}/")]
            for part in ("train", *VALIDATION_FOLDERS, "test")
        )
        train, val = (train, next(filter(None, others), [])) if train else (entries, [])
    if not (train or val):
        sweeps = f"two sweeps of one log, as {' '.join(SWEEP_SUFFIXES)}"
        kind = f"{dataset}, in {FOLDERS[dataset]}" if dataset else f"pc1.npy and pc2.npy, .npz files or {sweeps}"
        bags = " A ROS bag is read by `predict --input` alone." * bool(
            is_bag(data) or visible_files(data, BAG_SUFFIXES)
        )
        raise UserError(f"{data} has no pairs ({kind}). Check `data`.{bags}")
    return train, val


def _root(data: Path, dataset: Dataset) -> Path | None:
    """A data set's own folder, which `data` may hold, be or lie in. A user's own may well be called waymo."""
    inner = {"waymo": "scene_flow_data_npz", "lyft": "lyft_scene_flow"}.get(dataset, ".")
    places = (data / FOLDERS[dataset], data, *data.parents)
    return next((path for path in places if path.name == FOLDERS[dataset] and (path / inner).is_dir()), None)


def _plain(data: Path, up: str) -> list[Entry]:
    files = [x for x in visible_files(data, SWEEP_SUFFIXES) if not is_own(x)] if data.is_dir() else [data]
    entries = pairs_among(files, data if data.is_dir() else data.parent)
    if entries and up == "auto":
        up = guess_up(entries[0].files[0], read_pair(entries[0].files).source)
        log.info(f"Taking {up} to be up in {data}.")
    return [replace(entry, up=up) for entry in entries]


def pairs_among(files: list[Path], root: Path) -> list[Entry]:
    """A folder holds one pair, archives of pairs, or sweeps whose names give their order in time."""
    files = sweeps_among(files) if len(files) > 1 else files
    files = [x for x in files if not (x.suffix.lower() == ".feather" and x.name.lower().startswith(NOT_SWEEPS))]
    files, real = with_key_frames(files)
    entries = []
    for folder, group in groupby(sorted(files, key=lambda x: x.parent), key=lambda x: x.parent):
        members = in_time_order(group)
        named = {file.stem.lower(): file for file in members}
        if {"pc1", "pc2"} & named.keys():
            clouds = tuple(named.get(name, folder / f"{name}.npy") for name in ("pc1", "pc2"))
            entries.append(Entry(folder.relative_to(root).as_posix() if folder != root else root.name, clouds))
        else:
            groups = [(x,) for x in members] if is_archive_of_a_pair(members[0]) else successive(members)
            entries += [Entry(x[0].relative_to(root).as_posix(), tuple(real.get(y, y) for y in x)) for x in groups]
    return entries
