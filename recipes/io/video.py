"""A video's frames, one at a time, through the ffmpeg that imageio-ffmpeg brings."""

import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from common.errors import UserError, reading

VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi")
CONTAINERS = "mov,matroska,avi,mpegts"
"""ffmpeg goes by a file's content, and would also follow a playlist to other files."""
HDR_TRANSFERS = ("arib-std-b67", "smpte2084")
TONE_MAPPING = (
    # HDR's reference white is 203 nits, and phones go up to 1,000. With that peak fixed, all frames are mapped alike.
    "zscale=t=linear:npl=203,format=gbrpf32le,zscale=p=bt709,tonemap=mobius:peak=4.93:desat=0,zscale=t=bt709"
)


class Video:
    """The first video stream of a file. Frames are counted from 0 as they are stored, whatever their timing."""

    def __init__(self, path: Path, threads: int) -> None:
        self.path, self.threads = path, threads
        self.complaint = ""
        """ffmpeg's first, on the last reading."""
        self._ffmpeg = _find_ffmpeg(path)
        with reading(path, "a video"):
            told = self._ask(*self._input())
            if not re.search(r"(?m)^Input #0", told):
                cut = "moov atom not found" in told
                raise ValueError("it is cut short, or damaged" if cut else "it is damaged, or of no known format")
        streams = [x for x in re.findall(r"(?m)^ {2,4}Stream #0:\S+ Video: (.*)", told) if "(attached pic)" not in x]
        if not streams:
            raise UserError(f"{path} has no pictures, only sound or other data. Set `data` to a video of the scene.")
        self.is_hdr = any(transfer in streams[0] for transfer in HDR_TRANSFERS)
        length, rate = re.search(r"Duration: (\d+):(\d+):([\d.]+)", told), re.search(r"([\d.]+) fps", streams[0])
        seconds = np.dot([3600, 60, 1], list(map(float, length.groups()))) if length else 0
        self.expected_frames = round(seconds * float(rate[1])) if rate else 0
        """An estimate; 0 if the file does not tell."""

    def previews(self, side: int) -> Iterator[np.ndarray]:
        """Every frame as [H, W] grey bytes, with a longer side of `side`, and not set upright."""
        scaling = f"scale={side}:{side}:force_original_aspect_ratio=decrease:flags=area,format=gray"
        return (x[..., 0] for x in self._decode(["-noautorotate"], scaling, ["-c:v", "pgm"]))

    def frames(self, numbers: Sequence[int]) -> Iterator[np.ndarray]:
        """The frames of these ascending numbers as [H, W, 3] bytes: upright, with square pixels, and not in HDR."""
        filters = [f"select='{_is_among(numbers)}'"]
        if self.is_hdr and " zscale " in self._ask("-filters"):
            filters.append(TONE_MAPPING)
        elif self.is_hdr:
            raise UserError(
                f"{self.path} is in HDR, and {self._ffmpeg} has no zscale filter to map its colours. Set "
                "IMAGEIO_FFMPEG_EXE to an ffmpeg that has, or export the video without HDR."
            )
        filters.append("scale=iw*sar:ih:flags=bicubic+accurate_rnd+full_chroma_int,format=rgb24")
        return self._decode([], ",".join(filters), ["-frames:v", str(len(numbers)), "-c:v", "ppm"])

    def _input(self) -> list[str]:
        """After `file:`, no part of a name means anything to ffmpeg."""
        return ["-protocol_whitelist", "file", "-format_whitelist", CONTAINERS, "-i", f"file:{self.path.absolute()}"]

    def _ask(self, *words: str) -> str:
        command = [self._ffmpeg, "-nostdin", "-hide_banner", *words]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
        return done.stdout.decode(errors="replace")

    def _decode(self, before: list[str], filters: str, after: list[str]) -> Iterator[np.ndarray]:
        # Filters that were set up anew, as when the frames' size changes, would count frames from 0 again.
        command = [self._ffmpeg, *f"-nostdin -v error -reinit_filter 0 -threads {self.threads}".split(), *before]
        command += [*self._input(), "-map", "0:V:0", "-filter_threads", str(self.threads), "-vf", filters]
        command += ["-fps_mode", "passthrough", "-enc_time_base", "demux", "-threads", "1", *after]
        command += ["-f", "image2pipe", "-"]
        with (
            tempfile.TemporaryFile() as errors,
            subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors) as ffmpeg,
        ):
            assert ffmpeg.stdout
            try:
                while (frame := _read_frame(ffmpeg.stdout)) is not None:
                    yield frame
                status = ffmpeg.wait()
            finally:
                ffmpeg.kill()
            errors.seek(0)
            lines = errors.read(1 << 16).decode(errors="replace").splitlines()
        lines = [x for x in lines if "monotonically" not in x and "repeated" not in x]  # Timing is of no concern.
        self.complaint = re.sub(r"\[.*? @ \w+\] *", "", lines[0])[:200].strip(" .") if lines else ""
        if status:
            raise UserError(
                f"{self.path}: cannot be read as a video ({self.complaint or f'ffmpeg ended with status {status}'}). "
                "Restore it, or export it again as H.264."
            )


def _find_ffmpeg(path: Path) -> str:
    import imageio_ffmpeg

    try:
        return imageio_ffmpeg.get_ffmpeg_exe()
    except RuntimeError:
        raise UserError(f"Reading {path} needs ffmpeg. Install it, or set IMAGEIO_FFMPEG_EXE to it.") from None


def _is_among(numbers: Sequence[int]) -> str:
    """An expression of the frame's number `n`. It is a binary search, as ffmpeg refuses a long sum."""
    if (half := len(numbers) // 2) == 0:
        return f"eq(n,{numbers[0]})"
    return f"if(lt(n,{numbers[half]}),{_is_among(numbers[:half])},{_is_among(numbers[half:])})"


def _read_frame(stream: IO[bytes]) -> np.ndarray | None:
    """[H, W, 1 or 3] of the next PGM or PPM image; None at the end."""
    kind, size, white = (stream.readline().split() for _ in range(3))
    if not white:
        return None
    shape = int(size[1]), int(size[0]), 3 if kind == [b"P6"] else 1
    content = np.frombuffer(stream.read(count := int(np.prod(shape))), np.uint8)
    return content.reshape(shape) if len(content) == count else None
