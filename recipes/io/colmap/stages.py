"""Structure from motion in COLMAP's process: features, matches and the model. It must not import torch.

Features and matches go into a database as they are made, and COLMAP skips those that are there. So the same job goes on
where it was stopped, and ends as if it had not been.
"""

import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from recipes.io.colmap.retrieval import similar_pairs

MIN_PHOTOS = 3
PHOTOS_AT_ONCE, PAIRS_AT_ONCE = 4, 100
"""For each thread, between two reports of progress."""
MAPPING = {
    "num_threads": 1,  # With more, the result would depend on their number.
    "random_seed": 0,
    "min_model_size": MIN_PHOTOS,
    # Bundle adjustment of the whole model is most of the time: do it less often, and stop it once it has converged.
    "ba_global_frames_ratio": 1.4,
    "ba_global_points_ratio": 1.4,
    "ba_global_function_tolerance": 1e-6,
    "ba_local_function_tolerance": 1e-4,
}

Tell = Callable[[str, int, int], None]
"""Is given a stage's title, how much of it is done, and of how much."""


class Stages:
    def __init__(self, pycolmap: ModuleType, work: Path, names: list[str], threads: int, tell: Tell) -> None:
        """`names` are those of the photos in `work/photos`, each of which has a mask in `work/masks`."""
        self.pycolmap = pycolmap
        self.work = work
        self.names = names
        self.threads = threads
        self.tell = tell
        self.database = work / "features.db"
        self.photos = work / "photos"
        if not _is_whole(self.database):
            for file in work.glob(f"{self.database.name}*"):
                file.unlink()
        pycolmap.set_random_seed(0)
        pycolmap.Database.open(self.database).close()

    def extract(self, one_camera: bool, sift: dict[str, int]) -> None:
        mode = self.pycolmap.CameraMode.SINGLE if one_camera else self.pycolmap.CameraMode.AUTO
        if len(self._ids()) < len(self.names):
            with self._opened() as database:
                database.clear_all_tables()
            # Numbers the photos in order, which threads would not.
            self.pycolmap.import_images(self.database, self.photos, mode, self.names)
        with self._opened() as database:
            left = [name for name, key in self._ids().items() if not database.exists_descriptors(key)]
        options = {"extraction_options": {"num_threads": self.threads, "sift": sift}}
        options["reader_options"] = {"mask_path": self.work / "masks"}

        def extract(names: list[str]) -> None:
            self.pycolmap.extract_features(self.database, self.photos, names, mode, **options)

        self._in_parts("Finding features", extract, left, len(self.names), PHOTOS_AT_ONCE)

    def similar(self, each: int) -> set[tuple[int, int]]:
        """Pairs of places in `names`: each photo with so many that look most like it."""
        ids = self._ids()
        with self._opened() as database:
            return similar_pairs(lambda x: database.read_descriptors(ids[self.names[x]]).data, len(self.names), each)

    def match(self, pairs: list[tuple[int, int]]) -> None:
        """Each pair has two places in `names`."""
        ids = self._ids()
        listing = self.work / "pairs.txt"
        named = [(self.names[first], self.names[second]) for first, second in pairs]
        with self._opened() as database:
            left = [(a, b) for a, b in named if not database.exists_two_view_geometry(ids[a], ids[b])]

        def match(part: list[tuple[str, str]]) -> None:
            listing.write_text("".join(f"{a} {b}\n" for a, b in part))
            options = {"num_threads": self.threads}, {"match_list_path": listing}, {"ransac": {"random_seed": 0}}
            self.pycolmap.match_image_pairs(self.database, *options)

        self._in_parts("Matching pairs of photos", match, left, len(pairs), PAIRS_AT_ONCE)

    def map(self) -> Any:
        """The largest set of the photos that fit together, as a model; None if there is none."""
        placed = 0

        def count(now: int) -> None:
            nonlocal placed
            placed = min(now, len(self.names))
            self.tell("Placing photos", placed, len(self.names))

        count(0)
        callbacks = {"initial_image_pair_callback": lambda: count(2), "next_image_callback": lambda: count(placed + 1)}
        self.pycolmap.set_random_seed(0)
        models = self.pycolmap.incremental_mapping(self.database, self.photos, self.work, MAPPING, **callbacks)
        return max(models.values(), key=lambda model: model.num_reg_images(), default=None)

    def inliers(self) -> list[list[int]]:
        """For each pair of photos that match: their places in `names`, and in how many features."""
        ids = self._ids()
        places = {ids[name]: place for place, name in enumerate(self.names)}
        with self._opened() as database:
            pairs, counts = database.read_two_view_geometry_num_inliers()
        ends = (self.pycolmap.pair_id_to_image_pair(pair) for pair in pairs)
        return sorted([places[a], places[b], count] for (a, b), count in zip(ends, counts, strict=True) if count)

    def _in_parts(self, title: str, work: Callable[[list], None], left: list, total: int, per_thread: int) -> None:
        done = total - len(left)
        size = per_thread * self.threads
        for start in range(0, len(left), size):
            self.tell(title, done + start, total)
            work(left[start : start + size])
        self.tell(title, total, total)

    def _ids(self) -> dict[str, int]:
        with self._opened() as database:
            return {image.name: image.image_id for image in database.read_all_images()}

    def _opened(self) -> closing:
        return closing(self.pycolmap.Database.open(self.database))


def _is_whole(database: Path) -> bool:
    """A kill cannot damage it, but a power cut can."""
    with suppress(sqlite3.Error), closing(sqlite3.connect(database)) as connection:
        return connection.execute("PRAGMA quick_check").fetchone() == ("ok",)
    return False
