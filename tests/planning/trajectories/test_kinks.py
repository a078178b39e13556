"""iLQR and DDP where derivatives are missing or misleading, against linear programs and a search with none."""

import numpy as np
import pytest
import scipy.optimize
import sympy
from sympy import Abs, Max, Min, Mod, Piecewise, pi, sin, sqrt

import symlmg as sl
from symlmg.codegen.ir.differentiation import gradient, jacobian
from symlmg.codegen.ir.from_sympy import Tracer
from symlmg.codegen.ir.routine import Routine
from symlmg.codegen.kernel import run_routine
from symlmg.fields import FLOAT
from symlmg.fields.trace import call, vector

from ...helpers import close

x, v, u, w = sympy.symbols("x v u w")
LINE, CART, PLANE = [x + u], [x + v / 5, v + u / 5], [x + u, v + w]
SPIN = Max(-2, Min(2, v + (5 * sin(x) + 3 * u) / 10))
DRAG = sqrt(x**2 + v**2) / 4
STEPS = 6

#: The next state, the running and final costs, the start and the limits.
PROBLEMS = {
    "exact penalty": (CART, u**2 + 1e6 * Max(0, -v - 0.3), 100 * x**2, [1, 0], None),
    "jump": (CART, u**2 + Piecewise((1e3, v < -0.3), (0, True)), 100 * x**2, [1, 0], None),
    "piecewise": (LINE, Piecewise((2 * x, x >= 0), (x**2 - x / 2, True)) + u**2, 0, [1], None),
    "norm": (PLANE, sqrt(x**2 + v**2) + u**2 + w**2, 0, [1, 0.5], None),
    "ridge at the start": (LINE, u**2 - Abs(x), 0, [0], None),
    "flat side at the start": ([x + Max(0, u)], u**2, (x - 1) ** 2, [0], None),
    "clipped rate": ([x + SPIN / 10, SPIN], Abs(Mod(x + pi, 2 * pi) - pi) + u**2 / 100, 0, [2.5, 1.5], (-2, 2)),
    "wrapped by hand": ([x + SPIN / 10, SPIN], Piecewise((x - 2 * pi, x > pi), (x, True)) ** 2, 0, [2.9, 1.5], (-2, 2)),
    "root on a limit": (LINE, -sqrt(u), x**2, [0], (0, 1)),
    "logarithm on a limit": (LINE, -sympy.log(u), x**2, [0], (0, 1)),
    "drag from rest": ([x + u - DRAG * x, v + w - DRAG * v], u**2 + w**2, (x - 1) ** 2 + (v - 2) ** 2, [0, 0], None),
    "guarded division": ([x + Piecewise((1, Abs(u) < 1e-6), (sin(u) / u, True)) + u], u**2, x**2, [0], None),
    "product of controls": ([x + u * w], x**2, 0, [1], (-1, 1)),
    "linear": (LINE, x, 0, [1], (-1, 1)),
    "cancelling cost": (LINE, 1 - sympy.cos(x), 0, [1], None),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_no_search_improves_on_the_result(name):
    following, cost, final, start, limits = PROBLEMS[name]
    states, controls = [x, v][: len(start)], [u, w] if sympy.Tuple(*following).has(w) else [u]
    step, stage, last = (sympy.lambdify([states, controls], expr, "math") for expr in (following, cost, final))

    def total(flat):
        state, paid = start, 0
        for control in np.clip(flat, *(limits or (None, None))).reshape(STEPS, -1):
            state, paid = step(state, control), paid + stage(state, control)
        return paid + last(state, control)

    system = sl.NonlinearSystem(following, states, controls)
    for solve in (sl.ilqr, sl.ddp):
        result = solve(system, cost, sl.FiniteHorizon(STEPS, final=final), start, limits=limits)
        found = result.controls.ravel()
        simplex = np.vstack([found, found + 1e-3 * np.eye(len(found))])
        options = {"initial_simplex": simplex, "maxfev": 800, "fatol": 0, "xatol": 0, "adaptive": True}
        best = scipy.optimize.minimize(total, found, method="Nelder-Mead", options=options)
        close([total(found), best.fun], [result.cost] * 2, 1e-7)


@pytest.mark.parametrize("seed", range(4))
def test_absolute_costs_reach_the_optimum_of_a_linear_program(seed):
    rng, steps = np.random.default_rng(seed), 20
    A, B, start = np.eye(2) + rng.normal(size=(2, 2)) / 10, rng.normal(size=(2, 1)) / 3, rng.normal(size=2)
    rows, reached = [], np.column_stack([start, np.zeros((2, steps))])
    for t in range(steps):
        rows += [reached[0], np.eye(1 + steps)[1 + t] / 10]
        reached = A @ reached + B * np.eye(1 + steps)[1 + t]
    rows, slack = np.array([*rows, *reached]), np.eye(2 * steps + 2)
    program = scipy.optimize.linprog(
        [0] * steps + [1] * len(rows),
        np.block([[rows[:, 1:], -slack], [-rows[:, 1:], -slack]]),
        np.concatenate([-rows[:, 0], rows[:, 0]]),
        bounds=[(-1, 1)] * steps + [(0, None)] * len(rows),
    )
    horizon = sl.FiniteHorizon(steps, final=Abs(x) + Abs(v))
    result = sl.ilqr(sl.LinearSystem(A, B), Abs(x) + Abs(u) / 10, horizon, start, limits=(-1, 1), x=[x, v], u=u)
    close(result.cost, program.fun, 1e-7)


@pytest.mark.parametrize("start", [[0.1, 7.2], [2.4, -0.4], [-0.6, -0.2]])
def test_a_pendulum_that_spins_against_its_clip(start):
    rate = Max(-8, Min(8, v + 0.75 * sin(x) + 0.15 * u))
    system = sl.NonlinearSystem([x + rate / 20, rate], [x, v], [u])
    cost = (Mod(x + pi, 2 * pi) - pi) ** 2 + v**2 / 10 + u**2 / 1000
    result = sl.ilqr(system, cost, sl.FiniteHorizon(100), start, limits=(-2, 2), max_iterations=300)
    moves = np.vstack([np.zeros(100), np.eye(100), -np.eye(100)]) / 1e4
    (angle, speed), paid = start, 0
    for torque in np.clip(result.controls + moves.T, -2, 2):
        paid = paid + ((angle + np.pi) % (2 * np.pi) - np.pi) ** 2 + speed**2 / 10 + torque**2 / 1000
        speed = np.clip(speed + 0.75 * np.sin(angle) + 0.15 * torque, -8, 8)
        angle = angle + speed / 20
    close([paid[0], paid.min()], [result.cost] * 2, 1e-7)


@pytest.mark.parametrize("guard", [sympy.Eq(u, 0), Abs(u) < 1e-6])
def test_a_guard_hides_no_slope(guard):
    sideways = Piecewise((0.5 * sin(v), guard), ((sympy.cos(v) - sympy.cos(v + 0.5 * u)) / u, True))
    system = sl.NonlinearSystem([x + sideways, v + 0.5 * u], [x, v], [u])
    best = scipy.optimize.minimize_scalar(lambda u: u * u / 10 + ((1 - np.cos(u / 2)) / u - 1) ** 2, (0.5, 2))
    close(sl.ilqr(system, u**2 / 10, sl.FiniteHorizon(1, final=(x - 1) ** 2), [0, 0]).cost, best.fun, 1e-8)


def test_a_guard_that_is_a_jump_is_left_alone():
    fee = Piecewise((0, sympy.Eq(u, 0)), (1 + u + u**2, True))
    assert sl.ilqr(sl.NonlinearSystem(LINE, [x], [u]), fee, sl.FiniteHorizon(2), 0).cost == 0


def test_a_search_that_is_cut_short_on_a_kink_is_refused():
    problem = sl.NonlinearSystem(LINE, [x], [u]), Abs(x) + u**2, sl.FiniteHorizon(STEPS), 1
    with pytest.raises(sl.ConvergenceError, match="max_iterations") as error:
        sl.ilqr(*problem, max_iterations=5)
    assert error.value.last.iterations == 5
    close(sl.ilqr(*problem, controls=error.value.last).cost, 1.875, 1e-8)


def test_derivatives_through_choices_roots_and_decay():
    routine = Routine("f")
    point = routine.array("point", 1)
    guarded = Piecewise((sympy.log(-x) * sin(sympy.log(-x)), x < 0), (x, True))
    traced = Tracer({x: point[0]}).array([guarded**2, sin(guarded), x * sqrt(x**2)])
    slopes = [gradient(entry, point)[0] for entry in (*traced, call("decay", -2 * point[0]))]
    forward = jacobian([*traced, call("decay", -2 * point[0])], point)[:, 0]
    curvatures = jacobian(slopes, point)[:, 0]
    routine.returns(out=np.array([[slopes, forward], [curvatures] * 2]).transpose(2, 0, 1))
    (out,) = run_routine(FLOAT, routine, [0])
    close(out, np.repeat([[[0], [2]], [[1], [0]], [[0], [0]], [[-2], [4]]], 2, axis=2))
    summed = routine.graph.total("i", 0, 3, 3, lambda i: vector([point[0] * point[0]]))[0]
    for differentiate in (gradient, jacobian):
        with pytest.raises(sl.InputError, match="no derivative"):
            differentiate(summed, point)
