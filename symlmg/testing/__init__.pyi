from .equality import Comparison as Comparison, is_zero as is_zero, same_function as same_function
from .game_theorems import verify_game as verify_game
from .lq_theorems import verify_lq as verify_lq
from .matrix_equality import same_formula as same_formula
from .minimax import lower_value as lower_value, upper_value as upper_value
from .reports import Finding as Finding, Report as Report
from .strategies import (
    covariances as covariances,
    finite_games as finite_games,
    gauss_polys as gauss_polys,
    linear_systems as linear_systems,
    lq_problems as lq_problems,
    matrices as matrices,
    numbers as numbers,
    passive_policies as passive_policies,
    regions as regions,
)
