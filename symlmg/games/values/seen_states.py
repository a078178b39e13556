"""A stationary game in the combinations of states that its cost ever sees.

A cost on differences never sees the common mode, which may then be unstable, or far from the origin.
"""

from typing import NamedTuple

import numpy as np

from symlmg.algebra import polynomials
from symlmg.algebra.canonical import common_center
from symlmg.algebra.terms import Block, Blocks
from symlmg.fields import Array, Field
from symlmg.games.game_problem import Game
from symlmg.lq.equations.seen_subspace import View, narrow_view

from .transitions import Dynamics, composed


class Narrowed(NamedTuple):
    """The dynamics and the cost in the view's coordinates; with no view, in the state's own."""

    dynamics: Dynamics
    cost: Blocks
    view: View | None = None

    @classmethod
    def whole(cls, game: Game, field: Field) -> "Narrowed":
        return cls(Dynamics(game.system, game.passive, field), game.cost.blocks(field))

    @property
    def has_mixed_terms(self) -> bool:
        """Whether the cost is written in combinations of states, which a view keeps from being multiplied out."""
        return any(((block.forms[..., 1:] != 0).sum(axis=-1) > 1).any() for block in self.cost)

    def narrowest(self) -> "Narrowed":
        """States that are merely left out need no view: the zeros of the matrices show them."""
        dynamics, field, n = self.dynamics, self.dynamics.field, self.dynamics.n
        rows = np.concatenate([field.zeros((0, n)), *(_slopes(block, field) for block in self.cost)])
        plants = np.hstack([dynamics.A, dynamics.B]), *(form[:, 1:] for form in dynamics.scaled)
        view = narrow_view(rows, [plant[:, :n] - plant[:, n:] @ dynamics.K for plant in plants], field)
        return self.through(view) if view and view.mixes else self

    def through(self, view: View) -> "Narrowed":
        field = self.dynamics.field
        back = view.beside(0, field)
        # Of the states that look alike, those through the cost's centre keep its digits.
        center = common_center(self.cost, field)
        back[1:, 0] = center - view.back @ (view.into @ center)
        return Narrowed(self.dynamics.seen_through(view), composed(self.cost, back), view)

    def widened(self, blocks: Blocks) -> Blocks:
        """Terms in the view's coordinates, as terms in the state."""
        return composed(blocks, self.view.affine(self.dynamics.field)) if self.view else blocks


def _slopes(block: Block, field: Field) -> Array:
    """Linear forms through which alone the terms depend on the state."""
    forms = [block.rows[..., 1:], block.growth[..., 1:], *(factor.forms[..., 1:] for factor in block.factors)]
    if block.basis.degree:
        partials = polynomials.differentiate(block.basis, block.coefficients, field)[1]
        forms.append(partials.mT @ block.features[..., 1:])
    return np.concatenate(forms, axis=1).reshape(-1, block.dim)
