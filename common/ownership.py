"""A command destroys only what its run wrote. This keeps the record of that, and guards every other file."""

import hashlib
import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from functools import cached_property
from itertools import chain, count
from pathlib import Path
from typing import ClassVar, Self

from common.console import log
from common.errors import UserError, some

RECORDS = ".written"
RECORDS_AWAY = ".written-here"
"""In the output folder of a read-only run, which that does not make a run."""
BOOKKEEPING = ("spec.json", "results.json", "metrics.jsonl", "report.html", "tensorboard", "checkpoints/step-*")
"""What a run rewrites or deletes without asking, and so cannot share with anybody."""
CACHES = ("checkpoints", "prepared", "prepared-other", "generated-*")
PARTIAL = re.compile(r"\..*\.[0-9a-f]{8}\.partial")
"""The name of a file or folder that is still being written."""
CLAIMED = "claimed"
MAX_WARNINGS = 10


def is_run(folder: Path) -> bool:
    """Also the folders of release 0.1, which has no records, and whose `label_free` left only results and a report."""
    signs = {
        "spec.json": rb'"provenance": \{\s*"recipe"',
        "checkpoints/step-*/state.json": rb'"format_version"[\s\S]*"crc32"',
        "report.html": rb"<title>[^<]*: [\s\S]*\.turntable:not\(:has",  # A page beside predictions has no colon.
        "train.log": rb"(?m)^[\d :,-]{23} INFO (Meshes: |Flow: |Video: |Images and depths: |Training to step \d+ on )",
    }
    for pattern, sign in signs.items():
        for file in [] if (folder / RECORDS).is_dir() else folder.glob(pattern):
            with suppress(OSError):
                if re.search(sign, file.read_bytes()):
                    return True
    return (folder / RECORDS).is_dir()


def foreign_entries(folder: Path) -> list[str]:
    """What is in a run's folder and was there before it became one. An empty folder does not count."""
    entries = [*folder.glob("*"), *folder.glob("checkpoints/step-*")]
    names = {x.relative_to(folder).as_posix() for x in entries if not x.is_dir() or any(x.glob("*"))}
    names -= {".lock", RECORDS, "checkpoints"}
    if is_run(folder):
        listed = []
        with suppress(OSError, ValueError):
            listed = json.loads((folder / RECORDS / "foreign.json").read_bytes())
        names &= set(listed)
    return sorted(names)


def move_aside(path: Path) -> Path:
    """To `<name>.old-N`, which is returned."""
    return path.rename(next(x for k in count(1) if not os.path.lexists(x := path.with_name(f"{path.name}.old-{k}"))))


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


class OutputGuard:
    """Inside `with guard:`, `common.files.atomic` asks it before any file takes its place."""

    active: ClassVar["OutputGuard | None"] = None
    """It is not passed along, so that a write which a copy of a recipe adds cannot forget it."""

    def __init__(
        self,
        run_folder: Path,
        records: Path,
        inputs: Iterable[Path] = (),
        data: dict[Path, tuple[str, ...]] | None = None,
        overwrite: bool = False,
        rank: int = 0,
        given: Sequence[Path] = (),
    ) -> None:
        """`inputs` are never replaced. Nor, unless the run wrote them, are files in `data` with the suffixes there.

        `given` is what results are made from, unless `made_from` says otherwise.
        """
        self.run_folder = run_folder.resolve()
        self.records = records.resolve()
        self.rank = rank
        self.data = data or {}
        self.overwrite = overwrite
        self._inputs = set(map(_identity, inputs))
        self.written: list[tuple[str, str]] = []
        """The name and digest of each file that this process has written."""
        self.given = given
        self.made_from = dict[Path, Sequence[Path]]()
        self._stamps: dict[Path, str] = {}
        self._num_moved = 0
        self._foreign = {name.lower() for name in foreign_entries(run_folder)}

    def __enter__(self) -> Self:
        self._outer = OutputGuard.active
        OutputGuard.active = self
        return self

    def __exit__(self, *_: object) -> None:
        OutputGuard.active = self._outer

    def protect(self, inputs: Iterable[Path]) -> None:
        self._inputs.update(map(_identity, inputs))

    def check(self, paths: Iterable[Path], labels: Iterable[Path] = ()) -> None:
        """Call it before the work. Refuses to write `paths` if one is an input, one of `labels`, or the run's data."""
        existing = [path for path in paths if self._require_place(path) and not self._is_bookkeeping(path)]
        if lost := [path for path in existing if _identity(path) in self._inputs]:
            raise UserError(f"The result would replace the input {some(lost, 3)}. Choose another --output.")
        others = [path for path in existing if not self.is_own(path)]
        if lost := [path for path in others if self._entry(path) in self._foreign]:
            raise UserError(
                f"The result would replace {some(lost, 3)}, which was there before {self.run_folder} was a run. "
                "Choose another --run or --output."
            )
        kept = self._data_files | {_identity(path) for path in labels} if others else set()
        if lost := [path for path in others if _identity(path) in kept]:
            raise UserError(
                f"The result would replace {some(lost, 3)}, which is data or labels. Choose another --output."
            )

    def check_output(self, output: Path) -> None:
        """The run's data and books are written without a record, so no result may go among them."""
        if self._is_bookkeeping(output.resolve()):
            raise UserError(f"--output {output} is where the run keeps its own data. Choose another --output.")

    def is_own(self, path: Path) -> bool:
        """Whether the run wrote this file, and nobody has changed it since."""
        return path.is_file() and bool(known := self._digests[self._name(path)]) and digest(path) in known

    def may_replace(self, path: Path) -> bool:
        """Whether it is the run's own result of the same input."""
        known = self._digests[self._name(path)]
        return path.is_file() and bool(known) and self._origin(path) in known.get(digest(path), ())

    def are_intact(self, written: Iterable[tuple[str, str]]) -> bool:
        files = ((self.records.parent / name, wanted) for name, wanted in written)
        return all(path.is_file() and digest(path) == wanted for path, wanted in files)

    def make_room(self, path: Path) -> None:
        if self.may_replace(path) or self._is_bookkeeping(path):
            path.unlink(missing_ok=True)
        elif os.path.lexists(path):
            self.check([path])
            if self.overwrite:
                return path.unlink()
            why = "is the result of another input" if self.is_own(path) else "was not written by this run"
            aside = move_aside(path)
            self._num_moved += 1
            advice = (
                "Any more are listed in train.log." if self._num_moved == MAX_WARNINGS else "--overwrite skips this."
            )
            level = logging.WARNING if self._num_moved <= MAX_WARNINGS else logging.DEBUG
            message = f"{path} {why}, and is moved aside to {aside.name}. {advice}"
            log.log(level, message, extra={"every_process": True})

    def claim(self, groups: Sequence[Sequence[Path]], is_marked: Callable[[Path], bool]) -> None:
        """See `written_elsewhere`."""
        groups = [group for group in groups if not self._is_bookkeeping(group[0])]
        new = [
            group for group in groups if not (CLAIMED in self._digests[self._name(group[0])] and is_marked(group[0]))
        ]
        self.check([path for group in new for path in group])
        for group in new:
            for path in group:
                self.make_room(path)
            self._record(self._name(group[0]), CLAIMED)

    def before_replacing(self, path: Path, finished: Path) -> None:
        """`finished` is about to become `path`. It is recorded first, so that a kill in between disowns nothing."""
        if self._is_bookkeeping(path):
            return
        name = self._name(path)
        new = digest(finished)
        is_same = path.is_file() and digest(path) == new
        if is_same and not self.is_own(path):  # Nothing is lost, and it stays whose it was.
            return self.written.append((name, new))
        if os.path.lexists(path) and not (is_same or self.may_replace(path)):
            self.make_room(path)
        else:
            self.check([path])
        self._record(name, new, self._origin(path))
        self.written.append((name, new))

    def _origin(self, path: Path) -> str:
        """A digest of what a result is made from; empty for one that has no input."""
        files = self.made_from.get(path, self.given)
        for file in set(files) - self._stamps.keys():
            self._stamps[file] = digest(file) if file.is_file() else str(file.resolve())
        return hashlib.sha256(repr([self._stamps[x] for x in files]).encode()).hexdigest()[:16] if files else ""

    def _record(self, name: str, new: str, origin: str = "") -> None:
        if origin not in self._digests[name].get(new, ()):
            self.records.mkdir(parents=True, exist_ok=True)
            with (self.records / f"process-{self.rank}.jsonl").open("a", encoding="ascii") as record:
                # A line that a full disk cut short spoils no other.
                record.write(f"\n{json.dumps([name, new, origin])}")
            self._digests[name].setdefault(new, set()).add(origin)

    @cached_property
    def _digests(self) -> dict[str, dict[str, set[str]]]:
        """By a file's name and each content that the run gave it, the origins of that."""
        digests: dict[str, dict[str, set[str]]] = defaultdict(dict)
        for line in chain.from_iterable(x.read_bytes().splitlines() for x in self.records.glob("process-*.jsonl")):
            with suppress(ValueError, TypeError):
                name, known, *origin = json.loads(line)
                digests[name].setdefault(known, set()).update(origin or [""])
        return digests

    @cached_property
    def _data_files(self) -> set[tuple[int, int] | None]:
        roots = self.data | {path: ("",) for pattern in CACHES for path in self.run_folder.glob(pattern)}
        return {_identity(path) for root, suffixes in roots.items() for path in self._files_under(root, suffixes)}

    def _files_under(self, root: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
        """Links are followed, since a data folder may well be made of them. A run inside the data is not data."""
        yield root
        seen = {_identity(self.run_folder)}
        for parent, folders, names in os.walk(root, followlinks=True):
            seen.add(_identity(Path(parent)))
            folders[:] = [name for name in folders if _identity(Path(parent, name)) not in seen]
            yield from (Path(parent, name) for name in names if name.lower().endswith(suffixes))

    def _require_place(self, path: Path) -> bool:
        """Whether a file is there. Refuses a place where none can be."""
        if path.is_dir():
            raise UserError(f"{path} is a folder, and a result has that name. Choose another --output.")
        nearest = next(parent for parent in path.absolute().parents if parent.exists())
        if not nearest.is_dir():
            raise UserError(f"{nearest} is a file, so {path.name} cannot be written in it. Choose another --output.")
        if not os.access(nearest, os.W_OK):
            raise UserError(f"{nearest} is read-only, so {path.name} cannot be written. Choose another --output.")
        return path.exists()

    def _located(self, path: Path) -> Path:
        return path.absolute().parent.resolve() / path.name

    def _name(self, path: Path) -> str:
        """Relative inside the run, which can then be moved."""
        path = self._located(path)
        return str(path.relative_to(self.records.parent) if path.is_relative_to(self.records.parent) else path)

    def _entry(self, path: Path) -> str | None:
        path = self._located(path)
        return path.relative_to(self.run_folder).parts[0].lower() if path.is_relative_to(self.run_folder) else None

    def _is_bookkeeping(self, path: Path) -> bool:
        if any(map(PARTIAL.fullmatch, path.parent.parts)) or self._located(path).is_relative_to(self.records):
            return True
        entry = self._entry(path)
        return bool(entry and entry not in self._foreign and any(fnmatch(entry, x) for x in BOOKKEEPING + CACHES))


def require_writable(*paths: Path, labels: Iterable[Path] = (), made_from: Sequence[Path] | None = None) -> None:
    """Before the work: that the command's run may write these. Outside of a command, that nothing is there.

    They will replace only results that were `made_from` files of the same content. By default, that is `--input`.
    """
    if guard := OutputGuard.active:
        guard.check(paths, labels)
        guard.made_from |= {} if made_from is None else dict.fromkeys(paths, made_from)
    elif taken := [path for path in paths if path.exists()]:
        raise UserError(f"{taken[0]} exists. Name another output, or delete it.")


def protect(inputs: Iterable[Path]) -> None:
    """The command is to refuse to replace these."""
    if guard := OutputGuard.active:
        guard.protect(inputs)


def is_own(path: Path) -> bool:
    """Whether the command's run wrote this file."""
    guard = OutputGuard.active
    return guard is not None and guard.is_own(path)


def is_of_other_input(path: Path) -> bool:
    """Whether the command's run wrote this file, from other input than `require_writable` has been told of."""
    guard = OutputGuard.active
    return guard is not None and guard.is_own(path) and not guard.may_replace(path)


def clear(path: Path) -> None:
    """In a command, leave no file at `path`: delete the run's own of this input, and move another aside."""
    if guard := OutputGuard.active:
        guard.make_room(path)


@contextmanager
def written_elsewhere(groups: Sequence[Sequence[Path]], is_marked: Callable[[Path], bool]) -> Iterator[None]:
    """Around workers, whose writes no guard sees. A group's first file, if `is_marked`, says that we made it."""
    if guard := OutputGuard.active:
        guard.claim(groups, is_marked)
    OutputGuard.active = None
    try:
        yield
    finally:
        OutputGuard.active = guard


def _identity(path: Path) -> tuple[int, int] | None:
    """The same for all names of a file: through links, and in any letter case where the disk ignores that."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
