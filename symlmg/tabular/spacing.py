"""How much of the space of controls each of a grid's controls stands for."""

import math

import numpy as np
from scipy import spatial

from symlmg.errors import LimitError
from symlmg.fields import Array

#: Past this many dimensions, the cells of scattered controls take too long to find.
MOST_SCATTERED = 5


def log_volumes(controls: Array) -> Array:
    """Up to a constant, for controls (actions, m) in any order. Repeats share their volume."""
    distinct, which, repeats = np.unique(controls, axis=0, return_inverse=True, return_counts=True)
    lines = [np.unique(column, return_inverse=True) for column in distinct.T if np.ptp(column)]
    widths = [np.gradient(nodes)[at] for nodes, at in lines]
    is_lattice = math.prod(len(nodes) for nodes, _ in lines) == len(distinct)
    if is_lattice or all(np.ptp(width) <= 1e-9 * width.max() for width in widths):
        logs = sum(map(np.log, widths), np.zeros(len(distinct)))
    else:
        logs = _scattered(distinct[:, np.ptp(distinct, axis=0) > 0])
    return (logs - np.log(repeats))[which.ravel()]


def _scattered(points: Array) -> Array:
    """The volumes of the Voronoi cells. A cell at the edge has none of its own, and takes that of the nearest inner."""
    left, sizes, _ = np.linalg.svd((points - points.mean(axis=0)) / points.std(axis=0), full_matrices=False)
    points = left[:, sizes > 1e-9 * sizes[0]]
    if points.shape[1] == 1:
        return log_volumes(points)
    logs = np.full(len(points), np.nan)
    if len(points) > 2 * points.shape[1] + 1:
        if points.shape[1] > MOST_SCATTERED:
            raise LimitError(
                f"controls are scattered in over {MOST_SCATTERED} dimensions; give every combination of some values "
                "on each axis, or give passive as a table of probabilities."
            )
        cells, faces = spatial.Voronoi(points, qhull_options="Qbb Qc Qz Q12"), spatial.ConvexHull(points).equations
        inside = np.append([(faces[:, :-1] @ corner + faces[:, -1]).max() <= 0 for corner in cells.vertices], False)
        sharing = np.bincount(cells.point_region)
        for i, region in enumerate(cells.point_region):
            if (corners := cells.regions[region]) and inside[corners].all():
                logs[i] = np.log(
                    spatial.ConvexHull(cells.vertices[corners], qhull_options="QJ").volume / sharing[region]
                )
    inner = np.flatnonzero(np.isfinite(logs))
    return logs[inner[spatial.KDTree(points[inner]).query(points)[1]]] if len(inner) else np.zeros(len(points))
