"""Executors, threads, forks, other processors, interrupts and limits."""

import io
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import distributed
import numpy as np
import pytest

import symlmg as sl
from symlmg import progress
from symlmg.codegen import threads

from .helpers import close, run_python

SYSTEM = sl.LinearSystem([[1, 0.1], [0, 0.9]], [0, 1], noise=0.01 * np.eye(2))
COST = sum(sl.gaussian([i / 3, 0], cov=0.5) for i in range(9))
POINTS = np.random.default_rng(0).normal(size=(50_000, 2))


def rollouts(executor=None):
    policy = sl.lqr(SYSTEM, np.eye(2), 1, sl.AverageCost()).policy
    return sl.simulate(SYSTEM, policy, [1, 0], 20, rollouts=5000, rng=7, executor=executor).states


def noisy_gain(marker, r, rng):
    """Kills its process the first time that it meets the value 3."""
    if marker and r == 3 and not marker.exists():
        marker.touch()
        os._exit(1)
    return sl.dare(1, 1, 1, r).K.item() + rng.normal()


def test_a_dask_cluster_with_a_dying_worker(tmp_path):
    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "local_directory": tmp_path,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        found = sl.sweep(partial(noisy_gain, tmp_path / "died"), range(1, 9), rng=1, executor=client.get_executor())
        np.testing.assert_array_equal(rollouts(client.get_executor()), rollouts())
        assert len(set(sl.sweep(os.urandom, [8, 8, 8], executor=client.get_executor()))) == 3
        assert sl.sweep(len, [(abs, -1)], executor=client.get_executor()) == [2]
    assert (tmp_path / "died").exists()
    close(found, sl.sweep(partial(noisy_gain, None), range(1, 9), rng=1), 1e-14)


def everything(seed):
    solution = sl.solve_lmg(SYSTEM, COST, sl.FiniteHorizon(10 + seed % 2))
    filtered = sl.kalman_filter(sl.LinearSystem(1, noise=1, C=1, sensor_noise=1), POINTS[:, 0], mean=0, cov=1)
    grid = sl.Grid(replace(SYSTEM, noise=None), [(-4, 4, 30)] * 2)
    return np.hstack(
        [
            solution.value[0].lambdify()(POINTS),
            solution.policy(POINTS[:50], 0).ravel(),
            filtered.mean.ravel(),
            sl.solve_lmg(grid, COST, sl.Discounted(0.9)).value(POINTS[:50]),
            sl.dare(1, 1, 1, 1e14).S[0] / 1e7,
        ]
    )


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kind", ["threads", *{"fork"}.intersection(multiprocessing.get_all_start_methods())])
def test_threads_and_forks(kind):
    pool = ThreadPoolExecutor
    if kind == "fork":
        pool = partial(ProcessPoolExecutor, mp_context=multiprocessing.get_context("fork"))
    expected = [everything(seed) for seed in range(4)]
    with pool(4) as executor:
        close(sl.sweep(everything, range(4), executor=executor), expected, 1e-9)
        np.testing.assert_array_equal(rollouts(executor), rollouts())


def test_one_solution_shared_by_threads():
    def values(solution, times):
        return [solution.value[t](POINTS[:3]) for t in times]

    fresh, other = (
        sl.solve_lmg(SYSTEM, COST + sl.quadratic(np.eye(2)), sl.FiniteHorizon(40), field="multiprecision")
        for _ in range(2)
    )
    with ThreadPoolExecutor(8) as executor:
        close(list(executor.map(partial(values, fresh), [range(0, 40, 3)] * 8)), [values(other, range(0, 40, 3))] * 8)


COMPILED_IN_THREADS = """
from tests.test_robustness import *
from symlmg.codegen import compiler
compiler.PATIENCE = 0
with ThreadPoolExecutor(3) as pool:
    np.save(os.environ["OUT"], list(pool.map(everything, range(3))))
"""


def test_threads_compile_together_for_a_processor_without_vector_extensions(tmp_path):
    settings = {"SYMLMG_CPU": "generic", "SYMLMG_CACHE": str(tmp_path)}
    run_python(COMPILED_IN_THREADS, OUT=str(tmp_path / "out.npy"), **settings)
    close(np.load(tmp_path / "out.npy"), list(map(everything, range(3))), 1e-9)


INTERRUPTED = """
import signal, numpy as np, symlmg as sl
signal.signal(signal.SIGINT, signal.default_int_handler)
cost = sum(sl.gaussian(i, cov=1) for i in range(200))
value = sl.solve_lmg(sl.LinearSystem(1, 1), cost, sl.FiniteHorizon(5000)).value[0]
before = value(np.ones(100))
try:
    print("started", flush=True)
    value(np.ones(20_000_000))
except KeyboardInterrupt:
    print("whole" if (value(np.ones(100)) == before).all() else "broken")
"""


def test_an_interrupt_stops_hours_of_work_and_breaks_nothing():
    with subprocess.Popen([sys.executable, "-c", INTERRUPTED], stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout.readline() == "started\n"
            with pytest.raises(subprocess.TimeoutExpired):
                child.wait(0.5)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=60)[0] == "whole\n"
        finally:
            child.kill()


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


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "quiet_seconds", "shown"), [(Terminal, -1, True), (io.StringIO, -1, False), (Terminal, 1e9, False)]
)
def test_only_long_work_on_a_terminal_shows_progress(stream, quiet_seconds, shown, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", quiet_seconds)
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    assert sl.sweep(abs, range(-5, 0)) == [5, 4, 3, 2, 1]
    assert ("1/5" in sys.stderr.getvalue()) if shown else not sys.stderr.getvalue()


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


def test_cutting_recursions_into_pieces_changes_no_result(stage, monkeypatch):
    system, y = replace(SYSTEM, C=[1, 0], sensor_noise=1), np.where(POINTS[:300, 1] > 2, np.nan, POINTS[:300, 0])

    def results():
        smoothed = sl.kalman_smoother(system, y, mean=[0, 0], cov=np.eye(2))
        S = sl.lqr(system, np.eye(2), 1, sl.FiniteHorizon(300)).S
        return np.hstack([smoothed.mean.ravel(), smoothed.cov.ravel(), smoothed.log_likelihood, S.ravel()])

    whole = results()
    monkeypatch.setattr(threads, "LONGEST_PIECE", 1e-6)
    close(results(), whole, 1e-13)


def test_an_interrupt_reaches_the_helper_threads(monkeypatch):
    monkeypatch.setattr(threads, "thread_count", lambda: 2)
    helping, stopped = threading.Event(), threading.Event()

    def work(start, stop):
        if not threading.current_thread().name.startswith("symlmg"):
            helping.wait()
            raise KeyboardInterrupt
        helping.set()
        try:
            while True:
                threads.stop_if_abandoned()
        finally:
            stopped.set()

    with pytest.raises(KeyboardInterrupt):
        threads.in_pieces(work, 2, 1.0)
    assert stopped.is_set()
