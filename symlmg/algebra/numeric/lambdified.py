"""A function with its parameters as arguments, compiled on request."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, cast

import numpy as np

from symlmg.algebra.recipes import Recipe, from_lineage
from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array
from symlmg.fields.symbols import names_of
from symlmg.inputs.points import read_points
from symlmg.inputs.reading import read_array
from symlmg.inputs.substitution import read_values
from symlmg.inputs.types import Key, Numbers

from .careful import FactorEvaluator, Rechecked, evaluator_of
from .evaluation import Evaluator, Orders, split


def read_parameters(parameters: Any, symbols: frozenset[Any]) -> tuple[Any, ...]:
    """An ordering of symbols that covers ``symbols``. A namesake of one of them stands for it."""
    if isinstance(parameters, tuple | list) and not parameters:
        listed: tuple[Any, ...] = ()
    else:
        from symlmg.algebra.symbolic.parsing import read_variables

        given = read_variables(parameters, "parameters")
        listed = tuple(p if p in symbols else _namesake(p, symbols.difference(given), given) for p in given)
    if missing := symbols.difference(listed):
        raise InputError(f"parameters leaves out {names_of(missing)}; list every free symbol, or use subs first.")
    return listed


def _namesake(parameter: Any, unlisted: frozenset[Any], given: tuple[Any, ...]) -> Any:
    """The symbol that a listed one stands for. A ``Dummy`` is only ever itself."""
    found = [s for s in unlisted if str(s) == str(parameter) and not (s.is_Dummy or parameter.is_Dummy)]
    if len(found) > 1 or (found and sum(str(other) == str(parameter) for other in given) > 1):
        raise InputError(f"Different symbols are all named {parameter}; list the function's own free_symbols.")
    return found[0] if found else parameter


class Lambdified:
    """``g(points, *values)``, with one value for each parameter. Arrays of values broadcast with the points."""

    def __init__(self, recipe: Recipe, parameters: Key | Sequence[Key]) -> None:
        self.recipe = recipe
        self.parameters = read_parameters(parameters, recipe.free_symbols)
        for spare in set(self.parameters) - recipe.free_symbols:
            from symlmg.algebra.symbolic.naming import meaning

            if isinstance(meaning(recipe, spare), int):
                raise InputError(f"parameters holds {spare}, a coordinate, which comes with the points; leave it out.")
        self._evaluator = lru_cache(maxsize=2)(self._bind)

    def __reduce__(self) -> tuple[Any, ...]:
        return from_lineage, (Lambdified, self.recipe.lineage(), self.parameters)

    def __repr__(self) -> str:
        return f"<compiled function of ({', '.join(['points', *map(str, self.parameters)])})>"

    def __call__(self, points: Numbers, *values: Numbers) -> Array:
        if len(values) == len(self.parameters) and all(isinstance(value, float | int) for value in values):
            return self._evaluator(cast("tuple[float, ...]", values)).value(points)
        return self._evaluate(points, values, (0,))

    def gradient(self, points: Numbers, *values: Numbers) -> Array:
        return self._evaluate(points, values, (1,))

    def hessian(self, points: Numbers, *values: Numbers) -> Array:
        return self._evaluate(points, values, (2,))

    @cached_property
    def source(self) -> str:
        """The same trace, printed as a module that needs only NumPy. It gives NaN where a condition fails."""
        from symlmg.codegen.printers.python import python_module

        from .function_programs import function_program

        program = function_program(self.recipe, self.parameters)
        if used := [parameter for parameter in self.parameters if parameter in self.recipe.free_symbols]:
            from .guards import restrict, with_signs

            if conditions := with_signs(self.recipe.conditions, used):
                restrict(program, conditions, self.parameters, "float64")
        return python_module(program)

    def _bind(self, values: tuple[float, ...]) -> Evaluator | FactorEvaluator | Rechecked:
        given = {p: FLOAT.element(value) for p, value in zip(self.parameters, values) if p in self.recipe.free_symbols}
        bound = self.recipe.subs(read_values(given, self.recipe.free_symbols))
        return evaluator_of(bound, eager=True)

    def _evaluate(self, points: Numbers, values: tuple[Numbers, ...], orders: Orders) -> Array:
        if len(values) != len(self.parameters):
            raise InputError(f"{len(values)} values follow the points; give one for each of {list(self.parameters)}.")
        arrays = [FLOAT.array(read_array(v, f"The value of {p}")) for p, v in zip(self.parameters, values)]
        if not any(array.ndim for array in arrays):
            return self._evaluator(tuple(map(float, arrays))).derivatives(points, orders)[0]
        dim = self.recipe.dim
        rows, shape = read_points(points, dim)
        try:
            which, *arrays = np.broadcast_arrays(np.arange(len(rows)).reshape(shape), *arrays)
        except ValueError:
            raise InputError(f"The values do not broadcast with the batch of points, whose shape is {shape}.") from None
        settings, labels = np.unique(np.stack([a.ravel() for a in arrays], axis=1), axis=0, return_inverse=True)
        out = np.empty((which.size, dim ** orders[0]))
        groups = np.split(np.argsort(labels.ravel(), kind="stable"), np.bincount(labels.ravel()).cumsum())
        for setting, group in zip(settings, groups):
            found = self._evaluator(tuple(setting)).derivatives(rows[which.flat[group]], orders)[0]
            out[group] = found.reshape(len(group), -1)
        return split(out, which.shape, dim, orders)[0]
