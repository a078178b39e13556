"""iLQR and DDP: a Riccati sweep on an expansion about the trajectory, then a line search."""

from typing import Any

import numpy as np

from ..codegen.compiler import repays
from ..errors import ConvergenceError, IllPosedError
from ..fields import FLOAT, Array
from ..fields.reading import read_count, read_float
from ..games.problem import read_passive
from ..models.criteria import FiniteHorizon
from ..models.policies import GaussianPolicy
from . import descent_loop as loop
from .differentiable import bind
from .stages import Model
from .trajectory import Trajectory, read_guess, read_horizon, read_start


def run(
    model: Model,
    numbers: Any,
    path: Any,
    gains: Array,
    iterations: int,
    tolerance: float,
    second_order: bool,
    eager: bool = False,
) -> tuple[int, Array]:
    """Improve ``path`` in place, a little at a time so that Ctrl-C is heard and long work gets compiled."""
    progress = np.array([np.nan, 0, 0, 0, 0])
    status = loop.RUNNING
    work = len(gains) * model.operations
    while status == loop.RUNNING and ((left := iterations - int(progress[3])) > 0 or np.isnan(progress[0])):
        if eager or "compiled" in vars(model) or repays(model, 1e-7 * work * min(left, 3)):
            status = model.compiled(
                numbers, path, gains, progress, min(left, 1 + 200_000_000 // work), tolerance, second_order
            )
        else:
            with np.errstate(all="ignore"):
                status = model.interpreted(numbers, path, gains, progress, min(left, 3), tolerance, second_order)
    return status, progress


def refusal(status: int, best: Any, iterations: int) -> Exception:
    if status == loop.BAD_START:
        return IllPosedError(
            "The first rollout is not finite: its cost overflows or is NaN. Pass controls= that keep the plant in "
            "bounds, such as an earlier result or a stabilising policy, or shorten the horizon."
        )
    if status == loop.UNBOUNDED:
        return IllPosedError(
            "The cost is unbounded below. Add a control cost that outgrows the negative terms, or give limits."
        )
    cause = {
        loop.RUNNING: f"it reached max_iterations = {iterations}. Raise that, or continue with controls=error.last",
        loop.STALLED: (
            "no step lowers the cost, though the slope is not zero. Smooth any kink in the model, or raise tolerance"
        ),
        loop.BAD_DERIVATIVES: (
            "the derivatives are not finite along the trajectory. Smooth the model there, or pass other controls="
        ),
    }[status]
    return ConvergenceError(f"The solver stopped short: {cause}. Its best trajectory is error.last.", best)


def _solve(
    second_order: bool,
    system: Any,
    cost: Any,
    criterion: FiniteHorizon,
    x0: Any,
    controls: Any,
    limits: Any,
    parameters: Any,
    R: Any,
    x: Any,
    u: Any,
    tolerance: float,
    max_iterations: int,
) -> Trajectory:
    steps = read_horizon(criterion)
    model, data, tables, bounds = bind(system, cost, criterion, limits, parameters, R, x, u)
    n, m = model.n, model.m
    states, gains = np.zeros((steps + 1, n)), np.zeros((steps, m, 1 + n))
    if hasattr(controls, "policy"):
        controls = controls.policy
    if isinstance(controls, GaussianPolicy):
        # A first rollout under feedback stays bounded where one of fixed controls would not.
        times = np.minimum(np.arange(steps), (controls.steps or 1) - 1)
        _, K, k = read_passive(controls, n, m).matrices(FLOAT, n)
        gains[:, :, 1:], controls = K[times] if K.ndim == 3 else K, -(k[times] if k.ndim == 2 else k)
    guess, states[0] = read_guess(controls, steps, m), read_start(x0, n)
    guess[0] -= gains[0, :, 1:] @ states[0]
    settings = (read_count(max_iterations, "max_iterations", least=1), read_float(tolerance, "tolerance", above=0))
    status, progress = run(
        model, (data, tables, float(criterion.discount)), (states, guess), gains, *settings, second_order
    )
    result = Trajectory(states, guess, float(progress[0]), gains[:, :, 1:], int(progress[3]), bounds)
    if status != loop.CONVERGED:
        raise refusal(status, result, settings[0])
    return result


def ilqr(
    system: Any,
    cost: Any,
    criterion: FiniteHorizon,
    x0: Any,
    *,
    controls: Any = None,
    limits: Any = None,
    parameters: Any = None,
    R: Any = None,
    x: Any = None,
    u: Any = None,
    tolerance: float = 1e-9,
    max_iterations: int = 1000,
) -> Trajectory:
    """A locally optimal trajectory and its feedback gains. Noise is ignored; ``plan`` accounts for it.

    A stationary point that is not a minimum is escaped. A solve that stops short raises ``ConvergenceError``,
    whose ``last`` is the best trajectory.

    Parameters
    ----------
    system : a ``NonlinearSystem``, or a ``LinearSystem``
    cost : a SymPy expression in the state and the control; a ``GaussPoly`` of the state, or of both; or a list with
        one for each step. ``criterion.final`` is one of the state, or a matrix
    controls : the first guess: an array, an earlier result (see ``shifted``), or an affine policy
    limits : ``(lower, upper)`` for the controls
    parameters : ``{symbol: value}``, with one number or one for each time. Changing them never recompiles
    R : adds the cost ``u'Ru/2``
    x, u : for a ``LinearSystem``, the symbols that the cost is written in
    tolerance : stop when the cost is expected to fall by less than this share

    Examples
    --------
    >>> import sympy, symlmg as sl
    >>> x, u = sympy.symbols("x u")
    >>> bump = sl.FiniteHorizon(1, final=4 * sympy.exp(-x**2 / 2))
    >>> round(sl.ilqr(sl.NonlinearSystem([x + u], [x], [u]), u**2 / 2, bump, [0]).cost, 6)
    2.386294
    """
    return _solve(False, system, cost, criterion, x0, controls, limits, parameters, R, x, u, tolerance, max_iterations)


def ddp(
    system: Any,
    cost: Any,
    criterion: FiniteHorizon,
    x0: Any,
    *,
    controls: Any = None,
    limits: Any = None,
    parameters: Any = None,
    R: Any = None,
    x: Any = None,
    u: Any = None,
    tolerance: float = 1e-9,
    max_iterations: int = 1000,
) -> Trajectory:
    """``ilqr`` with the dynamics expanded to second order: fewer iterations near the optimum, each of them dearer."""
    return _solve(True, system, cost, criterion, x0, controls, limits, parameters, R, x, u, tolerance, max_iterations)
