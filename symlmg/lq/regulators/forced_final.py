"""The last steps before a forced final state: the limit of a final cost that grows without bound.

Going back, each step spends as many controls as it can on the conditions that the state must meet, and hands on the
rest. From a state that can no longer meet them, the controls make the least squared miss.
"""

from typing import Any, NamedTuple

import numpy as np

from symlmg.errors import IllPosedError
from symlmg.fields import Array, Field
from symlmg.lq.equations.seen_subspace import difference

from .lq_stages import Stage


class Target(NamedTuple):
    """The conditions ``rows @ [1, x] = 0``. Missing them by ``e`` costs infinitely many times ``e' spread^-1 e``."""

    rows: Array
    spread: Array
    #: An entry that is a smaller share than this of its parts is the rounding of the problem's numbers.
    rounding: Any

    @property
    def is_met(self) -> bool:
        return not (self.rows != 0).any()

    def times(self, left: Array, right: Array, field: Field) -> Array:
        return difference(field.zeros((len(left), right.shape[1])), -left, right, self.rounding, field)

    def miss(self, field: Field) -> Array:
        """The quadratic form of the least squared miss."""
        return self.times(self.rows.T, field.solve(self.spread, self.rows), field)


def forced_step(stage: Stage, V: Array, target: Target, t: int, field: Field) -> tuple[Array, Array, list[Any], Target]:
    """The gain, the finite part of the value, what must be positive, and the conditions left for the state."""
    size, width = stage.F.shape
    if (target.times(target.rows[:, 1:], stage.W, field) != 0).any():
        raise _too_noisy(t)
    # Each scaled noise adds its own square to the expected miss, so the controls must also bring it to zero.
    noises = (target.times(target.rows, noise, field) for noise in (() if stage.scaled is None else stage.scaled))
    moves = [target.times(target.rows, stage.F, field), *(noise for noise in noises if (noise != 0).any())]
    rows, spread = np.vstack(moves), np.kron(field.eye(len(moves)), target.spread)
    spent: dict[int, int] = {}
    left, squares = list(range(len(rows))), []
    for control in range(size, width):
        if left and field.sign(pivot := rows[row := left[field.pivot(rows[left, control])], control]) != 0:
            operation = field.eye(len(rows))
            operation[:, row] = -rows[:, control] / pivot
            operation[row, row] = 1 / pivot
            rows, spread = target.times(operation, rows, field), operation @ spread @ operation.T
            spent[control] = row
            left.remove(row)
            squares.append(pivot * pivot)
    used, kept = list(spent.values()), [i for i in range(width) if i not in spent]
    equations, remaining = rows[used], Target(rows[left, :size], spread[np.ix_(left, left)], target.rounding)
    if not remaining.is_met:
        if len(moves) > 1:
            raise _too_noisy(t)
        equations[:, :size] -= spread[np.ix_(used, left)] @ field.solve(remaining.spread, remaining.rows)
    variables = field.eye(width)[:, kept]
    variables[list(spent)] = -equations[:, kept]
    free_gain, value, pivots = stage.of(variables).solved(V, 0, field)
    gain = -variables[size:] @ np.vstack([field.eye(size), -free_gain])
    return gain, value, (squares if field.exact else []) + pivots, remaining


def _too_noisy(t: int) -> IllPosedError:
    return IllPosedError(
        f"final is infinite, but no later control can undo the noise of step {t}, so the cost is infinite too. "
        "Give a finite final cost, or leave that noise out: additive noise does not change the gains."
    )


def unreachable(steps: int) -> IllPosedError:
    return IllPosedError(
        f"final is infinite, but the controls cannot bring every state to the last reference in {steps} steps. "
        "Lengthen the horizon, add a control, or force only some states with a matrix such as diag(inf, 0)."
    )
