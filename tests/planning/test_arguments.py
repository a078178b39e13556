"""The planners honour each argument, or refuse it by name."""

import numpy as np
import pytest
import sympy

import symlmg as sl
from symlmg.planning.job_size import within_memory

from ..helpers import close

x, u, a, g = sympy.symbols("x u a g")
SCALED, LINE = sl.NonlinearSystem([a * x + u], [x], [u]), sl.LinearSystem(1, 1)
TWO, SQUARES = sl.FiniteHorizon(2), x**2 + u**2
COIN = sl.FiniteSystem([[[1, 0], [1, 0]], [[0, 1], [0, 1]]])


def sampled(*arguments, **options):
    return sl.cem(*arguments, samples=128, iterations=40, rng=0, **options)


planners = pytest.mark.parametrize("solve", [sl.ilqr, sl.ddp, sampled])


@planners
def test_parameters_reach_every_part(solve):
    for parameters in ({a: 2}, {"a": 2}, {a: 2, "a": 2, "spare": 0}):
        close(solve(SCALED.subs({a: 1}), SQUARES, TWO, 1, parameters=parameters).cost, 3, 1e-6)
    discounted = sl.FiniteHorizon(2, discount=g)
    close(solve(SCALED, x**2, discounted, 1, R=a, parameters={"a": 2, "g": 0.5}).cost, 1 + 4 / 3, 1e-6)
    for parameters, words in [
        ({"b": 2}, "names b"),
        ({a: 2, "a": 3}, "two different"),
        ({a: 2, x: 1}, "of the state"),
        ({a: np.ones((2, 2))}, "shape"),
        ({a: g}, "value of a"),
        (3, "dictionary"),
    ]:
        with pytest.raises(sl.InputError, match=words):
            solve(SCALED.subs({a: 1}), SQUARES, sl.FiniteHorizon(3), 1, parameters=parameters)
    with pytest.raises(sl.InputError, match="final needs one"):
        solve(SCALED, SQUARES, sl.FiniteHorizon(2, final=a * x**2), 1, parameters={a: [1, 2]})
    with pytest.raises(sl.InputError, match="the system's is"):
        solve(SCALED, SQUARES, TWO, 1, parameters={a: 1}, x=g)


@planners
def test_a_gausspoly_and_an_expression_add(solve):
    cost, least = 4 * sl.gaussian(0, cov=1.0) + u**2 / 2, 5 + np.log(4)
    close(solve(SCALED, cost, TWO, 0, parameters={a: 1}).cost, least, 1e-6)
    close(solve(LINE, cost, TWO, 0, u=u).cost, least, 1e-6)
    moving = sl.quadratic(2, center=a)
    close(solve(LINE, moving, TWO, 0, R=2, parameters={a: [1, 2]}).cost, 3, 1e-6)


def test_cem_mixes_functions_and_formulas():
    close(sampled(SCALED, lambda x, u: x**2 + u**2, TWO, 1, parameters={"a": 2}).cost, 3, 1e-6)
    close(sampled(lambda x, u: 2 * x + u, a * SQUARES, TWO, 1, x=x, u=u, parameters={a: 2}).cost, 6, 1e-6)
    close(sampled(lambda x, u, t: x + u + t, None, sl.FiniteHorizon(2, final=[[2]]), 2, R=2).cost, 3, 1e-6)

    def in_place(x, u):
        u *= 2
        x += u
        return x

    close(sampled(in_place, lambda x, u: x**2 + u**2, TWO, 1).cost, 1.2, 1e-6)


@pytest.mark.parametrize("size", [2, 16])
def test_batches_are_judged_by_their_shape(size):
    def cost(x, u):
        return (x**2).sum(axis=1)

    for system, paid, words in [
        (lambda x, u: (x + u).T, cost, "transposed"),
        (lambda x, u: (x + u).ravel(), cost, "returned shape"),
        (lambda x, u: x + u, lambda x, u: (x**2).sum(), "one for each row"),
        (lambda x, u: x + u, lambda x, u: x[:, 0] + u, "returned shape"),
    ]:
        with pytest.raises(sl.InputError, match=words):
            sl.cem(system, paid, TWO, np.ones(size), samples=16, deviation=1)


def test_cem_reads_its_settings():
    held = sampled(LINE, sl.quadratic(2), sl.FiniteHorizon(3), 1, R=2, deviation=[0, 1, 1])
    close(held.controls, [[0], [-0.5], [0]], 1e-3)
    for options in ({"deviation": [1, 1]}, {"deviation": -1}, {"elite": 2}, {"rng": -1}, {"R": np.ones((2, 1, 1))}):
        with pytest.raises(sl.InputError, match=next(iter(options))):
            sl.cem(LINE, lambda x, u: x**2, sl.FiniteHorizon(3), 1, **options)
    with pytest.raises(sl.IllPosedError, match="unbounded"):
        sl.cem(LINE, u, TWO, 1, u=u)


def test_evaluation_takes_the_costs_that_planners_take():
    system, cost = sl.LinearSystem(np.array([1.0, 2]).reshape(2, 1, 1), 1), sl.quadratic(2)
    for given in (cost, [cost, cost], lambda x: x**2, lambda x, u, scale=1: scale * x**2, lambda x, u, t: x**2):
        for final in (cost, [[2]], lambda x: x**2):
            horizon = sl.FiniteHorizon(2, final=final, discount=0.5)
            found = sl.evaluate_policy(system, given, horizon, lambda x, gain=2: gain * x, 1, episodes=2)
            close(found.value, 1 + 9 / 2 + 144 / 4)
    close(sl.evaluate_policy(SCALED.subs({a: 1}), a * SQUARES, TWO, lambda x: -x, 1, episodes=2).value, 2)
    assert sl.mcts(SCALED.subs({a: 1}), SQUARES / 9, sl.FiniteHorizon(3), 1, actions=[0, -1], rng=0).action == -1


def test_tables_of_a_policy():
    chances, cost = [[0.4, 0.6]] * 2, [[0, 1], [0, 1]]
    close(sl.evaluate_policy(COIN, cost, TWO, chances, 0, sample=False).value, 2)
    moves = {"actions": (10, 20), "sample": False, "episodes": 2}
    close(sl.evaluate_policy(lambda x, u: (x, u), None, TWO, chances, 0, **moves).value, 40)
    close(sl.evaluate_policy(lambda x, u: (x, u), None, TWO, [0.25], 0, episodes=2).value, 0.5)
    for policy, options in [([0], {}), ([0.5, 0], {}), (np.ones((2, 1)), {}), ([0, 0], {"actions": 1})]:
        with pytest.raises(sl.InputError, match=r"policy|actions"):
            sl.evaluate_policy(COIN, cost, TWO, policy, 0, **options)
    sensed = sl.LinearSystem(0.5, 1, noise=1, C=1, sensor_noise=1)
    with pytest.raises(sl.InputError, match="readings"):
        sl.evaluate_policy(sensed, sl.quadratic(1), TWO, sl.lqg(sensed, 1, 1, TWO), 0)


def test_jobs_that_are_too_large():
    for size, steps in ((40, 10**6), (300, 2)):
        with pytest.raises(sl.LimitError):
            sl.ilqr(sl.LinearSystem(np.eye(size), np.eye(size)), 0, sl.FiniteHorizon(steps), np.ones(size))
    with pytest.raises(sl.LimitError, match="discount"):
        sl.evaluate_policy(COIN, 1, sl.Discounted(1 - 1e-12), [0, 0], 0)
    with pytest.raises(sl.LimitError, match="memory"):
        within_memory(np.empty)(2**57)
