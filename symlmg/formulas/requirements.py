"""Conditions on whole matrices. Each becomes true or false once its matrix holds numbers."""

from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import sympy
from sympy.logic.boolalg import Boolean

from symlmg.errors import InputError
from symlmg.fields import symbols_in
from symlmg.inputs.matrices import read_covariance, read_symmetric

from .arithmetic import Matrix, known_of, plain
from .declarations import Known
from .matrix_scalars import written_out


class Requirement(Boolean):
    words: ClassVar[str]
    sign: ClassVar[str]

    def __new__(cls, matrix: Matrix, *scalars: Any) -> Any:
        entries = written_out(matrix)
        if entries is None or symbols_in(entries, scalars):
            return sympy.Basic.__new__(cls, matrix, *map(sympy.S, scalars))
        return sympy.sympify(cls.is_met(np.array(entries), *scalars))

    @classmethod
    def is_met(cls, numbers: Any) -> bool:
        try:
            cls.read(numbers)
        except InputError:
            return False
        return True

    @staticmethod
    def read(numbers: Any) -> object:
        """Raise an ``InputError`` if the condition fails."""
        raise NotImplementedError

    def _sympystr(self, printer: Any) -> str:
        return f"{printer._print(self.args[0])} is {self.words}"

    def _latex(self, printer: Any) -> str:
        return self.sign.replace("@", printer._print(self.args[0]))


class IsSymmetric(Requirement):
    words, sign = "symmetric", r"@ \text{ symmetric}"

    @staticmethod
    def read(numbers: Any) -> object:
        return read_symmetric(numbers, "matrix")


class IsSemidefinite(Requirement):
    words, sign = "positive semidefinite", r"@ \succeq 0"

    @staticmethod
    def read(numbers: Any) -> object:
        return read_covariance(numbers, "matrix")


class IsDefinite(Requirement):
    words, sign = "positive definite", r"@ \succ 0"

    @staticmethod
    def read(numbers: Any) -> object:
        return read_covariance(numbers, "matrix", definite=True)


class IsStable(Requirement):
    """``IsStable(A, discount)``: the discount times the square of the spectral radius is below one."""

    @classmethod
    def is_met(cls, numbers: Any, discount: Any = 1) -> bool:
        return bool(abs(np.linalg.eigvals(numbers.astype(float))).max() ** 2 * float(discount) < 1)

    def _sympystr(self, printer: Any) -> str:
        radius, discount = f"spectral_radius({printer._print(self.args[0])})", sympy.Mul(*self.args[1:])
        return f"{radius} < 1" if discount == 1 else f"{radius}**2 < {printer._print(1 / discount)}"

    def _latex(self, printer: Any) -> str:
        radius, discount = rf"\rho\left({printer._print(self.args[0])}\right)", sympy.Mul(*self.args[1:])
        return f"{radius} < 1" if discount == 1 else f"{radius}^2 < {printer._print(1 / discount)}"


class IsHurwitz(Requirement):
    words, sign = "stable in continuous time", r"\operatorname{Re} \lambda\left(@\right) < 0"

    @classmethod
    def is_met(cls, numbers: Any) -> bool:
        return bool(np.linalg.eigvals(numbers.astype(float)).real.max() < 0)


class HasPositiveEigenvalues(Requirement):
    words, sign = "a matrix with positive eigenvalues", r"\lambda\left(@\right) > 0"

    @classmethod
    def is_met(cls, numbers: Any) -> bool:
        return IsHurwitz.is_met(-numbers)


REQUIREMENTS = {Known.SYMMETRIC: IsSymmetric, Known.SEMIDEFINITE: IsSemidefinite, Known.DEFINITE: IsDefinite}
Requirements = tuple[Any, ...]


def required(matrix: Matrix, needed: Known) -> Requirements:
    """Nothing, if it follows from what is known already."""
    return () if known_of(matrix) >= needed else (REQUIREMENTS[needed](plain(matrix)),)


def together(*groups: Iterable[Any]) -> Requirements:
    """Without repeats, and without those that a stronger one implies."""
    found = [condition for group in groups for condition in group if condition is not sympy.true]
    weaker = {(IsSymmetric, IsSemidefinite), (IsSymmetric, IsDefinite), (IsSemidefinite, IsDefinite)}
    return tuple(
        dict.fromkeys(c for c in found if not any((type(c), type(d)) in weaker and c.args == d.args for d in found))
    )
