"""``GaussPoly``: a sum of Gaussians times polynomials, closed under everything a Bellman backup does."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array, Field, Kind, choose_field, exact_field, kind_of
from symlmg.fields.symbols import require_numbers
from symlmg.inputs.any_size import in_any_size
from symlmg.inputs.matrices import covariance_conditions, read_covariance, read_matrix
from symlmg.inputs.points import read_points
from symlmg.inputs.reading import read_array, read_count, read_vector
from symlmg.inputs.types import FieldChoice, Key, Numbers, Scalar, Values, Variables

from . import operations
from .complements import outside_of, sum_of, unscaled
from .integrals import integral
from .numeric.careful import FactorEvaluator, Rechecked, evaluator_of
from .numeric.evaluation import Evaluator, Orders, accumulate, split
from .numeric.lambdified import Lambdified
from .recipes import Recipe, from_lineage
from .terms import Block, Blocks, term

if TYPE_CHECKING:
    from sympy import Expr, Symbol
    from sympy.core.relational import Relational

HIGHEST_POWER = 1_000

FieldName = Field | str | int | None


class GaussPoly:
    """A sum of terms ``exp(quadratic(x)) * polynomial(x)``, each of which may carry a wave and gates.

    Make one with ``gaussian``, ``quadratic``, ``coordinates``, ``halfspace``, ``box``, ``polygon`` or
    ``GaussPoly.from_sympy``, and combine them with ``+ - * **``. SymPy expressions may stand wherever a number does,
    and results are then SymPy's too. Each keeps the ``recipe`` that made it, and derives its terms from that.

    Examples
    --------
    >>> import sympy, symlmg as sl
    >>> x, mu = sympy.symbols("x mu")
    >>> f = sl.GaussPoly.from_sympy(x * sympy.exp(-x**2 / 2), [x])
    >>> f.expect([mu], 1)
    sqrt(2)*mu*exp(-mu**2/4)/4
    >>> f([0.0, 1.0]).round(4)
    array([0.    , 0.6065])
    """

    # NumPy scalars and SymPy expressions defer to the reflected operators below.
    __array_ufunc__ = None
    _op_priority = 100.0

    recipe: Recipe
    _last_smoothed: tuple[object, "GaussPoly | None"] = None, None

    def __init__(self, recipe: Recipe) -> None:
        if not isinstance(recipe, Recipe):
            raise InputError("Make a GaussPoly with gaussian, quadratic, coordinates or GaussPoly.from_sympy.")
        vars(self)["recipe"] = recipe

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("A GaussPoly cannot be changed; its operations return new ones.")

    def __reduce__(self) -> tuple[Any, ...]:
        return from_lineage, (GaussPoly, self.recipe.lineage())

    @classmethod
    @in_any_size
    def from_sympy(cls, expr: Scalar, variables: Variables) -> "GaussPoly":
        """Read ``expr`` as a function of the state ``variables``; its other symbols become parameters.

        It may hold polynomials, exponentials of quadratics, and of affine arguments: ``sin``, ``cos``, ``sinh``,
        ``cosh``, ``erf``, ``erfc``, ``Heaviside``, ``sign``, ``Abs``, ``Max``, ``Min`` and ``Piecewise``.

        >>> import sympy, symlmg as sl
        >>> x = sympy.Symbol("x")
        >>> sl.GaussPoly.from_sympy(abs(x), [x]).expect(0, 1, field="exact")
        sqrt(2)/sqrt(pi)
        """
        from .symbolic.parsing import recipe_of

        return cls(recipe_of(expr, variables))

    @classmethod
    def constant(cls, value: Scalar, dim: int) -> "GaussPoly":
        """The function of ``dim`` coordinates that is ``value`` everywhere.

        >>> import symlmg as sl
        >>> print(sl.GaussPoly.constant(3, 2)([0.0, 1.0]))
        3.0
        """
        return cls(Recipe(partial(_one, dim=read_count(dim, "dim", least=1)), dim)) * value

    @property
    def dim(self) -> int:
        """The number of coordinates."""
        return self.recipe.dim

    @property
    def kind(self) -> Kind:
        """The kind of its numbers, which decides the field of results."""
        return self.recipe.kind

    @property
    def free_symbols(self) -> frozenset["Symbol"]:
        """The parameters."""
        return self.recipe.free_symbols

    @property
    def conditions(self) -> tuple["Relational", ...]:
        """Inequalities on the parameters that the formula assumes."""
        return self.recipe.conditions + (self.recipe.formula_conditions if self.free_symbols else ())

    @property
    def term_count(self) -> int:
        """The number of terms, each a Gaussian times a polynomial."""
        return sum(map(len, self.blocks()))

    @property
    def degree(self) -> int:
        """The highest degree of the polynomials."""
        return max((block.basis.degree for block in self.blocks()), default=0)

    def blocks(self, field: Field | None = None) -> Blocks:
        """The terms, stacked by shape, in ``field`` or the function's own."""
        if field is not None and not field.exact:
            require_numbers("Evaluation", self)
        return self.recipe.blocks(field or self.recipe.field)

    def __repr__(self) -> str:
        from .symbolic.to_sympy import display

        return display(self.recipe, latex=False)

    def _latex(self, printer: Any) -> str:
        from .symbolic.to_sympy import display

        return display(self.recipe, latex=True)

    def _repr_latex_(self) -> str:
        return rf"$\displaystyle {self._latex(None)}$"

    def _derived(self, make: Any, *operands: "GaussPoly", data: tuple[Array, ...] = ()) -> "GaussPoly":
        return GaussPoly(Recipe(make, self.dim, (self.recipe, *(other.recipe for other in operands)), data))

    def _checked(self) -> "GaussPoly":
        """Derive float terms now, so that a refusal comes from the line that caused it."""
        if self.recipe.kind in (Kind.INTEGER, Kind.FLOAT):
            self.recipe.blocks(FLOAT)
        return self

    def _operand(self, other: Any) -> "GaussPoly":
        if not isinstance(other, GaussPoly):
            return GaussPoly.constant(other, self.dim)
        if other.dim != self.dim:
            raise InputError(
                f"The two functions have {self.dim} and {other.dim} coordinates; give both the same dimension, "
                "for example with gaussian(..., on=..., dim=...)."
            )
        return other

    def __add__(self, other: "GaussPoly | Scalar") -> "GaussPoly":
        if type(other) is int and other == 0:
            return self
        addend = self._operand(other).recipe
        if isinstance(other, GaussPoly):
            return GaussPoly(sum_of(self.recipe, addend))
        constant, (scale, inside) = read_factor(other).item(), unscaled(self.recipe)
        if constant != -scale:
            return GaussPoly(self.recipe.plus(addend))
        constant = constant + (constant + scale)  # The same number, but a float if either is.
        outside = outside_of(inside)
        difference = self.recipe.plus(addend) if outside is None else (GaussPoly(outside) * constant).recipe
        if type(constant) is int and constant == 1:
            difference.outside = inside
        return GaussPoly(difference)

    def __mul__(self, other: "GaussPoly | Scalar") -> "GaussPoly":
        if other is self:
            return self**2
        if isinstance(other, GaussPoly):
            return self._derived(operations.product, self._operand(other))._checked()
        return self._derived(operations.scale, data=(read_factor(other),))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "GaussPoly":
        return self * -1

    def __pos__(self) -> "GaussPoly":
        return self

    def __sub__(self, other: "GaussPoly | Scalar") -> "GaussPoly":
        return self + (-other if isinstance(other, int | float) else -self._operand(other))

    def __rsub__(self, other: "GaussPoly | Scalar") -> "GaussPoly":
        return -self + other

    def __truediv__(self, other: "GaussPoly | Scalar") -> "GaussPoly":
        if isinstance(other, GaussPoly) or (divisor := read_factor(other)) == 0:
            raise InputError("A GaussPoly can be divided only by a number or a parameter that is not zero.")
        return self._derived(operations.divide, data=(divisor,))

    def __rtruediv__(self, other: "GaussPoly | Scalar") -> "GaussPoly":
        return self._operand(other) / self

    def __pow__(self, exponent: int) -> "GaussPoly":
        exponent = read_count(exponent, "The exponent", most=HIGHEST_POWER)
        return self._derived(partial(operations.power, exponent=exponent, dim=self.dim))._checked()

    @cached_property
    def _evaluator(self) -> Evaluator | FactorEvaluator | Rechecked:
        require_numbers("Evaluation", self)
        return evaluator_of(self.recipe)

    def __call__(self, points: Numbers) -> Array:
        """Values ``(...)`` at points ``(..., dim)``. SymPy, ``Fraction`` or mpmath points give such values.

        >>> import symlmg as sl
        >>> sl.quadratic(2)([1.0, 3.0])
        array([1., 9.])
        """
        if (type(points) is np.ndarray and points.dtype != object) or _plain(points):
            return self._evaluator.value(points)
        return self.derivatives(points, 0)[0]

    def gradient(self, points: Numbers) -> Array:
        """Gradients ``(..., dim)`` at points ``(..., dim)``. A jump adds nothing to them.

        >>> import symlmg as sl
        >>> sl.quadratic([[2, 0], [0, 4]]).gradient([1, 1])
        array([2., 4.])
        """
        return self._evaluate(points, (1,))[0]

    def hessian(self, points: Numbers) -> Array:
        """Hessians ``(..., dim, dim)`` at points ``(..., dim)``.

        >>> import symlmg as sl
        >>> sl.quadratic(2).hessian([1.0])
        array([[2.]])
        """
        return self._evaluate(points, (2,))[0]

    def derivatives(self, points: Numbers, order: int = 1) -> tuple[Array, ...]:
        """``(value, gradient)`` at points ``(..., dim)``, or with ``order=2`` also the Hessian, in one pass.

        >>> import symlmg as sl
        >>> sl.quadratic(2).derivatives([[3.0]])
        (array([9.]), array([[6.]]))
        """
        return tuple(self._evaluate(points, tuple(range(1 + read_count(order, "order", most=2)))))

    def _evaluate(self, points: Any, orders: Orders) -> list[Any]:
        if type(points) is np.ndarray and points.dtype != object:
            return self._evaluator.derivatives(points, orders)
        points = read_array(points, "points", allow="nan inf", copy=False)
        if kind_of(points) == Kind.INTEGER or (field := choose_field(self, points)) is FLOAT or points.dtype != object:
            return self._evaluator.derivatives(points, orders)
        rows, shape = read_points(points, self.dim)
        if field.exact:
            partials = [f for order in orders for f in self._partials(order)]
            out = np.array([[f._at(row) for f in partials] for row in rows], dtype=object)
        else:
            out = field.zeros((len(rows), sum(self.dim**order for order in orders)))
            for block in self.blocks(field):
                accumulate(block, rows, orders, out, field)
            out = field.restore(out)
        return split(out, shape, self.dim, orders)

    def _partials(self, order: int) -> list["GaussPoly"]:
        return [f.partial(i) for f in self._partials(order - 1) for i in range(self.dim)] if order else [self]

    def _at(self, point: Sequence[Any] | Array) -> Any:
        from .symbolic.to_sympy import expression, formula

        field = exact_field()
        values = list(field.restore(field.array(point)))
        if any(value.free_symbols for value in values):
            return formula(self.recipe, values, field)
        return expression(self.blocks(field), values, field)

    def partial(self, axis: int) -> "GaussPoly":
        """The derivative in coordinate ``axis`` of the state. That of a hard edge is a delta function.

        >>> import symlmg as sl
        >>> sl.halfspace([1]).partial(0)
        DiracDelta(x)
        """
        if not 0 <= read_count(axis, "axis") < self.dim:
            raise InputError(f"axis is {axis}; give a coordinate from 0 to {self.dim - 1}.")
        return self._derived(partial(operations.state_derivative, axis=int(axis)))

    def diff(self, *symbols: Key | int | tuple[Key, int]) -> "GaussPoly":
        """The derivative in parameters, or in the variables that the function prints in or was read in.

        Give symbols or names, each with an optional order: ``f.diff("x", 2, a)``.

        >>> import sympy, symlmg as sl
        >>> sl.quadratic(sympy.Symbol("q")).diff("q", "x")
        x
        """
        from .symbolic.naming import read_derivatives

        result = self
        for meant in read_derivatives(self.recipe, symbols, HIGHEST_POWER):
            if isinstance(meant, int):
                result = result.partial(meant)
            else:
                result = GaussPoly(result.recipe.diff(meant))
                result.recipe.varied = meant
        return result

    def subs(self, values: Values | Key | Sequence[tuple[Key, Numbers]], value: Numbers | None = None) -> "GaussPoly":
        """Give parameters values: numbers or expressions, keyed by symbol or by name. The result is a ``GaussPoly``.

        If a variable of the state gets a value too, the result is a SymPy expression in whatever is left.
        ``values`` is a dictionary, a list of pairs, or one symbol followed by its ``value``.

        >>> import sympy, symlmg as sl
        >>> sl.quadratic(sympy.Symbol("q")).subs({"q": 6})
        3*x**2
        """
        from .symbolic.naming import read_substitution

        matched, point = read_substitution(self.recipe, values if value is None else [(values, value)])
        bound = GaussPoly(self.recipe.subs(matched))._checked()
        return bound if point is None else bound._substituted(point)

    def _substituted(self, point: list[Any]) -> Any:
        from .symbolic.to_sympy import expression

        if not (field := self.recipe.field).exact:
            return expression(self.blocks(field), point, field)
        found = self._at(point)
        return found.evalf() if found.is_number and kind_of(point) == Kind.FLOAT else found

    def affine(self, A: Numbers, b: Numbers | None = None) -> "GaussPoly":
        """The function ``x -> f(A x + b)``. ``A`` is ``(dim, k)``, of any rank, and ``b`` is ``(dim,)``.

        >>> import symlmg as sl
        >>> print(sl.quadratic(2).affine([[1, 1]], [1])([1, 1]))
        9.0
        """
        return self.propagate(A, b)

    def propagate(self, A: Numbers | None = None, b: Numbers | None = None, cov: Numbers | None = None) -> "GaussPoly":
        """The function ``x -> E f(A x + b + w)`` with ``w ~ N(0, cov)``.

        ``A`` is ``(dim, k)``, by default the identity; ``b`` is ``(dim,)``; ``cov`` is as in ``expect``.

        >>> import symlmg as sl
        >>> print(sl.quadratic(2).propagate(A=2, cov=1)(1.0))
        5.0
        """
        n = self.dim
        A = np.eye(n, dtype=int) if A is None else read_matrix(A, "A", n)
        b = np.zeros(n, dtype=int) if b is None else read_vector(b, "b", n)
        cov = np.zeros((n, n), dtype=int) if cov is None else read_covariance(cov, "cov", n)
        return self._averaged(A, b, cov)._checked()

    def _averaged(self, A: Array, b: Array, cov: Array) -> "GaussPoly":
        conditions = covariance_conditions(cov)
        if (self.free_symbols or kind_of(cov) == Kind.SYMBOLIC) and self.recipe.has_growing_exponent:
            from .symbolic.new_conditions import growth_conditions

            law = operations.transition(exact := exact_field(), A, b, cov)
            conditions = (*conditions, *growth_conditions(self.blocks(exact), law))
            if False in conditions:  # The step says why.
                operations.through(self.blocks(exact), law, exact)
        return GaussPoly(Recipe(operations.expectation, A.shape[1], (self.recipe,), (A, b, cov), conditions))

    def expect(self, mean: Numbers, cov: Numbers, *, field: FieldChoice = None) -> "Array | Expr":
        """``E f(x)`` for ``x ~ N(mean, cov)``: a number or a SymPy expression for each mean.

        ``mean`` is ``(..., dim)``. ``cov`` is ``(dim, dim)`` of any rank, or variances, or one variance. ``field`` is
        "float64", "exact", "multiprecision" or a count of digits; by default the inputs decide.

        Where symbols could make ``cov`` no covariance, and so the average of a Gaussian term infinite, the expression
        is a ``Piecewise`` that says so. The function's own ``conditions`` are taken for granted.

        >>> import symlmg as sl
        >>> sl.halfspace([1]).expect([0.0, 1.0], 1).round(4)
        array([0.5   , 0.8413])
        """
        means = read_array(mean, "mean", copy=False)
        rows, shape = read_points(means, self.dim, "mean")
        chosen = choose_field(self, means, smoothed := self._smoothed(cov), field=field)
        if chosen is FLOAT:
            return smoothed._evaluator.derivatives(rows, (0,))[0].reshape(shape)[()]
        if chosen.exact:
            from .symbolic.new_conditions import open_conditions, provided

            decays = smoothed.conditions and any(_needs_a_covariance(block) for block in self.blocks(chosen))
            needed = open_conditions(smoothed.conditions, self.conditions) if decays else ()
            return np.array([provided(smoothed._at(row), needed) for row in rows], dtype=object).reshape(shape)[()]
        out = chosen.zeros((len(rows), 1))
        for block in smoothed.blocks(chosen):
            accumulate(block, rows, (0,), out, chosen)
        return chosen.result(out.reshape(shape))

    def _smoothed(self, cov: Any) -> "GaussPoly":
        """The last result is kept, as a loop often changes only the mean."""
        n, given = self.dim, read_array(cov, "cov", copy=False)
        key = None if given.dtype == object else (given.dtype, given.shape, given.tobytes())
        known, smoothed = self._last_smoothed
        if smoothed is None or key is None or key != known:
            smoothed = self._averaged(np.eye(n, dtype=int), np.zeros(n, dtype=int), read_covariance(cov, "cov", n))
            vars(self)["_last_smoothed"] = key, smoothed
        return smoothed

    def integrate(self, *, field: FieldChoice = None) -> "float | Expr":
        """The integral over all of space; a ``Piecewise`` if ``conditions`` alone do not make it finite.

        To integrate over a region, multiply by it first. ``field`` is as in ``expect``.

        >>> import symlmg as sl
        >>> (sl.quadratic(2) * sl.box(0, 1)).integrate(field="exact")
        1/3
        """
        return integral(self.recipe, self._field(field))

    def _field(self, field: FieldChoice) -> Field:
        return self.recipe.field if field is None else choose_field(self, field=field)

    def to_sympy(self, variables: Variables | None = None, *, field: FieldChoice = None) -> "Expr":
        """The formula in ``variables``, by default ``x`` or ``x0, x1, ...``. It is factored and centred.

        ``field`` is as in ``expect``.

        >>> import sympy, symlmg as sl
        >>> sl.gaussian(1, cov=1).to_sympy(sympy.Symbol("y"), field="exact")
        exp(-(y - 1)**2/2)
        """
        from .symbolic.parsing import read_variables
        from .symbolic.to_sympy import formula, state_symbols

        variables = state_symbols(self.dim, self.free_symbols) if variables is None else read_variables(variables)
        if len(variables) != self.dim:
            raise InputError(
                f"variables has {len(variables)} symbols; give one for each of the {self.dim} coordinates."
            )
        if clash := set(map(str, self.free_symbols)).intersection(map(str, variables)):
            raise InputError(f"variables holds {min(clash)}, which names a parameter here; use another symbol.")
        if not (chosen := self._field(field)).exact:
            require_numbers("Evaluation", self)
        return formula(self.recipe, variables, chosen)

    def lambdify(self, parameters: Key | Sequence[Key] = ()) -> Lambdified:
        """A compiled ``g(points, *values)``, with ``g.gradient``, ``g.hessian`` and ``g.source``.

        The values are those of ``parameters``, in their order.

        >>> import sympy, symlmg as sl
        >>> q = sympy.Symbol("q")
        >>> sl.quadratic(q).lambdify([q])([1.0, 2.0], 4)
        array([2., 8.])
        """
        return Lambdified(self.recipe, parameters)


def _needs_a_covariance(block: Block) -> bool:
    """Whether the formula for an average can break down, as that for a polynomial or a wave cannot."""
    return bool(block.rank) or not all(factor.oscillates for factor in block.factors)


def _plain(points: Any) -> bool:
    return isinstance(points, float) or (type(points) in (list, tuple) and set(map(type, points)) == {float})


def read_factor(value: Any) -> Array:
    factor = read_array(value, "The number combined with a GaussPoly")
    if factor.size != 1:
        raise InputError(f"A GaussPoly combines with one number at a time, not an array of shape {factor.shape}.")
    return factor.reshape(())


def _one(field: Field, *, dim: int) -> Blocks:
    return (term(dim, field),)
