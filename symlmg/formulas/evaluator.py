"""Matrix formulas as float functions, which take their sizes from the values that they are given."""

from collections.abc import Callable
from functools import cached_property, reduce
from typing import Any

import numpy as np
import sympy
from sympy.matrices.expressions.matexpr import MatrixElement

from symlmg.codegen.batches import Runner
from symlmg.codegen.ir.from_sympy import Tracer
from symlmg.codegen.ir.routine import Routine
from symlmg.errors import IllPosedError, InputError
from symlmg.fields import Array
from symlmg.fields.symbols import names_of
from symlmg.inputs.any_size import is_unsized
from symlmg.inputs.reading import read_floats
from symlmg.inputs.types import MaybeOther, Numbers

from .arithmetic import is_explicit, parts_of, split, symbols_of
from .declarations import declared
from .matrix_equations import LyapunovSum
from .matrix_function import MatrixGaussPoly
from .matrix_values import Bindable, NoFormulaError
from .requirements import REQUIREMENTS, Requirement, Requirements

READ_OFF = (sympy.Trace, sympy.Determinant, MatrixElement)


def matrix_evaluator(args: Any, expr: Any) -> "MatrixEvaluator | None":
    """None, if every matrix can be written out in entries."""
    args = list(args) if isinstance(args, list | tuple) else [args]
    if isinstance(expr, Bindable):
        formulas = expr.formulas()
        is_function = isinstance(expr, MatrixGaussPoly)
        return MatrixEvaluator(args, formulas["value"] if is_function else formulas, expr.conditions)
    outputs = expr if isinstance(expr, list | tuple) else [expr]
    is_implicit = any(isinstance(arg, sympy.MatrixSymbol) for arg in args) and any(
        isinstance(part, LyapunovSum) for part in parts_of(*(e for e in outputs if isinstance(e, sympy.Basic)))
    )
    return MatrixEvaluator(args, expr) if is_implicit or any(map(is_unsized, args)) else None


def _is_of_determinant(expr: Any) -> bool:
    return isinstance(expr, sympy.log | sympy.Pow) and isinstance(expr.args[0], sympy.Determinant)


class _Values:
    """The value of each part for one call. Matrices are stacks, and scalars broadcast against their leading axes."""

    def __init__(self, known: dict[Any, Any], scalar: Callable[[Any], Any]) -> None:
        self.known, self.scalar = known, scalar

    def __call__(self, expr: Any) -> Any:
        if expr not in self.known:
            self.known[expr] = self._matrix(expr) if expr.is_Matrix else self._number(expr)
        return self.known[expr]

    def _size(self, size: Any) -> int:
        return int(self(sympy.S(size)))

    def _number(self, expr: Any) -> Any:
        if isinstance(expr, sympy.Trace):
            return np.trace(self(expr.arg), axis1=-2, axis2=-1)
        if isinstance(expr, sympy.Determinant):
            return np.linalg.det(self(expr.arg))
        if isinstance(expr, MatrixElement):
            return self(expr.parent)[..., self._size(expr.i), self._size(expr.j)]
        # A determinant of many rows leaves the range of floats long before its root or its logarithm does.
        if _is_of_determinant(expr):
            sign, size = np.linalg.slogdet(self(expr.args[0].arg))
            if isinstance(expr, sympy.log):
                return np.log(sign) + size
            return sign ** self(expr.exp) * np.exp(size * self(expr.exp))
        if expr.is_Rational or expr.is_Float:
            return float(expr)
        parts, runner = self.scalar(expr)
        rows = np.stack(np.broadcast_arrays(*map(self, parts), 0.0), axis=-1)
        return runner(rows.reshape(-1, rows.shape[-1])).reshape(rows.shape[:-1])

    def _matrix(self, expr: Any) -> Array:
        if isinstance(expr, sympy.MatAdd):
            return reduce(np.add, map(self, expr.args))
        if isinstance(expr, sympy.MatMul):
            scalar, factors = split(expr)
            product = reduce(lambda right, left: left @ right, map(self, reversed(factors)))
            return product * np.asarray(self(scalar))[..., None, None]
        if isinstance(expr, sympy.MatPow) and np.ndim(exponent := self(expr.exp)) == 0 and exponent % 1 == 0:
            try:
                return np.linalg.matrix_power(self(expr.base), int(exponent))
            except np.linalg.LinAlgError:
                raise IllPosedError(f"These values make {expr.base} singular, and the formula inverts it.") from None
        if isinstance(expr, sympy.Transpose | sympy.Adjoint):
            return self(expr.arg).mT
        if isinstance(expr, LyapunovSum):
            A, Q, discount = map(self, expr.args)
            return np.vectorize(expr.solver, signature="(n,n),(n,n)->(n,n)")(A * np.sqrt(discount)[..., None, None], Q)
        shape = tuple(map(self._size, expr.shape))
        if isinstance(expr, sympy.DiagMatrix | sympy.DiagonalMatrix):
            return self(expr.args[0]) * np.eye(shape[0], shape[1])
        if isinstance(expr, sympy.Identity | sympy.ZeroMatrix | sympy.OneMatrix):
            return np.eye(shape[0]) if expr.is_Identity else np.full(shape, float(isinstance(expr, sympy.OneMatrix)))
        if is_explicit(expr):
            entries = np.stack(np.broadcast_arrays(*map(self, expr)), axis=-1)
            return entries.reshape(entries.shape[:-1] + shape)
        raise InputError(f"expr contains {expr}, which needs fixed sizes; give the sizes values with subs.")


class MatrixEvaluator:
    """Leading axes of the values are batches, and broadcast. A column may be given flat."""

    def __init__(self, args: list[Any], expr: Any, conditions: Requirements = ()) -> None:
        self.args, self.expr, self.conditions = args, expr, conditions
        if strays := [arg for arg in args if not isinstance(arg, sympy.Symbol | sympy.MatrixSymbol)]:
            raise InputError(f"args holds {strays[0]!r}; with matrices of any size, list symbols and MatrixSymbols.")
        if len(set(args)) < len(args):
            raise InputError(f"args is {args}, with a symbol repeated; list each once.")
        sizes = {size for arg in args if arg.is_Matrix for size in arg.shape}
        if missing := symbols_of(*self._outputs) - {*args, *sizes}:
            raise InputError(f"expr contains the unknown symbol {names_of(missing)}; list it in args.")
        self._checked = [c for c in conditions if symbols_of(c) <= {*args, *sizes} and isinstance(c, Requirement)]
        self._checked += [REQUIREMENTS[declared(a)](a) for a in args if a.is_Matrix and declared(a)]
        self._scalars: dict[Any, tuple[list[Any], Runner]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return MatrixEvaluator, (self.args, self.expr, self.conditions)

    @property
    def source(self) -> str:
        raise NoFormulaError("source needs whole numbers for sizes; give them with subs, and lambdify again.")

    def __repr__(self) -> str:
        return f"<numeric function of ({', '.join(map(str, self.args))})>"

    @cached_property
    def _outputs(self) -> list[Any]:
        listed = self.expr.values() if isinstance(self.expr, dict) else self.expr
        listed = listed if isinstance(self.expr, dict | list | tuple) else [self.expr]
        try:
            return [sympy.sympify(expr, strict=True) for expr in listed]
        except sympy.SympifyError:
            raise InputError("expr must be one SymPy expression, or a flat list of them.") from None

    def _scalar(self, expr: Any) -> tuple[list[Any], Runner]:
        """The symbols and the numbers read off matrices that a scalar is made of, and its function of those."""
        if expr not in self._scalars:
            parts, walk = {}, sympy.preorder_traversal(expr)
            for part in walk:
                if part.is_Symbol or isinstance(part, READ_OFF) or _is_of_determinant(part):
                    parts[part] = sympy.Dummy()
                    walk.skip()
            routine = Routine("value")
            tracer = Tracer(dict(zip(parts.values(), routine.array("row", len(parts) + 1))))
            self._scalars[expr] = list(parts), Runner(routine.returns(out=tracer.array([expr.xreplace(parts)])))
        return self._scalars[expr]

    def _read(self, values: tuple[Numbers, ...]) -> dict[Any, Any]:
        if len(values) != len(self.args):
            raise InputError(f"{len(values)} values were given; give one for each of {self.args}.")
        known = {arg: read_floats(value, f"The value of {arg}") for arg, value in zip(self.args, values)}
        batches = [array.shape for arg, array in known.items() if not arg.is_Matrix]
        for arg in sorted((arg for arg in self.args if arg.is_Matrix), key=lambda arg: arg.cols == 1):
            array, (rows, columns) = known[arg], (known.get(size, size) for size in arg.shape)
            if array.ndim == 1 and rows == columns == 1 and array.size > 1:
                array = array[:, None, None]
            elif array.ndim < 2:
                array = array.reshape((1, -1) if rows == 1 or (columns == array.size and rows != columns) else (-1, 1))
            elif arg.cols == 1 and (array.shape[-1] != 1 or (rows == 1 and array.shape[-2] != 1)):
                array = array[..., None]
            for size, found in zip(arg.shape, array.shape[-2:]):
                if (known.setdefault(size, found) if size.is_Symbol else size.xreplace(known)) != found:
                    wanted = tuple(size.xreplace(known) for size in arg.shape)
                    raise InputError(f"The value of {arg} has shape {known[arg].shape}, which does not fit {wanted}.")
            known[arg] = array
            batches.append(array.shape[:-2])
        try:
            np.broadcast_shapes(*batches)
        except ValueError:
            raise InputError(f"The values' batch shapes {batches} do not broadcast.") from None
        return known

    def __call__(self, *values: Numbers) -> Array | MaybeOther:
        value_of = _Values(self._read(values), self._scalar)
        with np.errstate(all="ignore"):
            for condition in self._checked:
                is_met = np.vectorize(condition.is_met, signature=f"(n,n){',()' * len(condition.args[1:])}->()")
                if not is_met(*map(value_of, condition.args)).all():
                    raise InputError(f"These values break the condition that {condition}; choose values that meet it.")
            found = [np.array(value_of(output), dtype=float)[()] for output in self._outputs]
        if isinstance(self.expr, dict):
            return dict(zip(self.expr, found))
        return found if isinstance(self.expr, list | tuple) else found[0]
