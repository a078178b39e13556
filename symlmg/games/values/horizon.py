"""Finite-horizon values ``v_t = l_t + discount * E v_{t+1}(x+)``, with ``u`` from the passive policy.

A Gaussian cost term reaches ``v_t`` in one jump, and when nothing varies in time all ``v_t`` share the
``O(T)`` distinct terms. Polynomials merge into one term, so they follow the recursion itself, as does
everything under mixture or scaled noise.
"""

from typing import Any

import numpy as np

from symlmg.algebra.canonical import merge
from symlmg.algebra.step import propagate
from symlmg.algebra.terms import Block, Blocks, by_shape, check_count, stack
from symlmg.errors import LimitError
from symlmg.fields import FLOAT, Array, Field
from symlmg.games.game_problem import Game

from .transitions import Dynamics, discount_powers

#: A value with no more terms than this has its like terms merged, as all exact values do.
MERGED_TERMS = 64
#: Mixture noise multiplies the terms at each step.
MOST_MIXED_TERMS = 200_000

#: A block, and for each time the first and the end of its terms that count then.
Segment = tuple[Block, Array, Array]


class Horizon:
    """The values of one game in one field."""

    def __init__(self, game: Game, field: Field) -> None:
        assert game.steps is not None
        self.game, self.field, self.steps = game, field, game.steps
        self.dynamics = Dynamics(game.system, game.passive, field)
        self.discount = field.array(game.criterion.discount)
        self.shares = game.is_constant
        self._recursed = {self.steps: self._cost(self.steps, jumping=False)}
        self._shared: tuple[int, Blocks, Blocks] = (-1, (), ())

    def _cost(self, t: int, *, jumping: bool) -> Blocks:
        """The terms of a cost that jump, or the others."""
        gaussian = self.game.system.is_gaussian
        blocks = self.game.cost_at(t).blocks(self.field)
        return tuple(block for block in blocks if (gaussian and not block.is_polynomial) == jumping)

    def value(self, t: int) -> Blocks:
        left = self.steps - t
        if self.shares:
            jumped = [block[start:stop] for block, start, stop in self._ranges(left, left) if start < stop]
        else:
            jumped = self._jumped(t)
        blocks = (*jumped, *self._recursion(t))
        return merge(blocks, self.field) if self.field.exact or sum(map(len, blocks)) <= MERGED_TERMS else blocks

    def _recursion(self, t: int) -> Blocks:
        for s in range(self.steps - len(self._recursed), t - 1, -1):
            cost, following = self._cost(s, jumping=False), self._recursed[s + 1]
            if sum(map(len, following)) * len(self.dynamics.components) > MOST_MIXED_TERMS:
                raise LimitError(
                    f"Mixture noise gives the value over {MOST_MIXED_TERMS:,} terms {self.steps - s} steps from the "
                    "end, past the limit; shorten the horizon, or use a Grid."
                )
            self._recursed[s] = self.dynamics.backup(cost, following, self.discount, s) if following else cost
        return self._recursed[t]

    def _discounted(self, block: Block, delays: Array) -> Block:
        if self.discount == 1:
            return block
        return block.scaled(discount_powers(self.discount, delays.max(), self.field)[delays])

    def _powers(self, needed: int) -> tuple[int, Blocks, Blocks]:
        """``count``, and the running terms after 0 to ``count - 1`` steps, and the final ones after 0 to ``count``."""
        if self._shared[0] < needed:
            count = self.steps if self.field is FLOAT else needed
            running = self._cost(0, jumping=True) if count else ()
            final = self._cost(self.steps, jumping=True)
            for block in running + final:
                check_count(count * len(block), block.width, "shorten the horizon or use fewer cost terms")
            jumps = self.dynamics.jumps(0, count + bool(final)) if running or final else []

            def spread(blocks: Blocks, times: int) -> Blocks:
                pieces = (piece for block in blocks for piece in propagate(block, jumps[:times], self.field))
                return tuple(self._discounted(p, np.repeat(np.arange(times), len(p) // times)) for p in pieces)

            self._shared = (count, spread(running, count), spread(final, count + 1))
        return self._shared

    def _ranges(self, left: Any, most: int) -> list[Segment]:
        """The shared terms that count with ``left`` steps to go: one number or an array, up to ``most``."""
        count, running, final = self._powers(most)
        ranges = [(block, 0 * left, left * len(block) // count) for block in running]
        return ranges + [(b, left * len(b) // (count + 1), (left + 1) * len(b) // (count + 1)) for b in final]

    def _jumped(self, t: int) -> list[Block]:
        shapes: dict[object, list[tuple[Block, int]]] = {}
        for s in range(t, self.steps + 1):
            for block in self._cost(s, jumping=True):
                shapes.setdefault(block.shape, []).append((block, s - t))
        jumps = self.dynamics.jumps(t, self.steps + 1 - t) if shapes else []
        jumped = []
        for items in shapes.values():
            blocks, delays = zip(*items)
            check_count(sum(map(len, blocks)), blocks[0].width, "shorten the horizon or use fewer cost terms")
            which = np.repeat(delays, list(map(len, blocks)))
            jumped += [self._discounted(piece, which) for piece in propagate(stack(blocks), jumps, self.field, which)]
        return jumped

    def segments(self, first: int = 0) -> list[Segment]:
        """The values from time ``first`` to the horizon, with each shared term held once."""
        times = range(first, self.steps + 1)
        if not self.shares:
            return concatenated([self.value(t) for t in times])
        shared = self._ranges(self.steps - np.array(times), self.steps)
        return shared + concatenated([self._recursion(t) for t in times])


def concatenated(functions: list[Blocks]) -> list[Segment]:
    """The terms of one function for each time, stacked by shape."""
    segments = []
    for whole in by_shape([block for blocks in functions for block in blocks]):
        counts = np.array([sum(len(b) for b in blocks if b.shape == whole.shape) for blocks in functions])
        segments.append((whole, counts.cumsum() - counts, counts.cumsum()))
    return segments
