"""What ``plan`` returns."""

from dataclasses import dataclass, field
from functools import cached_property

from symlmg.estimation.feedback import OutputFeedback
from symlmg.fields import Array
from symlmg.inputs.types import Numbers
from symlmg.models.policies import GaussianPolicy
from symlmg.planning.trajectory import Trajectory

from .beliefs import AffineLaw


@dataclass(frozen=True, eq=False, repr=False)
class Plan(Trajectory):
    """A controller, and what happens when it runs, clipping and the estimator's error included.

    Attributes
    ----------
    states, controls : their means. Under constraints, those that were planned, which clipping may move a little
    covariances : of the state
    cost, standard_error : the expected cost, and its error from sampling, which is zero where the cost is exact
    saturation : the largest chance, over steps and controls, that feedback passes a limit by 1% of the largest control
    risk, risk_bound : the chance that a run touches a region to avoid; and a bound on it, with 99.9% confidence
    controller : what ``simulate`` and ``export`` run: ``policy``, behind a Kalman filter if the system has sensors
    """

    covariances: Array
    standard_error: float
    saturation: float
    risk: float = field(default=0.0, kw_only=True)
    risk_bound: float = field(default=0.0, kw_only=True)
    controller: GaussianPolicy | OutputFeedback = field(repr=False)

    @cached_property
    def policy(self) -> GaussianPolicy:
        """The control for a state or, with sensors, for an estimate: ``-K[t] x - k[t]``, within the limits."""
        return self.controller.policy if isinstance(self.controller, OutputFeedback) else self.controller

    def exploring(self, cov: Numbers, *, clipped: bool = True) -> GaussianPolicy:
        """The policy with Gaussian exploration added, which gives ``solve_lmg`` room to improve on it.

        Feedback with limits has no closed-form value. Unless ``clipped``, the gains act about the means with no limits.
        """
        if clipped:
            return GaussianPolicy(cov, K=self.K, k=self.policy.k, limits=self.limits)
        return GaussianPolicy(cov, K=self.K, k=AffineLaw.of(self.states[:-1], self.controls, self.K).k)
