"""A video as a capture. Its chosen frames are kept as photos, whose poses are then found."""

import hashlib
import json
import shutil
from collections.abc import Generator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from common.console import log, progress
from common.errors import UserError, reading, some
from common.files import atomic, write_json
from recipes.data.photos.bare_photos import read_bare_photos
from recipes.data.photos.colmap import MIN_PHOTOS, forget_stages
from recipes.data.photos.views import Capture
from recipes.io.colmap.process import require_pycolmap
from recipes.io.photo_folders import photos_in
from recipes.io.video import VIDEO_SUFFIXES, Video
from recipes.models.keyframes import PREVIEW_SIDE, choose_frames, find_stations

SAMPLED_BYTES = 1 << 20
WIDE_SPACING = 0.25
"""Frames that are farther apart, as a share of their longer side, are hard to place."""


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES and path.is_file()


def lone_video(folder: Path) -> Path | None:
    """The video in a folder that has no photos."""
    videos = sorted(path for path in folder.iterdir() if path.name[0] != "." and is_video(path))
    if not videos or photos_in(folder):
        return None
    if len(videos) > 1:
        raise UserError(f"{folder} has several videos: {some(x.name for x in videos)}. Set `data` to one.")
    return videos[0]


def read_video(file: Path, most: int, kept: Path, keep_poses: bool, threads: int) -> Capture:
    """Frames in `kept` are chosen anew for other arguments, unless `keep_poses`."""
    keep_frames(file, most, kept, keep_poses, threads)
    return read_bare_photos(kept / "frames", kept, keep_poses, threads, in_order=True)


def keep_frames(file: Path, most: int, kept: Path, keep_poses: bool, threads: int) -> None:
    """Write at most `most` frames to `kept/frames`, named by their numbers. After a stop, only the rest is done."""
    record = kept / "video.json"
    folder = kept / "frames"
    poses = kept / "transforms.json"
    note = _recorded(record)
    fingerprint = _fingerprint(file)
    if keep_poses and poses.exists():
        if note.get("video") != fingerprint:
            raise UserError(f"{kept.parent} was trained on other pictures than those of {file}. Start another --run.")
        if note["most"] != most:
            raise UserError(
                f"{kept.parent} began with prepared_frames={note['most']}. Set that, or start another --run."
            )
    elif (note.get("video"), note.get("most")) != (fingerprint, most):
        video = Video(file, threads)
        require_pycolmap(f"{file} has no cameras. Finding them")
        note = {"video": fingerprint, "most": most, "frames": _choose(video, most)}
        record.unlink(missing_ok=True)
        poses.unlink(missing_ok=True)
        forget_stages(kept)
        shutil.rmtree(folder, ignore_errors=True)
        write_json(record, note)
    paths = {number: folder / f"{number:06}.jpg" for number in note["frames"]}
    if left := [number for number, path in paths.items() if not path.exists()]:
        log.info(f"Saving {len(left)} frames in {folder}.")
        with progress("Saving frames", len(paths), len(paths) - len(left)) as advance:
            for number, frame in zip(left, Video(file, threads).frames(left), strict=False):
                with atomic(paths[number]) as stream:
                    Image.fromarray(frame).save(stream, "jpeg", quality=95, subsampling=0)
                advance()
        if missing := [number for number in left if not paths[number].exists()]:
            raise UserError(f"{file}: the frames {some(missing)} cannot be decoded. Export it again as H.264.")


def _choose(video: Video, most: int) -> list[int]:
    log.info(f"Looking for sharp frames in {video.path}.")
    count = 0

    def previews() -> Generator[np.ndarray, None, None]:
        nonlocal count
        with progress("Reading the video", video.expected_frames) as advance:
            for preview in video.previews(PREVIEW_SIDE):
                count += 1
                advance()
                yield preview

    with closing(previews()) as frames:
        stations = find_stations(frames)
    chosen = choose_frames(stations, most)
    if len(chosen) < MIN_PHOTOS:
        damaged = "It is damaged; restore it." if video.is_damaged else ""
        raise UserError(
            f"{video.path} is too short or too still: finding poses takes {MIN_PHOTOS} or more different views, and "
            f"its {count:,} frames show {len(chosen)}. {damaged or 'Film a textured scene while you walk around it.'}"
        )
    if video.is_damaged:
        log.info(f"{video.path} is damaged. The {count:,} frames that could be read are used.")
    if stations[-1].place > WIDE_SPACING * most:
        needed = round(stations[-1].place / WIDE_SPACING * 2)
        log.info(f"{most} frames of {video.path} may overlap too little. If so, set prepared_frames={needed}.")
    log.info(f"{len(chosen)} of its {count:,} frames are chosen.")
    return chosen


def _fingerprint(file: Path) -> str:
    """Of its size and both ends, so that a long video is known again at once, under any name."""
    with reading(file, "a video"), file.open("rb") as stream:
        start = stream.read(SAMPLED_BYTES)
        size = file.stat().st_size
        stream.seek(max(0, size - SAMPLED_BYTES))
        return f"{size}-{hashlib.sha256(start + stream.read()).hexdigest()[:32]}"


def _recorded(record: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, LookupError, TypeError):
        note = json.loads(record.read_bytes())
        return {"video": note["video"], "most": note["most"], "frames": list(map(int, note["frames"]))}
    return {}
