"""``lambdify``: any SymPy expression or matrix as a float function."""

from functools import cached_property
from typing import Any

import numpy as np
import sympy

from ..algebra.evaluation import read_points
from ..algebra.parsing import check_namesakes, read_variables
from ..algebra.programs import describe_parameters, parameter_names
from ..codegen.batches import Runner
from ..codegen.expressions import Tracer
from ..codegen.program import Program
from ..codegen.python import OWN_NAMES, python_module
from ..codegen.routine import Routine
from ..errors import InputError
from ..fields import FLOAT, Array, symbols_in
from ..fields.base import elementwise
from ..fields.choice import require_numbers
from ..fields.reading import read_array

TAKEN = (*OWN_NAMES[:2], "value", "out")


def _entries(expr: Any) -> Array:
    def entry(item: Any) -> Any:
        try:
            return sympy.sympify(item, strict=True)
        except sympy.SympifyError:
            raise InputError(f"expr holds {item!r}; give SymPy expressions in a rectangular array, not text.") from None

    def explicit(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [explicit(part) for part in item]
        if isinstance(item, sympy.MatrixExpr):
            return item.as_explicit()
        return item.as_expr() if isinstance(item, sympy.Poly) else item

    return elementwise(entry, np.array(explicit(expr), dtype=object))


class NumericFunction:
    """Arguments broadcast against each other, and their batch axes come first in the result."""

    def __init__(self, args: Any, expr: Any) -> None:
        self.entries = _entries(expr)
        listed = np.iterable(args) or isinstance(args, sympy.MatrixBase)
        if isinstance(args, set | frozenset) and len(args) > 1:
            raise InputError("args is a set, which has no order; give a list.")
        self.args = list(args) if listed and not isinstance(args, str | sympy.MatrixSymbol) else [args]
        self.groups = [
            np.array(arg.as_explicit() if isinstance(arg, sympy.MatrixSymbol) else arg, dtype=object)
            for arg in self.args
        ]
        symbols = read_variables([symbol for group in self.groups for symbol in group.flat], "args")
        check_namesakes(symbols_in(self.entries), symbols)
        routine = Routine("value")
        tracer = Tracer(dict(zip(symbols, routine.array("row", len(symbols) or 1))))
        self._runner = Runner(routine.returns(out=tracer.array(self.entries)))

    def __reduce__(self) -> tuple[Any, ...]:
        return NumericFunction, (self.args, self.entries)

    def __repr__(self) -> str:
        return f"<numeric function of ({', '.join(map(str, self.args))})>"

    def __call__(self, *values: Any) -> Any:
        if len(values) != len(self.groups):
            raise InputError(f"{len(values)} values were given; give one for each of {self.args}.")
        arrays = [self._read(value, arg, group) for value, arg, group in zip(values, self.args, self.groups)]
        try:
            batch = np.broadcast_shapes(*(array.shape[:-1] for array in arrays))
        except ValueError:
            raise InputError(f"The values' batch shapes {[a.shape[:-1] for a in arrays]} do not broadcast.") from None
        rows, start = np.zeros((*batch, sum(group.size for group in self.groups) or 1)), 0
        for array in arrays:
            rows[..., start : start + array.shape[-1]], start = array, start + array.shape[-1]
        return self._runner(rows.reshape(-1, rows.shape[-1])).reshape(batch + self.entries.shape)[()]

    @staticmethod
    def _read(value: Any, arg: Any, group: Array) -> Array:
        """Floats whose last axis runs over the argument's symbols."""
        if group.ndim == 1 and isinstance(value, list | tuple) and any(isinstance(part, np.ndarray) for part in value):
            value = np.stack(np.broadcast_arrays(*value), axis=-1)
        if type(value) is float and not group.ndim:
            return np.array([value])
        array = read_array(value, "An argument", allow="nan inf", copy=False)
        if array.dtype == object:
            require_numbers("A numeric function", array)
        if not group.ndim:
            return array[..., None]
        if array.shape[-group.ndim :] == group.shape:
            return array.reshape(*array.shape[: -group.ndim], -1)
        rows, shape = read_points(FLOAT.array(array), group.size, f"The value of {arg}")
        return rows.reshape(*shape, -1)

    def program(self) -> Program:
        routine = Routine("value")
        labels = [
            arg if np.ndim(group) == 0 or isinstance(arg, sympy.MatrixSymbol) else "x"
            for arg, group in zip(self.args, self.groups)
        ]
        known: dict[Any, Any] = {}
        rng = np.random.default_rng(0)
        shown = [str(entry) if sympy.count_ops(entry) < 200 else "(a long formula)" for entry in self.entries.flat[:9]]
        if self.entries.size > len(shown):
            shown.append("...")
        heading = ["A SymPy expression:", "", f"    {', '.join(shown)}", "", *describe_parameters(labels, TAKEN)]
        program = Program(heading, exact_constants=True)
        for name, group in zip(parameter_names(labels, TAKEN), self.groups):
            known.update(zip(group.flat, routine.array(name, *group.shape).flat))
            program.samples[name] = rng.uniform(0.1, 0.9, (32, *group.shape))
        program.add(routine.returns(out=Tracer(known).array(self.entries)), "The expression's value.")
        return program

    @cached_property
    def source(self) -> str:
        """The same trace, printed as a module that needs only NumPy."""
        return python_module(self.program())


def lambdify(args: Any, expr: Any) -> NumericFunction:
    """A float function of ``args`` for an expression, a matrix or a nested list. It compiles itself once that pays.

    Each argument is a symbol, a list of symbols (its value has them on the last axis) or a ``MatrixSymbol``.
    Constants broadcast, integers do not overflow, and no symbol's name matters.

    >>> import sympy, symlmg as sl
    >>> a, b = sympy.symbols("a b")
    >>> sl.lambdify([a, b], [a**4, b, 2])([1, 100000], 3)
    array([[1.e+00, 3.e+00, 2.e+00],
           [1.e+20, 3.e+00, 2.e+00]])
    """
    return NumericFunction(args, expr)
