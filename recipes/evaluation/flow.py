"""The published scores of a flow, beside those of no flow and of one rigid motion; and a picture of it."""

# Axes: N source points.

import numpy as np

from common.report.pictures import new_figure, rasterize
from recipes.models.flow.motions import MOVING
from recipes.models.flow.neighbours import thin
from recipes.models.flow.pair import Pair
from recipes.models.flow.rigid import icp_flow


def flow_scores(pair: Pair, flow: np.ndarray) -> dict[str, float]:
    """Gu et al.'s six scores of an [N, 3] flow, the last two only with a camera; and the EPE of what moves or not."""
    flow = flow if pair.valid is None else flow[pair.valid]
    pair = pair.labelled
    assert pair.flow is not None
    error = np.linalg.norm(flow - pair.flow, axis=1)
    relative = error / (np.linalg.norm(pair.flow, axis=1) + 1e-4)
    scores = {
        "epe3d": error,
        "acc3ds": (error < 0.05) | (relative < 0.05),
        "acc3dr": (error < 0.1) | (relative < 0.1),
        "outliers3d": (error > 0.3) | (relative > 0.1),
    }
    if pair.camera:
        start, end, true_end = (_project(pair.source + step, pair.camera) for step in (0, flow, pair.flow))
        pixels = np.linalg.norm(end - true_end, axis=1)
        scores |= {
            "epe2d": pixels,
            "acc2d": (pixels < 3) | (pixels / (np.linalg.norm(true_end - start, axis=1) + 1e-5) < 0.05),
        }
    if (moving := moving_points(pair)).any():
        scores["epe3d_moving"] = error[moving]
    if not moving.all():
        scores["epe3d_still"] = error[~moving]
    return {name: float(values.mean(dtype=float)) for name, values in scores.items()}


def beside_baselines(pair: Pair, flow: np.ndarray) -> tuple[dict[str, float], np.ndarray]:
    """Each score, then the same of `_icp` and of `_zero` flow, if there are labels; and the flow of ICP."""
    rigid = icp_flow(pair.source, pair.target)
    if pair.flow is None:
        return {}, rigid
    scores = {suffix: flow_scores(pair, x) for suffix, x in (("", flow), ("_icp", rigid), ("_zero", 0 * flow))}
    return {name + suffix: scores[suffix][name] for name in scores[""] for suffix in scores}, rigid


def moving_points(pair: Pair) -> np.ndarray:
    """[N] flags: the data's own, or else of the points whose true flow is not the rigid motion that most have."""
    if pair.moving is not None or pair.flow is None:
        return np.zeros(len(pair.source), bool) if pair.moving is None else pair.moving
    start = pair.source.astype(float)
    end = (pair.source + pair.flow).astype(float)
    weights = np.ones(len(pair.source))
    for _ in range(20):  # Reweighted least squares, towards the least sum of distances.
        a, b = (x - np.average(x, axis=0, weights=weights) for x in (start, end))
        gaps = np.linalg.norm(a @ _nearest_rotation((b.T * weights) @ a).T - b, axis=1)
        weights = 1 / gaps.clip(min=MOVING / 10)
    return gaps > MOVING


def _nearest_rotation(matrix: np.ndarray) -> np.ndarray:
    left, _, right = np.linalg.svd(matrix)
    return left * [1, 1, np.linalg.det(left @ right)] @ right


def _project(points: np.ndarray, camera: tuple[float, ...]) -> np.ndarray:
    x, y, z = points.T.astype(float)
    f, cx, cy, tx, ty, tz = camera
    return np.stack([-f * x + cx * z + tx, -f * y + cy * z + ty], axis=1) / (z + tz)[:, None]


def picture_from_above(pair: Pair, flow: np.ndarray, rigid: np.ndarray) -> np.ndarray:
    """What moves apart from the [N, 3] `rigid` flow, with arrows; and beside it the error, if there are labels."""
    own = flow - rigid
    panels = {"motion apart from the sensor's (m)": own} | (
        {}
        if pair.flow is None
        else {"error (m)": (flow - pair.flow) * (1 if pair.valid is None else pair.valid[:, None])}
    )
    figure = new_figure(5.2 * len(panels), 5)
    across = -pair.source[:, 0]
    ahead = pair.source[:, 2]
    low, high = np.percentile([across, ahead], [2, 98], axis=1)
    middle = (low + high) / 2
    half = 0.55 * max((high - low).max(), 1e-3)
    for index, (title, vectors) in enumerate(panels.items()):
        axes = figure.add_subplot(1, len(panels), index + 1)
        lengths = np.linalg.norm(vectors, axis=1)
        order = lengths.argsort()
        axes.scatter(across, ahead, s=0.6, c="#c3c8d0", linewidths=0)
        shown = order[lengths[order] > MOVING]
        dots = axes.scatter(
            across[shown], ahead[shown], s=2.5, c=lengths[shown], cmap="plasma_r", vmin=0, vmax=1, linewidths=0
        )
        axes.set(title=title, aspect="equal", xlim=middle[0] + [-half, half], ylim=middle[1] + [-half, half])
        figure.colorbar(dots, shrink=0.7, extend="max")
        if index == 0 and len(fast := np.flatnonzero(lengths > 3 * MOVING)):
            fast = fast[np.unique(thin(pair.source[fast] * [1, 0, 1], half / 10)[1], return_index=True)[1]]
            axes.quiver(
                across[fast],
                ahead[fast],
                -own[fast, 0],
                own[fast, 2],
                angles="xy",
                scale_units="xy",
                scale=8 / half,
                width=0.003,
            )
    return rasterize(figure)
