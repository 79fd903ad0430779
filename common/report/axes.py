"""The axes of the pages' plots."""

import numpy as np

PLOT_X, PLOT_Y = (60, 330), (185, 10)
"""Where a curve's lowest and highest values lie in the drawing of `parts.html`."""


def axis(values: np.ndarray, of_steps: bool) -> tuple[np.ndarray, list[tuple[float, str]]]:
    """The places of [N] values in a plot, and the place and label of each tick. A wide range is logarithmic."""
    from matplotlib.ticker import LogLocator, MaxNLocator

    values = np.nan_to_num(values, posinf=0, neginf=0)
    low, high = values.min(), values.max()
    if logarithmic := not of_steps and 0 < 20 * low < high:
        found = LogLocator(subs=(1, 3) if high < 1000 * low else (1,), numticks=9).tick_values(low, high)
    else:
        is_flat = high - low <= 1e-9 * abs(high)  # The means of a constant differ by rounding.
        margin = (0.1 * abs(high) or 1) if is_flat else 0.03 * (high - low)
        low, high = low - margin, high + margin
        found = MaxNLocator(4, integer=of_steps).tick_values(low, high)
    ticks = [tick for tick in found if low <= tick <= high]
    scaled = np.array([low, high, *ticks, *values])
    scaled = np.log(scaled) if logarithmic else scaled
    placed = np.interp(scaled[2:], scaled[:2], PLOT_X if of_steps else PLOT_Y).round(1)
    return placed[len(ticks) :], [(float(place), f"{tick:.6g}") for place, tick in zip(placed, ticks, strict=False)]
