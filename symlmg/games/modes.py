"""The global mode of the policy, for a batch of states."""

import numpy as np

from ..errors import ConvergenceError, IllPosedError
from ..fields import Array
from .landscape import Landscape, out_of_reach
from .peaks import Wells, in_chunks, peak_starts
from .search import DOUBLINGS, Found

#: With more controls than this, the boxes often run out, and the best mode that is found has to do.
FEW_CONTROLS = 4


def improper() -> IllPosedError:
    return IllPosedError(
        "The policy is improper: the next value falls faster with the control than the passive policy's penalty rises. "
        "Remove negative or odd-degree costs, shrink the passive covariance, or give limits."
    )


def find_modes(land: Landscape) -> tuple[Array, Array]:
    """The global minima of ``J``, and their values."""
    found = land.search(1)
    if not (found.proven * found.converged).all():
        _require_proper(found)
        # Hard states go on together, so that no easy one waits beside them.
        hard = np.flatnonzero(found.proven * found.converged == 0)
        for whole, part in zip(found, land[hard].search(np.inf)):
            whole[hard] = part
        _require_proper(found)
        wells = Wells.of(land)
        for some in in_chunks(
            np.flatnonzero(found.proven * found.converged == 0), 4 * wells.most_sets(len(land.scale))
        ):
            found.point[some], found.value[some] = _among_peaks(land[some], wells, found.point[some], found.value[some])
    if land.tied and (land.excess(found.point[:, None]) > 1e-4).any():
        raise out_of_reach()
    return found.point, found.value


def _require_proper(found: Found) -> None:
    if not found.proper.all() or not (abs(found.point) < 2.0**DOUBLINGS).all() or (found.value == -np.inf).any():
        raise improper()


def _among_peaks(land: Landscape, wells: Wells, point: Array, value: Array) -> tuple[Array, Array]:
    """Where the boxes ran out, as they do on a whole sphere of modes: the best of the places where wells meet.

    With few controls this search is thorough, so if it misses the point that the boxes found, neither can be trusted.
    """
    few = len(land.scale) <= FEW_CONTROLS
    points, values = land.descend(peak_starts(land, wells, *land.region(point, value, 0.0), 64 if few else 4)[1])
    states, best = np.arange(len(land)), values.argmin(axis=1)
    points, values = points[states, best], values[states, best]
    point = np.where((values < value)[:, None], points, point)
    if (few and not (values <= value + 1e-6 * (1 + abs(value))).all()) or not np.isfinite(values).all():
        raise ConvergenceError(
            "The search could not settle which of the policy's modes is highest; widen the narrowest cost terms, or "
            "give limits.",
            land.controls(point),
        )
    return point, np.minimum(values, value)
