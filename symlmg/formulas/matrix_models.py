"""What ``LinearSystem`` and ``GaussianPolicy`` return for matrices of symbolic size."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import sympy
from sympy import ZeroMatrix

from symlmg.errors import InputError
from symlmg.inputs.types import MaybeNone, Numbers
from symlmg.models.linear import LinearSystem
from symlmg.models.next_moments import Moments
from symlmg.models.noise import GaussianMixture
from symlmg.models.policies import GaussianPolicy

from .arithmetic import Matrix, congruent, plain, plus, times
from .declarations import Known
from .matrix_values import MatrixRecord, Origin
from .operands import read_operand, read_weight, size_of
from .requirements import together


class MatrixPlant(NamedTuple):
    """``x+ = A x + B u + b + w`` with ``w ~ N(0, W)``. What the user left out is zero."""

    A: Matrix
    B: Matrix
    b: Matrix
    W: Matrix


@dataclass(frozen=True, eq=False, repr=False)
class MatrixSystem(MatrixRecord):
    """A ``LinearSystem`` whose matrices are SymPy matrix expressions."""

    A: Matrix
    B: Matrix | MaybeNone
    noise: Matrix | MaybeNone
    drift: Matrix | MaybeNone
    C: Matrix | MaybeNone
    sensor_noise: Matrix | MaybeNone

    usual = LinearSystem

    @property
    def dim(self) -> Any:
        """The number of states."""
        return self.A.rows

    @property
    def control_dim(self) -> Any:
        return 0 if self.B is None else self.B.cols

    @cached_property
    def plant(self) -> MatrixPlant:
        n = self.dim
        W, _ = read_weight(self.noise, "noise", n, Known.SEMIDEFINITE)
        return MatrixPlant(
            self.A, ZeroMatrix(n, 1) if self.B is None else self.B, read_operand(self.drift, "drift", n, 1), W
        )

    def step(self, x: Numbers, u: Numbers | None = None) -> Matrix:
        """The mean of the state that follows the column ``x`` under the control ``u``."""
        A, B, b, _ = self.plant
        if u is not None and self.B is None:
            raise InputError("u is given, but the system has no controls; give it some, or pass None for u.")
        return plus(times(A, read_operand(x, "x", self.dim, 1)), times(B, read_operand(u, "u", B.cols, 1)), b)

    def moments(self, mean: Numbers, cov: Numbers, u: Numbers | None = None) -> Moments:
        """The next state's ``(mean, cov)``, from a state ``N(mean, cov)`` and the control ``u``: a Lyapunov step."""
        cov, _ = read_weight(cov, "cov", self.dim, Known.SEMIDEFINITE)
        following = self.step(read_operand(mean, "mean", self.dim, 1), u)
        return Moments(following, plain(plus(congruent(self.A, cov), self.plant.W)), "exact")


def matrix_system(
    A: Any, B: Any = None, noise: Any = None, drift: Any = None, C: Any = None, sensor_noise: Any = None
) -> MatrixSystem:
    if isinstance(noise, GaussianMixture):
        raise InputError("noise is a GaussianMixture, which has no matrix formula; give a covariance.")
    if sensor_noise is not None and C is None:
        raise InputError("sensor_noise is given without C; say what the sensors measure.")
    n = size_of(A, B, noise, drift, C.T if isinstance(C, sympy.MatrixExpr) else None)
    A = read_operand(A, "A", n, n)
    n = A.rows
    given: dict[str, Any] = {"A": A}
    for name, value, shape in (("B", B, (n, None)), ("drift", drift, (n, 1)), ("C", C, (None, n))):
        given[name] = None if value is None else read_operand(value, name, *shape)
    conditions: tuple[Any, ...] = ()
    for name, value, rows in (("noise", noise, A), ("sensor_noise", sensor_noise, given["C"])):
        given[name] = None if value is None else read_operand(value, name, rows.rows, rows.rows)
        conditions += read_weight(given[name], name, rows.rows, Known.SEMIDEFINITE)[1] if value is not None else ()
    return MatrixSystem(**given, conditions=together(conditions), origin=Origin(matrix_system, LinearSystem, given))


def read_system(system: Any) -> MatrixSystem:
    if isinstance(system, MatrixSystem):
        return system
    if not isinstance(system, LinearSystem) or system.scaled_noise:
        raise InputError(
            f"system is a {type(system).__name__}, which has no matrix formula; give a LinearSystem of MatrixSymbols."
        )
    return matrix_system(system.A, system.B, system.noise, system.drift, system.C, system.sensor_noise)


def read_controlled(system: Any) -> MatrixSystem:
    if (system := read_system(system)).B is None:
        raise InputError("system has no B; give it controls.")
    return system


@dataclass(frozen=True, eq=False, repr=False)
class MatrixPolicy(MatrixRecord):
    """Controls ``u ~ N(-K x - k, cov)``, in SymPy matrix expressions."""

    cov: Matrix
    K: Matrix | MaybeNone
    k: Matrix | MaybeNone

    usual = GaussianPolicy

    def mode(self, x: Numbers) -> Matrix:
        """The mean control for the column ``x``."""
        feedback = [] if self.K is None else [times(self.K, read_operand(x, "x", self.K.cols, 1))]
        return times(-1, plus(*feedback, read_operand(self.k, "k", self.cov.rows, 1)))

    __call__ = mean = mode


def matrix_policy(cov: Any, K: Any = None, k: Any = None) -> MatrixPolicy:
    m = size_of(cov, K, k)
    cov = read_operand(cov, "cov", m, m)
    m = cov.rows
    K, k = (None if K is None else read_operand(K, "K", m)), (None if k is None else read_operand(k, "k", m, 1))
    origin = Origin(matrix_policy, GaussianPolicy, {"cov": cov, "K": K, "k": k})
    return MatrixPolicy(cov, K, k, conditions=read_weight(cov, "cov", m, Known.SEMIDEFINITE)[1], origin=origin)
