"""Transition matrices kept as a product of sparse factors.

Noise that spans k cells along each of d axes fills k**d entries of a row, but only k in each of its d factors.
"""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, TypeAlias

from scipy import sparse

from symlmg.errors import LimitError
from symlmg.fields import Array

MOST_ENTRIES = 400_000_000


@dataclass(frozen=True, eq=False)
class Factored:
    """Each factor's rows are probabilities, so the factors are steps of a chain of their own."""

    factors: tuple[Any, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return self.factors[0].shape[0], self.factors[-1].shape[1]

    def __matmul__(self, value: Array) -> Array:
        return reduce(lambda vector, factor: factor @ vector, reversed(self.factors), value)

    @cached_property
    def product_entries(self) -> int:
        """About how many entries the product has, from a sample of its rows."""
        stride = 1 + self.shape[0] // 30
        return stride * reduce(operator.matmul, self.factors[1:], self.factors[0][::stride]).nnz

    @property
    def saves_work(self) -> bool:
        return self.product_entries > 2 * sum(factor.nnz for factor in self.factors)

    @cached_property
    def matrix(self) -> Any:
        check_entries(self.product_entries)
        return reduce(operator.matmul, self.factors)

    def cycle(self) -> Any:
        """The chain that takes the factors one at a time. Its first states are those of the product."""
        count = len(self.factors)
        blocks = [[self.factors[i] if j == (i + 1) % count else None for j in range(count)] for i in range(count)]
        return sparse.block_array(blocks, format="csr")


#: A transition matrix: dense, sparse in CSR form, or factored.
Chain: TypeAlias = Any


def factors_of(chain: Any) -> tuple[Any, ...]:
    return chain.factors if isinstance(chain, Factored) else (chain,)


def product_of(factors: Sequence[Any]) -> Any:
    return Factored(tuple(factors)) if len(factors) > 1 else factors[0]


def multiplied(chain: Any) -> Any:
    return chain.matrix if isinstance(chain, Factored) else chain


def restricted(chain: Any, states: Array) -> Any:
    """The transitions among these states."""
    factors = list(factors_of(chain))
    factors[0] = factors[0][states]
    factors[-1] = factors[-1][:, states]
    return product_of(factors)


def with_rows(chain: Any, states: Array) -> Any:
    """The transitions from these states."""
    first, *others = factors_of(chain)
    return product_of([first[states], *others])


def mixture(chances: Sequence[float], chains: Sequence[Sequence[Any]], size: int) -> list[Any]:
    """The factors of a random choice among products of square factors: choose, follow that product, and forget."""
    identity = sparse.eye_array(size, format="csr")
    layers = itertools.zip_longest(*chains, fillvalue=identity)
    return [
        sparse.hstack([chance * identity for chance in chances], format="csr"),
        *(sparse.csr_array(sparse.block_diag(layer, format="csr")) for layer in layers),
        sparse.vstack([identity] * len(chains), format="csr"),
    ]


def check_entries(count: int) -> None:
    if count > MOST_ENTRIES:
        raise LimitError(
            f"The grid's transitions need about {count:,} entries, too many for memory; the limit is {MOST_ENTRIES:,}. "
            "Use fewer nodes or controls."
        )
