"""One run of the compiled solver: its trajectory, and how it ended."""

from dataclasses import dataclass, replace

import numpy as np

from symlmg.codegen.kernel import Kernel
from symlmg.codegen.threads import stop_if_abandoned
from symlmg.errors import ConvergenceError, IllPosedError
from symlmg.fields import FLOAT, Array

from .descent import BAD_START, CONVERGED, RUNNING, STALLED, UNBOUNDED, DescentOptions
from .multipliers import Breach, Spare, solve
from .passes import Course, Work
from .stages import StageData, StageModel

SOLVE = Kernel(solve, lengths=["work", "spare"])
NO_BREACH = Breach(0.0, 0, 0, 0.0)


@dataclass
class Search:
    states: Array
    controls: Array
    gains: Array
    #: As in ``StageData``. Zeros make the solver choose its first penalties.
    duals: Array | None = None
    cost: float = np.inf
    status: int = RUNNING
    iterations: int = 0
    #: As in ``Sizes``, when last measured.
    stake: float = 0.0
    noise: float = 0.0
    stiffness: float = 0.0
    breach: Breach = NO_BREACH

    @property
    def converged(self) -> bool:
        return self.status == CONVERGED

    def copy(self) -> "Search":
        duals = None if self.duals is None else self.duals.copy()
        return replace(
            self, states=self.states.copy(), controls=self.controls.copy(), gains=self.gains.copy(), duals=duals
        )

    def arguments(self, model: StageModel, numbers: StageData) -> tuple[Work, Spare]:
        """The solver's arrays. It works on this search's own."""
        trial, saved = Course(np.empty(self.states.shape), np.empty(self.controls.shape)), None
        if model.constraint_count:
            if self.duals is None:
                self.duals = np.zeros((len(self.states), 3, model.constraint_count))
            numbers = numbers._replace(duals=self.duals)
            saved = Course(np.empty(self.states.shape), np.empty(self.controls.shape))
        work = Work(numbers, Course(self.states, self.controls), self.gains, trial)
        return work, Spare(np.empty(self.gains.shape), saved)

    def improve(
        self, model: StageModel, numbers: StageData, settings: DescentOptions, constraint_tolerance: float = 0.0
    ) -> None:
        """Descend in place. With no iterations, only roll the trajectory out and find its cost."""
        stop_if_abandoned()
        ending, breach = SOLVE(FLOAT, *self.arguments(model, numbers), settings, constraint_tolerance, model=model)
        self.status, self.cost, iterations, self.stake, self.noise, self.stiffness = ending
        self.iterations, self.breach = self.iterations + iterations, breach

    def refusal(self, best: object, max_iterations: int) -> Exception:
        """The error for a search that has not converged."""
        if self.status == BAD_START:
            return IllPosedError(
                "The first rollout is not finite: its cost overflows or is NaN. Pass controls= that keep the plant in "
                "bounds, such as an earlier result or a stabilising policy, or shorten the horizon."
            )
        if self.status == UNBOUNDED:
            return IllPosedError(
                "The cost is unbounded below. Add a control cost that outgrows the negative terms, or give limits."
            )
        if self.status == RUNNING:
            cause = f"it reached max_iterations = {max_iterations}. Raise that, or continue with controls=error.last"
        elif self.status == STALLED:
            cause = "no step lowers the cost, though the slope is not zero. Smooth any jump, or use cem"
        else:
            cause = "the derivatives are not finite along the trajectory. Smooth the model there, or pass controls="
        return ConvergenceError(f"The solver stopped short: {cause}. Its best trajectory is error.last.", best)
