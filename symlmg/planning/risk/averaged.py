"""The problem of the mean path, averaged over covariances that are held still while the path moves.

Those covariances, the gains behind them and the weight of the risk are columns at the end of each data row. The
descent only reads them, and ``rounds`` renews them from the routines here.
"""

import itertools
import math
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from symlmg.algebra.chances.truncated import hinge_moments
from symlmg.algebra.cubature import Regression
from symlmg.algebra.moments import GaussianMap
from symlmg.algebra.numeric.term_tables import flat_size, traced_sum
from symlmg.codegen.cache import digest
from symlmg.codegen.ir.differentiation import gradient, jacobian
from symlmg.codegen.ir.from_sympy import Tracer
from symlmg.codegen.ir.routine import Routine
from symlmg.fields import Array
from symlmg.fields.covariances import propagated
from symlmg.fields.linalg import back_substitute, eliminate, symmetrised
from symlmg.fields.trace import TRACE, call, less, maximum, minimum, vector, where
from symlmg.models.nonlinear import NonlinearSystem
from symlmg.planning.feedback.expected_cost import expected_derivatives
from symlmg.planning.trajectories.differentiable import Differentiable
from symlmg.planning.trajectories.stages import StageTrace
from symlmg.planning.trajectories.structure import Structure

from .clearance import clearance, hazard, head_start

#: A step keeps its old gain if a pivot is below this share of the running cost's curvature.
FLAT = 0.05
#: A control that the path presses against a limit has this many times its curvature, as feedback does little there.
#: Under more caution it keeps its gain, which then draws the path away from the limit.
HELD = 1e3


class Scene(NamedTuple):
    """What the code for the regions is made for. It is also the layout of ``Obstacles.tables``."""

    seen: tuple[int, ...] = ()
    faces: int = 0
    #: The number of faces of each piece that has symbols. Its gaps and then its blur are in ``Structure.others``.
    symbolic: tuple[int, ...] = ()

    @property
    def width(self) -> int:
        return 2 * self.faces * (1 + len(self.seen)) + len(self.seen) ** 2

    def unpack(self, row: Array) -> tuple[Array, Array]:
        gaps, shift = np.split(row, [-(len(self.seen) ** 2)])
        gaps, shift = gaps.reshape(2, self.faces, -1), symmetrised(shift.reshape(len(self.seen), -1))
        return gaps, propagated(gaps[0, :, 1:], shift)


class RiskColumns(NamedTuple):
    """The numbers of one time. Those marked as settings count only in the first row."""

    #: The covariances of what is added to the state on arrival, and of the estimate's error.
    noise: Any
    error: Any
    #: The covariance of ``[x, u]``; and that of the seen coordinates during the step, with some blur.
    joint: Any
    spread: Any
    #: The share of that spread which the step's first state lacks.
    certainty: Any
    gain: Any
    #: Twice the slope of the later cost in the next covariance.
    later: Any
    #: The weights of the risk, and of each control's excess over its limits.
    weight: Any
    stiffness: Any
    #: A point to which the seen coordinates are drawn, and how strongly.
    reference: Any
    pull: Any
    #: The next time's parameters.
    coming: Any
    #: Settings: the sum of hazards to steer the weight to, or zero to leave it; the weight's own size; the least
    #: deviation, as a share of the path's extent; and the stiffness, as a share of a control's curvature.
    target: Any
    scale: Any
    blur: Any
    caution: Any
    #: A setting too: the blur's least variance, as a share of the state's largest.
    widening: Any


class Averaged(Differentiable):
    writes_data = True

    def __init__(self, structure: Structure, scene: Scene) -> None:
        super().__init__(structure)
        n, m, k = self.n, self.m, len(scene.seen)
        self.scene, self.seen = scene, list(scene.seen)
        self.layouts = (*self.layouts, scene) if scene.faces else self.layouts  # type: ignore[arg-type]
        coming = len(self.parameters) if scene.symbolic else 0
        covariances = (n, n), (n, n), (n + m, n + m), (k, k), (1,)
        self.shapes = RiskColumns(*covariances, (m, n), (n, n), (1,), (m,), (k,), (k,), (coming,), *[(1,)] * 5)
        self.width += sum(map(math.prod, self.shapes))

    @cached_property
    def fingerprint(self) -> str:
        return digest(super().fingerprint, self.scene)

    def __reduce__(self) -> tuple[Any, ...]:
        return averaged_model, (self.structure, self.scene)

    def with_limits(self) -> "Averaged":
        return averaged_model(self.structure._replace(limited=True), self.scene)

    def columns(self, rows: Array) -> RiskColumns:
        """Views of one data row, or of all."""
        sizes = list(map(math.prod, self.shapes))
        ends = itertools.pairwise(itertools.accumulate(sizes, initial=rows.shape[-1] - sum(sizes)))
        lead = (slice(None),) * (len(rows.shape) - 1)
        parts = (rows[(*lead, slice(*own))].reshape(*rows.shape[:-1], *shape) for own, shape in zip(ends, self.shapes))
        return RiskColumns(*parts)

    @cached_property
    def _exact_dynamics(self) -> GaussianMap | None:
        """Other dynamics are expanded to first order."""
        if not self.law or self.method == "rk4":
            return None
        x, u, dt = self.structure.x, self.structure.u, self.structure.formulas[-1]
        found = GaussianMap(NonlinearSystem(self.law[:-1], x, u, method=self.method, dt=dt).next_state.tolist(), x + u)
        return found if found.method == "exact" else None

    def _padded(self, state: Array, control: Array | None) -> Array:
        return np.concatenate([state, TRACE.zeros(self.m) if control is None else control])

    def _joint(self, stage: StageTrace) -> Array:
        return symmetrised(self.columns(stage.data).joint)

    def _regression(self, stage: StageTrace, state: Array, control: Array, joint: Array) -> Regression:
        point = self.point(state, control)
        if self._exact_dynamics is not None:
            return self._exact_dynamics.traced(point, joint, dict(zip(self.symbols, stage.data)))
        following = super().following(stage, state, control)
        return Regression(following, jacobian(following, point), TRACE.zeros((self.n, self.n)))

    def following(self, stage: StageTrace, state: Array, control: Array) -> Array:
        return self._regression(stage, state, control, self._joint(stage)).mean

    def _expected(self, stage: StageTrace, point: Array, orders: tuple[int, ...]) -> Array:
        """The exact expectation of the Gaussian terms."""
        averaged = partial(expected_derivatives, mean=point, cov=self._joint(stage), orders=orders)
        total = TRACE.zeros(flat_size(len(point), orders))
        for i, layout in enumerate(self.structure.layouts):
            total = total + traced_sum(stage.routine, f"TERMS{i}", layout, stage.ranges[i], averaged)
        return total

    def _formula_curvature(self, stage: StageTrace, state: Array, control: Array | None) -> Array:
        point, curvature = self.point(state, control), TRACE.zeros((self.n + self.m,) * 2)
        curvature[: len(point), : len(point)] = jacobian(gradient(self._paid(stage, state, control)[0], point), point)
        return symmetrised(curvature)

    def _symbolic_pieces(self, stage: StageTrace) -> list[tuple[Array, Array]]:
        now = dict(zip(self.symbols, stage.data))
        known = now, dict(zip(self.parameters, self.columns(stage.data).coming))
        entries, pieces = np.array([Tracer(own, "avoid").array(self.structure.others) for own in known]), []
        for faces in self.scene.symbolic:
            gaps, blurs, entries = np.split(entries, np.cumsum([faces * (1 + len(self.seen)), faces**2]), axis=1)
            pieces.append((gaps.reshape(2, faces, -1), (blurs[0] + blurs[1]).reshape(faces, faces) / 2))
        return pieces

    def _over_pieces(self, stage: StageTrace, state: Array, control: Array, pick: Callable[..., Array]) -> Array:
        """The sum of ``pick(deviations, slopes)``, with the slopes (2, seen) in the two ends of the step."""
        ends = state[self.seen], self.following(stage, state, control)[self.seen]
        spread, certainty = symmetrised(self.columns(stage.data).spread), self.columns(stage.data).certainty[0]

        def evaluate(piece: tuple[Array, Array]) -> Array:
            gaps, blur = piece
            first, last = (own[:, 0] + own[:, 1:] @ end for own, end in zip(gaps, ends))
            cov = propagated(gaps[0, :, 1:], spread, blur)
            lead = head_start(first, np.trace(cov) - np.trace(blur), np.trace(cov), certainty, TRACE)
            found = clearance(first * lead, last, cov, TRACE)
            slopes = found.mix @ gaps[:, :, 1:] * vector([(1 - found.share) * lead, found.share])[:, None]
            return pick(found.deviations, slopes)

        sums = [evaluate(piece) for piece in (self._symbolic_pieces(stage) if self.scene.symbolic else ())]
        if self.scene.faces:
            table = f"TERMS{len(self.layouts) - 1}"
            sums.append(traced_sum(stage.routine, table, self.layouts[-1], stage.ranges[-1], evaluate))  # type: ignore[arg-type]
        return sum(sums[1:], sums[0])

    def _hazards(self, stage: StageTrace, state: Array, control: Array | None) -> Any:
        if control is None or not self.seen:
            return 0.0
        return self._over_pieces(stage, state, control, lambda z, _: vector(hazard(z, TRACE)[:1]))[0]

    def _hazard_expansion(self, stage: StageTrace, state: Array, control: Array) -> tuple[Array, Array]:
        def pick(deviations: Any, slopes: Array) -> Array:
            _, fall, curvature = hazard(deviations, TRACE)
            flat = slopes.ravel()
            return np.concatenate([-fall * flat, symmetrised(np.outer(flat * curvature, flat)).ravel()])

        slope, curvature = np.split(self._over_pieces(stage, state, control, pick), [2 * len(self.seen)])
        moved = jacobian(self.following(stage, state, control)[self.seen], self.point(state, control))
        ends = np.vstack([TRACE.eye(self.n + self.m)[self.seen], moved])
        return slope @ ends, propagated(ends.T, curvature.reshape(len(slope), -1))

    def _excess(self, stage: StageTrace, control: Array) -> Array:
        """For each control: half the mean square of its excess over the limits, and that's slope and curvature."""
        found, variances = TRACE.zeros((3, self.m)), np.diagonal(self._joint(stage))[self.n :]
        for i, side in itertools.product(range(self.m if self.limited else 0), (-1, 1)):
            past = maximum(side * (control[i] - (stage.upper if side > 0 else stage.lower)[i]), -1e30)
            chance, mean, square = hinge_moments(past, maximum(variances[i], 0.0), 2, TRACE)
            found[:, i] += vector([square / 2, side * mean, where(less(0, variances[i]), chance, 0.0)])
        return found

    def _terms(self, stage: StageTrace, state: Array, control: Array | None, orders: tuple[int, ...]) -> Array:
        """With them, all else that the spread adds to the formula of the cost."""
        n, own, joint = self.n, self.columns(stage.data), self._joint(stage)
        point = self._padded(state, control)
        carried = _varying(self._formula_curvature(stage, state, control), joint, self.point(state, control))
        miss, excess = state[self.seen] - own.reference, TRACE.zeros((3, self.m))
        if control is not None:
            slopes = self._regression(stage, state, control, joint).slopes
            carried += (symmetrised(own.later) * propagated(slopes, joint)).sum() / 2 if self.law else 0.0
            excess = self._excess(stage, control) * own.stiffness
        if orders == (0,):
            risk = own.weight[0] * self._hazards(stage, state, control)
            pulled = sum(own.pull * miss * miss) / 2
            return self._expected(stage, point, orders) + (carried + pulled + excess[0].sum() + risk)
        (slope, diagonal), moving = TRACE.zeros((2, len(point))), self.point(state, control)
        slope[: len(moving)] = gradient(carried, moving)
        slope[self.seen] += own.pull * miss
        slope[n:] += excess[1]
        diagonal[self.seen], diagonal[n:] = own.pull, excess[2]
        curvature = TRACE.eye(len(point)) * diagonal
        if control is not None and self.seen:
            steep, bent = self._hazard_expansion(stage, state, control)
            slope, curvature = slope + steep * own.weight[0], curvature + bent * own.weight[0]
        return self._expected(stage, point, orders) + np.concatenate([slope, curvature.ravel()])

    def _own(self, stage: StageTrace, state: Array, control: Array | None) -> Any:
        return self._paid(stage, state, control)[0] + self._expected(stage, self._padded(state, control), (0,))[0]

    def _cost_curvature(self, stage: StageTrace, state: Array, control: Array | None) -> Array:
        point = self._padded(state, control)
        terms = self._expected(stage, point, (2,)).reshape(len(point), -1)
        return _less_concave(terms + self._formula_curvature(stage, state, control))

    @cached_property
    def assessment(self) -> Routine:
        stage = self.stage("assessment")
        return stage.routine.returns(hazards=self._hazards(stage, *stage.given), cost=self._own(stage, *stage.given))

    @cached_property
    def final_assessment(self) -> Routine:
        stage = StageTrace("final_assessment", self, state=(self.n,))
        return stage.routine.returns(cost=self._own(stage, stage.given[0], None))

    @cached_property
    def final_slope(self) -> Routine:
        """Twice the final cost's slope in the covariance."""
        stage = StageTrace("final_slope", self, state=(self.n,))
        return stage.routine.returns(slope=self._cost_curvature(stage, stage.given[0], None)[: self.n, : self.n])

    @cached_property
    def gain_step(self) -> Routine:
        """One Riccati step on twice the slopes in the covariance. The gain goes the share ``blend`` of its way."""
        n, stage = self.n, self.stage("gain_step", next_slope=(self.n, self.n), blend=(), held=(self.m,))
        (state, control, later, blend, held), own, narrowing = (
            stage.given,
            self.columns(stage.data),
            TRACE.zeros((n, n)),
        )

        def pick(deviations: Any, slopes: Array) -> Array:
            normal, fall = slopes.sum(axis=0), hazard(deviations, TRACE)[1]
            return symmetrised(np.outer(normal * (fall * maximum(deviations, 0.0)), normal)).ravel()

        if self.seen:
            both_ends = self._over_pieces(stage, state, control, pick).reshape(len(self.seen), -1)
            narrowing[np.ix_(self.seen, self.seen)] = both_ends * (own.weight[0] / 2)
        later, running = symmetrised(later) + narrowing, self._cost_curvature(stage, state, control)
        Q = running + propagated(self._regression(stage, state, control, self._joint(stage)).slopes.T, later)
        Q[:n, :n] += narrowing
        curvatures = vector(call("fabs", entry) for entry in np.diagonal(Q)[n:])
        Q[n:, n:] += TRACE.eye(self.m) * curvatures * (own.caution[0] * self._excess(stage, control)[2] + 1e-12)
        hold = where(less(1, own.caution[0]), 0.0, HELD)
        pivots, upper, pulls = eliminate(Q[n:, n:] + TRACE.eye(self.m) * curvatures * held * hold, Q[n:, :n])
        is_convex: Any = True
        for pivot, price in zip(pivots, np.diagonal(running)[n:]):
            is_convex = is_convex & less(FLAT * call("fabs", price), pivot)
        best = back_substitute(upper, pulls / pivots[:, None])
        gain = TRACE.where(is_convex, own.gain + (best - own.gain) * blend[()], own.gain)
        slope = propagated(np.vstack([TRACE.eye(n), -gain]).T, Q)
        return stage.routine.returns(gain=gain, later=later, stiffness=curvatures * own.caution[0], slope=slope)

    @cached_property
    def cov_step(self) -> Routine:
        """The covariance of ``[x, u]``, and that of the next state without its noise."""
        stage = self.stage("cov_step", cov=(self.n, self.n))
        (state, control, cov), own = stage.given, self.columns(stage.data)
        cov = symmetrised(cov)
        joint = propagated(np.vstack([TRACE.eye(self.n), -own.gain]), cov - symmetrised(own.error))
        joint[: self.n, : self.n] = cov
        moved = self._regression(stage, state, control, joint)
        return stage.routine.returns(joint=joint, following=propagated(moved.slopes, joint, moved.scatter))


def _less_concave(curvature: Array) -> Array:
    """Convex in each pair of coordinates. A cost that is concave only nearby would call for gains that scatter."""
    found, roots = curvature.copy(), [call("sqrt", maximum(entry, 0.0)) for entry in np.diagonal(curvature)]
    for i, j in itertools.combinations_with_replacement(range(len(roots)), 2):
        most = roots[i] * roots[j]
        found[i, j] = 0.0 if curvature[i, j] == 0 else minimum(maximum(curvature[i, j], -most), most)
    return symmetrised(found)


def _varying(curvature: Array, cov: Array, point: Array) -> Any:
    """What a cost's curvature adds to its mean, without the entries that are the same everywhere."""
    moves = (jacobian(curvature, point) != 0).any(axis=-1)
    return sum((curvature * cov)[moves]) / 2


@lru_cache(maxsize=64)
def averaged_model(structure: Structure, scene: Scene) -> Averaged:
    return Averaged(structure, scene)
