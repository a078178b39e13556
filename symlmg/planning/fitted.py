"""Fitted value iteration: back up at some states, and fit the result by least squares on a basis of features."""

import dataclasses
from collections import deque
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..algebra.evaluation import read_points
from ..algebra.gausspoly import GaussPoly
from ..errors import ConvergenceError, InputError
from ..fields import FLOAT, Array
from ..fields.matrices import read_matrix
from ..fields.reading import read_array, read_count, read_float
from ..models.criteria import AverageCost, Criterion, FiniteHorizon, FirstExit, at_step, read_criterion, read_step
from ..models.finite import Tabular, read_indices
from ..models.linear import LinearSystem
from ..models.records import Record
from ..progress import progress
from ..tabular.mdp import pair_costs, read_action_costs
from ..tabular.problem import tabulated

#: Draws of the noise where its expectation has no closed form.
DRAWS = 32


def _matrix(features: Any, x: Array) -> Array:
    """(states, features), from one function or a list of them."""
    columns = features(x) if callable(features) else np.column_stack([np.broadcast_to(f(x), len(x)) for f in features])
    return FLOAT.array(read_array(columns, "What features returned")).reshape(len(x), -1)


class _OnTable:
    def __init__(self, system: Any, cost: Any, features: Any) -> None:
        self.everywhere = getattr(system, "points", np.arange(system.size))
        functions = callable(features) or (isinstance(features, list | tuple) and all(map(callable, features)))
        self.table = (
            _matrix(features, self.everywhere)
            if functions
            else FLOAT.array(read_matrix(features, "features", system.size))
        )
        self.system, self.costs = system, FLOAT.array(read_action_costs(system, cost))
        self.controls = getattr(system, "controls", np.arange(system.actions))

    def read(self, x: Any, name: str) -> tuple[Array, tuple[int, ...]]:
        indices = read_indices(x, name, self.system.size)
        return indices.ravel(), indices.shape

    def features(self, x: Array) -> Array:
        return self.table[x]

    def stage(self, x: Array) -> tuple[Array, Array]:
        """Each action's cost, and its expected features."""
        return self.costs[..., x, :], np.stack(
            [self.system.action_values(column)[x] for column in self.table.T], axis=-1
        )


class _OnSamples:
    def __init__(self, system: Any, cost: Any, features: Any, controls: Any, dim: int) -> None:
        if controls is None or not callable(cost):
            raise InputError(
                "A continuous system needs states= to fit at, controls= to choose among, and a function cost(x, u)."
            )
        controls = FLOAT.array(read_array(controls, "controls"))
        self.system = system
        self.cost = cost
        self.basis = features
        self.controls = controls.reshape(len(controls), -1)
        self.dim = dim
        self.smoothed = None
        if (
            isinstance(system, LinearSystem)
            and system.is_gaussian
            and not callable(features)
            and all(isinstance(f, GaussPoly) for f in features)
        ):
            self.smoothed = [f.propagate(cov=system.noise) for f in features]

    def read(self, x: Any, name: str) -> tuple[Array, tuple[int, ...]]:
        rows, shape = read_points(x, self.dim, name)
        return FLOAT.array(rows), shape

    def features(self, x: Array) -> Array:
        return _matrix(self.basis, x)

    def stage(self, x: Array) -> tuple[Array, Array]:
        pairs = np.repeat(x, len(self.controls), axis=0), np.tile(self.controls, (len(x), 1))
        step, rng = getattr(self.system, "step", self.system), np.random.default_rng(0)
        if self.smoothed or (
            getattr(self.system, "noise", None) is None and getattr(self.system, "scaled_noise", None) is None
        ):
            expected = _matrix(self.smoothed or self.basis, np.reshape(step(*pairs), pairs[0].shape))
        else:
            expected = np.asarray(sum(self.features(step(*pairs, rng=rng)) for _ in range(DRAWS))) / DRAWS
        return pair_costs(self.cost, x, self.controls), expected.reshape(len(x), len(self.controls), -1)


@dataclass(frozen=True, eq=False, repr=False)
class FittedValue(Record):
    """``weights`` of the features, one row for each time if the horizon is finite, and the fit's largest
    ``residual``.
    """

    model: Any = dataclasses.field(repr=False)
    criterion: Criterion = dataclasses.field(repr=False)
    weights: Array
    residual: float
    iterations: int
    average_cost: float | None = None

    def _value(self, weights: Array, x: Any) -> Array:
        rows, shape = self.model.read(x, "x")
        return (self.model.features(rows) @ weights).reshape(shape)[()]

    @cached_property
    def value(self) -> Any:
        """A table on a finite system, and otherwise a function; indexed by ``t`` for a finite horizon."""
        if isinstance(self.model, _OnTable):
            return self.weights @ self.model.table.T
        functions = [partial(self._value, row) for row in np.atleast_2d(self.weights)]
        return tuple(functions) if self.weights.ndim > 1 else functions[0]

    def policy(self, x: Any, t: int | None = None) -> Array:
        """The greedy action or control."""
        t = read_step(t, getattr(self.criterion, "steps", None))
        rows, shape = self.model.read(x, "x")
        costs, expected = self.model.stage(rows)
        best = (at_step(costs, t) + float(self.criterion.discount) * expected @ at_step(self.weights, t + 1, 1)).argmin(
            axis=1
        )
        return self.model.controls[best].reshape(shape + self.model.controls.shape[1:])[()]


def fitted_value_iteration(
    system: Any,
    cost: Any,
    criterion: Criterion,
    features: Any,
    *,
    states: Any = None,
    controls: Any = None,
    tolerance: float = 1e-9,
    max_iterations: int = 100_000,
) -> FittedValue:
    """Value iteration on ``value = features @ weights``. It can diverge, and then says so.

    Parameters
    ----------
    system, cost : a ``FiniteSystem`` or ``Grid`` with ``cost[state, action]``, or a continuous system with
        ``cost(x, u)``
    features : a matrix (states, features), a function that returns one, or a list of functions such as ``GaussPoly``s
    states : where to fit; by default every state of a finite system
    controls : for a continuous system, those to choose among
    """
    criterion = read_criterion(criterion)
    model: Any
    if isinstance(system, Tabular):
        model, criterion = _OnTable(system, cost, features), tabulated(system, criterion)
        x = np.arange(system.size) if states is None else model.read(states, "states")[0]
    else:
        model = _OnSamples(
            system,
            cost,
            features,
            None if states is None else controls,
            getattr(system, "dim", np.shape(states)[-1:][0] if np.ndim(states) > 1 else 1),
        )
        x = model.read(states, "states")[0]

    def at_states(given: Any) -> Array:
        return FLOAT.array(
            given(x) if callable(given) else 0 if given is None else given[x] if given.ndim else given
        ) + np.zeros(len(x))

    basis, (costs, expected) = model.features(x), model.stage(x)
    fit = np.linalg.pinv(basis)
    discount = float(criterion.discount)
    final = at_states(getattr(criterion, "final", None))
    terminal = at_states(criterion.terminal) != 0 if isinstance(criterion, FirstExit) else np.zeros(len(x), bool)
    finite, average = isinstance(criterion, FiniteHorizon), isinstance(criterion, AverageCost)
    limit = getattr(criterion, "steps", read_count(max_iterations, "max_iterations", least=1))
    tolerance = read_float(tolerance, "tolerance", above=0)
    history, residual = deque([fit @ final], maxlen=None if finite else 1), 0.0
    changes: deque[float] = deque(maxlen=11)
    ceiling = (
        1e6
        * (abs(costs[np.isfinite(costs)]).max() + abs(final).max())
        * min(limit, 1 / (1 - discount) if discount < 1 else limit)
    )
    for count in progress(range(1, limit + 1), "backups"):
        old = basis @ history[-1]
        target = np.where(
            terminal,
            final,
            (at_step(costs, limit - count if finite else 0) + discount * expected @ history[-1]).min(axis=1),
        )
        offset = float((target - old).mean()) * average
        target = (old + target - offset) / 2 if average else target
        history.append(fit @ target)
        new = basis @ history[-1]
        residual = max(residual * finite, float(abs(new - target).max()))
        if not abs(new).max() <= ceiling:
            raise ConvergenceError(
                f"Fitted value iteration diverges: after {count} iterations its values exceed any that the costs "
                "allow. The fit amplifies errors; use local features, or fit at the states that the policy visits.",
                history[-1],
            )
        changes.append(abs(new - old).max())
        rate = max((changes[-1] / changes[0]) ** (1 / len(changes)) if changes[0] else 0, discount * (discount < 1))
        if not finite and changes[-1] <= (tolerance * (1 - rate) + 8 * FLOAT.epsilon) * abs(new).max():
            return FittedValue(model, criterion, history[-1], residual, count, offset if average else None)
    if finite:
        return FittedValue(model, criterion, np.array(list(reversed(history))), residual, limit)
    raise ConvergenceError(
        f"Fitted value iteration neither settled nor blew up in {limit} iterations; it may diverge slowly or "
        "oscillate. Change the features.",
        history[-1],
    )
