"""One run of the descent loop: its trajectory, and how it ended."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from symlmg.codegen.threads import stop_if_abandoned
from symlmg.errors import ConvergenceError, IllPosedError
from symlmg.fields import Array

from . import descent_loop as loop
from .stages import Numbers, StageModel

#: The loop returns after about this many operations, so that Ctrl-C is heard.
LONGEST_CALL = 200_000_000
#: Until it is compiled it returns after this many iterations, so that long work gets compiled.
PLAIN_ITERATIONS = 5


@dataclass
class Search:
    states: Array
    controls: Array
    gains: Array
    cost: float = np.inf
    status: int = loop.RUNNING
    iterations: int = 0
    #: The part of the cost that depends on the trajectory, and the cost's rounding error, when last measured.
    stake: float = 0.0
    noise: float = 0.0

    @property
    def converged(self) -> bool:
        return self.status == loop.CONVERGED

    def improve(
        self, model: StageModel, numbers: Numbers, iterations: int, tolerance: float, *, second_order: bool = False
    ) -> None:
        """Descend in place. With no ``iterations``, only roll the trajectory out and find its cost."""
        carried, settings = np.zeros(loop.CARRIED), np.zeros(loop.DAMPINGS + model.m)
        carried[loop.COST], steps, done = np.nan, len(self.gains), 0
        while True:
            stop_if_abandoned()
            most = 1 + LONGEST_CALL // (steps * model.operations) if model.loop.is_compiled else PLAIN_ITERATIONS
            count = min(iterations - done, most)
            improve = model.loop.suited_to(4e-6 * steps * count)
            path = self.states, self.controls
            self.status = improve(tuple(numbers), path, self.gains, carried, settings, count, tolerance, second_order)
            done = int(carried[loop.ITERATIONS])
            if self.status != loop.RUNNING or done >= iterations:
                break
        self.cost, self.iterations = float(carried[loop.COST]), self.iterations + done
        self.stake, self.noise = float(carried[loop.STAKE]), float(carried[loop.NOISE])

    def refusal(self, best: Any, max_iterations: int) -> Exception:
        """The error for a search that has not converged."""
        if self.status == loop.BAD_START:
            return IllPosedError(
                "The first rollout is not finite: its cost overflows or is NaN. Pass controls= that keep the plant in "
                "bounds, such as an earlier result or a stabilising policy, or shorten the horizon."
            )
        if self.status == loop.UNBOUNDED:
            return IllPosedError(
                "The cost is unbounded below. Add a control cost that outgrows the negative terms, or give limits."
            )
        if self.status == loop.RUNNING:
            cause = f"it reached max_iterations = {max_iterations}. Raise that, or continue with controls=error.last"
        elif self.status == loop.STALLED:
            cause = "no step lowers the cost, though the slope is not zero. Smooth any jump, or use cem"
        else:
            cause = "the derivatives are not finite along the trajectory. Smooth the model there, or pass controls="
        return ConvergenceError(f"The solver stopped short: {cause}. Its best trajectory is error.last.", best)
