"""Many pairs, each read and sampled when it is needed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from common import draws
from common.console import log
from common.errors import UserError, some
from common.spec import Location, RunSpec
from recipes.data.sweeps import datasets
from recipes.data.sweeps.argoverse import annotated, name_of
from recipes.data.sweeps.augment import AugmentSpec
from recipes.data.sweeps.datasets import LIDAR, Dataset, DatasetSpec
from recipes.data.sweeps.pairs import TO_MODEL_AXES, read_pair
from recipes.data.sweeps.poses import ego_motions, require_fitting_poses
from recipes.models.flow.levelling import Level
from recipes.models.flow.pair import Pair
from recipes.synthetic.simulated import SimulatedSpec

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
    """Their data set. By default, the folder's name tells."""
    val_share: float = Field(default=0.1, ge=0, lt=1)
    """The share held out of data that has no split."""
    datasets: DatasetSpec = DatasetSpec()
    """Which parts of the originals' data sets are used, and how."""
    generated_pairs: NonNegativeInt = 0
    """Without `data`, learn from this many generated street scenes."""
    simulated: SimulatedSpec = SimulatedSpec()
    """Labelled pairs from a simulated LiDAR."""
    poses: Literal["auto"] | Location | None = "auto"
    """A file with each sweep's pose. auto: those in a drive of KITTI or Argoverse 2. null: none."""
    up: Literal["auto", "x", "y", "z", "-x", "-y", "-z"] = "auto"
    """The axis that is about up in your own files. auto: as their ground shows; for HPLFlowNet, z or y by format."""
    metres_per_unit: PositiveFloat = 1.0
    """The unit of your own files: 0.001 if they are in millimetres."""
    has_ground: bool = True
    """Whether your own clouds show the ground. If it was taken out, the lowest parts of objects would pass for it."""
    period: PositiveFloat = 0.1
    """Seconds from one sweep to the next, where neither their names, a times.txt nor a bag tells."""
    deskew: bool = True
    """predict undoes the sensor's motion during a sweep, by its points' times. false if your files have that done."""
    topic: str | None = None
    """The PointCloud2 topic of a bag that has several."""
    annotations: Location | None = None
    """Argoverse 2's scene flow annotations, as <log>/<time>.feather. Pairs of `data` without one are left out."""
    masks: Location | None = None
    """The challenge's archive of masks: for those annotations, and for predict --output SUBMISSION.zip."""
    points: PositiveInt | None = 8192
    """Points drawn from each cloud to train and to score; null for all. A network predicts on this many at a time."""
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
    def __init__(self, entries: list[Entry], spec: PairSpec, farthest: float = math.inf, posed: bool = False) -> None:
        """A point beyond `farthest` from the origin is an error.

        For a method that is `posed`, a drive's poses are read and each pair is levelled by its ground.
        """
        self.motions, self.pose_files = ego_motions([x.files for x in entries], spec.poses if posed else None)
        self.entries = entries
        self.spec = spec
        self.farthest = farthest
        self.posed = posed
        self._told: set[str] = set()

    def __len__(self) -> int:
        return len(self.entries)

    def check(self, labelled: bool) -> "Pairs":
        chosen = np.unique(np.linspace(0, len(self) - 1, min(len(self), CHECKED_PAIRS)).astype(int)).tolist()
        empty = [self.draw(index, labelled, "check").is_empty for index in chosen]
        if empty and all(empty):
            raise UserError(
                f"No point is left of {some(self.entries[k].name for k in chosen)}. Check max_depth and the data."
            )
        posed = [index for index, entry in enumerate(self.entries) if entry.files in self.motions]
        require_fitting_poses(posed, self.read, self.pose_files)
        return self

    def read(self, index: int, labelled: bool = False) -> Pair:
        """In the model's axes, less the rows that are not finite."""
        entry = self.entries[index]
        if entry.dataset:
            pair = datasets.read(entry.dataset, entry.files[0], self.spec.datasets)
        else:
            pair = self._in_model_axes(self._as_given(entry), entry)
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

    def _as_given(self, entry: Entry) -> Pair:
        pair = read_pair(entry.files)
        sweep = entry.files[0]
        if self.spec.annotations:
            return annotated(pair, self.spec.annotations / name_of(sweep), sweep, self.spec.masks)
        return pair

    def _in_model_axes(self, pair: Pair, entry: Entry) -> Pair:
        spec = self.spec
        known = self.motions.get(entry.files, pair.ego_motion)
        pair = replace(pair, has_ground=pair.has_ground and spec.has_ground, ego_motion=known if spec.poses else None)
        pair = pair.turned(TO_MODEL_AXES[entry.up] * spec.metres_per_unit)
        if self.posed and pair.has_ground and len(points := pair.source[np.isfinite(pair.source).all(axis=1)]):
            pair = pair.turned(Level.of(points, True, spec.up != "auto").frame[:3, :3])
        return pair

    def draw(self, index: int, labelled: bool, *labels: int | str, augment: bool = False) -> Pair:
        """The pair's points for the draw that `labels` name. A cloud may be left empty, which is told once."""
        spec = self.spec
        entry = self.entries[index]
        pair = self.read(index, labelled)
        random = draws.generator(*labels)
        pair = spec.augment.apply(pair.labelled, random, spec.same_rows) if augment else pair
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

    def example_input(self) -> tuple[Path, ...]:
        """Files to suggest for `predict`. None if the pairs are not in plain files."""
        return next((x.files for x in self.entries[:1] if not x.dataset and all(map(Path.is_file, x.files))), ())

    def _tell(self, entry: Entry, message: str) -> None:
        if (told := message if "finite" in message else entry.name) not in self._told:
            self._told.add(told)
            log.info(f"{entry.files[0]}: {message}.", extra={"every_process": True})


def require_near(pair: Pair, farthest: float, files: Sequence[Path]) -> None:
    distance = max(np.linalg.norm(cloud.astype(float), axis=1).max(initial=0) for cloud in (pair.source, pair.target))
    if distance > farthest:
        raise UserError(
            f"{some(files)}: a point is {distance:.4g} from the origin, and the limit is {farthest:.0f}. "
            "Give the clouds in the sensor's frame, and set metres_per_unit if they are not in metres."
        )
