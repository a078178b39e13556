"""Property-based verification: strategies, exact comparison, and the theorems as properties. Needs Hypothesis."""

from .equality import Comparison, is_zero, same_function
from .game_theorems import verify_game
from .lq_theorems import verify_lq
from .minimax import lower_value, upper_value
from .reports import Finding, Report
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
    "Comparison",
    "Finding",
    "Report",
    "covariances",
    "finite_games",
    "gauss_polys",
    "is_zero",
    "linear_systems",
    "lower_value",
    "lq_problems",
    "matrices",
    "numbers",
    "passive_policies",
    "same_function",
    "upper_value",
    "verify_game",
    "verify_lq",
]
