"""A user's problem, with its noise and its regions, as the model and the numbers that ``rounds`` runs on."""

from typing import Any, NamedTuple

import numpy as np
import sympy

from symlmg.algebra.gausspoly import GaussPoly
from symlmg.errors import InputError, LimitError, SymlmgError
from symlmg.fields import FLOAT, Array
from symlmg.fields.exact import UNEXPANDED
from symlmg.fields.symbols import require_numbers
from symlmg.inputs.matrices import read_covariance
from symlmg.models.criteria import FiniteHorizon
from symlmg.models.linear import LinearSystem, read_linear
from symlmg.models.nonlinear import NonlinearSystem
from symlmg.planning.job_size import require_room
from symlmg.planning.parameters import Parameters
from symlmg.planning.problem_structure import Bound, bind, symbols_of
from symlmg.planning.trajectories.stages import StageData
from symlmg.planning.trajectory import read_horizon

from .averaged import Averaged, Scene, averaged_model
from .obstacles import Obstacles, Regions, Track, read_avoid, read_risk
from .pieces import Piece, weighted_pieces

#: The matrices of a step are written out entry by entry.
MOST_COORDINATES = 32
#: The first settings of ``RiskColumns``.
BLUR, CAUTION = 3e-3, 1.0
#: The caution under ``headroom``.
HELD_BACK = 300.0


class RiskTask(NamedTuple):
    #: With values for the symbols in its noise.
    system: LinearSystem | NonlinearSystem
    #: The problem as ``ilqr`` sees it; and the same with its noise and its regions.
    plain: Bound
    model: Averaged
    numbers: StageData
    obstacles: Obstacles
    risk: float

    @property
    def noises(self) -> Array:
        """The covariance of the first state, and then that of what each step adds."""
        return self.model.columns(self.numbers.data).noise

    def from_estimates(self) -> Bound:
        """The problem of a controller that is given the first state's mean, and so cannot answer its spread."""
        own = self.model.columns(data := self.numbers.data.copy())
        own.error[0] = own.noise[0]
        return self.plain._replace(model=self.model, numbers=self.numbers._replace(data=data))


def _read_system(system: Any, values: Parameters) -> LinearSystem | NonlinearSystem:
    if isinstance(system, NonlinearSystem):
        values.defaults = dict(system.values or ())
        symbols = system.free_symbols.union(values.defaults)
        constant = frozenset(symbol for symbol in symbols if values.are_constant(frozenset([symbol])))
        return system.subs(values.numbers(constant)) if constant and values.given else system
    if not (system := values.into(read_linear(system))).is_gaussian:
        raise InputError("system has a mixture or a scaled noise, but a plan needs Gaussian noise; use ilqr or cem.")
    return system


def _closed(cost: Any, variables: tuple[Any, ...]) -> Any:
    """A formula with waves, gates or bumps as a ``GaussPoly``, whose mean is exact."""
    if isinstance(cost, list | tuple):
        found = {item: _closed(item, variables) for item in cost if isinstance(item, sympy.Expr)}
        return [found[item] if isinstance(item, sympy.Expr) else item for item in cost]
    if not isinstance(cost, sympy.Expr) or cost.is_Matrix or not cost.free_symbols.issubset(variables):
        return cost
    try:
        return cost if cost.is_polynomial(*variables) else GaussPoly.from_sympy(cost, variables)
    except SymlmgError:
        return cost


def _in_numbers(track: Track, values: Parameters, steps: int) -> Track:
    symbols = frozenset().union(*(region.free_symbols for region in track if region is not None))
    columns = {symbol: values.column(symbol, steps, symbol)[:, 0] for symbol in symbols}
    times = range(max(map(len, [track, *columns.values()])))

    def at(t: int) -> GaussPoly | None:
        if (region := track[t % len(track)]) is None or not region.free_symbols:
            return region
        return region.subs({symbol: columns[symbol][t % len(columns[symbol])] for symbol in region.free_symbols})

    return tuple(map(at, times))


def _in_symbols(region: GaussPoly, name: str) -> list[Piece]:
    constant, terms = weighted_pieces(region, name, UNEXPANDED)
    if constant != 0 or any(weight != 1 for weight, _ in terms):
        raise InputError(f"{name} has symbols, and is not plainly a union; write it as a sum of boxes or triangles.")
    return [Piece(*map(UNEXPANDED.restore, piece)) for _, piece in terms]


def _noises(system: LinearSystem | NonlinearSystem, cov: Any, steps: int) -> Array:
    n = system.dim
    cov = np.zeros((n, n)) if cov is None else read_covariance(cov, "cov", n)
    noise = system.noise_moments(FLOAT)[1] if isinstance(system, LinearSystem) else system.noise
    require_numbers("A planner", cov, noise)
    noises = np.empty((steps + 1, n, n))
    noises[0], noises[1:] = cov, 0 if noise is None else noise
    return noises


def _averaged(plain: Bound, scene: Scene, obstacles: Obstacles) -> tuple[Averaged, StageData]:
    model, numbers = averaged_model(plain.model.structure, scene), plain.numbers
    require_room((plain.steps + 1) * model.width, "The covariances of all steps")
    data = np.zeros((plain.steps + 1, model.width))
    data[:, : plain.model.width] = numbers.data
    own = model.columns(data)
    own.spread[:], own.blur[:] = np.eye(len(scene.seen)), BLUR
    tables = (*numbers.tables, *(obstacles.tables() if scene.faces else ()))
    return model, StageData(data, tables, numbers.discount)


def read_task(
    system: Any,
    cost: Any,
    criterion: FiniteHorizon,
    *,
    avoid: Regions = None,
    risk: float | None = None,
    cov: Any = None,
    parameters: Any = None,
    headroom: bool = False,
    keep_symbols: bool = False,
    **options: Any,
) -> RiskTask:
    """The ``options`` are those of ``bind``. With ``keep_symbols``, regions' symbols are parameters of the model."""
    values = parameters if isinstance(parameters, Parameters) else Parameters(parameters)
    steps, system = read_horizon(values.in_discount(criterion)), _read_system(system, values)
    n, m = system.dim, system.control_dim
    if n + m > MOST_COORDINATES:
        raise LimitError(
            f"system has {n + m} states and controls, past the limit of {MOST_COORDINATES} for a plan with regions, "
            "constraints or formulas; reduce the model."
        )
    tracks = read_avoid(avoid, steps, n)
    risk, numeric, symbolic = read_risk(risk, tracks), {}, []
    for name, track in (tracks or {}).items():
        if keep_symbols and len(track) > 1:
            raise InputError(
                f"{name} lists a region for each time, but the horizon recedes; give one region with symbols, and "
                "their values at each step."
            )
        if keep_symbols and track[0] is not None and track[0].free_symbols:
            symbolic += _in_symbols(track[0], name)
        else:
            numeric[name] = _in_numbers(track, values, steps)
    looks = [i for i in range(n) if any((piece.gaps[:, 1 + i] != 0).any() for piece in symbolic)]
    obstacles = Obstacles(numeric, steps, n, looks)
    seen = tuple(obstacles.seen.tolist())
    parts = (part for piece in symbolic for part in (piece.gaps[:, [0, *(1 + i for i in seen)]], piece.blur))
    others = tuple(sympy.sympify(entry) for part in parts for entry in part.flat)

    x, u = symbols_of(system, options.get("x"), options.get("u"), n, m)
    if isinstance(criterion.final, sympy.Expr):
        criterion = FiniteHorizon(steps, final=_closed(criterion.final, x), discount=criterion.discount)
    plain = bind(system, _closed(cost, x + u), criterion, parameters=values, others=others, **options)
    scene = Scene(seen, obstacles.faces, tuple(len(piece.gaps) for piece in symbolic))
    model, numbers = _averaged(plain, scene, obstacles)
    own = model.columns(numbers.data)
    own.noise[:], own.target[:], own.caution[:] = _noises(system, cov, steps), risk, HELD_BACK if headroom else CAUTION
    return RiskTask(system, plain, model, numbers, obstacles, risk)
