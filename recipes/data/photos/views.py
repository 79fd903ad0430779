"""A capture as its files describe it: views, each a camera and an image file."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from common.console import log
from common.errors import UserError, some
from common.files import plain_name
from recipes.io.photo_folders import IMAGE_SUFFIXES
from recipes.models.cameras import Camera

MAX_CAMERA_BYTES = 256 << 20


@dataclass(frozen=True)
class View:
    name: str
    camera: Camera
    image: Path
    mask: Path | None = None
    """An image that is black where this one is to be ignored."""
    depths: tuple[float, ...] | None = None
    """Of the nearest, the typical and the farthest thing in view, where the data tells."""
    stretch: bool = False
    """Fit an image of any size to the camera, as FoV-NeRF does, rather than the camera to the image."""
    dynamic_mask: Path | None = None
    """instant-ngp's kind of mask: an image that is anything but black where this one is to be ignored."""
    depth_file: Path | None = None
    """Measured depths along the camera's axis, which are 0 where there is none."""
    depth_scale: float = 1.0
    """The factor that takes those to the camera's unit."""

    @property
    def lens_name(self) -> str:
        """The same for views whose files give them the same intrinsics."""
        return repr([float(x) for x in self.camera.intrinsics[:-1]])


@dataclass(frozen=True, eq=False)
class Points:
    """The sparse cloud of structure from motion. It has at least one point, and all are finite."""

    positions: np.ndarray
    """[P, 3] float64, in the cameras' frame."""
    colors: np.ndarray
    """[P, 3] uint8."""
    seen_in: dict[str, np.ndarray] = field(default_factory=dict)
    """By a view's name, the indices of the points that it observed. Empty if the data does not tell."""


@dataclass
class Capture:
    train: list[View]
    val: list[View] = field(default_factory=list)
    test: list[View] = field(default_factory=list)
    bounds: tuple[float, float] | None = None
    """Near and far, where the format fixes them."""
    split_is_drawn: bool = False
    """Whether `holdout_every` chose the held-out views, rather than the data."""
    points: Points | None = None
    box: np.ndarray | None = None
    """[2, 3] the corners of what the training views measured, if they have depths."""
    unplaced: list[str] = field(default_factory=list)
    """The photos for which COLMAP found no pose."""
    poses_are_found: bool = False
    """Whether the data has none. Found ones are in a frame of their own."""
    camera_axes: Literal["opengl", "opencv"] | None = "opengl"
    """Those that the camera file had. None until that is known: its poses are then as they stand in it."""


@contextmanager
def describing(source: Path, name: object) -> Iterator[None]:
    """Say which view of which file it is that has a missing or unusable entry."""
    try:
        yield
    except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{source}: the view {name} cannot be used: {cause}. Mend it or take it out.") from None


class Finder:
    """Finds files as they were listed on another system: with backslashes, in another case, without a suffix."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._listings: dict[Path, dict[str, Path]] = {}

    def find(self, listed: str) -> Path | None:
        path = self.root / listed.replace("\\", "/")
        return next(
            (x for suffix in ("", *IMAGE_SUFFIXES) if (x := self._real(Path(f"{path}{suffix}"))) and x.is_file()), None
        )

    def _real(self, path: Path) -> Path | None:
        if path.exists():
            return path
        folder = self._real(path.parent) if path.parent != path else None
        if folder is None or not folder.is_dir():
            return None
        if folder not in self._listings:
            self._listings[folder] = {plain_name(entry.name): entry for entry in sorted(folder.iterdir())}
        return self._listings[folder].get(plain_name(path.name))


def without_suffix(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def report_missing(source: Path, missing: list[str], num_listed: int, tolerated: bool) -> None:
    """Makers of some formats delete blurred photos and leave them listed. Elsewhere a gap would change a benchmark."""
    message = f"{source}: there is no image for {len(missing)} of {num_listed} views ({some(missing)})."
    if len(missing) == num_listed or (missing and not tolerated):
        raise UserError(f"{message} Put the images there, or take those views out.")
    if missing:
        log.info(f"{message} They are left out.")
