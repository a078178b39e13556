"""The costs of many control sequences at once: compiled for formulas, and step by step for Python functions."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from symlmg.codegen.kernel import Kernel
from symlmg.codegen.threads import in_pieces
from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.staging import staged
from symlmg.inputs.returned import read_batch
from symlmg.models.costs import effort
from symlmg.models.rollouts import rollout
from symlmg.planning.environments import Environment
from symlmg.planning.problem_structure import Bound
from symlmg.planning.simulators import private, read_cost
from symlmg.planning.trajectories.rollout import Samples, compiled_rollout
from symlmg.planning.trajectories.stages import RolloutModel, StageData

LANES = 16


class AddedCosts(NamedTuple):
    """What a scorer adds to the running costs that it calls."""

    R: Array | None
    final: Callable[[Array], Any]
    discount: float

    def effort(self, u: Array, t: int) -> Any:
        return 0.0 if self.R is None else effort(self.R, u, u, t)


def alone(controls: Array) -> Array:
    """One sequence as a batch."""
    return np.repeat(controls[..., None], LANES, axis=-1)


class Scorer(ABC):
    #: What the scores leave out of every cost.
    constant = 0.0

    @abstractmethod
    def __call__(self, controls: Array, *, keep_states: bool = False) -> tuple[Array, Array]:
        """For controls (steps, m, samples), each sample's cost, and on request the first sample's states."""


class _OpenLoop(NamedTuple):
    """One sample's controls. It keeps the states, if there is room for them."""

    controls: Samples
    states: Array | None
    sample: int
    m: int

    def control(self, field: Field, state: Array, t: int) -> Array:
        return self.controls.get(t, self.sample, self.m)

    def arrive(self, field: Field, state: Array, t: int) -> Array:
        if self.states is not None:
            self.states[t] = state
        return state


@staged
def _score(
    field: Field,
    numbers: StageData,
    x0: Array,
    controls: Samples,
    states: Array,
    totals: Array,
    first: int,
    *,
    model: RolloutModel,
) -> None:
    """The costs of the samples from ``first`` on, and the states of the first of all if there is room for them."""
    steps = len(controls.flat) // (controls.runs * model.m)
    for i in field.lanes(len(totals)):
        totals[i] = compiled_rollout(
            field, numbers, x0, steps, _OpenLoop(controls, None, first + i, model.m), model=model
        )
    if len(states) > 0:
        compiled_rollout(field, numbers, x0, steps, _OpenLoop(controls, states, 0, model.m), model=model)


SCORE = Kernel(_score, lengths=["numbers", "controls", "states", "totals"])


class FormulaScorer(Scorer):
    def __init__(self, bound: Bound, x0: Array) -> None:
        self.numbers, self.model, self.x0, self.constant = bound.numbers, bound.model, x0, bound.constant

    def __call__(self, controls: Array, *, keep_states: bool = False) -> tuple[Array, Array]:
        steps, m, count = controls.shape
        n = len(self.x0)
        samples = Samples.of(controls)
        totals, states = np.empty(count), np.empty((steps + 1 if keep_states else 0, n))

        def work(first: int, end: int) -> None:
            kept = states if first == 0 else states[:0]
            SCORE(FLOAT, self.numbers, self.x0, samples, kept, totals[first:end], first, model=self.model)

        in_pieces(work, count, 1e-9 * (n + m) * steps * count, multiple=LANES)
        return totals, states


class BatchScorer(Scorer):
    """For Python functions of batches."""

    def __init__(self, dynamics: Callable[..., Any], cost: Callable[..., Any], costs: AddedCosts, x0: Array) -> None:
        self.dynamics, self.cost, self.costs, self.x0 = dynamics, cost, costs, x0

    def stage(self, x: Array, u: Array, t: int) -> tuple[Array, Array]:
        """The next states and the costs."""
        following = _batch(self.dynamics, "system", len(self.x0), (x, u), t)
        return following, _batch(self.cost, "cost", 1, (x, u), t)[:, 0] + self.costs.effort(u, t)

    def final(self, x: Array) -> Array:
        return _batch(self.costs.final, "final", 1, (x,))[:, 0]

    def run(self, control: Callable[[Array, int], Array], steps: int, samples: int) -> tuple[Array, Array, Array]:
        """Each sample's cost, and the first one's states and controls."""
        totals = np.zeros(samples)
        states = [self.x0]
        controls = []

        def move(x: Array, u: Array, t: int) -> Array:
            following, paid = self.stage(x, u, t)
            if np.isnan(following.sum() + paid.sum()):
                _require_blown_up(np.isnan(following).any(axis=1) | np.isnan(paid), x, u, t)
            totals[:] += self.costs.discount**t * paid
            return following

        last = np.tile(self.x0, (samples, 1))
        with np.errstate(all="ignore"):
            for _, _, u, last in rollout(np.tile(self.x0, (samples, 1)), steps, control, move):
                states.append(last[0].copy())
                controls.append(u[0].copy())
            totals += self.costs.discount**steps * self.final(last)
        return totals, np.array(states), np.array(controls)

    def __call__(self, controls: Array, *, keep_states: bool = False) -> tuple[Array, Array]:
        return self.run(lambda x, t: controls[t].T, len(controls), controls.shape[-1])[:2]


def _require_blown_up(has_nan: Array, x: Array, u: Array, t: int) -> None:
    """NaN from a state that has already blown up is only a bad sample."""
    if (broken := has_nan & (abs(x) < 1e100).all(axis=1)).any():
        raise InputError(
            f"The simulator or the cost returned NaN at step {t}, for the state {x[broken.argmax()]} "
            f"and the control {u[broken.argmax()]}; correct it, or give limits."
        )


class EnvironmentScorer(Scorer):
    """An environment takes one sample at a time. After the end of an episode, the state stays and nothing is paid."""

    def __init__(
        self, environment: Environment, cost: Callable[..., Any] | None, costs: AddedCosts, start: Any
    ) -> None:
        self.environment, self.cost, self.costs, self.start = environment, cost, costs, start

    def _episode(self, controls: Array) -> tuple[float, list[Any]]:
        total, states = 0.0, [self.start]
        for t, u in enumerate(controls):
            following, paid, ended = self.environment.step(states[-1], u, t)
            if self.cost is not None:
                paid = self.cost(private(states[-1]), u.copy(), t)
            paid = read_cost(paid, "The environment", states[-1], allow_infinity=True)
            total += self.costs.discount**t * (paid + self.costs.effort(u, t))
            states.append(following)
            if ended:
                break
        return total, states

    def __call__(self, controls: Array, *, keep_states: bool = False) -> tuple[Array, Array]:
        totals, paths = zip(*map(self._episode, controls[..., : 1 if keep_states else None].transpose(2, 0, 1)))
        ends = np.array([np.ravel(path[-1]) for path in paths], dtype=float)
        shares = self.costs.discount ** np.array([len(path) - 1 for path in paths])
        first = np.array([np.ravel(state) for state in paths[0]], dtype=float)
        states = first[np.minimum(np.arange(len(controls) + 1), len(first) - 1)]
        return np.array(totals) + shares * _batch(self.costs.final, "final", 1, (ends,))[:, 0], states


def _batch(function: Callable[..., Any], name: str, width: int, batches: tuple[Array, ...], *others: Any) -> Array:
    """A row for each sample. The function is given copies, which it may change."""
    if len(batches[0]) == batches[0].shape[1] > 1:
        # In a square batch, a transposed result would go unnoticed.
        return _batch(function, name, width, tuple(np.vstack([batch, batch[:1]]) for batch in batches), *others)[:-1]
    count = len(batches[0])
    returned = function(*(batch.copy() for batch in batches), *others)
    rows = read_batch(returned, name, count, width)
    if np.size(returned) < rows.size:
        alone = read_batch(function(*(batch[-1:].copy() for batch in batches), *others), name, 1, width)
        if not np.array_equal(alone[0], rows[0], equal_nan=True):
            raise InputError(f"{name} returned one result for a batch of {count} states; return one for each row.")
    return rows
