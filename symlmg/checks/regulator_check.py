"""A regulator's formulas, or its numbers, against Bellman's equation at some states.

The expectation is taken at sigma points, which is exact for a quadratic, and the cost is the problem's own function. No
Riccati step is used.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from symlmg.algebra.gausspoly import GaussPoly
from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array
from symlmg.fields.floats import square_root
from symlmg.fields.symbols import require_numbers
from symlmg.inputs.durations import read_step
from symlmg.inputs.substitution import read_values, substitute
from symlmg.inputs.types import Values
from symlmg.lq.any_horizon.timelines import time_symbol
from symlmg.lq.regulators.lq_solution import LQSolution
from symlmg.models.criteria import at_step

from .report import Check, judged

PROBES = 24
ROUNDING = 1e-9


def check_regulator(solution: LQSolution, values: Values, claimed: Any, tolerance: float) -> Check:
    """Over a horizon that is a symbol, it is the formulas in ``t`` that are checked."""
    matched = read_values(values, solution.free_symbols)
    numeric = solution.subs(matched) if matched else solution
    require_numbers("check, without values={...},", numeric)
    steps, claims = numeric.problem.steps, _read_claims(claimed, values, numeric.problem.steps)

    def result(name: str, t: int) -> Any:
        if name == "value" and (t if steps is not None else 0) in claims:
            return claims[t if steps is not None else 0]
        found, known = getattr(solution, name), dict(matched)
        if solution.is_any_horizon:
            time = time_symbol(solution.free_symbols)
            found, known = found[time], known | read_values({time: t}, frozenset([time]))
        elif steps is not None:
            found = getattr(numeric, name)[t]
        return substitute(found, known) if name == "value" else FLOAT.array(substitute(np.array(found), known))

    last = 0 if steps is None else (steps if numeric.first_infinite is None else numeric.first_infinite - 1) - 1
    times = {0, last // 2, last, *claims, *(t - 1 for t in claims)}
    pairs = [pair for t in sorted(times) if 0 <= t <= last for pair in _residuals(numeric, result, t)]
    if steps is not None and numeric.first_infinite is None:
        x = _probes(numeric, steps)
        costs: Any = numeric.problem.costs
        found, final = result("value", steps)(x), costs.final(x)
        pairs.append((abs(found - final), abs(found) + abs(final)))
    if not pairs:
        raise InputError("Every step ends at a forced final state, so no value can be compared; lengthen the horizon.")
    errors, sizes = (np.concatenate(parts) for parts in zip(*pairs))
    resolutions = ROUNDING * (sizes + 1e-6 * sizes.max())
    agrees, resolved = (errors <= resolutions).all(), tolerance >= ROUNDING
    return judged("residual", errors, resolutions, float(sizes.max()), tolerance, resolved=resolved, agrees=agrees)


def _read_claims(claimed: Any, values: Values, steps: int | None) -> dict[int, GaussPoly]:
    claims = {} if claimed is None else claimed if isinstance(claimed, Mapping) else {0: claimed}
    if not all(isinstance(claim, GaussPoly) for claim in claims.values()):
        raise InputError("value must be a GaussPoly, or {t: GaussPoly}.")
    count = None if steps is None else steps + 1
    return {read_step(t, count): claim.subs(values) if claim.free_symbols else claim for t, claim in claims.items()}


def _probes(solution: LQSolution, t: int) -> Array:
    references = solution.problem.references(FLOAT)[0]
    spread = np.random.default_rng(0).normal(size=(PROBES, solution.system.dim))
    return references[min(t, len(references) - 1)] + spread * np.logspace(-1, 2, PROBES)[:, None]


def _residuals(solution: LQSolution, result: Callable[[str, int], Any], t: int) -> Iterator[tuple[Array, Array]]:
    """Errors and sizes: of the value under the policy, and of the slope in each control, which must vanish."""
    problem, x = solution.problem, _probes(solution, t)
    players = ("", "adversary_")[: 1 + bool(problem.adversaries)]
    inputs = np.hstack([-x @ result(f"{p}K", t).T - result(f"{p}k", t).ravel() for p in players])
    following, value = result("value", t + 1), result("value", t)(x) + float(solution.average_cost or 0)
    total, size = _backup(solution, following, x, inputs, t)
    yield abs(total - value), size + abs(value)
    for move in np.diag(abs(inputs).mean(axis=0) + 1e-3):
        (up, above), (down, below) = (_backup(solution, following, x, inputs + side * move, t) for side in (1, -1))
        yield abs(up - down), above + below


def _backup(solution: LQSolution, value: GaussPoly, x: Array, inputs: Array, t: int) -> tuple[Array, Array]:
    """The step's cost plus the next value, and the size of those parts."""
    problem, system = solution.problem, solution.system
    costs: Any = problem.costs
    u, w = np.split(inputs, [system.control_dim], axis=1)
    (A, B, drift), (mean, W) = system.matrices(FLOAT), system.noise_moments(FLOAT)
    centre = x @ at_step(A, t).T + u @ at_step(B, t).T + at_step(drift, t, 1) + at_step(mean, t, 1)
    parts = [costs.state(x, t), costs.control(x, u, t)]
    if problem.adversaries:
        centre = centre + w @ FLOAT.array(at_step(problem.D, t)).T
        parts.append(-(float(problem.gamma) ** 2) * (w * w).sum(axis=1) / 2)
    z = np.column_stack([np.ones(len(x)), x, u])
    noises = [*square_root(at_step(W, t)).T, *(z @ form.T for form in system.scaled_forms(FLOAT))]
    discount = float(problem.criterion.discount)
    risk = 0.0 if problem.risk_aversion is None else float(problem.risk_aversion) * discount ** (t + 1)
    parts.append(discount * _certainty_equivalent(value, centre, noises, risk))
    return np.sum(parts, axis=0), np.abs(parts).sum(axis=0)


def _certainty_equivalent(value: GaussPoly, centre: Array, noises: list[Array], risk: float) -> Array:
    """``log E exp(risk value) / risk``, from the value's slopes and curvatures along the noises."""
    middle = value(centre)
    ups, downs = (np.reshape([value(centre + side * noise) for noise in noises], (-1, len(centre))) for side in (1, -1))
    if not risk or not noises:
        return middle + ((ups + downs) / 2 - middle).sum(axis=0)
    near = np.argmin(abs(middle))
    both = np.array([[value(centre[near : near + 1] + one + two)[0] for one in noises] for two in noises])
    stiffness = np.eye(len(noises)) - risk * (both - ups[:, near] - ups[:, near, None] + middle[near])
    slopes = (ups - downs) / 2
    pull = risk * (slopes * np.linalg.solve(stiffness, slopes)).sum(axis=0)
    return middle + (pull - np.linalg.slogdet(stiffness)[1] / risk) / 2
