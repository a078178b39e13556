"""Fitted value iteration: back up at some states, and fit the result by least squares on a basis of features."""

import dataclasses
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.sparse import csgraph

from symlmg.errors import ConvergenceError, IllPosedError, InputError
from symlmg.fields import FLOAT, Array
from symlmg.inputs.durations import read_step
from symlmg.inputs.reading import read_count, read_float, read_floats
from symlmg.inputs.returned import read_batch
from symlmg.inputs.types import Numbers, StateFunction
from symlmg.models.criteria import (
    AverageCost,
    Criterion,
    FiniteHorizon,
    FirstExit,
    at_step,
    check_steps,
    read_criterion,
    varying,
)
from symlmg.models.finite import Tabular
from symlmg.models.protocols import Dynamics
from symlmg.models.records import Record
from symlmg.progress import progress
from symlmg.tabular.finite_problem import tabulated, terminal_mask
from symlmg.tabular.mdp import ActionCost
from symlmg.tabular.scales import (
    NEGLIGIBLE,
    SPREAD,
    CostUnits,
    centred,
    largest_finite,
    nearest_zero,
    shared_and_rest,
    typical,
)
from symlmg.tabular.time_limits import require_within_time_limit

from .features import SampledFeatures, TableFeatures

#: The share of the values that the rounding of a fit may take.
MOST_NOISE = 1e-7
#: The share of a value that the fit may leave open.
MOST_UNSEEN = 1e-6


@dataclass(frozen=True)
class _Unseen:
    """The changes of the weights that change no value at the states of a fit. Each feature is in its own ``units``."""

    directions: Array
    units: Array

    @classmethod
    def of(cls, basis: Array) -> "_Unseen | None":
        sizes = abs(basis).max(axis=0)
        units = np.where(sizes, sizes, 1e-100)
        directions = linalg.null_space(np.asarray(np.linalg.qr((basis / units)[:, sizes > 0], mode="r")), rcond=1e-15)
        spread = np.zeros((len(sizes), directions.shape[1]))
        spread[sizes > 0] = directions
        directions = np.hstack([spread, np.eye(len(sizes))[:, sizes == 0]])
        return cls(directions, units) if directions.size else None

    def in_values(self, features: Array) -> Array:
        """Whether they change the value with these features, along the last axis."""
        scaled = features / self.units
        return abs(scaled @ self.directions).max(axis=-1) > MOST_UNSEEN * abs(scaled).max(axis=-1)

    def in_backups(self, costs: Array, expected: Array) -> Array:
        """For each state, whether they change the value after an allowed action."""
        allowed = np.isfinite(costs).reshape(-1, *expected.shape[:2]).any(axis=0)
        return np.asarray((allowed & self.in_values(expected)).any(axis=1))


def _undetermined(state: Any) -> IllPosedError:
    return IllPosedError(
        f"states do not determine the weights: fits that agree there differ at or after the state {state}. Give more "
        "states, or fewer features."
    )


@dataclass(frozen=True, eq=False, repr=False)
class FittedValue(Record):
    """The features' ``weights``, with a row for each time of a finite horizon, and the fit's largest ``residual``."""

    model: Any = dataclasses.field(repr=False)
    criterion: Criterion = dataclasses.field(repr=False)
    weights: Array
    residual: float
    iterations: int
    average_cost: float | None = None
    unseen: "_Unseen | None" = dataclasses.field(default=None, repr=False)

    def _require_determined(self, x: Array, is_open: Callable[["_Unseen"], Array]) -> None:
        if self.unseen is not None and (wrong := is_open(self.unseen)).any():
            raise _undetermined(x[wrong.argmax()])

    def _value(self, weights: Array, x: Any) -> Array:
        rows, shape = self.model.read(x, "x")
        features = self.model.features(rows)
        self._require_determined(rows, lambda unseen: unseen.in_values(features))
        return (features @ weights).reshape(shape)[()]

    @cached_property
    def value(self) -> Any:
        """A table on a finite system, and otherwise a function; indexed by ``t`` for a finite horizon.

        The table holds NaN at a state that was left out of the fit, and whose value the fit does not determine.
        """
        if isinstance(self.model, TableFeatures):
            values = self.weights @ self.model.table.T
            return values if self.unseen is None else np.where(self.unseen.in_values(self.model.table), np.nan, values)
        functions = [partial(self._value, row) for row in np.atleast_2d(self.weights)]
        return tuple(functions) if self.weights.ndim > 1 else functions[0]

    def policy(self, x: Numbers, t: int | None = None) -> Array:
        """The greedy action or control."""
        t = read_step(t, getattr(self.criterion, "steps", None))
        rows, shape = self.model.read(x, "x")
        costs, expected = self.model.stage(rows)
        self._require_determined(rows, lambda unseen: unseen.in_backups(costs, expected))
        following = float(self.criterion.discount) * at_step(self.weights, t + 1, 1)
        best = (shared_and_rest(at_step(costs, t), axis=1)[1] + expected @ following).argmin(axis=1)
        return self.model.controls[best].reshape(shape + self.model.controls.shape[1:])[()]


def _projection(basis: Array) -> Array:
    """The pseudo-inverse, in each feature's own units. Features that share no state are fitted apart, so that a
    huge value leaves no rounding in the others.
    """
    sizes = abs(basis).max(axis=0)
    scaled, used = basis / np.where(sizes, sizes, 1), basis != 0
    projection = np.zeros(basis.shape[::-1])
    if used.all(axis=0).any():
        projection[:] = np.linalg.pinv(scaled)
    else:
        count, groups = csgraph.connected_components(sparse.csr_array(used).T @ sparse.csr_array(used))
        for columns in (np.flatnonzero(groups == group) for group in range(count)):
            rows = np.flatnonzero(used[:, columns].any(axis=1))
            projection[np.ix_(columns, rows)] = np.linalg.pinv(scaled[np.ix_(rows, columns)])
    return projection / np.where(sizes, sizes, 1)[:, None]


class _Iteration:
    def __init__(self, model: TableFeatures | SampledFeatures, x: Array, criterion: Criterion, limit: int) -> None:
        self.model, self.criterion, self.limit, self.discount = model, criterion, limit, float(criterion.discount)
        self.basis, (costs, self.expected) = model.features(x), model.stage(x)
        self.projection = _projection(self.basis)
        final = _at_states(getattr(criterion, "final", None), x, "final")
        self.terminal = _at_states(getattr(criterion, "terminal", None), x, "terminal") != 0
        if (stuck := (costs == np.inf).all(axis=-1) & ~self.terminal).any():
            raise IllPosedError(
                f"cost forbids every action in state {x[np.argwhere(stuck)[0, -1]]}, and no features fit its infinite "
                "value. Allow one; or forbid the actions that lead there, and leave it out of states=."
            )
        self.unseen = _Unseen.of(self.basis)
        if self.unseen and (is_open := self.unseen.in_backups(costs, self.expected) & ~self.terminal).any():
            raise _undetermined(x[is_open.argmax()])
        if isinstance(criterion, FirstExit):
            final = np.where(self.terminal, final, nearest_zero(final[self.terminal]))
        # The weights of the constant one, if the features can make it. Only then does an offset change nothing else.
        self.one = self.projection @ np.ones(len(x))
        self.has_constant = all(abs(part @ self.one - 1).max() < 1e-11 for part in (self.basis, self.expected))
        units = CostUnits.of(costs, np.full(len(x), isinstance(criterion, FirstExit)), final)
        self.units = units if self.has_constant else CostUnits(0.0, 0.0, units.factor)
        self.costs, self.final = self.units.cost(costs), self.units.final_cost(final)
        paying_steps = min(limit, 1 / (1 - self.discount)) if self.discount < 1 else limit
        self.largest = largest_finite(self.costs) + largest_finite(self.final)
        self.ceiling = min(1e6 * paying_steps * self.largest, 1e300)

    def _backup(self, weights: Array, t: int = 0) -> Array:
        best = (at_step(self.costs, t) + self.expected @ (self.discount * weights)).min(axis=1)
        return np.where(self.terminal, self.final, best)

    def _fit(self, target: Array, count: int) -> tuple[Array, Array]:
        """The weights, and their values at the states."""
        weights = self.projection @ target
        values = self.basis @ weights
        if not abs(values).max() <= self.ceiling:
            raise ConvergenceError(
                f"Fitted value iteration diverges: after {count} iterations its values exceed any that the costs "
                "allow. The fit amplifies errors; use local features, or fit at the states that the policy visits.",
                weights,
            )
        return weights, values

    def _result(self, weights: Array, residual: float, count: int, average: float | None = None) -> FittedValue:
        units = self.units
        weights = weights / units.factor + (units.offsets(self.criterion) * self.one).reshape(weights.shape)
        average = None if average is None else units.average(average)
        return FittedValue(self.model, self.criterion, weights, residual / units.factor, count, average, self.unseen)

    def over_horizon(self) -> FittedValue:
        history, residual = [self.projection @ self.final], 0.0
        for count in progress(range(1, self.limit + 1), "backups", self.limit):
            target = self._backup(history[-1], self.limit - count)
            weights, values = self._fit(target, count)
            history.append(weights)
            residual = max(residual, float(abs(values - target).max()))
        return self._result(np.array(history[::-1]), residual, self.limit)

    def _half_step(self, old: Array, backed: Array) -> tuple[Array, float]:
        """The target and the average cost. Half steps keep a periodic chain from oscillating."""
        if not self.has_constant:
            average = float((backed - old).mean())
            return (old + backed - average) / 2, average
        # The least value is held at zero, so that a huge one does not round the others away.
        anchor = old.argmin()
        average = float(self.basis[anchor] @ (self.projection @ (backed - old)))
        return (old + backed - average) / 2 - old[anchor], average

    def _is_settled(self, change: Array, values: Array, target: Array, share: float, *, stalled: bool) -> bool:
        """Whether the change is within this share of the largest value, and of each state's own numbers.

        Features that nearly cancel, as powers of a far coordinate do, leave a change that stalls at their rounding.
        """
        size = abs(values)
        if change.max() > (share + (MOST_NOISE if stalled else 64 * FLOAT.epsilon)) * size.max():
            return False
        cost = abs(self.costs).min(axis=1)
        own = np.minimum(SPREAD * (size + np.where(cost < np.inf, cost, 0)) + typical(cost), size.max())
        rounding = 8 * FLOAT.epsilon * (abs(self.basis) @ (abs(self.projection) @ abs(target)))
        return bool((change <= share * own + rounding).all())

    def until_settled(self, tolerance: float, start: Array | None = None) -> FittedValue:
        weights, values = self._fit(self.final if start is None else start, 0)
        average = None
        changes: deque[float] = deque(maxlen=11)
        usual = typical(abs(self.costs).min(axis=1)) + NEGLIGIBLE
        for count in progress(range(1, self.limit + 1), "backups"):
            old, target = values, self._backup(weights)
            if isinstance(self.criterion, AverageCost):
                target, average = self._half_step(old, target)
            weights, values = self._fit(target, count)
            change = abs(values - old)
            changes.append((change / (abs(values) + abs(old) + usual)).max())
            observed = min((changes[-1] / changes[0]) ** (1 / len(changes)), 1) if changes[0] else 0
            rate = max(observed, self.discount) if self.discount < 1 else observed
            if self._is_settled(change, values, target, tolerance * (1 - rate), stalled=observed == 1):
                if average is not None and self.has_constant:
                    weights = weights + (centred(values, average) - values)[values.argmin()] * self.one
                return self._result(weights, float(abs(values - target).max()), count, average)
        if start is None and self.terminal.any() and self.largest > self.limit * usual:
            # Values that rise from below can take for ever to reach a huge cost that has to be paid in the end.
            return self.until_settled(tolerance, np.where(self.terminal, self.final, self.limit * self.largest))
        raise ConvergenceError(
            f"Fitted value iteration neither settled nor blew up in {self.limit} iterations; it may diverge slowly or "
            "oscillate. Change the features.",
            weights,
        )


def _at_states(given: Any, x: Array, name: str) -> Array:
    """A function, a table, a number or None, at these states."""
    if given is None:
        return np.zeros(len(x))
    if callable(given):
        return read_floats(read_batch(given(x), name, len(x), 1)[:, 0], name)
    if x.ndim > 1 and given.ndim:
        raise InputError(f"{name} is a table, but the states are continuous; give a function of them.")
    return np.broadcast_to(read_floats(given[x] if given.ndim else given, name), len(x))


def fitted_value_iteration(
    system: Tabular | Dynamics,
    cost: ActionCost,
    criterion: Criterion,
    features: Numbers | StateFunction | Sequence[StateFunction],
    *,
    states: Numbers | None = None,
    controls: Numbers | None = None,
    tolerance: float = 1e-9,
    max_iterations: int = 100_000,
) -> FittedValue:
    """Value iteration on ``value = features @ weights``. It can diverge, and then says so.

    Parameters
    ----------
    system, cost : a ``FiniteSystem`` or ``Grid`` with ``cost[state, action]``, or a continuous system with
        ``cost(x, u)``
    criterion : any of the four
    features : a matrix (states, features), a function that returns one, or a list of functions such as ``GaussPoly``s
    states : where to fit; by default every state of a finite system
    controls : for a continuous system, those to choose among, (actions, m)
    tolerance, max_iterations : the share of the values within which they count as settled, and the most backups

    Returns
    -------
    A fit with ``weights`` (features,), ``value``, ``policy`` and the largest ``residual``.

    Examples
    --------
    >>> import symlmg as sl
    >>> (x,) = sl.coordinates(1)
    >>> plant = sl.LinearSystem(0.5, 0)
    >>> fit = sl.fitted_value_iteration(plant, x**2, sl.Discounted(0.8), [x**2], states=[1, 2], controls=[0])
    >>> fit.weights.round(6)
    array([1.25])
    """
    criterion = read_criterion(criterion)
    model: TableFeatures | SampledFeatures
    if isinstance(system, Tabular):
        if controls is not None:
            raise InputError("controls is given, but a finite system or a Grid has its own; leave it out.")
        criterion = tabulated(system, criterion)
        model = TableFeatures(system, cost, features, terminal_mask(system, criterion))
        check_steps(criterion, varying(cost=(model.costs, 2)))
        states = np.arange(system.size) if states is None else states
    else:
        model = SampledFeatures(system, cost, features, states, controls)
    if not len(x := model.read(states, "states")[0]):
        raise InputError("states is empty; give at least one state to fit at.")
    limit, tolerance = (
        read_count(max_iterations, "max_iterations", least=1),
        read_float(tolerance, "tolerance", above=0),
    )
    if isinstance(criterion, FiniteHorizon):
        fit = _Iteration(model, x, criterion, criterion.steps).over_horizon()
    else:
        fit = _Iteration(model, x, criterion, limit).until_settled(tolerance)
    if isinstance(system, Tabular):
        require_within_time_limit(system, criterion, lambda t: system.chosen(fit.policy(np.arange(system.size), t)))
    return fit
