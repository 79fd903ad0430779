"""The code that a command runs: the recipe, the modules beside it that it imports, and those of this package."""

import ast
import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

from common import __version__
from common.files import write_bytes, write_json

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = "recipes"
NOTE = ".package.json"
UNREADABLE = (SyntaxError, ValueError, RecursionError)


@dataclass
class Source:
    files: dict[str, bytes]
    """The recipe and the user's modules, by their paths from its folder."""
    package: dict[str, str] = field(default_factory=dict)
    """A digest of each of this package's modules that they import. It may be a checkout that was edited."""
    release: str = ""
    is_bundled: bool = False

    @classmethod
    def of(cls, script: Path) -> Self:
        """Imports are followed without running them, so those inside functions count too."""
        script = script.resolve()
        found = {script} if script.is_file() else set()
        pending = list(found)
        while pending:
            for file in set(_imported_files(pending.pop(), script.parent)) - found:
                found.add(file)
                pending.append(file)
        ours = {file for file in found - {script} if file.is_relative_to(ROOT / PACKAGE)}
        own = {file for file in found - ours if file.is_relative_to(script.parent)}
        files = {file.relative_to(script.parent).as_posix(): file.read_bytes() for file in sorted(own)}
        package = {file.relative_to(ROOT).as_posix(): _digest(file.read_bytes()) for file in sorted(ours)}
        return cls(files, package, __version__, script.parent == ROOT / PACKAGE)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """What `write` left."""
        files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in sorted(folder.rglob("*.py"))}
        with suppress(OSError, ValueError, TypeError):
            return cls(files, **json.loads((folder / NOTE).read_bytes()))
        return cls(files)

    def write(self, folder: Path) -> None:
        for name, content in self.files.items():
            write_bytes(folder / name, content)
        write_json(folder / NOTE, {"package": self.package, "release": self.release})

    @cached_property
    def digest(self) -> str:
        """In `files`, names, comments and layout play no part."""
        digests = sorted([*(_code(content) for content in self.files.values()), *self.package.values()])
        return digests[0] if len(digests) == 1 else _digest(" ".join(digests).encode())

    def edits_since(self, earlier: "Source") -> list[str]:
        """The files whose code differs. What a new release has changed is no edit."""
        same_release = self.release == earlier.release
        if self.digest == earlier.digest or (self.is_bundled and not same_release):
            return []
        before = {_code(content) for content in earlier.files.values()}
        known = [name for name in self.files if same_release or name in earlier.files]
        edited = [name for name in known if _code(self.files[name]) not in before]
        return edited + [name for name, x in self.package.items() if same_release and earlier.package.get(name, x) != x]


def sources_in(run_folder: Path, step: int) -> list[Source]:
    """The versions that took a run's steps up to this one, oldest first."""
    kept = {int(x.name.removeprefix("from-step-")): x for x in run_folder.glob("source/from-step-*[0-9]")}
    return [source for first in sorted(kept) if first <= step and (source := Source.read(kept[first])).files]


def _imported_files(file: Path, home: Path) -> Iterator[Path]:
    for level, name in _imports(file.read_bytes()):
        parts = name.split(".")
        root = file.parents[level - 1] if level else ROOT if parts[0] == PACKAGE else home
        if parts[0] != "common":
            for path in (root.joinpath(*parts[:count]) for count in range(1, len(parts) + 1)):
                yield from filter(Path.is_file, (path.with_suffix(".py"), path / "__init__.py"))


@lru_cache(maxsize=1024)
def _imports(source: bytes) -> list[tuple[int, str]]:
    """The number of leading dots and the dotted name of each."""
    imports = []
    statements = list[Any]()
    with suppress(*UNREADABLE):
        statements = ast.parse(source).body
    while statements:
        node = statements.pop()
        if isinstance(node, ast.Import):
            imports += [(0, x.name) for x in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports += [(node.level, ".".join(filter(None, [node.module, x.name]))) for x in node.names]
        for block in ("body", "orelse", "finalbody", "handlers", "cases"):
            statements += getattr(node, block, [])
    return imports


@lru_cache(maxsize=64)
def _code(source: bytes) -> str:
    """A digest that leaves out comments and layout."""
    with suppress(*UNREADABLE):
        source = ast.unparse(ast.parse(source)).encode()
    return _digest(source)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:7]
