"""The filter of a nonlinear system, one reading at a time."""

import dataclasses
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np

from symlmg.codegen.batches import Runner
from symlmg.codegen.ir.routine import Routine
from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array
from symlmg.fields.trace import TRACE
from symlmg.inputs.points import read_points
from symlmg.inputs.reading import read_floats
from symlmg.inputs.types import MaybeOther, Numbers
from symlmg.models.nonlinear import NonlinearSystem
from symlmg.models.records import Record

from .covariance_factors import Arithmetic, covariance_of, packed, unpack
from .diffuse import Width, read_prior_cov
from .filter_problem import Prior
from .kalman_loops import weigh
from .nonlinear_steps import CERTAIN_MISS, Constants, Linearisations, first_belief, rounding_rules, undefined_at


@dataclass(frozen=True, eq=False, repr=False)
class NonlinearBelief(Record):
    """A filter for online use: ``belief = belief.update(y).predict(u)``. Make one with ``kalman_belief``.

    If its mean is a batch, so are readings and controls.
    """

    system: NonlinearSystem
    mean: Array
    #: The factored covariance of each state of the batch, and what stands for an infinite variance in it.
    factors: Array
    width: Width
    gate: float
    t: int = 0
    log_likelihood: float | MaybeOther = 0.0
    #: Which sensors of the last reading were beyond the gate.
    rejected: Array | None = dataclasses.field(default=None)

    @classmethod
    def start(cls, system: Any, mean: Numbers, cov: Numbers, gate: float) -> Self:
        constants, n = Constants.of(system), system.dim
        means, shape = read_points(read_floats(mean, "mean"), n, "mean")
        cov, is_open = read_prior_cov(cov, n)
        Linearisations.of(system).require_finite_prior(is_open)
        first = first_belief(Prior(np.zeros((1, n)), read_floats(cov, "cov"), is_open), constants)
        return cls(system, means.reshape(*shape, n), np.tile(first.factor, (len(means), 1, 1)), first.width, gate)

    def _shown(self) -> list[tuple[str, Any]]:
        return [("t", self.t), ("mean", self.mean), ("cov", self.cov)]

    @cached_property
    def cov(self) -> Array:
        covs = self.width.covariances(covariance_of(*unpack(self.factors, FLOAT)), FLOAT)
        return covs.reshape(*self.mean.shape, self.system.dim)

    def update(self, y: Numbers) -> Self:
        """The belief after one ``(p,)`` reading ``y``, in which NaN marks a silent sensor."""
        y = self.rows(read_floats(y, "y", allow="nan"), "y", self.system.sensor_dim)
        belief, is_defined = self.corrected(y)
        return belief._checked(is_defined)

    def predict(self, u: Numbers | None = None) -> Self:
        """The belief one step later, under the ``(m,)`` control ``u``."""
        if not (m := self.system.control_dim) and u is not None:
            raise InputError("u is given, but system has no controls; call predict().")
        if m and u is None:
            raise InputError(f"u is None, but system has {m} controls; give zeros for no control.")
        return self.predicted(
            self.rows(read_floats(u, "u"), "u", m) if m else np.zeros((len(self.factors), 0))
        )._checked()

    def rows(self, values: Array, name: str, size: int) -> Array:
        """One for each mean."""
        rows, shape = read_points(values, size, name)
        if len(rows) != 1 and shape != self.mean.shape[:-1]:
            raise InputError(f"{name} has shape {values.shape}; give {size} numbers, or so many for each mean.")
        return rows if len(rows) == len(self.factors) else rows.repeat(len(self.factors), axis=0)

    def _checked(self, is_defined: bool = True) -> Self:
        if not (is_defined and np.isfinite(self.mean.sum() + self.factors.sum())):
            raise undefined_at(self.t)
        return self

    def restarted(self) -> tuple[Self, Array]:
        """With a very wide belief about zero in place of each that is not finite; and which ones were."""
        means, n = self.mean.reshape(len(self.factors), -1), self.system.dim
        sound = np.isfinite(means.sum(axis=1) + self.factors.sum(axis=(1, 2)))
        if sound.all():
            return self, sound
        factors = np.where(sound[:, None, None], self.factors, np.eye(n) * FLOAT.epsilon**-1.5)
        return replace(self, mean=np.where(sound[:, None], means, 0).reshape(self.mean.shape), factors=factors), sound

    def _run(self, which: int, given: Array) -> tuple[Array, Array, Array]:
        (count, n, _), (runners, constants) = self.factors.shape, _prepared(self.system, bool(self.width.is_used))
        if (lengths := self.system.step_lengths) is not None and which == 0:
            if self.t >= len(lengths):
                raise InputError(f"dt holds {len(lengths)} steps, and all are taken; give a longer one.")
            constants = Constants(*(part[0] for part in constants.stacked(self.system, slice(self.t, self.t + 1))))
        rows = np.concatenate([self.mean.reshape(count, n), self.factors.reshape(count, n * n), given], axis=1)
        with np.errstate(all="ignore"):
            found = runners[which](rows, *constants, np.array([self.gate, *self.width]))
        return (
            found[:, :n].reshape(self.mean.shape),
            found[:, n : n + n * n].reshape(count, n, n),
            found[:, n + n * n :],
        )

    def predicted(self, u: Array) -> Self:
        """As ``predict``, for rows that are read already, and with no check of the result."""
        mean, factors, _ = self._run(0, u)
        return replace(self, mean=mean, factors=factors, t=self.t + 1)

    def corrected(self, y: Array) -> tuple[Self, bool]:
        """Likewise for ``update``. Also says whether every sensor that was read is defined."""
        (mean, factors, rest), shape, present = self._run(1, y), self.mean.shape[:-1], y == y
        misses, used = np.split(rest[:, 1:], 2, axis=1)
        total = self.log_likelihood + rest[:, 0].reshape(shape)
        rejected = (present & (used == 0)).reshape(*shape, y.shape[1])
        belief = replace(self, mean=mean, factors=factors, log_likelihood=total, rejected=rejected)
        return belief, bool(np.isfinite(misses[present]).all())


@lru_cache(maxsize=32)
def _prepared(system: NonlinearSystem, has_wide: bool) -> tuple[tuple[Runner, Runner], Constants]:
    constants = Constants.of(system)
    return _runners(Linearisations.of(system), rounding_rules(constants).rules, has_wide), constants


@lru_cache(maxsize=32)
def _runners(maps: Linearisations, rules: tuple[Any, ...], has_wide: bool) -> tuple[Runner, Runner]:
    """On rows of a mean, a factor, and a control or a reading. They give rows that start with a mean and a factor."""
    n, p = len(maps.x), len(maps.sensing.formulas)

    def begin(name: str, size: int) -> tuple[Any, ...]:
        routine = Routine(name)
        mean, factor, given = np.split(routine.array("row", n + n * n + size), [n, n + n * n])
        constants = Constants(
            routine.array("W", n, n), routine.array("V", p, p), routine.array("p", len(maps.parameters))
        )
        gate, *width = routine.array("settings", 3)
        arithmetic = replace(Arithmetic(TRACE, *rules), wide=width[1] if has_wide else None)
        return routine, arithmetic, (mean, factor.reshape(n, n)), given, constants, gate, Width(*width)

    routine, arithmetic, belief, u, constants, _, _ = begin("predict", len(maps.u))
    mean, factor = maps.predicted(arithmetic, belief, u, constants)
    predict = Runner(routine.returns(out=np.concatenate([mean, factor.ravel()])))

    routine, arithmetic, belief, y, constants, gate, width = begin("update", p)
    mean, update, sighting = maps.corrected(arithmetic, belief, y, TRACE.is_finite(y), gate, constants)
    inverses, logs = weigh(arithmetic, width, np.log(2 * np.pi), update.variances)
    surprises = update.whiten @ sighting.innovation
    is_wrong = TRACE.less(abs(y) * CERTAIN_MISS, abs(surprises) * sighting.used)
    impossible = TRACE.where(arithmetic.has_variance(update.variances), 0.0, TRACE.where(is_wrong, np.inf, 0.0))
    log_likelihood = -(logs + surprises * inverses @ surprises) / 2 - impossible.sum()
    parts = mean, packed(update.forms, update.weights, TRACE).ravel(), [log_likelihood], sighting.miss, sighting.used
    return predict, Runner(routine.returns(out=np.concatenate(parts)))
