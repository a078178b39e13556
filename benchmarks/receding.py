"""``mpc``, in Python and exported: the mean and the worst step of a closed loop, the cold first step included."""

import ctypes
import itertools
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import casadi
import numpy as np
import osqp
import scipy.linalg
import scipy.sparse as sparse
import tinympc

import symlmg as sl

from . import pilots
from .harness import Timing, agree, once, report
from .pilots import SPEED, STEPS, THRUST, A, B, Q, R

ACCURACY, REPEATS = 1e-4, 7
#: Of 1, 2, 5, 10, 20, 50 and 100, this brings TinyMPC to that accuracy in the fewest iterations.
RHO = 1.0
#: The controls for a run of states, and the seconds of each step.
Replay = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

DRIVER = """
#include <time.h>
{prelude}
static double now(void) {{ struct timespec t; clock_gettime(CLOCK_MONOTONIC, &t); return t.tv_sec + 1e-9 * t.tv_nsec; }}
void replay(const double *states, int count, double tolerance, double *controls, double *seconds)
{{
    {start}
    for (int i = 0; i < count; ++i) {{
        const double *x = states + 4 * i, begun = now();
        double *u = controls + 2 * i;
        {step}
        seconds[i] = now() - begun;
    }}
}}
"""
OUR_PARTS = {
    "prelude": '#include "pilot.h"\nstatic pilot_state state;',
    "start": "pilot_init(&state);",
    "step": "pilot_step(&state, x, u);",
}
TINY_PARTS = {
    "prelude": "#include <tinympc/tiny_api.hpp>\n#include <tinympc/tiny_data.hpp>\n"
    'extern "C" void replay(const double *, int, double, double *, double *);',
    "start": "static const TinyWorkspace first = *tiny_solver.work; *tiny_solver.work = first;"
    "tiny_solver.settings->abs_pri_tol = tiny_solver.settings->abs_dua_tol = tolerance;",
    "step": "for (int j = 0; j < 4; ++j) tiny_solver.work->x(j, 0) = x[j]; tiny_solve(&tiny_solver);"
    "for (int j = 0; j < 2; ++j) u[j] = tiny_solver.solution->u(j, 0);",
}


def stepwise(started: Callable[[], Callable[[np.ndarray], Any]]) -> Replay:
    def replay(states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        step, controls, seconds = started(), [], []
        for x in states:
            begun = time.perf_counter()
            controls.append(step(x))
            seconds.append(time.perf_counter() - begun)
        return np.array(controls), np.array(seconds)

    return replay


def timed(replay: Replay, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each step's best time over a few runs."""
    runs = [replay(states) for _ in range(REPEATS)]
    return runs[0][0], np.min([seconds for _, seconds in runs], axis=0)


def compare(work: str, mine: Any, made: float, peer: str, theirs: Any, target: float) -> None:
    agree(mine[0], theirs[0], 2 * ACCURACY)
    for name, reduce, wanted in (("mean", np.mean, target), ("worst", np.max, 1)):
        ours, others = Timing(None, made, reduce(mine[1]), mine[1].max()), Timing(None, theirs[1][0], reduce(theirs[1]))
        report(f"{work}, {name} step", ours, peer, others, wanted)


def fastest(replays: Any, states: np.ndarray, exact: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Among the peer's settings that are accurate enough."""
    accurate = (replay for replay in replays if abs(replay(states)[0] - exact).max() <= ACCURACY)
    return min((timed(replay, states) for replay in accurate), key=lambda found: found[1].mean())


def osqp_replay(final: np.ndarray, tolerance: float, *, shifts: bool = True, **settings: Any) -> Replay:
    """The variables are all states and then all controls."""
    count = 4 * (STEPS + 1)
    cost = sparse.block_diag([*[Q] * STEPS, final, *[R] * STEPS], format="csc")
    moves = sparse.kron(sparse.eye(STEPS + 1, k=-1), A) - sparse.eye(count)
    dynamics = sparse.hstack([moves, sparse.kron(sparse.eye(STEPS + 1, STEPS, k=-1), B)])
    bounded = [*(4 * t + i for t in range(1, STEPS + 1) for i in (2, 3)), *range(count, count + 2 * STEPS)]
    matrix = sparse.vstack([dynamics, sparse.eye(count + 2 * STEPS, format="csr")[bounded]], format="csc")
    matrix.eliminate_zeros()
    cost.eliminate_zeros()
    upper = np.concatenate([np.zeros(count), np.full(2 * STEPS, SPEED), np.full(2 * STEPS, THRUST)])

    def later(*blocks: tuple[int, int]) -> np.ndarray:
        parts, first = [], 0
        for times, size in blocks:
            parts.append(first + np.arange(times * size).reshape(times, size)[[*range(1, times), times - 1]].ravel())
            first += times * size
        return np.concatenate(parts)

    primal, dual = later((STEPS + 1, 4), (STEPS, 2)), later((STEPS + 1, 4), (STEPS, 2), (STEPS, 2))

    def started() -> Callable[[np.ndarray], Any]:
        solver, low, high = osqp.OSQP(), -upper, upper.copy()
        options = {"eps_abs": tolerance, "eps_rel": tolerance, "max_iter": 100_000, "verbose": False} | settings
        solver.setup(cost, np.zeros(cost.shape[0]), matrix, low, high, **options)

        def step(x: np.ndarray) -> Any:
            low[:4] = high[:4] = -x
            solver.update(l=low, u=high)
            result = solver.solve(raise_error=True)
            if shifts:
                solver.warm_start(x=result.x[primal], y=result.y[dual])
            return result.x[count : count + 2].copy()

        return step

    return stepwise(started)


def exact_controls(final: np.ndarray, states: np.ndarray) -> np.ndarray:
    return osqp_replay(final, 1e-9)(states)[0]


def against_osqp() -> None:
    (system, controller), made = once(pilots.point)
    states = pilots.visited(system, controller, pilots.POINT_START)
    mine, exact = timed(stepwise(controller.fresh), states), exact_controls(10 * Q, states)
    agree(mine[0], exact, ACCURACY)
    choices = itertools.product((1e-3, 1e-4, 1e-5, 1e-6, 1e-7), (True, False), (True, False), (5, 25))
    replays = (
        osqp_replay(10 * Q, tolerance, shifts=shifts, polishing=polishing, check_termination=every)
        for tolerance, shifts, polishing, every in choices
    )
    compare("mpc, 4 states with limits", mine, made, "OSQP, warm", fastest(replays, states, exact), 4)


def fatrop_replay(guess: np.ndarray, barrier: float) -> Replay:
    """With each stage a compiled function, and the last solution shifted as its start."""
    x, u = casadi.SX.sym("x", 4), casadi.SX.sym("u", 2)
    rules = casadi.vertcat(*pilots.clearances(x), x[3])
    stage = casadi.Function("stage", [x, u], [casadi.vertcat(*pilots.drive(x, u, casadi)), pilots.running_cost(x, u)])
    variables, first = casadi.SX.sym("variables", 6 * STEPS + 4), casadi.SX.sym("first", 4)
    rule = casadi.Function("rule", [x], [rules])
    cost, rows, lower, upper = 10 * pilots.distance_cost(variables[-4:]), [], [], []
    for t in range(STEPS + 1):
        state = variables[6 * t : 6 * t + 4]
        if t < STEPS:
            control = variables[6 * t + 4 : 6 * t + 6]
            following, paid = stage(state, control)
            cost, rows = cost + paid, [*rows, variables[6 * t + 6 : 6 * t + 10] - following, control]
            lower, upper = lower + [0] * 4 + [-pilots.CAR_LIMIT] * 2, upper + [0] * 4 + [pilots.CAR_LIMIT] * 2
        rows.append(rule(state) if t else state - first)
        lower += [0, 0, 0, -pilots.TOP_SPEED] if t else [0] * 4
        upper += [np.inf] * 3 + [pilots.TOP_SPEED] if t else [0] * 4
    options = {
        "structure_detection": "auto",
        "equality": [low == high for low, high in zip(lower, upper)],
        "print_time": False,
        "fatrop": {"print_level": 0, "tol": 1e-6, "mu_init": barrier},
        "jit": True,
        "compiler": "shell",
        "jit_options": {"flags": ["-O2", "-march=native"]},
    }
    program = {"x": variables, "p": first, "f": cost, "g": casadi.vertcat(*rows)}
    solver, bounds = casadi.nlpsol("solver", "fatrop", program, options), (casadi.DM(lower), casadi.DM(upper))

    def started() -> Callable[[np.ndarray], Any]:
        start = guess.copy()

        def step(x: np.ndarray) -> Any:
            found = solver(x0=start, p=x, lbg=bounds[0], ubg=bounds[1])["x"].full().ravel()
            start[:-6], start[-6:] = found[6:], found[-6:]
            return found[4:6]

        return step

    return stepwise(started)


def against_fatrop() -> None:
    """The peer's first guess is our first plan, so that both pass each post on the same side."""
    (_, controller), made = once(pilots.car)
    # A state that is just inside a post would leave the peer no feasible plan.
    states, first = pilots.visited(*pilots.car(constraint_tolerance=1e-11), pilots.CAR_START, 45), controller.fresh()
    first(states[0])
    guess = np.append(np.hstack([first.last.states[:-1], first.last.controls]), first.last.states[-1])
    mine = timed(stepwise(controller.fresh), states)
    theirs = fastest((fatrop_replay(guess, barrier) for barrier in (1e-3, 1e-5)), states, mine[0])
    compare("mpc, a car among posts", mine, made, "CasADi, fatrop", theirs, 5)


def built(folder: Path, command: list[str], driver: str, parts: dict[str, str]) -> Callable[[float], Replay]:
    (folder / driver).write_text(DRIVER.format(**parts))
    flags = ["-O3", "-march=native", "-DNDEBUG", "-fPIC", "-shared", "-o", "built.so"]
    subprocess.run([*command, driver, *flags, "-lm"], cwd=folder, check=True)
    function = ctypes.CDLL(str(folder / "built.so")).replay

    def replay(states: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
        controls, seconds = np.empty((len(states), 2)), np.empty(len(states))
        function(states.ctypes, len(states), ctypes.c_double(tolerance), controls.ctypes, seconds.ctypes)
        return controls, seconds

    return lambda tolerance: lambda states: replay(states, tolerance)


def tiny_replay(folder: Path) -> Callable[[float], Replay]:
    """TinyMPC adds rho to the costs twice, so it is taken off once here. Its message at each step is removed."""
    solver, speeds, thrusts = tinympc.TinyMPC(), np.array([1e6, 1e6, SPEED, SPEED]), np.full(2, THRUST)
    limits = {"x_min": -speeds, "x_max": speeds, "u_min": -thrusts, "u_max": thrusts}
    solver.setup(A, B, Q - RHO * np.eye(4), R - RHO * np.eye(2), STEPS + 1, rho=RHO, max_iter=100_000, **limits)
    # The public method would go on to download and build bindings for Python.
    solver._solver.codegen(f"{folder}/", False)
    shutil.copytree(Path(tinympc.__file__).parent / "codegen" / "codegen_src", folder, dirs_exist_ok=True)
    source = folder / "tinympc" / "admm.cpp"
    source.write_text("".join(line for line in source.read_text().splitlines(True) if "Solver converged" not in line))
    files = ["src/tiny_data.cpp", *(f"tinympc/{name}.cpp" for name in ("admm", "tiny_api", "rho_benchmark"))]
    return built(folder, ["g++", "-w", "-I.", "-Iinclude", "-Iinclude/Eigen", *files], "driver.cpp", TINY_PARTS)


def against_tinympc() -> None:
    """TinyMPC fixes its own final cost, so both sides take that one."""
    final = scipy.linalg.solve_discrete_are(A, B, Q + RHO * np.eye(4), R + RHO * np.eye(2)) - RHO * np.eye(4)
    system, controller = pilots.point(final)
    states = pilots.visited(system, controller, pilots.POINT_START)
    exact = exact_controls(final, states)
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        made = once(lambda: sl.export(controller, Path(ours, "pilot.c")))[1]
        mine = timed(built(Path(ours), ["gcc", "pilot.c"], "driver.c", OUR_PARTS)(0), states)
        agree(mine[0], exact, ACCURACY)
        peer = fastest(map(tiny_replay(Path(theirs)), (1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 1e-6)), states, exact)
    compare("exported mpc, 4 states", mine, made, "TinyMPC, generated", peer, 2)


def run() -> None:
    against_osqp()
    against_fatrop()
    against_tinympc()
