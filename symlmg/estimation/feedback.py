"""A policy behind an estimator."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array, Field, choose_field
from symlmg.fields.covariances import propagated
from symlmg.fields.symbols import require_numbers
from symlmg.inputs.durations import read_step
from symlmg.inputs.limits import read_limits
from symlmg.inputs.matrices import read_matrix
from symlmg.inputs.points import read_pairs, read_points
from symlmg.inputs.reading import read_array, read_floats
from symlmg.inputs.returned import read_batch
from symlmg.inputs.types import Limits, MaybeNone, Numbers
from symlmg.models.criteria import at_step
from symlmg.models.linear import LinearSystem
from symlmg.models.policies import GaussianPolicy
from symlmg.models.protocols import Bounded, ForeignSystem, FormulaSystem, HasPolicy, Policy
from symlmg.models.records import Model

from .belief import kalman_belief
from .gating import read_gate
from .kalman_steady import steady_kalman
from .readings import read_observed


def largest_usable(dtype: str) -> float:
    """A controller takes a larger reading for a fault of its sensor: not even its square is finite."""
    return 2.0 ** (np.finfo(dtype).maxexp // 2)


def innovation_covs(system: LinearSystem, predicted: Array, field: Field) -> Array | None:
    """The covariance of ``y - C predicted``, from that of the prediction. One sensor has no use for it."""
    if system.C.shape[-2] == 1:
        return None
    noise = None if system.sensor_noise is None else field.array(system.sensor_noise)
    return field.restore(propagated(field.array(system.C), predicted, noise))


def completed(innovations: Array, seen: Array, cov: Array, epsilon: float, field: Field) -> Array:
    """The innovations, with each unseen one replaced by its mean given the others. A batch's axis comes last.

    The gain for all sensors then acts as the gain for those that were seen.
    """
    means, left = field.zeros(innovations.shape), cov
    floors = [field.where(field.less(0.0, cov[i, i]), 16 * epsilon * cov[i, i], 0.0) for i in range(len(cov))]
    for i in range(len(cov)):
        is_news = field.less(floors[i], field.where(seen[i], left[i, i], 0.0))
        shares = field.where(is_news, left[i] / field.where(is_news, left[i, i], 1.0), 0.0)
        means, left = means + shares * (innovations[i] - means[i]), left - shares[:, None] * left[i]
    return field.where(seen, innovations, means)


@dataclass(frozen=True, eq=False, repr=False, init=False)
class OutputFeedback(Model):
    """A policy behind an estimator. ``simulate`` runs it on noisy readings.

    Parameters
    ----------
    system : a system with sensors, linear or not
    policy : a solution, its policy, or a function ``(x, t)``
    filter_gain : (n, p), or one for each step. By default a linear system has the steady Kalman filter's, and a
        nonlinear one has no fixed gain, but the filter of ``kalman_belief``.
    innovation_cov : (p, p) covariance of ``y - C predicted``, by which the gains change when a sensor is silent. With a
        ``filter_gain`` of your own and none of this, they stay as they are.
    gate : for that filter, as in ``kalman_filter``

    >>> import symlmg as sl
    >>> controller = sl.OutputFeedback(sl.LinearSystem(1, 1, C=1), sl.GaussianPolicy(0, K=0.5), filter_gain=1)
    >>> controller.step(0, 4)
    (array([-2.]), array([2.]))
    """

    system: Any
    policy: Any
    filter_gain: Array | MaybeNone
    innovation_cov: Array | MaybeNone = dataclasses.field(repr=False)
    gate: float | None

    def __init__(
        self,
        system: LinearSystem | FormulaSystem | ForeignSystem,
        policy: Policy | HasPolicy,
        filter_gain: Numbers | None = None,
        innovation_cov: Numbers | None = None,
        gate: float | None = None,
    ) -> None:
        self._set(system=system if isinstance(system, FormulaSystem) else read_observed(system))
        n, p = self.system.dim, self.system.sensor_dim
        self._set(policy=_read_policy(policy, n, self.system.control_dim), filter_gain=None, innovation_cov=None)
        self._set(gate=None if gate is None else read_gate(gate))
        if self.is_nonlinear and filter_gain is None:
            if innovation_cov is not None:
                raise InputError("innovation_cov is given without filter_gain; give both, or neither.")
            return
        if gate is not None:
            raise InputError("Fixed gains cannot recover from readings left out by a gate; use kalman_belief(gate=).")
        if filter_gain is None:
            steady, field = steady_kalman(self.system), choose_field(self.system)
            filter_gain = steady.filter_gain
            if innovation_cov is None:
                innovation_cov = innovation_covs(self.system, field.array(steady.predicted_cov), field)
        self._set(filter_gain=read_matrix(filter_gain, "filter_gain", n, p, varying=True))
        if innovation_cov is not None:
            self._set(innovation_cov=read_matrix(innovation_cov, "innovation_cov", p, p, varying=True))

    @property
    def is_nonlinear(self) -> bool:
        return isinstance(self.system, FormulaSystem)

    @property
    def has_belief(self) -> bool:
        """Whether it carries a covariance from step to step, and has no fixed gains."""
        return self.filter_gain is None and self.is_nonlinear

    def start(self, mean: Numbers, cov: Numbers | None = None) -> Any:
        """The first ``predicted`` for ``step``, from the prior ``mean`` (..., n) and ``cov`` (n, n), by default zero.

        Fixed gains have no use for the covariance.
        """
        if not self.has_belief:
            return mean
        return kalman_belief(self.system, mean=mean, cov=0 if cov is None else cov, gate=self.gate)

    @property
    def steps(self) -> int | None:
        """For how many steps all its parts are defined; None if none of them varies in time."""
        parts = self.filter_gain, self.innovation_cov, None if self.is_nonlinear else self.system.C
        lengths: list[int | None] = [len(part) for part in parts if part is not None and part.ndim == 3]
        lengths += [*self.system.lengths.values(), getattr(self.policy, "steps", None)]
        return min((length for length in lengths if length is not None), default=None)

    def step(
        self, predicted: Any, y: Numbers, t: int | None = None, *, limits: Limits | None = None
    ) -> tuple[Array, Any]:
        """The control within ``limits`` for the reading ``y`` at step ``t``, and the next ``predicted``.

        Start from the prior mean, or without fixed gains from ``start(mean, cov)``. Both results are always finite.
        A reading that is not is skipped. A prediction that is not starts again from zero, and gives the control nearest
        to zero.
        """
        require_numbers("Running a controller", self)
        t, m = read_step(t, self.steps), self.system.control_dim
        if self.has_belief:
            return self._step_belief(predicted, y, t, limits)
        gain = FLOAT.array(at_step(self.filter_gain, t))
        predicted, y, shape = _read_step_inputs(predicted, y, *gain.shape)
        sound, seen = (abs(part) < largest_usable("float64") for part in (predicted, y))
        predicted = np.where(sound, predicted, 0)
        with np.errstate(all="ignore"):
            innovations = self._innovations(y, predicted, t)
            seen &= np.isfinite(innovations)
            innovations = np.where(seen, innovations, 0)
            if self.innovation_cov is not None and not seen.all():
                cov = FLOAT.array(at_step(self.innovation_cov, t))
                innovations = completed(innovations.T, seen.T, cov[..., None], FLOAT.epsilon, FLOAT).T
            estimate = _finite(predicted + innovations @ gain.T)
            u = self._control(estimate, t, np.asarray(sound.all(axis=1)), limits)
            return u.reshape(*shape, m), _finite(self.system.step(estimate, u, t)).reshape(*shape, len(gain))

    def _innovations(self, y: Array, predicted: Array, t: int | None) -> Array:
        if self.is_nonlinear:
            return self.system.innovations(y, predicted)
        return y - predicted @ FLOAT.array(at_step(self.system.C, t or 0)).T

    def _step_belief(self, belief: Any, y: Numbers, t: int | None, limits: Limits | None) -> tuple[Array, Any]:
        from .nonlinear_belief import NonlinearBelief

        if not isinstance(belief, NonlinearBelief):
            belief = self.start(belief)
        belief = dataclasses.replace(belief, system=self.system, gate=min(belief.gate, read_gate(self.gate)))
        y = belief.rows(read_floats(y, "y", allow="nan inf"), "y", self.system.sensor_dim)
        belief, sound = belief.corrected(np.where(abs(y) < largest_usable("float64"), y, np.nan))[0].restarted()
        u = self._control(belief.mean.reshape(len(y), -1), t, sound, limits)
        return u.reshape(*belief.mean.shape[:-1], -1), belief.predicted(u).restarted()[0]

    def _control(self, estimate: Array, t: int | None, sound: Array, limits: Limits | None) -> Array:
        m = self.system.control_dim
        with np.errstate(all="ignore"):
            u = np.array(read_batch(self.policy(estimate, t), "policy", len(estimate), m))
        if not (fine := sound & np.isfinite(u).all(axis=1)).all():
            u[~fine] = self._safe_control()
        return u if limits is None else np.clip(u, *read_limits(limits, m))

    def _safe_control(self) -> Array:
        limits = self.policy.bounds(None) if isinstance(self.policy, Bounded) else getattr(self.policy, "limits", None)
        return np.zeros(self.system.control_dim) if limits is None else np.clip(0, *limits)


def _read_policy(given: Any, n: int, m: int) -> Any:
    policy = given.policy if isinstance(given, HasPolicy) else given
    if not m:
        raise InputError("system has no B, or no u; a controller needs controls.")
    if not callable(policy):
        raise InputError(f"policy is a {type(policy).__name__}; give a solution's policy, or a function (x, t).")
    K = policy.K if isinstance(policy, GaussianPolicy) else None
    sizes = getattr(policy, "control_dim", m), getattr(policy, "dim", n) if K is None else K.shape[-1]
    if sizes != (m, n):
        raise InputError(
            f"policy gives {sizes[0]} controls for {sizes[1]} states, but system has {m} and {n}; use a policy made "
            "for this system."
        )
    return policy


def _finite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0)


def _read_step_inputs(predicted: Any, y: Any, n: int, p: int) -> tuple[Array, Array, tuple[int, ...]]:
    """Checked under their own names, before they are paired."""
    parts = []
    for value, name, size in ((predicted, "predicted", n), (y, "y", p)):
        parts.append(read_array(value, name, allow="nan inf", copy=False))
        require_numbers(name, parts[-1])
        read_points(parts[-1], size, name)
    return read_pairs(parts[0], parts[1], n, p)
