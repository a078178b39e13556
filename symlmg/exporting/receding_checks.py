"""Closed loops of an exported receding-horizon controller: its self-test, and the error of float32."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from symlmg.codegen.kernel import Kernel
from symlmg.codegen.printers.c_selftest import Case
from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array
from symlmg.planning.receding.control_step import LENGTHS, STEP, step
from symlmg.planning.receding.memory import ITERATIONS, Status

from .measurement import NOISE_ALLOWANCE, WORST_ERROR
from .receding_program import Receding

RUNS, STEPS = 4, 8
#: Another build may stop an iteration sooner or later, which moves a control by up to this share of its largest size.
TOLERANCE = {"float64": 1e-4, "float32": 2e-3}
STEP_IN_FLOAT32 = Kernel(step, lengths=LENGTHS)
STEP_IN_FLOAT32.rounding = "float32"


class ClosedLoop(NamedTuple):
    """One row for each step. The last state is not finite."""

    states: Array
    controls: Array
    statuses: Array
    #: Whether the status does not hang on the last few iterations.
    is_clear: Array
    errors: Array


def _steps(made: Receding, dtype: str, states: Array, *, follows: bool) -> Iterator[tuple[Array, int, bool]]:
    """If it ``follows`` its own plans, it fills in the later states."""
    memory, fixed, model = made.new_memory(), made.fixed_in(dtype), made.problem.model
    made.write(memory.work.numbers.data, [value.astype(made.dtype) for value in made.values.values()])
    memory.work.numbers.data[...] = memory.work.numbers.data.astype(dtype)
    for t, x in enumerate(states):
        u = np.empty(model.m)
        status = (STEP if dtype == "float64" else STEP_IN_FLOAT32)(FLOAT, memory, x, u, fixed, model=model)
        if follows and t + 2 < len(states):
            states[t + 1] = memory.work.path.states[1].astype(made.dtype)
        yield u, status, 2 * memory.notes[ITERATIONS] < fixed.budget.iterations and status != Status.UNFINISHED


def _loop(made: Receding, start: Array) -> ClosedLoop:
    states = np.full((STEPS + 1, len(start)), np.nan)
    states[0] = start.astype(made.dtype)
    controls, statuses, is_clear = map(np.array, zip(*_steps(made, "float64", states, follows=True)))
    if made.dtype == "float64":
        return ClosedLoop(states, controls, statuses, is_clear, np.zeros(controls.shape))
    rough, others, also_clear = map(np.array, zip(*_steps(made, "float32", states, follows=False)))
    return ClosedLoop(states, controls, statuses, is_clear & also_clear & (statuses == others), abs(rough - controls))


def closed_loops(made: Receding, start: Array | None) -> list[ClosedLoop]:
    """From the controller's own first state if it has run, and from states near that or zero. Feasible ones win."""
    n, rng = made.problem.model.n, np.random.default_rng(0)
    center = np.zeros(n) if start is None or not np.isfinite(start).all() else start
    spreads = np.repeat([1.0, 0.3, 0.03] if start is None else [0.03, 0.003, 0.0], RUNS)
    with np.errstate(all="ignore"):
        loops = [_loop(made, center + spread * rng.standard_normal(n)) for spread in spreads]
    loops = [loop for loop in loops if loop.statuses[:-1].max() <= Status.INFEASIBLE]
    return sorted(loops, key=lambda loop: loop.statuses[:-1].max() == Status.INFEASIBLE)[:RUNS]


def _sizes(loops: list[ClosedLoop]) -> Array:
    sizes = abs(np.vstack([loop.controls for loop in loops])).max(axis=0)
    return np.where(sizes > 1e-9 * sizes.max(), sizes, sizes.max() or 1.0)


def relative_error(loops: list[ClosedLoop]) -> float:
    if not loops:
        return np.nan
    shares = (np.vstack([loop.errors for loop in loops]) / _sizes(loops)).max(axis=1)
    if (typical := np.median(shares)) > WORST_ERROR:
        raise InputError(
            f"float32 cannot hold this controller's problem: its controls are off by {typical:.0%}. Move the origin "
            "close to the states and rescale, or use dtype='float64'."
        )
    return float(shares.max())


def test_cases(made: Receding, loops: list[ClosedLoop]) -> list[Case]:
    """Each loop from a new state, and then a step that fails. Where rounding picks another optimum, none is tested."""
    (init, stepper), cases = made.program.functions, list[Case]()
    for loop in (loop for loop in loops if (loop.errors <= WORST_ERROR * _sizes(loops)).all()):
        noise = np.minimum(NOISE_ALLOWANCE["float32"] * loop.errors.max(axis=0), 2 * WORST_ERROR * _sizes(loops))
        tolerance = TOLERANCE[made.dtype] * _sizes(loops) + noise
        cases.append((init, [], [], []))
        for x, u, status, is_clear in zip(loop.states, loop.controls, loop.statuses, loop.is_clear):
            leeway = np.array(0.0 if is_clear else float(Status.INFEASIBLE))
            cases.append((stepper, [x, *made.values.values()], [u, np.array(float(status))], [tolerance, leeway]))
    if not cases:
        raise InputError(
            "The controller has no steady plan at any sample state, so it can have no self-test. Call it once at a "
            "typical state before the export, or leave self_test out."
        )
    return cases
