"""A descent rounds the kinks and jumps of formulas only, so a cost's terms with hard edges are written out."""

from functools import lru_cache, partial

import numpy as np

from symlmg.algebra.factors.gates.gate import Gate
from symlmg.algebra.gausspoly import GaussPoly
from symlmg.algebra.recipes import Recipe
from symlmg.algebra.terms import Block, Blocks
from symlmg.errors import LimitError
from symlmg.fields import FLOAT, Array, Field

MOST_WRITTEN_OUT = 200


def _is_hard(block: Block) -> Array:
    gates = (factor for factor in block.factors if isinstance(factor, Gate) and not any(factor.orders))
    return np.any([np.zeros(len(block), bool), *((gate.blur.diagonal(0, 1, 2) == 0).any(axis=1) for gate in gates)], 0)


def _chosen(field: Field, blocks: Blocks, *, hard: bool) -> Blocks:
    return tuple(filter(len, (block[_is_hard(block) == hard] for block in blocks)))


@lru_cache(maxsize=1024)
def hard_and_soft(function: GaussPoly) -> tuple[GaussPoly | None, GaussPoly | None]:
    """The terms that have a hard edge, and the others."""
    is_hard = np.concatenate([np.zeros(0, bool), *map(_is_hard, function.blocks(FLOAT))])
    if is_hard.sum() > MOST_WRITTEN_OUT:
        raise LimitError(
            f"cost has {is_hard.sum()} terms with hard edges, past the limit of {MOST_WRITTEN_OUT}; give its regions "
            "some softness, or use cem."
        )
    if not is_hard.any():
        return None, function
    if is_hard.all():
        return function, None
    hard, soft = (Recipe(partial(_chosen, hard=side), function.dim, (function.recipe,)) for side in (True, False))
    return GaussPoly(hard), GaussPoly(soft)
