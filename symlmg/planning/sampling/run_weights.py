"""How the costs of a run add up under each criterion."""

from typing import Any

import numpy as np

from symlmg.errors import ConvergenceError, InputError
from symlmg.fields import Array
from symlmg.models.criteria import AverageCost, Criterion, Discounted, FirstExit
from symlmg.planning.simulators import steps_that_matter

#: The default length of a run under ``AverageCost``, whose first half is discarded.
AVERAGE_STEPS = 2000
#: By default, the longest run under ``FirstExit``.
EXIT_STEPS = 100_000


def no_long_run(time_limit: int) -> InputError:
    return InputError(
        f"The environment's time limit ends a run after {time_limit} steps, so it has no long-run average; remove "
        f"the limit, give steps={time_limit}, or use another criterion."
    )


class RunWeights:
    """What each step's cost counts for in a run's total, and what the final cost does."""

    def __init__(self, criterion: Criterion, steps: int | None, time_limit: int | None = None) -> None:
        self.criterion, self.discount = criterion, float(criterion.discount)
        self.is_average = isinstance(criterion, AverageCost)
        longest = AVERAGE_STEPS if self.is_average else EXIT_STEPS
        self.steps = steps_that_matter(criterion, steps, "steps", negligible=1e-6, otherwise=longest)
        self.stands_for_rest = isinstance(criterion, Discounted) and steps is None
        self.is_truncated = time_limit is not None and time_limit < self.steps
        if time_limit is not None and self.is_truncated:
            if self.is_average:
                raise no_long_run(time_limit)
            self.steps, self.stands_for_rest = time_limit, False

    def running(self, t: int, ended: Any) -> Any:
        if self.is_average:
            return (t >= self.steps // 2) / (self.steps - self.steps // 2)
        if self.stands_for_rest and t == self.steps - 1:
            # The last cost stands for all later ones, so that a constant in the cost is summed in full.
            return self.discount**t / np.where(ended, 1, 1 - self.discount)
        return self.discount**t

    def final(self, length: Any, ended: Any) -> Any:
        return (ended | self.is_truncated | (length == getattr(self.criterion, "steps", None))) * self.discount**length

    def require_exits(self, going: bool, totals: Array) -> None:
        if going and not self.is_truncated and isinstance(self.criterion, FirstExit):
            raise ConvergenceError(
                f"Some runs had not exited after {self.steps:,} steps; raise steps or epsilon, or use Discounted.",
                totals,
            )
