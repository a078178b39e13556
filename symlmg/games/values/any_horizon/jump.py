"""The passive law of the state ``k`` steps on, for a symbol ``k``."""

from typing import Any

import numpy as np
import sympy

from symlmg.algebra.step import Transition
from symlmg.algebra.symbolic.open_sums import index_symbol
from symlmg.algebra.symbolic.root_arithmetic import atoms_of, coefficients_in, length
from symlmg.algebra.symbolic.step_ranges import StepSum
from symlmg.fields import Array
from symlmg.fields.base import elementwise
from symlmg.fields.exact import EXACT
from symlmg.fields.ratio import generator
from symlmg.lq.any_horizon.sequences import Modes, NotClosed
from symlmg.lq.conditions import components
from symlmg.lq.equations.bad_modes import seen_states

from .powers import PowerElement, RealSequences


def whole(expr: Any) -> Any:
    """An element that is never multiplied out, so that it prints as it is written. Single powers stay related."""
    expr = sympy.S(expr)
    return generator(expr) if expr.free_symbols and expr.has(sympy.Add) else EXACT.element(expr)


def as_sum(term: Any, k: Any, count: Any) -> Any:
    """The sum of ``term`` over ``k < count``."""
    index = index_symbol("j", term.atoms(sympy.Symbol) | count.free_symbols)
    number, term = term.as_coeff_Mul()
    return number and number * StepSum(term.xreplace({k: index}), (index, 0, count - 1))


def open_powers(A: Array, k: Any) -> Array:
    """``A**k`` where it has no closed form. Each entry is that of the smallest matrix that decides it."""
    powers, states = np.full(A.shape, sympy.S.Zero), np.arange(len(A))
    for i, j in np.ndindex(A.shape):
        if between := list(np.flatnonzero(seen_states(A, states == i) & seen_states(A.T, states == j))):
            part = EXACT.result(A[np.ix_(between, between)])
            powers[i, j] = PowerElement(part, k, between.index(i), between.index(j)) if part.rows > 1 else part[0] ** k
    return powers


def _with_whole_poles(A: Array, family: RealSequences) -> Array:
    """A pole such as ``a - b K`` is never multiplied out."""
    A = A.copy()
    for i, *others in components(A):
        if not others and length(A[i, i]) > 1:
            A[i, i] = family.field.name_for(family.field.result(A[i, i]), family.field.sign(A[i, i]))
    return A


class Jump:
    """``[b_k, A_k, W_k]`` side by side, as ``formulas``, and as ``sequences`` if they have a closed form."""

    def __init__(self, step: Transition, seen: Array, family: RealSequences) -> None:
        """Only the states that are ``seen`` are followed."""
        self.family, self.n, k, kept = family, len(seen), family.k, np.ix_(seen, seen)
        A, b, W = step.matrix[1:, 1:][kept], step.matrix[1:, 0][seen], step.weights[kept]
        self.noise, known = W, len(family.denominators)
        places = np.ix_(seen, np.r_[True, seen, seen])
        self.formulas = np.full((self.n, 1 + 2 * self.n), sympy.S.Zero)
        self.sequences: Array | None = np.full(self.formulas.shape, Modes(family, []))
        try:
            P, always = family.powers(_with_whole_poles(A, family)), family.basic(EXACT.one)
            sums = (elementwise(always.convolved, terms) for terms in (P @ b[:, None], P @ W @ P.T))
            self.sequences[places] = np.hstack([next(sums), P, next(sums)])
            self.formulas = elementwise(family.written, self.sequences)
        except NotClosed:
            P, b, W, self.sequences = open_powers(A, k), EXACT.restore(b), EXACT.restore(W), None
            sums = (elementwise(lambda term: as_sum(term, k, k), terms) for terms in (P @ b[:, None], P @ W @ P.T))
            self.formulas[places] = np.hstack([next(sums), P, next(sums)])
        self.denominators = family.denominators[known:]
        del family.denominators[known:]
        lower = np.tril_indices(self.n, -1)
        self.formulas[:, 1 + self.n :][lower] = self.formulas[:, 1 + self.n :].T[lower]

    def _law(self, entries: Array) -> Transition:
        n = self.n
        return Transition.of(entries[:, 1 : 1 + n], entries[:, 0], EXACT.eye(n), entries[:, 1 + n :], EXACT)

    @property
    def impulses(self) -> set[Any]:
        """What a singular matrix adds at the first few steps."""
        return {part for entry in self.formulas.flat for part in entry.atoms(sympy.KroneckerDelta)}

    def at(self, steps: Any, *, late: bool = False, expanded: bool = False) -> Transition:
        """The law after so many ``steps``, which if ``late`` are past all impulses. ``expanded`` entries can cancel."""
        gone = dict.fromkeys(self.impulses if late else (), sympy.S.Zero)
        entries = elementwise(lambda entry: entry.xreplace(gone).xreplace({self.family.k: steps}), self.formulas)
        return self._law(elementwise(EXACT.element if expanded else whole, entries))

    def in_names(self) -> tuple[Transition, dict[Any, Modes]]:
        """The law with a name for each entry that varies, and the sequence behind each name."""
        assert self.sequences is not None
        names = {entry: sympy.Dummy() for entry in self.formulas.flat if entry.has(self.family.k)}
        meanings = {names[entry]: own for entry, own in zip(self.formulas.flat, self.sequences.flat) if entry in names}
        return self._law(elementwise(lambda entry: EXACT.element(names.get(entry, entry)), self.formulas)), meanings

    def sequence_of(self, polynomial: Any, meanings: dict[Any, Modes]) -> Modes:
        """What a polynomial in those names stands for."""
        name = next((atom for atom in atoms_of(polynomial) if atom in meanings), None)
        if name is None:
            return self.family.basic(EXACT.one) * polynomial
        total = Modes(self.family, [])
        for coefficient in reversed(coefficients_in(polynomial, name)):
            total = total * meanings[name] + self.sequence_of(coefficient, meanings)
        return total
