"""Transition matrices kept as a product of sparse factors.

Noise that spans k cells along each of d axes fills k**d entries of a row, but only k in each of its d factors.
"""

from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

from scipy import sparse

from ..errors import LimitError
from ..fields import Array

MOST_ENTRIES = 400_000_000


@dataclass(frozen=True, eq=False)
class Factored:
    factors: tuple[Any, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return self.factors[0].shape[0], self.factors[-1].shape[1]

    def __matmul__(self, value: Array) -> Array:
        return reduce(lambda vector, factor: factor @ vector, reversed(self.factors), value)

    def rows(self, which: Any) -> Any:
        return reduce(_product, self.factors[1:], self.factors[0][which])

    @cached_property
    def matrix(self) -> Any:
        return reduce(_product, self.factors)

    def cycle(self) -> Any:
        """A chain that takes the factors one at a time. It has as many recurrent classes as their product."""
        count = len(self.factors)
        blocks = [[self.factors[i] if j == (i + 1) % count else None for j in range(count)] for i in range(count)]
        return sparse.block_array(blocks, format="csr")


def multiplied(chain: Any) -> Any:
    return chain.matrix if isinstance(chain, Factored) else chain


def _product(left: Any, right: Any) -> Any:
    """A sparse product, whose size is first judged from a sample of its rows."""
    stride = 1 + left.shape[0] // 200
    check_entries((left[::stride] @ right).nnz * stride)
    return left @ right


def check_entries(count: int) -> None:
    if count > MOST_ENTRIES:
        raise LimitError(
            f"The grid's transitions need about {count:,} entries, too many for memory; the limit is {MOST_ENTRIES:,}. "
            "Use fewer nodes or controls."
        )
