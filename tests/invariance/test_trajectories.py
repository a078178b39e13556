"""The optimal trajectory does not depend on how its problem is written down."""

import numpy as np
import pytest
import scipy.optimize
import sympy

import symlmg as sl

from ..helpers import close, seeds

SEEDS = seeds(2)
STEPS = 6
x, u = sympy.symbols("x:2"), sympy.symbols("u:2")
#: Each change of description, with the value at which it changes nothing.
PLAIN = {"size": 1, "offset": 0, "wall": 0, "x0": 1, "x1": 1, "u0": 1, "u1": 1, "origin": 0, "kink": 0, "tilt": 0}
p = {name: sympy.Symbol(f"p_{name}") for name in PLAIN}
CHANGES = [
    {"offset": 1e13},
    {"offset": -7},
    {"size": 1e-30},
    {"size": 1e30},
    {"wall": 1e18},
    {"x0": 1e8, "x1": 1e-7},
    {"u0": 1e-8, "u1": 1e7},
    {"origin": 1e5},
]


def described(order=slice(None)):
    """One problem, with symbols for its units, so that it is compiled once."""
    angle, rate, push, pull = x[0] / p["x0"] - p["origin"], x[1] / p["x1"], u[0] / p["u0"], u[1] / p["u1"]
    following = [
        (angle + rate / 3 + pull / 5 + p["origin"]) * p["x0"],
        (rate + sympy.sin(angle) / 3 + push / 2 + p["tilt"]) * p["x1"],
    ]
    cost = sympy.sqrt(1 + angle**2) + rate**2 / 4 + push**2 + pull**2 + push * pull / 2 + p["kink"] * abs(rate)
    cost = p["size"] * cost + p["wall"] * sympy.Max(0, angle - 50) + p["offset"]
    horizon = sl.FiniteHorizon(STEPS, final=3 * p["size"] * angle**2 + p["offset"], discount=0.95)
    return sl.NonlinearSystem(following[order], x[order], u[order]), cost, horizon


def solved(solve, start, change, *, limit=None, order=slice(None)):
    """The cost and the controls in the plain description."""
    values = PLAIN | change
    units = np.array([values["u0"], values["u1"]])[order]
    first = np.array([(start[0] + values["origin"]) * values["x0"], start[1] * values["x1"]])[order]
    limits = None if limit is None else scipy.optimize.Bounds(-limit * units, limit * units)
    result = solve(*described(order), first, limits=limits, parameters={p[name]: values[name] for name in p})
    constant = values["offset"] * (0.95 ** np.arange(STEPS + 1)).sum()
    return (result.cost - constant) / values["size"], (result.controls / units)[:, order]


def sampled(*arguments, **options):
    return sl.cem(*arguments, samples=256, iterations=60, rng=0, **options)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("solve", "limit", "kink"), [(sl.ilqr, np.inf, 0), (sl.ddp, 0.4, 0), (sl.ilqr, np.inf, 3), (sampled, None, 0)]
)
def test_offsets_units_origins_and_unused_walls(solve, limit, kink, seed, stage):
    start, (cost_error, error) = np.random.default_rng(seed).normal(size=2), (1e-7, 1e-3)
    if solve is sampled:
        cost_error, error = 1e-3, 5e-2
    cost, controls = solved(sl.ddp if solve is sampled else solve, start, {"kink": kink}, limit=limit)
    for change in CHANGES:
        found = solved(solve, start, change | {"kink": kink}, limit=limit)
        close(found[1], controls, error)
        close(found[0], cost, max(cost_error, 1e-14 * change.get("offset", 0)))


@pytest.mark.parametrize("seed", SEEDS)
def test_permutations_and_unused_limits(seed):
    start = np.random.default_rng(seed).normal(size=2)
    cost, controls = solved(sl.ilqr, start, {})
    close(solved(sl.ilqr, start, {}, order=slice(None, None, -1))[1], controls, 1e-4)
    close(solved(sl.ddp, start, {}, limit=1e15)[1], controls, 1e-4)
    close(solved(sampled, start, {}, limit=1e15)[0], cost, 1e-3)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("solve", [sl.ilqr, sl.ddp])
def test_redundant_and_idle_controls_match_least_squares(solve, seed):
    rng = np.random.default_rng(seed)
    A, b, start = rng.normal(size=(2, 2)), rng.normal(size=(2, 1)), rng.normal(size=2)
    rows, reached = [], np.column_stack([start, np.zeros((2, STEPS))])
    for t in range(STEPS):
        rows, reached = [*rows, *reached], A @ reached + b * np.eye(1 + STEPS)[1 + t]
    rows = np.array(rows)
    least = np.linalg.norm(rows @ [1, *np.linalg.lstsq(rows[:, 1:], -rows[:, 0])[0]]) ** 2
    for shares in ([1, 0, 0], [1, 1, 0], rng.normal(size=3) * [1e6, 1, 1e-6]):
        for offset in (0, 1e4):
            result = solve(
                sl.LinearSystem(A, b * shares), sl.quadratic(2 * np.eye(2)) + offset, sl.FiniteHorizon(STEPS), start
            )
            close(result.cost - STEPS * offset, least, 1e-7)


@pytest.mark.parametrize("solve", [sl.ilqr, sl.ddp])
@pytest.mark.parametrize("change", [{}, {"offset": 1e15}, {"size": 1e-25}, {"size": 1e25}, {"u0": 1e-7}, {"u0": 1e7}])
def test_a_saddle_is_left_in_any_description(solve, change):
    push, values = u[0] / p["u0"], PLAIN | change
    cost = p["size"] * (push**4 - 2 * push**2) + p["offset"]
    system = sl.NonlinearSystem([x[0] + push], x[:1], u[:1])
    result = solve(system, cost, sl.FiniteHorizon(3), 0, parameters={p[name]: values[name] for name in p})
    close(abs(result.controls) / values["u0"], np.ones((3, 1)), 1e-4)


def test_a_huge_first_cost_does_not_end_the_search():
    system = sl.NonlinearSystem([x[0] + u[0]], x[:1], u[:1])
    result = sl.ilqr(system, (u[0] - 1) ** 4 + (u[0] - 1) ** 2, sl.FiniteHorizon(1), 0, controls=1e12)
    close(result.controls, [[1]], 1e-6)


@pytest.mark.parametrize("seed", SEEDS)
def test_parameters_of_either_sign_match_numbers_put_in_by_sympy(seed):
    rng = np.random.default_rng(seed)
    values, start = PLAIN | dict(zip(["tilt", "x1", "u0"], rng.normal(size=3))), rng.normal(size=2)
    (system, cost, horizon), numbers = described(), {p[name]: values[name] for name in p}
    numeric = sl.NonlinearSystem([entry.subs(numbers) for entry in system.next_state], x, u)
    horizon = sl.FiniteHorizon(STEPS, final=horizon.final.item().subs(numbers), discount=0.95)
    found = sl.ilqr(numeric, cost.subs(numbers), horizon, start * [1, values["x1"]])
    close(found.cost, solved(sl.ilqr, start, values)[0], 1e-8)


def test_controls_whose_cost_is_nan_or_infinite_are_avoided(stage):
    system = sl.NonlinearSystem([x[0] + u[0]], x[:1], u[:1])
    cost = u[0] - sympy.log(u[0]) + sympy.exp(1000 * (u[0] ** 2 - 2))
    for solve in (sl.ilqr, sampled):
        close(solve(system, cost, sl.FiniteHorizon(2), 0, controls=0.05).controls, np.ones((2, 1)), 1e-3)
