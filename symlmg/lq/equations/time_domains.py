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
from symlmg.lq.riccati import minimise, riccati_step, side_by_side, stage_form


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

    def discrete_sum(self, A: Array, Q: Array, field: Field) -> tuple[Array, Array]:
        return A, Q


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
        return 2 * field.sqrt(own * moved) + costs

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
        identity, rate = field.eye(n), self._closed_loop_rate(F, H, field)
        state = field.solve(identity * rate - F[:, :n], side_by_side(identity, F[:, n:], field))
        both = field.buffer(H.shape)
        both[:n] = state
        both[n:, n:] = field.eye(width - n)
        cost = field.matmul(both.T, field.matmul(H, both))
        return state * (2 * rate) - field.eye(width)[:n], (cost + cost.T) * rate

    def _closed_loop_rate(self, F: Array, H: Array, field: Field) -> Any:
        """About the size of the optimal poles, from the square of the Hamiltonian matrix, in any units."""
        n = len(F)
        A, B = F[:, :n], F[:, n:]
        pulls = (B * field.matmul(H[:n, :n], B)).sum(axis=0) * field.reciprocal(np.diagonal(H)[n:])
        square = (abs((A * A.T).sum(axis=0)).sum() + abs(pulls).sum()) / n
        return field.sqrt(field.where(field.less(0, square), square * 0.7, field.one))[()]

    def discrete_sum(self, A: Array, Q: Array, field: Field) -> tuple[Array, Array]:
        """The same map, about the mean rate of decay."""
        identity, rate = field.eye(len(A)), -np.diagonal(A).sum() / len(A)
        rate = field.where(field.less(0, rate), rate, field.one)[()]
        inverse = field.solve(identity * rate - A, identity)
        return inverse * (2 * rate) - identity, field.matmul(inverse.T, field.matmul(Q, inverse)) * (2 * rate)


Time = DiscreteTime
DISCRETE, CONTINUOUS = DiscreteTime(), ContinuousTime()
