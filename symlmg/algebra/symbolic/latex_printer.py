"""SymPy's LaTeX, set as authors set it, and an estimate of how wide it comes out."""

import re
from functools import lru_cache
from typing import Any

import sympy
from sympy.printing.latex import LatexPrinter, latex_escape, translate
from sympy.printing.precedence import PRECEDENCE, precedence

READ_OFF = (sympy.Trace, sympy.Determinant)


@lru_cache(maxsize=1 << 16)
def breadth(expr: Any) -> float:
    """About how many characters wide an expression is set."""
    if isinstance(expr, sympy.MatrixBase):
        return sum(2 + max(map(breadth, expr[:, j]), default=0) for j in range(expr.cols))
    if isinstance(expr, sympy.Identity | sympy.ZeroMatrix):
        return 1.5
    if isinstance(expr, sympy.MatrixSymbol) or expr.is_Atom:
        if expr.is_Rational:  # Python refuses to print a very long integer.
            return 1 + 0.3 * max(abs(expr.p), expr.q).bit_length() // 1
        name = sympy.sstr(expr, full_prec=False)
        words = sum(map(len, re.findall(r"\\(?:operatorname|mathrm){(.*?)}", name)))
        letters = re.sub(r"[A-Za-z]+", "x", re.sub(r"\\(operatorname|mathrm){.*?}|[_{}\\]", "", name))
        return words + (len(letters) if expr.is_Number else 0.4 * expr.is_Matrix + 0.3 + 0.7 * len(letters))
    if expr.is_Add:
        return sum(2 + breadth(arg) for arg in expr.args) - 2
    if expr.is_Piecewise:
        return 6 + max(breadth(pair.expr) for pair in expr.args) + max(breadth(pair.cond) for pair in expr.args)
    if expr.is_Mul and not expr.is_Matrix and not any(map(_is_upright, expr.args)):
        above, below = sympy.fraction(expr, exact=True)
        if below != 1:
            return max(breadth(above), breadth(below))
    if isinstance(expr, sympy.Sum):
        return 5 + breadth(expr.function)
    if expr.is_Matrix and not type(expr).__module__.startswith("sympy."):  # A series or an integral.
        return 12 + 2 * sum(map(breadth, expr.args))
    is_marked = expr.is_Pow or isinstance(expr, sympy.Transpose | sympy.Inverse | sympy.Determinant)
    own = 1 if is_marked else 3 if expr.is_Function or isinstance(expr, sympy.Trace) else 0
    own -= isinstance(expr, sympy.Trace) and expr.arg.rows == 1
    return own + sum(2 * arg.is_Add + breadth(arg) for arg in expr.args)


def _is_bare(factor: Any) -> bool:
    """A product of matrices that is read as a scalar has no brackets of its own."""
    return isinstance(factor, sympy.Trace) and precedence(factor) < PRECEDENCE["Mul"]


def _is_upright(factor: Any) -> bool:
    """Whether a factor is too large to stand in a fraction."""
    if factor.is_Add:
        return any(_is_upright(part) for term in factor.args for part in sympy.Mul.make_args(term))
    is_power = factor.is_Pow and isinstance(factor.base, READ_OFF if factor.exp.is_positive else sympy.Determinant)
    if isinstance(factor, sympy.log):
        return isinstance(factor.args[0], READ_OFF)
    return isinstance(factor, (sympy.exp, *READ_OFF)) or is_power


def ordered_terms(expr: Any) -> list[Any]:
    """A sum does not start with a minus sign. Matrices go from short to long, after any that multiply a column."""
    if not expr.is_Add:
        return [expr]
    if expr.is_Matrix:
        return sorted(expr.args, key=lambda term: (_is_negative(term), not _is_map_of_column(term), breadth(term)))
    terms = expr.as_ordered_terms()
    first = next((i for i, term in enumerate(terms) if not _is_negative(term)), 0)
    return [terms[first], *terms[:first], *terms[first + 1 :]]


def _is_map_of_column(term: Any) -> bool:
    """As ``A x``, and unlike a correction such as ``P C' M^-1 e``."""
    return term.cols == 1 and term.is_Mul and not any(isinstance(factor, sympy.Inverse) for factor in term.args)


def _is_negative(term: Any) -> bool:
    return any(part.is_Number and part.is_negative for part in (term.args if term.is_Mul else [term]))


class PagePrinter(LatexPrinter):
    def _print_ExpBase(self, expr: Any, exp: str | None = None) -> str:
        """Exponents are too large here to be set small."""
        return self._do_exponent(rf"\exp\left({self._print(expr.args[0])}\right)", exp)

    def _print_Identity(self, expr: Any) -> str:
        return "I"

    def _print_Add(self, expr: Any, order: Any = None) -> str:
        return "".join(self.summand(term, i == 0) for i, term in enumerate(ordered_terms(expr))).strip()

    _print_MatAdd = _print_Add

    def summand(self, term: Any, is_first: bool) -> str:
        text = self._print(term)
        if term.is_Add or (not is_first and not term.is_Mul and not term.is_Number and text.startswith("-")):
            text = rf"\left({text}\right)"
        if is_first:
            return f" {text}"
        return f" - {text[1:].lstrip()}" if text.startswith("-") else f" + {text}"

    def _print_Pow(self, expr: Any) -> str:
        if isinstance(expr.base, sympy.Determinant) and expr.exp.is_Rational:
            return f"{self._print(expr.base)}^{{{expr.exp}}}"
        return super()._print_Pow(expr)

    def _print_log(self, expr: Any, exp: str | None = None) -> str:
        if isinstance(expr.args[0], sympy.Determinant) and exp is None:
            return rf"\log {self._print(expr.args[0])}"
        return super()._print_log(expr, exp)

    def _bracketed(self, expr: Any, is_needed: bool) -> str:
        return rf"\left({self._print(expr)}\right)" if is_needed else self._print(expr)

    def _in_front(self, scalar: Any) -> str:
        sign, size = ("- ", -scalar) if _is_negative(scalar) else ("", scalar)
        return sign + ("" if size == 1 else self._bracketed(size, size.is_Add) + " ")

    def _print_Mul(self, expr: Any) -> str:
        """SymPy sends negative powers here too."""
        upright = [factor for factor in expr.args if _is_upright(factor)] if expr.is_Mul else []
        if not any(factor.has(*READ_OFF) for factor in upright):
            return super()._print_Mul(expr)
        upright.sort(key=lambda factor: (factor.is_Add, not factor.is_Pow, not isinstance(factor, sympy.exp)))
        is_crowded = sum(map(_is_bare, upright)) > 1
        texts = (self._bracketed(f, f.is_Add or (is_crowded and _is_bare(f))) for f in upright)
        return self._in_front(sympy.Mul(*(f for f in expr.args if f not in upright))) + " ".join(texts)

    def _print_MatMul(self, expr: Any) -> str:
        factors = [self._bracketed(arg, arg.is_Add or arg.is_Mul) for arg in expr.args if arg.is_Matrix]
        scalar = sympy.Mul(*(arg for arg in expr.args if not arg.is_Matrix))
        front = (
            self._bracketed(scalar, True) + " "
            if any(map(_is_bare, sympy.Mul.make_args(scalar)))
            else self._in_front(scalar)
        )
        return front + " ".join(factors)


def as_text(words: str) -> str:
    escaped = latex_escape(" ".join(words.split())).replace("<", r"\textless{}").replace(">", r"\textgreater{}")
    return rf"\text{{{escaped}}}"


def as_label(label: str) -> str:
    """A field such as ``adversary_K[0]``, with its letters as mathematics and its words as text."""
    stem, index = re.fullmatch(r"(.*?)(?:\[([^\[\]]*)\])?", label, re.DOTALL).groups()  # type: ignore[union-attr]
    *words, last = re.sub(r"(?<=[a-z]{3})_(?=[A-Za-z])", " ", stem).split() or [""]
    head = re.match(r"[A-Za-z]*", last).group()  # type: ignore[union-attr]
    is_symbol = re.fullmatch(r"[\w'{}+-]+", last) and (len(head) == 1 or translate(head) != head)
    if not is_symbol:
        text = rf"\operatorname{{{last}}}" if not words and last.isalpha() else as_text(" ".join([*words, last]))
    elif words == ["next"]:
        text = rf"{{{sympy.latex(sympy.Symbol(last))}}}_{{\mathrm{{next}}}}"
    else:
        text = (as_text(" ".join(words)) + r"\ " if words else "") + sympy.latex(sympy.Symbol(last))
    return text if index is None else f"{{{text}}}_{{{index}}}" if "_" in text else f"{text}_{{{index}}}"
