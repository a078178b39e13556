"""The global mode of the policy, for a batch of states."""

import numpy as np

from symlmg.errors import ConvergenceError, IllPosedError, LimitError
from symlmg.fields import FLOAT, Array

from .branch_and_bound import Found
from .objective import STIFFEST
from .objective_batches import ObjectiveBatch, out_of_reach
from .peak_cover import LOST, Wells, at_modes, broad, in_chunks, peak_starts, where_wells_meet
from .search_region import DOUBLINGS

#: With more controls than this, the boxes often run out, and the search among peaks is no longer thorough.
FEW_CONTROLS = 4
#: Points on each line through a mode, and the most times that a better one is moved to.
LINE_POINTS, MOST_MOVES = 512, 32


def improper() -> IllPosedError:
    return IllPosedError(
        "The policy is improper: the next value falls faster with the control than the passive policy's penalty rises. "
        "Remove negative or odd-degree costs, shrink the passive covariance, or give limits."
    )


def find_modes(batch: ObjectiveBatch, quick: Array | None = None) -> tuple[Array, Array]:
    """The global minima of ``J``, and their values. ``quick`` holds the rows of the quick search, if it has run."""
    quick = batch.setting.quick_search(batch.x) if quick is None else quick
    found = Found.of(quick[:, len(batch.scale) :])
    if not (found.proven * found.converged).all():
        _require_proper(found)
        # Hard states go on together, so that no easy one waits beside them.
        hard = np.flatnonzero(found.proven * found.converged == 0)
        for whole, part in zip(found, batch[hard].search()):
            whole[hard] = part
        _require_proper(found)
        if not found.proven.all():
            _require_resolved(batch)
        wells = Wells.of(batch)
        m, unsettled = len(batch.scale), np.flatnonzero(found.proven * found.converged == 0)
        for some in in_chunks(unsettled, 4 * wells.most_sets(m) + m * LINE_POINTS):
            found.point[some], found.value[some] = _among_peaks(
                batch[some], wells, found.point[some], found.value[some]
            )
    if batch.tied and (batch.excess(found.point[:, None]) > 1e-4).any():
        raise out_of_reach()
    return found.point, found.value


def _require_proper(found: Found) -> None:
    if not found.proper.all() or not (abs(found.point) < 2.0**DOUBLINGS).all() or (found.value == -np.inf).any():
        raise improper()


def _require_resolved(batch: ObjectiveBatch) -> None:
    hessian = batch[:1].bowl()[1][0]
    units = np.sqrt(np.diagonal(hessian))
    if np.linalg.eigvalsh(hessian / units / units[:, None])[0] < 2 * len(units) * FLOAT.epsilon / STIFFEST:
        raise LimitError(
            "The cost is over 1e13 times steeper along one mixture of controls than along another, which floats cannot "
            "resolve; lower its largest weight, or make that mixture a control of its own."
        )


def _starts_on_lines(batch: ObjectiveBatch, wells: Wells, point: Array, reach: Array) -> Array:
    """Low points on lines through a mode, each of which leaves one ridge and keeps to the others."""
    m, normals = len(batch.scale), batch.setting.normals
    lines = (np.eye(m) if normals is None else normals[0]) @ np.linalg.inv(
        at_modes(batch, point[:, None]).precisions[:, 0]
    )
    lines = lines / abs(lines).max(axis=2, keepdims=True) * reach[:, None, None]
    misses = np.einsum(
        "jrk,sk->sjr", wells.rows, np.column_stack([np.ones(len(batch)), batch.x, batch.controls(point)])
    )
    slopes = np.einsum("jrm,slm->sljr", wells.rows[..., -m:] @ batch.scale, lines)
    crossings = -(slopes * misses[:, None]).sum(axis=-1) / ((slopes * slopes).sum(axis=-1) + 1e-30)
    even = np.broadcast_to(np.linspace(-1, 1, LINE_POINTS), (len(batch), m, LINE_POINTS))
    steps = np.sort(np.concatenate([even, crossings.clip(-1, 1)], axis=2))
    points = batch.within(point[:, None] + (lines[:, :, None] * steps[..., None]).reshape(len(batch), -1, m))
    values = batch.value(points)
    dips = (values <= np.roll(values, 1, axis=1)) & (values <= np.roll(values, -1, axis=1))
    return np.take_along_axis(points, np.where(dips, values, np.inf).argsort(axis=1)[:, : 16 * m, None], axis=1)


def _along_lines(batch: ObjectiveBatch, wells: Wells, point: Array, value: Array, reach: Array) -> tuple[Array, Array]:
    """Move from mode to mode for as long as those lines lead to a better one."""
    states = np.arange(len(batch))
    for _ in range(MOST_MOVES):
        points, values = batch.descend(_starts_on_lines(batch, wells, point, reach))
        best = values.argmin(axis=1)
        better = _is_below(values[states, best], value)
        if not better.any():
            break
        point, value = (
            np.where(better[:, None], points[states, best], point),
            np.where(better, values[states, best], value),
        )
    return point, value


def _is_below(first: Array, second: Array) -> Array:
    return first + 1e-6 * (1 + abs(first)) < second


def _among_peaks(batch: ObjectiveBatch, wells: Wells, point: Array, value: Array) -> tuple[Array, Array]:
    """Where the boxes ran out, as they do on a whole sphere of modes: the best of the places where wells meet.

    With few controls this search is thorough, so if it misses the point that the boxes found, neither can be trusted.
    With more, the same holds while it loses no set of wells that counts; otherwise each must find the other's point.
    """
    few = len(batch.scale) <= FEW_CONTROLS
    low, high = batch.region(point, value, 0.0)
    products, lost = where_wells_meet(batch, broad(batch), wells)
    points, values = batch.descend(peak_starts(batch, products, low, high, 64 if few else 16))
    states = np.arange(len(batch))
    best = values.argmin(axis=1)
    reach = (high - low).max(axis=1)
    points, values = points[states, best], values[states, best]
    doubtful = (lost > LOST) & (not few)
    if np.isfinite(values).all():
        points, values = _along_lines(batch, wells, points, values, reach)
        if (doubtful & _is_below(values, value)).any():
            point, value = _along_lines(batch, wells, point, value, reach)
    point = np.where((values < value)[:, None], points, point)
    if not np.isfinite(values).all() or (_is_below(value, values) | (_is_below(values, value) & doubtful)).any():
        raise ConvergenceError(
            "The search could not settle which of the policy's modes is highest; widen the narrowest cost terms, or "
            "give limits.",
            batch.controls(point),
        )
    return point, np.minimum(values, value)
