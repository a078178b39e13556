"""LaTeX that fits on a page."""

import itertools
import re
from typing import Any

import sympy
from sympy.printing.latex import LatexPrinter

from symlmg.algebra.gausspoly import GaussPoly
from symlmg.errors import InputError, LimitError
from symlmg.inputs.reading import read_count

from .new_conditions import open_conditions

MOST_TERMS = 200


class _Printer(LatexPrinter):
    def _print_ExpBase(self, expr: Any, exp: str | None = None) -> str:
        """Exponents are too large here to be set small."""
        return self._do_exponent(rf"\exp\left({self._print(expr.args[0])}\right)", exp)


def _breadth(expr: Any) -> float:
    """About how many characters wide an expression is set."""
    if isinstance(expr, sympy.MatrixBase):
        return sum(2 + max(map(_breadth, expr[:, j])) for j in range(expr.cols))
    if isinstance(expr, sympy.MatrixSymbol):
        return _breadth(expr.args[0])
    if expr.is_Atom:
        return max(map(len, re.sub(r"[A-Za-z]+", "x", str(expr)).split("/")))
    if expr.is_Add:
        return sum(2 + _breadth(arg) for arg in expr.args) - 2
    is_scalar = isinstance(expr, sympy.Expr) and not expr.is_Matrix
    above, below = sympy.fraction(expr, exact=True) if is_scalar and not expr.has(sympy.exp) else (expr, 1)
    if below != 1:
        return max(_breadth(above), _breadth(below))
    own = 1 if expr.is_Pow else 3 if expr.is_Function else 0
    brackets = sum(2 for arg in expr.args if arg.is_Add)
    return own + brackets + sum(map(_breadth, expr.args))


def _nameable_parts(expr: Any) -> list[Any]:
    """The sums inside an expression or, if it has none, all parts that are wider than a name."""
    _, *parts = sympy.preorder_traversal(expr)
    parts = [part for part in parts if isinstance(part, sympy.Expr) and not part.is_Matrix and not part.is_Atom]
    return [part for part in parts if part.is_Add] or [part for part in parts if _breadth(part) > 4]


def _summands(expr: Any) -> list[Any]:
    if isinstance(expr, sympy.MatAdd):
        return sorted(expr.args, key=lambda term: term.could_extract_minus_sign())
    return expr.as_ordered_terms() if expr.is_Add else [expr]


def latex(obj: Any, variables: Any = None, *, name: str = "f", width: int = 60) -> str:
    """A ``GaussPoly``, an expression or a matrix as an ``aligned`` block about ``width`` characters wide.

    Sums break across lines, and parts too wide for a line get names, which are defined below.

    >>> import sympy, symlmg as sl
    >>> print(sl.latex(sympy.Symbol("w") * sl.gaussian(1, cov=1), name="v(x)"))
    \\begin{aligned}
    v(x) &= w \\exp\\left(- \\frac{\\left(x - 1\\right)^{2}}{2}\\right)
    \\end{aligned}
    """
    if not isinstance(name, str | sympy.Basic):
        raise InputError(f"name is {name!r}; give the left side as LaTeX text or as a SymPy expression.")
    name = name if isinstance(name, str) else sympy.latex(name)
    width = read_count(width, "width", least=20)
    conditions = open_conditions(getattr(obj, "conditions", ())) if hasattr(obj, "free_symbols") else []
    if isinstance(obj, GaussPoly):
        if obj.term_count > MOST_TERMS:
            raise LimitError(
                f"obj has {obj.term_count:,} terms, past the limit of {MOST_TERMS} for print; show its recurrence "
                "instead."
            )
        obj = obj.to_sympy(variables)
    elif variables is not None:
        raise InputError("variables names the coordinates of a GaussPoly, and obj is not one; leave variables out.")
    if not isinstance(obj, sympy.Expr | sympy.MatrixBase):
        raise InputError(f"obj is a {type(obj).__name__}; give a GaussPoly, a SymPy expression or a SymPy matrix.")
    taken = set(map(str, obj.free_symbols))
    named: dict[Any, Any] = {}
    fresh = (symbol for i in itertools.count(1) if str(symbol := sympy.Symbol(f"c_{i}")) not in taken)

    def narrowed(expr: Any) -> Any:
        """Name the widest brackets until the rest fits."""
        while _breadth(expr) > width and (parts := _nameable_parts(expr)):
            widest = max(parts, key=_breadth)
            named[widest] = named.get(widest) or next(fresh)
            expr = expr.xreplace({widest: named[widest]})
        return expr

    def equation(left: str, expr: Any) -> list[str]:
        lines, used = [f"{left} &="], 0.0
        for i, term in enumerate(_summands(expr)):
            term = narrowed(term)
            text = _Printer().doprint(term)
            if i and used + _breadth(term) > width:
                lines, used = [*lines, r"&\quad"], 0
            lines[-1] += f" + {text}" if i and not text.startswith("-") else f" {text}"
            used += _breadth(term) + 2
        return lines

    lines, done = equation(name, sympy.ImmutableMatrix(obj) if isinstance(obj, sympy.MatrixBase) else obj), 0
    for i, condition in enumerate(conditions):
        stated = (
            condition.func(*map(narrowed, condition.args), evaluate=False) if condition.is_Relational else condition
        )
        lines.append(rf"\text{{{'and' if i else 'if'}}} &\quad {_Printer().doprint(stated)}")
    while done < len(named):
        part, symbol = list(named.items())[done]
        lines, done = lines + equation(sympy.latex(symbol), part), done + 1
    return "\\begin{aligned}\n" + " \\\\\n".join(lines) + "\n\\end{aligned}"
