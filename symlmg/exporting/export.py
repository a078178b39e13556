"""``export``: write code that needs neither symlmg nor SymPy."""

import os
import re
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from symlmg.algebra.factors.gates.single_precision import derived_for_float32
from symlmg.algebra.gausspoly import GaussPoly
from symlmg.algebra.numeric.function_programs import function_program
from symlmg.algebra.numeric.guards import restrict
from symlmg.algebra.numeric.lambdified import Lambdified, read_parameters
from symlmg.algebra.numeric.pruning import prune
from symlmg.codegen.ir.most_work import most_operations
from symlmg.codegen.ir.program import Program
from symlmg.codegen.printers import c, c_selftest
from symlmg.codegen.printers.escaping import STANDARD_FILES, identifier, is_reserved
from symlmg.codegen.printers.python import python_module
from symlmg.errors import InputError
from symlmg.estimation.belief import Belief
from symlmg.estimation.feedback import OutputFeedback
from symlmg.estimation.gating import read_gate
from symlmg.estimation.nonlinear_belief import NonlinearBelief
from symlmg.fields import symbols_in
from symlmg.formulas.evaluator import MatrixEvaluator
from symlmg.formulas.matrix_values import Bindable
from symlmg.formulas.riccati_steps import RiccatiFormula
from symlmg.games.policy.tilted import GamePolicy
from symlmg.games.solution import GameSolution
from symlmg.inputs.reading import read_count, read_flag
from symlmg.inputs.types import Limits, Numbers, Symbolic, Variables
from symlmg.lq.regulators.lq_solution import LQSolution
from symlmg.models.linear import LinearSystem
from symlmg.models.nonlinear import NonlinearSystem
from symlmg.models.other_symbols import sorted_symbols
from symlmg.models.policies import GaussianPolicy
from symlmg.models.protocols import HasController, HasPolicy
from symlmg.models.records import Record
from symlmg.planning.receding.controller import RecedingController

from . import (
    filter_programs as filters,
    game_programs as games,
    linear_programs as linear,
    measurement,
    nonlinear_filter_programs as nonlinear_filters,
    receding_checks,
)
from .condition_guards import conditions_of
from .formula_programs import formula_program
from .lambdify import NumericFunction
from .options import Options
from .receding_program import Receding


def _function_program(function: GaussPoly, options: Options) -> Program:
    return function_program(
        function.recipe, options.parameters, multiplies_out=options.plain_numpy, dtype=options.dtype
    )


def _feedback_program(controller: OutputFeedback, options: Options) -> Program:
    programs = nonlinear_filters if controller.has_belief else filters
    return programs.feedback_program(controller, options)


ITERATIONS = 30
CONTROLLERS = (GamePolicy, LQSolution, GaussianPolicy, OutputFeedback)
PROGRAMS: dict[type, Any] = {
    GaussPoly: _function_program,
    GameSolution: games.solution_program,
    GamePolicy: games.mode_program,
    LQSolution: linear.regulator_program,
    GaussianPolicy: linear.policy_program,
    OutputFeedback: _feedback_program,
    NonlinearSystem: nonlinear_filters.filter_program,
    LinearSystem: filters.filter_program,
    RiccatiFormula: linear.riccati_program,
}


@dataclass(frozen=True, eq=False, repr=False)
class Export(Record):
    """What ``export`` wrote.

    Attributes
    ----------
    files : the paths
    table_bytes : the size of the constant tables
    operations : for each function, the most arithmetic operations and function calls that one call makes
    error : for float32, the largest error of any entry on sample points, as a share of that entry's largest size;
        NaN if no result is finite at any of them
    error_bound : with a ``tolerance``, the proven bound on the change in value
    """

    files: tuple[Path, ...]
    table_bytes: int
    operations: dict[str, int]
    error: float | None = None
    error_bound: float | None = None


def export(
    obj: Symbolic | Numbers | Record | Lambdified | NumericFunction | MatrixEvaluator | RecedingController,
    path: str | os.PathLike[str],
    *,
    name: str | None = None,
    dtype: DTypeLike = "float64",
    backend: Literal["c", "numpy", "jax"] | None = None,
    parameters: Variables | None = None,
    limits: Limits | None = None,
    safe: Numbers | None = None,
    iterations: int | None = None,
    starts: int | None = None,
    tolerance: float | None = None,
    bounds: Numbers | None = None,
    self_test: bool = False,
) -> Export:
    """Write ``obj`` as C (``path`` ends in .c; a header goes beside it) or as Python (.py).

    Parameters
    ----------
    obj : a ``GaussPoly``, a solution, a policy, an ``OutputFeedback``, a system with sensors (for its Kalman filter),
        an ``mpc``, matrix formulas of known size, a SymPy expression or matrix, or what a ``lambdify`` returned
    path : the file to write; its folder is made if need be
    name : the prefix of the C functions; by default the file's name
    dtype : "float64" or "float32"
    backend : for Python, "numpy" (the default) or "jax"
    parameters : the order of the free symbols, which become the last arguments; by default by name
    limits : ``(lower, upper)`` for a controller, in place of any that it has
    safe : a controller's output when it has no answer, as when an input is not finite; by default the control
        nearest to zero
    iterations, starts : for a game's policy, the bounds on its search; ``iterations`` also for ``mpc``
    tolerance, bounds : ``prune`` a ``GaussPoly`` first
    self_test : also write a C program that compares the code with reference values

    An option that does not apply to ``obj`` or to the target is refused.

    Returns
    -------
    An ``Export``, with the ``files`` written and the size of the code.

    Examples
    --------
    >>> import tempfile, symlmg as sl
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     written = sl.export(sl.gaussian([0, 0], cov=1), f"{folder}/bump.c")
    >>> [file.name for file in written.files]
    ['bump.c', 'bump.h']
    """
    path, dtype = _read_target(path, backend, read_flag(self_test, "self_test")), _read_dtype(dtype)
    name = _read_name(name, path)
    original = obj
    obj, parameters = _exportable(obj, parameters)
    given = {"limits": limits, "safe": safe, "iterations": iterations, "starts": starts}
    if isinstance(obj, RecedingController):
        _check_receding(path, {"starts": starts, "tolerance": tolerance, "bounds": bounds})
        return _export_receding(Receding.of(obj, dtype, parameters, given), obj.start, path, name, self_test)
    _check_applicable(obj, {option for option, value in given.items() if value is not None})
    if tolerance is None and bounds is not None:
        raise InputError("bounds say where a tolerance holds; give a tolerance too, or give limits for a controller.")
    options = Options(
        dtype=dtype,
        limits=limits,
        safe=safe,
        iterations=ITERATIONS if iterations is None else read_count(iterations, "iterations", least=2, most=10_000),
        starts=None if starts is None else read_count(starts, "starts", least=1, most=10_000),
        plain_numpy=path.suffix == ".py" and backend != "jax" and dtype == "float64",
        differentiable=backend == "jax",
    )
    is_derived_anew = dtype == "float32" and isinstance(obj, GaussPoly | GameSolution) and not symbols_in(obj)
    with derived_for_float32(obj) if is_derived_anew else nullcontext(obj) as obj:
        obj, bound = (obj, None) if tolerance is None else prune(obj, tolerance, bounds=bounds)
        program = _program(obj, original, parameters, options)
    if dtype == "float32":
        measurement.check_constants(program)
    runs = measurement.run_samples(program, dtype) if dtype == "float32" or self_test else []
    error = measurement.relative_error(program, runs) if dtype == "float32" else None
    if path.suffix == ".py":
        texts = {path: python_module(program, backend=backend or "numpy", dtype=dtype)}
    else:
        texts = _c_files(program, path, name, dtype, measurement.test_cases(program, runs, dtype) if self_test else [])
    _write_together(texts)
    operations = {function.routine.name: function.routine.operations() for function in program.functions}
    return Export(tuple(texts), _table_bytes(program, dtype), operations, error, bound)


def _c_files(program: Program, path: Path, name: str, dtype: str, cases: list[c_selftest.Case]) -> dict[Path, str]:
    header = path.with_suffix(".h")
    texts = {path: c.source(program, name, dtype, header.name), header: c.header(program, name, dtype)}
    if cases:
        test = c_selftest.self_test(cases, name, dtype, header.name, has_state=bool(program.state))
        texts[path.with_stem(path.stem + "_test")] = test
    return texts


def _check_receding(path: Path, others: dict[str, Any]) -> None:
    if path.suffix != ".c":
        raise InputError("obj is from mpc, which is written only as C; give a path that ends in .c.")
    if unused := [option for option, value in others.items() if value is not None]:
        raise InputError(f"obj is from mpc; leave out {' and '.join(unused)}.")


def _export_receding(made: Receding, start: Any, path: Path, name: str, self_test: bool) -> Export:
    program, dtype = made.program, made.dtype
    if dtype == "float32":
        measurement.check_constants(program)
    loops = receding_checks.closed_loops(made, start) if dtype == "float32" or self_test else []
    error = receding_checks.relative_error(loops) if dtype == "float32" else None
    texts = _c_files(program, path, name, dtype, receding_checks.test_cases(made, loops) if self_test else [])
    _write_together(texts)
    longest = max(made.problem.steps + 1, made.problem.model.m)
    operations = {function.routine.name: most_operations(function.routine, longest) for function in program.functions}
    return Export(tuple(texts), _table_bytes(program, dtype), operations, error)


def _table_bytes(program: Program, dtype: str) -> int:
    tables = [table.values for table in program.used_tables().values()]
    return sum(table.size * np.dtype("int32" if table.dtype.kind == "i" else dtype).itemsize for table in tables)


def _read_target(path: Any, backend: str | None, self_test: bool) -> Path:
    try:
        path = Path(path).expanduser()
    except TypeError:
        raise InputError(f"path is {path!r}; give a file name that ends in .c or .py.") from None
    if backend not in {".py": (None, "numpy", "jax"), ".c": (None, "c")}.get(path.suffix, ()):
        raise InputError(
            f"path is {str(path)!r} and backend {backend!r}; give a .c file, or a .py file with 'numpy' or 'jax'."
        )
    if path.suffix == ".c" and not re.fullmatch(r"[\w .+-]+", path.name):
        raise InputError(f"path has the name {path.name!r}, which #include cannot spell; use letters and digits.")
    if path.name.lower() in STANDARD_FILES:
        raise InputError(f"path has the name {path.name!r}, which would hide the standard {path.stem}; choose another.")
    if self_test and path.suffix != ".c":
        raise InputError("self_test is for C; give a path that ends in .c.")
    return path


def _read_dtype(dtype: Any) -> str:
    """Not "float", which is double precision to NumPy and single to C."""
    for name, precision in (("float64", "double"), ("float32", "single")):
        if isinstance(dtype, str | type | np.dtype) and dtype in (name, precision, getattr(np, name)):
            return name
    raise InputError(f"dtype is {dtype!r}; give 'float64' or 'float32'.")


def _read_name(name: Any, path: Path) -> str:
    """The prefix of the C functions."""
    if name is None:
        stem = identifier(path.stem)
        return f"p{stem}" if is_reserved(f"{stem}_value") else stem
    if path.suffix != ".c":
        raise InputError("name is the prefix of C functions, and a Python module has none; leave it out.")
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,59}", name):
        raise InputError(f"name is {name!r}; give a letter followed by ASCII letters, digits and underscores.")
    if is_reserved(f"{name}_value"):
        raise InputError(f"name is {name!r}, and {name}_value belongs to the system's headers; choose another.")
    return name


def _exportable(obj: Any, parameters: Any) -> tuple[Any, Any]:
    """What stands for ``obj`` in code, and the order of its parameters if that is known."""
    if isinstance(obj, Lambdified):
        return GaussPoly(obj.recipe), obj.parameters if parameters is None else parameters
    if isinstance(obj, NumericFunction) and parameters is not None:
        return NumericFunction(parameters, obj.entries), None
    if isinstance(obj, Bindable):
        return obj, parameters
    if isinstance(obj, MatrixEvaluator):
        return obj.expr, obj.args if parameters is None else parameters
    if isinstance(obj, Belief | NonlinearBelief):
        return obj.system, parameters
    if not isinstance(obj, tuple(PROGRAMS)):
        if isinstance(obj, HasController) and isinstance(obj.controller, CONTROLLERS):
            return obj.controller, parameters
        if isinstance(obj, HasPolicy) and isinstance(obj.policy, CONTROLLERS):
            return obj.policy, parameters
    return obj, parameters


def _check_applicable(obj: Any, given: set[str]) -> None:
    if not isinstance(obj, CONTROLLERS) and (unused := given & {"limits", "safe"}):
        verb = "apply" if "limits" in unused else "applies"
        raise InputError(f"{' and '.join(sorted(unused))} {verb} to controllers; export the solution's policy.")
    policy = obj.policy if isinstance(obj, OutputFeedback) else obj
    if not isinstance(policy, GamePolicy) and (unused := given & {"iterations", "starts"}):
        raise InputError(
            f"Only a game's policy has a search to bound, and obj is a {type(obj).__name__}; leave out "
            f"{' and '.join(sorted(unused))}."
        )


def _program(obj: Any, original: Any, parameters: Any, options: Options) -> Program:
    """``obj`` stands for the ``original``, whose conditions hold for it too."""
    if isinstance(obj, NumericFunction):
        return obj.program()
    if isinstance(original, Belief | NonlinearBelief | OutputFeedback):
        options = replace(options, gate=read_gate(original.gate))
    if isinstance(obj, Bindable):
        return formula_program(obj, parameters)
    for kind, build in PROGRAMS.items():
        if isinstance(obj, kind):
            symbols = symbols_in(obj)
            parameters = read_parameters(sorted_symbols(symbols) if parameters is None else parameters, symbols)
            conditions = conditions_of([obj, original], parameters) if symbols else ()
            program = build(obj, replace(options, parameters=parameters, conditions=conditions))
            if conditions:
                restrict(program, conditions, parameters, options.dtype)
            return program
    if isinstance(obj, Record) or (callable(obj) and not isinstance(obj, Symbolic)):
        raise InputError(
            f"obj is a {type(obj).__name__}, which has no formula to export; give a closed form or an expression."
        )
    return NumericFunction(sorted_symbols(symbols_in(obj)) if parameters is None else parameters, obj).program()


def _write_together(texts: dict[Path, str]) -> None:
    """Either all files are replaced, or none is."""
    folder = next(iter(texts)).parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            earlier = {path: path.read_bytes() for path in texts if path.exists()}
            for path, text in texts.items():
                Path(scratch, path.name).write_text(text, encoding="utf-8", newline="\n")
            replaced = []
            try:
                for path in texts:
                    replaced.append(Path(scratch, path.name).replace(path))
            except BaseException:
                for path in replaced:
                    if path in earlier:
                        path.write_bytes(earlier[path])
                    else:
                        path.unlink()
                raise
    except OSError as error:
        raise InputError(f"path cannot be written ({error}); choose another.") from error
