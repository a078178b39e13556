"""Guarded divisions, such as ``sin(w) / w`` with one at zero. A guard gives the value there, but not the slope."""

from typing import Any

import sympy

#: The guard's value must be the limit to this share. Otherwise it is a jump, and is left alone.
CONTINUOUS = 1e-9


def with_slopes(expr: Any, variables: tuple[Any, ...]) -> Any:
    """The same values, with each guard's branch completed by the next two terms of the other branch's series."""
    if not expr.has(sympy.Eq, sympy.Ne):
        return expr
    return expr.replace(sympy.Piecewise, lambda *branches: _completed(sympy.Piecewise(*branches), variables))


def _completed(choice: Any, variables: tuple[Any, ...]) -> Any:
    if not isinstance(choice, sympy.Piecewise) or len(choice.args) != 2:
        return choice
    (value, condition), (formula, _) = choice.args
    if isinstance(condition, sympy.Ne):
        value, formula = formula, value
    elif not isinstance(condition, sympy.Eq):
        return choice
    gap, step = condition.lhs - condition.rhs, sympy.Dummy("step", positive=True)
    for variable in variables:
        if gap.has(variable) and not (rate := gap.diff(variable)).has(*variables):
            terms = _series((formula - value).subs(variable, step - gap.subs(variable, 0) / rate), step, formula)
            return sympy.Piecewise((value + terms.subs(step, gap / rate), sympy.Eq(gap, 0)), (formula, True))
    return choice


def _series(difference: Any, step: Any, formula: Any) -> Any:
    """The first and second order, if the difference is smooth and starts at zero; otherwise nothing."""
    # With floats, SymPy's series holds both cos(x) and cos(1.0*x), which do not cancel.
    exact = difference.xreplace({number: sympy.Rational(number) for number in difference.atoms(sympy.Float)})
    try:
        series = sympy.expand(sympy.series(exact, step, 0, 3).removeO())
    except (NotImplementedError, ValueError, TypeError, sympy.PoleError):
        return sympy.S.Zero
    if not series.is_polynomial(step):
        return sympy.S.Zero
    # Floats may not cancel exactly, so the limit is judged at one arbitrary point.
    symbols = sympy.ordered(formula.free_symbols | series.free_symbols)
    point = {symbol: 0.3 + 1 / (7 + i) for i, symbol in enumerate(symbols)}
    jump, size = (abs(part.subs(point).evalf()) for part in (series.coeff(step, 0), formula))
    if not (jump.is_finite and size.is_finite and jump <= CONTINUOUS * size):
        return sympy.S.Zero
    return series.coeff(step, 1) * step + series.coeff(step, 2) * step**2
