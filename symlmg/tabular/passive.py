"""A Gaussian passive policy as weights on a grid's controls."""

import itertools
from dataclasses import replace

import numpy as np
from scipy import sparse, spatial
from scipy.special import softmax

from symlmg.errors import InputError, LimitError
from symlmg.fields import FLOAT, Array
from symlmg.models.policies import GaussianPolicy

from .grid import CHUNK, Grid
from .spacing import log_volumes

#: Default controls on each axis, for one, two and three controls.
CONTROL_NODES = {1: 31, 2: 17, 3: 9}
MOST_CONTROLS, MOST_DRAWS = 5000, 1_000_000
DEVIATIONS = 4.2


def _span(passive: GaussianPolicy, grid: Grid) -> tuple[Array, Array, Array]:
    """The range of each control before any clipping, and its deviation."""
    means = replace(passive, limits=None).mode(grid.points)
    deviations = np.sqrt(np.diagonal(FLOAT.array(passive.cov)))
    return means.min(axis=0) - DEVIATIONS * deviations, means.max(axis=0) + DEVIATIONS * deviations, deviations


def spanning(grid: Grid, passive: GaussianPolicy) -> Grid:
    """The grid, with controls that cover the passive policy as far as its limits."""
    low, high, deviations = _span(passive, grid)
    if passive.limits is not None:
        low, high = (np.clip(end, *FLOAT.array(passive.limits)) for end in (low, high))
    counts = np.maximum((high - low) / deviations * 1.5, CONTROL_NODES.get(passive.control_dim, 9))
    if counts.prod() > MOST_CONTROLS:
        raise InputError("The passive policy spans too many controls; choose them with Grid(system, axes, controls).")
    lines = [np.unique(np.linspace(a, b, int(count))) for a, b, count in zip(low, high, counts)]
    return replace(grid, controls=np.array(list(itertools.product(*lines))))


def gaussian_log_weights(passive: GaussianPolicy, grid: Grid, x: Array) -> Array:
    """The log-density at each control, up to a constant, plus the log of the volume that a control stands for."""
    if passive.limits is None:
        return grid.log_volumes + _log_density(passive, grid.controls, x)
    draws, volumes, landing, free = grid.remembered("clipping", passive, lambda: _clipping(passive, grid))
    pieces = np.array_split(x, min(len(x), 1 + len(x) * len(draws) // CHUNK))
    chances = [softmax(volumes + _log_density(free, draws, piece), axis=1) @ landing for piece in pieces]
    with np.errstate(divide="ignore"):
        return np.log(np.concatenate(chances))


def gaussian_log_density(passive: GaussianPolicy, grid: Grid, x: Array) -> Array:
    """The log-density at each control within the limits, up to a constant. The controls' spacing plays no part."""
    if passive.limits is None:
        return _log_density(passive, grid.controls, x)
    return np.where(_within(passive, grid), _log_density(replace(passive, limits=None), grid.controls, x), -np.inf)


def _within(passive: GaussianPolicy, grid: Grid) -> Array:
    lower, upper = FLOAT.array(passive.limits)
    return ((lower <= grid.controls) & (grid.controls <= upper)).all(axis=1)


def _log_density(passive: GaussianPolicy, controls: Array, x: Array) -> Array:
    gaps = controls - passive.mode(x)[:, None]
    return -((gaps @ np.linalg.inv(FLOAT.array(passive.cov))) * gaps).sum(axis=-1) / 2


def _clipping(passive: GaussianPolicy, grid: Grid) -> tuple[Array, Array, sparse.csr_array, GaussianPolicy]:
    """Draws that run on past the limits, their log-volumes, the control that each is clipped to, and their law."""
    lower, upper = FLOAT.array(passive.limits)
    low, high, deviations = _span(passive, grid)
    allowed = np.flatnonzero(_within(passive, grid))
    if not len(allowed):
        raise InputError("passive.limits exclude every control of the Grid; give it controls that reach the limits.")
    controls = grid.controls[allowed]
    steps = deviations / (4 if len(deviations) < 3 else 1.5)
    if (np.maximum(high - low, 0) / steps).prod() > MOST_DRAWS:
        raise LimitError("The passive policy spans too many controls to be clipped; give passive as a table.")
    lines = []
    for i, step in enumerate(steps):
        below = np.arange(min(lower[i], high[i]), low[i] - step, -step) if lower[i] > low[i] else np.zeros(0)
        above = np.arange(max(upper[i], low[i]), high[i] + step, step) if upper[i] < high[i] else np.zeros(0)
        lines.append(np.unique(np.concatenate([below, controls[:, i], above])))
    if np.prod(list(map(len, lines)), dtype=float) > MOST_DRAWS:
        raise LimitError("The Grid's controls take too many values to be clipped; give passive as a table.")
    draws = np.stack(np.meshgrid(*lines, indexing="ij"), axis=-1).reshape(-1, len(lines))
    nearest = allowed[spatial.KDTree(controls / deviations).query(np.clip(draws, lower, upper) / deviations)[1]]
    entries = np.ones(len(draws)), (np.arange(len(draws)), nearest)
    landing = sparse.csr_array(entries, shape=(len(draws), grid.actions))
    return draws, log_volumes(draws), landing, replace(passive, limits=None)
