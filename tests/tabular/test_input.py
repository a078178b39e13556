"""Walls, unavailable actions, Gymnasium's tables, and grids in any order."""

from fractions import Fraction

import gymnasium
import numpy as np
import pytest
from scipy import sparse

import symlmg as sl

from ..helpers import close

#: Wait, or sell the stock. With none, state 0, there is nothing to sell.
SHOP = np.array([[[0.5, 0.5], [0, 1]], [[0, 0], [1, 0]]])
FORMS = pytest.mark.parametrize("form", [np.array, lambda P: list(map(sparse.csr_array, P))], ids=["dense", "sparse"])
CRITERIA = [sl.FiniteHorizon(3), sl.Discounted(0.5), sl.AverageCost(), sl.FirstExit([1])]


@FORMS
@pytest.mark.parametrize("criterion", CRITERIA, ids=lambda c: type(c).__name__)
def test_a_forbidden_action_needs_no_transitions(form, criterion):
    filled = SHOP.copy()
    filled[1, 0, 1] = 1
    for solve in (
        lambda system: sl.solve_mdp(system, [[1, np.inf], [0, -6]], criterion),
        lambda system: sl.solve_mdp(system, [[1, np.inf], [0, -6]], criterion, field="exact"),
        lambda system: sl.solve_lmg(system, [1, 2], criterion, passive=[[1, 0], [0.5, 0.5]]),
        lambda system: sl.solve_lmdp(system, [1, 2], criterion, passive=[[1, 0], [0.5, 0.5]]),
        lambda system: sl.fitted_value_iteration(system, [[1, np.inf], [0, -6]], criterion, np.eye(2)),
    ):
        close(*(solve(sl.FiniteSystem(form(P))).value for P in (SHOP, filled)))


@FORMS
def test_an_empty_row_that_is_not_forbidden_is_named(form):
    system, criterion = sl.FiniteSystem(form(SHOP)), sl.Discounted(0.5)
    for call in (
        lambda: sl.solve_mdp(system, [1, 2], criterion),
        lambda: sl.solve_lmg(system, [1, 2], criterion),
        lambda: sl.solve_lmdp(system, [1, 2], criterion, passive=[0.9, 0.1]),
        lambda: sl.fitted_value_iteration(system, [1, 2], criterion, np.eye(2)),
        lambda: sl.mcts(system, [1, 2], criterion, 0),
        lambda: sl.simulate(system, lambda x, t: 1, 1, 2),
    ):
        with pytest.raises(sl.InputError, match=r"Row 0 of P\[1\] is empty"):
            call()
    close(sl.solve_mdp(system, [0, 2], sl.FirstExit([0])).value, [0, 2])


def test_an_infinite_final_cost_is_a_constraint():
    line = sl.FiniteSystem([np.eye(4), np.eye(4)[[0, 0, 1, 2]]])
    horizon = sl.FiniteHorizon(2, final=[0, np.inf, np.inf, np.inf])
    assert sl.solve_mdp(line, [[0, 1]] * 4, horizon).value[0].tolist() == [0, 1, 2, np.inf]
    np.testing.assert_allclose(sl.solve_lmdp(line, 0, horizon).value[0], [0, np.log(4 / 3), np.log(4), np.inf])
    with pytest.raises(sl.InputError, match="infinite"):
        sl.solve_lmg(line, 0, horizon)


def test_states_that_a_wall_cuts_off_from_the_exit_have_infinite_values():
    line = sl.FiniteSystem([np.eye(5)[np.clip(np.arange(5) + step, 0, 4)] for step in (-1, 1)])
    cost, criterion = [0, 1, np.inf, 1, 1], sl.FirstExit([0])
    assert sl.solve_mdp(line, cost, criterion).value.tolist() == [0, 1, np.inf, np.inf, np.inf]
    solution = sl.solve_lmdp(line, cost, criterion)
    np.testing.assert_allclose(solution.value, [0, 1 + np.log(2), np.inf, np.inf, np.inf])
    close(solution.policy.probabilities(1), [1, 0])


def test_a_value_beyond_float64_is_refused():
    for solve in (sl.solve_mdp, sl.solve_lmg, sl.solve_lmdp):
        with pytest.raises(sl.IllPosedError, match="overflows"):
            solve(sl.FiniteSystem(np.eye(2)), [1, 1e308], sl.Discounted(0.9))


def test_zeros_and_ones_for_every_state_are_a_mask():
    ring = sl.FiniteSystem(np.roll(np.eye(4, dtype=int), 1, axis=1) * Fraction(1))
    assert list(sl.solve_lmg(ring, 1, sl.FirstExit([0, 0, 0, 1])).value) == [3, 2, 1, 0]


class Ladder(gymnasium.Env):
    """Rungs 5 to 7, of which the last ends the episode. There is no way down from the first."""

    def __init__(self):
        self.observation_space = gymnasium.spaces.Discrete(3, start=5)
        self.action_space = gymnasium.spaces.Discrete(3, start=-1)
        self.P = {s: {a: [(1, s + a, -s, s + a == 7)] for a in (-1, 0, 1) if s + a > 4} for s in (5, 6)}


def climbed(env):
    system, cost, terminal = sl.FiniteSystem.from_gymnasium(env)
    solution = sl.solve_mdp(system, cost, sl.FirstExit(terminal))
    return solution.value.tolist(), solution.actions[:2].tolist()


def test_gymnasium_offsets_and_wrappers():
    wrappers = gymnasium.wrappers
    assert climbed(Ladder()) == ([11, 6, 0], [2, 2])
    doubled = wrappers.TransformReward(wrappers.TransformReward(Ladder(), lambda r: r - 1), lambda r: 2 * r)
    assert climbed(wrappers.RecordEpisodeStatistics(doubled)) == ([26, 14, 0], [2, 2])
    turned = wrappers.TransformAction(Ladder(), lambda a: 1 - a, gymnasium.spaces.Discrete(2))
    assert climbed(turned) == ([11, 6, 0], [0, 0])
    for env in (
        wrappers.StickyAction(Ladder(), 0.01),
        wrappers.NormalizeReward(Ladder()),
        wrappers.TransformObservation(Ladder(), lambda s: 12 - s, None),
    ):
        with pytest.raises(sl.InputError, match=type(env).__name__):
            climbed(env)


rng = np.random.default_rng(0)
UNEVEN = 4.5 * np.linspace(-1, 1, 61) ** 3 / 2 + 2.25 * np.linspace(-1, 1, 61)


@pytest.mark.parametrize(
    "controls",
    [
        rng.permutation(np.r_[UNEVEN, UNEVEN[25:35]])[:, None],
        rng.permutation(np.stack(np.meshgrid(UNEVEN[::2], [-4, -2, -1, 0, 1, 2, 4]), axis=-1).reshape(-1, 2)),
        1.6 * rng.normal(size=(600, 2)),
    ],
    ids=["shuffled and repeated", "uneven lattice", "scattered"],
)
def test_controls_in_any_arrangement_stand_for_the_same_gaussian(controls):
    grid = sl.Grid(lambda x, u: 0 * x + u[:, :1], [(-5, 5, 201)], controls)
    close(sl.solve_lmg(grid, lambda x: x[:, 0] ** 2, sl.AverageCost()).average_cost, 1, 0.03)


@pytest.mark.parametrize("solve", [sl.solve_lmg, sl.solve_lmdp, sl.solve_mdp])
def test_axes_in_any_order_and_from_any_origin(solve):
    A, first, second = np.array([[0.8, 0.1], [0, 0.7]]), np.sinh(np.linspace(-1.5, 1.5, 9)), np.linspace(-2, 2, 7)
    picks, points = rng.permutation(np.r_[0:9, 4]), rng.uniform(-2, 2, (5, 2))

    def solved(axes, origin):
        system = sl.LinearSystem(A, [0, 0.5], noise=0.1 * np.eye(2), drift=(np.eye(2) - A) @ [origin, origin])
        return solve(sl.Grid(system, axes, [-1, 0, 1]), sl.gaussian([origin + 1, origin], cov=1), sl.Discounted(0.9))

    plain, turned = solved([first, second], 0), solved([first[picks] + 100, (102, 98, 7)], 100)
    close(turned.value.values, plain.value.values[picks, ::-1], 1e-8)
    close(turned.value(points + 100), plain.value(points), 1e-8)


def test_rounding_takes_no_move_into_a_wall_beside_it():
    grid = sl.Grid(lambda x, u: x + u, [(0, 1, 11)], [-0.1, 0.1])
    solution = sl.solve_mdp(grid, np.where(np.arange(11) == 3, 1e300, 1), sl.FirstExit([10]))
    close(solution.value.values[4:], np.arange(7)[::-1])


@pytest.mark.parametrize("limits", [(-0.1, 0.1), (0.3, np.inf), (-1, 2)])
def test_a_limited_passive_policy_is_clipped(limits):
    passive, draws = sl.GaussianPolicy(1, K=0.5, limits=limits), np.linspace(-8, 8, 100_001)
    grid = sl.Grid(sl.LinearSystem(0, 1), [(-6, 6, 2401)])
    solution = sl.solve_lmg(grid, 0, sl.FiniteHorizon(1, final=lambda x: x[:, 0] ** 2), passive=passive)
    expected = np.average(np.clip(draws - 0.5, *limits) ** 2, weights=np.exp(-(draws**2) / 2))
    assert solution.value[0](1.0) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: sl.FiniteSystem(np.full((3, 2, 3), 1 / 3)), r"P\[state, action, next\].*swapaxes"),
        (lambda: sl.FiniteSystem(np.full((3, 3, 2), 1 / 3)), r"P\[state, next, action\].*transpose"),
        (lambda: sl.Grid(lambda x, u: x, [[0, 1, 3]]), r"\(low, high, count\) or three nodes"),
        (lambda: sl.solve_lmg(sl.Grid(lambda x, u: x, [(0, 1, 5)] * 2), 1, sl.FirstExit([[2, 3]])), "flat indices"),
        (lambda: sl.solve_lmdp(sl.FiniteSystem(np.eye(2)), np.inf, sl.Discounted(0.5)), "every value is infinite"),
        (lambda: sl.solve_lmdp(sl.FiniteSystem(np.eye(2)), [0, -np.inf], sl.Discounted(0.5)), "-inf"),
        (lambda: sl.fitted_value_iteration(sl.FiniteSystem([[1]]), [[[1]], [[2]]], CRITERIA[0], [1]), "time steps"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(sl.SymlmgError, match=words):
        call()


def test_a_next_state_is_clamped_only_after_its_noise():
    """From the edge, the state drifts out by one deviation, so noise brings it back with chance 0.159."""
    grid = sl.Grid(sl.LinearSystem(1, 1, noise=0.25), [(-2, 2, 401)], [0.5])
    solution = sl.solve_lmg(grid, 0, sl.FiniteHorizon(1, final=lambda x: 2 - x[:, 0]))
    close(solution.value[0](2.0), 0.5 * (0.241971 - 0.158655), 2e-3)
