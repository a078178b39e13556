"""Property-based verification: strategies, exact comparison, and the theorems as properties. Needs Hypothesis."""

from .strategies import (
    covariances,
    finite_games,
    gauss_polys,
    linear_systems,
    lq_problems,
    matrices,
    numbers,
    passive_policies,
)

__all__ = [
    "covariances",
    "finite_games",
    "gauss_polys",
    "linear_systems",
    "lq_problems",
    "matrices",
    "numbers",
    "passive_policies",
]
