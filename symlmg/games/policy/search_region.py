"""How far from a point the terms of ``J`` that have no Gaussian can stay below a ceiling.

Rays alone miss the pits and valleys that lie between them. So each ray is followed far up the wall, and a descent comes
back from there on ``J`` less a slope that pulls outwards. If that ends in the lowest point ``p``, then
``J(v) >= J(p) + pull @ (v - p)`` everywhere, which says how far beyond ``p`` the ceiling can be.
"""

import math
from typing import Any

import numpy as np

from symlmg.algebra.numeric.function_programs import Emitter
from symlmg.algebra.numeric.term_tables import flat_derivatives
from symlmg.algebra.terms import Block
from symlmg.fields import Array
from symlmg.fields.trace import TRACE, call, less, maximum, minimum, vector, where
from symlmg.optimise.box_newton import descend

from .objective import Objective, is_unbounded

#: A region wider than two to this power has no minimum.
DOUBLINGS = 40
#: Newton's method takes about one step for each factor of e by which a polynomial or an exponential falls.
ITERATIONS = 120


def _troughs(term: Block, u: Array) -> Block:
    """A term with its waves at their lowest, since a ray may meet only their crests."""
    if not term.oscillates:
        return term
    steady = term.without_waves()
    (value,) = flat_derivatives(steady, TRACE.zeros(term.dim), (0,))
    return steady.scaled(where(less(value, 0.0), 1.0, -1.0))


def reach(emitter: Emitter, objective: Objective, center: Array, ceiling: Any, skip: Any) -> Any:
    """Half the side of a cube about ``center`` outside which they are above the ``ceiling``."""
    objective = objective.altered(_troughs)
    m, epsilon, routine = len(center), objective.epsilon, emitter.routine
    rays = np.vstack([np.eye(m), np.random.default_rng(0).standard_normal((0 if m == 1 else 2 * m, m))])
    rays = np.vstack([rays, -rays]) / np.tile(np.linalg.norm(rays, axis=1), 2)[:, None]
    table = emitter.program.table("RAYS", rays, "Directions along which the search looks for its region's end.")
    pull = 1 + call("sqrt", 2 * maximum(ceiling - objective.value(center, is_unbounded), 0.0))
    rim = ceiling + call("fabs", ceiling) + 1e3 / epsilon

    def along(index: Any, widest: Array) -> tuple[Array, Any]:
        ray = routine.row(table, m, index)

        def doubling(distance: Any, far: Any, below: Any) -> tuple[tuple[Any, ...], Any]:
            v = objective.clipped(center + ray * distance)
            height = objective.value(v, is_unbounded)
            below = where(less(height, ceiling), TRACE.largest(v - center), below)
            return (2 * distance, where(less(height, rim), distance, far), below), skip

        def pulled(v: Array) -> tuple[Any, Array, Array]:
            value, gradient, hessian = objective.derivatives(v, is_unbounded)
            return value - pull * (ray @ (v - center)), gradient - ray * pull, hessian

        names, near = ("distance", "far", "below"), (index,)
        _, far, below = TRACE.iterate(
            "doubling", DOUBLINGS + 1, (1.0, 0.0, 0.0), doubling, names=names, near=near, searches=True
        )
        start = center + ray * far
        radius = where(skip, 0.0, far + 1)
        limits = (objective.lower, objective.upper)
        pit = descend(pulled, start, radius, *limits, ITERATIONS, epsilon, near=near, searches=True)[0]
        room = ceiling - objective.value(pit, is_unbounded)
        found = TRACE.largest(pit - center) + minimum(room / pull, call("sqrt", 2 * call("fabs", room)))
        found = where(less(found, math.inf), maximum(1.25 * found, 2 * below), math.inf)
        return vector([maximum(widest[0], found)]), skip

    return routine.graph.iterate("ray", len(rays), vector([1.0]), along, searches=True)[0]
