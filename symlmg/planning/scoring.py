"""The costs of many control sequences at once: compiled for formulas, and step by step for Python functions."""

from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any

import numpy as np

from ..algebra.gausspoly import GaussPoly
from ..codegen import compiler
from ..codegen.routine import Routine
from ..codegen.threads import in_pieces
from ..errors import InputError
from ..fields import Array
from ..fields.reading import is_function
from ..models.costs import effort, required_arguments
from ..models.criteria import FiniteHorizon
from .binding import Bound
from .differentiable import Differentiable
from .simulators import Simulator
from .stages import Stage

LANES = 16

# Bound for each model by `compiler.Loop`.
advance: Any = None
finish: Any = None


class Scorer(ABC):
    #: What the scores leave out of every cost.
    constant = 0.0

    @abstractmethod
    def __call__(self, controls: Array, *, keep_states: bool = False) -> tuple[Array, Array]:
        """For controls (steps, m, samples), each sample's cost, and on request the first sample's states."""


def _rollouts(numbers: Any, x: Array, controls: Array, totals: Array, states: Array) -> None:
    """The arrays' first axes run over blocks of samples, and their last over lanes. ``states`` may be empty."""
    data, tables, discount = numbers
    steps, last = controls.shape[1], len(data) - 1
    for block in range(len(controls)):
        now, total, weight = x[block], totals[block], 1.0
        for t in range(steps):
            given = (now, total, controls[block, t], weight, data[min(t, last)], t)
            advance(*(given + tables + (now, total)))
            weight *= discount
            if block == 0 and len(states):
                for i in range(len(now)):
                    states[t + 1, i] = now[i, 0]
        finish(*((now, total, weight, data[min(steps, last)], steps) + tables + (total,)))  # noqa: RUF005 (for Numba)


@lru_cache(maxsize=64)
def _loop(model: Differentiable) -> tuple[compiler.Loop, int]:
    """The loop, and the operations in each of its steps."""
    running = Routine("advance")
    x, total, u = running.array("x", model.n), running.array("total", 1), running.array("u", model.m)
    weight = running.array("weight")
    following, cost = model.moved(Stage(running, model), x, u)
    running.returns(following=following, new_total=total + weight * cost)

    final = Routine("finish")
    x, total, weight = final.array("x", model.n), final.array("total", 1), final.array("weight")
    final.returns(new_total=total + weight * model.final_cost(Stage(final, model), x))

    steps = {routine.name: compiler.step(routine, LANES, ["x", "total", "u"]) for routine in (running, final)}
    return compiler.Loop(_rollouts, **steps), running.operations()


class FormulaScorer(Scorer):
    """The number of samples must be a multiple of ``LANES``."""

    def __init__(self, bound: Bound, x0: Array) -> None:
        self.numbers, self.x0, self.constant = tuple(bound.numbers), x0, bound.constant
        self.loop, self.operations = _loop(bound.model)

    def __call__(self, controls: Array, *, keep_states: bool = False) -> tuple[Array, Array]:
        steps, m, samples = controls.shape
        blocks = samples // LANES
        controls = np.ascontiguousarray(controls.reshape(steps, m, blocks, LANES).transpose(2, 0, 1, 3))
        x, totals = np.empty((blocks, len(self.x0), LANES)), np.zeros((blocks, LANES))
        states = np.empty((steps + 1 if keep_states else 0, len(self.x0)))
        x[:], states[:1] = self.x0[:, None], self.x0
        rollouts = self.loop.suited_to(2e-6 * steps * blocks)

        def work(first: int, end: int) -> None:
            kept = states if first == 0 else states[:0]
            rollouts(self.numbers, x[first:end], controls[first:end], totals[first:end], kept)

        in_pieces(work, blocks, 1e-10 * self.operations * steps * samples, threaded=self.loop.is_compiled)
        return totals.ravel(), states


class StepwiseScorer(Scorer):
    def __init__(self, criterion: FiniteHorizon, x0: Array, R: Array | None) -> None:
        if criterion.final is not None:
            _require_function(criterion.final)
        self.final, self.discount, self.x0, self.R = criterion.final, float(criterion.discount), x0, R

    @abstractmethod
    def step(self, x: Array, u: Array, t: int, going: Array) -> tuple[Array, Array]:
        """Next states and costs. Samples whose episode ends are cleared in ``going``."""

    def __call__(self, controls: Array, *, keep_states: bool = False) -> tuple[Array, Array]:
        samples = controls.shape[2]
        x, totals, going, states = np.tile(self.x0, (samples, 1)), np.zeros(samples), np.ones(samples, bool), [self.x0]
        with np.errstate(all="ignore"):
            for t, u in enumerate(controls.mT):
                following, costs = self.step(x, u, t, going)
                totals += self.discount**t * (costs if self.R is None else costs + effort(self.R, x, u, t))
                x = following
                states.append(x[0].copy())
            if self.final is not None:
                totals += self.discount ** len(controls) * np.ravel(self.final(x))
        return totals, np.array(states)


class EnvironmentScorer(StepwiseScorer):
    """An environment takes one sample at a time."""

    def __init__(self, simulator: Simulator, criterion: FiniteHorizon, x0: Array, R: Array | None) -> None:
        super().__init__(criterion, x0, R)
        self.simulator = simulator

    def step(self, x: Array, u: Array, t: int, going: Array) -> tuple[Array, Array]:
        following, costs = x.copy(), np.zeros(len(x))
        for i in np.flatnonzero(going):
            following[i], costs[i], ended = self.simulator.step(x[i], u[i])
            going[i] = not ended
        return following, costs


class BatchScorer(StepwiseScorer):
    """For Python functions of batches."""

    def __init__(self, system: Any, cost: Any, criterion: FiniteHorizon, x0: Array, R: Array | None) -> None:
        super().__init__(criterion, x0, R)
        self.system, self.costs = system, cost if isinstance(cost, list | tuple) else [cost] * criterion.steps
        for function in self.costs:
            _require_function(function)

    def _paid(self, x: Array, u: Array, t: int) -> Array:
        cost = self.costs[t]
        if isinstance(cost, GaussPoly):
            return cost(x if cost.dim == x.shape[1] else np.hstack([x, u]))
        return np.ravel(cost(*(x, u, t)[: required_arguments(cost)]))

    def step(self, x: Array, u: Array, t: int, going: Array) -> tuple[Array, Array]:
        system = self.system
        following = system.step(x, u, t) if hasattr(system, "dim") else getattr(system, "step", system)(x, u)
        following, costs = np.reshape(following, x.shape), self._paid(x, u, t)
        # NaN from a state that has already blown up is only a bad sample.
        broken = (np.isnan(following).any(axis=1) | np.isnan(costs)) & (abs(x) < 1e100).all(axis=1)
        if broken.any():
            raise InputError(
                f"The simulator or the cost returned NaN at step {t}, for the state {x[broken.argmax()]} "
                f"and the control {u[broken.argmax()]}; correct it, or give limits."
            )
        return following, costs


def _require_function(cost: Any) -> None:
    if not is_function(cost):
        raise InputError(
            "With a plain function as the system or a cost, cost and final must be functions of batches or GaussPolys."
        )
