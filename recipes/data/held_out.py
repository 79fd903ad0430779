"""A run remembers its split, and what a model was trained on is never scored as held out.

A checkpoint keeps each item's name with a fingerprint of its files, so that items are known again after others were
added or deleted, and after they were renamed, moved or copied.
"""

import filecmp
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from accelerate import PartialState
from accelerate.utils import gather_object

from common.console import log
from common.errors import some

Item = TypeVar("Item")
NUM_WINDOWS, WINDOW_BYTES = 8, 1 << 14
"""Of a larger file only so many stretches are read, since a data set may be terabytes."""


@dataclass
class Record:
    """What a checkpoint keeps. Items are fingerprints by name; the checkpoints of release 0.1 have only names."""

    data: str | None
    rule: list[Any]
    """The values of the keys that chose the split."""
    train: dict[str, str] = field(default_factory=dict)
    held_out: dict[str, str] = field(default_factory=dict)
    earlier: list[str] = field(default_factory=list)
    """Fingerprints of what else the weights have learnt from."""
    left_out: list[str] = field(default_factory=list)
    """Those of `train` that the split holds out, and that are neither trained on nor scored, being known already."""


@dataclass
class Split(Generic[Item]):
    train: list[Item]
    held_out: list[Item]
    is_held_out: bool
    """False if all that there is to score was trained on."""
    note: dict[str, Any]
    """The `Record` for the next checkpoint."""


def fingerprint(files: Sequence[Path]) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for path in filter(Path.is_file, files):
        size = path.stat().st_size
        step = max(WINDOW_BYTES, (size - WINDOW_BYTES) // (NUM_WINDOWS - 1))
        digest.update(str(size).encode())
        with path.open("rb", buffering=0) as file:
            for start in range(0, size, step):
                file.seek(start)
                digest.update(file.read(WINDOW_BYTES))
    return f"{files[0].suffix.lower()}:{digest.hexdigest()}" if any(map(Path.is_file, files)) else ""


class Splitter(Generic[Item]):
    """Sets today's split of the data beside what earlier training knows of it. Make it on all processes."""

    def __init__(
        self,
        train: list[Item],
        held_out: list[Item],
        describe: Callable[[Item], tuple[str, Sequence[Path]]],
        today: Record,
        past: Sequence[Record],
        noun: str,
        same_if: Literal["content", "name", "id"] = "content",
    ) -> None:
        """
        Args:
            describe: gives an item's name and files.
            today: has the present `data` and `rule`.
            past: of the checkpoint in use, or of those that a new run takes weights from.
            noun: what messages call the items.
            same_if: what makes an item of other data a known one, besides its content: its whole name, as for a
                scene's photo; or the last part of that in another kind of file, as for a mesh and its samples.
        """
        self.train, self.held_out, self.today, self.past, self.noun = train, held_out, today, past, noun
        self._name = lambda item: describe(item)[0]
        self._items = {self._name(item): item for item in [*train, *held_out]}
        self._files = {name: describe(item)[1] for name, item in self._items.items()}
        processes = PartialState()
        share = list(self._files.items())[processes.process_index :: processes.num_processes]
        self._prints = dict(gather_object([(name, fingerprint(files)) for name, files in share]))
        self._same_if = same_if
        self.own = past[0] if past and self._is_same_data(past[0]) else None
        """The record of this very data, if there is one."""

    def for_training(self, drawn: bool, quiet: bool = False) -> Split[Item]:
        """`drawn` says that the split is ours and not the data's, so that it shifts when the data changes."""
        train, held_out = self._remembered(drawn, quiet, training=True) or (self.train, self.held_out)
        now = Record(self.today.data, self.today.rule, self._by_name(train))
        candidates = self._by_name(held_out)
        held_out, is_held_out = self._unseen(held_out, [now, *self.past])
        kept = self._by_name(held_out) if is_held_out else {}
        now.left_out = [name for name in candidates if name not in kept and name not in now.train]
        now.train |= {name: candidates[name] for name in now.left_out}
        gone = {name: x for name, x in self.own.held_out.items() if name not in self._items} if self.own else {}
        now.held_out = kept | gone
        learnt = {x for record in self.past for x in (*record.train.values(), *record.earlier)}
        now.earlier = sorted(learnt - {"", *now.train.values()})
        return Split(train, held_out, is_held_out, asdict(now))

    def for_scoring(self, drawn: bool, partly: bool = False) -> Split[Item]:
        """If the data is given only `partly`, what is missing from it says nothing."""
        _, held_out = self._remembered(drawn, quiet=partly) or (self.train, self.held_out)
        past = self.past or [Record(self.today.data, [], self._by_name(self.train))]
        return Split([], *self._unseen(held_out, past), {})

    def _by_name(self, items: list[Item]) -> dict[str, str]:
        return {name: self._prints[name] for name in map(self._name, items)}

    def _is_same_data(self, record: Record) -> bool:
        known = record.train | record.held_out
        prints = set(known.values()) - {""}
        found = [x in prints or known.get(name) == "" for name, x in self._prints.items()]
        return record.data == self.today.data or 2 * sum(found) > len(found)

    def _remembered(self, drawn: bool, quiet: bool, training: bool = False) -> tuple[list[Item], list[Item]] | None:
        if not (own := self.own) or own.rule != self.today.rule:
            return None
        known = own.train | own.held_out
        changes = {
            "gone": [name for name in known if name not in self._items],
            "new": [name for name in self._items if name not in known],
            "changed": [name for name, x in self._prints.items() if known.get(name) not in (None, "", x)],
        }
        if not quiet and (told := [f"{what}: {some(names, 3)}" for what, names in changes.items() if names]):
            log.warning(f"The {self.noun} differ from those of the checkpoint ({'; '.join(told)}).")
        renamed = {own.held_out[name] for name in changes["gone"] if own.held_out.get(name)}
        chosen = {name for name, x in self._prints.items() if name in own.held_out or x in renamed}
        chosen |= self._items.keys() & own.left_out
        if not drawn or not (chosen or training) or chosen == set(map(self._name, self.held_out)):
            return None
        train = [item for item in self.train + self.held_out if self._name(item) not in chosen]
        # In the order of training, which decides the batches and DeepSDF's codes.
        places = {name: place for place, name in enumerate(own.train)}
        train.sort(key=lambda item: places.get(self._name(item), len(places)))
        return train, [self._items[name] for name in sorted(chosen, key=_place_in(own.held_out))]

    def _unseen(self, items: list[Item], past: Sequence[Record]) -> tuple[list[Item], bool]:
        seen = self._seen([self._name(item) for item in items], past)
        unseen = [item for item in items if self._name(item) not in seen]
        if namesakes := [name for name in map(self._name, unseen) if any(name in record.train for record in past)]:
            log.warning(
                f"{len(namesakes)} held-out {self.noun} have the names of trained ones, with other content: "
                f"{some(namesakes, 3)}. If they are converted copies of those, their scores flatter the model."
            )
        if seen and unseen:
            log.warning(
                f"{len(seen)} held-out {self.noun} are also trained on, and are not scored: {some(sorted(seen), 3)}."
            )
        elif seen:
            log.warning(
                f"All {len(seen)} held-out {self.noun} are also trained on ({some(sorted(seen), 3)}), so these scores "
                f"are not of unseen {self.noun}."
            )
        return unseen or items, bool(unseen) or not items

    def _seen(self, names: list[str], past: Sequence[Record]) -> set[str]:
        seen = set()
        for record in past:
            by_name = self._same_if == "name" or self._is_same_data(record)
            by_print = dict.fromkeys(record.earlier, "") | {x: name for name, x in record.train.items()}
            by_id = {name.rpartition("/")[2]: x for name, x in record.train.items()}
            for name in names:
                mine = self._prints[name]
                if (by_name and name in record.train) or (
                    mine and mine in by_print and self._alike(name, by_print[mine])
                ):
                    seen.add(name)
                elif self._same_if == "id" and name not in record.held_out:
                    theirs = by_id.get(name.rpartition("/")[2], mine)
                    if theirs.partition(":")[0] != mine.partition(":")[0] and not (by_name and theirs):
                        seen.add(name)
        return seen

    def _alike(self, name: str, other: str) -> bool:
        """Two items with one fingerprint are compared whole, if both are at hand."""
        if other == name or self._prints.get(other) != self._prints[name]:
            return True
        pairs = zip(self._files[name], self._files[other], strict=False)
        return all(filecmp.cmp(a, b, shallow=False) for a, b in pairs if a.is_file() and b.is_file())


def _place_in(names: dict[str, str]) -> Callable[[str], tuple[int, str]]:
    places = {name: place for place, name in enumerate(names)}
    return lambda name: (places.get(name, len(places)), name)
