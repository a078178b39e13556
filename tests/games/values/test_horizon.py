"""Finite-horizon values, against quadrature, hand-derived formulas and the grid."""

import pickle

import numpy as np
import pytest
import sympy
from hypothesis import given, strategies as st

import symlmg as sl
from symlmg.testing import gauss_polys, linear_systems, passive_policies

from ...helpers import close, gauss_hermite

rng = np.random.default_rng(0)
X, V = sl.coordinates(2)
COST = sl.gaussian([1], cov=0.8, on=[0], dim=2) * (1 + V) + X**2


def test_a_formula_derived_by_hand():
    a, w, x = sympy.symbols("a w x", positive=True)
    solution = sl.solve_lmg(
        sl.LinearSystem(a, 1), sl.quadratic(1), sl.FiniteHorizon(1, final=w * sl.gaussian(1, cov=1))
    )
    assert solution.value[0].to_sympy(x) == x**2 / 2 + sympy.sqrt(2) * w * sympy.exp(-((a * x - 1) ** 2) / 4) / 2


@pytest.mark.parametrize("varying", ["nothing", "cost", "dynamics", "passive"])
def test_every_step_obeys_the_bellman_equation(varying):
    def sized(name, *shape):
        return rng.uniform(-0.5, 0.5, (4, *shape) if varying == name else shape)

    A = sized("dynamics", 2, 2)
    B = sized("dynamics", 2, 1)
    drift = sized("dynamics", 2)
    root = sized("dynamics", 2, 1)
    K, k, cov = sized("passive", 1, 2), sized("passive", 1), 1 + sized("passive", 1, 1)
    costs = [COST * (t + 1) + sl.gaussian([t, 0], cov=1) for t in range(4)] if varying == "cost" else COST
    system = sl.LinearSystem(A, B, noise=root @ root.mT, drift=drift)
    criterion = sl.FiniteHorizon(4, final=COST**2, discount=0.9)
    value = sl.solve_lmg(system, costs, criterion, passive=sl.GaussianPolicy(cov, K=K, k=k)).value
    x = np.array([0.3, -0.4])
    close(value[4](x), COST(x) ** 2)
    for t in range(4):
        At, Bt, root_t, Kt, cov_t = (M[t] if M.ndim == 3 else M for M in (A, B, root, K, cov))
        bt, kt = (v[t] if v.ndim == 2 else v for v in (drift, k))
        expected = gauss_hermite(value[t + 1], At @ x + Bt @ (-Kt @ x - kt) + bt, root_t @ root_t.T + Bt @ cov_t @ Bt.T)
        close(value[t](x), (costs[t] if varying == "cost" else costs)(x) + 0.9 * expected)


@given(st.data(), linear_systems(2, decades=1), gauss_polys(2, decades=1))
def test_generated_problems_pass_the_check(data, system, cost):
    passive = data.draw(passive_policies(system, definite=False))
    assert sl.check(sl.solve_lmg(system, cost, sl.FiniteHorizon(2, final=cost), passive=passive), method="quadrature")


@pytest.mark.parametrize("field", ["exact", "multiprecision"])
def test_fields_agree(field):
    problem = sl.LinearSystem([[1, 0.1], [0, 0]], [0, 1]), COST, sl.FiniteHorizon(3, final=COST, discount=0.5)
    x = sympy.symbols("x:2")
    formula = sl.solve_lmg(*problem, field=field).value[0].to_sympy(x)
    close(formula.subs({x[0]: 1, x[1]: 2}), sl.solve_lmg(*problem).value[0]([1, 2]), 1e-14)
    assert formula.has(sympy.Float) == (field != "exact")


def test_times_share_their_terms():
    value = sl.solve_lmg(sl.LinearSystem(0.9, 1), sl.gaussian(1, cov=1), sl.FiniteHorizon(500)).value
    assert (len(value), value[0].term_count, value[-101].term_count) == (501, 500, 100)
    assert np.shares_memory(value[0].blocks()[0].rows, value[200].blocks()[0].rows)


def test_a_symbolic_weight_in_a_long_float_problem():
    w = sympy.Symbol("w")
    system, bump = sl.LinearSystem([[1, 0.1], [0, 0.93]], [0, 0.1]), sl.gaussian([1, 0], cov=0.5)
    solution = sl.solve_lmg(system, w * bump + X**2, sl.FiniteHorizon(1000))
    expected = sl.solve_lmg(system, 2 * bump + X**2, sl.FiniteHorizon(1000)).value[0]([0.5, 0.5])
    assert "derived on request" in repr(solution)
    close(pickle.loads(pickle.dumps(solution)).subs({w: 2}).value[0]([0.5, 0.5]), expected)
    close(solution.value[0].lambdify([w])([0.5, 0.5], 2), expected)
    close(
        solution.value[0].diff(w)([0.5, 0.5]), sl.solve_lmg(system, bump, sl.FiniteHorizon(1000)).value[0]([0.5, 0.5])
    )


def test_the_recurrence_is_one_step():
    a = sympy.Symbol("a")
    step = sl.solve_lmg(sl.LinearSystem(a, 1, drift=1), 0, sl.FiniteHorizon(1, discount=0.5)).recurrence(degree=2)
    numbers = {symbol: 0.3 + 0.1 * i for i, symbol in enumerate(step.update)} | {a: 0.7}
    term = sympy.lambdify(step.variables, step.term.subs(numbers))
    after = step.term.subs(step.update, simultaneous=True).subs(numbers).subs(step.variables[0], 2)
    close(after, 0.5 * gauss_hermite(lambda y: term(y[:, 0]), [2.4], 1))


def test_models_copy_their_input_and_are_frozen():
    A = np.eye(2)
    system = sl.LinearSystem(A, [0, 1], noise=np.float32([[1, 0.1], [0.1000001, 1]]))
    A[0, 0] = 5
    assert system.A[0, 0] == 1 and system.noise[0, 1] == system.noise[1, 0]
    with pytest.raises(ValueError, match="read-only"):
        pickle.loads(pickle.dumps(system)).A[0, 0] = 2
    with pytest.raises(AttributeError):
        system.A = A


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: sl.LinearSystem(np.eye(2), np.ones((3, 1))), "one row per state"),
        (lambda: sl.LinearSystem([[1, np.nan], [0, 1]], [0, 1]), "A holds nan"),
        (lambda: sl.LinearSystem(np.eye(2), [0, 1], noise=[[1e-12, 1], [1, 1]]), "noise is not a covariance"),
        (lambda: sl.LinearSystem(1j, 1), "complex"),
        (lambda: sl.FiniteHorizon(2.5), "whole number"),
        (lambda: sl.FiniteHorizon(10**9), "limit"),
        (lambda: sl.Discounted(1), "AverageCost"),
        (lambda: sl.solve_lmg(sl.LinearSystem(1, 1), COST, sl.FiniteHorizon(2)), "cost has 2 coordinates"),
        (lambda: sl.solve_lmg(sl.LinearSystem(1, 1), sympy.Symbol("x") ** 2, sl.FiniteHorizon(2)), "from_sympy"),
        (lambda: sl.solve_lmg(sl.LinearSystem(np.ones((3, 1, 1)), 1), 0, sl.FiniteHorizon(2)), "A has 3 time steps"),
        (lambda: sl.solve_lmg(sl.LinearSystem(1, 1), 0, 5), "FiniteHorizon"),
        (lambda: sl.solve_lmg(sl.LinearSystem(3, 1), sl.quadratic(1), sl.FiniteHorizon(1000)), "unstable"),
        (lambda: sl.solve_lmg(sl.LinearSystem(3, 1), sl.gaussian(0, cov=1), sl.FiniteHorizon(1000)), "unstable"),
        (
            lambda: sl.solve_lmg(
                sl.LinearSystem(1, 1), sum(sl.gaussian(i, cov=1) for i in range(50)), sl.FiniteHorizon(10**7)
            ),
            "limit",
        ),
    ],
)
def test_bad_input(call, words):
    with pytest.raises(sl.SymlmgError, match=words):
        call()


def test_values_as_final_costs_to_any_depth():
    f = sl.gaussian(0, cov=1)
    for _ in range(300):
        f = sl.solve_lmg(sl.LinearSystem(1, 1), 0, sl.FiniteHorizon(1, final=f)).value[0]
    assert f.expect(0, 1, field="exact") == 1 / sympy.sqrt(302)
    close(f.diff("x")(1.0), f.gradient(1.0)[0])
