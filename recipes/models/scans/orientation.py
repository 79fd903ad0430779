"""Which side of a scan's patches is the front."""

from typing import TYPE_CHECKING

import numpy as np

from recipes.models.scans.patches import FLAT, SIZE, Patches
from recipes.models.scans.thinning import nearest

if TYPE_CHECKING:
    from scipy.sparse import coo_array

NUM_LINKS = 12
MAX_HIDDEN = 0.4
"""A sensor cannot have stood where more than this share of the scan lies before or behind other parts of it."""
MIN_FALLOFF = 0.6
"""If spacing correlates with range as closely as this, the scan itself shows that its sensor stood there."""
ONE_SIDED = 0.3
"""The length of the mean normal from which a piece is open."""
FAR = 100
"""An origin that is farther from the unit sphere is a map's, and not a sensor's."""


def oriented(
    patches: Patches, given: np.ndarray | None, named: np.ndarray | None, origin: np.ndarray
) -> tuple[np.ndarray, bool]:
    """[N, 3] normals of the points, and whether they face a sensor.

    A file may have `given` normals and `named` sensors.

    Most scanners' files have their sensor at the origin without a word. Some formats name it there though they do
    not know. So the origin counts only if the density bears it out, or if a named one sees a scan's one side.
    """
    sensors = np.tile(origin, (len(patches.places), 1)) if named is None else named[: len(patches.places)]
    rays = patches.places - sensors
    ranges = np.linalg.norm(rays, axis=1).clip(min=1e-12)
    is_placed = np.abs(sensors - origin).max() > 1e-6
    is_possible = is_placed or ranges.min() < FAR
    is_possible = is_possible and _hidden_share(patches, sensors, rays / ranges[:, None]) < MAX_HIDDEN
    if is_possible and (is_placed or _correlation(np.log(ranges), np.log(patches.least_radii)) > MIN_FALLOFF):
        normals = patches.normals[patches.patch_of] if given is None else given
        return np.where((normals * rays[patches.patch_of]).sum(axis=1, keepdims=True) > 0, -normals, normals), True
    if given is not None:
        return given, False
    normals, pieces = consistent(patches)
    normals = _mended(patches, outward(patches, normals, pieces))
    if faces_sensor := is_possible and named is not None and is_one_sided(patches, normals):
        normals *= np.where(np.bincount(pieces, (normals * rays).sum(axis=1) / ranges) > 0, -1, 1)[pieces, None]
    return normals[patches.patch_of], faces_sensor


def is_one_sided(patches: Patches, normals: np.ndarray) -> bool:
    areas = patches.least_radii.clip(max=np.quantile(patches.least_radii, 0.9)) ** 2
    return bool(np.linalg.norm(np.average(normals[: len(areas)], axis=0, weights=areas)) > ONE_SIDED)


def _mended(patches: Patches, normals: np.ndarray) -> np.ndarray:
    """A patch on a sharp edge or corner is no plane. It takes the normal of those around it, if they have one."""
    rows = np.flatnonzero(patches.doubt > FLAT)
    others = nearest(patches.places, patches.places[rows], range(2, SIZE + 2))[1]
    trust = _trust(patches)[others, None]
    means = (normals[others] * trust).sum(axis=1) / trust.sum(axis=1)
    lengths = np.linalg.norm(means, axis=1, keepdims=True)
    normals[rows] = np.where(lengths > 0.5, means / lengths.clip(min=0.5), normals[rows])
    return normals


def _trust(patches: Patches) -> np.ndarray:
    return (1 - patches.doubt).clip(min=0.05) ** 2


def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    """Next to 0 if either hardly varies."""
    return float(np.cov(a, b)[0, 1] / (max(a.std(), 0.2) * max(b.std(), 0.2)))


def _hidden_share(patches: Patches, sensors: np.ndarray, directions: np.ndarray) -> float:
    """Of the patches, those that their sensor would see in much the same direction as another surface."""
    from scipy.spatial import cKDTree

    sky = directions + 10 * (sensors - sensors[0]) / np.median(patches.radii)  # Each sensor has a sky of its own.
    beside = cKDTree(sky, balanced_tree=False).query(sky[probes := slice(2000)], min(6, len(sky)))[1]
    heights = ((patches.places[beside] - patches.places[probes, None]) * patches.normals[probes, None]).sum(axis=2)
    apart = np.abs(heights) > (patches.least_radii + 3 * patches.thickness)[probes, None]
    return float(apart.any(axis=1).mean())


def consistent(patches: Patches) -> tuple[np.ndarray, np.ndarray]:
    """[P, 3] normals that agree with their neighbours', and [P] numbers of the pieces.

    Groups of patches merge along their strongest links, and the links of a group add up (Jakob et al. 2019).
    """
    from scipy.sparse import coo_array, csgraph

    links = _links(patches)
    signs = np.ones(len(patches.places))
    groups = np.arange(len(patches.places))
    while links.nnz:
        rows = (links + links.T).tocsr()
        count = links.shape[0]
        linked = np.flatnonzero(np.diff(rows.indptr))
        if not len(linked):
            break
        strength = np.abs(rows.data)
        best = np.maximum.reduceat(strength, rows.indptr[linked])
        entries = np.flatnonzero(strength == np.repeat(best, np.diff(rows.indptr)[linked]))
        entries = entries[np.searchsorted(entries, rows.indptr[linked])]
        # Each group is two nodes, one for each way round. A link joins those that agree.
        others = 2 * rows.indices[entries] + (rows.data[entries] < 0)
        ends = np.append(2 * linked, 2 * linked + 1), np.append(others, others ^ 1)
        graph = coo_array((np.ones(len(ends[0]), bool), ends), shape=(2 * count,) * 2)
        ways = csgraph.connected_components(graph, directed=False)[1].reshape(-1, 2)
        flips = np.where(ways[:, 0] > ways[:, 1], -1, 1)
        merged = np.unique(ways.min(axis=1), return_inverse=True)[1]
        signs = signs * flips[groups]
        groups = merged[groups]
        outer = merged[links.row] != merged[links.col]
        a, b = links.row[outer], links.col[outer]
        links = coo_array((links.data[outer] * flips[a] * flips[b], (merged[a], merged[b])), (merged.max() + 1,) * 2)
        links = links.tocsr().tocoo()
    return patches.normals * signs[:, None], groups


def _links(patches: Patches) -> "coo_array":
    """Positive where two normals agree: where each is the other's mirror image, as on a sphere or a thin wall."""
    from scipy.sparse import coo_array

    places = patches.places.astype(np.float32)
    normals = patches.normals.astype(np.float32)
    gaps, others = nearest(patches.places, patches.places, range(2, NUM_LINKS + 2))
    lengths = np.hypot(gaps, 2 * patches.thickness[:, None]).astype(np.float32).clip(min=1e-12)
    steps = (places[others] - places[:, None]) / lengths[..., None]
    theirs = normals[others]
    mirrored = np.einsum("pd,pkd->pk", normals, theirs)
    mirrored -= 2 * np.einsum("pd,pkd->pk", normals, steps) * np.einsum("pkd,pkd->pk", theirs, steps)
    trust = _trust(patches)
    weights = mirrored**3 * trust[:, None] * trust[others] / (1 + (gaps / patches.radii[others]) ** 4)
    ends = np.arange(len(places)).repeat(others.shape[1]), others.ravel()
    return coo_array((weights.ravel(), ends), shape=(len(places),) * 2)


def outward(patches: Patches, normals: np.ndarray, pieces: np.ndarray) -> np.ndarray:
    """Each piece is turned as a whole. A closed one faces out. Open ones face as the largest does: up, or else out."""
    areas = patches.radii**2

    def means(values: np.ndarray) -> np.ndarray:
        return np.column_stack([np.bincount(pieces, areas * x) for x in values.T]) / np.bincount(pieces, areas)[:, None]

    facing = means(normals)
    arms = patches.places - means(patches.places)[pieces]
    signs = np.where(means((arms * normals).sum(axis=1, keepdims=True))[:, 0] < 0, -1, 1)
    largest = np.bincount(pieces).argmax()
    is_open = np.linalg.norm(facing, axis=1) > ONE_SIDED
    if is_open[largest]:
        is_level = abs(facing[largest, 2]) > 0.9 * np.linalg.norm(facing[largest])
        front = facing[largest] * (np.sign(facing[largest, 2]) if is_level else signs[largest])
        signs[is_open] = np.where(facing[is_open] @ front < 0, -1, 1)
    return normals * signs[pieces, None]
