"""Video, through the ffmpeg that imageio-ffmpeg brings."""

import subprocess
import tempfile
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from common.errors import UserError
from common.files import write_bytes

FRAMES_PER_SECOND = 30


def write_video(path: Path | None, frames: Iterable[np.ndarray], width: int, height: int) -> None:
    """An H.264 MP4 of [H, W, 3] 8-bit frames with even sides. Without a path, the frames are only used up."""
    import imageio_ffmpeg

    if path is None:
        deque(frames, maxlen=0)
        return
    # ffmpeg reads a meaning into some names, so it never sees `path`. imageio's own writer ignores its exit status.
    with tempfile.TemporaryDirectory() as folder:
        video, count = Path(folder, "video.mp4"), 0
        source = f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {FRAMES_PER_SECOND} -i -"
        options = f"-v error {source} -an -vcodec libx264 -pix_fmt yuv420p -crf 15".split()
        command = [imageio_ffmpeg.get_ffmpeg_exe(), *options, str(video)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as ffmpeg:
            assert ffmpeg.stdin
            with suppress(BrokenPipeError):
                for frame in frames:
                    count += 1
                    ffmpeg.stdin.write(frame.tobytes())
            complaint = " ".join(ffmpeg.communicate()[1].decode(errors="replace").split())[-300:]
        if ffmpeg.returncode or complaint or not video.is_file():
            raise UserError(
                f"{path}: ffmpeg failed by frame {count} ({complaint or f'status {ffmpeg.returncode}'}). Check that "
                f"{Path(folder).parent} has room, or set IMAGEIO_FFMPEG_EXE to an ffmpeg that has libx264."
            )
        write_bytes(path, video.read_bytes())
