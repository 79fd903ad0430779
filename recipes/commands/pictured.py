"""Which of the scored items a report pictures."""

import heapq
from collections.abc import Iterable

NUM_WORST = 4


class Pictured:
    """The worst few, and some that are the same in every run, so that runs can be set side by side."""

    def __init__(self, always: Iterable[str]) -> None:
        self._always = set(always)
        self._highest_errors: list[float] = []

    def wants(self, name: str, error: float) -> bool:
        """Whether to draw an item that has just been scored. One that ends among the worst is so when it is seen."""
        is_among_worst = len(self._highest_errors) < NUM_WORST or error > self._highest_errors[-1]
        self._highest_errors = heapq.nlargest(NUM_WORST, [*self._highest_errors, error])
        return is_among_worst or name in self._always

    def among(self, worst_first: Iterable[str]) -> list[str]:
        """Those to show, given the names of all processes' items."""
        return [name for place, name in enumerate(worst_first) if place < NUM_WORST or name in self._always]
