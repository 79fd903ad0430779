"""Telling when a loss blew up, which can be long before it stops being a finite number."""

from dataclasses import dataclass

BLOWN, HOPELESS = 10, 1000
"""Multiples of the level that the loss has held."""
SMOOTHING = 0.02


@dataclass
class LossWatch:
    level: float = 0.0
    """A moving mean of the loss's size, over the steps at which it was sound."""
    sound_step: int = 0
    """The last of those. It tells of the weights before its own update."""
    step: int = 0
    excess: float = 0.0
    """The last loss, over `level`."""

    def update(self, step: int, loss: float) -> None:
        self.level = self.level or abs(loss)
        self.step = step
        self.excess = loss / (self.level or 1)
        if self.excess <= BLOWN:
            self.sound_step = step
            self.level += SMOOTHING * (min(abs(loss), 2 * self.level) - self.level)

    @property
    def stays_blown(self) -> bool:
        """One hard batch is not that, unless its loss is beyond all reason."""
        return self.step - self.sound_step > 2 or self.excess > HOPELESS**2

    def good_checkpoint(self, steps: list[int], failing: bool = False) -> int | None:
        """The newest of these from before the loss blew up. If the step after the last is `failing`, that counts."""
        unsound = failing or self.sound_step < self.step
        return max((step for step in steps if step < self.sound_step or not unsound), default=None)
