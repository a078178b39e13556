"""Tracing functions into programs, with their parameters as run-time arguments."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from symlmg.algebra.factors.gates.single_precision import in_single_precision
from symlmg.algebra.product_trees import tree_of
from symlmg.algebra.recipes import Recipe
from symlmg.algebra.terms import Block, product_rule
from symlmg.codegen.ir.program import Program
from symlmg.codegen.ir.routine import Routine
from symlmg.codegen.printers.escaping import identifier
from symlmg.codegen.printers.python import OWN_NAMES
from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array, symbols_in
from symlmg.fields.trace import Traced
from symlmg.inputs.substitution import read_values

from .bounds import whitened
from .careful import added
from .conversion import convert
from .evaluation import split
from .expansion import matrix_sum
from .term_tables import Layout, flat_derivatives, flat_size, traced_sum

DERIVATIVES = ("value", "gradient", "hessian")
#: Names of arguments, outputs and tables, which no parameter may take.
TAKEN = (
    *OWN_NAMES,
    *DERIVATIVES,
    *("x", "u", "y", "mean", "cov", "predicted"),
    *("out", "mode", "control", "status", "following", "new_mean", "new_cov"),
)
TERM_FORM = (
    "Each term is exp(g - sum_i w_i e_i^2 / 2) * p(z), times any waves, gates or growing exponent. The residuals e, "
    "the growth g and the features z are affine in x, the w are precisions, and p is a polynomial."
)


def parameter_names(parameters: Sequence[Any], taken: Sequence[str] = TAKEN) -> list[str]:
    names: list[str] = []
    for parameter in parameters:
        names.append(identifier(parameter, [*taken, *names]))
    return names


class Emitter(Traced):
    """One routine of a program in the making. As a field, it reads SymPy expressions in the parameters."""

    def __init__(self, program: Program, routine: Routine, parameters: Sequence[Any] = ()) -> None:
        self.program, self.routine = program, routine
        nodes = [routine.array(name)[()] for name in parameter_names(parameters)]
        if parameters:
            from symlmg.codegen.ir.from_sympy import Tracer

            self.tracer = Tracer(dict(zip(parameters, nodes)), "The function")

    def element(self, value: Any) -> Any:
        return self.tracer.number(value) if getattr(value, "free_symbols", None) else super().element(value)

    def step_number(self, t: Any, count: int) -> Any:
        """A traced step below ``count``, as a real number."""
        table = self.program.table("STEPS", np.arange(float(count))[:, None], "Each step's number.")
        return self.routine.row(table, 1, t)[0]

    def table_sum(self, block: Block, evaluate: Callable[[Block], Array], rows: Any = None) -> Array:
        """The sum of ``evaluate`` over float terms, which go into a table."""
        block = in_single_precision(block) if self.program.single_values else block
        layout = Layout.of(block)
        name = self.program.table("TERMS", layout.pack(block), f"One term in each row: {layout.describe()}.")
        return traced_sum(self.routine, name, layout, rows or (0, len(block), len(block)), evaluate)

    def sum(self, recipe: Recipe, evaluate: Callable[[Block], Array], size: int, *, steps: bool = True) -> Array:
        """The sum of ``evaluate`` over a function's terms. Terms with parameters are written out.

        If ``evaluate`` takes Gaussian ``steps``, which divide by the weights, no weight may be zero at run time.
        """
        total = self.zeros(size)
        if not recipe.free_symbols:
            return sum((self.table_sum(block, evaluate) for block in recipe.blocks(FLOAT)), total)
        from symlmg.fields.exact import UNEXPANDED

        for block in recipe.blocks(UNEXPANDED):
            block = block.map(UNEXPANDED.restore)
            symbolic = np.array([bool(symbols_in(block[i : i + 1].parts)) for i in range(len(block))])
            for part in convert((block[~symbolic],), FLOAT.array, FLOAT) if not symbolic.all() else ():
                total = total + self.table_sum(part, evaluate)
            for i in np.flatnonzero(symbolic):
                term = _with_nonzero_weights(block[i : i + 1]) if steps else block[i : i + 1]
                total = sum(map(evaluate, convert((term,), self.array, self)), total)
        return total

    def derivatives(self, recipe: Recipe, point: Array, orders: tuple[int, ...]) -> Array:
        def evaluate(term: Block) -> Array:
            return flat_derivatives(term, point, orders)

        if (tree := tree_of(recipe)) is not None:
            needed = tuple(range(1 + max(orders)))
            found = {leaf: split(leaf.trace(self, point, needed), (), len(point), needed) for leaf in tree.leaves}
            results = tree.fold(
                lambda leaf: [np.array([part], dtype=object) for part in found[leaf]], added, product_rule
            )
            return np.concatenate([results[order].ravel() for order in orders])
        size = flat_size(len(point), orders)
        if recipe.free_symbols or not self.program.multiplies_out:
            return self.sum(recipe, evaluate, size, steps=False)
        parts = (matrix_sum(self.program, self.routine, block, point, orders) for block in recipe.blocks(FLOAT))
        return sum(parts, self.zeros(size))


def _with_nonzero_weights(term: Block) -> Block:
    """A SymPy term whose rows have taken over any weight that its symbols could make zero."""
    import sympy

    roots = np.array([[1 if sympy.numer(w).is_nonzero else sympy.sqrt(w) for w in term.weights[0]]], dtype=object)
    return replace(term, rows=term.rows * roots[..., None], weights=np.where(roots == 1, term.weights, sympy.S.One))


def describe_parameters(parameters: Sequence[Any], taken: Sequence[str] = TAKEN) -> list[str]:
    pairs = zip(parameter_names(parameters, taken), parameters)
    listed = ", ".join(name if name == str(symbol) else f"{name} (for {symbol})" for name, symbol in pairs)
    return [f"Parameters, in order: {listed}."] if parameters else []


def parameter_samples(parameters: Sequence[Any], count: int, taken: Sequence[str] = TAKEN) -> dict[str, Array]:
    rng = np.random.default_rng(0)
    signs = [-1 if symbol.is_nonpositive else 1 for symbol in parameters]
    return {name: sign * rng.uniform(0.5, 0.9, count) for name, sign in zip(parameter_names(parameters, taken), signs)}


def add_derivatives(
    program: Program, dim: int, parameters: Sequence[Any], trace: Callable[..., Array], steps: int = 0
) -> None:
    """Add ``value``, ``gradient`` and ``hessian``, each from ``trace(emitter, x, orders[, t])``."""
    for order, name in enumerate(DERIVATIVES):
        routine = Routine(name)
        x, time = routine.array("x", dim), [routine.index("t")] if steps else []
        result = trace(Emitter(program, routine, parameters), x, (order,), *time).reshape((dim,) * order)
        when = f", and step t from 0 to {steps - 1}" if steps else ""
        program.add(routine.returns(out=result), f"The {name} at x, which has {dim} coordinates{when}.", steps)


def typical_points(recipes: Sequence[Recipe], count: int) -> Array:
    """Points within about a width of the terms, with parameters at typical values."""
    rng, dim = np.random.default_rng(0), recipes[0].dim
    blocks: list[Block] = []
    for recipe in recipes:
        guesses = {symbol: -0.7 if symbol.is_nonpositive else 0.7 for symbol in recipe.free_symbols}
        with suppress(InputError):
            blocks += recipe.subs(read_values(guesses, recipe.free_symbols)).blocks(FLOAT)
    points = rng.standard_normal((count, dim))
    for point, block in zip(points, itertools.cycle([b for b in blocks if b.rank or b.factors] or blocks)):
        one = block[rng.integers(len(block), size=1)]
        placed = [whitened(one), *(factor.forms for factor in one.factors if not factor.oscillates)]
        forms = (np.concatenate(placed, axis=1) if block.rank or block.factors else one.features)[0]
        miss = forms[:, 0] + forms[:, 1:] @ point - rng.standard_normal(len(forms))
        point -= np.linalg.lstsq(forms[:, 1:], miss, rcond=1e-6)[0]
    return points


def function_program(
    recipe: Recipe, parameters: Sequence[Any], *, multiplies_out: bool = False, dtype: str = "float64"
) -> Program:
    from symlmg.algebra.symbolic.to_sympy import display

    heading = ["A sum of Gaussians times polynomials:", "", f"    f(x) = {display(recipe, latex=False)}", ""]
    samples = {"x": typical_points([recipe], 32), **parameter_samples(parameters, 32)}
    heading += [TERM_FORM, *describe_parameters(parameters)]
    program = Program(heading, samples=samples, multiplies_out=multiplies_out, single_values=dtype == "float32")
    add_derivatives(program, recipe.dim, parameters, recipe.trace)
    return program
