"""From a spec's `data` to the pairs to train on and to score, each read and sampled when it is needed."""

import math
import re
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from common import draws
from common.console import log
from common.errors import UserError, some
from common.files import visible_files
from common.run import Run
from common.spec import Location, RunSpec
from recipes.data.splits import seeded_share
from recipes.data.sweeps import datasets
from recipes.data.sweeps.augment import AugmentSpec
from recipes.data.sweeps.datasets import FOLDERS, LIDAR, Dataset, DatasetSpec
from recipes.data.sweeps.pairs import TO_MODEL_AXES, Pair, guess_up, is_archive_of_a_pair, read_pair
from recipes.data.sweeps.toy_streets import write_toy_streets

SWEEP_SUFFIXES = (".npy", ".npz", ".ply", ".bin", ".feather")
CHECKED_PAIRS = 64
"""This many pairs, evenly spread, are read before any work starts."""


class PairSpec(RunSpec):
    """The keys that say which points there are to learn from."""

    data: Location | None = None
    """A folder of pairs or of sweeps, one of the originals' data sets, or the folder that holds those."""
    dataset: Dataset | None = None
    """Which of the originals' data sets `data` is or holds. By default, its folder's name tells."""
    val_data: Location | None = None
    """Where the held-out pairs are, if not in `data`."""
    val_dataset: Dataset | None = None
    """Their data set, if not `dataset`."""
    val_share: float = Field(default=0.1, ge=0, lt=1)
    """The share held out of data that has no split."""
    datasets: DatasetSpec = DatasetSpec()
    """Which parts of the originals' data sets are used, and how."""
    generated_pairs: NonNegativeInt = 0
    """Without `data`, learn from this many generated street scenes."""
    up: Literal["auto", "x", "y", "z", "-x", "-y", "-z"] = "auto"
    """The axis that is up in your own files. auto: z for LiDAR's formats and for clouds flat along z, else y."""
    metres_per_unit: PositiveFloat = 1.0
    """The unit of your own files: 0.001 if they are in millimetres."""
    points: PositiveInt | None = 8192
    """Points drawn from each cloud to train and to score; null for all."""
    same_rows: bool = False
    """Where rows correspond, draw the same from both clouds. That gives each point an exact match."""
    max_depth: PositiveFloat | None = None
    """Where rows correspond, keep those with z below this in both clouds."""
    augment: AugmentSpec = AugmentSpec()
    """Random changes to the training pairs."""


@dataclass(frozen=True)
class Entry:
    name: str
    files: tuple[Path, ...]
    dataset: Dataset | None = None
    up: str = "y"


class Pairs:
    def __init__(self, entries: list[Entry], spec: PairSpec, farthest: float = math.inf) -> None:
        """A point beyond `farthest` from the origin is an error."""
        self.entries, self.spec, self.farthest = entries, spec, farthest
        self._told: set[str] = set()

    def __len__(self) -> int:
        return len(self.entries)

    def check(self, labelled: bool) -> "Pairs":
        for index in np.unique(np.linspace(0, len(self) - 1, min(len(self), CHECKED_PAIRS)).astype(int)):
            self.read(index, labelled)
        return self

    def read(self, index: int, labelled: bool = False) -> Pair:
        """In the model's axes, less the rows that are not finite."""
        entry = self.entries[index]
        if entry.dataset:
            pair = datasets.read(entry.dataset, entry.files[0], self.spec.datasets)
        else:
            pair = read_pair(entry.files).turned(TO_MODEL_AXES[entry.up] * self.spec.metres_per_unit)
        if labelled and pair.flow is None:
            raise UserError(
                f"{some(entry.files)}: no flow is given, and the rows do not correspond. "
                "Without labels, set loss=label_free to train, or use predict."
            )
        if not all(flags.all() for flags in pair.finite):
            pair = pair.rows(*pair.finite)
            self._tell(entry, "rows that are not finite are left out")
        require_near(pair, self.farthest, entry.files)
        return pair

    def draw(self, index: int, labelled: bool, *labels: int | str, augment: bool = False) -> Pair:
        """The pair's points for the draw that `labels` name. A cloud may be left empty, which is told once."""
        spec, entry, pair = self.spec, self.entries[index], self.read(index, labelled)
        random = draws.generator(*labels)
        pair = spec.augment.apply(pair, random, spec.same_rows) if augment else pair
        if spec.max_depth and pair.aligned:
            near = np.maximum(pair.source[:, 2], pair.target[:, 2]) < spec.max_depth
            pair = pair.rows(near, near)
        if pair.is_empty:
            self._tell(entry, "no point is left of a cloud, so this pair is neither learnt from nor scored")
        if pair.is_empty or spec.points is None:
            return pair

        def rows(count: int, wanted: int = spec.points) -> np.ndarray:
            if count >= wanted:
                return random.choice(count, wanted, replace=False)
            repeats = random.integers(count, size=(wanted - count) * (entry.dataset in LIDAR))  # As the original.
            return np.concatenate([np.arange(count), repeats])

        of_source = rows(len(pair.source))
        return pair.rows(of_source, of_source if spec.same_rows and pair.aligned else rows(len(pair.target)))

    def _tell(self, entry: Entry, message: str) -> None:
        if (told := message if "finite" in message else entry.name) not in self._told:
            self._told.add(told)
            log.warning(f"{entry.files[0]}: {message}.", extra={"every_process": True})


def require_near(pair: Pair, farthest: float, files: tuple[Path, ...]) -> None:
    distance = max(np.linalg.norm(cloud.astype(float), axis=1).max(initial=0) for cloud in (pair.source, pair.target))
    if distance > farthest:
        raise UserError(
            f"{some(files)}: a point is {distance:.4g} from the origin, and the limit is {farthest:.0f}. "
            "Give the clouds in the sensor's frame, and set metres_per_unit if they are not in metres."
        )


def find_pairs(run: Run, hold_out: bool = True) -> tuple[list[Entry], list[Entry]]:
    """Training and held-out pairs. Data without a split gives up `val_share` if `hold_out`, and else all."""
    spec: PairSpec = run.spec
    data = spec.data or (None if spec.val_data and not hold_out else _generated(run))
    train, val = (
        _listed(data, spec.dataset, spec)
        if data and (hold_out or not (spec.val_data or spec.val_dataset))
        else ([], [])
    )
    if spec.val_data or spec.val_dataset not in (None, spec.dataset) or not (train or val):
        others, val = _listed(spec.val_data or data or Path(), spec.val_dataset, spec)
        return train, val or others
    if val or not hold_out:
        return train, val or train
    count = min(len(train) - 1, math.ceil(spec.val_share * len(train)))
    # Consecutive sweeps share a cloud and a scene, so of those the last ones are held out, not scattered ones.
    consecutive = any(first.files[-1] == second.files[0] for first, second in pairwise(train))
    names = [entry.name for entry in train]
    chosen = set(names[len(names) - count :] if consecutive else seeded_share(names, count, 0))
    return [x for x in train if x.name not in chosen], [x for x in train if x.name in chosen]


def _generated(run: Run) -> Path:
    if not run.spec.generated_pairs:
        raise UserError("`data` is not set. Name your folder of pairs with --set data=DIR.")
    folder = run.folder / f"generated-{run.spec.generated_pairs}"
    if run.is_main and not folder.exists():
        write_toy_streets(folder, run.spec.generated_pairs)
    run.accelerator.wait_for_everyone()
    return folder


def _listed(data: Path, dataset: Dataset | None, spec: PairSpec) -> tuple[list[Entry], list[Entry]]:
    """The pairs of the data's own `train` and `val` parts. Without parts, all are the first."""
    if not data.exists():
        raise UserError(f"data: there is no {data}. Check the path.")
    if dataset is None:
        named = [name for name, folder in FOLDERS.items() if (data / folder).is_dir() or data.name == folder]
        known = [name for name in named if name not in ("waymo", "lyft") or _has_its_layout(data, name)]
        if len(known) > 1:
            raise UserError(f"{data} holds {some(known)}. Choose one with --set dataset=NAME.")
        dataset = known[0] if known else None
    if dataset:
        root = data / FOLDERS[dataset] if (data / FOLDERS[dataset]).is_dir() else data
        train, val = (
            [
                Entry(x.relative_to(root).as_posix(), (x,), dataset)
                for x in datasets.list_pairs(dataset, root, split, spec.datasets)
            ]
            for split in ("train", "val")
        )
    else:
        entries = _plain(data, spec.up)
        parts = {
            x: [entry for entry in entries if entry.name.lower().startswith(f"{x}/")] for x in ("train", "val", "test")
        }
        train, val = (parts["train"], parts["val"] or parts["test"]) if parts["train"] else (entries, [])
    if not (train or val):
        kind = f"{dataset}, in {FOLDERS[dataset]}" if dataset else "pc1.npy and pc2.npy, .npz files or sweeps"
        raise UserError(f"{data} has no pairs ({kind}). Check `data`.")
    return train, val


def _has_its_layout(data: Path, dataset: Dataset) -> bool:
    """A user's own folder may well be called waymo."""
    inner = "scene_flow_data_npz" if dataset == "waymo" else "lyft_scene_flow"
    return (data / inner).is_dir() or (data / FOLDERS[dataset] / inner).is_dir()


def _plain(data: Path, up: str) -> list[Entry]:
    """A folder holds one pair, archives of pairs, or sweeps whose names give their order in time."""
    files = visible_files(data, SWEEP_SUFFIXES) if data.is_dir() else [data]
    files = [x for x in files if x.suffix.lower() != ".feather" or x.parent.name == "lidar" or x.stem.isdecimal()]
    entries, root = [], data if data.is_dir() else data.parent
    for folder, group in groupby(sorted(files, key=lambda x: (x.parent, natural_order(x))), key=lambda x: x.parent):
        members = list(group)
        named = {file.stem.lower(): file for file in members}
        if {"pc1", "pc2"} & named.keys():
            clouds = tuple(named.get(name, folder / f"{name}.npy") for name in ("pc1", "pc2"))
            entries.append(Entry(folder.relative_to(root).as_posix() if folder != root else root.name, clouds))
        else:
            groups = [(x,) for x in members] if is_archive_of_a_pair(members[0]) else pairwise(members)
            entries += [Entry(x[0].relative_to(root).as_posix(), tuple(x)) for x in groups]
    if entries and up == "auto":
        up = guess_up(entries[0].files[0], read_pair(entries[0].files).source)
        log.info(f"Taking {up} to be up in {data}.")
    return [replace(entry, up=up) for entry in entries]


def natural_order(path: Path) -> list[str]:
    """Puts sweep9 before sweep10."""
    return [part.zfill(32) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name.lower())]
