"""The prior of a system that has been running for ever, with no control."""

from typing import Any, Literal, TypeAlias

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array, choose_field, symbols_in
from symlmg.inputs.reading import read_choice
from symlmg.inputs.types import FieldChoice, Numbers
from symlmg.lq.equations.lyapunov import stein
from symlmg.models.criteria import at_step
from symlmg.models.linear import LinearSystem

PriorPart: TypeAlias = Numbers | Literal["stationary"]
#: A mode of this size or more never dies out.
LASTING = 1 - 1e-12


def is_stationary(value: Any, name: str) -> bool:
    return isinstance(value, str) and bool(read_choice(value, name, ["stationary"]))


def first_move(A: Array) -> int:
    """The first step that is not one of zero length."""
    return int((np.eye(A.shape[-1], dtype=int) != A).any(axis=(-2, -1)).argmax()) if A.ndim == 3 else 0


def wandering(A: Array, is_fixed: Array) -> Array:
    """Which states are driven by a lasting mode. One that hangs on a symbol, and so is not fixed, is taken to die."""
    drives = (A != 0) | ~is_fixed | np.eye(len(A), dtype=bool)
    for _ in range(len(A).bit_length()):
        drives = drives @ drives
    lasts = np.zeros(len(A), bool)
    for states in np.unique(drives & drives.T, axis=0):
        if is_fixed[block := np.ix_(states, states)].all():
            lasts[states] = abs(np.linalg.eigvals(FLOAT.array(A[block]))).max() >= LASTING
    return drives @ lasts


def with_stationary(system: Any, mean: Any, cov: Any, choice: FieldChoice) -> tuple[Any, Any]:
    """The user's mean and covariance, with numbers in place of the word "stationary"."""
    wanted = is_stationary(mean, "mean"), is_stationary(cov, "cov")
    if not any(wanted):
        return mean, cov
    if not isinstance(system, LinearSystem):
        raise InputError('Only a linear system has a "stationary" prior; give numbers for mean and cov.')
    field, t, n = choose_field(system, field=choice), first_move(system.A), system.dim
    given = at_step(system.A, t)
    is_open = wandering(given, np.array([[not symbols_in(entry) for entry in row] for row in given]))
    settled = np.ix_(~is_open, ~is_open)
    A, drift = field.array(given[settled]), at_step(system.matrices(field)[2], t, 1)[~is_open]
    W = at_step(system.noise_moments(field)[1], t)[settled]
    center, spread = field.zeros(n), field.zeros((n, n))
    if len(A):
        center[~is_open] = field.solve(field.eye(len(A)) - A, drift[:, None])[:, 0]
        spread[settled] = stein(A.T, W, field)
    spread = np.where(np.diag(is_open), np.inf, field.restore(spread))
    return field.restore(center) if wanted[0] else mean, spread if wanted[1] else cov
