"""Running a program on its samples, for reference values and for the error of float32."""

from typing import Any, NamedTuple

import numpy as np

from ..codegen.c_selftest import Case
from ..codegen.program import Function, Program
from ..codegen.python import numpy_functions
from ..errors import InputError
from ..fields import Array

#: A larger relative error means that float32 cannot represent the function.
WORST_ERROR = 0.02


class Run(NamedTuple):
    function: Function
    arguments: list[Array]
    expected: list[Array]
    errors: list[Array]


def check_constants(program: Program) -> None:
    """Refuse what float32 would turn into infinity, or in a user's own formula, into zero."""
    operands: list[Any] = []
    for function in program.functions:
        operands += [arg for node in function.routine.nodes for arg in node.args]
        operands += [value for output in function.routine.outputs.values() for value in output.flat]
    constants = [value for value in operands if type(value) is float]
    sizes = abs(np.concatenate([constants, *(table.values.ravel() for table in program.used_tables().values())]))
    limits = np.finfo(np.float32)
    lost = np.isfinite(sizes) & (sizes > limits.max)
    if program.exact_constants:
        lost |= (sizes > 0) & (sizes < limits.tiny)
    if lost.any():
        raise InputError(
            f"The constant {sizes[lost][0]:.3g} is outside the range of float32; rescale it, or use dtype='float64'."
        )


def run_samples(program: Program, dtype: str) -> list[Run]:
    """Each function in float64 and in ``dtype``, on the same rounded inputs, at its first, middle and last step."""
    modules, runs = {kind: numpy_functions(program, kind) for kind in {"float64", dtype}}, []
    for function in program.functions:
        for t in sorted({0, function.steps // 2, max(function.steps - 1, 0)}):
            arguments = [
                np.array(t) if port.kind == "index" else program.samples[port.name].astype(dtype).astype(float)
                for port in function.arguments
            ]
            results = {kind: _rows_of(module, function, arguments) for kind, module in modules.items()}
            errors = list(map(_row_errors, results["float64"], results[dtype]))
            runs.append(Run(function, arguments, results["float64"], errors))
    return runs


def _rows_of(module: dict[str, Any], function: Function, arguments: list[Array]) -> list[Array]:
    """Each output, with one row for each sample."""
    results = module[function.routine.name](*(argument[()] for argument in arguments))
    parts = results if isinstance(results, tuple) else (results,)
    return [np.reshape(part, (-1, out.size)) for part, out in zip(parts, function.routine.outputs.values())]


def _row_errors(expected: Array, found: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.where(np.isfinite(expected), np.nan_to_num(abs(expected - found), nan=np.inf), 0).max(axis=1)


def _scales(runs: list[Run], function: Function) -> Array:
    sizes = [
        [abs(part[np.isfinite(part)]).max(initial=0) for part in run.expected]
        for run in runs
        if run.function is function
    ]
    return np.maximum(np.max(sizes, axis=0), 1e-300)


def relative_error(program: Program, runs: list[Run]) -> float:
    """The largest error of any output, as a share of that output's largest size."""
    worst = typical = 0.0
    for run in runs:
        for name, errors, scale in zip(run.function.routine.outputs, run.errors, _scales(runs, run.function)):
            if name != "status":
                worst = max(worst, float(errors.max() / scale))
                typical = max(typical, float(np.quantile(np.minimum(errors / scale, 1), 0.8)))
    if typical > WORST_ERROR and not program.exact_constants:
        raise InputError(
            f"float32 cannot hold this function's constants: its results are off by {typical:.0%}. Move the origin "
            "close to the features and rescale, or use dtype='float64'."
        )
    return worst


def test_cases(runs: list[Run], dtype: str) -> list[Case]:
    cases = []
    for run in runs:
        floors = _scales(runs, run.function) * (1e-7 if dtype == "float64" else 1e-3)
        usable = np.flatnonzero(np.all([np.isfinite(part).all(axis=1) for part in run.expected], axis=0))
        for i in usable[:3]:
            arguments = [a if port.kind == "index" else a[i] for a, port in zip(run.arguments, run.function.arguments)]
            tolerances = [10 * errors[i] + floor for errors, floor in zip(run.errors, floors)]
            cases.append((run.function, arguments, [part[i] for part in run.expected], tolerances))
    if not cases:
        raise InputError("The function is not finite at any sample point, so it can have no self-test; leave that out.")
    return cases
