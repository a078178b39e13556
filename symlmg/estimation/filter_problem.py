"""A system, its readings and a prior, checked once and filtered in whichever field they need."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from symlmg.fields import FLOAT, Array, Field, choose_field, symbols_in
from symlmg.fields.symbols import require_numbers
from symlmg.inputs.matrices import read_covariance
from symlmg.inputs.substitution import substitute
from symlmg.inputs.types import FieldChoice, Values
from symlmg.models.linear import LinearSystem

from .covariance_factors import covariance_of, packed, roots, triangularised, unpack
from .diffuse import Width, read_prior_cov
from .estimates import as_matrices, conditions_for
from .frames import Labels, labels_of
from .gating import read_gate
from .kalman_passes import Kept, Pass, Start, beyond_gate, run_filter, sensor_roots
from .kalman_steps import updated
from .readings import given, model_stacks, read_controls, read_means, read_observed, read_series, require_lengths
from .reruns import balanced_start, digits_needed, is_quick_to_redo, starts_alike, unseen_width
from .sensor_states import prior_with_sensor_states, with_sensor_states
from .stationary import with_stationary


class Prior(NamedTuple):
    #: One row for all series, or one for each.
    mean: Array
    #: The finite part of the covariance, and which variances are infinite.
    cov: Array
    is_open: Array
    #: What is known of the open states, if anything.
    information: Array | None = None

    def start(self, system: LinearSystem, field: Field) -> Start:
        """The start of a pass over ``with_sensor_states(system)``."""
        cov, width = field.array(self.cov), Width.unused(field)
        factor = field.zeros(cov.shape)
        if self.is_open.any():
            width, factor = self._wide_factor(system, cov, field)
        mean, cov, factor = prior_with_sensor_states(system, field.array(self.mean), cov, factor, field)
        return Start.prior(mean, cov, field)._replace(factor=factor, width=width)

    def _wide_factor(self, system: LinearSystem, cov: Array, field: Field) -> tuple[Width, Array]:
        noises = [field.array(noise) for noise in (system.noise, system.sensor_noise) if noise is not None]
        if self.information is None:
            width = Width.beside(field, cov, *noises)
            return width, field.eye(len(cov)) * np.where(self.is_open, width.variance, field.zero)
        # The information is that of some readings of the state.
        information, n = field.array(self.information)[None], len(cov)
        arithmetic = sensor_roots(field, information, strict=True)[0]
        root = roots(arithmetic, information)[0]
        seen, variances = arithmetic.has_variance(root[n]), arithmetic.reciprocal(root[n])
        if seen.all():
            width = Width.unused(field)
            inverse = field.solve(root[:n].T, field.eye(n))
            return width, triangularised(arithmetic, inverse, variances)
        width = Width.beside(field, variances, *noises)
        V, seen = np.vstack([field.eye(n), variances]), np.where(seen, field.one, field.zero)
        arithmetic = replace(arithmetic, epsilon=0) if field.exact else arithmetic
        update = updated(arithmetic, root[:n].T, V, seen, field.eye(n), field.ones(n) * width.variance)
        return width, packed(update.forms, update.weights, field)


@dataclass(frozen=True, eq=False)
class FilterProblem:
    system: LinearSystem
    #: Of shape ``(steps, series, p)``, even if it was not given as a batch.
    y: Array
    is_batch: bool
    prior: Prior
    controls: Array | None
    labels: Labels | None
    field: Field
    gate: float = np.inf

    @classmethod
    def read(
        cls,
        system: Any,
        y: Any,
        mean: Any,
        cov: Any,
        controls: Any,
        choice: FieldChoice,
        information: Any = None,
        gate: Any = None,
    ) -> "FilterProblem":
        system, p = cls.read_system(system)
        n, readings = system.dim, read_series(y, "y", p, batch=True)
        steps, series = len(readings), readings.shape[1] if readings.ndim == 3 else None
        labels = labels_of(y, steps, controls, constant=not cls.varies(system))
        controls = read_controls(controls, system, steps, series)
        information = None if information is None else read_covariance(information, "information", n)
        mean, cov = with_stationary(system, mean, cov, choice)
        prior = Prior(read_means(mean, n, series), *read_prior_cov(cov, n), information)
        field = cls.choose(system, given(readings), prior.mean, prior.cov, information, controls, choice=choice)
        readings = readings.reshape(steps, series or 1, p)
        problem = cls(system, readings, series is not None, prior, controls, labels, field, read_gate(gate))
        problem.require_usable()
        return problem

    @staticmethod
    def read_system(system: Any) -> tuple[Any, int]:
        """The system, and the count of its sensors."""
        system = read_observed(system, correlated=True)
        return system, system.C.shape[-2]

    @staticmethod
    def choose(*numbers: Any, choice: FieldChoice) -> Field:
        return choose_field(*numbers, field=choice)

    @staticmethod
    def varies(system: Any) -> bool:
        """Whether the steps between readings may differ."""
        return bool(system.lengths)

    def require_usable(self) -> None:
        require_lengths(self.system, len(self.y))

    @property
    def is_constant(self) -> bool:
        return not self.system.lengths and 3 not in (self.system.C.ndim, np.ndim(self.system.sensor_noise))

    @property
    def series(self) -> int | None:
        return self.y.shape[1] if self.is_batch else None

    @cached_property
    def rejected(self) -> Array:
        """Which readings are beyond the gate."""
        if self.gate == np.inf:
            return np.zeros(self.y.shape, bool)
        require_numbers("gate", self)
        stacks = model_stacks(with_sensor_states(self.system, FLOAT), len(self.y), self.controls, FLOAT)
        return beyond_gate(stacks, FLOAT.array(self.y), self.prior.start(self.system, FLOAT), self.gate)

    @property
    def free_symbols(self) -> frozenset[Any]:
        return symbols_in(self.system, self.y, self.prior, self.controls) if self.field.exact else frozenset()

    def subs(self, values: Values) -> "FilterProblem":
        """Readings keep their gaps."""
        system, controls, *parts = substitute((self.system, self.controls, *self.prior), values)
        prior, y, present = Prior(*parts), self.y.astype(object), self.y == self.y
        y[present] = substitute(self.y[present], values)
        y = read_series(y, "y", y.shape[-1], batch=True)
        for name, matrix in (("cov", prior.cov), ("information", prior.information)):
            if matrix is not None:
                read_covariance(matrix, name)
        field = choose_field(system, given(y), prior.mean, prior.cov, prior.information, controls)
        return replace(self, system=system, y=y, prior=prior, controls=controls, field=field)

    def run(self, keep: Kept = "", field: Field | None = None) -> Pass:
        """A pass in this problem's field, or in one with more digits where float64 would lose the answer."""
        field = field or self.field
        stacks = model_stacks(with_sensor_states(self.system, field), len(self.y), self.controls, field)
        start = self.prior.start(self.system, field)
        y = self.y if self.gate == np.inf else np.where(self.rejected, np.nan, self.y)
        found = run_filter(stacks, y, start, field, keep)
        if digits := digits_needed(found, stacks, y):
            return self.run(keep, choose_field(field=digits))
        if keep == "links" and (balanced := balanced_start(found)) is not None:
            return run_filter(stacks, y, balanced, field, keep)._replace(last=found.last)
        if wide := unseen_width(found):
            if field is FLOAT and is_quick_to_redo(stacks, y):
                return self.run(keep, choose_field(field=30 + int(np.log10(found.history.covs.max() / wide) * 2)))
            apart = run_filter(stacks, y, start, field, keep, wide=wide)
            return apart if starts_alike(found, apart) else found
        return found

    def predictions(self, first: int) -> tuple[Any, Any, Any, Any]:
        """The means and covariances of states and readings from this step on, given the readings before each.

        They come from the factors, so that a narrow variance survives beside a wide one.
        """
        found, n = self.run("factors"), self.system.dim
        arithmetic, times = found.arithmetic, np.arange(first, len(self.y))
        A, W, shift, C, V = (stack[np.minimum(times, len(stack) - 1)] for stack in found.model)
        means = _before(found.start.mean, found.history.means)[times] @ A.mT + shift
        U, d = unpack(_before(found.start.factor, found.history.factors)[times], arithmetic.field)
        moved = arithmetic.product(A[:, None], U)[0]
        noise, sensor_noise = (covariance_of(root[:, None, :-1], root[:, None, -1]) for root in (W, V))
        seen_noise = covariance_of(arithmetic.product(C, W[:, :-1])[0], W[:, -1])[:, None]
        readings_cov = covariance_of(arithmetic.product(C[:, None], moved)[0], d) + seen_noise + sensor_noise
        return (
            self.vectors(found, means[..., :n]),
            self.covariances(found, (covariance_of(moved, d) + noise)[..., :n, :n]),
            self.vectors(found, means @ C.mT),
            self.covariances(found, readings_cov),
        )

    def innovations(self) -> Any:
        with np.errstate(invalid="ignore"):
            return self.result(self.y - np.reshape(self.predictions(0)[2], self.y.shape), 1)

    def vectors(self, found: Pass, values: Array) -> Any:
        """A result from field elements of shape ``(steps, series, size)``."""
        field = found.arithmetic.field
        return self.result(field.restore(found.start.width.limit(values, field)), 1)

    def covariances(self, found: Pass, values: Array) -> Any:
        """A result from field elements of shape ``(steps, groups, size, size)``."""
        return self.result(found.start.width.covariances(values, found.arithmetic.field), 2)

    def result(self, values: Array, axes: int) -> Any:
        """The user's numbers, by step and series or group, in the form that users of this field expect."""
        if self.field is FLOAT:
            values = FLOAT.array(values)
        if self.is_batch:
            values = np.broadcast_to(values, (len(values), self.y.shape[1], *values.shape[2:]))
        else:
            values = values[:, 0]
        return as_matrices(values, axes) if self.field.exact else values

    def log_likelihood(self, found: Pass) -> Any:
        each = found.log_likelihoods()
        if self.field.exact:
            return tuple(each) if self.is_batch else each[0]
        each = FLOAT.array(each) if self.field is FLOAT else each
        return each if self.is_batch else each[0]

    def conditions(self, found: Pass, variances: Array) -> tuple[Any, ...]:
        """The formulas divide by these variances."""
        if not self.field.exact:
            return ()
        given = self.prior.cov if self.prior.information is None else self.prior.information
        return conditions_for(self.system, given, found.start.width.leading(variances, self.field)[0], self.field)


def _before(first: Array, stack: Array) -> Array:
    return np.concatenate([np.broadcast_to(first, (1, *stack.shape[1:])), stack])
