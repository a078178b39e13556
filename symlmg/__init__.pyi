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
