"""The cross-entropy method: sample control sequences, keep the best, and refit the sampling distribution."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..algebra.gausspoly import GaussPoly
from ..codegen import compiler
from ..codegen.routine import Routine
from ..codegen.threads import in_pieces
from ..errors import IllPosedError, InputError
from ..fields import FLOAT, Array
from ..fields.matrices import read_symmetric
from ..fields.reading import read_array, read_count, read_float
from ..models.costs import effort
from ..models.criteria import FiniteHorizon
from ..models.policies import read_limits
from ..progress import progress
from .differentiable import Differentiable, bind
from .simulators import Simulator
from .stages import Stage
from .trajectory import Trajectory, read_guess, read_horizon, read_start

LANES = 16
#: Normal numbers are drawn once, and each control of each step takes a random window of them.
POOL = 16_384
MOST_NUMBERS = 200_000_000

# Bound for each model by `compiled` or `interpreted`.
stage: Any = None

#: Takes controls (steps, m, samples), and gives each sample's cost, and on request its states.
Scorer = Callable[[Array, bool], tuple[Array, Array]]


def _rollouts(
    numbers: Any, x0: Array, controls: Array, first: int, end: int, lanes: int, totals: Array, states: Array
) -> None:
    """``states`` receives the first lane's, if it has room."""
    data, tables, discount = numbers
    steps, m, _ = controls.shape
    x = np.empty((len(x0), lanes))
    u = np.zeros((m, lanes))
    following = np.empty((len(x0), lanes))
    costs = np.empty((2, lanes))
    for block in range(first, end, lanes):
        for i in range(len(x0)):
            for lane in range(lanes):
                x[i, lane] = x0[i]
        weight = 1.0
        for t in range(steps + 1):
            for i in range(m):
                for lane in range(lanes):
                    u[i, lane] = controls[t, i, block + lane] if t < steps else 0.0
            for i in range(len(x0) if len(states) else 0):
                states[t, i] = x[i, 0]
            stage(*((x, u, data[min(t, len(data) - 1)], t) + tables + (following, costs)))  # noqa: RUF005
            for lane in range(lanes):
                totals[block + lane] += weight * costs[int(t == steps), lane]
            x, following, weight = following, x, weight * discount


@lru_cache(maxsize=64)
def _kernel(model: Differentiable) -> tuple[Any, int]:
    routine = Routine("stage")
    x, u = routine.array("x", model.n), routine.array("u", model.m)
    following, running, final = model.costs(Stage(routine, model), x, u)
    routine.returns(following=following, costs=[running, final])
    return compiler.compiled(_rollouts, stage=compiler.Lanes(routine, LANES, ["x", "u"])), routine.operations()


def _compiled_scorer(model: Differentiable, numbers: Any, x0: Array) -> Scorer:
    kernel, operations = _kernel(model)

    def score(controls: Array, keep: bool) -> tuple[Array, Array]:
        steps, _, count = controls.shape
        totals, states = np.zeros(count), np.empty(((steps + 1) * keep, len(x0)))
        in_pieces(
            lambda a, b: kernel(numbers, x0, controls, a, b, LANES, totals, states),
            count,
            1e-10 * operations * steps * count,
            LANES,
        )
        return totals, states

    return score


def _batch_scorer(
    system: Any, cost: Any, criterion: FiniteHorizon, x0: Array, R: Any, rng: np.random.Generator
) -> Scorer:
    """For Python functions of batches, or for an environment, which takes one sample at a time."""
    simulator = Simulator(system, cost, None, rng) if hasattr(system, "unwrapped") else None
    final = criterion.final if callable(criterion.final) else None
    if (
        not simulator
        and not all(
            callable(c) and not hasattr(c, "is_Add") for c in (cost if isinstance(cost, list | tuple) else [cost])
        )
    ) or (final is None and criterion.final is not None):
        raise InputError(
            "With a plain function as the system or a cost, cost and final must be functions of batches or GaussPolys."
        )

    def paid(x: Array, u: Array, t: int) -> Array:
        now = cost[t] if isinstance(cost, list | tuple) else cost
        if isinstance(now, GaussPoly):
            return now(x if now.dim == x.shape[1] else np.hstack([x, u]))
        required = [p for p in inspect.signature(now).parameters.values() if p.default is p.empty]
        return np.ravel(now(*(x, u, t)[: len(required)]))

    def score(controls: Array, keep: bool) -> tuple[Array, Array]:
        x, totals, states = np.tile(x0, (controls.shape[2], 1)), np.zeros(controls.shape[2]), [x0]
        going = np.ones(len(x), bool)
        with np.errstate(all="ignore"):
            for t, u in enumerate(controls.mT):
                if simulator:
                    following, costs = x.copy(), np.zeros(len(x))
                    for i in np.flatnonzero(going):
                        following[i], costs[i], ended = simulator.step(x[i], u[i])
                        going[i] = not ended
                else:
                    following = np.reshape(
                        system.step(x, u, t) if hasattr(system, "dim") else getattr(system, "step", system)(x, u),
                        x.shape,
                    )
                    costs = paid(x, u, t)
                    if (
                        broken := (np.isnan(following).any(axis=1) | np.isnan(costs)) & (abs(x) < 1e100).all(axis=1)
                    ).any():
                        raise InputError(
                            f"The simulator or the cost returned NaN at step {t}, for the state {x[broken.argmax()]} "
                            f"and the control {u[broken.argmax()]}; correct it, or give limits."
                        )
                totals += float(criterion.discount) ** t * (costs + (0 if R is None else effort(R, x, u, t)))
                x = following
                states.append(x[0])
            totals += float(criterion.discount) ** len(controls) * (0 if final is None else np.ravel(final(x)))
        return totals, np.array(states)

    return score


def cem(
    system: Any,
    cost: Any,
    criterion: FiniteHorizon,
    x0: Any,
    *,
    controls: Any = None,
    limits: Any = None,
    parameters: Any = None,
    R: Any = None,
    x: Any = None,
    u: Any = None,
    samples: int = 512,
    iterations: int = 100,
    elite: float = 0.1,
    deviation: Any = None,
    rng: Any = None,
) -> Trajectory:
    """The best control sequence found by sampling. It needs no derivatives, and its policy has no feedback.

    The first arguments are those of ``ilqr``. The system may also be a function ``f(x, u)`` of batches, with costs
    ``cost(x, u)`` and ``final(x)``; or a Gymnasium environment, with ``cost=None`` and ``x0=None`` for its
    current state.

    Parameters
    ----------
    samples, iterations : sequences in each round, and rounds
    elite : the share of each round that is kept
    deviation : of the first samples; by default a quarter of the limits' range, or one
    """
    steps, generator = read_horizon(criterion), np.random.default_rng(rng)
    if hasattr(system, "unwrapped"):
        environment = Simulator(system, cost, None, generator)
        x0, limits = environment.start(x0), environment.system.limits if limits is None else limits
        if limits is None:
            raise InputError("The environment has discrete actions; use mcts.")
    start = read_start(x0, getattr(system, "dim", None))
    functions = [c for c in (*(cost if isinstance(cost, list | tuple) else [cost]), criterion.final) if callable(c)]
    if hasattr(system, "control_dim") and all(isinstance(c, GaussPoly) or hasattr(c, "is_Add") for c in functions):
        model, data, tables, _ = bind(system, cost, criterion, None, parameters, R, x, u)
        m = model.m
        score = _compiled_scorer(model, (data, tables, float(criterion.discount)), start.copy())
    else:
        given = getattr(controls, "controls", controls)
        m = getattr(system, "control_dim", None) or (
            np.shape(given)[1]
            if np.ndim(given) == 2
            else max(np.size(side) for side in (*(limits if limits is not None else ()), deviation))
        )
        score = _batch_scorer(
            system, cost, criterion, start, None if R is None else read_symmetric(R, "R", m, varying=True), generator
        )
    bounds, mean = read_limits(limits, m), read_guess(controls, steps, m)
    samples = -(-read_count(samples, "samples", least=4) // LANES) * LANES
    read_count(samples * steps * m, "samples times steps times controls", most=MOST_NUMBERS)
    kept = int(np.clip(read_float(elite, "elite", above=0) * samples, 2, samples - 1))
    rounds = read_count(iterations, "iterations", least=1)
    width = bounds[1] - bounds[0]
    spread = (
        np.where(np.isfinite(width), width / 4, 1)
        if deviation is None
        else FLOAT.array(read_array(deviation, "deviation"))
    )
    spread, best = np.broadcast_to(spread, mean.shape), mean
    pool = generator.standard_normal(max(POOL, 4 * samples) // 2)
    windows = sliding_window_view(np.concatenate([pool, -pool[::-1]]), samples)
    for _ in progress(range(rounds), "rounds", rounds):
        tried = windows[generator.integers(len(windows), size=mean.shape)]
        tried *= spread[..., None]
        tried += mean[..., None]
        tried[..., 0], tried[..., 1] = best, mean
        if limits is not None:
            np.clip(tried, *bounds[..., None], out=tried)
        costs = score(tried, False)[0]
        order = np.argsort(costs)[:kept]
        if not np.isfinite(costs[order[0]]) or costs[order[0]] < -1e100:
            raise IllPosedError(
                "No rollout has a finite cost: the plant overflows, the model gives NaN, or the cost is unbounded. "
                "Give limits or controls=."
            )
        elites = tried[..., order[np.isfinite(costs[order])]]
        # Measuring the spread from the old mean keeps it from collapsing while the mean is still moving.
        gaps, best = elites - mean[..., None], elites[..., 0]
        mean = mean + gaps.mean(axis=-1)
        spread = np.sqrt(np.einsum("tis,tis->ti", gaps, gaps) / gaps.shape[-1])
    totals, states = score(np.repeat(best[..., None], LANES, axis=-1), True)
    return Trajectory(
        states,
        best.copy(),
        float(totals[0]),
        np.zeros((steps, m, len(start))),
        rounds,
        None if limits is None else bounds,
    )
