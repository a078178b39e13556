"""Which conditions exported code checks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from symlmg.algebra.numeric.guards import with_signs
from symlmg.estimation.feedback import OutputFeedback
from symlmg.fields import Array, symbols_in
from symlmg.fields.linalg import eliminate
from symlmg.fields.trace import TRACE, less
from symlmg.games.policy.tilted import GamePolicy
from symlmg.lq.regulators.lq_solution import LQSolution


def _stated(obj: Any) -> Sequence[Any]:
    """Those that swell with a horizon are left to the recursion or the search, which meets them step by step."""
    if isinstance(obj, OutputFeedback):
        return [*obj.system.conditions, *_stated(obj.policy)]
    if isinstance(obj, LQSolution) and obj.recurs_in_code:
        return obj._given_conditions
    return getattr(obj.solver if isinstance(obj, GamePolicy) else obj, "conditions", ())


def conditions_of(objects: Sequence[Any], parameters: Sequence[Any]) -> tuple[Any, ...]:
    """The objects' conditions on these parameters, after the signs that those were declared with."""
    symbols = symbols_in(*objects)
    used = [parameter for parameter in parameters if parameter in symbols]
    stated = [condition for obj in objects for condition in _stated(obj) if symbols_in(condition) <= set(used)]
    return with_signs(stated, used)


def with_saddle(form: Array, controls: int, adversaries: int) -> Array:
    """A step's quadratic form; NaN unless it curves down in the ``adversaries`` first controls, and up in the rest."""
    block = form[len(form) - controls :, len(form) - controls :]
    broken: Any = False
    for i, pivot in enumerate(eliminate(block, block[:, :0])[0]):
        broken |= less(0, pivot) if i < adversaries else less(pivot, 0)
    return form * TRACE.where(broken, np.nan, 1.0)[()]
