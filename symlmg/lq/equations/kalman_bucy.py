"""The steady filter of continuous time, which is ``care`` on the transposed plant."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import Array, symbols_in
from symlmg.inputs.matrices import covariance_conditions, read_covariance, read_matrix, read_square
from symlmg.inputs.substitution import read_values, substitute
from symlmg.inputs.types import FieldChoice, Inequalities, Numbers, Values
from symlmg.lq.conditions import Conditions, field_for, joined, read_assumed, remaining, stated_by
from symlmg.lq.results import Matrix
from symlmg.lq.tracking import read_outputs
from symlmg.models.protocols import ForeignSystem
from symlmg.models.records import Record

from .bad_modes import Unstabilisable
from .plants import plant_of
from .riccati_solution import RiccatiSolution, joined_cost, solve_stationary
from .time_domains import CONTINUOUS


@dataclass(frozen=True, eq=False, repr=False)
class ContinuousFilter(Record):
    """The estimate follows ``dx/dt = A x + B u + gain (y - C x)``, and its error has the covariance ``cov``."""

    cov: Matrix
    gain: Matrix
    #: The regulator of the transposed plant, whose ``S`` is ``cov`` and whose ``K`` is the transpose of ``gain``.
    dual: RiccatiSolution = dataclasses.field(repr=False)

    @property
    def poles(self) -> Array:
        """The eigenvalues of ``A - gain C``."""
        return self.dual.poles

    @property
    def error_estimate(self) -> float:
        """The relative error of ``cov``."""
        return self.dual.error_estimate

    @property
    def conditions(self) -> Conditions:
        """Inequalities on the parameters under which this is the steady filter."""
        return joined(covariance_conditions(self.dual.problem[1][::-1, ::-1]), self.dual.conditions)

    @property
    def free_symbols(self) -> frozenset[Any]:
        return self.dual.free_symbols

    def subs(self, values: Values) -> "ContinuousFilter":
        """The filter with ``values`` for its parameters."""
        F, H = substitute(self.dual.problem[:2], matched := read_values(values, self.free_symbols))
        n, assume = len(F), remaining(stated_by(self.dual.field), matched, F, H)
        return kalman_bucy(
            F[:, :n].T, F[:, n:].T, noise=H[:n, :n], sensor_noise=H[n:, n:], cross_noise=H[:n, n:], assume=assume
        )


def kalman_bucy(
    A: Numbers | ForeignSystem,
    C: Numbers | None = None,
    *,
    noise: Numbers,
    sensor_noise: Numbers,
    cross_noise: Numbers | None = None,
    assume: Inequalities = None,
    field: FieldChoice = None,
) -> ContinuousFilter:
    """The steady filter for ``dx/dt = A x + w`` and ``y = C x + v``.

    ``A`` is (n, n) and ``C`` (p, n); a continuous python-control or SciPy system may stand for both. ``noise`` (n, n),
    ``sensor_noise`` (p, p) and ``cross_noise`` (n, p) are the intensities of ``w``, of ``v`` and between them.
    ``assume`` and ``field`` are as for ``dare``. Derivatives are those of the result's ``dual``.

    >>> import symlmg as sl
    >>> sl.kalman_bucy(0, 1, noise=4, sensor_noise=1).gain
    array([[2.]])
    """
    if plant := plant_of(A, CONTINUOUS):
        A, C = plant.A, plant.C if C is None else C
    if C is None:
        raise InputError("C is missing; say what the sensors measure.")
    A = read_square(A, "A")
    C = read_outputs(C, "C", len(A))
    p, n = C.shape
    W, V = read_covariance(noise, "noise", n), read_covariance(sensor_noise, "sensor_noise", p, definite=True)
    N = None if cross_noise is None else read_matrix(cross_noise, "cross_noise", n, p)
    chosen = field_for(field, read_assumed(assume, A, C, W, V, N), A, C, W, V, N)
    F, H = np.hstack([chosen.array(A.T), chosen.array(C.T)]), joined_cost(W, V, N, chosen)
    if N is not None and not symbols_in(N):
        read_covariance(chosen.restore(H), "[[noise, cross_noise], [cross_noise', sensor_noise]]")
    try:
        dual = solve_stationary(F, H, chosen, time=CONTINUOUS)
    except Unstabilisable as error:
        raise error.undetectable() from None
    return ContinuousFilter(dual.S, dual.K.T, dual)
