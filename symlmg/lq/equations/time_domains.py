"""All that differs between the equations of discrete time and those of continuous time.

A bilinear map turns a continuous problem into a discrete one with the same solution, so one iteration serves both.
Residuals and stability are always judged in the problem's own time, so the map's rounding never reaches the answer.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from symlmg.fields import Array, Field
from symlmg.fields.linalg import symmetrised
from symlmg.lq.conditions import components
from symlmg.lq.riccati import diagonal_matrix, minimise, riccati_step, side_by_side, stage_form

Forms = tuple[Array, ...]


@dataclass(frozen=True)
class DiscreteTime:
    """The next state is ``F [x, u]``."""

    continuous: ClassVar[bool] = False
    #: Where an eigenvalue lies if its mode does not decay.
    lasting: ClassVar[str] = "on or outside the unit circle"

    def form(self, F: Array, H: Array, S: Array, field: Field) -> Array:
        """The quadratic form in ``[x, u]`` that the controls minimise."""
        return stage_form(F, H, S, field)

    def residual(self, least: Array, S: Array) -> Array:
        """What is left of the equation, from the minimum of that form."""
        return least - S

    def step(self, F: Array, H: Array, S: Array, field: Field) -> tuple[Array, Array]:
        """The gain and the residual."""
        gain, value = riccati_step(F, H, S, field)
        return gain, value - S

    def rounding(self, own: Array, moved: Array, costs: Array, field: Field) -> Array:
        """The size of the residual's parts, from those of ``S``, of ``F'SF`` and of ``H``."""
        return own + moved + costs

    def modes(self, A: Array, size: float = 0) -> tuple[Array, Array]:
        """The eigenvalues, and for each a modulus that is below one if its mode decays."""
        eigenvalues = np.linalg.eigvals(A)
        return eigenvalues, abs(eigenvalues)

    def discrete_problem(self, F: Array, H: Array, field: Field) -> tuple[Array, Array]:
        return F, H

    def discrete_sum(self, A: Array, forms: Forms, field: Field) -> tuple[Array, Forms]:
        """The matrix and the first terms of the series that solve Lyapunov equations for these forms."""
        return A, forms

    def error_sources(self, residual: Array, rounding: Array, field: Field) -> Forms:
        """Forms whose Lyapunov sums together bound the error. Here one diagonal covers the residual too."""
        return (diagonal_matrix(2 * field.sqrt((residual * residual).sum(axis=1)) + rounding, field),)


@dataclass(frozen=True)
class ContinuousTime(DiscreteTime):
    """The state's rate is ``F [x, u]``."""

    continuous: ClassVar[bool] = True
    lasting: ClassVar[str] = "whose real part is not negative"

    def form(self, F: Array, H: Array, S: Array, field: Field) -> Array:
        half = field.buffer((*S.shape[:-2], *H.shape[-2:]))
        half[..., : len(F), :] = field.matmul(S, F)
        return symmetrised(H + (half + half.mT))

    def residual(self, least: Array, S: Array) -> Array:
        return least

    def step(self, F: Array, H: Array, S: Array, field: Field) -> tuple[Array, Array]:
        return minimise(self.form(F, H, S, field), len(H) - len(S), field)

    def rounding(self, own: Array, moved: Array, costs: Array, field: Field) -> Array:
        return 2 * field.sqrt(own) * field.sqrt(moved) + costs

    def modes(self, A: Array, size: float = 0) -> tuple[Array, Array]:
        """A real part is measured against the rounding of its own block, or of a matrix of the given ``size``."""
        from scipy.linalg import matrix_balance

        eigenvalues, moduli = [], []
        for part in components(A):
            block = matrix_balance(A[np.ix_(part, part)], permute=False)[0]
            found, scale = np.linalg.eigvals(block), max(abs(block).sum(axis=0).max(), size, 1e-290)
            found = np.where(abs(found) < 1e-15 * scale, 0, found)
            eigenvalues.append(found)
            moduli.append(1 + found.real / np.where(found.real < 0, scale, abs(found) + 1e-7 * scale))
        return np.concatenate(eigenvalues), np.concatenate(moduli)

    def discrete_problem(self, F: Array, H: Array, field: Field) -> tuple[Array, Array]:
        """A step goes from ``p x - dx/dt`` to ``p x + dx/dt``, and changes ``x'Sx`` by ``2 p`` times its rate."""
        n, width = F.shape
        identity, rate = diagonal_matrix(field.ones(width), field), self._closed_loop_rate(F, H, field)
        state = field.solve(identity[:n, :n] * rate - F[:, :n], side_by_side(identity[:n, :n], F[:, n:], field))
        both = field.buffer(H.shape)
        both[:n] = state
        both[n:] = identity[n:]
        cost = field.matmul(both.T, field.matmul(H, both))
        return state * (2 * rate) - identity[:n], (cost + cost.T) * rate

    def _closed_loop_rate(self, F: Array, H: Array, field: Field) -> Any:
        """About the size of the optimal poles, from the square of the Hamiltonian matrix, in any units."""
        n = len(F)
        A, B = F[:, :n], F[:, n:]
        pulls = (B * field.matmul(H[:n, :n], B)).sum(axis=0) * field.reciprocal(np.diagonal(H)[n:])
        square = (abs((A * A.T).sum(axis=0)).sum() + abs(pulls).sum()) / n
        return field.sqrt(field.where(field.less(0, square), square * 0.23, field.one))[()]

    def discrete_sum(self, A: Array, forms: Forms, field: Field) -> tuple[Array, Forms]:
        """The same map, about the mean rate of decay."""
        identity, rate = diagonal_matrix(field.ones(len(A)), field), -np.diagonal(A).sum() / len(A)
        rate = field.where(field.less(0, rate), rate, field.one)[()]
        inverse = field.solve(identity * rate - A, identity)
        doubled = inverse * (2 * rate)
        return doubled - identity, tuple(field.matmul(inverse.T, field.matmul(Q, doubled)) for Q in forms)

    def error_sources(self, residual: Array, rounding: Array, field: Field) -> Forms:
        """The residual lies mostly along fast modes, where it does no harm, so a diagonal would overstate it."""
        return 2 * residual, diagonal_matrix(rounding, field)


Time = DiscreteTime
DISCRETE, CONTINUOUS = DiscreteTime(), ContinuousTime()
