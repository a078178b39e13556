"""Closed-loop rollouts, in batches."""

import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from symlmg.errors import IllPosedError, InputError, LimitError
from symlmg.fields import FLOAT, Array
from symlmg.fields.symbols import require_numbers
from symlmg.inputs.durations import read_step
from symlmg.inputs.limits import read_limits
from symlmg.inputs.matrices import read_covariance, read_symmetric
from symlmg.inputs.points import read_points
from symlmg.inputs.reading import (
    is_function,
    read_array,
    read_count,
    read_flag,
    read_floats,
    read_function,
    read_indices,
    read_rng,
)
from symlmg.inputs.returned import checked_call, read_batch
from symlmg.inputs.types import Limits, Numbers, Seed, StateFunction
from symlmg.progress import progress

from .affine_loop import is_affine_loop, run_affine_loop
from .costs import Costs, effort, state_cost
from .criteria import MOST_STEPS, at_step, varying
from .linear import draw
from .parallel import sweep
from .policies import GaussianPolicy
from .protocols import (
    Controller,
    Dynamics,
    FormulaSystem,
    HasController,
    HasPolicy,
    ModalPolicy,
    NumberedSystem,
    PolicyWithMemory,
    RandomPolicy,
    SensorPolicy,
    System,
)
from .rollouts import Rollouts, rollout

#: Rollouts run in groups of this size, each with its own random stream, wherever they run.
GROUP = 1024
MOST_NUMBERS = 1_000_000_000


@dataclass(frozen=True)
class _ClosedLoop:
    system: Any
    policy: Any
    steps: int
    sample: bool
    adversary: Any
    disturbance: Any
    limits: Any
    cov: Array | None

    def __call__(self, x: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        predicted = self.policy.start(x, self.cov) if self._reads_sensors else None

        def control(x: Array, t: int) -> Array:
            nonlocal predicted
            if self._reads_sensors:
                u, predicted = self.policy.step(predicted, self._reading(x, t, rng), t, limits=self.limits)
            else:
                u = self._control(x, t, rng)
            return self._applied(self._shaped(u, x, "policy"), x, t, rng)

        states = [x if self.cov is None else x + draw(self.cov, len(x), rng)]
        if self._is_affine:
            return _finite(*run_affine_loop(self.system, self.policy, states[0], self.steps, self.limits, rng))
        controls = []
        run = rollout(states[0], self.steps, control, partial(self._following, rng=rng))
        for _, _, u, following in progress(run, "simulate", self.steps):
            states.append(following)
            controls.append(u)
        return np.stack(states), np.stack(controls) if controls else np.empty((0, *self._shaped(0, x, "").shape))

    def apart(self, x: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """With a copy of a controller that has memory."""
        return dataclasses.replace(self, policy=self.policy.fresh())(x, rng)

    @cached_property
    def _reads_sensors(self) -> bool:
        return isinstance(self.policy, SensorPolicy)

    @cached_property
    def _is_affine(self) -> bool:
        is_plain = not self.sample and self.adversary is None and self.disturbance is None
        return is_plain and is_affine_loop(self.system, self.policy, self.steps)

    @cached_property
    def _has_step(self) -> bool:
        return isinstance(self.system, System)

    @cached_property
    def _policy_options(self) -> dict[str, Any]:
        """A policy that searches does so within the limits. Affine feedback keeps its own, and is clipped later."""
        searches = isinstance(self.policy, ModalPolicy) and not isinstance(self.policy, GaussianPolicy)
        return {"limits": self.limits} if self.limits is not None and searches else {}

    def _control(self, x: Array, t: int, rng: np.random.Generator) -> Any:
        if self.sample:
            return self.policy.sample(x, t, rng, **self._policy_options)
        return _call(partial(self.policy, **self._policy_options), "policy", t, x, t)

    def _clipped(self, u: Array) -> Array:
        return u if self.limits is None else np.clip(u, *read_limits(self.limits, u.shape[1]))

    def _applied(self, u: Array, x: Array, t: int, rng: np.random.Generator) -> Array:
        """What the adversary and the limits make of the control."""
        if (adversary := self.adversary) is not None:
            changed = (
                adversary.sample(x, t, rng)
                if isinstance(adversary, RandomPolicy)
                else _call(adversary, "adversary", t, x, u, t)
            )
            u = self._shaped(changed, x, "adversary")
        return self._clipped(u)

    def _following(self, x: Array, u: Array, t: int, rng: np.random.Generator) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            if self._has_step:
                following = self.system.step(x, u, t, rng=rng)
            else:
                following = read_batch(_call(self.system, "system", t, x, u), "system", *x.shape).copy()
        if self.disturbance is not None:
            following = following + read_batch(_call(self.disturbance, "disturbance", t, x, t), "disturbance", *x.shape)
        _require_finite(following, u, t)
        return following

    def _reading(self, x: Array, t: int, rng: np.random.Generator) -> Array:
        own = getattr(self.system, "sensors" if isinstance(self.system, FormulaSystem) else "C", None)
        sensors = self.policy.system if own is None else self.system
        if sensors.dim != x.shape[1]:
            raise InputError(f"policy has sensors for {sensors.dim} states, not {x.shape[1]}; give system its own.")
        if isinstance(sensors, FormulaSystem):
            return sensors.readings(x, rng=rng)
        sensors.require_independent_noises()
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
            return read_indices(read_batch(u, source, len(x), 1)[:, 0], f"What {source} returned", self.system.actions)
        if not m:
            shape = read_array(u, f"What {source} returned", allow="nan inf", copy=False).shape
            m = 1 if shape in ((), (len(x),)) else shape[-1]
        return read_batch(u, source, len(x), m)


def _require_finite(following: Array, u: Array, t: int) -> None:
    if not np.isfinite(following).all():
        cause = "the closed loop is unstable" if np.isfinite(u).all() else "the policy returned NaN"
        raise IllPosedError(f"The state is not finite after step {t}: {cause}. Check the policy and the system.")


def _finite(states: Array, controls: Array) -> tuple[Array, Array]:
    """A whole run. Its control overflows only because its state has grown."""
    if not np.isfinite(states[1:]).all():
        t = int(np.isfinite(states[1:]).all(axis=(1, 2)).argmin())
        _require_finite(states[t + 1], states[t], t)
    return states, controls


def _call(function: Callable[..., Any], source: str, t: int, x: Array, *others: Any) -> Any:
    """The first step also checks that the function takes batches."""
    return function(x, *others) if t else checked_call(function, source, x, *others)


def _read_policy(policy: Any, sample: bool) -> Any:
    """A solution stands for its controller or its policy."""
    if isinstance(policy, HasController):
        policy = policy.controller
    elif isinstance(policy, HasPolicy) and not isinstance(policy, SensorPolicy):
        policy = policy.policy
    reads_sensors = isinstance(policy, SensorPolicy)
    if not (callable(policy) or reads_sensors) or (sample and not isinstance(policy, RandomPolicy)):
        raise InputError("policy must be a solution's policy, or a function (x, t); sample=True needs the former.")
    return policy if sample or reads_sensors else read_function(policy, "policy", "x", "t")


def _read_starts(system: Any, x0: Any, rollouts: int | None, steps: int) -> tuple[Array, tuple[int, ...]]:
    """One first state for each rollout, and the shape of their batch."""
    x0 = read_array(x0, "x0")
    require_numbers("simulate", x0)
    if isinstance(system, NumberedSystem):
        x, batch = read_indices(x0, "x0", system.size).ravel(), x0.shape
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
    if not (isinstance(system, System) or callable(system)):
        raise InputError(
            f"system is a {type(system).__name__}; give a system or a function f(x, u). For a Grid, give its .system."
        )
    require_numbers("simulate", system)
    if not isinstance(system, System):
        read_function(system, "system", "x", "u")
    if adversary is not None and not isinstance(adversary, RandomPolicy):
        read_function(adversary, "adversary", "x", "u", "t")
    if disturbance is not None:
        read_function(disturbance, "disturbance", "x", "t")
    for name, value in {**continuous, "disturbance": disturbance}.items():
        if value is not None and isinstance(system, NumberedSystem):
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
    if not isinstance(system, NumberedSystem):
        raise InputError("cost must be a GaussPoly, a function of a batch of states, or a list with one for each step.")
    table = read_floats(cost, "cost", allow="inf")
    if table.shape[-1:] != (system.size,) or table.ndim > 2:
        raise InputError(f"cost has shape {table.shape}; give one number for each of the {system.size} states.")
    _require_covered(steps, "cost", len(table) if table.ndim == 2 else steps)
    return table


def simulate(
    system: Dynamics,
    policy: Controller,
    x0: Numbers,
    steps: int,
    *,
    rng: Seed = None,
    rollouts: int | None = None,
    cov: Numbers | None = None,
    sample: bool = False,
    adversary: RandomPolicy | Callable[[Array, Array, int], Numbers] | None = None,
    disturbance: Callable[[Array, int], Numbers] | None = None,
    limits: Limits | None = None,
    cost: StateFunction | Sequence[StateFunction] | Numbers | None = None,
    R: Numbers | None = None,
    executor: Executor | None = None,
) -> Rollouts:
    """Run a policy on a plant, which need not be the one that the policy was made for.

    Parameters
    ----------
    system : any of the library's systems, or a function ``f(x, u)`` of batches
    policy : called as ``policy(x, t)`` on batches; or ``lqg(...).controller``, which is given noisy readings
    x0 : one first state (n,) or a batch (..., n); ``rollouts`` repeats each, and ``cov`` (n, n) scatters them
    steps : how many steps to take
    rng : a seed or a generator, for all noise
    sample : draw controls with ``policy.sample``; the game's guarantees are about those
    adversary : ``solution.adversary``, or a function ``(x, u, t)`` that returns the control that is applied
    disturbance : a function ``(x, t)`` whose result is added to the next state
    limits : ``(lower, upper)`` for the controls
    cost, R : a state cost, and the matrix of a control cost ``u'Ru/2``, to report in place of the policy's own
    executor : where to run groups of 1,024 rollouts

    Returns
    -------
    ``Rollouts``, with ``states`` (steps + 1, ..., n), ``controls`` (steps, ..., m) and their costs.

    >>> import symlmg as sl
    >>> sl.simulate(sl.LinearSystem(1, 1), lambda x, t: -x / 2, x0=8, steps=3).states.ravel()
    array([8., 4., 2., 1.])
    """
    steps, sample = read_count(steps, "steps", most=MOST_STEPS), read_flag(sample, "sample")
    policy = _read_policy(policy, sample)
    _require_usable(system, adversary, disturbance, cov=cov, limits=limits, R=R)
    x, batch = _read_starts(system, x0, rollouts, steps)
    cov = None if cov is None else read_covariance(cov, "cov", x.shape[-1])
    require_numbers("simulate", cov, policy)
    costs = getattr(policy.policy if isinstance(policy, SensorPolicy) else policy, "costs", None) or Costs()
    if cost is not None:
        costs = dataclasses.replace(costs, state=partial(state_cost, _read_state_cost(cost, system, steps)), final=None)

    loop = _ClosedLoop(
        system, policy, steps, sample, adversary, disturbance, limits, None if cov is None else FLOAT.array(cov)
    )
    run = loop.apart if executor is not None and isinstance(policy, PolicyWithMemory) else loop
    groups = sweep(run, np.split(x, range(GROUP, len(x), GROUP)), executor=executor, rng=read_rng(rng))
    states, controls = (np.concatenate(parts, axis=1) for parts in zip(*groups))
    if R is not None:
        R = read_symmetric(R, "R", controls.shape[-1], varying=True)
        require_numbers("R", R)
        _require_covered(steps, "R", len(R) if R.ndim == 3 else steps)
        costs = dataclasses.replace(costs, control=partial(effort, R))
    states, controls = (part.reshape(len(part), *batch, *part.shape[2:]) for part in (states, controls))
    return Rollouts(states, controls, batch, costs)
