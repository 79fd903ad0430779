"""Argoverse 2's scores: three-way EPE (Chodosh et al. 2024) and bucket-normalised EPE (Khatri et al. 2024).

Both pool the points of all pairs and leave out the ground. So each pair gives a tally, and tallies are added.
"""

# Axes: N source points, R rows of a tally.

import numpy as np

from recipes.models.flow.motions import flow_of, rigid_fit
from recipes.models.flow.pair import Pair

THREE_WAYS = ("background_static", "foreground_static", "foreground_dynamic")
THREE_WAY_RANGE, BUCKETED_RANGE = 50.0, 35.0
"""Half the side of the square around the vehicle in which points count."""
GROUPS = {
    "background": (0,),
    "car": (19,),
    "other_vehicles": (2, 6, 7, 11, 18, 20, 25, 26, 27),
    "pedestrian": (16, 17, 23, 28),
    "wheeled_vru": (3, 4, 14, 15, 29, 30),
}
"""Argoverse 2's classes by number. Signs, cones and animals are in no group."""
SPEEDS = np.linspace(0, 2, 51)
"""Where the buckets begin, in metres a sweep. The first is of what stands still."""
SUFFIXES = ("", "_icp", "_zero")


def tally(pair: Pair, flow: np.ndarray, rigid: np.ndarray) -> np.ndarray | None:
    """[R, 5] for the three ways and then each group's buckets; None if the labels have no classes.

    The columns are the number of points, and the sums of their speeds and of the errors of `flow`, `rigid` and no flow.
    """
    if pair.valid is not None:
        flow = flow[pair.valid]
        rigid = rigid[pair.valid]
        pair = pair.labelled
    if pair.flow is None or pair.moving is None or pair.classes is None or pair.ground is None:
        return None
    background = pair.classes == 0
    ego_motion = pair.ego_motion
    if ego_motion is None:  # The background's labels are the sensor's motion.
        if background.sum() < 3:
            return None
        ego_motion = rigid_fit(pair.source[background], (pair.source + pair.flow)[background])
    speeds = np.linalg.norm(pair.flow - flow_of(pair.source, ego_motion), axis=1)
    columns = np.ones_like(speeds), speeds, *(np.linalg.norm(x - pair.flow, axis=1) for x in (flow, rigid, 0))
    ranges = np.where(pair.ground, np.inf, np.abs(pair.source[:, ::2]).max(axis=1))

    def sums(rows: np.ndarray, mask: np.ndarray, count: int) -> np.ndarray:
        return np.stack([np.bincount(rows[mask], x[mask], count) for x in columns], axis=1)

    ways = np.where(background, 0, 1 + pair.moving)
    parts = [sums(ways, (ranges <= THREE_WAY_RANGE) & ~(background & pair.moving), len(THREE_WAYS))]
    buckets = np.searchsorted(SPEEDS, speeds, side="right") - 1
    parts += [sums(buckets, (ranges < BUCKETED_RANGE) & np.isin(pair.classes, x), len(SPEEDS)) for x in GROUPS.values()]
    return np.vstack(parts)


def scores(tallies: list[np.ndarray]) -> dict[str, float]:
    """Those that the tallies have points for."""
    if not tallies:
        return {}
    ways, buckets = np.split(np.sum(tallies, axis=0), [len(THREE_WAYS)])
    static = []
    dynamic = {}
    for group, rows in zip(GROUPS, np.split(buckets, len(GROUPS)), strict=True):
        static += [rows[0, 2:] / rows[0, 0]] if rows[0, 0] else []
        if len(rows := rows[1:][rows[1:, 0] > 0]):
            dynamic[group] = (rows[:, 2:] / rows[:, 1:2]).mean(axis=0)
    parts = {way: row[2:] / row[0] for way, row in zip(THREE_WAYS, ways, strict=True) if row[0]}
    averaged = {
        "threeway_epe": [*parts.values()] if len(parts) == len(THREE_WAYS) else [],
        **{f"threeway_{way}": [errors] for way, errors in parts.items()},
        "bucketed_static": static,
        "bucketed_dynamic": [*dynamic.values()],
        **{f"bucketed_{group}": [errors] for group, errors in dynamic.items()},
    }
    return {
        name + suffix: float(value)
        for name, members in averaged.items()
        if members
        for suffix, value in zip(SUFFIXES, np.mean(members, axis=0), strict=True)
    }
