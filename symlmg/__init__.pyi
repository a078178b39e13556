from .algebra.gausspoly import GaussPoly as GaussPoly
from .algebra.shapes import coordinates as coordinates, gaussian as gaussian, quadratic as quadratic
from .errors import (
    ConvergenceError as ConvergenceError,
    IllPosedError as IllPosedError,
    InputError as InputError,
    LimitError as LimitError,
    SymlmgError as SymlmgError,
)

__version__: str
from . import plot as plot, testing as testing
from .algebra.pruning import prune as prune
from .algebra.typesetting import latex as latex
from .checks.check import check as check
from .exporting.export import export as export
from .exporting.expressions import lambdify as lambdify
from .games.inverse import fit_cost as fit_cost
from .games.solve import solve_lmg as solve_lmg
from .lq.dare import dare as dare
from .lq.feedback import OutputFeedback as OutputFeedback
from .lq.game import lq_game as lq_game, smallest_gamma as smallest_gamma
from .lq.information import information_filter as information_filter
from .lq.kalman import (
    kalman_belief as kalman_belief,
    kalman_dual as kalman_dual,
    kalman_filter as kalman_filter,
    kalman_smoother as kalman_smoother,
    steady_kalman as steady_kalman,
)
from .lq.lqg import lqg as lqg
from .lq.lyapunov import dlyap as dlyap
from .lq.radicals import riccati_formula as riccati_formula
from .lq.readings import resampled as resampled
from .lq.regulator import lqr as lqr
from .models.criteria import (
    AverageCost as AverageCost,
    Discounted as Discounted,
    FiniteHorizon as FiniteHorizon,
    FirstExit as FirstExit,
)
from .models.finite import FiniteSystem as FiniteSystem
from .models.linear import LinearSystem as LinearSystem
from .models.noise import GaussianMixture as GaussianMixture, ScaledNoise as ScaledNoise
from .models.nonlinear import NonlinearSystem as NonlinearSystem
from .models.parallel import sweep as sweep
from .models.policies import GaussianPolicy as GaussianPolicy
from .models.simulation import simulate as simulate
from .planning.cem import cem as cem
from .planning.evaluation import evaluate_policy as evaluate_policy
from .planning.fitted import fitted_value_iteration as fitted_value_iteration
from .planning.ilqr import ddp as ddp, ilqr as ilqr
from .planning.mcts import mcts as mcts
from .planning.plan import plan as plan
from .tabular.games import solve_lmdp as solve_lmdp
from .tabular.grid import Grid as Grid
from .tabular.mdp import solve_mdp as solve_mdp
