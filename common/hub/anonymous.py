"""A shared model neither names nor locates its data. Whoever has the same files still knows them by fingerprint."""

from collections import Counter
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, TypeVar

from common.spec import RunSpec, is_among

Value = TypeVar("Value")

PLACEHOLDER = "/path/to/"
SPLITS = ("split", "val_split")
DROPPED = ("extras", "error", "data_files")


class Anonymiser:
    def __init__(self, state: dict[str, Any], spec: RunSpec) -> None:
        """`state` is the checkpoint's."""
        self._defaults = type(spec).model_construct().model_dump(mode="json", include={*spec.private_keys})
        self._aliases: dict[str, str] = {}
        self._uses: Counter[str] = Counter()
        for split in filter(None, map(state.get, SPLITS)):
            for name, fingerprint in (split.get("train", {}) | split["held_out"]).items():
                self._alias(name, fingerprint.rpartition(":")[2])

    def keys(self, items: Mapping[str, Value]) -> dict[str, Value]:
        return {self._alias(name): value for name, value in items.items()}

    def causes(self, failed: Mapping[str, str]) -> dict[str, str]:
        """A cause may name files."""
        return self.keys(dict.fromkeys(failed, "it failed its own check"))

    def notes(self, notes: dict[str, Any]) -> dict[str, Any]:
        """A checkpoint's state, or the record of its scores."""
        notes = {key: x for key, x in notes.items() if key not in DROPPED}
        notes["spec"] = notes["spec"] | self._defaults
        notes["changes"] = [x for x in notes.get("changes", []) if not is_among(x["key"], self._defaults)]
        for key in notes.keys() & SPLITS:
            parts: dict[str, Any] = {part: self.keys(notes[key].get(part, {})) for part in ("train", "held_out")}
            notes[key] = notes[key] | parts | {"left_out": list(map(self._alias, notes[key].get("left_out", [])))}
        return _without_paths(notes, "")

    def _alias(self, name: str, mark: str = "") -> str:
        if name not in self._aliases:
            self._uses[mark] += 1
            is_unique = mark and self._uses[mark] == 1
            self._aliases[name] = f"item-{mark}" if is_unique else f"item-{mark}{self._uses[mark]}"
        return self._aliases[name]


def _without_paths(value: Any, key: str) -> Any:
    """A path is named for its key, in a place that does not exist: a command that needs it asks for the real one."""
    if isinstance(value, dict):
        return {name: x if name == "description" else _without_paths(x, name) for name, x in value.items()}
    if isinstance(value, list):
        return [_without_paths(x, key) for x in value]
    return PLACEHOLDER + key if isinstance(value, str) and PurePath(value).is_absolute() else value
