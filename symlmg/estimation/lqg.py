"""``lqg``: the regulator acting on the Kalman estimate, and what that costs.

For any estimator, the expected cost is the full-information value plus, at each step, the estimate's error
covariance weighted by ``K' (R + B'SB) K / 2``. That sum is the extensive term, up to the noise constant.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Unpack

import numpy as np

from symlmg.algebra.gausspoly import FieldName, GaussPoly
from symlmg.errors import InputError
from symlmg.fields import Array, Field, choose_field, symbols_in
from symlmg.fields.covariances import propagated
from symlmg.inputs.matrices import covariance_conditions, read_covariance
from symlmg.inputs.points import read_points
from symlmg.inputs.substitution import read_values, substitute
from symlmg.inputs.types import FieldChoice, Numbers, Values
from symlmg.lq.equations.lyapunov import stein
from symlmg.lq.regulators.lq_problem import LQProblem, Terms, read_terms
from symlmg.lq.regulators.lq_solution import LQSolution
from symlmg.models.criteria import AverageCost, Criterion, at_step, require_known_horizon
from symlmg.models.linear import LinearSystem
from symlmg.models.policies import GaussianPolicy
from symlmg.models.protocols import ForeignSystem
from symlmg.models.records import Record, Timeline

from .estimates import positive
from .feedback import OutputFeedback, innovation_covs
from .kalman_passes import filter_gains
from .kalman_steady import steady_kalman
from .readings import read_observed


@dataclass(frozen=True, eq=False, repr=False)
class LQGSolution(Record):
    """``regulator`` is the ``lqr`` solution, whose ``S``, ``K`` and ``policy`` are also offered here.

    For a finite horizon the gains, ``cov`` and ``extensive_term`` are indexed by ``t``.
    """

    regulator: LQSolution
    prior_cov: Array | None

    def _shown(self) -> list[tuple[str, Any]]:
        if self.regulator.problem.steps is not None:
            return [*self.regulator._shown(), ("extensive_term[0]", self.extensive_term[0])]
        cost = "extensive_term" if self.average_cost is None else "average_cost"
        return [(name, getattr(self, name)) for name in ("S", "K", "filter_gain", cost)]

    @property
    def field(self) -> Field:
        return self.regulator.field

    @property
    def system(self) -> LinearSystem:
        return self.regulator.system

    @property
    def S(self) -> Any:
        return self.regulator.S

    @property
    def K(self) -> Any:
        return self.regulator.K

    @property
    def policy(self) -> GaussianPolicy:
        """The control for an estimate."""
        return self.regulator.policy

    @cached_property
    def _filter(self) -> tuple[Array, Array, Array]:
        """The first predicted covariance, and stacks of filter gains and filtered covariances."""
        field, system, steps = self.field, self.system, self.regulator.problem.steps
        n = system.dim
        if steps is None:
            steady = steady_kalman(system, field=field)
            first, gain, cov = map(field.array, (steady.predicted_cov, steady.filter_gain, steady.cov))
            return first if self.prior_cov is None else field.array(self.prior_cov), gain[None], cov[None]
        first = np.zeros((n, n), int) if self.prior_cov is None else self.prior_cov
        found = filter_gains(system, steps, first, field)
        return field.array(first), found.gains, found.covs

    @cached_property
    def filter_gain(self) -> Any:
        return self.regulator.over_time(self._filter[1])

    @cached_property
    def predictor_gain(self) -> Any:
        return self.regulator.over_time(self.field.array(self.system.A) @ self._filter[1])

    @cached_property
    def cov(self) -> Any:
        """The covariance of the estimate's error, after each reading."""
        return self.regulator.over_time(self._filter[2])

    @cached_property
    def controller(self) -> OutputFeedback:
        """The estimator and the policy together, from readings to controls."""
        field, system, (first, gains, covs) = self.field, self.system, self._filter
        A = field.array(system.A)
        following = propagated(A, covs, system.noise_moments(field)[1])
        if self.regulator.problem.steps is None:
            gains, predicted = gains[0], following[0]
        else:
            predicted = np.concatenate([first[None], following[:-1]])
        return OutputFeedback(system, self.policy, field.restore(gains), innovation_covs(system, predicted, field))

    @cached_property
    def _error_weights(self) -> Array:
        regulator, n = self.regulator, self.system.dim
        stages, K = regulator.problem.stages(self.field), regulator.gains[:, :, 1:]
        B, S = stages.F[:, 1:, 1 + n :], regulator.values[-len(K) :, 1:, 1:] * stages.discount
        return K.mT @ (stages.H[:, 1 + n :, 1 + n :] + B.mT @ S @ B) @ K / 2

    @cached_property
    def _regrets(self) -> Array:
        """What the estimate's errors cost from each step on; under ``AverageCost``, per step."""
        field, problem = self.field, self.regulator.problem
        regrets = (self._error_weights * self._filter[2]).sum(axis=(1, 2))
        discount = field.array(problem.criterion.discount)
        if problem.steps is None:
            return regrets if isinstance(problem.criterion, AverageCost) else regrets / (1 - discount)
        regrets, discount = np.concatenate([regrets, field.zeros(1)]), discount[()]
        for t in reversed(range(problem.steps)):
            regrets[t] += discount * regrets[t + 1]
        return regrets

    @cached_property
    def average_cost(self) -> Any:
        """Under ``AverageCost``, the expected cost per step: the limit of the extensive term's growth."""
        if (full := self.regulator.average_cost) is None:
            return None
        return self.field.result(self.field.array([full])[0] + self._regrets[0])

    @cached_property
    def _uncertainty(self) -> Array:
        """What not knowing the state adds to the value of an estimate."""
        covs, values = self._filter[2], self.regulator.values
        if self.regulator.problem.steps is not None:
            A = at_step(self.field.array(self.system.A), -1)
            W = at_step(self.system.noise_moments(self.field)[1], -1)
            covs = np.concatenate([covs, [propagated(A, covs[-1], W) if len(covs) else self._filter[0]]])
        return (values[:, 1:, 1:] * covs).sum(axis=(1, 2)) / 2 + self._regrets

    @cached_property
    def extensive_term(self) -> Any:
        """The expected cost to go when the estimate is at the reference. It is infinite under ``AverageCost``."""
        if self.average_cost is not None:
            return self._unbounded(self.average_cost)
        return self.regulator.over_time(self.regulator.values[:, 0, 0] / 2 + self._uncertainty)

    def _unbounded(self, rate: Any) -> Any:
        sign = self.field.sign(self.field.element(rate))
        if sign is None:
            import sympy

            return sympy.Piecewise((sympy.oo, rate > 0), (-sympy.oo, rate < 0), (0, True))
        return sign * np.inf if sign else 0.0

    def value_at(self, t: int) -> GaussPoly:
        value = self.regulator.value_at(t)
        return value + self.field.result(self._uncertainty[t]) if self.average_cost is None else value

    @cached_property
    def value(self) -> Any:
        """The expected cost to go, as a function of the estimate."""
        steps = self.regulator.problem.steps
        return self.value_at(0) if steps is None else Timeline(self.value_at, steps + 1, "value functions")

    def expected_cost(self, mean: Any = None) -> Any:
        """The exact expected total cost when the first state is drawn from ``N(mean, cov)``."""
        field, regulator, (first, gains, _) = self.field, self.regulator, self._filter
        if self.average_cost is not None:
            return self.extensive_term
        regret = self._regrets[0]
        if regulator.problem.steps is None and self.prior_cov is not None:
            # The steady gains meet another prior, whose surplus dies out through the filter's own dynamics.
            A, C, discount = map(field.array, (self.system.A, self.system.C, regulator.problem.criterion.discount))
            keep = field.eye(len(A)) - gains[0] @ C
            surplus = first - field.array(steady_kalman(self.system, field=field).predicted_cov)
            weight = stein(A @ keep * field.sqrt(discount), keep.T @ self._error_weights[0] @ keep, field)
            regret = regret + (weight * surplus).sum()
        total = regulator.value_at(0) + field.result(regret + (regulator.values[0, 1:, 1:] * first).sum() / 2)
        n = self.system.dim
        mean = np.zeros(n, int) if mean is None else mean
        read_points(mean, n, "mean")
        return total.expect(mean, np.zeros((n, n), int))

    @cached_property
    def conditions(self) -> tuple[Any, ...]:
        """The inequalities on symbols under which the formulas hold."""
        if not self.free_symbols:
            return ()
        field, steps = self.field, self.regulator.problem.steps
        if steps is None:
            filtering = steady_kalman(self.system, field=field).conditions
        else:
            filtering = positive(
                filter_gains(self.system, steps, field.restore(self._filter[0]), field).variances, field
            )
        own = self.system.conditions + covariance_conditions(self.prior_cov) + filtering
        return tuple(dict.fromkeys(self.regulator.conditions + own))

    @property
    def free_symbols(self) -> frozenset[Any]:
        return self.regulator.free_symbols | symbols_in(self.prior_cov)

    def subs(self, values: Values) -> "LQGSolution":
        """The solution with values for its parameters."""
        matched = read_values(values, self.free_symbols)
        return _solve(substitute(self.regulator.problem, matched), substitute(self.prior_cov, matched), None)


def _solve(problem: LQProblem, cov: Any, choice: FieldName) -> LQGSolution:
    require_known_horizon(problem.criterion, "lqg")
    if problem.forced is not None:
        raise InputError("final is infinite, but noisy readings cannot force a state; give a finite final cost.")
    cov = None if cov is None else read_covariance(cov, "cov", problem.system.dim)
    solution = LQGSolution(LQSolution.solve(problem, choose_field(problem, cov, field=choice)), cov)
    solution._filter  # noqa: B018 (an undetectable system is refused now)
    return solution


def lqg(
    system: LinearSystem | ForeignSystem,
    Q: Numbers,
    R: Numbers,
    criterion: Criterion,
    *,
    cov: Numbers | None = None,
    field: FieldChoice = None,
    **terms: Unpack[Terms],
) -> LQGSolution:
    """Control from noisy readings. Each control sees the reading of its own step.

    Parameters
    ----------
    system : a ``LinearSystem`` with sensors
    Q, R, criterion, field, terms : as in ``lqr``, whose further terms are ``N``, ``q``, ``r`` and the references
    cov : (n, n) covariance of the first state. By default it is zero for a finite horizon, and the steady state's for
        an infinite one, which always uses the steady gains.

    Returns
    -------
    ``controller``, ``K``, ``filter_gain``, ``expected_cost()`` and ``average_cost``

    Examples
    --------
    >>> import symlmg as sl
    >>> sl.lqg(sl.LinearSystem(0, 1, noise=1, C=1, sensor_noise=3), 1, 1, sl.AverageCost()).filter_gain
    array([[0.25]])
    """
    if "limits" in terms:
        raise InputError(
            "limits would make lqg's policy and costs wrong. Use plan(system, ..., limits=...), which allows for them "
            "and for the sensors; or clip this controller with export(..., limits=...) or simulate(..., limits=...)."
        )
    return _solve(LQProblem(read_observed(system), Q, R, criterion, **read_terms(terms, "lqg")), cov, field)
