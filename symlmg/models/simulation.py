"""Closed-loop rollouts, in batches."""

import dataclasses
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from symlmg.algebra.numeric.evaluation import read_points
from symlmg.errors import IllPosedError, InputError, LimitError
from symlmg.fields import FLOAT, Array
from symlmg.fields.choice import require_numbers
from symlmg.inputs.limits import read_limits
from symlmg.inputs.matrices import read_covariance, read_symmetric
from symlmg.inputs.reading import is_function, read_array, read_count, read_flag, read_floats, read_function, read_rng
from symlmg.inputs.returned import read_batch
from symlmg.progress import progress

from .costs import Costs, effort, state_cost
from .criteria import MOST_STEPS, at_step, read_step, varying
from .linear import draw
from .parallel import sweep
from .policies import GaussianPolicy
from .rollouts import Rollouts

#: Rollouts run in groups of this size, each with its own random stream, wherever they run.
GROUP = 1024
MOST_NUMBERS = 1_000_000_000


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
                u, predicted = self._estimated(predicted, self._reading(x, t, rng), t)
            else:
                u = self._control(x, t, rng)
            u = self._applied(self._shaped(u, x, "policy"), x, t, rng)
            x = self._following(x, u, t, rng)
            states.append(x)
            controls.append(u)
        return np.stack(states), np.stack(controls) if controls else np.empty((0, *self._shaped(0, x, "").shape))

    def _estimated(self, predicted: Array, y: Array, t: int) -> tuple[Array, Array]:
        """A controller knows its actuators' limits, so it predicts with the clipped control."""
        u, predicted = self.policy.step(predicted, y, t)
        clipped = self._clipped(u)
        return clipped, predicted + (clipped - u) @ FLOAT.array(at_step(self.policy.system.B, t)).T

    def _control(self, x: Array, t: int, rng: np.random.Generator) -> Any:
        """A policy that searches does so within the limits. Affine feedback keeps its own, and is clipped later."""
        searches = hasattr(self.policy, "mode") and not isinstance(self.policy, GaussianPolicy)
        options = {"limits": self.limits} if self.limits is not None and searches else {}
        return self.policy.sample(x, t, rng, **options) if self.sample else self.policy(x, t, **options)

    def _clipped(self, u: Array) -> Array:
        return u if self.limits is None else np.clip(u, *read_limits(self.limits, u.shape[1]))

    def _applied(self, u: Array, x: Array, t: int, rng: np.random.Generator) -> Array:
        """What the adversary and the limits make of the control."""
        if (adversary := self.adversary) is not None:
            changed = adversary.sample(x, t, rng) if hasattr(adversary, "sample") else adversary(x, u, t)
            u = self._shaped(changed, x, "adversary")
        return self._clipped(u)

    def _following(self, x: Array, u: Array, t: int, rng: np.random.Generator) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            if hasattr(self.system, "step"):
                following = self.system.step(x, u, t, rng=rng)
            else:
                following = read_batch(self.system(x, u), "system", *x.shape).copy()
        if self.disturbance is not None:
            following = following + read_batch(self.disturbance(x, t), "disturbance", *x.shape)
        if not np.isfinite(following).all():
            cause = "the closed loop is unstable" if np.isfinite(u).all() else "the policy returned NaN"
            raise IllPosedError(f"The state is not finite after step {t}: {cause}. Check the policy and the system.")
        return following

    def _reading(self, x: Array, t: int, rng: np.random.Generator) -> Array:
        sensors = self.system if getattr(self.system, "C", None) is not None else self.policy.system
        if sensors.C.shape[-1] != x.shape[1]:
            raise InputError(f"policy has sensors for {sensors.C.shape[-1]} states, not {x.shape[1]}; give system a C.")
        read_step(t, min(varying(C=(sensors.C, 2), noise=(sensors.sensor_noise, 2)).values(), default=None))
        y = x @ FLOAT.array(at_step(sensors.C, t)).T
        if sensors.sensor_noise is None:
            return y
        return y + draw(FLOAT.array(at_step(sensors.sensor_noise, t)), len(x), rng)

    def _shaped(self, u: Any, x: Array, source: str) -> Array:
        """One control for each state, from one for all or one for each."""
        m = 1 if x.ndim == 1 else getattr(self.system, "control_dim", None)
        if u is None and m:
            raise InputError(f"{source} returned None; return the controls.")
        u = 0 if u is None else u
        if x.ndim == 1:
            return _indices(read_batch(u, source, len(x), 1)[:, 0], f"What {source} returned", self.system.actions)
        if not m:
            shape = read_array(u, f"What {source} returned", allow="nan inf", copy=False).shape
            m = 1 if shape in ((), (len(x),)) else shape[-1]
        return read_batch(u, source, len(x), m)


def _indices(value: Array, name: str, count: int) -> Array:
    from .finite import read_indices

    return read_indices(value, name, count)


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
    return policy if sample or _reads_sensors(policy) else read_function(policy, "policy", "x", "t")


def _read_starts(system: Any, x0: Any, rollouts: int | None, steps: int) -> tuple[Array, tuple[int, ...]]:
    """One first state for each rollout, and the shape of their batch."""
    x0 = read_array(x0, "x0")
    require_numbers("simulate", x0)
    if hasattr(system, "actions"):
        x, batch = _indices(x0, "x0", system.size).ravel(), x0.shape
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


def _require_usable(system: Any, adversary: Any, disturbance: Any, **continuous: Any) -> None:
    if not (hasattr(system, "step") or callable(system)):
        raise InputError(
            f"system is a {type(system).__name__}; give a system or a function f(x, u). For a Grid, give its .system."
        )
    require_numbers("simulate", system)
    if not hasattr(system, "step"):
        read_function(system, "system", "x", "u")
    if adversary is not None and not hasattr(adversary, "sample"):
        read_function(adversary, "adversary", "x", "u", "t")
    if disturbance is not None:
        read_function(disturbance, "disturbance", "x", "t")
    for name, value in {**continuous, "disturbance": disturbance}.items():
        if value is not None and hasattr(system, "actions"):
            raise InputError(f"{name} has no meaning for numbered states and actions; leave it out.")


def _require_covered(steps: int, name: str, length: int) -> None:
    if length < steps:
        raise InputError(f"{name} has {length} time steps but the run has {steps}; give one for each step.")


def _read_state_cost(cost: Any, system: Any, steps: int) -> Any:
    """A function of the state or one for each step; on a finite system, a table."""
    listed = isinstance(cost, list | tuple)
    if all(map(is_function, cost if listed else [cost])):
        require_numbers("cost", cost)
        _require_covered(steps, "cost", len(cost) if listed else steps)
        return cost
    if not hasattr(system, "actions"):
        raise InputError("cost must be a GaussPoly, a function of a batch of states, or a list with one for each step.")
    table = read_floats(cost, "cost", allow="inf")
    if table.shape[-1:] != (system.size,) or table.ndim > 2:
        raise InputError(f"cost has shape {table.shape}; give one number for each of the {system.size} states.")
    _require_covered(steps, "cost", len(table) if table.ndim == 2 else steps)
    return table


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
    steps, sample = read_count(steps, "steps", most=MOST_STEPS), read_flag(sample, "sample")
    policy = _read_policy(policy, sample)
    _require_usable(system, adversary, disturbance, cov=cov, limits=limits, R=R)
    x, batch = _read_starts(system, x0, rollouts, steps)
    cov = None if cov is None else read_covariance(cov, "cov", x.shape[-1])
    require_numbers("simulate", cov, policy)
    costs = getattr(policy.policy if _reads_sensors(policy) else policy, "costs", None) or Costs()
    if cost is not None:
        costs = dataclasses.replace(costs, state=partial(state_cost, _read_state_cost(cost, system, steps)), final=None)

    loop = _Loop(
        system, policy, steps, sample, adversary, disturbance, limits, None if cov is None else FLOAT.array(cov)
    )
    groups = sweep(loop, np.split(x, range(GROUP, len(x), GROUP)), executor=executor, rng=read_rng(rng))
    states, controls = (np.concatenate(parts, axis=1) for parts in zip(*groups))
    if R is not None:
        R = read_symmetric(R, "R", controls.shape[-1], varying=True)
        require_numbers("R", R)
        _require_covered(steps, "R", len(R) if R.ndim == 3 else steps)
        costs = dataclasses.replace(costs, control=partial(effort, R))
    states, controls = (part.reshape(len(part), *batch, *part.shape[2:]) for part in (states, controls))
    return Rollouts(states, controls, batch, costs)
