"""Terms as functions to call, with hints of where they vary: all that a numerical check needs to place its nodes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from symlmg.fields import FLOAT, Array

from .gausspoly import GaussPoly
from .numeric.evaluation import Evaluator
from .recipes import stored
from .terms import Block, derivatives


@dataclass(frozen=True, eq=False)
class Outline:
    """Some terms of one shape. Each hint is a stack of affine forms (terms, count, 1 + dim) in ``[1, x]``.

    A wrong hint makes quadrature slow to converge, but does not change what it converges to.
    """

    _block: Block

    def __len__(self) -> int:
        return len(self._block)

    def __getitem__(self, terms: slice | Array) -> "Outline":
        return Outline(self._block[terms])

    def __call__(self, points: Array) -> Array:
        """Each term's values (terms, count) at points of its own (terms, count, dim)."""
        if not self._block.is_plain:
            return np.stack([evaluator.value(own) for evaluator, own in zip(self._evaluators, points)])
        return derivatives(self._block, points, 0, FLOAT)[0]

    @cached_property
    def _evaluators(self) -> list[Evaluator]:
        return [Evaluator((self._block[i : i + 1],), self._block.dim) for i in range(len(self))]

    def _joined(self, parts: list[Array]) -> Array:
        return np.concatenate([self._block.rows[:, :0], *parts], axis=1)

    @property
    def is_polynomial(self) -> bool:
        return self._block.is_polynomial

    @property
    def degree(self) -> int:
        return self._block.basis.degree

    @property
    def heights(self) -> Array:
        return abs(self._block.coefficients).max(axis=1)

    @cached_property
    def falling(self) -> Array:
        """The terms fall as ``exp(-form^2 / 2)``."""
        return self._block.rows * np.sqrt(self._block.weights)[..., None]

    @cached_property
    def rising(self) -> Array:
        """They rise as ``exp(form^2 / 2)``."""
        return self._joined([f.forms / f.widths(FLOAT)[..., None] for f in self._block.factors if not f.is_bounded])

    @property
    def tilts(self) -> Array:
        """They rise as ``exp(form)``."""
        return self._block.growth

    @property
    def variables(self) -> Array:
        """They are polynomials of this ``degree`` in these."""
        return self._block.features

    @cached_property
    def phases(self) -> Array:
        return self._joined([factor.forms for factor in self._block.factors if factor.oscillates])

    @cached_property
    def _edges(self) -> list[tuple[Array, Array]]:
        return [factor.edges(FLOAT) for factor in self._block.factors if factor.is_bounded and not factor.oscillates]

    @cached_property
    def edges(self) -> Array:
        """They jump where one of these is zero, or within about ``blurs`` (terms, count) of that."""
        return self._joined([forms for forms, _ in self._edges])

    @cached_property
    def blurs(self) -> Array:
        return np.concatenate([np.zeros((len(self), 0)), *(blurs for _, blurs in self._edges)], axis=1)


def outlines(function: GaussPoly) -> Iterator[Outline]:
    return map(Outline, function.blocks(FLOAT))


def part(function: GaussPoly, *, polynomial: bool) -> GaussPoly:
    """The terms that are polynomials, or the others."""
    blocks = tuple(block for block in function.blocks(FLOAT) if block.is_polynomial == polynomial)
    return GaussPoly(stored(blocks, FLOAT, function.recipe))
