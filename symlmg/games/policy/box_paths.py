"""Where a depth-first search stands among boxes that are halved again and again."""

import math
from typing import Any

from symlmg.fields import Array
from symlmg.fields.trace import TRACE, call, equal, less, negate, vector, where


class Path:
    """The way down to a box, in a fixed number of floats, so that it needs no memory and no index.

    On each axis the box is piece number ``index`` of those with this ``width``. Each halving leaves a digit in
    ``words``: twice its axis, plus one while the other half is still to come.
    """

    def __init__(self, m: int, epsilon: float) -> None:
        digits, bits = round(-math.log2(epsilon)), math.ceil(math.log2(2 * m))
        self.base, self.word, self.narrowest = 2.0**bits, 2.0 ** (digits // bits * bits), 4 * epsilon
        self.deepest = min(m * digits, 160)
        self.start = (TRACE.zeros(m), TRACE.ones(m), TRACE.zeros(-(-self.deepest // (digits // bits))), 0.0)

    def down(self, path: tuple[Any, ...], axis: Any, side: Array) -> tuple[Any, ...]:
        index, width, words, depth = path
        chosen = vector(equal(axis, j) for j in range(len(index)))
        carries = vector(call("floor", word * (self.base / self.word)) for word in words)
        words = words * self.base - carries * self.word + vector([2 * axis + 1, *carries[:-1]])
        return TRACE.where(chosen, 2 * index + side, index), TRACE.where(chosen, width / 2, width), words, depth + 1

    def onward(self, path: tuple[Any, ...], wanted: Any) -> tuple[Any, ...]:
        """Where ``wanted``, the next box that is still to come. With none left, the depth is minus one."""

        def body(index: Array, width: Array, words: Array, depth: Any, moving: Any) -> tuple[tuple[Any, ...], Any]:
            kept = vector(call("floor", word / self.base) for word in words)
            digits = words - kept * self.base
            axis, active = call("floor", digits[0] / 2), less(0.5, moving)
            turns = active & less(2 * axis, digits[0])
            climbs = active & negate(turns)
            chosen = vector(equal(axis, j) for j in range(len(index)))
            parent = vector(call("floor", piece / 2) for piece in index)
            index = TRACE.where(chosen & active, TRACE.where(turns, 4 * parent + 1 - index, parent), index)
            words = TRACE.where(climbs, kept + vector([*digits[1:], 0.0]) * (self.word / self.base), words)
            words[0] = where(turns, words[0] - 1, words[0])
            again = climbs & less(0.5, depth)
            width, depth = TRACE.where(chosen & climbs, 2 * width, width), where(climbs, depth - 1, depth)
            return (index, width, words, depth, where(again, 1.0, 0.0)), negate(again)

        state, names = (*path, where(wanted, 1.0, 0.0)), ("piece", "width", "path", "level", "moving")
        return TRACE.iterate("climb", self.deepest + 1, state, body, names=names, searches=True)[:-1]
