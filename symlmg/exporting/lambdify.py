"""``lambdify``: any SymPy expression or matrix as a float function."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import sympy
from sympy.matrices.expressions.matexpr import MatrixElement

from symlmg.algebra.numeric.function_programs import describe_parameters, parameter_names
from symlmg.algebra.symbolic.parsing import check_namesakes, read_variables
from symlmg.codegen.batches import Runner
from symlmg.codegen.ir.from_matrices import fixed_shape, reads_computed
from symlmg.codegen.ir.from_sympy import Tracer, described
from symlmg.codegen.ir.program import Program
from symlmg.codegen.ir.routine import Routine
from symlmg.codegen.printers.python import OWN_NAMES, python_module
from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array, symbols_in
from symlmg.fields.base import elementwise
from symlmg.fields.symbols import require_numbers
from symlmg.formulas.evaluator import MatrixEvaluator, matrix_evaluator
from symlmg.inputs.points import read_points
from symlmg.inputs.reading import read_array
from symlmg.inputs.types import Numbers, Symbolic, Variables
from symlmg.lq.conditional_matrix import ConditionalMatrix

from .long_parts import long_parts, numeric_part, powers_of_counts
from .options import SAMPLES

TAKEN = (*OWN_NAMES[:2], "value", "out")


def _symbols_of(arg: Any) -> Array:
    return _entries(arg) if isinstance(arg, sympy.MatrixSymbol) else np.array(arg, dtype=object)


def _entries(expr: Any) -> Array:
    def entry(item: Any) -> Any:
        try:
            return sympy.sympify(item, strict=True)
        except sympy.SympifyError:
            raise InputError(f"expr holds {item!r}; give SymPy expressions in a rectangular array, not text.") from None

    def explicit(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [explicit(part) for part in item]
        if isinstance(item, ConditionalMatrix):
            return item.guarded
        if isinstance(item, sympy.MatrixExpr) and not isinstance(item, sympy.MatrixBase):
            rows, columns = fixed_shape(item)
            return [[MatrixElement(item, i, j) for j in range(columns)] for i in range(rows)]
        return item.as_expr() if isinstance(item, sympy.Poly) else item

    return elementwise(entry, np.array(explicit(expr), dtype=object))


def _side_by_side(value: Any, arg: Any) -> Any:
    """A list such as ``[array, 2]``, with one entry for each symbol. Arrays of one shape are rows, as in any list."""
    if not any(isinstance(part, np.ndarray) for part in value):
        return value
    parts = [read_array(part, f"The value of {arg}", allow="nan inf", copy=False) for part in value]
    if len({part.shape for part in parts}) == 1:
        return parts
    try:
        return np.stack(np.broadcast_arrays(*parts), axis=-1)
    except ValueError:
        raise InputError(f"The values of {arg} have the shapes {[p.shape for p in parts]}; make them equal.") from None


class NumericFunction:
    """Arguments broadcast against each other, and their batch axes come first in the result."""

    def __init__(self, args: Any, expr: Any) -> None:
        self.entries = _entries(expr)
        listed = np.iterable(args) or isinstance(args, sympy.MatrixBase)
        if isinstance(args, set | frozenset) and len(args) > 1:
            raise InputError("args is a set, which has no order; give a list.")
        self.args = list(args) if listed and not isinstance(args, str | sympy.MatrixSymbol) else [args]
        self.groups = list(map(_symbols_of, self.args))
        symbols = read_variables([symbol for group in self.groups for symbol in group.flat], "args")
        check_namesakes(symbols_in(self.entries), symbols)
        routine, parts = Routine("value"), long_parts(self.entries)
        self._symbols, self._powers = symbols, [] if parts else powers_of_counts(self.entries)
        self._parts = [numeric_part(part, symbols, NumericFunction) for part in parts]
        tracer = Tracer(dict(zip([*symbols, *parts], routine.array("row", (len(symbols) or 1) + len(parts)))))
        self._traced = Runner(routine.returns(out=tracer.array(self.entries)))

    def _runner(self, rows: Array) -> Array:
        found = self._traced(np.column_stack([rows, *(part(rows) for part in self._parts)]) if self._parts else rows)
        return self._past_overflow(rows, found) if self._powers and not np.isfinite(found).all() else found

    @cached_property
    def _traced_powers(self) -> Runner:
        routine = Routine("value")
        tracer = Tracer(dict(zip(self._symbols, routine.array("row", len(self._symbols)))))
        return Runner(routine.returns(out=tracer.array(np.array(self._powers))))

    def _past_overflow(self, rows: Array, found: Array) -> Array:
        """Over a long horizon, powers overflow where their ratio does not. SymPy's floats have no largest value."""
        flat = found.reshape(len(rows), -1).copy()
        is_huge: Array = np.any(abs(self._traced_powers(rows)) > 1e100, axis=1) & np.all(np.isfinite(rows), axis=1)
        for i, j in np.argwhere(is_huge[:, None] & ~np.isfinite(flat)):
            number = self.entries.flat[j].xreplace(dict(zip(self._symbols, map(sympy.Float, rows[i]))))
            flat[i, j] = number if number.is_Number else flat[i, j]
        return flat.reshape(found.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return NumericFunction, (self.args, self.entries)

    def __repr__(self) -> str:
        return f"<numeric function of ({', '.join(map(str, self.args))})>"

    def __call__(self, *values: Numbers) -> Array:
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
        if type(value) is float and not group.ndim:
            return np.array([value])
        if group.ndim == 1 and isinstance(value, list | tuple) and len(value) == group.size:
            value = _side_by_side(value, arg)
        array = read_array(value, f"The value of {arg}" if group.ndim else "An argument", allow="nan inf", copy=False)
        if array.dtype == object:
            require_numbers("A numeric function", array)
            array = FLOAT.array(array)
        if not group.ndim:
            return array[..., None]
        if array.shape[-group.ndim :] == group.shape:
            return array.reshape(*array.shape[: -group.ndim], group.size)
        if group.size != max(group.shape):
            raise InputError(f"The value of {arg} has shape {array.shape}; its last axes must be {group.shape}.")
        rows, shape = read_points(array, group.size, f"The value of {arg}")
        return rows.reshape(*shape, group.size)

    def _samples(self) -> list[Array]:
        """For each argument, values of either sign if its symbols allow, at which the result is finite if it can be."""
        rng, symbols = np.random.default_rng(0), [symbol for group in self.groups for symbol in group.flat]
        sizes = rng.uniform(0.1, 0.9, (16 * SAMPLES, len(symbols) or 1))
        sizes[1:SAMPLES:2] *= 4
        sizes[SAMPLES:] *= 10 ** rng.uniform(-3, 4, sizes[SAMPLES:].shape)
        rows = sizes * rng.choice([-1, 1], sizes.shape)
        rows[::4] = sizes[::4]
        for column, symbol in zip(rows.T, symbols):
            if symbol.is_nonnegative or symbol.is_nonpositive:
                column[:] = abs(column) if symbol.is_nonnegative else -abs(column)
        usable = abs(self._runner(rows).reshape(len(rows), self.entries.size)) < np.finfo(np.float32).max
        chosen = rows[np.argsort(-usable.sum(axis=1), kind="stable")[:SAMPLES]]
        parts = np.split(chosen, np.cumsum([group.size for group in self.groups], dtype=int), axis=1)
        return [part.reshape(SAMPLES, *group.shape) for part, group in zip(parts, self.groups)]

    def program(self) -> Program:
        if self._parts:
            raise InputError("The expression's work depends on a number of steps; give that a value with subs first.")
        routine = Routine("value")
        labels = [
            arg if np.ndim(group) == 0 or isinstance(arg, sympy.MatrixSymbol) else "x"
            for arg, group in zip(self.args, self.groups)
        ]
        known: dict[Any, Any] = {}
        # A matrix expression is shown once, in place of its first entry.
        parts = [entry.parent if reads_computed(entry) else entry for entry in self.entries.flat]
        parts = [part for part, before in zip(parts, [None, *parts]) if not (part.is_Matrix and part is before)]
        shown = [*map(described, parts[:9]), *["..."] * (len(parts) > 9)]
        heading = ["A SymPy expression:", "", f"    {', '.join(shown)}", "", *describe_parameters(labels, TAKEN)]
        program = Program(heading, exact_constants=True)
        for name, group, samples in zip(parameter_names(labels, TAKEN), self.groups, self._samples()):
            known.update(zip(group.flat, routine.array(name, *group.shape).flat))
            program.samples[name] = samples
        program.add(routine.returns(out=Tracer(known).array(self.entries)), "The expression's value.")
        return program

    @cached_property
    def source(self) -> str:
        """The same trace, printed as a module that needs only NumPy."""
        return python_module(self.program())


def lambdify(args: Variables | Sequence[Variables], expr: Symbolic | Numbers) -> NumericFunction | MatrixEvaluator:
    """A float function of ``args`` for ``expr``: an expression, a matrix or a nested list. It compiles once that pays.

    Each argument is a symbol, a list of symbols (its value has them on the last axis) or a ``MatrixSymbol``.
    Constants broadcast, integers do not overflow, and no symbol's name matters. Matrices of symbolic size take their
    sizes from each call's values, and a result in such matrices gives a dictionary of the formulas that it shows.

    >>> import sympy, symlmg as sl
    >>> a, b = sympy.symbols("a b")
    >>> sl.lambdify([a, b], [a**4, b, 2])([1, 100000], 3)
    array([[1.e+00, 3.e+00, 2.e+00],
           [1.e+20, 3.e+00, 2.e+00]])
    """
    return matrix_evaluator(args, expr) or NumericFunction(args, expr)
