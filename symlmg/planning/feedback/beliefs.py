"""The problem of ``plan``, stated for what the controller knows.

With sensors the controller knows the Kalman estimate. That moves as a fully observed plant would, with the filter's
corrections as its noise. The state is the estimate plus an independent error that no control changes, clipped or not.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from symlmg.algebra.gausspoly import GaussPoly
from symlmg.algebra.numeric.term_tables import Layout
from symlmg.estimation.feedback import innovation_covs
from symlmg.estimation.kalman_passes import filter_gains
from symlmg.estimation.readings import model_stacks
from symlmg.fields import FLOAT, Array
from symlmg.fields.covariances import propagated
from symlmg.models.linear import LinearSystem
from symlmg.planning.trajectories.cost_tables import constant_cost, term_tables


class AffineLaw(NamedTuple):
    """At each step, the control before clipping is ``weights @ [1, estimate - centers]``."""

    centers: Array
    weights: Array

    @classmethod
    def of(cls, centers: Array, controls: Array, K: Array) -> "AffineLaw":
        return cls(np.ascontiguousarray(centers), np.concatenate([controls[..., None], -K], axis=-1))

    @property
    def K(self) -> Array:
        return -self.weights[..., 1:]

    @property
    def k(self) -> Array:
        return -self.weights[..., 0] - (self.K @ self.centers[..., None])[..., 0]


class Outcome(NamedTuple):
    """A law, and what happens when it runs."""

    law: AffineLaw
    states: Array
    controls: Array
    covariances: Array
    cost: float
    standard_error: float
    saturation: float


@dataclass(frozen=True)
class BeliefProblem:
    """Arrays other than ``x0`` and ``limits`` have a leading axis for time.

    Attributes
    ----------
    matrices : ``[drift, A, B]`` at each step
    costs : the running costs, then the final one
    scatter : the covariance of the first estimate, then that of the noise which each step adds to it
    errors : the covariance of the estimate's error at each time
    """

    matrices: Array
    R: Array
    costs: list[GaussPoly]
    discount: float
    x0: Array
    scatter: Array
    errors: Array
    limits: Array | None

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The numbers of steps, states and controls."""
        return len(self.R), len(self.x0), self.R.shape[-1]

    @property
    def A(self) -> Array:
        return self.matrices[:, :, 1 : 1 + len(self.x0)]

    @property
    def B(self) -> Array:
        return self.matrices[:, :, 1 + len(self.x0) :]

    @cached_property
    def noisy(self) -> bool:
        return bool(self.scatter.any())

    @cached_property
    def discounts(self) -> Array:
        return self.discount ** np.arange(len(self.costs))

    @cached_property
    def times(self) -> dict[GaussPoly, list[int]]:
        """When each distinct cost is paid."""
        times: dict[GaussPoly, list[int]] = {}
        for t, cost in enumerate(self.costs):
            times.setdefault(cost, []).append(t)
        return times

    @cached_property
    def tables(self) -> tuple[tuple[Layout, ...], tuple[Array, ...]]:
        return term_tables(self.costs)

    def observed_by(self, system: LinearSystem) -> tuple["BeliefProblem", tuple[Array, Array | None]]:
        """This fully observed problem as the system's Kalman filter sees it, and its gains and innovations."""
        steps, n, _ = self.sizes
        stacks = model_stacks(system, steps, None, FLOAT)
        found = filter_gains(system, steps, self.scatter[0], FLOAT)
        gains, predicted = found.gains[:, :n], self.scatter.copy()
        predicted[1:] += propagated(self.A, found.covs)
        corrections = propagated(gains @ stacks.C, predicted[:-1], propagated(gains, stacks.V))
        # No reading follows the last control.
        scatter = np.concatenate([corrections, np.zeros((1, n, n))])
        observed = replace(self, scatter=scatter, errors=np.concatenate([found.covs, predicted[-1:]]))
        return observed, (gains, innovation_covs(system, predicted[:-1], FLOAT))

    def without_constants(self) -> tuple["BeliefProblem", float]:
        """The problem less the constants in its costs, which would round away their differences, and their total."""
        constants = {cost: constant_cost([cost], 1.0) for cost in self.times}
        if not any(constants.values()):
            return self, 0.0
        rests = {cost: cost - constant if constant else cost for cost, constant in constants.items()}
        total = self.discounts @ [constants[cost] for cost in self.costs]
        return replace(self, costs=[rests[cost] for cost in self.costs]), float(total)
