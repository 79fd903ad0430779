"""A run remembers its split, and what a model was trained on is never scored as held out.

A checkpoint keeps each item's name with a fingerprint of its files, so that items are known again after others were
added or deleted, and after they were renamed, moved or copied. It also keeps a signature of each item: a few numbers
that stay the same when the item is saved in another format.
"""

import filecmp
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, Generic, Literal, TypeVar

import numpy as np

from common.console import log
from common.errors import some
from common.fingerprints import fingerprint

Item = TypeVar("Item")
Map = Callable[[Callable[[str], Any], Sequence[str], str], dict[str, Any]]
"""Gives the result of some work for each name. It also gets a title, for a progress bar."""
SAME, ALIKE = 1e-4, 0.02
"""By how much the signatures of a converted copy may differ; and, perhaps, those of a thinned one."""


@dataclass
class Record:
    """What a checkpoint keeps. Items are fingerprints by name. A fingerprint is empty where only the name is known."""

    data: str | None
    rule: list[Any]
    """The values of the keys that chose the split."""
    train: dict[str, str] = field(default_factory=dict)
    held_out: dict[str, str] = field(default_factory=dict)
    earlier: list[str] = field(default_factory=list)
    """Fingerprints of what else the weights have learnt from."""
    left_out: list[str] = field(default_factory=list)
    """Those of `train` that the split holds out, and that are neither trained on nor scored, being known already."""
    signatures: dict[str, list[float]] = field(default_factory=dict)
    """By fingerprint. One is empty if the item has none."""
    is_complete: bool = True
    """False if the weights may have learnt from anything else too, as those of another tool."""

    def renamed(self, prints: dict[str, str]) -> "Record":
        """With the names that its items have among these fingerprints by name."""
        known = self.train | self.held_out
        new_names = {x: name for name, x in prints.items() if x and name not in known}
        names = {name: name if name in prints else new_names.pop(x, name) for name, x in known.items()}
        train, held_out = ({names[name]: x for name, x in part.items()} for part in (self.train, self.held_out))
        return replace(self, train=train, held_out=held_out, left_out=[names[name] for name in self.left_out])

    @property
    def learnt(self) -> set[str]:
        return {*self.train.values(), *self.earlier} - {""}


UNKNOWN = Record("", [], is_complete=False)
"""That of weights which do not say what they have learnt from."""


@dataclass
class Split(Generic[Item]):
    train: list[Item]
    held_out: list[Item]
    is_held_out: bool
    """False if what there is to score may have been trained on."""
    note: dict[str, Any]
    """The `Record` for the next checkpoint."""


def one_by_one(work: Callable[[str], Any], names: Sequence[str], title: str) -> dict[str, Any]:
    return {name: work(name) for name in names}


class Splitter(Generic[Item]):
    """Sets today's split of the data beside what earlier training knows of it."""

    def __init__(
        self,
        train: list[Item],
        held_out: list[Item],
        describe: Callable[[Item], tuple[str, Sequence[Path]]],
        signature: Callable[[Item], list[float]],
        today: Record,
        past: Sequence[Record],
        noun: str,
        same_if: Literal["content", "name", "id"] = "content",
        map_names: Map = one_by_one,
    ) -> None:
        """
        Args:
            describe: gives an item's name and files.
            signature: is asked only about items that `past` does not know.
            today: has the present `data` and `rule`.
            past: of the checkpoint in use, or of those that a new run takes weights from.
            noun: what messages call the items.
            same_if: what makes an item of other data a known one, besides its content: its whole name, as for a
                scene's photo; or the last part of that in another kind of file, as for a mesh and its samples.
            map_names: does the work of reading the items' files.
        """
        self.train = train
        self.held_out = held_out
        self.today = today
        self.noun = noun
        self._name = lambda item: describe(item)[0]
        self._items = {self._name(item): item for item in [*train, *held_out]}
        self._files = {name: describe(item)[1] for name, item in self._items.items()}
        self._map = map_names
        self._prints: dict[str, str] = map_names(lambda x: fingerprint(self._files[x]), list(self._files), "Listing")
        self._signature = signature
        self._same_if = same_if
        self._signatures = {x: numbers for record in past for x, numbers in record.signatures.items()}
        self.past = [record.renamed(self._prints) for record in past]
        self.own = self.past[0] if past and self._is_same_data(self.past[0]) else None
        """The record of this very data, if there is one."""

    def gone(self, record: Record) -> list[str]:
        """The items that were trained on, and are now missing or changed."""
        return [
            name for name, x in record.train.items() if name not in self._prints or x not in ("", self._prints[name])
        ]

    def for_training(self, drawn: bool, quiet: bool = False) -> Split[Item]:
        """`drawn` says that the split is ours and not the data's, so that it shifts when the data changes."""
        train, held_out = self._remembered(drawn, quiet, training=True) or (self.train, self.held_out)
        self._sign(list(self._items))
        now = Record(self.today.data, self.today.rule, self._by_name(train), signatures=self._signatures)
        now.is_complete = all(record.is_complete for record in self.past)
        candidates = self._by_name(held_out)
        held_out, are_unseen = self._unseen(held_out, [now, *self.past])
        kept = self._by_name(held_out) if are_unseen else {}
        is_held_out = are_unseen and self._is_certain(held_out)
        now.left_out = [name for name in candidates if name not in kept and name not in now.train]
        now.train |= {name: candidates[name] for name in now.left_out}
        gone = {name: x for name, x in self.own.held_out.items() if name not in self._items} if self.own else {}
        now.held_out = kept | gone
        now.earlier = sorted({x for record in self.past for x in record.learnt} - set(now.train.values()))
        return Split(train, held_out, is_held_out, vars(now))

    def for_scoring(self, drawn: bool, partly: bool = False) -> Split[Item]:
        """If the data is given only `partly`, what is missing from it says nothing."""
        _, held_out = self._remembered(drawn, quiet=partly) or (self.train, self.held_out)
        if any(record.signatures for record in self.past):
            self._sign(list(map(self._name, held_out)))
        held_out, are_unseen = self._unseen(
            held_out, self.past or [Record(self.today.data, [], self._by_name(self.train))]
        )
        return Split([], held_out, are_unseen and self._is_certain(held_out), {})

    def _by_name(self, items: list[Item]) -> dict[str, str]:
        return {name: self._prints[name] for name in map(self._name, items)}

    def _sign(self, names: list[str]) -> None:
        new = [name for name in names if self._prints[name] and self._prints[name] not in self._signatures]
        found = self._map(lambda name: [round(x, 6) for x in self._signature(self._items[name])], new, "Measuring")
        self._signatures |= {self._prints[name]: numbers for name, numbers in found.items()}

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
            log.info(f"The {self.noun} differ from those of the checkpoint ({'; '.join(told)}).")
        chosen = self._items.keys() & {*own.held_out, *own.left_out}
        if not drawn or not (chosen or training) or chosen == set(map(self._name, self.held_out)):
            return None
        train = [item for item in self.train + self.held_out if self._name(item) not in chosen]
        # In the order of training, which decides the batches and DeepSDF's codes.
        places = {name: place for place, name in enumerate(own.train)}
        train.sort(key=lambda item: places.get(self._name(item), len(places)))
        return train, [self._items[name] for name in sorted(chosen, key=_place_in(own.held_out))]

    def _unseen(self, items: list[Item], past: Sequence[Record]) -> tuple[list[Item], bool]:
        """Those that were not trained on. If there are none: all, and False."""
        names = [self._name(item) for item in items]
        seen = {name for record in past for name in (*self._seen(names, record), *self._converted(names, record))}
        unseen = [item for item in items if self._name(item) not in seen]
        if seen and unseen:
            log.info(
                f"{len(seen)} held-out {self.noun} are also trained on, and are not scored: {some(sorted(seen), 3)}."
            )
        elif seen:
            log.info(
                f"All {len(seen)} held-out {self.noun} are also trained on ({some(sorted(seen), 3)}), so these scores "
                f"are not of unseen {self.noun}."
            )
        return unseen or items, bool(unseen) or not items

    def _is_certain(self, unseen: list[Item]) -> bool:
        """Whether the records can tell that these were not trained on."""
        if unseen and not all(record.is_complete for record in self.past):
            log.info(f"The weights do not say which {self.noun} they learnt from, so none is known to be held out.")
            return False
        for record in self.past:
            if not self._is_same_data(record) and (alike := self._namesakes(list(map(self._name, unseen)), record)):
                log.info(f"{some(alike, 3)} may be converted copies of the trained {self.noun} of those names.")
                return False
        return True

    def _namesakes(self, names: list[str], record: Record) -> list[str]:
        """Those that are named like a trained item, and that their signatures do not clearly tell from it."""
        by_stem = {_stem(name): record.signatures.get(x) for name, x in record.train.items()}
        alike = []
        for name in (name for name in names if name not in record.held_out and _stem(name) in by_stem):
            mine = self._signatures.get(self._prints[name])
            theirs = by_stem[_stem(name)]
            if theirs is None or (mine and theirs and np.abs(np.subtract(mine, theirs)).max() < ALIKE):
                alike.append(name)
        return alike

    def _seen(self, names: list[str], record: Record) -> list[str]:
        by_name = self._same_if == "name" or self._is_same_data(record)
        by_print = dict.fromkeys(record.earlier, "") | {x: name for name, x in record.train.items()}
        by_id = {name.rpartition("/")[2]: x for name, x in record.train.items()}
        seen = []
        for name in names:
            mine = self._prints[name]
            if (by_name and name in record.train) or (mine and mine in by_print and self._alike(name, by_print[mine])):
                seen.append(name)
            elif self._same_if == "id" and name not in record.held_out:
                theirs = by_id.get(name.rpartition("/")[2], mine)
                if theirs.partition(":")[0] != mine.partition(":")[0] and not (by_name and theirs):
                    seen.append(name)
        return seen

    def _converted(self, names: list[str], record: Record) -> list[str]:
        """Those that have a trained item's signature. What a run has held out stays so."""
        from scipy.spatial import cKDTree

        trained = [numbers for x in record.learnt if (numbers := record.signatures.get(x))]
        if not trained:
            return []
        tree = cKDTree(trained)
        converted = []
        kept = set(self.own.held_out.values() if self.own else ())
        for name in names:
            if (mine := self._prints[name]) in kept or not (numbers := self._signatures.get(mine)):
                continue
            if tree.query(numbers, p=np.inf)[0] < SAME:
                converted.append(name)
        return converted

    def _alike(self, name: str, other: str) -> bool:
        """Two items with one fingerprint are compared whole, if both are at hand."""
        if other == name or self._prints.get(other) != self._prints[name]:
            return True
        pairs = zip(self._files[name], self._files[other], strict=False)
        return all(filecmp.cmp(a, b, shallow=False) for a, b in pairs if a.is_file() and b.is_file())


def moments_of(points: np.ndarray, weights: np.ndarray | None = None) -> list[float]:
    """A signature of [N, 3] points that no order, shift, turn or unit changes. A mirror image has another."""
    points = points.astype(float) - np.average(points, axis=0, weights=weights)
    variances, axes = np.linalg.eigh(np.cov(points.T, aweights=weights, bias=True))
    points = points @ axes * np.linalg.det(axes) / np.sqrt(variances.sum() or 1)
    spreads = np.sqrt(np.average(points * points, axis=0, weights=weights))
    skews = np.average(points * points * points, axis=0, weights=weights)
    radii = np.linalg.norm(points, axis=1)
    mean, fourth = (np.average(x, weights=weights) for x in (radii, np.square(radii * radii)))
    return list(map(float, (*spreads[:2], mean, fourth**0.25, np.sign(skews.prod()) * np.abs(skews).min())))


def _stem(name: str) -> str:
    return PurePosixPath(name.removeprefix("val_data:")).stem.casefold()


def _place_in(names: dict[str, str]) -> Callable[[str], tuple[int, str]]:
    places = {name: place for place, name in enumerate(names)}
    return lambda name: (places.get(name, len(places)), name)
