"""Kalman filtering and smoothing. The prior is for the state at the first reading; NaN is a missing reading."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import Array, choose_field, symbols_in
from symlmg.inputs.any_size import in_any_size
from symlmg.inputs.reading import read_choice, read_count
from symlmg.inputs.types import FieldChoice, MaybeOther, Numbers
from symlmg.models.criteria import MOST_STEPS
from symlmg.models.linear import LinearSystem
from symlmg.models.protocols import ForeignSystem, FormulaSystem
from symlmg.models.records import Record

from .estimates import FilterResult
from .filter_problem import FilterProblem
from .frames import Labels, as_frame, following
from .gating import warn_if_shut_out
from .kalman_passes import run_smoother
from .readings import read_controls
from .stationary import PriorPart

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, eq=False, repr=False)
class Prediction(Record):
    """For each step, the ``mean`` and ``cov`` of the state, and of the ``readings`` that it will give."""

    mean: Array
    cov: Array
    readings: Array
    readings_cov: Array
    labels: Labels | None = field(default=None, repr=False)
    series: int | None = field(default=None, repr=False)
    #: Whether the steps follow the labelled ones.
    is_ahead: bool = field(default=False, repr=False)

    @classmethod
    def of(cls, problem: FilterProblem, first: int) -> Self:
        mean, cov, readings, readings_cov = problem.predictions(first)
        return cls(mean, cov, readings, readings_cov, problem.labels, problem.series, is_ahead=first > 0)

    def to_frame(
        self,
        part: Literal["mean", "std", "readings", "readings_std"] = "mean",
        columns: Sequence[Hashable] | None = None,
    ) -> "pandas.DataFrame":
        """One ``part``, under these ``columns``. A forecast continues an even index, or else counts the steps ahead.

        >>> import pandas, symlmg as sl
        >>> y = pandas.Series([3, 8], index=[1990, 1995], name="sales")
        >>> sl.kalman_filter(sl.LinearSystem(0.5, noise=1, C=1), y, mean=0, cov=1).forecast(2).to_frame("readings")
              sales
        2000    4.0
        2005    2.0
        """
        read_choice(part, "part", ("mean", "std", "readings", "readings_std"))
        values, (rows, sensors) = getattr(self, part.replace("std", "cov")), self.labels or (None, None)
        columns = sensors if columns is None and "readings" in part else columns
        rows = following(rows, len(values)) if self.is_ahead else rows
        return as_frame(values, rows, columns, self.series, deviations="std" in part)


@dataclass(frozen=True, eq=False, repr=False)
class Estimates(FilterResult):
    """``mean[t]`` and ``cov[t]`` of the state at each reading, and the ``log_likelihood`` of all readings.

    In a batch, the axis of the series follows that of time, and each series has its likelihood. A reading that the
    earlier ones determine adds nothing to it if it agrees with them up to rounding, and otherwise makes it minus
    infinity. After an infinite prior it is Durbin and Koopman's diffuse likelihood.
    """

    mean: Array
    cov: Array
    log_likelihood: float | MaybeOther

    smooths: ClassVar[bool] = False

    @classmethod
    def of(cls, problem: FilterProblem) -> Self:
        found, n = problem.run("links" if cls.smooths else ""), problem.system.dim
        if problem.gate < np.inf:
            warn_if_shut_out(problem.rejected, problem.y)
        if cls.smooths:
            run_smoother(found)
        return cls(
            problem.vectors(found, found.history.means[..., :n]),
            problem.covariances(found, found.history.covs[..., :n, :n]),
            problem.log_likelihood(found),
            conditions=problem.conditions(found, found.history.variances),
            problem=problem,
        )

    @cached_property
    def predicted(self) -> Prediction:
        """Each step's state and readings, given only the readings before it."""
        return Prediction.of(self.problem, 0)

    @cached_property
    def innovations(self) -> Array:
        """``y - predicted.readings``, with NaN where a reading is missing. Those of angles are wrapped."""
        return self.problem.innovations()

    @property
    def rejected(self) -> Array:
        """For each reading, whether it was beyond the ``gate``, and so was left out."""
        return self.problem.rejected if self.problem.is_batch else self.problem.rejected[:, 0]

    @property
    def innovation_cov(self) -> Array:
        """The covariance of each step's innovations."""
        return self.predicted.readings_cov

    def forecast(self, steps: int, *, controls: Numbers | None = None) -> Prediction:
        """The states and readings of the ``steps`` that follow the last reading.

        ``controls`` is ``(steps, m)``, or ``(steps, series, m)``, and its first row acts after the last reading.

        >>> import symlmg as sl
        >>> system = sl.LinearSystem(0.5, noise=1, C=1)
        >>> sl.kalman_filter(system, [3, 8], mean=0, cov=1).forecast(2).readings.ravel()
        array([4., 2.])
        """
        problem, steps = self.problem, read_count(steps, "steps", least=1, most=MOST_STEPS)
        system, (past, series, p) = problem.system, problem.y.shape
        if not (problem.is_constant and past):
            raise InputError("forecast needs readings and a constant system; add rows of NaN to y, and filter again.")
        if controls is None and problem.controls is not None:
            raise InputError("The filter was given controls, so forecast needs them too; give controls=, or zeros.")
        joined = None
        if (future := read_controls(controls, system, steps + 1, problem.series)) is not None:
            earlier = np.zeros_like(future[[0] * (past - 1)]) if problem.controls is None else problem.controls
            count = max(earlier.shape[1], future.shape[1])
            joined = np.concatenate([part.repeat(count // part.shape[1], axis=1) for part in (earlier, future)])
        chosen = choose_field(joined) if symbols_in(joined) else problem.field
        y = np.concatenate([problem.y, np.full((steps, series, p), np.nan)])
        return Prediction.of(replace(problem, y=y, controls=joined, field=chosen), past)

    def to_frame(
        self, part: Literal["mean", "std", "innovations"] = "mean", columns: Sequence[Hashable] | None = None
    ) -> "pandas.DataFrame":
        """The means, their deviations or the innovations, with the index of the readings.

        ``columns`` names the states. Innovations are named as the readings were. A batch is indexed by step and series.

        >>> import pandas, symlmg as sl
        >>> y = pandas.Series([4, 6], index=["May", "June"])
        >>> sl.kalman_filter(sl.LinearSystem(1, C=1, sensor_noise=1), y, mean=0, cov=1e17).to_frame(columns=["level"])
              level
        May     4.0
        June    5.0
        """
        read_choice(part, "part", ("mean", "std", "innovations"))
        rows, sensors = self.problem.labels or (None, None)
        columns = sensors if columns is None and part == "innovations" else columns
        values = getattr(self, "cov" if part == "std" else part)
        return as_frame(values, rows, columns, self.problem.series, deviations=part == "std")


class SmoothedEstimates(Estimates):
    """Estimates given all readings. The predictions and innovations are still the filter's."""

    smooths = True


def _kind_of_problem(system: Any) -> type[FilterProblem]:
    if isinstance(system, FormulaSystem):
        from .nonlinear_problem import NonlinearProblem

        return NonlinearProblem
    return FilterProblem


@in_any_size
def kalman_filter(
    system: LinearSystem | FormulaSystem | ForeignSystem,
    y: Numbers,
    *,
    mean: PriorPart,
    cov: PriorPart,
    controls: Numbers | None = None,
    gate: float | None = None,
    field: FieldChoice = None,
) -> Estimates:
    """The state at each step, given the readings so far.

    Parameters
    ----------
    system : a system with sensors, linear or not. Its step ``t`` leads from reading ``t`` to the next.
    y : (steps, p) readings, a data frame of them, or a batch (steps, series, p), with NaN for each that is missing
    mean : (n,) mean of the state at the first reading; in a batch, also (series, n)
    cov : (n, n) covariance of that state. A variance of ``inf`` says that nothing is known of it. Either of the two
        may be "stationary", for a linear system that has been running for ever.
    controls : (steps - 1, m) or (steps, m); ``controls[t]`` acts between readings ``t`` and ``t + 1``. In a batch,
        also one for each series, on a second axis.
    gate : leave out each reading that misses its prediction by more than so many standard deviations
    field : the kind of number, by default that of the input

    Returns
    -------
    ``mean``, ``cov`` and ``log_likelihood``; on request ``predicted``, ``innovations``, ``rejected``, ``forecast`` and
    ``to_frame``

    Examples
    --------
    >>> import symlmg as sl
    >>> system = sl.LinearSystem(1, noise=1, C=1, sensor_noise=1)
    >>> sl.kalman_filter(system, [5, float("nan"), 9], mean=0, cov=float("inf")).mean.ravel()
    array([5., 5., 8.])
    """
    return Estimates.of(_kind_of_problem(system).read(system, y, mean, cov, controls, field, gate=gate))


@in_any_size
def kalman_smoother(
    system: LinearSystem | FormulaSystem | ForeignSystem,
    y: Numbers,
    *,
    mean: PriorPart,
    cov: PriorPart,
    controls: Numbers | None = None,
    gate: float | None = None,
    field: FieldChoice = None,
) -> Estimates:
    """The state at each step, given all readings.

    ``system``, ``y``, ``mean``, ``cov``, ``controls``, ``gate``, ``field`` and the result are as in ``kalman_filter``.

    >>> import symlmg as sl
    >>> system = sl.LinearSystem(1, noise=1, C=1, sensor_noise=1)
    >>> sl.kalman_smoother(system, [5, float("nan"), 9], mean=0, cov=float("inf")).mean.ravel()
    array([6., 7., 8.])
    """
    return SmoothedEstimates.of(_kind_of_problem(system).read(system, y, mean, cov, controls, field, gate=gate))
