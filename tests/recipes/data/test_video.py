"""Videos as captures: which frames are chosen, how they are decoded, and what is kept."""

import subprocess
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter, uniform_filter1d
from scipy.spatial import procrustes

from benchmarks.corner import photograph_a_corner
from common.errors import UserError
from recipes.data.photos.video_frames import keep_frames
from recipes.io.video import Video
from recipes.models.keyframes import choose_frames, find_stations
from tests.colmap import require_colmap
from tests.helpers import contents
from tests.recipes.data.test_captures import capture_of

RANDOM = np.random.default_rng(0)
WALL = sum(size * gaussian_filter(RANDOM.normal(size=(96, 900)), size) for size in (0.7, 2, 5))
WALL = (128 + 40 * WALL / WALL.std()).clip(0, 255)
QUARTERS = np.array([[[200, 40, 40], [40, 200, 40]], [[40, 40, 200], [128, 128, 128]]], np.uint8)


def pan(offsets, blurred=()):
    """Frames of 128×96 along a wall."""
    for number, offset in enumerate(offsets):
        frame = uniform_filter1d(WALL, 5, axis=1) if number in blurred else WALL
        yield frame[:, offset : offset + 128].astype(np.uint8)


def ffmpeg(*words, given=b""):
    subprocess.run([imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", "-y", *words], input=given, check=True)


def encode(name, frames, options="-c:v libx264 -preset ultrafast -crf 12 -pix_fmt yuv420p"):
    frames = np.stack([np.dstack([x] * 3) if x.ndim == 2 else x for x in frames])
    source = f"-f rawvideo -pix_fmt rgb24 -s {frames.shape[2]}x{frames.shape[1]} -r 30 -i -"
    ffmpeg(*source.split(), *options.split(), "made.mp4", given=frames.tobytes())
    return Path("made.mp4").rename(name)


def kept_numbers(file, most=100, keep_poses=False):
    require_colmap()
    keep_frames(Path(file), most, Path("run/prepared"), keep_poses, 1)
    return [int(path.stem) for path in sorted(Path("run/prepared/frames").iterdir())]


def test_frames_are_spaced_by_motion_through_slow_stretches_and_a_shaky_pause():
    shaky = 200 + RANDOM.integers(-2, 3, 150)
    offsets = np.concatenate([np.arange(0, 200), shaky, np.arange(200, 600, 4)])
    gaps = np.diff(offsets[choose_frames(find_stations(pan(offsets)), 21)])
    assert len(gaps) == 20 and gaps.min() > 12 and gaps.max() < 55  # Even ones would be 30.


def test_the_sharp_frames_are_chosen_in_any_light_and_blank_ones_are_not():
    offsets, sharp = np.arange(0, 400, 2), set(range(3, 200, 5))
    frames = pan(offsets, blurred=set(range(200)) - sharp)
    frames = [x // 2 if number in sharp else x for number, x in enumerate(frames)]
    chosen = choose_frames(find_stations([*frames, np.zeros((96, 128), np.uint8)]), 15)
    assert len(chosen) == 15 and set(chosen) <= sharp


def test_of_photos_that_are_far_apart_each_is_chosen_once_unless_it_is_blurred():
    offsets = np.repeat(np.arange(0, 700, 70), 3)
    chosen = choose_frames(find_stations(pan(offsets, blurred={0, 1, 12, 13, 14})), 100)
    assert chosen == [2, 3, 6, 9, 15, 18, 21, 24, 27]


@pytest.mark.slow
def test_frames_keep_their_numbers_at_a_variable_rate_and_under_any_name():
    frames = list(pan(range(0, 600, 2)))
    uneven = "-vf setpts=(N+N*N/40)/30/TB -fps_mode passthrough -c:v libx264 -preset ultrafast -crf 5"
    video, numbers = Video(encode("-concat:a|b %03d é'#?.MOV", frames, uneven), 1), range(1, 300, 2)
    assert sum(1 for _ in video.previews(32)) == 300 and not video.is_damaged
    read = np.stack(list(video.frames(numbers)))[..., 1]
    assert np.abs(read - np.stack(frames)[numbers].astype(float)).mean(axis=(1, 2)).max() < 2


@pytest.mark.parametrize(("degrees", "turns"), [(-90, -1), (180, 2)])
def test_a_phones_rotation_is_applied(degrees, turns):
    encode("stored.mp4", [QUARTERS.repeat(16, 0).repeat(32, 1)])
    ffmpeg("-display_rotation", str(degrees), "-i", "stored.mp4", "-c", "copy", "turned.mov")  # Anticlockwise.
    (frame,) = Video(Path("turned.mov"), 1).frames([0])
    expected = np.rot90(QUARTERS.repeat(16, 0).repeat(32, 1), turns)
    assert frame.shape == expected.shape and np.median(np.abs(frame - expected.astype(float))) < 3


@pytest.mark.parametrize("transfer", ["arib-std-b67", "smpte2084"])
def test_hdrs_grey_card_becomes_an_ordinary_grey_card(transfer):
    """In both kinds of HDR, an 18 % card is at 38 % of the signal, or 26 nits. Reference white is 203 nits."""
    tags = f"setparams=color_primaries=bt2020:color_trc={transfer}:colorspace=bt2020nc"
    options = f"-vf format=yuv420p10le,{tags} -c:v libx265 -preset ultrafast -x265-params log-level=none -tag:v hvc1"
    (frame,) = Video(encode("hdr.mov", [np.full((64, 64), round(255 * 0.38), np.uint8)], options), 1).frames([0])
    assert frame.mean() == pytest.approx(255 * (26 / 203) ** (1 / 2.4), abs=4)


def test_files_that_show_no_walk_are_refused_in_one_message():
    require_colmap()
    whole = encode("whole.mp4", pan(range(0, 40, 2))).read_bytes()
    Path("cut.mp4").write_bytes(whole[: len(whole) // 2])
    Path("list.mp4").write_text("ffconcat version 1.0\nfile whole.mp4\n")
    Path("empty.mov").touch()
    ffmpeg("-f", "lavfi", "-i", "sine=duration=0.1", "sound.mp4")
    encode("still.mp4", pan([0] * 10))
    told = {"cut.mp4": "cut short", "list.mp4": "damaged", "empty.mov": "is empty", "sound.mp4": "only sound"}
    for name, words in (told | {"still.mp4": "its 10 frames show 1", ".": "several videos"}).items():
        with pytest.raises(UserError, match=words):
            capture_of(name)


@pytest.mark.slow
def test_what_is_left_of_a_video_that_breaks_off_is_used_with_a_warning(caplog):
    file = encode("clip.mp4", pan(range(0, 600, 10)), "-c:v libx264 -preset ultrafast -g 1 -movflags faststart")
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    assert 20 < max(kept_numbers(file)) < 32 and "clip.mp4 is damaged" in caplog.text


@pytest.mark.slow
def test_frames_are_kept_and_completed_and_a_trained_run_takes_no_others():
    encode("clip.mp4", pan(range(0, 200, 4)))
    numbers, whole = kept_numbers("clip.mp4", 12), contents("run")
    for number in numbers[5:]:
        Path(f"run/prepared/frames/{number:06}.jpg").unlink()
    first = Path(f"run/prepared/frames/{numbers[0]:06}.jpg")
    written = first.stat().st_mtime_ns
    assert len(kept_numbers(Path("clip.mp4").rename("moved.mp4"), 12)) == 12
    assert contents("run") == whole and first.stat().st_mtime_ns == written
    assert np.abs(np.asarray(Image.open(first))[..., 0] - WALL[:, 4 * numbers[0] :][:, :128]).mean() < 4

    Path("run/prepared/transforms.json").touch()
    assert kept_numbers("moved.mp4", 12, keep_poses=True) == numbers
    with pytest.raises(UserError, match="began with prepared_frames=12"):
        kept_numbers("moved.mp4", 8, keep_poses=True)
    with pytest.raises(UserError, match="trained on other pictures"):
        kept_numbers(encode("other.mp4", pan(range(1, 200, 4))), 12, keep_poses=True)
    assert len(kept_numbers("moved.mp4", 8)) == 8 and not Path("run/prepared/transforms.json").exists()


@pytest.mark.slow
def test_a_videos_frames_are_placed_where_they_were_filmed():
    require_colmap()
    along = np.concatenate([np.linspace(-1, 0, 20), np.zeros(20), np.linspace(0, 1, 20)])
    places = np.column_stack([along, 0.5 * np.sin(3 * along), 0.4 * along**2])
    Path("data").mkdir()
    encode("data/Clip.MOV", photograph_a_corner(places)[0])
    capture = capture_of("data", holdout_every=None, prepared_frames=8)
    numbers = [int(view.image.stem) for view in capture.train]
    assert len(numbers) == 8 and len(set(along[numbers])) == 8 and len(capture.points.positions) > 100
    assert procrustes(places[numbers], [view.camera.position for view in capture.train])[2] < 0.002
    assert [path.name for path in Path("data").iterdir()] == ["Clip.MOV"]
