from .algebra.constructors import coordinates as coordinates, gaussian as gaussian, quadratic as quadratic
from .algebra.gausspoly import GaussPoly as GaussPoly
from .algebra.regions import box as box, halfspace as halfspace, polygon as polygon
from .errors import (
    ConvergenceError as ConvergenceError,
    IllPosedError as IllPosedError,
    InputError as InputError,
    LimitError as LimitError,
    SymlmgError as SymlmgError,
)

__version__: str
from . import plot as plot, testing as testing
from .algebra.numeric.pruning import prune as prune
from .algebra.symbolic.shortening import shorten as shorten
from .algebra.symbolic.typesetting import latex as latex
from .checks.check import check as check
from .estimation.belief import kalman_belief as kalman_belief
from .estimation.feedback import OutputFeedback as OutputFeedback
from .estimation.fitting.fit import fit_system as fit_system
from .estimation.information import information_filter as information_filter
from .estimation.kalman import kalman_filter as kalman_filter, kalman_smoother as kalman_smoother
from .estimation.kalman_steady import kalman_dual as kalman_dual, steady_kalman as steady_kalman
from .estimation.lqg import lqg as lqg
from .estimation.time_stamps import resampled as resampled, time_steps as time_steps
from .exporting.export import export as export
from .exporting.lambdify import lambdify as lambdify
from .formulas.declarations import (
    positive_definite as positive_definite,
    positive_semidefinite as positive_semidefinite,
    symmetric as symmetric,
)
from .formulas.riccati_steps import riccati_formula as riccati_formula
from .games.inverse.fit_cost import fit_cost as fit_cost
from .games.solve import solve_lmg as solve_lmg
from .lq.equations.dare import care as care, dare as dare
from .lq.equations.kalman_bucy import kalman_bucy as kalman_bucy
from .lq.equations.lyapunov import dlyap as dlyap, lyap as lyap
from .lq.regulators.lq_game import lq_game as lq_game, smallest_gamma as smallest_gamma
from .lq.regulators.lqr import lqr as lqr
from .lq.tracking import with_integrators as with_integrators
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
from .planning.plan import plan as plan
from .planning.receding.controller import RecedingController as RecedingController
from .planning.receding.mpc import mpc as mpc
from .planning.sampling.cem import cem as cem
from .planning.sampling.evaluate_policy import evaluate_policy as evaluate_policy
from .planning.sampling.fitted import fitted_value_iteration as fitted_value_iteration
from .planning.search.mcts import mcts as mcts
from .planning.trajectories.ilqr import ddp as ddp, ilqr as ilqr
from .tabular.finite_games import solve_lmdp as solve_lmdp
from .tabular.grid import Grid as Grid
from .tabular.mdp import solve_mdp as solve_mdp

_imported_at: float
