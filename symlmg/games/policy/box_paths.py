"""Where a depth-first search stands among boxes that are halved again and again."""

import math
from typing import Any, NamedTuple

from symlmg.fields import Array
from symlmg.fields.staging import staged
from symlmg.fields.trace import TRACE, call, equal, vector


class Path(NamedTuple):
    """The way down to a box, in a fixed number of floats, so that it needs no memory and no index.

    On each axis the box is ``piece`` number so many of those with this ``width``. Each halving leaves a digit in
    ``words``: twice its axis, plus one while the other half is still to come. Past the last box, ``depth`` is negative.
    """

    piece: Array
    width: Array
    words: Array
    depth: Any


def _floors(values: Array) -> Array:
    return vector(call("floor", value) for value in values)


class BoxTree:
    """The paths through a box with ``m`` axes, for floats with this ``epsilon``."""

    def __init__(self, m: int, epsilon: float) -> None:
        precision = round(-math.log2(epsilon))
        bits = math.ceil(math.log2(2 * m))
        digits = precision // bits
        self.base = 2.0**bits
        self.word = self.base**digits
        self.narrowest = 4 * epsilon
        self.deepest = min(m * precision, 160)
        self.root = Path(TRACE.zeros(m), TRACE.ones(m), TRACE.zeros(math.ceil(self.deepest / digits)), 0.0)

    def _mask(self, axis: Any) -> Array:
        return vector(equal(axis, float(j)) for j in range(len(self.root.piece)))

    def can_halve(self, path: Path, axis: Any) -> Any:
        return (TRACE.where(self._mask(axis), path.width, 0.0).sum() > self.narrowest) & (path.depth < self.deepest)

    def down(self, path: Path, axis: Any, halves: Array) -> Path:
        """Into the lower or the upper half along an axis, as its entry of ``halves`` is zero or one."""
        carries = _floors(path.words * (self.base / self.word))
        words = path.words * self.base - carries * self.word + vector([2 * axis + 1, *carries[:-1]])
        piece = TRACE.where(self._mask(axis), 2 * path.piece + halves, path.piece)
        width = TRACE.where(self._mask(axis), path.width / 2, path.width)
        return Path(piece, width, words, path.depth + 1)

    @staged
    def onward(self, path: Path) -> Path:
        """The next box that is still to come."""
        piece, width, words, depth = path
        for _climb in TRACE.range(self.deepest + 1):
            rest = _floors(words / self.base)
            digits = words - rest * self.base
            axis = call("floor", digits[0] / 2)
            parent = _floors(piece / 2)
            if digits[0] > 2 * axis:
                sibling = 4 * parent + 1 - piece
                piece = TRACE.where(self._mask(axis), sibling, piece)
                words = vector([words[0] - 1, *words[1:]])
                break
            piece = TRACE.where(self._mask(axis), parent, piece)
            width = TRACE.where(self._mask(axis), 2 * width, width)
            words = rest + vector([*digits[1:], 0.0]) * (self.word / self.base)
            depth = depth - 1
            if depth < 0:
                break
        return Path(piece, width, words, depth)
