"""What every kind of export shares: its options, and tracing arrays that vary in time."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from symlmg.algebra.numeric.function_programs import Emitter, describe_parameters, parameter_samples
from symlmg.algebra.numeric.guards import CONTROLLING, is_met
from symlmg.codegen.ir.program import Program
from symlmg.codegen.ir.routine import Routine
from symlmg.fields import FLOAT, Array, symbols_in
from symlmg.fields.trace import less
from symlmg.models.policies import GaussianPolicy

SAMPLES = 32


@dataclass(frozen=True)
class Options:
    dtype: str
    limits: Any
    safe: Any
    iterations: int
    starts: int | None
    #: The target is NumPy in float64.
    plain_numpy: bool
    #: The target is JAX, whose users differentiate the code.
    differentiable: bool = False
    #: A filter leaves out readings that miss by more than so many deviations.
    gate: float = np.inf
    parameters: tuple[Any, ...] = ()
    #: What the parameters must meet.
    conditions: tuple[Any, ...] = ()

    def program(self, *heading: str, **samples: Array) -> Program:
        """An empty program, with typical values of its arguments."""
        samples |= parameter_samples(self.parameters, SAMPLES)
        return Program([*heading, *describe_parameters(self.parameters)], samples=samples)

    def begin(
        self, program: Program, name: str, steps: int | None, **shapes: tuple[int, ...]
    ) -> tuple[Emitter, Any, list[Array]]:
        """A new function's emitter, its step if there is one, and its arrays.

        Where a condition fails, a controller sees NaN for its first array, the state, and so gives its safe control.
        """
        routine = Routine(name)
        arrays = [routine.array(label, *shape) for label, shape in shapes.items()]
        t = routine.index("t") if steps else None
        emitter = Emitter(program, routine, self.parameters)
        if self.conditions and name in CONTROLLING:
            arrays[0] = emitter.where(is_met(routine, self.conditions, self.parameters, self.dtype), arrays[0], np.nan)
        return emitter, t, arrays


def normal_samples(*shape: int, seed: int = 0) -> Array:
    return np.random.default_rng(seed).standard_normal((SAMPLES, *shape))


def at_time(emitter: Emitter, name: str, array: Array, axes: int, t: Any) -> Array:
    """An array at the traced step: constants if it does not vary, and otherwise a row of a table."""
    if array.ndim == axes:
        return emitter.array(array)
    program, routine = emitter.program, emitter.routine
    if not symbols_in(array):
        rows = FLOAT.array(array).reshape(len(array), -1)
        table = program.table(name, rows, f"For each step, an array of shape {array.shape[1:]}.")
        return routine.row(table, rows.shape[1], t).reshape(array.shape[1:])
    now, chosen = emitter.step_number(t, len(array)), emitter.array(array[0])
    for s in range(1, len(array)):
        chosen = emitter.where(less(s - 0.5, now), emitter.array(array[s]), chosen)
    return chosen


def feedback_at(emitter: Emitter, policy: GaussianPolicy, x: Array, t: Any) -> Array:
    """``-K x - k`` at the traced step."""
    u = emitter.zeros(policy.control_dim) if policy.K is None else -at_time(emitter, "GAINS", policy.K, 2, t) @ x
    return u if policy.k is None or not (policy.k != 0).any() else u - at_time(emitter, "OFFSETS", policy.k, 1, t)
