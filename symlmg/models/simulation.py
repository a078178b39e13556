"""Closed-loop rollouts, in batches."""

import dataclasses
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..algebra.evaluation import read_points
from ..errors import IllPosedError, InputError, LimitError
from ..fields import FLOAT, Array
from ..fields.matrices import read_covariance, read_symmetric
from ..fields.reading import read_array, read_count
from ..progress import progress
from .costs import Costs, effort, state_cost
from .criteria import MOST_STEPS, at_step
from .linear import draw
from .parallel import sweep
from .policies import read_limits
from .records import Record

#: Rollouts run in groups of this size, each with its own random stream, wherever they run.
GROUP = 1024
MOST_NUMBERS = 1_000_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Rollouts(Record):
    """``states`` (steps + 1, ..., n) and ``controls`` (steps, ..., m); costs have the batch's shape.

    Costs are discounted totals, and None where neither the policy nor the call supplied them.
    """

    states: Array
    controls: Array
    batch: tuple[int, ...] = dataclasses.field(repr=False)
    costs: Costs = dataclasses.field(repr=False)

    def _flat(self, array: Array) -> Array:
        return array.reshape(len(array), int(np.prod(self.batch)), *array.shape[1 + len(self.batch) :])

    @cached_property
    def _going(self) -> Array:
        """Whether each rollout has not yet ended at each time."""
        states, terminal = self._flat(self.states), self.costs.terminal
        if terminal is None:
            return np.ones(states.shape[:2], bool)
        return np.logical_and.accumulate([~terminal(x) for x in states])

    def _total(self, stage: Callable[[int], Array]) -> Array:
        discount, total = float(self.costs.discount), np.zeros(self._going.shape[1])
        for t in progress(range(len(self.controls)), "costs", len(self.controls)):
            total += discount**t * np.where(self._going[t], stage(t), 0)
        return total

    @cached_property
    def state_cost(self) -> Any:
        """The running state costs, and the final cost if the run reached its horizon or its exit."""
        costs, states, steps = self.costs, self._flat(self.states), len(self.controls)
        if costs.state is None:
            return None
        running = costs.state
        total = self._total(lambda t: running(states[t], t))
        if costs.final and costs.terminal:
            exits = states[self._going.argmin(axis=0), np.arange(len(total))]
            total += np.where(self._going[-1], 0, costs.final(exits))
        elif costs.final and costs.steps in (None, steps):
            total += float(costs.discount) ** steps * costs.final(states[-1])
        return total.reshape(self.batch)[()]

    @cached_property
    def control_cost(self) -> Any:
        """For a game's policy, the sum of ``KL(passive || policy)``; otherwise the solver's own control cost."""
        if (control := self.costs.control) is None:
            return None
        states, controls = self._flat(self.states), self._flat(self.controls)
        return self._total(lambda t: control(states[t], controls[t], t)).reshape(self.batch)[()]

    @property
    def cost(self) -> Any:
        parts = [part for part in (self.state_cost, self.control_cost) if part is not None]
        return sum(parts) if parts else None


@dataclass(frozen=True)
class _Loop:
    system: Any
    policy: Any
    steps: int
    sample: bool
    adversary: Any
    disturbance: Any
    limits: Any
    cov: Array | None

    def __call__(self, x: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        predicted = x
        if self.cov is not None:
            x = x + draw(self.cov, len(x), rng)
        states, controls = [x], []
        for t in progress(range(self.steps), "simulate", self.steps):
            if _reads_sensors(self.policy):
                u, predicted = self.policy.step(predicted, self._reading(x, t, rng), t)
            else:
                u = self._control(x, t, rng)
            u = self._applied(self._shaped(u, x, "policy"), x, t, rng)
            x = self._following(x, u, t, rng)
            states.append(x)
            controls.append(u)
        return np.stack(states), np.stack(controls) if controls else np.empty((0, *self._shaped(0, x, "").shape))

    def _control(self, x: Array, t: int, rng: np.random.Generator) -> Any:
        options = {"limits": self.limits} if self.limits is not None and hasattr(self.policy, "mode") else {}
        return self.policy.sample(x, t, rng, **options) if self.sample else self.policy(x, t, **options)

    def _applied(self, u: Array, x: Array, t: int, rng: np.random.Generator) -> Array:
        """What the adversary and the limits make of the control."""
        if (adversary := self.adversary) is not None:
            changed = adversary.sample(x, t, rng) if hasattr(adversary, "sample") else adversary(x, u, t)
            u = self._shaped(changed, x, "adversary")
        return u if self.limits is None else np.clip(u, *read_limits(self.limits, u.shape[1]))

    def _following(self, x: Array, u: Array, t: int, rng: np.random.Generator) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            if hasattr(self.system, "step"):
                following = self.system.step(x, u, t, rng=rng)
            else:
                following = np.reshape(self.system(x, u), x.shape)
        if self.disturbance is not None:
            following = following + self.disturbance(x, t)
        if not np.isfinite(following).all():
            cause = "the closed loop is unstable" if np.isfinite(u).all() else "the policy returned NaN"
            raise IllPosedError(f"The state is not finite after step {t}: {cause}. Check the policy and the system.")
        return following

    def _reading(self, x: Array, t: int, rng: np.random.Generator) -> Array:
        sensors = self.system if getattr(self.system, "C", None) is not None else self.policy.system
        y = x @ FLOAT.array(at_step(sensors.C, t)).T
        if sensors.sensor_noise is None:
            return y
        return y + draw(FLOAT.array(at_step(sensors.sensor_noise, t)), len(x), rng)

    def _shaped(self, u: Any, x: Array, source: str) -> Array:
        """One control for each state, from one for all or one for each."""
        u = np.asarray(0 if u is None else u)
        if x.ndim == 1:
            return np.broadcast_to(u, x.shape)
        one_number_each = not u.ndim or (u.ndim != 2 and u.size == len(x))
        m = getattr(self.system, "control_dim", None) or (1 if one_number_each else u.shape[-1])
        if u.size not in (1, m, m * len(x)):
            raise InputError(f"{source} returned shape {u.shape} for {len(x)} states; return ({len(x)}, {m}).")
        return np.broadcast_to(FLOAT.array(u).reshape(-1, min(m, u.size)), (len(x), m))


def _reads_sensors(policy: Any) -> bool:
    return hasattr(policy, "filter_gain")


def _read_policy(policy: Any, sample: bool) -> Any:
    """A solution stands for its controller or its policy."""
    if hasattr(policy, "controller"):
        policy = policy.controller
    elif not _reads_sensors(policy):
        policy = getattr(policy, "policy", policy)
    if not (callable(policy) or _reads_sensors(policy)) or (sample and not hasattr(policy, "sample")):
        raise InputError("policy must be a solution's policy, or a function (x, t); sample=True needs the former.")
    return policy


def _read_starts(system: Any, x0: Any, rollouts: int | None, steps: int) -> tuple[Array, tuple[int, ...]]:
    """One first state for each rollout, and the shape of their batch."""
    x0 = read_array(x0, "x0")
    if hasattr(system, "actions"):
        x, batch = x0.ravel(), x0.shape
    else:
        x, batch = read_points(FLOAT.array(x0), getattr(system, "dim", (x0.shape or (1,))[-1]), "x0")
    if not len(x):
        raise InputError("x0 is empty; give at least one first state.")
    repeats = 1 if rollouts is None else read_count(rollouts, "rollouts", least=1)
    if (steps + 1) * x.size * repeats > MOST_NUMBERS:
        raise LimitError(f"The states would pass the limit of {MOST_NUMBERS:,} numbers; use fewer rollouts or steps.")
    if rollouts is None:
        return x, batch
    return x[None].repeat(repeats, axis=0).reshape(-1, *x.shape[1:]), (repeats, *batch)


def simulate(
    system: Any,
    policy: Any,
    x0: Any,
    steps: int,
    *,
    rng: Any = None,
    rollouts: int | None = None,
    cov: Any = None,
    sample: bool = False,
    adversary: Any = None,
    disturbance: Callable[[Array, int], Any] | None = None,
    limits: Any = None,
    cost: Any = None,
    R: Any = None,
    executor: Executor | None = None,
) -> Rollouts:
    """Run a policy on a plant, which need not be the one that the policy was made for.

    Parameters
    ----------
    system : any of the library's systems, or a function ``f(x, u)`` of batches
    policy : called as ``policy(x, t)`` on batches; or ``lqg(...).controller``, which is given noisy readings
    x0 : one first state or a batch; ``rollouts`` repeats each, and ``cov`` scatters them
    sample : draw controls with ``policy.sample``; the game's guarantees are about those
    adversary : ``solution.adversary``, or a function ``(x, u, t)`` that returns the control that is applied
    disturbance : a function ``(x, t)`` whose result is added to the next state
    limits : ``(lower, upper)`` for the controls
    cost, R : a state cost, and the matrix of a control cost ``u'Ru/2``, to report in place of the policy's own
    executor : where to run groups of 1,024 rollouts
    """
    steps, policy = read_count(steps, "steps", most=MOST_STEPS), _read_policy(policy, sample)
    if not (hasattr(system, "step") or callable(system)):
        raise InputError(
            f"system is a {type(system).__name__}; give a system or a function f(x, u). For a Grid, give its .system."
        )
    x, batch = _read_starts(system, x0, rollouts, steps)
    cov = None if cov is None else FLOAT.array(read_covariance(cov, "cov", x.shape[-1]))
    loop = _Loop(system, policy, steps, sample, adversary, disturbance, limits, cov)
    groups = sweep(loop, np.split(x, range(GROUP, len(x), GROUP)), executor=executor, rng=np.random.default_rng(rng))
    states, controls = (np.concatenate(parts, axis=1) for parts in zip(*groups))

    costs = getattr(policy.policy if _reads_sensors(policy) else policy, "costs", None) or Costs()
    if cost is not None:
        cost = read_array(cost, "cost") if hasattr(system, "actions") and not callable(cost) else cost
        costs = dataclasses.replace(costs, state=partial(state_cost, cost), final=None)
    if R is not None:
        R = read_symmetric(R, "R", controls.shape[-1], varying=True)
        costs = dataclasses.replace(costs, control=partial(effort, R))
    states, controls = (part.reshape(len(part), *batch, *part.shape[2:]) for part in (states, controls))
    return Rollouts(states, controls, batch, costs)
