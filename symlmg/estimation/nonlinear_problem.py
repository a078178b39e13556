"""Filtering and smoothing whole series of a nonlinear system."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.covariances import propagated
from symlmg.fields.staging import staged
from symlmg.fields.symbols import require_numbers

from .covariance_factors import Arithmetic, covariance_of, unpack
from .filter_problem import FilterProblem
from .kalman_loops import FILTER_EACH
from .kalman_passes import Job, Kept, Pass, led_by
from .kalman_steps import advance_covariance
from .nonlinear_steps import (
    CERTAIN_MISS,
    Constants,
    Linearisations,
    first_belief,
    require_float,
    root_of,
    rounding_rules,
    undefined_at,
)
from .readings import Stacks, misaligned, require_steps


class Predictions(NamedTuple):
    """One row for each step and series, or none if they are not wanted."""

    means: Array
    covs: Array
    readings: Array
    readings_covs: Array


class Carried(NamedTuple):
    """What each step is given and records. The constants stand in stacks, of one or of one for each step."""

    constants: Constants
    gate: Array
    #: The count of series, and how many of them have controls of their own: one or all.
    counts: Array
    controls: Array
    misses: Array
    used: Array
    predictions: Predictions


@staged
def nonlinear_step(
    arithmetic: Arithmetic,
    parts: Stacks,
    y: Array,
    seen: Array,
    mean: Array,
    factor: Array,
    kept: Carried,
    row: int,
    *,
    maps: Linearisations,
) -> tuple[Array, ...]:
    """The first step has no motion, since its factor is the prior's already."""
    field, held, n = arithmetic.field, arithmetic.held, len(mean)
    series, controlled = kept.counts[0]
    constants = Constants(*[part[min(max(row // series - 1, 0), len(part) - 1)] for part in kept.constants])
    is_first, cov = row < series, covariance_of(*unpack(held(factor[:, :n]), field))
    u = kept.controls[min(max(row // series - 1, 0) * controlled, len(kept.controls) - controlled) + row % controlled]
    motion = maps.moved(mean, cov, u, constants, FLOAT.epsilon)
    A = field.where(is_first, field.eye(n), motion.slopes)
    noise = field.where(is_first, 0.0, motion.noise)
    predicted = field.where(is_first, np.asarray(mean), motion.mean)
    predicted_cov = propagated(A, np.asarray(cov), noise)
    situation = predicted, predicted_cov, y, field.less(0.0, seen), kept.gate[0], constants, FLOAT.epsilon
    sighting = maps.sighted(*situation)
    kept.misses[row], kept.used[row] = sighting.miss, sighting.used
    if len(kept.predictions.means) > 0:
        kept.predictions.means[row], kept.predictions.covs[row] = predicted, predicted_cov
        ahead = maps.sighted(*situation, refines=False) if maps.locators else sighting
        kept.predictions.readings[row], kept.predictions.readings_covs[row] = ahead.expected, ahead.cov
        kept.misses[row] = ahead.miss
    W, V = root_of(noise, FLOAT.epsilon), root_of(sighting.model.noise, FLOAT.epsilon)
    factor, cov, gains, variances = advance_covariance(
        arithmetic, held(A), held(W), held(sighting.model.slopes), held(V), sighting.used, factor, None
    )
    shifts = gains @ sighting.innovation
    return factor, cov, gains, variances, predicted + shifts[:n], shifts[n:]


@dataclass(frozen=True)
class _Step:
    maps: Linearisations

    def __call__(self, *arguments: Any) -> tuple[Array, ...]:
        return nonlinear_step(*arguments, maps=self.maps)


def _compiled_at_once(*arguments: Any, seconds: float, **constants: Any) -> None:
    FILTER_EACH(*arguments, **constants)


@dataclass(frozen=True, eq=False)
class NonlinearProblem(FilterProblem):
    system: Any

    @staticmethod
    def read_system(system: Any) -> tuple[Any, int]:
        return system, system.sensor_dim

    def require_usable(self) -> None:
        require_numbers("Filtering a nonlinear system", self.y, self.prior, self.controls)
        if (lengths := self.system.step_lengths) is not None and len(self.y):
            require_steps("dt", len(lengths), len(self.y))
            if len(lengths) == len(self.y) and lengths[0] == 0 < lengths[-1]:
                raise misaligned(len(self.y))
        Linearisations.of(self.system).require_finite_prior(self.prior.is_open)
        if self.system.control_dim and self.controls is None and len(self.y) > 1:
            raise InputError("system has controls, but controls is None; give them, or zeros.")

    @staticmethod
    def choose(*numbers: Any, choice: Any) -> Field:
        return require_float(choice)

    @staticmethod
    def varies(system: Any) -> bool:
        return system.step_lengths is not None

    @property
    def is_constant(self) -> bool:
        return not self.varies(self.system)

    def run(self, keep: Kept = "", field: Field | None = None) -> Pass:
        found, kept = self._filtered(keep, predicts=False)
        vars(self)["rejected"] = self._beyond_gate(kept)
        return found

    def _filtered(self, keep: Kept, *, predicts: bool) -> tuple[Pass, Carried]:
        (steps, series, p), n, m = self.y.shape, self.system.dim, self.system.control_dim
        constants, maps = Constants.of(self.system), Linearisations.of(self.system)
        controls = np.zeros((1, 1, m)) if self.controls is None or steps < 2 else FLOAT.array(self.controls)
        rows = steps * series
        kept = Carried(
            constants.stacked(self.system),
            np.array([self.gate]),
            np.array([[series, controls.shape[1]]]),
            np.array(controls.reshape(len(controls) * controls.shape[1], m)),
            np.empty((rows, p)),
            np.empty((rows, p)),
            Predictions(*(np.empty((rows * predicts, *shape)) for shape in ((n,), (n, n), (p,), (p, p)))),
        )
        start = first_belief(self.prior, constants)
        arithmetic = rounding_rules(constants)
        unused = Stacks.constant(start.A, start.W, start.shift, np.zeros((p, n)), np.zeros((p + 1, p)))
        job = Job.of(led_by(start, unused, arithmetic, unused.V), self.y, start, keep, FLOAT, start.width.threshold)
        job = job.by_series()
        found = job.run(arithmetic, _compiled_at_once, kept, step=_Step(maps))  # type: ignore[arg-type]
        present, misses = job.present, kept.misses.reshape(self.y.shape)
        if not np.isfinite(found.history.means.sum() + found.history.covs[-1:].sum() + misses.sum(where=present)):
            is_sound = np.isfinite(found.history.means.sum(axis=(1, 2)) + misses.sum(axis=(1, 2), where=present))
            raise undefined_at(int(np.append(is_sound, False).argmin()))
        if arithmetic.tolerance > 16 * arithmetic.epsilon:
            job = job._replace(present=kept.used.reshape(self.y.shape) > 0)
            found = job.judged(found, (CERTAIN_MISS * job.y.values.reshape(self.y.shape)) ** 2 + arithmetic.tiny)
        return found, kept

    @cached_property
    def _recorded(self) -> tuple[Pass, Carried]:
        return self._filtered("", predicts=True)

    @cached_property
    def rejected(self) -> Array:
        return self._beyond_gate(self._recorded[1])

    def _beyond_gate(self, kept: Carried) -> Array:
        return (self.y == self.y) & (kept.used.reshape(self.y.shape) == 0)

    def predictions(self, first: int) -> tuple[Any, Any, Any, Any]:
        found, kept = self._recorded
        means, covs, readings, spreads = (
            part.reshape(*self.y.shape[:2], *part.shape[1:])[first:] for part in kept.predictions
        )
        vectors, covariances = partial(self.vectors, found), partial(self.covariances, found)
        return vectors(means), covariances(covs), vectors(readings), covariances(spreads)

    def innovations(self) -> Any:
        return self.result(np.where(self.y == self.y, self._recorded[1].misses.reshape(self.y.shape), np.nan), 1)
