"""LaTeX that fits on a page."""

import re
from collections.abc import Iterator
from typing import Any

import sympy

from symlmg.errors import InputError, LimitError
from symlmg.inputs.reading import read_count
from symlmg.inputs.types import Symbolic, Variables

from .abbreviation import Abbreviator
from .latex_printer import PagePrinter, as_text, breadth, ordered_terms
from .results_in_print import HasEntries, IsFunction, Statements


def _equation(left: str, expr: Any, names: Abbreviator) -> Iterator[str]:
    """A sum breaks across lines."""
    if isinstance(expr, str):
        yield f"{left} &= {expr}"
        return
    line, used = f"{left} &=", 0.0
    for i, term in enumerate(map(names.narrowed, ordered_terms(expr))):
        if i and used + breadth(term) > names.width:
            yield line
            line, used = r"&\quad", 0
        line += PagePrinter().summand(term, i == 0)
        used += breadth(term) + 2
    yield line


def _conditions(conditions: list[Any], names: Abbreviator, word: str) -> Iterator[str]:
    """Short ones share a line."""
    line, used = "", 0.0
    for condition in conditions:
        if isinstance(condition, str):
            text, size = condition, float(len(condition))
        else:
            condition = names.narrowed(condition)
            text, size = PagePrinter().doprint(condition), breadth(condition) + 8
        if line and used + size <= names.width:
            line, used = rf"{line},\quad {text}", used + size
            continue
        if line:
            yield line
        line, used = rf"\text{{{'and' if line else word}}} &\quad {text}", size
    if line:
        yield line


def _is_a_name(left: str) -> bool:
    """Whether a left side can stand as a factor in another formula."""
    return not re.search(r"\\text|[ (^]", left)


def _lines(equations: list[tuple[str, Any]], conditions: list[Any], width: int) -> list[str]:
    formulas = [value for value in (*(value for _, value in equations), *conditions) if not isinstance(value, str)]
    margin = max((len(re.sub(r"\\[A-Za-z]+|[\\{}_^,]", "", left)) for left, _ in equations), default=0)
    names = Abbreviator(formulas, max(width - max(margin - 6, 0), width / 2))
    # A left side that is also a symbol on the right belongs to an implicit equation, and defines nothing.
    labels = {value: left for left, value in equations[::-1] if left not in names.taken and _is_a_name(left)}
    labels = {value: left for value, left in labels.items() if not isinstance(value, str)}
    names.taken.update(left for left, _ in equations)
    short = dict(zip(formulas, names.without_repeats(labels)))
    lines = [line for left, value in equations for line in _equation(left, short.get(value, value), names)]
    stated = list(_conditions([short.get(c, c) for c in conditions], names, "if" if equations else ""))
    done = 0
    while done < len(names.definitions):
        symbol, meaning = list(names.definitions.items())[done]
        lines += _equation(sympy.latex(symbol), meaning, names)
        done += 1
    return lines + stated


def latex(
    obj: object, variables: Variables | None = None, *, name: str | Symbolic | None = None, width: int = 60
) -> str:
    """Any result, function, formula or list of conditions as an ``aligned`` block about ``width`` characters wide.

    Sums break across lines. Parts that repeat or are too wide for a line get names, which are defined below, and the
    conditions come last. A result shows the fields that it prints, with floats to six digits.

    Parameters
    ----------
    obj : what to typeset
    variables : for a function, the symbols of its coordinates
    name : the left side, as LaTeX or as a SymPy expression; by default a free letter. A result's fields have theirs.

    Examples
    --------
    >>> import sympy, symlmg as sl
    >>> print(sl.latex(sympy.Symbol("w") * sl.gaussian(1, cov=1), name="v(x)"))
    \\begin{aligned}
    v(x) &= w \\exp\\left(- \\frac{\\left(x - 1\\right)^{2}}{2}\\right)
    \\end{aligned}
    """
    if not isinstance(name, str | sympy.Basic | None):
        raise InputError(f"name is {name!r}; give the left side as LaTeX text or as a SymPy expression.")
    if variables is not None and not isinstance(obj, IsFunction):
        raise InputError("variables names the coordinates of a GaussPoly, and obj is not one; leave variables out.")
    width, statements = read_count(width, "width", least=20), Statements()
    try:
        statements.add("", obj, variables)
        equations = statements.labelled(name if isinstance(name, str | None) else sympy.latex(name))
        lines = _lines(equations, statements.conditions, width) or [
            as_text(str(obj) if isinstance(obj, HasEntries) else "none")
        ]
    except RecursionError:
        raise LimitError("obj is nested too deeply to print; derive fewer steps.") from None
    return "\\begin{aligned}\n" + " \\\\\n".join(lines) + "\n\\end{aligned}"
