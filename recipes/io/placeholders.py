"""Rows of a cloud that are no points: what a scanner writes for a beam without a return."""

import numpy as np

SAMPLE = 1024


def placeholders(points: np.ndarray) -> np.ndarray:
    """[N] flags of those among [N, 3] points.

    They are rows of zeros, if those pile up or lie well outside the rest; and any other row that makes up a tenth of
    the cloud or is repeated well outside it, as -9999 or zeros moved by a pose. A corner at the origin is neither.
    """
    flags = np.zeros(len(points), bool)
    if len(points) <= 8:
        return flags
    sample = points[np.random.default_rng(0).integers(len(points), size=SAMPLE)] if len(points) > SAMPLE else points
    sample = sample[np.isfinite(sample).all(axis=1)].astype(float)
    # Too few to pile up stand out only by lying outside all the rest, and so outside the sample.
    low = sample.min(axis=0, initial=np.inf)
    high = sample.max(axis=0, initial=-np.inf)
    values, counts = np.unique(sample, axis=0, return_counts=True)
    frequent = values[np.argsort(-counts)[: min(2, (counts > 2).sum())]]
    # A sample misses a rare one, but that has one number three times.
    alike = points[(points[:, 0] == points[:, 1]) & (points[:, 0] == points[:, 2]) & np.isfinite(points[:, 0])]
    rare = np.sort(alike, axis=0)[[0, -1] if len(alike) else []]
    suspects = np.unique(np.vstack([frequent, rare]), axis=0)
    for value in (np.zeros(3), *sorted(suspects[suspects.any(axis=1)], key=lambda x: -np.abs(x).max())):
        rows = np.flatnonzero(points[:, 0] == value[0])
        rows = rows[(points[rows] == value).all(axis=1)]
        if len(rows) <= 4 and ((low < value) & (value < high)).all():
            continue
        if len(rows) > value.any() and _stand_out(value, len(rows), np.compress(~flags, points.T, axis=1), len(points)):
            flags[rows] = True
    return flags


def _stand_out(value: np.ndarray, count: int, columns: np.ndarray, total: int) -> bool:
    """`columns` are the points as [3, N], since NumPy is slow over short rows."""
    is_other = (columns != value[:, None]).any(axis=0) & np.isfinite(columns).all(axis=0)
    others = np.compress(is_other, columns, axis=1).astype(float, copy=False)
    if not is_other.any():
        return not value.any()
    low, high = others.min(axis=1), others.max(axis=1)
    if is_other.sum() >= 16 and np.linalg.norm(value - value.clip(low, high)) > np.linalg.norm(high - low) / 4 > 0:
        return True
    # The corners of a triangle soup are all repeated, so the count is set against that of the nearest point.
    nearest = others[:, [np.square(others - value[:, None]).sum(axis=0).argmin()]]
    return count > 4 * (others == nearest).all(axis=0).sum() and (not value.any() or count >= max(16, total / 10))
