"""Solutions of chains and decision processes satisfy their Bellman equations."""

import itertools
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
from scipy import sparse

import symlmg as sl
from symlmg.tabular import linear_equations as linear

from ..helpers import close


def chains():
    rng = np.random.default_rng(0)
    for size, convert in [(4, np.asarray), (300, np.asarray), (300, sparse.csr_array)]:
        P = rng.random((size, size)) * (
            abs(np.subtract.outer(range(size), range(size))) < (3 if convert is not np.asarray else size)
        )
        P /= P.sum(axis=1, keepdims=True)
        yield P, sl.FiniteSystem([convert(P)]), rng.normal(1, 1, size), None
    P = np.array([[1, 2, 1], [0, 1, 3], [2, 1, 1]]) * Fraction(1, 4)
    yield P.astype(float), sl.FiniteSystem([P]), np.array([1, -2, 5]), "exact"


def test_the_bellman_equations_of_a_chain():
    for P, system, cost, field in chains():
        final, terminal = np.arange(len(P)) + 2, np.arange(len(P)) % 3 == 1

        def solve(criterion, system=system, cost=cost, field=field):
            solution = sl.solve_lmg(system, cost, criterion, field=field)
            return np.array(solution.value, float).squeeze(), solution.average_cost

        v, _ = solve(sl.FiniteHorizon(2, final=final, discount=0.75))
        close(v, [cost + 0.75 * P @ v[1], cost + 0.75 * P @ final, final])
        v, c = solve(sl.Discounted(0.75))
        close(v, cost + 0.75 * P @ v)
        assert c is None
        v, c = solve(sl.AverageCost())
        close(v + float(c), cost + P @ v)
        assert abs(v.mean()) < 1e-9
        v, _ = solve(sl.FirstExit(terminal, final=final))
        close(v, np.where(terminal, final, cost + P @ v))


def test_a_chain_with_a_cost_for_each_step():
    P, system, cost, _ = next(chains())
    close(sl.solve_lmg(system, [cost, 3 * cost], sl.FiniteHorizon(2)).value[0], cost + 3 * P @ cost)


def test_each_method_solves_a_chain_alone():
    for (P, system, cost, _), discount in itertools.product(list(chains())[:3], [0.9, 1]):
        change, shift = linear._direct(system.chain(np.ones((len(P), 1))), discount, False)(cost, 0)
        close(change + shift, cost + discount * P @ change)
    P, _, cost, _ = list(chains())[1]
    for scale, discount, start in itertools.product([1e-8, 1e8], [0.9, 1], [None, cost]):
        with mock.patch.object(linear, "_direct", side_effect=AssertionError):
            v, c = linear.solve_chain(P, scale * cost, discount, start=None if start is None else scale * start)
        close((v + c) / scale, cost + discount * P @ v / scale)


def test_a_chain_refines_rough_corrections_and_refuses_bad_ones():
    P, cost = np.full((2, 2), 0.5), np.array([1e9, 3e9])

    def solve(correct, start=None, cost=cost):
        with mock.patch.object(linear, "_correctors", return_value=[correct]):
            return linear.solve_chain(P, cost, 0.5, start=start)[0]

    close(solve(lambda residual, share: (0.99 * (residual + P @ residual), 0)), [3e9, 5e9], 1e-9)
    close(solve(lambda residual, share: (0.99 * (residual + P @ residual), 0), cost=cost / 1e18) * 1e9, [3, 5], 1e-9)
    exact = mock.Mock(return_value=(np.array([3e9, 5e9]), 0))
    solve(exact)
    assert exact.call_args.args[1] == pytest.approx(linear.TOLERANCE, rel=1e-9, abs=0)
    close(solve(None, start=np.array([3e9, 5e9])), [3e9, 5e9])
    for change, error in [(1e6, sl.ConvergenceError), (1e30, sl.IllPosedError), (np.nan, sl.IllPosedError)]:
        with pytest.raises(error):
            solve(lambda residual, share, change=change: (np.array([change, 0]), 0))


def test_the_bellman_equation_of_a_decision_process():
    rng = np.random.default_rng(0)
    P, cost, final = rng.dirichlet(np.ones(3), (2, 3)), rng.normal(size=(3, 2)), rng.normal(size=3)
    solution = sl.solve_mdp(sl.FiniteSystem(P), cost, sl.FiniteHorizon(2, final=final, discount=0.75))
    Q = cost + 0.75 * np.einsum("asn,tn->tsa", P, solution.value[1:])
    close(solution.value, [*Q.min(axis=2), final])
    assert (solution.actions == Q.argmin(axis=2)).all()
