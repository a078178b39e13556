"""Fitted value iteration: back up at some states, and fit the result by least squares on a basis of features."""

import dataclasses
from collections import deque
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..errors import ConvergenceError
from ..fields import FLOAT, Array
from ..fields.reading import read_count, read_float
from ..models.criteria import AverageCost, Criterion, FiniteHorizon, at_step, read_criterion, read_step
from ..models.finite import Tabular
from ..models.records import Record
from ..progress import progress
from ..tabular.problem import tabulated
from .features import SampledFeatures, TableFeatures


@dataclass(frozen=True, eq=False, repr=False)
class FittedValue(Record):
    """The features' ``weights``, with a row for each time of a finite horizon, and the fit's largest ``residual``."""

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
        if isinstance(self.model, TableFeatures):
            return self.weights @ self.model.table.T
        functions = [partial(self._value, row) for row in np.atleast_2d(self.weights)]
        return tuple(functions) if self.weights.ndim > 1 else functions[0]

    def policy(self, x: Any, t: int | None = None) -> Array:
        """The greedy action or control."""
        t = read_step(t, getattr(self.criterion, "steps", None))
        rows, shape = self.model.read(x, "x")
        costs, expected = self.model.stage(rows)
        following = float(self.criterion.discount) * at_step(self.weights, t + 1, 1)
        best = (at_step(costs, t) + expected @ following).argmin(axis=1)
        return self.model.controls[best].reshape(shape + self.model.controls.shape[1:])[()]


class _Iteration:
    def __init__(self, model: TableFeatures | SampledFeatures, x: Array, criterion: Criterion, limit: int) -> None:
        self.model, self.criterion, self.limit, self.discount = model, criterion, limit, float(criterion.discount)
        self.basis, (self.costs, self.expected) = model.features(x), model.stage(x)
        self.projection = np.linalg.pinv(self.basis)
        self.final = _at_states(getattr(criterion, "final", None), x)
        self.terminal = _at_states(getattr(criterion, "terminal", None), x) != 0
        paying_steps = min(limit, 1 / (1 - self.discount)) if self.discount < 1 else limit
        self.ceiling = 1e6 * paying_steps * (abs(self.costs[np.isfinite(self.costs)]).max() + abs(self.final).max())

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

    def over_horizon(self) -> FittedValue:
        history, residual = [self.projection @ self.final], 0.0
        for count in progress(range(1, self.limit + 1), "backups", self.limit):
            target = self._backup(history[-1], self.limit - count)
            weights, values = self._fit(target, count)
            history.append(weights)
            residual = max(residual, float(abs(values - target).max()))
        return FittedValue(self.model, self.criterion, np.array(history[::-1]), residual, self.limit)

    def until_settled(self, tolerance: float) -> FittedValue:
        (weights, values), average = self._fit(self.final, 0), None
        changes: deque[float] = deque(maxlen=11)
        for count in progress(range(1, self.limit + 1), "backups"):
            old, target = values, self._backup(weights)
            if isinstance(self.criterion, AverageCost):
                # Half steps keep a periodic chain from oscillating.
                average = float((target - old).mean())
                target = (old + target - average) / 2
            weights, values = self._fit(target, count)
            changes.append(abs(values - old).max())
            observed = (changes[-1] / changes[0]) ** (1 / len(changes)) if changes[0] else 0
            rate = max(observed, self.discount) if self.discount < 1 else observed
            if changes[-1] <= (tolerance * (1 - rate) + 8 * FLOAT.epsilon) * abs(values).max():
                residual = float(abs(values - target).max())
                return FittedValue(self.model, self.criterion, weights, residual, count, average)
        raise ConvergenceError(
            f"Fitted value iteration neither settled nor blew up in {self.limit} iterations; it may diverge slowly or "
            "oscillate. Change the features.",
            weights,
        )


def _at_states(given: Any, x: Array) -> Array:
    """A function, a table, a number or None, at these states."""
    if given is None:
        return np.zeros(len(x))
    values = given(x) if callable(given) else given[x] if given.ndim else given
    return np.broadcast_to(FLOAT.array(values).ravel(), len(x))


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
    model: TableFeatures | SampledFeatures
    if isinstance(system, Tabular):
        model, criterion = TableFeatures(system, cost, features), tabulated(system, criterion)
        states = np.arange(system.size) if states is None else states
    else:
        model = SampledFeatures(system, cost, features, states, controls)
    x = model.read(states, "states")[0]
    if isinstance(criterion, FiniteHorizon):
        return _Iteration(model, x, criterion, criterion.steps).over_horizon()
    limit = read_count(max_iterations, "max_iterations", least=1)
    return _Iteration(model, x, criterion, limit).until_settled(read_float(tolerance, "tolerance", above=0))
