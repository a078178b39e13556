"""``check``: confirm a closed form against a numerical solve of the same Bellman equation."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, Literal

import numpy as np

from symlmg.algebra.gausspoly import GaussPoly
from symlmg.algebra.outlines import outlines, part
from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array
from symlmg.fields.symbols import require_numbers
from symlmg.formulas.matrix_values import MatrixRecord
from symlmg.games.game_problem import Game
from symlmg.games.solution import GameSolution
from symlmg.games.values.lazy_values import Solver
from symlmg.inputs.any_size import require_sized
from symlmg.inputs.reading import read_choice, read_float
from symlmg.inputs.types import Numbers, Values
from symlmg.lq.regulators.lq_solution import LQSolution
from symlmg.tabular.finite_games import TabularSolution
from symlmg.tabular.scales import SPREAD, nearest_zero

from .finite_check import by_residual
from .grid_check import COARSER, GridCheck
from .plant import CheckedProblem, disagreements, is_checkable
from .quadrature import QuadratureCheck, effort
from .regulator_check import check_regulator
from .report import Check, judged

PROBES = 96
ROUNDING = 8 * FLOAT.epsilon
#: Evaluations of a term at a probe that quadrature may spend, which sets the number of probes.
QUADRATURE_BUDGET = 4_000_000
#: More terms with corners than this take too long to evaluate all over a grid.
MOST_GRID_CORNERS = 20

#: The claimed value at a time.
Claim = Callable[[int], GaussPoly]


def check(
    solution: GameSolution | TabularSolution | LQSolution,
    values: Values | None = None,
    *,
    value: GaussPoly | Mapping[int, GaussPoly] | Numbers | None = None,
    tolerance: float = 1e-4,
    method: Literal["grid", "quadrature"] | None = None,
) -> Check:
    """Solve the solution's Bellman equation numerically, and compare.

    Up to three states this uses a grid, placed from the costs and the dynamics. With more states, hard edges,
    or features too narrow for any affordable grid, it uses quadrature, with random nodes only for high degrees or edges
    in many coordinates.

    Probes lie near the cost terms, at the first, middle and last times, and near any stray terms of a
    claimed value. On a finite system, it evaluates the equation at every state, and sums the residuals along the chain.
    Each probe or state is judged by its own numbers, so neither a huge cost elsewhere nor a constant offset hides an
    error.

    Parameters
    ----------
    solution : what ``solve_lmg``, ``solve_lmdp``, ``lqr`` or ``lq_game`` returned
    values : ``{symbol: number}`` for the solution's parameters
    value : a claimed value to check in place of the solution's: a ``GaussPoly``, or ``{t: GaussPoly}``; on a finite
        system, a table
    tolerance : the resolution, as a share of the value's size, that the method must reach
    method : "grid" or "quadrature", to insist on one

    Returns
    -------
    A ``Check``, which is true if it is ``ok``, with the ``max_error``, the method's ``resolution`` and a ``verdict``.

    >>> import symlmg as sl
    >>> sl.check(sl.solve_lmg(sl.LinearSystem(0.9, 1), sl.gaussian(0, cov=1), sl.FiniteHorizon(3))).ok
    True
    """
    tolerance = read_float(tolerance, "tolerance", above=0)
    if method is not None:
        read_choice(method, "method", ("grid", "quadrature"))
    if isinstance(solution, MatrixRecord):
        solution, values = solution.subs(values or {}), None
        require_sized(solution, "solution")
    if not isinstance(solution, GameSolution | TabularSolution | LQSolution):
        raise InputError(f"solution is a {type(solution).__name__}; give what solve_lmg, solve_lmdp or lqr returned.")
    if not (values is None or isinstance(values, Mapping)):
        raise InputError("values must be a dictionary {symbol: number}; give a claimed value to check as value=.")
    if isinstance(solution, LQSolution):
        if method is not None:
            raise InputError(f"method is {method!r}, but a regulator is checked by its residual; leave method out.")
        return check_regulator(solution, values or {}, value, tolerance)
    solution = solution.subs(values or {}) if solution.free_symbols else solution
    require_numbers("check, without values={...},", solution)
    if isinstance(solution, TabularSolution):
        if method is not None:
            raise InputError(f"method is {method!r}, but a table is checked by its residual; leave method out.")
        return by_residual(solution, value, values or {}, tolerance)
    game = solution.solver.game
    if not is_checkable(game):
        verdict = "unresolved: limits clip the passive policy, so solve the game on a Grid to compare"
        return Check(False, np.nan, np.inf, np.nan, method or "quadrature", verdict)
    given, dim = _read_claims(value, values or {}, game), game.system.dim
    own = [solution.value] if game.steps is None else solution.value
    suspects = {t: disagreements(claim, own[t], dim) for t, claim in given.items()}
    if game.steps is None:
        claim = given.get(0, solution.value)
        costs, times = [game.cost] * _mixing_steps(game) + [claim], [0]
        plant = CheckedProblem(game, costs, float(solution.average_cost or 0), suspects)
        # A series is cut where its tail is below the solver's own tolerance, which each backup may add again.
        slack = len(costs) * float(solution.error_bound(plant.probes(0, PROBES, np.random.default_rng(0))).max())
        return _run(plant, lambda t: claim, times, tolerance, method, slack)

    def claimed(t: int) -> GaussPoly:
        return given[t] if t in given else solution.value[t]

    costs = [game.cost_at(t) for t in range(game.steps + 1)]
    times = sorted({0, game.steps // 2, max(game.steps - 1, 0), game.steps, *given})
    if len({terms.is_polynomial for cost in set(costs) for terms in outlines(cost)}) < 2:
        return _run(CheckedProblem(game, costs, suspects=suspects), claimed, times, tolerance, method)
    return _in_two_parts(game, costs, claimed, times, suspects, tolerance, method)


def _in_two_parts(
    game: Game,
    costs: list[GaussPoly],
    claimed: Claim,
    times: list[int],
    suspects: dict[int, Array],
    tolerance: float,
    method: str | None,
) -> Check:
    """Polynomials can dwarf the Gaussians, so their value is checked alone, and then what the claim has beyond it."""
    smooth = Solver(game.with_costs(cache(partial(part, polynomial=True))))
    plant = CheckedProblem(game, [smooth.game.cost_at(t) for t in range(len(costs))])
    second = _run(plant, smooth.value, times, tolerance, method)

    @cache
    def leftover(t: int) -> GaussPoly:
        return part(claimed(t), polynomial=True) - smooth.value(t)

    plant = CheckedProblem(game, list(map(cache(partial(part, polynomial=False)), costs)), suspects=suspects)
    # What is left of the polynomials may be their rounding.
    left = max(abs(leftover(t)(plant.probes(t, PROBES // 8, np.random.default_rng(0)))).max() for t in times)
    slack = float(np.fmin(1e-14 * np.nan_to_num(second.scale), 4 * left))
    first = _run(plant, lambda t: part(claimed(t), polynomial=False) + leftover(t), times, tolerance, method, slack)
    worst = second if first.ok and not second.ok else first
    error, resolution, scale = (getattr(first, n) + getattr(second, n) for n in ("max_error", "resolution", "scale"))
    return Check(worst.ok, error, resolution, scale, worst.method, worst.verdict)


def _read_claims(value: Any, values: Values, game: Game) -> dict[int, GaussPoly]:
    steps, dim = game.steps or 0, game.system.dim
    given = {} if value is None else dict(value) if isinstance(value, Mapping) else {0: value}
    if not all(isinstance(f, GaussPoly) for f in given.values()) or not set(given) <= set(range(steps + 1)):
        raise InputError(f"value must be a GaussPoly, or a dictionary of them with times from 0 to {steps} as keys.")
    if others := {f.dim for f in given.values()} - {dim}:
        raise InputError(
            f"value has {others.pop()} coordinates, but the system has {dim}; give a function of its state."
        )
    claims = {t: f.subs(values) for t, f in given.items()}
    require_numbers("check, without values={...},", *claims.values())
    return claims


def _mixing_steps(game: Game) -> int:
    """A stationary value must reproduce itself over this many backups, which take most of any error away."""
    (law, *_), discount = CheckedProblem(game, [game.cost] * 2).laws[0], float(game.criterion.discount)
    rate = discount * min(1, abs(np.linalg.eigvals(law.A)).max())
    return int(np.clip(1 / max(1 - rate, 1e-9), 3, 50))


def _run(
    plant: CheckedProblem, claimed: Claim, times: list[int], tolerance: float, method: str | None, slack: float = 0
) -> Check:
    with np.errstate(all="ignore"):
        corners = sum(len(terms) for cost in set(plant.costs) for terms in outlines(cost) if terms.edges.shape[1] > 2)
        if method == "grid" or (method is None and plant.dim <= 3 and corners <= MOST_GRID_CORNERS):
            report = _on_grid(plant, claimed, times, tolerance, slack)
            if method == "grid" or not report.verdict.startswith("unresolved"):
                return report
        return _by_quadrature(plant, claimed, times, tolerance, slack)


def _on_grid(plant: CheckedProblem, claimed: Claim, times: list[int], tolerance: float, slack: float) -> Check:
    rng = np.random.default_rng(0)
    probes = {t: plant.probes(t, PROBES, rng) for t in times}
    has_jumps = any((terms.blurs == 0).any() for cost in set(plant.costs) for terms in outlines(cost))
    grid = GridCheck(plant, probes) if plant.dim <= 3 and plant.additive and not has_jumps else None
    if grid is None or (density := grid.affordable_density()) is None:
        return Check(False, np.nan, np.inf, np.nan, "grid", "unresolved: no affordable grid fits this problem")
    best, other = grid.solve(density), grid.solve(density, COARSER)
    return _judge("grid", plant, probes, claimed, best, other, tolerance, slack)


def _by_quadrature(plant: CheckedProblem, claimed: Claim, times: list[int], tolerance: float, slack: float) -> Check:
    rng = np.random.default_rng(0)
    rules = QuadratureCheck(plant, rng, finer=True), QuadratureCheck(plant, rng)
    if all(len(laws) == 1 for laws in plant.laws):
        work = sum(effort(terms) for cost in plant.costs for terms in outlines(cost))
        count = int(np.clip(QUADRATURE_BUDGET // (1 + work), 16, 4 * PROBES))
        probes = {t: plant.probes(t, count, rng) for t in times}
        first, second = ({t: rule.values(t, points) for t, points in probes.items()} for rule in rules)
    else:
        # The state is not Gaussian, so check every backup in turn.
        probes = {t: plant.probes(t, PROBES // 3, rng) for t in range(plant.steps + 1)}
        first, second = ({t: rule.backup(t, points, claimed) for t, points in probes.items()} for rule in rules)
    method = "monte carlo" if rules[0].sampled else "quadrature"
    return _judge(method, plant, probes, claimed, first, second, tolerance, slack)


def _judge(
    method: str,
    plant: CheckedProblem,
    probes: dict[int, Array],
    claimed: Claim,
    best: dict[int, Array],
    other: dict[int, Array],
    tolerance: float,
    slack: float,
) -> Check:
    """Each time is judged against its own resolution, so a large early value hides no error in a late one."""
    scale, faintest = max(float(abs(best[t]).max()) for t in probes), plant.faintest()
    errors, resolutions, roundings, sizes = [], [], [], []
    for t, points in probes.items():
        function = claimed(t)
        found, variation = function(points), abs(best[t] - nearest_zero(best[t]))
        # Far from the origin, rounding the state itself moves the value.
        doubt = abs(best[t] - other[t]) + abs(function(points * (1 + 16 * FLOAT.epsilon)) - found)
        # A probe's size leaves out any offset. Its two runs may agree by chance, so like probes share their doubts.
        size = variation + min(faintest, variation.max())
        is_like = size <= SPREAD * size[:, None]
        rounding = ROUNDING * np.sqrt(1 + plant.steps) * np.where(is_like, abs(best[t]), 0).max(axis=1)
        rounding += ROUNDING * plant.steps * abs(plant.offset)
        errors.append(abs(found - best[t]))
        resolutions.append(np.where(is_like, doubt, 0).max(axis=1) + slack + 1e-10 * size + rounding)
        roundings.append(rounding)
        sizes.append(np.where(variation.max() > rounding, SPREAD * size, np.inf))
    error, resolution, rounding, size = map(np.concatenate, (errors, resolutions, roundings, sizes))
    resolved = resolution <= tolerance * np.minimum(size, scale) + 10 * rounding
    agrees = error <= 3 * resolution + 1e-12 * np.minimum(size, scale)
    return judged(method, error, resolution, scale, tolerance, resolved=resolved.all(), agrees=agrees.all())
