"""The limit of the Kalman filter, with any sensors.

It solves a Riccati equation, unless some reading is certain in advance. That equation is then singular, and to drop
the sensor would leave a different one, so the limit is taken from the filter itself.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from symlmg.errors import IllPosedError, InputError
from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.covariances import propagated
from symlmg.inputs.any_size import in_any_size
from symlmg.inputs.substitution import read_values, substitute
from symlmg.inputs.types import FieldChoice, Inequalities, Values
from symlmg.lq.conditions import Conditions, field_for, joined, knowing, read_assumed, remaining, still_open
from symlmg.lq.equations.bad_modes import Unstabilisable, require_stabilisable
from symlmg.lq.equations.dare import stabilising_dare
from symlmg.models.linear import LinearSystem
from symlmg.models.protocols import ForeignSystem

from .estimates import FilterResult, conditions_for
from .kalman_passes import Pass, Start, run_filter, sensor_roots
from .readings import Stacks, read_observed
from .sensor_states import with_sensor_states

#: A filter that takes longer to settle gets a start from the Riccati equation.
MOST_STEPS = 512


@dataclass(frozen=True, eq=False, repr=False)
class SteadyFilter(FilterResult):
    """The filter's limit. With the innovation ``e = y - C predicted``:

    the estimate is ``predicted + filter_gain e``, with covariance ``cov``, and the next prediction is
    ``A predicted + B u + drift + predictor_gain e``, with covariance ``predicted_cov``.
    """

    filter_gain: Array
    predictor_gain: Array
    cov: Array
    predicted_cov: Array
    #: The inequalities that the user stated.
    assumed: Conditions = dataclasses.field(default=(), repr=False)

    def subs(self, values: Values) -> Self:
        """The filter with ``values`` for its symbols. It is solved anew, so a variance may be set to zero."""
        problem = self.problem.subs(matched := read_values(values, self.free_symbols))
        return self.of(problem, None, remaining(self.assumed, matched, problem)) if matched else self

    @classmethod
    def of(cls, problem: LinearSystem, choice: FieldChoice = None, assumed: Conditions = ()) -> Self:
        n, given = problem.dim, (problem.A, problem.C, *_noises(problem), problem.cross_noise)
        if max(map(np.ndim, given)) > 2:
            raise InputError("system varies in time, so it has no steady state; use kalman_filter.")
        field = field_for(choice, joined(assumed, problem.conditions), *given)
        system = with_sensor_states(problem, field)
        W, V = _noises(system)
        predicted, found, conditions = _steady_state(system.A, W, system.C, V, field)
        gain = found.last.gains[0, : system.dim]
        return cls(
            field.result(gain[:n]),
            field.result(field.array(system.A[:n]) @ gain),
            field.result(found.history.covs[-1, 0, :n, :n]),
            predicted[:n, :n],
            assumed,
            conditions=still_open(conditions_for(problem, None, found.history.variances, field) + conditions, field),
            problem=problem,
        )


@in_any_size
def steady_kalman(
    system: LinearSystem | ForeignSystem, *, assume: Inequalities = None, field: FieldChoice = None
) -> SteadyFilter:
    """The steady-state Kalman filter of a constant ``system``, in the kind of number that ``field`` names.

    The result has the ``(n, p)`` ``filter_gain`` and ``predictor_gain``, and the ``(n, n)`` ``cov`` and
    ``predicted_cov``. With symbols these are in radicals, as for ``dare``, and ``assume`` holds inequalities on them.

    >>> import symlmg as sl
    >>> sl.steady_kalman(sl.LinearSystem(1, noise=1, C=1, sensor_noise=2)).filter_gain
    array([[0.5]])
    """
    observed = read_observed(system, correlated=True)
    return SteadyFilter.of(observed, field, read_assumed(assume, observed))


@in_any_size
def kalman_dual(system: LinearSystem | ForeignSystem) -> tuple[LinearSystem, Array, Array]:
    """The system, ``Q`` and ``R`` of the LQR problem whose ``S`` is the predicted covariance of ``system``'s filter.

    Its gain ``K`` is the predictor gain transposed, and its time runs backwards.

    >>> import symlmg as sl
    >>> sl.lqr(*sl.kalman_dual(sl.LinearSystem(1, noise=1, C=1, sensor_noise=2)), sl.AverageCost()).S
    array([[2.]])
    """
    system = read_observed(system)
    A, B, Q, R = (part[::-1] if part.ndim == 3 else part for part in (system.A.mT, system.C.mT, *_noises(system)))
    return LinearSystem(A, B), Q, R


def _noises(system: LinearSystem) -> tuple[Array, Array]:
    p, n = system.C.shape[-2:]
    W = np.zeros((n, n), int) if system.noise is None else system.noise
    return W, np.zeros((p, p), int) if system.sensor_noise is None else system.sensor_noise


def _steady_state(A: Array, W: Array, C: Array, V: Array, field: Field) -> tuple[Any, Pass, tuple[Any, ...]]:
    """The predicted covariance as a result, a pass that ends in the steady state, and conditions on symbols."""
    stacks = Stacks.constant(field.array(A), field.array(W), field.zeros(len(A)), field.array(C), field.array(V))
    try:
        return _solved(stacks, (A, W, C, V), field)
    except Unstabilisable as error:
        raise IllPosedError(
            f"The system is not detectable: no sensor sees its mode with eigenvalue {error.eigenvalue}. Add one to C."
        ) from None


def _solved(stacks: Stacks, given: tuple[Array, ...], field: Field) -> tuple[Any, Pass, tuple[Any, ...]]:
    A, W, C, V = given
    n, used = len(A), _informative(stacks, field)
    if not used.all() and not field.exact:
        require_stabilisable(FLOAT.array(A).T, FLOAT.array(C).T)
        if limit := _limit(stacks, field):
            return field.result(_predicted(stacks, limit.history.covs[-1, 0])), limit, ()
    if (
        field.exact
        and not used.all()
        and ((found := _run(stacks, field.eye(n), n + 2, field)).history.covs[-1] == 0).all()
    ):
        return field.result(stacks.W[0]), found, ()
    if field is FLOAT and used.all():
        riccati = stabilising_dare(stacks.A[0].T, stacks.C[0].T, stacks.W[0], stacks.V[0])
    elif used.any():
        riccati = stabilising_dare(A.T, C[used].T, W, V[np.ix_(used, used)], field=field)
    else:
        riccati = stabilising_dare(A.T, np.zeros((n, 1), int), W, np.ones((1, 1), int), field=field)
    if field.exact:
        start = knowing(field).all_named(field.array(riccati.S))
        return riccati.S, _run(stacks, start, 1, field), tuple(riccati.conditions)
    if used.all():
        return riccati.S, _run(stacks, np.asarray(riccati.S), 1, field), ()
    # The slow modes are now at their limit, and the sensors that were left out can do the rest.
    found = _run(stacks, np.asarray(riccati.S), MOST_STEPS + len(A), field)
    return field.result(_predicted(stacks, found.history.covs[-1, 0])), found, ()


def _run(stacks: Stacks, cov: Array, steps: int, field: Field) -> Pass:
    n, p = len(cov), stacks.C.shape[1]
    return run_filter(stacks, np.zeros((steps, 1, p), int), Start.prior(np.zeros(n, int), cov, field), field)


def _predicted(stacks: Stacks, cov: Array) -> Array:
    return propagated(stacks.A[0], cov, stacks.W[0])


def _informative(stacks: Stacks, field: Field) -> Array:
    """Which sensors go on telling something new. A rank can only fall for as many steps as there are states."""
    _, V = sensor_roots(field, stacks.V, stacks.A, stacks.W, stacks.C)
    if (V[0, -1] != 0).all():
        return np.ones(V.shape[-1], bool)
    return _run(stacks, broad_prior(stacks, field), stacks.A.shape[-1] + 1, field).history.variances[-1, 0] != 0


def broad_prior(stacks: Stacks, field: Field) -> Array:
    """A definite covariance in the states' own units, as far as the noise shows them."""
    n = stacks.A.shape[-1]
    if field.exact:
        return field.eye(n)
    reached = np.diagonal(stacks.W[0])
    for _ in range(n - 1):
        reached = np.where(reached > 0, reached, (stacks.A[0] * stacks.A[0]) @ reached)
    return field.eye(n) * np.where(reached > 0, reached, field.one)


def settled_errors(system: LinearSystem) -> tuple[bool, Array | None]:
    """Whether a sensor is noise-free; and if readings can be redundant, a covariance for the prediction's rounding.

    Exported filters take their redundant readings' gains from it. Parameters are set to values of no special kind.
    """
    symbols = sorted(system.free_symbols, key=str)
    guesses = {symbol: (-1 if symbol.is_nonpositive else 1) / np.sqrt(2.1 + k) for k, symbol in enumerate(symbols)}
    n, p = system.dim, system.C.shape[-2]
    A, W, C, V = (
        np.zeros(shape) if part is None else FLOAT.array(substitute(part, guesses))
        for part, shape in zip(
            (system.A, system.noise, system.C, system.sensor_noise), ((n, n), (n, n), (p, n), (p, p))
        )
    )
    singular = np.flatnonzero(~sensor_roots(FLOAT, V.reshape(-1, p, p))[1][:, -1].all(axis=1))
    if not len(singular):
        return bool(symbols), None
    A, W, C, V = (part if part.ndim == 2 else part[min(singular[0], len(part) - 1)] for part in (A, W, C, V))
    stacks = Stacks.constant(A, W, np.zeros(n), C, V)
    broad = broad_prior(stacks, FLOAT)
    errors = _run(stacks, broad, 4 * n + 8, FLOAT).errors
    return True, None if errors is None else propagated(A, errors / FLOAT.epsilon**2, broad)


def _limit(stacks: Stacks, field: Field) -> Pass | None:
    """None if the filter settles too slowly, as where a mode on the unit circle has no noise."""
    start, steps = broad_prior(stacks, field), 8 * stacks.A.shape[-1] + 24
    while steps <= MOST_STEPS:
        found = _run(stacks, start, steps, field)
        last, earlier = found.history.covs[[-1, steps // 2], 0]
        deviations = field.sqrt(np.diagonal(last) + np.diagonal(stacks.W[0]) + np.diagonal(start) * field.epsilon**2)
        if (abs(last - earlier) <= np.outer(deviations, deviations) * field.epsilon**0.75).all():
            return found
        steps *= 4
    return None
