"""When work becomes machine code, and what happens to calls, forks and interrupts meanwhile."""

import math
import os
import signal
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import sympy

import symlmg as sl
from symlmg.codegen import compiler, threads
from symlmg.codegen.kernel import Kernel
from symlmg.codegen.llvm import machine
from symlmg.fields import FLOAT
from symlmg.fields.staging import staged, subroutine


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    """No kernel is on disk or has been asked for."""
    monkeypatch.setenv("SYMLMG_CACHE", str(tmp_path))
    monkeypatch.setattr(compiler, "_jobs", {})
    monkeypatch.setattr(machine, "_loaded", {})


def finish_compiling():
    for job in compiler._jobs.values():
        if job.thread:
            job.thread.join()


def test_a_long_call_compiles_first_and_the_next_process_does_so_for_any(fresh):
    assert compiler.machine_code("short", 1e-4, threading.current_thread) is None
    assert compiler.machine_code("long", 1.0, threading.current_thread) is threading.current_thread()
    compiler._jobs.clear()
    assert compiler.machine_code("short", 1e-4, threading.current_thread) is None
    assert compiler.machine_code("long", 1e-4, threading.current_thread) is threading.current_thread()
    assert compiler.machine_code("endless", math.inf, threading.current_thread, compiler.LONGEST_KERNEL + 1) is None


def test_a_loop_goes_on_while_its_kernel_compiles(fresh, monkeypatch):
    monkeypatch.setattr(compiler, "LONGEST_WAIT", 0.02)
    may_end, builds = threading.Event(), []

    def build():
        builds.append(may_end.wait(60))
        return "code"

    assert [compiler.machine_code("kernel", 0.01, build) for _ in range(50)] == [None] * 50
    may_end.set()
    finish_compiling()
    assert compiler.machine_code("kernel", 0.01, build) == "code" and builds == [True]


def test_only_a_compiler_that_no_call_waits_for_rests(monkeypatch):
    rests = []
    monkeypatch.setattr(threads, "TURN", 1e6)
    monkeypatch.setattr(threads, "time", SimpleNamespace(perf_counter=lambda: 0, sleep=rests.append))
    for after, expected in ((1, 0), (-1, 1)):
        with threads.taking_turns(after):
            threads.give_way(), threads.give_way()
        threads.give_way()
        assert len(rests) == expected


def test_a_failure_in_the_background_reaches_the_caller(fresh):
    with pytest.raises(ZeroDivisionError):
        for _ in range(50):
            compiler.machine_code("kernel", 0.01, lambda: 1 / 0)
            finish_compiling()


def test_an_interrupted_compilation_begins_again(fresh):
    with pytest.raises(KeyboardInterrupt):
        compiler.machine_code("kernel", 1.0, lambda: signal.default_int_handler(signal.SIGINT, None))
    assert compiler.machine_code("kernel", 1.0, lambda: "code") == "code"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_in_the_middle_of_a_compilation(fresh, monkeypatch):
    monkeypatch.setattr(compiler, "LONGEST_WAIT", 0.02)
    x = sympy.Symbol("x")
    function = sl.lambdify(x, [sympy.sin(i * x) for i in range(1, 9)])
    while not any(job.thread for job in compiler._jobs.values()):
        function(1.0)
    if not (child := os.fork()):
        signal.alarm(60)
        status = 1
        try:
            is_right = np.allclose(function(2.0), np.sin(2 * np.arange(1, 9)))
            status = int(not (is_right and compiler.machine_code("another", 1.0, lambda: "code")))
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


@subroutine
def _turn(field, passes, state):
    for _ in field.range(passes):
        state[0] = field.sqrt(state[0] + 2)


@staged
def _turns(field, calls, passes, state):
    state[1] = 1
    for _ in field.range(calls):
        _turn(field, passes, state)


TURNS = Kernel(_turns)


@pytest.mark.parametrize(("calls", "passes"), [(10**15, 1), (10**9, 10**6)])
def test_an_interrupt_stops_a_kernel_that_would_never_end(calls, passes):
    state = np.zeros(2)

    def interrupt():
        while not state[1]:
            pass
        signal.raise_signal(signal.SIGINT)

    TURNS(FLOAT, 1, 1, np.zeros(2))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        TURNS(FLOAT, calls, passes, state)
    signal.signal(signal.SIGINT, before)
    TURNS(FLOAT, 10, 10, state)
    assert state[0] == pytest.approx(2)


@pytest.mark.parametrize("name", threads.SETTINGS)
def test_the_number_of_threads_is_read_or_refused(name, monkeypatch):
    for other in threads.SETTINGS:
        monkeypatch.delenv(other, raising=False)
    monkeypatch.setenv(name, "7")
    assert threads.thread_count.__wrapped__() == 7
    monkeypatch.setenv(name, "none")
    with pytest.raises(sl.InputError, match=name):
        threads.thread_count.__wrapped__()


def test_code_grows_with_the_work_and_not_with_zeros(fresh, monkeypatch):
    monkeypatch.setattr(compiler, "PATIENCE", 0)
    texts, text_of = [], machine._text
    monkeypatch.setattr(machine, "_text", lambda module: texts.append(text_of(module)) or texts[-1])
    n = 70
    x, points = sympy.symbols(f"x:{n}"), np.random.default_rng(0).normal(size=(11, n))
    points[0] *= 1e9
    banded = [[sympy.sin(x[i]) * x[j] if j == i - 1 else 2 * (i == j) for j in range(n)] for i in range(n)]
    expected = 2 * np.eye(n) + np.eye(n, k=-1) * np.sin(points)[:, :, None] * points[:, None]
    np.testing.assert_allclose(sl.lambdify([x], banded)(points), expected, rtol=1e-13)
    assert texts[0].count("\n") < 25 * n
