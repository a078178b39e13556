"""The log-likelihood of some readings, as a function of a model's coordinates."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from symlmg.errors import IllPosedError, InputError, LimitError
from symlmg.estimation.covariance_factors import Arithmetic, roots
from symlmg.estimation.filter_problem import FilterProblem, Prior
from symlmg.estimation.frames import labels_of
from symlmg.estimation.kalman_passes import Pass
from symlmg.estimation.readings import read_controls, read_observed, read_series, require_lengths
from symlmg.fields import FLOAT, Array
from symlmg.fields.symbols import require_numbers
from symlmg.models.protocols import FormulaSystem
from symlmg.optimise.fisher_scoring import Point

from .family import Family, Parts
from .scores import SCORE, Counts, Data, Jets, Running

#: The most numbers in the jets of a model that varies in time.
MOST_ENTRIES = 1e8
_ZERO = np.zeros(1)


class LogLikelihood:
    def __init__(self, system: Any, y: Any, mean: Any, cov: Any, controls: Any) -> None:
        if isinstance(system, FormulaSystem):
            raise InputError(
                "system is nonlinear, and fit_system takes a LinearSystem, whose entries may be any formulas in the "
                "symbols. Otherwise, maximise kalman_filter(system.subs(values), ...).log_likelihood with SciPy."
            )
        system = read_observed(system, correlated=True)
        readings = read_series(y, "y", system.C.shape[-2], batch=True)
        steps, series = len(readings), readings.shape[1] if readings.ndim == 3 else None
        require_lengths(system, steps)
        self.labels, self.is_batch = labels_of(y, steps, controls, constant=not system.lengths), series is not None
        self.controls = read_controls(controls, system, steps, series)
        require_numbers("Fitting to y and controls", readings, self.controls)
        self.y = FLOAT.array(readings).reshape(steps, series or 1, readings.shape[-1])
        if np.isnan(self.y).all():
            raise InputError("y holds no readings; give some to fit.")
        self.family = family = Family(system, mean, cov, series)
        varying = {*system.lengths, *(name for name in ("C", "sensor_noise") if np.ndim(getattr(system, name)) == 3)}
        self._may_settle = varying <= {"B", "drift"}
        size = steps * (1 + len(family.parameters)) * (family.n + family.p + family.m) ** 2
        if varying and size > MOST_ENTRIES:
            raise LimitError(
                f"system varies in time, and its derivatives hold {size:.1e} numbers, past the limit of "
                f"{MOST_ENTRIES:.0e}. Fit part of y, or fewer symbols."
            )

    def parts(self, coordinates: Array, *, checked: bool = True) -> Parts | None:
        """None where the model is not defined, or if ``checked``, where a noise is no covariance."""
        typed = self.family.entries.jets(coordinates)
        return self.family.completed(typed) if not checked or self.family.is_sound(typed) else None

    def problem(self, parts: Parts) -> FilterProblem:
        prior = Prior(parts["mean"][0], parts["cov"][0, 0], self.family.is_open)
        return FilterProblem(self.family.system(parts), self.y, self.is_batch, prior, self.controls, self.labels, FLOAT)

    def prepare(self, parts: Parts) -> None:
        """Learn from the filter which readings are diffuse or certain. That is the same for nearly all values."""
        family, (steps, series, p) = self.family, self.y.shape
        found = self.problem(parts).run()
        kinds, n, rows = kinds_of(found), family.n, 1 + len(family.parameters)
        groups, is_open = len(kinds), family.is_open.any()
        repeats = np.full((groups, steps), self._may_settle)
        repeats[:, 1:] &= (kinds[:, 1:] == kinds[:, :-1]).all(axis=2)
        inputs = np.zeros((1 if self.controls is None else self.controls.shape[1], steps, 1 + family.m))
        inputs[..., 0] = 1
        if self.controls is not None:
            inputs[:, :-1, 1:] = FLOAT.array(self.controls).swapaxes(0, 1)
        y = self.y.swapaxes(0, 1).reshape(-1, p).copy()
        self._data = Data(y, inputs.reshape(-1, 1 + family.m), kinds.reshape(-1, p).copy(), repeats.ravel())
        self._wide, is_narrow, wide_steps = np.zeros((rows, n, n)), True, 0
        if is_open:
            self._wide[0] = np.diag(family.is_open)
            wide_steps = int(np.nonzero(kinds == 2)[1].max(initial=-1)) + 1
        elif not family.stationary_cov and "cov" not in family.symbolic:
            root = roots(Arithmetic.of(FLOAT, FLOAT.epsilon, noise_free=False), parts["cov"][0])[0]
            self._wide[0], is_narrow, wide_steps = root[:-1] * np.sqrt(root[-1]), False, steps
        self._places = self._layout(parts, is_narrow)
        self._counts = Counts(steps, series, groups, float(not is_open), wide_steps)
        self._work = Running.of(rows, series // groups, n, p)

    def _layout(self, parts: Parts, is_narrow: bool) -> list[Array]:
        """Where the kernel's jets lie among the parts' numbers, which follow a zero."""
        ends = itertools.accumulate((part.size for part in parts.values()), initial=1)
        numbered = {
            name: np.arange(end, end + part.size).reshape(part.shape) for (name, part), end in zip(parts.items(), ends)
        }
        stacks = self.family.joint_map(numbered), self.family.joint_noise(numbered), numbered["mean"]
        return [jet.swapaxes(0, 1).reshape(-1, *jet.shape[2:]).copy() for jet in (*stacks, numbered["cov"] * is_narrow)]

    def __call__(self, coordinates: Array, *, checked: bool = True) -> Point | None:
        """None where the readings have no density."""
        if (parts := self.parts(coordinates, checked=checked)) is None:
            return None
        flat = np.concatenate([_ZERO, *parts.values()], axis=None)
        maps, noises, means, cov = (flat[places] for places in self._places)
        work, jets = self._work, Jets(maps, noises, means, cov, self._wide)
        SCORE(FLOAT, jets, self._data, work, self._counts)
        information = work.information.reshape(len(work.total), -1)[1:, 1:]
        if not math.isfinite(work.total[0]):
            return None
        return Point(coordinates, work.total[0], work.total[1:].copy(), information.copy())

    def fenced(self, inside: Array, weight: float) -> Callable[..., Point | None]:
        """With a barrier that keeps the covariances from losing the rank that they have ``inside``."""
        family = self.family
        stacks = [jet[0] for jet in family.covariances(family.entries.jets(inside))]
        units = [_units(stack) for stack in stacks]
        kept = [np.linalg.eigvalsh(stack / unit) > 1e-9 for stack, unit in zip(stacks, units)]

        def objective(coordinates: Array, *, checked: bool = True) -> Point | None:
            if (point := self(coordinates, checked=checked)) is None:
                return None
            _, value, gradient, information = point
            for jet, unit, counts in zip(family.covariances(family.entries.jets(coordinates)), units, kept):
                variances, axes = np.linalg.eigh(jet[0] / unit)
                if not (variances[counts] > 0).all():
                    return None
                variances, share = np.where(counts, variances, 1), weight / len(counts)
                whiten = axes * (counts / np.sqrt(variances))[:, None]
                slopes = whiten.mT @ (jet[1:] / unit) @ whiten
                value += share * np.log(variances).sum()
                gradient = gradient + share * np.einsum("jtaa->j", slopes)
                information = information + share * np.einsum("jtab,ktab->jk", slopes, slopes)
            return Point(coordinates, value, gradient, information)

        return objective


def _units(covs: Array) -> Array:
    """What turns covariances into correlations."""
    deviations = np.sqrt(covs.diagonal(0, 1, 2))
    deviations = np.where(deviations > 0, deviations, 1)
    return deviations[:, None] * deviations[:, :, None]


def kinds_of(found: Pass) -> Array:
    """Of each reading, by group, step and sensor."""
    if found.contradictions is not None:
        raise IllPosedError(
            "y is impossible under this model: a reading with no variance differs from its prediction. Give the "
            "system or its sensors some noise."
        )
    variances = found.history.variances.swapaxes(0, 1)
    return (variances > 0).astype(np.int64) + found.start.width.leading(variances, FLOAT)[1]
