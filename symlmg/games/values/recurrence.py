"""The one-step update of a term, as formulas in the term's own symbols."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy

from symlmg.algebra.polynomials import full_basis
from symlmg.algebra.step import propagate
from symlmg.algebra.symbolic.to_sympy import expression, state_symbols
from symlmg.algebra.terms import term
from symlmg.errors import InputError
from symlmg.fields import Array
from symlmg.fields.exact import EXACT, root
from symlmg.games.game_problem import Game
from symlmg.inputs.durations import read_step
from symlmg.inputs.reading import read_count
from symlmg.models.records import Record

from .limited_passive import no_closed_form
from .transitions import Dynamics

MOST_SYMBOLS = 40


@dataclass(frozen=True, eq=False, repr=False)
class Recurrence(Record):
    """``discount * E term(x+)`` is ``term.subs(update, simultaneous=True)``."""

    variables: tuple[Any, ...]
    term: Any
    update: dict[Any, Any]

    def _shown(self) -> list[tuple[str, Any]]:
        return [("term", self.term), *((f"next {symbol}", value) for symbol, value in self.update.items())]


def recurrence(game: Game, rank: int, degree: int, t: int | None) -> Recurrence:
    if not game.system.is_gaussian:
        raise InputError("Under mixture or scaled noise one term becomes several, so it has no recurrence.")
    if game.passive.limits is not None:
        raise no_closed_form("the term is a general one")
    n, taken = game.system.dim, set(map(str, game.free_symbols))
    rank, degree = read_count(rank, "rank", most=min(n, 2)), read_count(degree, "degree")
    basis = full_basis(n if degree else 0, degree)
    read_count((rank + basis.count) * (n + 1) + len(basis), "The number of symbols in the term", most=MOST_SYMBOLS)

    def symbols(stem: str, *shape: int) -> Array:
        while any(name.startswith(stem + "_") for name in taken):
            stem += "t"
        names = [f"{stem}_{''.join(map(str, index))}" for index in np.ndindex(shape)]
        return np.array([sympy.Symbol(name, real=True) for name in names], dtype=object).reshape(shape)

    L, r, d = symbols("L", rank, n), symbols("r", rank), symbols("d", rank)
    F, f, c = symbols("F", basis.count, n), symbols("f", basis.count), symbols("c", len(basis))
    parts = {
        "rows": np.column_stack([-r, L]),
        "weights": 1 / d,
        "features": np.column_stack([-f, F]),
        "coefficients": c,
    }
    block = term(n, EXACT, basis, **{name: EXACT.array(part) for name, part in parts.items()})
    t = read_step(t, game.steps if game.dynamics_vary else None)
    (after,) = propagate(block, Dynamics(game.system, game.passive, EXACT).passive(t), EXACT)
    after = after.scaled(EXACT.array(game.criterion.discount))
    pairs = [(L, after.rows[..., 1:]), (r, -after.rows[..., 0]), (d, 1 / after.weights)]
    pairs += [(F, after.features[..., 1:]), (f, -after.features[..., 0])]
    update = {s: value for old, new in pairs for s, value in zip(old.flat, EXACT.restore(new).flat)}
    update |= dict(zip(c, EXACT.restore(after.coefficients[0]) * root(EXACT.to_sympy(after.radicand[0]))))
    variables = state_symbols(n, game.free_symbols)
    return Recurrence(variables, expression((block,), variables, EXACT), update)
