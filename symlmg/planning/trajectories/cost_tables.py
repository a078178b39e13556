"""A ``GaussPoly`` for each time, as the tables that compiled planners read."""

from typing import Any

import numpy as np

from symlmg.algebra.numeric.term_tables import Layout
from symlmg.algebra.terms import Block
from symlmg.fields import FLOAT, Array
from symlmg.games.values.horizon import concatenated


def _constant_mask(block: Block) -> Array:
    return np.array([block.is_polynomial and not monomial for monomial in block.basis.monomials])


def constant_cost(functions: list[Any], discount: float) -> float:
    """The discounted sum of the constants in one ``GaussPoly`` or None at each time."""
    constants = {
        function: sum(block.coefficients[:, _constant_mask(block)].sum() for block in function.blocks(FLOAT))
        for function in set(functions).difference([None])
    }
    return float(discount ** np.arange(len(functions)) @ [constants.get(function, 0.0) for function in functions])


def term_tables(functions: list[Any], *, constants: bool = True) -> tuple[tuple[Layout, ...], tuple[Array, ...]]:
    """Layouts, and for each its table, first rows and end rows, for one ``GaussPoly`` or None at each time.

    Without ``constants``, a search loses no digits to them, and ``constant_cost`` completes its cost.
    """
    distinct = {function: i for i, function in enumerate(dict.fromkeys(functions))}
    which = [distinct[function] for function in functions]
    blocks = [() if function is None else function.blocks(FLOAT) for function in distinct]
    segments = concatenated(blocks if constants else [tuple(map(Block.without_constant, own)) for own in blocks])
    layouts = tuple(Layout.of(block) for block, _, _ in segments)
    arrays = (
        (np.ascontiguousarray(layout.pack(block)), starts[which], stops[which])
        for layout, (block, starts, stops) in zip(layouts, segments)
    )
    return layouts, tuple(array for three in arrays for array in three)
