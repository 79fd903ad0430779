"""From a spec's `data` to a capture that is split into training and held-out views."""

import re
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from common.console import log
from common.errors import UserError, some
from common.spec import Location, RunSpec
from common.workers import cores_per_process
from recipes.data.photos import transforms
from recipes.data.photos.axes import Axes, with_axes
from recipes.data.photos.bare_photos import read_bare_photos
from recipes.data.photos.colmap_folders import MODEL_FILES, find_models, read_largest
from recipes.data.photos.fovnerf import read_fovnerf
from recipes.data.photos.llff import read_llff
from recipes.data.photos.masks import Hidden, Masks
from recipes.data.photos.measured import with_measured_depths, without_measured_depths
from recipes.data.photos.placement import most_central
from recipes.data.photos.video_frames import is_video, lone_video, read_video
from recipes.data.photos.views import IMAGE_SUFFIXES, MAX_CAMERA_BYTES, Capture
from recipes.io.video import VIDEO_SUFFIXES
from recipes.synthetic.toy_scene import write_toy_scene


class PhotoSpec(RunSpec):
    """The keys that say which pixels there are to learn from."""

    lasting_keys: ClassVar[tuple[str, ...]] = ("camera_axes", "masks_hide", "whole_factor", "measured_depths")
    data_suffixes = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES, ".json", ".npy", ".bin", ".txt")

    data: Location | None = None
    """A folder of photos, with or without cameras; a file of cameras; or a video. Nothing is written into it."""
    prepared_frames: int = Field(default=100, ge=3, le=2000)
    """Of a video, use at most this many frames. They are sharp ones, evenly spaced by how far the picture moves."""
    generated_views: NonNegativeInt = 0
    """Without `data`, learn from this many views of a generated scene."""
    holdout_every: NonNegativeInt | None = 8
    """If the data has no split: hold out every n-th view by name. 0: only the most central one. null: none."""
    test_every: PositiveInt = 1
    """Blender's layout: use every n-th of the validation and test views."""
    downscale: PositiveInt = 1
    """Reduce the images by this factor. Copies in images_<factor> are used if they are there."""
    max_image_side: int | None = Field(default=None, ge=8)
    """Reduce them further, so that no side is longer than this."""
    whole_factor: bool | None = None
    """Reduce them by the next whole factor instead. Runs stored before release 0.3 have this set."""
    camera_axes: Axes | None = None
    """The axis convention of a camera file that states none. By default it is found by matching photos."""
    masks_hide: Hidden | None = None
    """Which colour hides a pixel, in masks whose names do not say. nothing: they are not masks."""
    measured_depths: bool | None = None
    """Use the depths that a camera file names in `depth_file_path`. By default, a new run does."""
    spherify: bool = False
    """LLFF's layout: centre the frame on what the cameras look at, for a capture that goes round an object."""
    pixel_center: float = Field(default=0.5, ge=0, le=1)
    """Where in a pixel its ray passes. nerf-pytorch and FoV-NeRF have 0."""
    alpha: Literal["blend", "drop"] = "blend"
    """Whether an image's alpha shows the background, or is ignored."""
    near: PositiveFloat | None = None
    """The least depth that is sampled; by default, what the data suggests. The grid starts at half of it."""
    far: PositiveFloat | None = None
    """The greatest depth that is sampled. The grid ignores it."""

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.near and self.far and self.near >= self.far:
            raise ValueError("near must be less than far")
        return self

    @property
    def uses_ndc(self) -> bool:
        """Whether the model works in normalised device coordinates, which are those of the training cameras."""
        return False

    @property
    def bounds_are_learnt(self) -> bool:
        """Whether its weights mean something only with the `near` and `far` that they learnt with."""
        return False

    @property
    def reduction(self) -> tuple[int, int | None, bool]:
        """For `Fitted.of`."""
        return self.downscale, self.max_image_side, bool(self.whole_factor)

    def paths(self) -> list[Path]:
        """The photos of a camera file, or of a COLMAP model, lie beside or above it."""
        if self.data is None or is_video(self.data) or not (self.data.is_file() or "sparse" in self.data.parts[-2:]):
            return super().paths()
        return [*super().paths(), next(x for x in self.data.parents if x.name != "sparse")]


def read_capture(spec: PhotoSpec, cache: Path, keep_poses: bool = False) -> Capture:
    """Poses are found, or the scene is generated, if `cache` does not have them yet.

    Args:
        cache: a folder that keeps a generated scene in `generated-N`, and frames and poses in `prepared`.
        keep_poses: whether a model depends on the poses in `cache`. Photos that differ from those are then left out.
    """
    capture = _read(spec, data := _data(spec, cache), cache / "prepared", keep_poses)
    if capture.camera_axes is None:
        capture = with_axes(capture, spec.camera_axes)
    if capture.val and not data.is_dir() and "val" in data.stem.lower():  # The file of that split was named.
        capture = replace(capture, test=[])
    if not (capture.val or capture.test) and spec.holdout_every is not None and len(capture.train) > 1:
        views = sorted(capture.train, key=lambda view: view.name)
        central = most_central([view.camera for view in views])
        held_out = range(0, len(views), spec.holdout_every) if spec.holdout_every else [central]
        train = [view for index, view in enumerate(views) if index not in held_out]
        capture = replace(capture, train=train, test=[views[index] for index in held_out], split_is_drawn=True)
    if not capture.train:
        raise UserError(f"No view of {spec.data} is left to train on. Check holdout_every and the data's split.")
    return without_measured_depths(capture) if spec.measured_depths is False else with_measured_depths(capture)


def _data(spec: PhotoSpec, cache: Path) -> Path:
    if spec.data is None:
        if not spec.generated_views:
            raise UserError("`data` is not set. Name your folder of photos with --set data=DIR.")
        if not (folder := cache / f"generated-{spec.generated_views}").exists():
            write_toy_scene(folder, spec.generated_views)
        return folder
    if _lists_cameras(file := Path(f"{spec.data}.json")):  # FoV-NeRF leaves the suffix off; that folder has the images.
        return file
    if spec.data.exists():
        return spec.data
    raise UserError(f"data: there is no {spec.data}. Check the path.")


def _read(spec: PhotoSpec, data: Path, kept: Path, keep_poses: bool) -> Capture:
    threads = spec.threads or cores_per_process()
    if is_video(data):
        return read_video(data, spec.prepared_frames, kept, keep_poses, threads)
    folder = data if data.is_dir() else data.parent
    files = {path.name.lower(): path for path in sorted(folder.iterdir()) if path.name[0] != "."}
    if capture := _read_named(spec, data, files):
        return Masks(folder, False, spec.masks_hide).added_to(capture)
    if listings := find_models(folder):
        capture = read_largest(folder, listings, spec.downscale, kept / "colmap.json", keep_poses)
        return Masks(folder, True, spec.masks_hide).added_to(capture)
    if data.is_file():
        raise UserError(
            f"{data} is part of a COLMAP model, and there is no cameras.bin or cameras.txt beside it. Restore it."
        )
    described = [path for name, path in files.items() if name.endswith(".json") and _lists_cameras(path)]
    training = [path for path in described if "train" in path.name.lower()] or described
    if len(training) > 1:
        raise UserError(f"{folder} has several camera files: {some(x.name for x in training)}. Set `data` to one.")
    if training:
        return _read(spec, training[0], kept, keep_poses)
    if video := lone_video(folder):
        return _read(spec, video, kept, keep_poses)
    masks = Masks(folder, True, spec.masks_hide)
    return masks.added_to(read_bare_photos(files.get("images", folder), kept, keep_poses, threads, masks=masks))


def _read_named(spec: PhotoSpec, data: Path, files: dict[str, Path]) -> Capture | None:
    """From the camera file that `data` is, or from one of a known name among its `files`. None leaves it to COLMAP."""
    asked = files.keys() if data.is_dir() else {data.name.lower()}
    blender = {split: files[name] for split in transforms.SPLITS if (name := f"transforms_{split}.json") in files}
    if "train" in blender and asked & {file.name.lower() for file in blender.values()}:
        return transforms.read_blender(blender, spec.test_every)
    if "transforms.json" in asked:
        return transforms.read_transforms(files["transforms.json"], spec.downscale)
    if "poses_bounds.npy" in asked:
        return read_llff(files["poses_bounds.npy"], spec.downscale, spec.spherify)
    if data.is_dir() or data.name.lower() in MODEL_FILES:
        return None
    return _read_fovnerf(data, files) if _has_key(data, "centers") else transforms.read_transforms(data, spec.downscale)


def _lists_cameras(path: Path) -> bool:
    """An empty `train.json` is a camera file that was lost. Passing over it would put other poses in their place."""
    lost = path.is_file() and "train" in path.name.lower() and not path.stat().st_size
    return lost or (path.is_file() and _has_key(path, "centers|transform_matrix"))


def _has_key(path: Path, pattern: str) -> bool:
    """Without parsing the JSON, which may be of any kind and size. Less its zero bytes, UTF-16 has the same keys."""
    with path.open("rb") as file:
        content = file.read(-1 if path.stat().st_size <= MAX_CAMERA_BYTES else 1 << 20)
    return bool(re.search(f'"({pattern})"'.encode(), content.replace(b"\0", b"")))


def _read_fovnerf(file: Path, siblings: dict[str, Path]) -> Capture:
    """Files whose names differ only in `train`, `val` or `test` are the splits of one capture."""
    splits = {split: siblings.get(re.sub("train|val|test", split, file.name.lower())) for split in transforms.SPLITS}
    if splits["train"] is None or splits["train"] == splits["test"]:
        return read_fovnerf(file)
    # A file without `color_file` is a path for a camera to follow, and has no images.
    val, test = (x if x and _has_key(x, "color_file") else None for x in (splits["val"], splits["test"]))
    log.info(f"Training views are those of {splits['train'].name}.")
    capture = read_fovnerf(splits["train"])
    return replace(capture, val=read_fovnerf(val).train if val else [], test=read_fovnerf(test).train if test else [])
