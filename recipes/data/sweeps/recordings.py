"""Which files are sweeps, and which sweep follows which."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import groupby, pairwise
from pathlib import Path
from statistics import median_low

from common.console import log
from common.errors import some
from common.files import natural_order

BINARY_SUFFIXES = (".bin", ".feather", ".npz", ".ply", ".npy")
"""Of several files with one stem, the first of these is the sweep. An NPY may well be its flow or its labels."""
EXTRAS = ("voxels", "labels", "map", "calibration")
"""Folders of a drive that hold no sweeps."""
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
"""Data sets keep labels, poses and calibration in such files too."""
SCENE_SUFFIX = ".scene.npz"
"""What `predict` writes beside a flow."""
STAMPED = re.compile(r"(.+__lidar\w*__|host-.+_lidar\d+_)(\d+)", re.IGNORECASE)
"""How nuScenes and Lyft name a sweep: its log or vehicle, its sensor, and its time."""
FRACTION = re.compile(r"(?<=\d\.)\d+(?=\D*$)")


def sweeps_among(files: list[Path]) -> list[Path]:
    """The clouds of a data folder, less the tables, maps and copies in other formats that lie beside its sweeps."""
    flows = {x.with_name(f"{x.name[: -len(SCENE_SUFFIX)]}.npy") for x in files if x.name.lower().endswith(SCENE_SUFFIX)}
    files = [file for file in files if not file.name.lower().endswith(SCENE_SUFFIX)]
    stems = Counter(file.with_suffix("") for file in files)
    given = [file for file in files if file not in flows or stems[file.with_suffix("")] == 1]
    files = _within_drives(given)
    others = any(file.suffix.lower() not in TABLE_SUFFIXES for file in files)
    clouds = [x for x in files if not others or x.suffix.lower() not in TABLE_SUFFIXES or _bare(x) in ("pc1", "pc2")]
    numbered = Counter(file.parent for file in clouds if _has_number(file))
    binary = {(x.parent, _bare(x)): y for y in reversed(BINARY_SUFFIXES) for x in clouds if x.suffix.lower() == y}
    kinds = {(file.parent, file.suffix.lower()) for file in clouds if _has_number(file)}
    kept: dict[object, Path] = {}
    for file in clouds:
        name = (file.parent, _bare(file))
        suffix = file.suffix.lower()
        is_outlier = numbered[file.parent] > 1 and not _has_number(file)
        if suffix in BINARY_SUFFIXES:
            if suffix == binary[name] and (not is_outlier or (file.parent, suffix) in kinds):
                kept[file] = file
        elif not is_outlier and name not in binary:
            kept.setdefault(name, file)
    if left := sorted(file for file in {*given} - {*kept.values()} if _bare(file) != "flow"):
        log.info(f"Not taken for sweeps: {some(left, 3)}.")
    return sorted(kept.values())


def drive_of(folder: Path) -> Path:
    """The folder of a drive in KITTI's or Argoverse 2's layout, from that of its sweeps. Any other is its own."""
    if (folder.parent.name.lower(), folder.name.lower()) in (("sensors", "lidar"), ("velodyne_points", "data")):
        return folder.parent.parent
    return folder.parent if folder.name.lower() == "velodyne" else folder


def _within_drives(files: list[Path]) -> list[Path]:
    """Less what else a drive has, such as SemanticKITTI's `voxels/*.bin` or Argoverse 2's map."""
    folders = {file.parent for file in files}
    drives = {drive_of(x) for x in folders if drive_of(x) != x}
    extras = {x for x in folders if x.name.lower() in EXTRAS}
    if extras != folders:
        files = [x for x in files if x.parent not in extras]
    return [x for x in files if x.parent not in drives or _has_number(x)]


def in_time_order(files: Iterable[Path]) -> list[Path]:
    """By folder, and then by number. Names may be times in seconds, where 7.15 comes before 7.2."""
    files = list(files)
    fractions = [match[0] for file in files if (match := FRACTION.search(file.stem))]
    width = max(map(len, fractions), default=0)
    # After the point may also come a count, such as ROS's nanoseconds. Decimals of varying length never end in a zero.
    is_count = any(x[1:].endswith("0") for x in fractions) or (width == 9 and not any(x[0] == "0" for x in fractions))

    def padded(file: Path) -> Path:
        return file if is_count else Path(FRACTION.sub(lambda x: x[0].ljust(width, "0"), file.stem) + file.suffix)

    return sorted(files, key=lambda file: [natural_order(x) for x in (*map(Path, file.parent.parts), padded(file))])


def as_recorded(files: list[Path]) -> list[list[Path]]:
    """The recordings among files that were listed one by one, each in time order.

    A shell lists 10 before 8, and `find` in any order. So files whose paths differ only in numbers go by those, unless
    they were plainly listed backwards. Where several folders hold several files each, each is a recording.
    """
    folders = [list(group) for _, group in groupby(files, key=lambda file: file.parent)]
    recordings = []
    for group in folders if min(map(len, folders), default=0) > 1 else [files]:
        ordered = in_time_order(group)
        is_series = len({re.sub(r"\d+", "0", str(file)) for file in group}) == 1
        is_by_name = group == sorted(group) or _is_by_letters_alone(group)
        recordings.append(ordered if is_by_name or (is_series and group != ordered[::-1]) else group)
    return recordings


def _is_by_letters_alone(files: list[Path]) -> bool:
    """As a shell sorts in most locales, without regard to case and punctuation."""
    return files == sorted(files, key=lambda file: re.sub(r"[\W_]", "", str(file).lower()))


def successive(sweeps: list[Path]) -> list[tuple[Path, Path]]:
    """Each of a folder's sweeps, given in order, with the next of its own series: `left_9` has no `right_0`."""
    series = Counter(names := [_series(file) for file in sweeps])
    apart = {
        (first, second)
        for (first, a), (second, b) in pairwise(zip(sweeps, names, strict=True))
        if a != b and min(series[a], series[b]) > 1
    }
    return [pair for pair in within_logs(sweeps) if pair not in apart]


def within_logs(sweeps: list[Path]) -> list[tuple[Path, Path]]:
    """Each sweep with the next, unless their names say that they are of different logs, sensors or scenes."""
    pairs: list[tuple[Path, Path]] = []
    stamps = {file: STAMPED.fullmatch(_bare(file)) for file in sweeps}
    for _, group in groupby(sweeps, key=lambda file: stamp[1] if (stamp := stamps[file]) else None):
        files = list(group)
        seconds = [_seconds(stamp[2]) if (stamp := stamps[file]) else 0 for file in files]
        gaps = [abs(later - earlier) for earlier, later in pairwise(seconds)]
        # A log is several scenes, with pauses between them.
        longest = max(1, 4 * median_low(gaps or [0]))
        pairs += [pair for pair, gap in zip(pairwise(files), gaps, strict=True) if gap <= longest]
    return pairs


def with_key_frames(files: list[Path]) -> tuple[list[Path], dict[Path, Path]]:
    """nuScenes keeps every tenth sweep apart, in `samples`. Returns the files as if those lay among the others.

    They come with the real file for each such name. Key frames between the given sweeps are taken in too.
    """
    spans: dict[tuple[Path, str], list[int]] = defaultdict(list)
    for file in files:
        if file.parent.parent.name == "sweeps" and (stamp := STAMPED.fullmatch(_bare(file))):
            spans[file.parent, stamp[1]].append(int(stamp[2]))
    real: dict[Path, Path] = {}
    given = set(files)
    ends = {key: (min(times), max(times)) for key, times in spans.items()}
    for folder in dict.fromkeys(folder for folder, _ in spans):
        for file in sorted((folder.parents[1] / "samples" / folder.name).glob("[!.]*")):
            if (stamp := STAMPED.fullmatch(_bare(file))) and (span := ends.get((folder, stamp[1]))):
                real |= {folder / file.name: file} if file in given or span[0] < int(stamp[2]) < span[1] else {}
    if real:
        log.info(f"Taking {len(real)} key frames from `samples` in with the other sweeps.")
    return (in_time_order(given - set(real.values()) | set(real)) if real else files), real


def rows_for(sweeps: list[Path], count: int, listing: Path | None = None) -> list[int] | None:
    """Which of the `count` rows of a `listing` are these sweeps'.

    It has one for each sweep of the folder in turn; or else at each sweep's number; or else for each that is given.
    """
    suffix = sweeps[0].suffix.lower()
    beside = (x for x in sweeps[0].parent.iterdir() if x.suffix.lower() == suffix and x.name[0] != ".")
    places = {
        x.name: k for k, x in enumerate(in_time_order(x for x in beside if not (listing and x.samefile(listing))))
    }
    if len(places) == count and all(x.name in places for x in sweeps):
        return [places[x.name] for x in sweeps]
    if all(x.stem.isdecimal() and int(x.stem) < count for x in sweeps):
        return [int(x.stem) for x in sweeps]
    return list(range(count)) if len(sweeps) == count else None


def stamp_of(file: Path) -> float | None:
    """Seconds, if its name is a time with decimals, or ends in one since 1970, in any unit."""
    name = _bare(file)
    if stamp := re.search(r"(?<![0-9])(1[0-9]{9})[._-]?([0-9]{3}|[0-9]{6}|[0-9]{9})$", name):
        return float(f"{stamp[1]}.{stamp[2]}")
    if stamp := re.fullmatch(r"([0-9]{13}|[0-9]{15,19})", match[2] if (match := STAMPED.fullmatch(name)) else name):
        return _seconds(stamp[1])
    return float(name) if re.fullmatch(r"[0-9]{1,10}\.[0-9]{1,9}", name) else None


def _bare(file: Path) -> str:
    return file.stem.lower().removesuffix(".pcd")


def _has_number(file: Path) -> bool:
    return any(map(str.isdecimal, file.stem))


def _series(file: Path) -> str:
    """The name less its numbers. In one like `drive2_017`, the first number is the series."""
    if named := re.fullmatch(r"(\D+\d{1,6}[_-]\D*)\d+", _bare(file)):
        return named[1]
    return re.sub(r"\d+", "0", _bare(file))


def _seconds(stamp: str) -> float:
    """nuScenes counts microseconds, and Lyft and Argoverse 2 nanoseconds."""
    return int(stamp) / (1e9 if len(stamp) > 17 else 1e3 if len(stamp) == 13 else 1e6)
