"""Running a program on its samples, for reference values and for the error of float32."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from symlmg.codegen.batches import emulated
from symlmg.codegen.ir.program import Function, Program
from symlmg.codegen.printers.c_selftest import Case
from symlmg.codegen.printers.python import numpy_functions
from symlmg.errors import InputError
from symlmg.fields import Array

#: A larger relative error means that float32 cannot represent the function.
WORST_ERROR = 0.02


#: How far compiled code may be from the reference values, as a share of their size, besides the rounding seen in them.
TEST_TOLERANCE = {"float64": 1e-9, "float32": 1e-4}
#: The same as a multiple of float32's error. That of float64 is 2e-9 of it, but another search may stop elsewhere.
NOISE_ALLOWANCE = {"float64": 1e-4, "float32": 30}
CASES_PER_STEP = 6


class Run(NamedTuple):
    """One function at one step. The other fields hold an array for each argument or output, with a row per sample."""

    function: Function
    arguments: list[Array]
    expected: list[Array]
    #: Those of float32. They are zero where float64 gives no finite number.
    errors: list[Array]


def check_constants(program: Program) -> None:
    """Refuse what float32 would turn into infinity, or in a user's own formula, into zero."""
    operands = [arg for node in program.nodes() for arg in node.args]
    for function in program.functions:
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
    """Each function in float64 and float32, on inputs rounded to ``dtype``, at its first, middle and last step."""
    with np.errstate(all="ignore"):
        modules = {kind: _functions(program, kind) for kind in ("float64", "float32")}
        runs = []
        for function in program.functions:
            for t in sorted({0, function.steps // 2, max(function.steps - 1, 0)}):
                arguments = [
                    np.array(t) if port.kind == "index" else program.samples[port.name].astype(dtype).astype(float)
                    for port in function.arguments
                ]
                expected, rough = (_rows_of(module, function, arguments) for module in modules.values())
                runs.append(Run(function, arguments, expected, list(map(_errors, expected, rough))))
    return runs


def _functions(program: Program, dtype: str) -> dict[str, Any]:
    """NumPy takes the many passes of a search too slowly, and cannot take statements."""
    searching = [f for f in program.functions if f.routine.has_statements or _searches(f)]
    plain = replace(program, functions=[function for function in program.functions if function not in searching])
    compiled = {function.routine.name: emulated(program, function.routine, dtype) for function in searching}
    return {**(numpy_functions(plain, dtype) if plain.functions else {}), **compiled}


def _searches(function: Function) -> bool:
    return any(node.op == "loop" and node.data.searches for node in function.routine.nodes)


def _rows_of(module: dict[str, Any], function: Function, arguments: list[Array]) -> list[Array]:
    """Each output, with one row for each sample."""
    results = module[function.routine.name](*(argument[()] for argument in arguments))
    parts = results if isinstance(results, tuple) else (results,)
    shapes = [out.shape for out in function.routine.outputs.values()]
    return [
        np.reshape(part, (math.prod(np.shape(part)[: np.ndim(part) - len(shape)]), math.prod(shape)))
        for part, shape in zip(parts, shapes)
    ]


def _errors(expected: Array, found: Array) -> Array:
    return np.where(np.isfinite(expected), np.nan_to_num(abs(expected - found), nan=np.inf, posinf=np.inf), 0)


def _finite_sizes(values: Array) -> Array:
    return np.where(np.isfinite(values), abs(values), 0)


def _outputs(program: Program, runs: list[Run]) -> Iterator[tuple[Array, Array]]:
    """The expected values and the errors of each output but a status, over all samples and steps."""
    for function in program.functions:
        own = [run for run in runs if run.function is function]
        for i, (name, output) in enumerate(function.routine.outputs.items()):
            if name != "status" and output.size:
                yield np.vstack([run.expected[i] for run in own]), np.vstack([run.errors[i] for run in own])


def relative_error(program: Program, runs: list[Run]) -> float:
    """The largest error of any entry of any output, as a share of that entry's largest size."""
    shares = []
    for expected, errors in _outputs(program, runs):
        if not np.isfinite(expected).any():
            continue
        sizes, worst = _finite_sizes(expected).max(axis=0), errors.max(axis=0)
        whole = max(sizes.max(), 1e-300)
        typical = np.quantile(np.minimum(errors.max(axis=1), whole) / whole, 0.8)
        if typical > WORST_ERROR and not program.exact_constants:
            raise InputError(
                f"float32 cannot hold this function's constants: its results are off by {typical:.0%}. Move the "
                "origin close to the features and rescale, or use dtype='float64'."
            )
        # An entry that is zero but for rounding has no size of its own.
        vanishes = sizes <= (0 if program.exact_constants else 1e-3 * worst)
        with np.errstate(over="ignore"):
            shares.append(float((worst / np.where(vanishes, whole, sizes)).max()))
    return max(shares, default=math.nan)


def _tolerances(expected: Array, errors: Array, dtype: str) -> Array:
    """For each sample and entry, so that no large number hides a fault in a small one."""
    sizes = _finite_sizes(expected)
    whole = sizes.max(initial=0)
    own = np.maximum(sizes, np.median(sizes, axis=0))
    # Where rounding leaves nothing of an entry at some sample, a small error at another may be luck.
    worst = _finite_sizes(errors).max(axis=0, initial=0)
    usual = np.where((errors > own / 2).any(axis=0), worst, np.median(errors, axis=0))
    noise = NOISE_ALLOWANCE[dtype] * np.maximum(errors, usual)
    if dtype == "float64":
        noise = np.where(np.isfinite(noise), noise, 1e-7 * whole)
    # Fused arithmetic may leave a residue where NumPy leaves exactly nothing.
    residue = np.where(own == 0, 100 * np.finfo(dtype).eps * whole, 0)
    return TEST_TOLERANCE[dtype] * own + noise + residue + np.finfo(dtype).tiny * 1e3


def _read_arrays(function: Function) -> list[int]:
    """The places of the array arguments that the function reads."""
    read = {node.data[0] for node in function.routine.nodes if node.op == "input"}
    return [i for i, port in enumerate(function.arguments) if port in read]


def _spoilt(run: Run, sample: int) -> list[Array]:
    """Arguments with one row for each array that is read, in which that array's first entry is NaN."""
    ports, arrays = run.function.arguments, _read_arrays(run.function)
    arguments = [a if p.kind == "index" else a[[sample] * len(arrays)] for a, p in zip(run.arguments, ports)]
    for row, i in enumerate(arrays):
        arguments[i].reshape(len(arrays), -1)[row, 0] = np.nan
    return arguments


def _case(function: Function, arguments: list[Array], expected: list[Array], tolerances: list[Array], row: int) -> Case:
    given = [a if port.kind == "index" else a[row] for a, port in zip(arguments, function.arguments)]
    return function, given, [part[row] for part in expected], [part[row] for part in tolerances]


def test_cases(program: Program, runs: list[Run], dtype: str) -> list[Case]:
    """Samples at each run's step, and at the first step a NaN in each argument."""
    cases: list[Case] = []
    module, spoilt = _functions(program, "float64"), set()
    for run in runs:
        function = run.function
        tolerances = [_tolerances(*parts, dtype) for parts in zip(run.expected, run.errors)]
        finite = sum(np.isfinite(part).sum(axis=1) for part in run.expected)
        measured = np.all([np.isfinite(part).all(axis=1) for part in tolerances], axis=0)
        usable = np.flatnonzero((finite == np.max(finite)) & (finite > 0) & measured)[:CASES_PER_STEP]
        cases += [_case(function, run.arguments, run.expected, tolerances, row) for row in usable]
        if len(usable) and id(function) not in spoilt and _read_arrays(function):
            spoilt.add(id(function))
            arguments = _spoilt(run, usable[0])
            expected = _rows_of(module, function, arguments)
            # Another path is taken, whose rounding is unknown.
            loose = [
                10 * t[measured].max(axis=0) + 10 * TEST_TOLERANCE[dtype] * _finite_sizes(e)
                for t, e in zip(tolerances, expected)
            ]
            cases += [_case(function, arguments, expected, loose, row) for row in range(len(expected[0]))]
    if not cases:
        raise InputError("The function is not finite at any sample point, so it can have no self-test; leave that out.")
    return cases
