"""Kernels under threads, forks, other processors and interrupts."""

import multiprocessing
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from llvmlite import binding

import symlmg as sl
from symlmg.codegen import threads
from symlmg.codegen.llvm import machine

from ..helpers import close, run_python

SYSTEM = sl.LinearSystem([[1, 0.1], [0, 0.9]], [0, 1], noise=0.01 * np.eye(2))
COST = sum(sl.gaussian([i / 3, 0], cov=0.5) for i in range(9))
POINTS = np.random.default_rng(0).normal(size=(50_000, 2))


def rollouts(executor=None):
    policy = sl.lqr(SYSTEM, np.eye(2), 1, sl.AverageCost()).policy
    return sl.simulate(SYSTEM, policy, [1, 0], 20, rollouts=5000, rng=7, executor=executor).states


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
import os
from tests.codegen.test_threads import *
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


AFTER_THE_MAIN_THREAD = """
import atexit, os, threading
def work():
    from symlmg.codegen.threads import in_pieces
    done = []
    in_pieces(lambda start, stop: done.extend(range(start, stop)), 100, 1.0)
    print(sorted(done) == list(range(100)))
if os.environ["WARM"]:
    work()
threading.Thread(target=lambda: (threading.main_thread().join(), work())).start()
atexit.register(work)
"""


@pytest.mark.parametrize("warm", ["", "yes"])
def test_work_goes_on_after_the_main_thread_has_ended(warm):
    assert run_python(AFTER_THE_MAIN_THREAD, WARM=warm, SYMLMG_THREADS="2").split() == ["True"] * (3 if warm else 2)


def test_an_unknown_processor_is_refused(monkeypatch):
    monkeypatch.setenv("SYMLMG_CPU", "fastest")
    with pytest.raises(sl.InputError, match="SYMLMG_CPU"):
        machine._processor.__wrapped__()
    monkeypatch.setenv("SYMLMG_CPU", "native")
    assert machine._processor.__wrapped__()[0] == binding.get_host_cpu_name()
