"""``sum_{k < left} discount^k E l(x_k) + discount^left E final(x_left)``, where ``left`` is a formula or infinite.

Polynomials are summed in closed form where the powers of the dynamics have one. Any other term takes the usual Gaussian
step through the law of step ``k``, and stands for its sum over ``k``.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import sympy

from symlmg.algebra.canonical import common_center, coordinates_of, in_coordinates, tidy
from symlmg.algebra.factors.gates.gate import Gate
from symlmg.algebra.operations import through
from symlmg.algebra.polynomials import Monomial, basis_of
from symlmg.algebra.step import Transition, propagate
from symlmg.algebra.symbolic.assuming import assuming
from symlmg.algebra.symbolic.facts import Facts
from symlmg.algebra.symbolic.new_conditions import growth_conditions
from symlmg.algebra.symbolic.open_sums import Placement
from symlmg.algebra.symbolic.root_arithmetic import atoms_of, coefficients_in
from symlmg.algebra.symbolic.shortening import size
from symlmg.algebra.symbolic.to_sympy import expression
from symlmg.algebra.terms import Block, Blocks, centred, term
from symlmg.errors import InputError
from symlmg.fields import Array
from symlmg.fields.exact import EXACT
from symlmg.fields.ratio import generator
from symlmg.games.game_problem import Game
from symlmg.games.values.seen_states import Narrowed
from symlmg.games.values.series import stationary_law
from symlmg.games.values.stationary_values import MonomialStep, Stationary
from symlmg.lq.any_horizon.sequences import NotClosed
from symlmg.lq.conditions import Conditions, determinant, joined
from symlmg.lq.equations.bad_modes import seen_states

from .jump import Jump, as_sum, open_powers, whole
from .powers import RealSequences

Coefficients = dict[Monomial, Any]
#: The most divisors with symbols whose sums are brought over one denominator.
MOST_TOGETHER = 4


class OpenValues:
    """The exact terms of a constant game's values, for any number of steps that are left."""

    def __init__(self, game: Game) -> None:
        entire = Narrowed.whole(game, EXACT)
        self._narrowed = entire.narrowest() if game.steps is None else entire
        self.game, self.dynamics, self.n = game, self._narrowed.dynamics, self._narrowed.dynamics.n
        self.k, self.field = sympy.Dummy("k", integer=True, nonnegative=True), assuming(EXACT, (), game.system)
        self.family = RealSequences(self.field, self.k, game.free_symbols)
        self.discount = EXACT.array(game.criterion.discount).item()
        costs = self._narrowed.cost, game.final.blocks(EXACT)
        self.polynomials = [tuple(block for block in blocks if block.is_polynomial) for blocks in costs]
        self.others = [tuple(block for block in blocks if not block.is_polynomial) for blocks in costs]
        self._is_gaussian = game.system.is_gaussian and not any(c.is_random for c in self.dynamics.clipped(0))
        self._jumps: dict[bytes, Jump] = {}
        if any(self.others) and not game.system.is_gaussian:
            raise InputError(
                "Under mixture or scaled noise, only polynomial costs have a formula for any number of steps; give "
                "FiniteHorizon and t whole numbers."
            )

    def _seen_by(self, blocks: Blocks) -> Array:
        looked_at = np.isin(np.arange(self.n), [i for block in blocks for i in coordinates_of(block.forms)])
        return seen_states(self.dynamics.jumps(0, 2)[1].matrix[1:, 1:], looked_at)

    def _jump(self, blocks: Blocks) -> Jump:
        if (key := (seen := self._seen_by(blocks)).tobytes()) not in self._jumps:
            self._jumps[key] = Jump(self.dynamics.jumps(0, 2)[1], seen, self.family)
        return self._jumps[key]

    def _weight(self, steps: Any) -> Any:
        return EXACT.element(EXACT.to_sympy(self.discount) ** steps)

    def over(self, left: Any) -> Blocks:
        """The value with ``left`` steps to go."""
        running, final = self.others
        blocks = [piece for block in running for piece in self._summed(block, left)]
        blocks += [piece for block in final for piece in self._last(block, left)]
        if any(self.polynomials):
            center, formulas = self._polynomial
            basis = basis_of(self.n, formulas)
            row = [whole(formulas.get(m, sympy.S.Zero).xreplace({self.k: left})) for m in basis.monomials]
            blocks += tidy(
                replace(
                    term(self.n, EXACT, features=centred(center, EXACT)),
                    basis=basis,
                    coefficients=np.array([row], dtype=object),
                )
            )
        return tuple(blocks)

    def value(self, t: int) -> Blocks:
        """The stationary value. Under ``AverageCost`` each term of the series is less its limit."""
        blocks = list(self._stationary.blocks)
        for block in self.others[0]:
            blocks += self._summed(block, sympy.oo, self._limit(block) if self.discount == 1 else EXACT.zero)
        return self._narrowed.widened(tuple(blocks))

    @cached_property
    def _stationary(self) -> Stationary:
        return Stationary(self.game, Narrowed(self.dynamics, self.polynomials[0]).narrowest(), 0)

    @property
    def average(self) -> Any:
        return sum(map(self._limit, self.others[0]), self._stationary.average)

    def _limit(self, block: Block) -> Any:
        """The mean of some terms under the stationary law."""
        if not (seen := self._seen_by((block,))).any():
            return whole(expression((block,), [0] * self.n, EXACT))
        dynamics, columns = self.dynamics.measured_in(seen * 1.0), EXACT.eye(self.n)[:, seen]
        mean, cov = stationary_law(dynamics)
        law = Transition.of(EXACT.zeros((self.n, 0)), columns @ mean, columns, cov, EXACT)
        return whole(expression(through((block,), law, EXACT), [], EXACT))

    def _early_steps(self, block: Block) -> int:
        """The first steps, which the general term does not cover: noise has yet to blur an edge, or ``A`` to forget."""
        jump = self._jump((block,))
        early = max((1 + int(min(part.args, key=lambda side: side.has(self.k))) for part in jump.impulses), default=0)
        if (noise := jump.noise).size and (noise != 0).any() and _has_edges(block):
            return max(early, 1 if determinant(noise) != 0 else len(noise))
        return early

    def _moved(self, block: Block, steps: Any, weight: Any) -> list[Block]:
        """``weight * discount**steps * E term(x_steps)``. A formula for the steps is past the early ones."""
        if isinstance(steps, int):
            law = self.dynamics.jumps(0, steps + 1)[-1]
        else:
            jump = self._jump((block,))
            law = jump.at(steps, late=True, expanded=len(jump.noise) > 1 and _has_gates(block))
            self.family.denominators += jump.denominators
        pieces = propagate(block, [law], EXACT) if weight != 0 else ()
        scaled = (piece.scaled(EXACT.ones(()) * weight * self._weight(steps)) for piece in pieces)
        return [part for piece in scaled for part in tidy(piece)]

    def _summed(self, block: Block, count: Any, limit: Any = 0) -> list[Block]:
        early = self._early_steps(block)
        weights = [_where(count > step) for step in range(early)]
        blocks = [piece for step, weight in enumerate(weights) for piece in self._moved(block, step, weight)]
        each = generator(Placement(self.k, sympy.S(early), (sympy.Max(count, early) if early else count) - 1))
        blocks += self._moved(block, self.k, each)
        if limit != 0:
            blocks += [term(self.n, EXACT, coefficients=-EXACT.ones(1) * limit * w) for w in (each, early) if w != 0]
        return blocks

    def _last(self, block: Block, left: Any) -> list[Block]:
        early = self._early_steps(block)
        blocks = [piece for step in range(early) for piece in self._moved(block, step, _where(sympy.Eq(left, step)))]
        return blocks + self._moved(block, left, _where(left >= early) if early else EXACT.one)

    @cached_property
    def _polynomial(self) -> tuple[Array, Coefficients]:
        """A centre, and the formulas in ``k`` for the coefficients about it. The shorter of two is taken."""
        centers = [common_center((*self.polynomials[0], *self.polynomials[1]), EXACT)]
        centers += [EXACT.zeros(self.n)] * bool((centers[0] != 0).any())
        derive = self._by_jumps if self._is_gaussian else self._by_monomials
        return min(((center, derive(center)) for center in centers), key=lambda pair: sum(map(size, pair[1].values())))

    def _coefficients(self, blocks: Blocks, law: Transition, center: Array) -> Coefficients:
        found: Coefficients = {}
        for piece in (piece for block in blocks for piece in propagate(block, [law], EXACT)):
            plain = in_coordinates(piece, np.tile(center, (len(piece), 1)), np.arange(self.n), EXACT)
            totals = (plain.coefficients * EXACT.sqrt(plain.radicand)[:, None]).sum(axis=0)
            found |= {monomial: found.get(monomial, 0) + c for monomial, c in zip(plain.basis.monomials, totals)}
        return found

    def _by_jumps(self, center: Array) -> Coefficients:
        found: Coefficients = {}
        for blocks, is_running in zip(self.polynomials, (True, False)):
            if not blocks:
                continue
            jump = self._jump(blocks)
            try:
                formulas = self._closed_coefficients(blocks, jump, center, is_running)
            except NotClosed:
                terms = self._coefficients(blocks, jump.at(self.k), center)
                formulas = {monomial: self._open(EXACT.to_sympy(c), is_running) for monomial, c in terms.items()}
            found |= {monomial: found.get(monomial, 0) + formula for monomial, formula in formulas.items()}
        return found

    def _closed_coefficients(self, blocks: Blocks, jump: Jump, center: Array, is_running: bool) -> Coefficients:
        if jump.sequences is None:
            raise NotClosed
        law, meanings = jump.in_names()
        apart = meanings if sum(bool(part.free_symbols) for part in set(jump.denominators)) > MOST_TOGETHER else ()
        return {
            monomial: sum(self._closed(jump.sequence_of(part, meanings), is_running) for part in _apart(c, apart))
            for monomial, c in self._coefficients(blocks, law, center).items()
        }

    def _by_monomials(self, center: Array) -> Coefficients:
        """Any noise moves the coefficients by one matrix."""
        found: Coefficients = {}
        for blocks, is_running in zip(self.polynomials, (True, False)):
            step = MonomialStep(blocks, center, self.dynamics)
            try:
                formulas = [self._closed(c, is_running) for c in self.family.powers(step.matrix) @ step.cost]
            except NotClosed:
                formulas = [
                    self._open(c, is_running) for c in open_powers(step.matrix, self.k) @ EXACT.restore(step.cost)
                ]
            found |= {m: found.get(m, 0) + formula for m, formula in zip(step.basis.monomials, formulas)}
        return found

    def _closed(self, sequence: Any, is_running: bool) -> Any:
        family = self.family
        if is_running:
            return family.written(family.basic(EXACT.one).convolved(sequence * family.basic(self.discount)))
        return EXACT.to_sympy(self.discount) ** self.k * family.written(sequence)

    def _open(self, formula: Any, is_running: bool) -> Any:
        formula = EXACT.to_sympy(self.discount) ** self.k * formula
        return as_sum(formula, self.k, self.k) if is_running else formula

    def distinct_rates(self, known: Conditions) -> Conditions:
        """Where the closed sums that have been written so far divide by no zero, unless the ``known`` ones say so."""
        facts, found = Facts(condition for condition in known if size(condition) < 20), []
        for divisor in dict.fromkeys(self.family.denominators):
            if divisor.free_symbols and 0 in facts.signs(divisor):
                number, rest = divisor.as_coeff_Add()
                found.append(sympy.Ne(-rest, number) if rest.could_extract_minus_sign() else sympy.Ne(rest, -number))
        return joined(found)

    def finite(self, steps: Any) -> Conditions:
        """Where growing exponents have a finite mean. The covariance only grows, so the last step decides."""
        times = zip(self.others, (steps - 1, steps))
        return joined(*(growth_conditions(blocks, self._jump(blocks).at(last)) for blocks, last in times if blocks))


def _apart(polynomial: Any, names: Collection[Any]) -> list[Any]:
    """Many states' sums are closed one by one, since over a common denominator they would fill pages."""
    parts = []
    for name in [name for name in names if name in atoms_of(polynomial)]:
        rest = coefficients_in(polynomial, name)[0]
        parts.append(polynomial - rest)
        polynomial = rest
    return [*parts, polynomial]


def _has_gates(block: Block) -> bool:
    return any(isinstance(factor, Gate) for factor in block.factors)


def _has_edges(block: Block) -> bool:
    """Whether a gate may have no blur of its own in some direction."""
    blurs = (blur for factor in block.factors if isinstance(factor, Gate) for blur in factor.blur)
    return any(determinant(blur) == 0 for blur in blurs)


def _where(condition: Any) -> Any:
    return generator(Placement(condition)) if condition.free_symbols else EXACT.one * int(bool(condition))
