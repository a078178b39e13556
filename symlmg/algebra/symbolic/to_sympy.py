"""Writing terms as SymPy expressions, factored and centred, and shortening long ones for display."""

import operator
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cmp_to_key
from typing import Any

import numpy as np
import sympy

from symlmg.algebra.chances.formulas import with_error_functions
from symlmg.algebra.product_trees import tree_of
from symlmg.algebra.recipes import Recipe
from symlmg.algebra.terms import Block, Blocks
from symlmg.fields import Array, Field
from symlmg.fields.exact import EXACT, UNEXPANDED, root
from symlmg.libraries import has_binary_digits, is_ratio

from .new_conditions import open_conditions
from .open_sums import with_sums

#: A centre farther from the origin than this costs digits when its powers are multiplied out.
FAR = 100
SHOWN_TERMS = 4
SHOWN_CHARACTERS = 1_000
#: An exact formula that is more steps deep than this is described, not derived, for display.
SHOWN_EFFORT = 6

_PLACE = sympy.Dummy()


def state_symbols(dim: int, taken: frozenset[Any] = frozenset()) -> tuple[Any, ...]:
    """``x`` or ``x0, x1, ...``, with another letter if parameters have those names."""
    names = set(map(str, taken))
    for stem in ("x", "y", "z", "x_" * (1 + max(map(len, names), default=0))):
        wanted = [stem] if dim == 1 else [f"{stem}{i}" for i in range(dim)]
        if names.isdisjoint(wanted):
            break
    return tuple(map(sympy.Symbol, wanted))


def formula(recipe: Recipe, variables: Sequence[Any], field: Field) -> Any:
    """A function's expression. Floats put into it later must keep their digits, so little is multiplied out."""
    plain = expression(recipe.blocks(field), variables, field)
    if (tree := tree_of(recipe)) and all(block.is_plain for leaf in tree.leaves for block in leaf.blocks(field)):
        kept = tree.fold(lambda leaf: formula(leaf, variables, field), operator.add, operator.mul)
    elif field is EXACT and _is_expanded_off_centre(recipe):
        kept = expression(recipe.blocks(UNEXPANDED), variables, field)
    else:
        return plain
    return kept if _length(kept) <= 2 * _length(plain) else plain


def _length(expr: Any) -> int:
    return sum(1 for _ in sympy.preorder_traversal(expr))


def _is_expanded_off_centre(recipe: Recipe) -> bool:
    """Whether exact terms hold a multiplied-out polynomial that was written about a symbolic or a far centre."""
    if not any(b.is_polynomial and b.basis.degree > 1 and len(b.basis) > 2 for b in recipe.blocks(EXACT)):
        return False
    costs = [cost for part in recipe.lineage() if not part.operands for cost in part.sources] or [recipe]
    blocks = (block for cost in costs for block in cost.blocks(UNEXPANDED) if block.basis.degree > 1)
    offsets = (offset for block in blocks for offset in EXACT.restore(block.features[..., 0]).flat)
    return any(not offset.is_number or abs(offset) > FAR for offset in offsets)


def expression(blocks: Blocks, variables: Sequence[Any], field: Field) -> Any:
    terms = [term for block in blocks for term in term_expressions(block, variables, field)]
    total = sympy.Add(*terms)
    return with_sums(total if all(block.is_plain for block in blocks) else with_error_functions(total))


def term_expressions(block: Block, variables: Sequence[Any], field: Field) -> list[Any]:
    writer = _ExactWriter(variables) if field.exact else _FloatWriter(variables, field)
    terms = []
    for i, (rows, weights, growth, features, coefficients, radicand, *_) in enumerate(zip(*block.parts)):
        squares = [writer.square(row, -weight / 2) for row, weight in zip(rows, weights)]
        exponent = sympy.Add(*squares, *(writer.shortest(form, writer.spread) for form in growth))
        z = [writer.form(form) for form in features]
        scale, coefficients = (1, coefficients) if radicand == 1 else _rooted(radicand, coefficients)
        polynomial = sympy.Add(
            *(
                sympy.Mul(*writer.factors(coefficient), *(z[v] ** p for v, p in Counter(monomial).items()))
                for monomial, coefficient in zip(block.basis.monomials, coefficients)
                if coefficient != 0
            )
        )
        if block.basis.degree == 1 and polynomial.is_Add and getattr(scale, "free_symbols", None):
            polynomial = _collected(polynomial, scale)
        factors = [
            factor.to_sympy(
                [writer.shortest(form, writer.form) for form in factor.forms[0]],
                list(map(writer.number, factor.numbers[0])),
            )
            for factor in (block[i : i + 1].factors if block.factors else ())
        ]
        if factors and len(growth) and polynomial.is_Mul:
            constants, rest = sympy.sift(polynomial.args, lambda factor: isinstance(factor, sympy.exp), binary=True)
            factors, polynomial = factors + constants, sympy.Mul(*rest)
        # All exponentials print as one.
        exponent += sympy.Add(*(factor.args[0] for factor in factors if isinstance(factor, sympy.exp)))
        factors = [factor for factor in factors if not isinstance(factor, sympy.exp)]
        terms.append(_times_exp(exponent, scale, polynomial, *factors))
    return terms


def _collected(line: Any, scale: Any) -> Any:
    """An affine polynomial before a density, with its common factor taken out if that is shorter."""
    if not scale.has(sympy.pi) or _length(line) > 60:
        return line
    return min(line, sympy.factor_terms(sympy.expand_mul(line)), key=_length)


def _rooted(radicand: Any, coefficients: Array) -> tuple[Any, Array]:
    """The root and its coefficients: ``sqrt(v)`` reads better than ``v / sqrt(v)``, and holds at zero."""
    written = EXACT.to_sympy(radicand)
    if written.has(sympy.pi) and written.free_symbols:
        inverse = 1 / radicand
        before, after = (EXACT.restore(values) for values in (coefficients, coefficients * radicand))
        if sum(map(sympy.count_ops, after)) < sum(map(sympy.count_ops, before)):
            constant, rest = EXACT.to_sympy(inverse).as_independent(*written.free_symbols, as_Add=False)
            squares, rest = sympy.sqrt(rest * sympy.sign(constant)).as_independent(sympy.Add, as_Add=False)
            rest = min(rest**2, sympy.expand(rest**2), key=sympy.count_ops)
            return sympy.sqrt(abs(constant)) * squares * sympy.sqrt(rest), coefficients * radicand
    return root(written), coefficients


def _exp(exponent: Any) -> Any:
    # Evaluation would only query assumptions, slowly, or split a float constant off the exponent.
    return sympy.exp(exponent, evaluate=exponent.is_number or exponent.has(sympy.log))


def _times_exp(exponent: Any, *factors: Any) -> Any:
    """A product would evaluate the exponential after all, so a symbol holds its place if it can merge with nothing."""
    power = _exp(exponent)
    if not exponent.is_number and not exponent.has(sympy.log, sympy.Float):
        product = sympy.Mul(_PLACE, *factors)
        if product.is_Mul and not any(factor.as_base_exp()[0] is sympy.E for factor in product.args):
            placed = (power if factor == _PLACE else factor for factor in product.args)
            return sympy.Mul(*sorted(placed, key=cmp_to_key(sympy.Basic.compare)), evaluate=False)
    return sympy.Mul(power, *factors)


class _FloatWriter:
    def __init__(self, variables: Sequence[Any], field: Field) -> None:
        self.variables, self.field = variables, field

    def factors(self, value: Any) -> list[Any]:
        if value in (1, -1):
            return [sympy.Integer(int(value))]
        return [sympy.Float(value, precision=self.field.bits)]

    def number(self, value: Any) -> Any:
        return sympy.Mul(*self.factors(value)) if value != 0 else sympy.S.Zero

    def spread(self, form: Array) -> Any:
        return sympy.Add(*(sympy.Mul(*self.factors(c), v) for c, v in zip(form, (1, *self.variables)) if c != 0))

    def form(self, form: Array) -> Any:
        return self.spread(form)

    def shortest(self, form: Array, write: Callable[[Array], Any]) -> Any:
        return write(form)

    def square(self, row: Array, factor: Any) -> Any:
        return sympy.Mul(*self.factors(factor), self.spread(row) ** 2)


class _ExactWriter(_FloatWriter):
    def __init__(self, variables: Sequence[Any]) -> None:
        self.variables = variables
        self.X = EXACT.array([1, *variables])

    def factors(self, value: Any) -> list[Any]:
        return EXACT.factors(value, self.variables)

    def is_plain(self, form: Array) -> bool:
        """Whether a form is like ``x - c`` or ``x + h*v``, which reads best as it stands."""
        return any(c == 1 for c in form[1:]) and all(c.bottom.is_constant() for c in form if is_ratio(c))

    def form(self, form: Array) -> Any:
        return self.spread(form) if self.is_plain(form) else sympy.Mul(*self.factors(form @ self.X))

    def shortest(self, form: Array, write: Callable[[Array], Any]) -> Any:
        """Expressions in place of the variables may cancel against the constant."""
        if all(variable.is_Atom for variable in self.variables):
            return write(form)
        return min(EXACT.to_sympy(form @ self.X), write(form), key=_length)

    def square(self, row: Array, factor: Any) -> Any:
        if self.is_plain(row):
            return super().square(row, factor)
        return sympy.Mul(*self.factors(factor), *(part**2 for part in self.factors(row @ self.X)))


def display(recipe: Recipe, *, latex: bool) -> str:
    """The formula, and the conditions under which it holds."""
    formula = _formula(recipe, latex)
    is_written = recipe.free_symbols and recipe.effort <= SHOWN_EFFORT
    if not (
        conditions := shown_conditions(recipe.conditions + (recipe.formula_conditions if is_written else ()), latex)
    ):
        return formula
    return rf"{formula} \quad \text{{if }} {conditions}" if latex else f"{formula}  if {conditions}"


def shown_conditions(conditions: Sequence[Any], latex: bool) -> str:
    def spelled(condition: Any) -> str:
        try:
            text = _printed(condition, latex)
        except ValueError:  # Python refuses to print a very long integer.
            text = ""
        note = r"\text{(a long condition)}" if latex else "(a long condition)"
        return text if 0 < len(text) <= SHOWN_CHARACTERS else note

    return (r",\; " if latex else " and ").join(map(spelled, open_conditions(conditions)))


def _formula(recipe: Recipe, latex: bool) -> str:
    """The formula if it is short; otherwise as many leading terms as fit, and a count of the rest."""
    field, variables = recipe.field, state_symbols(recipe.dim, recipe.free_symbols)
    if field.exact and recipe.effort > SHOWN_EFFORT:
        note = f"exact formula over {recipe.effort} steps, derived on request"
        note = "long formula over all steps, derived on request" if recipe.effort == np.inf else note
        return rf"\text{{{note}}}" if latex else f"<{note}>"
    blocks = recipe.blocks(field)
    if field.exact and recipe.has_open_sums:
        if len(text := _printed(expression(blocks, variables, field), latex)) <= 3 * SHOWN_CHARACTERS:
            return text
        return r"\text{long formula over all steps}" if latex else "<long formula over all steps>"
    shown: list[str] = []
    for block in blocks:
        for i in range(min(len(block), SHOWN_TERMS - len(shown))):
            if block.width < 400 and _is_short(block[i : i + 1]):
                (term,) = term_expressions(block[i : i + 1], variables, field)
                text = _printed(term, latex)
                if len(text) + sum(map(len, shown)) <= SHOWN_CHARACTERS:
                    shown.append(text)
    if hidden := sum(map(len, blocks)) - len(shown):
        note = f"{hidden:,} {'more' if shown else 'long'} {'terms' if hidden > 1 else 'term'}"
        shown.append(rf"\dots \text{{({note})}}" if latex else f"... ({note})")
    return " + ".join(shown).replace("+ -", "- ").replace("-  ", "- ") or "0"


def _is_short(block: Block) -> bool:
    """Whether a term's numbers are worth writing out. Python refuses to print a very long integer."""
    try:
        text = "".join(f"{value} " for part in block.parts for value in np.ravel(part) if not has_binary_digits(value))
    except ValueError:
        return False
    return len(text) < 20 * SHOWN_CHARACTERS and not re.search(rf"(?<!\d)\d{{{SHOWN_CHARACTERS}}}", text)


def _printed(term: Any, latex: bool) -> str:
    short = term.xreplace({number: sympy.Float(number, 6) for number in term.atoms(sympy.Float)})
    return sympy.latex(short) if latex else sympy.sstr(short, full_prec=False)
