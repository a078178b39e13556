"""The stationary LMDP and its relatives, by Newton's method in the log domain.

Each step is the game's linear solve, on the passive chain reweighted by the present value.
"""

from typing import Any

import numpy as np

from ..errors import ConvergenceError, IllPosedError
from ..fields import FLOAT, Array
from ..models.criteria import AverageCost, FirstExit
from ..progress import progress
from .factored import factors_of, product_of
from .graphs import require_exit, steps_to
from .linear import solve_chain, solve_until_exit
from .problem import TabularGame, final_costs, terminal_mask
from .tilting import tilted

STEPS = 200
#: A first policy favours each move towards the exit by this many powers of e.
STEEP = 20


def solve_tilted(game: TabularGame, tilt: float) -> tuple[Array, float]:
    """The value, and the average cost or zero."""
    criterion, chain, cost = game.criterion, game.chain(), FLOAT.array(game.cost)
    terminal, final = terminal_mask(game.system, criterion), final_costs(game.system, criterion)
    discount, average = float(criterion.discount), isinstance(criterion, AverageCost)
    value = _first_value(chain, cost, terminal, final, tilt) if terminal.any() else np.zeros(len(cost))
    size = abs(cost).max() + abs(final).max()
    # A reweighted chain can fall apart into classes. An average is therefore reached through a vanishing discount.
    leak = 0.1 if average else 0.0
    for _ in progress(range(STEPS), "Newton steps"):
        expected, reweighted = tilted(chain, (discount - leak) * value, tilt)
        residual = np.where(terminal, 0, cost + expected - value)
        offset = (residual.max() + residual.min()) / 2 if average else 0.0
        residual -= offset
        error, scale = abs(residual).max(), abs(value).max()
        solved = error <= 1e-12 * size + 2e-14 * scale
        if leak and (solved or error <= leak * size):
            leak = leak / 100 if leak > 1e-12 else 0.0
        elif solved:
            if scale > 1e10 * size and discount == 1:
                raise _infinite(tilt)
            return value, offset
        else:
            try:
                value = value + _step(reweighted, residual, criterion, leak)
            except IllPosedError:
                raise _infinite(tilt) from None
        del reweighted  # It is as large as the chain, and the next one is about to be made.
    if abs(value).max() > 1e8 * abs(cost).max():
        raise _infinite(tilt)
    raise ConvergenceError(
        f"solve_lmdp stopped at a residual of {error:.1e}; use Discounted, or a smaller cost.", value
    )


def _first_value(chain: Any, cost: Array, terminal: Array, final: Array, tilt: float) -> Array:
    """The passive value. If that is too far off to resolve, a slope that draws a minimising controller to the exit."""
    try:
        return solve_until_exit(chain, cost, terminal, final)
    except IllPosedError:
        if tilt > 0:
            raise
        return np.where(terminal, final, final[terminal].max() + STEEP / -tilt * steps_to(chain, terminal))


def _step(chain: Any, residual: Array, criterion: Any, leak: float) -> Array:
    if isinstance(criterion, FirstExit):
        # Weights that have underflowed are no way out.
        require_exit(product_of([factor > 0 for factor in factors_of(chain)]), criterion.terminal, "")
        return solve_until_exit(chain, residual, criterion.terminal, np.zeros(len(residual)))
    if isinstance(criterion, AverageCost):
        change = solve_chain(chain, residual, 1 - max(leak, 1e-10), tolerance=1e-4)[0]
        return change - change.mean()
    discount = float(criterion.discount)
    return solve_chain(chain, residual, discount, tolerance=1e-4 * (1 - discount))[0]


def _infinite(tilt: float) -> IllPosedError:
    return IllPosedError(
        f"The value is not finite for alpha = {tilt + 1:g}: some states can be kept from the rest for ever, at a "
        "gain that outweighs the divergence. Use Discounted, move alpha towards 1, or scale the cost down."
    )
