"""Maximum-likelihood values for the symbols of a linear system."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from symlmg.errors import ConvergenceError, IllPosedError
from symlmg.estimation.filter_problem import FilterProblem
from symlmg.estimation.kalman import Estimates, SmoothedEstimates
from symlmg.estimation.stationary import PriorPart
from symlmg.fields import FLOAT, Array
from symlmg.fields.symbols import names_of
from symlmg.inputs.reading import read_float
from symlmg.inputs.substitution import read_values
from symlmg.inputs.types import Key, Numbers, Symbolic, Values
from symlmg.models.linear import LinearSystem
from symlmg.models.records import Record
from symlmg.optimise.fisher_scoring import Peak, expected_cov

from .log_likelihood import LogLikelihood
from .search import highest

EXACTLY = "If its variances fall to zero, the model fits y exactly. Otherwise give guess=, or fewer symbols."


class BySymbol(Mapping[Any, float]):
    """Numbers for symbols, which may be looked up by name too."""

    def __init__(self, numbers: Mapping[Any, float]) -> None:
        self._numbers = {symbol: float(number) for symbol, number in numbers.items()}

    def __getitem__(self, key: Key) -> float:
        namesakes = [symbol for symbol in self._numbers if isinstance(key, str) and str(symbol) == key]
        return self._numbers[namesakes[0] if len(namesakes) == 1 else key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{symbol}: {number:.6g}" for symbol, number in self.items()) + "}"


@dataclass(frozen=True, eq=False, repr=False)
class SystemFit(Record):
    """The ``values`` of the symbols that make the readings most likely, and the ``system`` that has them.

    ``standard_errors`` come from the observed information. They are infinite for the ``unidentified`` symbols, whose
    values are one of many that fit equally well. The symbols ``at_bounds`` are held by their signs, or by a
    covariance that has turned singular: the others' errors take that as known, and their own say how far from the
    bound they might be.
    """

    values: Mapping[Any, float]
    standard_errors: Mapping[Any, float]
    #: Of all readings, and in a batch, of all series.
    log_likelihood: float
    unidentified: tuple[Symbolic, ...]
    at_bounds: tuple[Symbolic, ...]
    problem: FilterProblem = field(repr=False)

    def _shown(self) -> list[tuple[str, Any]]:
        shown = ((name, value) for name, value in super()._shown() if not isinstance(value, tuple) or value)
        return [(name, list(value) if isinstance(value, tuple) else value) for name, value in shown]

    @property
    def system(self) -> LinearSystem:
        return self.problem.system

    @cached_property
    def filtered(self) -> Estimates:
        """What ``kalman_filter`` gives for the fitted system and prior, with its innovations and forecasts."""
        return Estimates.of(self.problem)

    @cached_property
    def smoothed(self) -> Estimates:
        """What ``kalman_smoother`` gives."""
        return SmoothedEstimates.of(self.problem)


def fit_system(
    system: LinearSystem,
    y: Numbers,
    *,
    mean: PriorPart,
    cov: PriorPart,
    guess: Values | None = None,
    controls: Numbers | None = None,
) -> SystemFit:
    """The values of a model's symbols that maximise the likelihood of the readings.

    A symbol keeps its declared sign, and every noise stays a covariance. The search climbs by the filter's exact
    derivatives, from several starts. A warning names the symbols that the readings do not identify.

    Parameters
    ----------
    system : a system with sensors, whose unknown numbers are SymPy symbols
    y : (steps, p) readings, a data frame of them, or a batch (steps, series, p), with NaN for each that is missing
    mean, cov : the prior, as in ``kalman_filter``: numbers, formulas, ``inf`` or "stationary"
    guess : ``{symbol: value}`` to start from. Symbols that it leaves out get their starts from the readings.
    controls : as in ``kalman_filter``

    Returns
    -------
    ``values`` and ``standard_errors`` by symbol or name, ``log_likelihood``, ``system``, ``unidentified`` and
    ``at_bounds``; on request ``filtered`` and ``smoothed``

    Examples
    --------
    >>> import sympy, symlmg as sl
    >>> r = sympy.Symbol("r", positive=True)
    >>> sl.fit_system(sl.LinearSystem(1, C=1, sensor_noise=r), [1, 3, 5], mean=0, cov=float("inf"))
    SystemFit(values={r: 4}, standard_errors={r: 4}, log_likelihood=-5.69242)
    """
    likelihood = LogLikelihood(system, y, mean, cov, controls)
    with np.errstate(all="ignore"):
        fit = _result(likelihood, highest(likelihood, _read_guess(guess, likelihood)))
    if fit.unidentified:
        warnings.warn(
            f"y does not identify {names_of(fit.unidentified)}: other values fit equally well. Fix one with subs.",
            stacklevel=2,
        )
    return fit


def _read_guess(guess: Values | None, likelihood: LogLikelihood) -> Array:
    """As coordinates, with NaN for those left out."""
    parameters = likelihood.family.parameters
    given = read_values({} if guess is None else guess, frozenset(each.symbol for each in parameters))
    numbers = {symbol: read_float(value, f"The guess for {symbol}") for symbol, value in given.items()}
    return np.array([each.coordinate(numbers.get(each.symbol, np.nan)) for each in parameters])


def _result(likelihood: LogLikelihood, peak: Peak) -> SystemFit:
    parameters, point = likelihood.family.parameters, peak.point
    values = BySymbol({each.symbol: each.value(at) for each, at in zip(parameters, point.at)})
    problem = likelihood.problem(likelihood.parts(point.at, checked=False) or {})
    found = problem.run()
    total, variances = float(np.sum(found.log_likelihoods())), found.history.variances
    if (np.where(variances > 0, variances, np.inf) < (16 * FLOAT.epsilon * likelihood.y) ** 2).any():
        raise IllPosedError(
            f"The model fits y exactly at {values}, so the likelihood has no maximum. Fix a variance with subs."
        )
    if not peak.is_reached:
        raise ConvergenceError(f"The likelihood still rises at {values}. {_remedy(likelihood, peak)}", values)
    if not abs(total - point.value) < 1e-3 + 1e-9 * abs(total):
        raise ConvergenceError(
            f"Rounding spoils the likelihood's derivatives at {values}: some variances are over 1e12 times others. "
            "Use inf for a very wide prior, and cut y into a batch of series at its very long gaps.",
            values,
        )
    errors = np.sqrt(peak.cov.diagonal())
    if (is_held := peak.is_held | (point.at == 0) & (likelihood.family.signs != 0)).any():
        errors = np.where(is_held, np.sqrt(expected_cov(point).diagonal()), errors)
    errors = np.where(peak.is_flat | np.isnan(errors), np.inf, errors)
    symbols = np.array([each.symbol for each in parameters])
    deviations = BySymbol({each.symbol: each.deviation(*pair) for each, *pair in zip(parameters, point.at, errors)})
    return SystemFit(values, deviations, total, tuple(symbols[peak.is_flat]), tuple(symbols[is_held]), problem)


def _remedy(likelihood: LogLikelihood, peak: Peak) -> str:
    family = likelihood.family
    flat = names_of(each.symbol for each, is_flat in zip(family.parameters, peak.is_flat) if is_flat)
    remedy = f"y does not identify {flat}; fix one with subs." if flat else EXACTLY
    if family.may_have_poles:
        remedy += (
            " Under an infinite prior it grows without bound as a symbol of A or C hides a state; a finite or "
            "'stationary' cov avoids that."
        )
    return remedy
