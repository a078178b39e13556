"""The mean, covariance and cross-covariance of formulas in a Gaussian vector.

They are exact where the formulas and their products are in the closed class. Otherwise they come from cubature over
the coordinates in which the formulas are not affine. The affine parts are kept aside either way, so a far origin
costs no digits.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, Literal

import numpy as np
import sympy

from symlmg.codegen.ir.from_sympy import Tracer
from symlmg.codegen.ir.routine import Routine
from symlmg.errors import SymlmgError
from symlmg.fields import FLOAT, Array, Field, symbols_in
from symlmg.fields.exact import UNEXPANDED
from symlmg.fields.linalg import symmetrised
from symlmg.fields.trace import TRACE

from .cubature import Regression, by_cubature, whole_turns
from .gausspoly import GaussPoly
from .numeric.conversion import convert
from .numeric.term_tables import flat_derivatives
from .step import Transition, step

#: Exact moments may take this many products of two monomials. Longer code is too slow to compile.
MOST_PRODUCTS = 4000
#: The rounding of a difference of moments, in units of the precision.
ROUNDINGS = 16

Method = Literal["exact", "cubature"]


def split_affine(formulas: Sequence[Any], variables: Sequence[Any]) -> tuple[Array, Array]:
    """A matrix and a rest whose sum is ``matrix @ [1, variables] + rest``. Nothing is multiplied out."""
    none = np.full(2 + len(variables), sympy.S.Zero)
    places = {variable: 1 + i for i, variable in enumerate(variables)}

    @cache
    def varies(formula: Any) -> bool:
        return formula in places or any(map(varies, formula.args))

    @cache
    def parts(formula: Any) -> Array:
        """The constant, the coefficient of each variable, and the rest."""
        found = none.copy()
        if formula in places:
            found[places[formula]] = sympy.S.One
        elif not varies(formula):
            found[0] = formula
        elif formula.is_Add:
            found = np.sum([*map(parts, formula.args)], axis=0)
        elif formula.is_Mul and sum(map(varies, formula.args)) == 1:
            (moving,) = filter(varies, formula.args)
            found = parts(moving) * sympy.Mul(*itertools.filterfalse(varies, formula.args))
        else:
            found[-1] = formula
        return found

    table = np.array([parts(sympy.sympify(formula)) for formula in formulas])
    return table[:, :-1], table[:, -1]


def _subexpressions(formulas: Iterable[Any]) -> set[Any]:
    """Each is visited once, though the stages of a Runge-Kutta step repeat them very many times."""
    found, waiting = set(), list(formulas)
    while waiting:
        if (formula := waiting.pop()) not in found:
            found.add(formula)
            waiting.extend(formula.args)
    return found


class GaussianMap:
    """``formulas`` of ``variables`` that are jointly Gaussian. Their other symbols are not random.

    A formula with one of the ``periods`` is an angle, which is followed across its jumps. ``coarse`` takes fewer nodes.
    """

    def __init__(
        self, formulas: Sequence[Any], variables: Sequence[Any], periods: Sequence[Any] = (), *, coarse: bool = False
    ) -> None:
        self.variables, self.periods, self.coarse = tuple(variables), tuple(periods or [0] * len(formulas)), coarse
        self.affine, rest = split_affine(formulas, variables)
        #: The formulas that are not affine, what they hold besides, and the variables that appear there.
        self.curved = np.flatnonzero(rest != 0)
        self.rest = rest[self.curved]
        inside = _subexpressions(self.rest)
        self.seen = np.array([i for i, variable in enumerate(variables) if variable in inside], int)
        self.seen_variables = [variables[i] for i in self.seen]

    @cached_property
    def functions(self) -> list[GaussPoly] | None:
        """The rest in the closed class, if it is there."""
        try:
            functions = [GaussPoly.from_sympy(part, self.seen_variables) for part in self.rest]
            return None if any(function.conditions for function in functions) else functions
        except SymlmgError:
            return None

    @cached_property
    def _products(self) -> dict[tuple[int, int], GaussPoly]:
        pairs = itertools.combinations_with_replacement(enumerate(self.functions or ()), 2)
        return {(i, j): first * second for (i, first), (j, second) in pairs}

    @cached_property
    def method(self) -> Method:
        """How the moments of numbers are found."""
        if not self.functions:
            return "cubature" if len(self.curved) else "exact"
        try:
            monomials = sum(len(b) * len(b.basis) for f in self.functions for b in f.blocks(UNEXPANDED))
            if monomials**2 > MOST_PRODUCTS:
                return "cubature"
            routine, size = Routine("trial"), len(self.seen)
            known = {s: routine.array(f"p{i}")[()] for i, s in enumerate(symbols_in(self.rest))}
            self._exactly(routine.array("mean", size), routine.array("cov", size, size), Tracer(known), FLOAT.epsilon)
        except SymlmgError:  # Such as for a wave times a gate.
            return "cubature"
        return "exact"

    def traced(self, mean: Array, cov: Array, known: Mapping[Any, Any], epsilon: float = FLOAT.epsilon) -> Regression:
        """On traced numbers, with those of the other symbols ``known``, for code whose precision is ``epsilon``."""
        tracer = Tracer(known)
        affine = tracer.array(self.affine)
        found = Regression(affine[:, 0] + affine[:, 1:] @ mean, affine[:, 1:], TRACE.zeros((len(affine),) * 2))
        if len(self.curved):
            center, spread = mean[self.seen], symmetrised(cov)[np.ix_(self.seen, self.seen)]
            if self.method == "exact":
                rest = self._exactly(center, spread, tracer, epsilon)
            else:
                rest = self._roughly(center, spread, known)
            found.mean[self.curved] += rest.mean
            found.slopes[np.ix_(self.curved, self.seen)] += rest.slopes
            found.scatter[np.ix_(self.curved, self.curved)] = rest.scatter
        return found

    def rest_at(self, point: Array, known: Mapping[Any, Any]) -> Array:
        """The traced parts that are not affine, at a point in the ``seen`` variables."""
        return Tracer({**known, **dict(zip(self.seen_variables, point))}).array(self.rest)

    def _roughly(self, mean: Array, cov: Array, known: Mapping[Any, Any]) -> Regression:
        central = self.rest_at(mean, known)
        periods = Tracer(known).array(np.array(self.periods)[self.curved])

        def change(offset: Array) -> Array:
            step = self.rest_at(mean + offset, known) - central
            return step - whole_turns(step, periods)

        found = by_cubature(change, cov, coarse=self.coarse)
        return found._replace(mean=central + found.mean)

    def _exactly(self, mean: Array, cov: Array, tracer: Tracer, epsilon: float) -> Regression:
        """By Stein's lemma, the slopes are those of the mean. A scatter that is only rounding is set to zero."""
        size = len(mean)
        law = Transition(TRACE.eye(1 + size), TRACE.eye(size), cov)

        def expected(function: GaussPoly, orders: tuple[int, ...]) -> Array:
            exact = [block.map(UNEXPANDED.restore) for block in function.blocks(UNEXPANDED)]
            terms = convert(tuple(b[i : i + 1] for b in exact for i in range(len(b))), tracer.array, TRACE)
            pieces = (piece for term in terms for piece in step(term, law, TRACE))
            nothing = TRACE.zeros(sum(size**order for order in orders))
            return sum((flat_derivatives(piece, mean, orders) for piece in pieces), nothing)

        first = np.array([expected(function, (0, 1)) for function in self.functions or ()])
        means, slopes = first[:, 0], first[:, 1:]
        second = TRACE.zeros((len(first),) * 2)
        for pair, product in self._products.items():
            second[pair] = expected(product, (0,))[0]
        scatter = symmetrised(second - np.outer(means, means) - slopes @ cov @ slopes.T)
        is_real = TRACE.less(ROUNDINGS * epsilon * np.diagonal(second), np.diagonal(scatter))
        return Regression(means, slopes, TRACE.where(is_real[:, None] & is_real, scatter, 0.0))

    def in_field(self, mean: Array, cov: Array, values: Mapping[Any, Any], field: Field) -> tuple[Array, Array]:
        """The exact mean and covariance as elements of a field, from the user's numbers or symbols."""
        assert self.functions is not None
        affine = field.array(sympy.Matrix(self.affine).xreplace(values).tolist())
        slopes, spread = affine[:, 1:], field.array(cov)
        means, covs = affine[:, 0] + slopes @ field.array(mean), slopes @ spread @ slopes.T
        if not len(self.curved):
            return means, covs
        center, seen_cov = mean[self.seen], cov[np.ix_(self.seen, self.seen)]

        def smoothed(function: GaussPoly) -> GaussPoly:
            return bound(function, values).propagate(cov=seen_cov)

        def at_center(function: GaussPoly) -> Any:
            return field.array(function.expect(center, 0, field=field))[()]

        rests = [smoothed(function) for function in self.functions]
        rest_means = np.array([at_center(rest) for rest in rests], dtype=field.dtype)
        rest_slopes = np.array([[at_center(rest.partial(k)) for k in range(len(center))] for rest in rests])
        crossed = rest_slopes @ spread[self.seen] @ slopes.T
        means[self.curved] += rest_means
        covs[self.curved] += crossed
        covs[:, self.curved] += crossed.T
        for (i, j), product in self._products.items():
            covs[self.curved[i], self.curved[j]] += at_center(smoothed(product)) - rest_means[i] * rest_means[j]
        return means, symmetrised(covs)


def bound(function: GaussPoly, values: Mapping[Any, Any]) -> GaussPoly:
    return function.subs({symbol: values[symbol] for symbol in function.free_symbols.intersection(values)})
