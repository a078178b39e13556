"""Gates for code that runs in float32, which would round away the usual nudges that break ties between edges."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from symlmg.algebra.terms import Block

from .layout import NUDGES_FOR_FLOAT32, GateLayout

Holder = TypeVar("Holder")


@contextmanager
def derived_for_float32(holder: Holder) -> Iterator[Holder]:
    """A copy of a function or a solution, which derives its terms anew. They must not outlive the context."""
    token = NUDGES_FOR_FLOAT32.set(True)
    try:
        yield copy.deepcopy(holder)
    finally:
        NUDGES_FOR_FLOAT32.reset(token)


def in_single_precision(block: Block) -> Block:
    """The same terms, whose traces allow for the rounding of float32."""
    factors = (
        replace(factor, variant=factor.variant._replace(single=True)) if isinstance(factor, GateLayout) else factor
        for factor in block.factors
    )
    return replace(block, factors=tuple(factors))
