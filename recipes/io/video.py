"""Videos, through PyAV: their frames one at a time, and an MP4 from frames."""

# Axes: H rows and W columns of a frame.

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from common.errors import UserError, reading
from common.files import atomic
from recipes.io.hdr import TRANSFERS, tone_mapped

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream

VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi")
OPTIONS = {"protocol_whitelist": "file", "format_whitelist": "mov,matroska,avi,mpegts"}
"""FFmpeg goes by a file's content, and would also follow a playlist to other files."""
FRAMES_PER_SECOND = 30


class Video:
    """The first video stream of a file. Frames are counted from 0 as they are stored, whatever their timing."""

    def __init__(self, path: Path, threads: int) -> None:
        self.path = path
        self.threads = threads
        self.is_damaged = False
        """Whether the last reading met frames that could not be decoded."""
        with self._opened() as stream:
            seconds = (getattr(stream.container, "duration", None) or 0) / 1e6
            self.expected_frames = round(seconds * (stream.average_rate or 0))
            """An estimate; 0 if the file does not tell."""
            self._pixel_width = float(stream.sample_aspect_ratio or 1)

    def previews(self, side: int) -> Iterator[np.ndarray]:
        """Every frame as [H, W] grey bytes, all of one size with a longer side of `side`, and not set upright."""
        size = None
        for frame in self._decoded():
            sides = frame.width, frame.height
            size = size or [max(1, round(x * side / max(sides))) for x in sides]
            yield frame.to_ndarray(width=size[0], height=size[1], format="gray", interpolation="AREA", threads=1)

    def frames(self, numbers: Sequence[int]) -> Iterator[np.ndarray]:
        """The frames of these ascending numbers as [H, W, 3] bytes: upright, with square pixels, and not in HDR."""
        from av.video.reformatter import Interpolation

        exact = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
        wanted = set(numbers)
        for number, frame in zip(range(numbers[-1] + 1), self._decoded(), strict=False):
            if number in wanted:
                transfer = TRANSFERS.get(frame.color_trc)
                width = round(frame.width * self._pixel_width)
                image = frame.to_ndarray(width=width, format="rgb48le" if transfer else "rgb24", interpolation=exact)
                yield np.rot90(tone_mapped(image, transfer) if transfer else image, round(frame.rotation / 90))

    @contextmanager
    def _opened(self) -> Iterator["VideoStream"]:
        import av

        with reading(self.path, "a video"):
            try:  # After `file:`, no part of a name means anything to FFmpeg.
                container = av.open(f"file:{self.path.absolute()}", container_options=OPTIONS, metadata_errors="ignore")
            except av.FFmpegError:
                raise ValueError("it is cut short, damaged, or of no known format") from None
        with container:
            streams = [x for x in container.streams.video if not x.disposition & av.stream.Disposition.attached_pic]
            if not streams:
                raise UserError(f"{self.path} has only sound or other data. Set `data` to a video of the scene.")
            if streams[0].codec_context is None:
                raise UserError(f"{self.path} is in a codec that FFmpeg lacks. Export it again as H.264.")
            yield streams[0]

    def _decoded(self) -> Iterator["VideoFrame"]:
        from av import FFmpegError
        from av.container import InputContainer

        self.is_damaged = False
        with self._opened() as stream:
            assert isinstance(stream.container, InputContainer)
            stream.thread_type = "AUTO"
            stream.thread_count = self.threads
            try:
                for packet in stream.container.demux(stream):
                    self.is_damaged |= packet.is_corrupt
                    try:
                        yield from packet.decode()
                    except FFmpegError:  # The frames from the next key frame on are sound again.
                        self.is_damaged = True
            except FFmpegError:
                self.is_damaged = True


def write_video(path: Path, frames: Iterable[np.ndarray], width: int, height: int) -> None:
    """An H.264 MP4 of [H, W, 3] 8-bit frames with even sides."""
    import av

    with atomic(path) as file, av.open(file, "w", "mp4") as container:
        stream = container.add_stream("libx264", FRAMES_PER_SECOND, {"crf": "15"}, width=width, height=height)
        assert isinstance(stream, av.VideoStream)
        stream.pix_fmt = "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
