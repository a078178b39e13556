"""What holds for every solver: refusals past the limits, results that pickle and print, and light imports."""

import pickle

import symlmg as sl

from ..helpers import run_python

PAST_LIMITS = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
import numpy as np, symlmg as sl
scalar, chain, bump = sl.LinearSystem(1, 1), sl.FiniteSystem(np.eye(1000)), sl.gaussian(0, cov=1)
many = sum(sl.gaussian(i, cov=1) for i in range(5000))
for call in [
    lambda: sl.coordinates(10**9),
    lambda: bump ** 10**9,
    lambda: sum(sl.coordinates(100)) ** 2 * (sl.quadratic(1 + np.eye(100)) ** 4),
    lambda: many * many,
    lambda: sl.solve_lmg(scalar, many, sl.FiniteHorizon(10**6)),
    lambda: sl.LinearSystem(np.broadcast_to(1.0, (10**5, 10**5)), 1),
    lambda: sl.lqr(sl.LinearSystem(np.eye(100), np.eye(100)), np.eye(100), np.eye(100), sl.FiniteHorizon(10**7)),
    lambda: sl.dlyap(np.eye(50) / 2, np.eye(50), field="exact"),
    lambda: sl.Grid(scalar, [(0, 1, 10**12)]),
    lambda: sl.Grid(scalar, [(0, 1, 10**6)], np.arange(10**4)),
    lambda: sl.solve_lmg(chain, 1, sl.FiniteHorizon(10**7)),
    lambda: sl.solve_lmg(chain, 1, sl.Discounted(0.5), field="exact"),
    lambda: sl.simulate(scalar, lambda x, t: 0, 0, 10**6, rollouts=10**6),
    lambda: sl.mcts(chain, 1, sl.Discounted(0.5), 0, simulations=10**12),
    lambda: sl.cem(scalar, bump, sl.FiniteHorizon(10**5), 0, samples=10**6),
    lambda: sl.plan(scalar, bump, sl.FiniteHorizon(10**7), 0, R=1),
]:
    try:
        call()
    except sl.InputError as error:
        print("refused")
"""


def test_refusals_past_the_limits_fit_in_little_memory_and_time():
    assert run_python(PAST_LIMITS, OPENBLAS_NUM_THREADS="1").split() == ["refused"] * 16


def test_results_pickle_and_print():
    observed = sl.LinearSystem(0.9, 1, noise=1, C=1, sensor_noise=1)
    chain = sl.FiniteSystem([[0.5, 0.5], [0, 1]])
    horizon = sl.FiniteHorizon(3)
    bump = sl.gaussian(0, cov=1)
    game, grid = sl.solve_lmg(observed, bump, horizon), sl.Grid(observed, [(-1, 1, 5)], [0, 1])
    for result in [
        observed,
        chain,
        grid,
        horizon,
        game,
        game.policy,
        game.value,
        sl.check(game),
        sl.dare(1, 1, 1, 1),
        sl.steady_kalman(observed),
        sl.lqr(observed, 1, 1, horizon, field="exact"),
        sl.lqg(observed, 1, 1, sl.AverageCost()),
        sl.kalman_belief(observed, mean=0, cov=1, field=30),
        sl.lq_game(observed, 1, 1, horizon, D=1, gamma=9),
        sl.solve_lmg(grid, bump, horizon),
        sl.solve_mdp(chain, [1, 0], horizon),
        sl.simulate(observed, game.policy, 0, 3),
        sl.ilqr(observed, bump, horizon, 1, R=1),
        sl.mcts(chain, 1, horizon, 0),
    ]:
        assert repr(pickle.loads(pickle.dumps(result))) == repr(result) and len(repr(result)) < 1000
        assert result._repr_latex_().count("{") == result._repr_latex_().count("}")


SMALL_JOBS = """
import sys
sys.modules["hypothesis"] = sys.modules["numba"] = None
import numpy as np, symlmg as sl
system = sl.LinearSystem(0.9, 1, noise=1, C=1, sensor_noise=1)
bump, horizon = sl.gaussian(0, cov=1), sl.FiniteHorizon(5)
sl.plan(system, bump, horizon, 1, R=1)
sl.cem(system, bump, horizon, 1, R=1)
sl.ilqr(system, bump, horizon, 1, R=1)
sl.solve_lmg(system, bump, horizon).policy(0.3, 0)
print(sl.testing.verify_lq(system, 1, 1).ok)
"""


def test_small_jobs_need_neither_numba_nor_hypothesis(tmp_path):
    assert run_python(SMALL_JOBS, SYMLMG_CACHE=str(tmp_path)) == "True"
