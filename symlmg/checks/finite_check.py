"""On a finite system the Bellman equation can simply be evaluated, state by state."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from symlmg.errors import ConvergenceError, IllPosedError, InputError
from symlmg.fields import FLOAT, Array
from symlmg.fields.symbols import require_numbers, symbols_in
from symlmg.inputs.reading import read_array
from symlmg.inputs.substitution import read_values, substitute
from symlmg.inputs.types import Values
from symlmg.models.criteria import AverageCost, at_step
from symlmg.tabular.finite_games import TabularSolution
from symlmg.tabular.finite_problem import final_costs, terminal_mask
from symlmg.tabular.infinite_costs import chain_walls
from symlmg.tabular.linear_equations import solve_chain, solve_until_exit
from symlmg.tabular.scales import discounted, nearest_zero, typical
from symlmg.tabular.tilting import soft_expectation, tilted

from .report import Check, judged

#: A residual may be this share of its state's own numbers, and this share of the largest.
OWN_SHARE, LARGEST_SHARE = 2e-8, 1e-9
ROUNDING = 8 * FLOAT.epsilon


def by_residual(solution: TabularSolution[Any], claim: Any, given: Values, tolerance: float) -> Check:
    game, values = solution.game, _read_claim(solution, claim, given)
    terminal, final = terminal_mask(game.system, game.criterion), final_costs(game.system, game.criterion)
    with np.errstate(all="ignore"):
        if game.steps is None:
            rows = [_residuals(solution, 0, values[0], values[0], tolerance)]
            ends = np.flatnonzero(terminal)
        else:
            rows = [_residuals(solution, t, values[t], values[t + 1], tolerance) for t in range(game.steps)]
            ends = np.arange(game.system.size)
        rows.append(
            (
                _gaps(values[-1, ends], final[ends]),
                ROUNDING * _finite(abs(final[ends]) + abs(nearest_zero(final[ends]))),
            )
        )
    errors, resolutions = map(np.concatenate, zip(*rows))
    resolved, agrees = True, bool((errors <= resolutions).all())
    if game.steps is None:
        # Infinity solves the equation in any closed set of states, so those of infinite value are found afresh.
        walls = chain_walls(game.chain(), game.walls, terminal)
        if (walls != (values[0] == np.inf)).any():
            errors, agrees = np.append(errors, np.inf), False
    if isinstance(game.criterion, AverageCost):
        # Any constant may be added to the value, but a huge one rounds the rest away.
        level = nearest_zero(values)
        usual = typical(abs(values[0] - level) + abs(FLOAT.array(game.cost)) + abs(float(solution.average_cost)))
        resolved = ROUNDING * abs(level) <= tolerance * usual or not usual
    scale = float(_finite(abs(values)).max())
    return judged("residual", errors, resolutions, scale, tolerance, resolved=resolved, agrees=agrees)


def _read_claim(solution: TabularSolution[Any], claim: Any, given: Values) -> Array:
    """(times, states). A dictionary, or one table for a finite horizon, stands in for some times only."""
    values = FLOAT.array(solution.values).copy()
    if claim is None:
        return values
    times, size = values.shape
    shapes = {(size,), (size, 1), getattr(solution.system, "shape", None)}
    if isinstance(claim, Mapping):
        rows = dict(claim)
    else:
        claim = read_array(claim, "value", allow="nan inf")
        rows = dict(enumerate(claim)) if claim.shape[1:] in shapes and len(claim) == times else {0: claim}
    for t, row in rows.items():
        table = read_array(row, "value", allow="nan inf")
        table = substitute(table, read_values(given, symbols_in(table)))
        require_numbers("check, without values={...},", table)
        if t not in range(times) or table.shape not in shapes:
            raise InputError(
                f"value has shape {table.shape} at time {t}; give one number for each of the {size:,} states, at "
                f"times from 0 to {times - 1}."
            )
        values[t] = FLOAT.array(table).ravel()
    return values


def _finite(array: Array) -> Array:
    return np.where(np.isfinite(array), array, 0.0)


def _gaps(first: Array, second: Array) -> Array:
    return np.where(first == second, 0.0, abs(first - second))


def _residuals(
    solution: TabularSolution[Any], t: int, value: Array, following: Array, tolerance: float
) -> tuple[Array, Array]:
    """Each state's residual and resolution. Offsets are taken out first, so they count only by their rounding."""
    game, discount, tilt = solution.game, float(solution.criterion.discount), solution.alpha - 1
    inside, cost = ~terminal_mask(game.system, game.criterion), FLOAT.array(at_step(game.cost, t, 1))
    average, level, next_level = float(solution.average_cost or 0), nearest_zero(value), nearest_zero(following)
    ahead, chain = discounted(following - next_level, discount), game.chain(t)
    expected, chain = tilted(chain, ahead, tilt) if tilt else (soft_expectation(chain, ahead, 0), chain)
    shared, spread = average + (level - discount * next_level), chain @ _finite(abs(ahead))
    backed = cost - shared + expected
    errors = _gaps(backed, value - level)
    offset = nearest_zero(cost) if inside.all() else 0.0
    size = _finite(abs(cost - offset) + abs(shared - offset) + abs(value - level) + spread)[inside]
    rounding = ROUNDING * _finite(abs(cost) + abs(average) + abs(value) + abs(next_level))[inside]
    share = min(OWN_SHARE, tolerance)
    errors = errors[inside]
    resolutions = np.minimum(share * size, LARGEST_SHARE * size.max(initial=0)) + rounding + 1e-304
    if game.steps is None and (errors <= resolutions).all() and (errors > rounding).any():
        residuals = np.zeros(len(value))
        residuals[inside] = np.where(errors > rounding, (backed - (value - level))[inside], 0)
        summed = _summed(chain, residuals, discount, inside)[inside]
        allowed = tolerance * (size + typical(size) + _finite(abs(value))[inside])
        errors = np.where(summed > allowed + resolutions, summed, errors)
    return errors, resolutions


def _summed(chain: Any, residuals: Array, discount: float, inside: Array) -> Array:
    """The errors of the values. A residual is paid at every step, so on a slow chain a tiny one makes a large error."""
    try:
        if inside.all():
            return abs(solve_chain(chain, residuals, discount, tolerance=1e-6)[0])
        return abs(solve_until_exit(chain, residuals, ~inside, np.zeros(len(inside))))
    except (IllPosedError, ConvergenceError):
        # Reweighting by huge values can cut a chain apart.
        return abs(residuals)
