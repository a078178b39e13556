"""Code for the formulas of a result in whole matrices, once their sizes are numbers."""

import re
from typing import Any

import numpy as np

from symlmg.algebra.numeric.function_programs import describe_parameters, parameter_names
from symlmg.codegen.ir.from_matrices import fixed_shape
from symlmg.codegen.ir.from_sympy import Tracer, described
from symlmg.codegen.ir.program import Program
from symlmg.codegen.ir.routine import Routine
from symlmg.errors import InputError
from symlmg.fields import Array, symbols_in
from symlmg.fields.linalg import eliminate
from symlmg.fields.symbols import names_of
from symlmg.fields.trace import TRACE, less
from symlmg.formulas.matrix_models import MatrixPolicy, MatrixSystem
from symlmg.formulas.matrix_values import Bindable
from symlmg.formulas.requirements import IsDefinite
from symlmg.models.other_symbols import sorted_symbols

from .options import SAMPLES, normal_samples


def _samples(symbol: Any, seed: int) -> Array:
    """Square matrices are definite and stable, which suits every part that one can play."""
    if not symbol.is_Matrix:
        return np.random.default_rng(seed).uniform(2, 3, SAMPLES) * (-1 if symbol.is_nonpositive else 1)
    rows, columns = fixed_shape(symbol)
    sample = normal_samples(rows, columns, seed=seed) / (4 * np.sqrt(rows * columns))
    return sample @ sample.mT + np.eye(rows) / 2 if rows == columns else sample


def formula_program(result: Bindable, parameters: Any) -> Program:
    """One function that gives each formula shown. They are NaN where a matrix that must be definite is not."""
    if isinstance(result, MatrixSystem | MatrixPolicy):
        raise InputError(
            "obj is a model in whole matrices; give them values with subs, or export a result made from it."
        )
    formulas = result.formulas()
    symbols = symbols_in(*formulas.values())
    parameters = list(sorted_symbols(symbols) if parameters is None else parameters)
    named = {str(symbol): symbol for symbol in symbols}
    parameters = [named.get(str(parameter), parameter) for parameter in parameters]
    if set(parameters) != symbols or len(parameters) != len(symbols) or not formulas:
        raise InputError(f"parameters is {parameters}; list each of {names_of(symbols)} once.")
    names, routine, known = parameter_names(parameters), Routine("value"), dict[Any, Any]()
    for name, symbol in zip(names, parameters):
        array = routine.array(name, *(fixed_shape(symbol) if symbol.is_Matrix else ()))
        known.update(zip(symbol.as_explicit() if symbol.is_Matrix else [symbol], array.flat))
    tracer, is_met = Tracer(known), True
    for condition in result.conditions:
        if isinstance(condition, IsDefinite) and condition.free_symbols <= symbols:
            matrix = tracer.matrix(condition.args[0])
            for pivot in eliminate(matrix, matrix[:, :0])[0]:
                is_met &= less(0, pivot)
    labels = [re.sub(r"\[t?\]|\[0\]", "", label) for label in formulas]
    labels = parameter_names([*names, *(f"new_{label}" if label in names else label for label in labels)])[len(names) :]
    outputs = {
        label: TRACE.where(is_met, tracer.matrix(expr) if expr.is_Matrix else tracer.array(expr), np.nan)
        for label, expr in zip(labels, formulas.values())
    }
    heading = [
        "Matrix formulas:",
        "",
        *(f"    {label} = {described(e)}" for label, e in zip(labels, formulas.values())),
    ]
    stated = [f"Conditions: {'; '.join(map(described, result.conditions))}."] if result.conditions else []
    program = Program([*heading, "", *describe_parameters(parameters), *stated], exact_constants=True)
    program.samples.update({name: _samples(symbol, i) for i, (name, symbol) in enumerate(zip(names, parameters))})
    program.add(routine.returns(**outputs), "The formulas' values.")
    return program
