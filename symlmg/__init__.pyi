from .algebra.gausspoly import GaussPoly as GaussPoly
from .algebra.shapes import coordinates as coordinates
from .algebra.shapes import gaussian as gaussian
from .algebra.shapes import quadratic as quadratic
from .errors import ConvergenceError as ConvergenceError
from .errors import IllPosedError as IllPosedError
from .errors import InputError as InputError
from .errors import LimitError as LimitError
from .errors import SymlmgError as SymlmgError

__version__: str
from .checks.check import check as check
from .games.solve import solve_lmg as solve_lmg
from .models.criteria import (
    AverageCost as AverageCost,
    Discounted as Discounted,
    FiniteHorizon as FiniteHorizon,
    FirstExit as FirstExit,
)
from .models.linear import LinearSystem as LinearSystem
from .models.noise import GaussianMixture as GaussianMixture, ScaledNoise as ScaledNoise
from .models.policies import GaussianPolicy as GaussianPolicy
