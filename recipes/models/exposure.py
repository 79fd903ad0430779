"""Each photo's exposure and white balance, so that a model need not explain them with fog in front of its camera."""

# Axes: V views, R pixels.

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

CLIPPED = 0.98
"""A brighter value in a photo says only that there was at least so much light."""
MEMORY = 2000
"""A view's fit rests on about this many of its latest pixels, or on all that one step had."""
PRIOR_PIXELS = 20
OFFSET_COST = 0.02
MOST_GAIN = 8.0
SAME_GAIN, SAME_OFFSET = 0.02, 0.01
"""So much of each is left to the model, which thus learns what depends on the viewpoint, for new views too."""
UNEVEN = 0.08
"""If the gains spread by more, none is: the model could only learn those remainders by heart."""


class Exposures:
    """A gain and an offset for each view and channel. The model shows the scene as an average photo would.

    They are fitted by least squares between renders and photos, and so need no learning rate. Register it for
    checkpointing. Views are known by name, since photos may be added or deleted while a run is stopped.
    """

    def __init__(self, names: Sequence[str], device: torch.device | str) -> None:
        self.names = list(names)
        self.sums = torch.zeros(len(names), 5, 3, device=device)
        self._solve()

    def measure(self, views: Tensor, colors: Tensor, rgba: Tensor, mask: Tensor) -> Tensor:
        """[V, 5, 3] sums to `update` with, from the model's own [R, 3] colours and the [R, 4] pixels of [R] views."""
        x = colors.detach().float()
        y = rgba[:, :3]
        weights = ((mask > 0) & (rgba[:, 3] == 1))[:, None] & (y < CLIPPED)
        terms = torch.stack([torch.ones_like(x), x, y, x * x, x * y], dim=1) * weights[:, None]
        return torch.zeros_like(self.sums).index_add_(0, views, terms)

    def measure_image(self, view: int, colors: Tensor, rgba: Tensor, mask: Tensor) -> Tensor:
        """The same from a few thousand pixels of one view's [3, H, W], [4, H, W] and [1, H, W] images."""
        stride = 1 + round((mask.numel() / (2 * MEMORY)) ** 0.5)
        colors, rgba, mask = (x[:, ::stride, ::stride].flatten(1).T for x in (colors.detach(), rgba, mask))
        return self.measure(torch.full((len(colors),), view, device=colors.device), colors, rgba, mask[:, 0])

    def update(self, sums: Tensor) -> None:
        """With the total of `measure` over a whole batch."""
        self.sums = self.sums * torch.exp(-sums[:, :1] / MEMORY) + sums
        self._solve()

    @staticmethod
    def clipped_like(colors: Tensor, photo: Tensor) -> Tensor:
        """Where the photo is clipped, any more light than it shows counts as just as much."""
        return colors - (colors - photo).relu() * (photo >= CLIPPED)

    def state_dict(self) -> dict[str, Any]:
        return {"names": self.names, "sums": self.sums}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        stored = dict(zip(state["names"], state["sums"], strict=True))
        new = torch.zeros(5, 3)
        self.sums = torch.stack([stored.get(name, new) for name in self.names]).to(self.sums.device)
        self._solve()

    def _solve(self) -> None:
        count, x, y, xx, xy = self.sums.unbind(1)
        count = count * (1 + OFFSET_COST) + PRIOR_PIXELS
        xx = xx + PRIOR_PIXELS / 4
        xy = xy + PRIOR_PIXELS / 4
        gains = ((xy - x * y / count) / (xx - x * x / count)).clamp(1 / MOST_GAIN, MOST_GAIN)
        offsets = (y - gains * x) / count
        gains = gains / gains.log().mean(dim=0).exp()
        offsets = offsets - gains * (offsets / gains).mean(dim=0)
        even = gains.log().square().mean() < UNEVEN**2
        self.offsets = torch.where(even, F.softshrink(offsets, SAME_OFFSET), offsets)
        """[V, 3]"""
        gains = (gains + (offsets - self.offsets) * x / xx).clamp(min=1 / MOST_GAIN)
        self.gains = torch.where(even, F.softshrink(gains.log(), SAME_GAIN).exp(), gains)
        """[V, 3]"""
