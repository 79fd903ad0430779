"""Which shapes a data folder holds, and which of them are for training and for testing."""

import json
from collections import Counter, defaultdict
from functools import cache, cached_property
from pathlib import Path

from common import draws
from common.errors import UserError, reading, some
from common.files import plain_name, visible_files
from common.spec import unique_keys
from recipes.io.meshes import MESH_SUFFIXES
from recipes.io.text import text_of

MAX_SPLIT_BYTES = 64 << 20


def read_split(path: Path) -> list[str]:
    """The names `<dataset>/<class>/<id>` of a split file, in its order."""
    with reading(path, 'a split file such as {"dataset": {"class": ["id", …]}}', MAX_SPLIT_BYTES):
        names = []
        for dataset, classes in json.loads(path.read_bytes(), object_pairs_hook=unique_keys).items():
            if not isinstance(classes, dict) or not all(isinstance(ids, list) for ids in classes.values()):
                raise ValueError(f"{dataset!r} does not hold lists of ids by class")
            for class_name, ids in classes.items():
                names += ["/".join(_part(part) for part in (dataset, class_name, id_)) for id_ in ids]
    return names


def read_list(path: Path, kind: str) -> list[str]:
    """The names in a text file that has one on each line, as `name_inside` gives them."""
    with reading(path, kind, MAX_SPLIT_BYTES):
        lines = map(str.strip, text_of(path.read_bytes()).splitlines())
        return [name_inside(line) for line in lines if line and line[0] != "#"]


def name_inside(listed: str) -> str:
    """A listed path as one under the data folder. IF-Net's begin with a slash, which is therefore not the root."""
    parts = [part for part in listed.strip().replace("\\", "/").split("/") if part not in ("", ".")]
    if not parts or ".." in parts or ":" in listed:
        raise ValueError(f"{listed!r} is not a name of something inside the data folder")
    return "/".join(parts)


def _part(part: object) -> str:
    text = str(part).strip().replace("\\", "/")
    if not isinstance(part, str | int) or {"", ".", ".."} & set(text.split("/")) or ":" in text:
        raise ValueError(f"{part!r} is not a name of something inside the data folder")
    return text


def as_split(names: list[str]) -> dict[str, dict[str, list[str]]]:
    """The content of a split file. It keeps the order of names that come class by class."""
    split: dict[str, dict[str, list[str]]] = {}
    for name in names:
        dataset, class_name, id_ = name.split("/", 2)
        split.setdefault(dataset, {}).setdefault(class_name, []).append(id_)
    return split


def seeded_share(names: list[str], count: int, seed: int) -> list[str]:
    """`count` of the names, in their order. Adding other names changes the choice as little as possible."""
    chosen = set(sorted(names, key=lambda name: draws.key(seed, "share", name))[:count])
    return [name for name in names if name in chosen]


class MeshFolder:
    """The meshes under a folder, flat or nested."""

    def __init__(self, folder: Path) -> None:
        """What runs and `prepare` have written under the folder is left out."""
        is_output = cache(lambda path: path.name == "SurfaceSamples" or (path / "train.log").is_file())
        self.folder = folder
        self.files = []
        for path in visible_files(folder, MESH_SUFFIXES):
            if not any(map(is_output, path.parents[: len(path.parts) - len(folder.parts) - 1])):
                self.files.append(path)
        self._by_label = defaultdict(list)
        for path in self.files:
            for label in self._labels(path):
                self._by_label[label].append(path)

    @cached_property
    def named(self) -> dict[str, Path]:
        """All meshes as `meshes/<class>/<id>`. A mesh that is alone in its folder takes the folder's name."""
        siblings = Counter(path.parent for path in self.files)
        parts = {}
        for path in self.files:
            folders = list(path.relative_to(self.folder).parts[:-1])
            if folders and siblings[path.parent] == 1:
                parts[path] = folders[:-1] if folders[1:] and folders[-1] == "models" else folders  # As in ShapeNet.
            else:
                parts[path] = [*folders, path.stem]
        names = {path: f"meshes/{'-'.join(part[:-1]) or 'all'}/{part[-1]}" for path, part in parts.items()}
        uses = Counter(name.casefold() for name in names.values())
        for path, name in names.items():
            if uses[name.casefold()] > 1:
                names[path] = f"meshes/all/{path.relative_to(self.folder).as_posix()}"
        return dict(sorted((name, path) for path, name in names.items()))

    def find(self, name: str) -> Path | None:
        """The mesh whose file or folder is called by the name's id; class and dataset decide between several."""
        if name in self.named:
            return self.named[name]
        dataset, class_name, id_ = plain_name(name).split("/", 2)
        *folders, last = id_.split("/")
        found = [path for path in self._by_label.get(last, []) if set(folders) <= self._labels(path)]
        # Where the class is a folder, a mesh of that id in another class is not the one.
        if class_name in self._by_label:
            found = [path for path in found if class_name in self._labels(path)]
        found = [path for path in found if dataset in self._labels(path)] or found
        found = [path for path in found if path.stem == name.rpartition("/")[2]] or found
        if len(found) > 1:
            raise UserError(f"{name} could be any of {some(found, 3)}. Keep one mesh for each id.")
        return found[0] if found else None

    def _labels(self, path: Path) -> set[str]:
        return {plain_name(part) for part in (*path.parts[len(self.folder.parts) :], path.stem)}
