"""In words: which of two settings is better, and whether that is more than noise."""

from common.compare.comparison import Comparison
from common.compare.groups import Group
from common.compare.statistics import Difference
from common.metrics import higher_is_better


def verdicts(comparison: Comparison) -> list[str]:
    """A sentence for each group beside the first, and each score that is shown."""
    first, *others = comparison.groups
    sentences = []
    for group in others:
        for name in comparison.shown:
            cells = comparison.cells[name]
            if group in cells and (found := cells[group].difference):
                has_seeds = min(cells[group].num_runs, cells[first].num_runs) > 1
                sentences.append(f"{name}: {_winner(name, group, first, found.mean)} {_certainty(found, has_seeds)}")
    return sentences


def _winner(score: str, group: Group, first: Group, gap: float) -> str:
    if not abs(gap) > 0:
        return f"{group.name} and {first.name} {'are equal' if gap == 0 else 'cannot be compared'}."
    direction = higher_is_better(score)
    ahead, behind = (group, first) if (gap > 0) == (direction is not False) else (first, group)
    return f"{ahead.name} is {'higher' if direction is None else 'better'} than {behind.name}, by {abs(gap):.3g}."


def _certainty(found: Difference, has_seeds: bool) -> str:
    if not abs(found.mean) > 0:
        return ""
    if found.margin is None:
        return "There is no interval, so that may be noise."
    if abs(found.mean) <= found.margin:
        return f"That is within the noise of ±{found.margin:.2g}."
    if not has_seeds:
        return "That is more than the items' noise, but one seed cannot rule out luck in training."
    return f"That is more than the noise of ±{found.margin:.2g}."
