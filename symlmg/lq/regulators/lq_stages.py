"""The steps of a linear-quadratic problem in the variables ``[1, x, u]``, and what their noise does to a value."""

from typing import Any, NamedTuple

import numpy as np

from symlmg.fields import Array, Field
from symlmg.lq.conditions import Conditions
from symlmg.lq.riccati import Breakdown, check_saddle, control_sizes, minimise_singular, stage_form


class Neurosis(Breakdown):
    player = "risk"


class Stage(NamedTuple):
    """The next ``[1, x]`` is ``F z`` for ``z = [1, x, u]``, plus noise, and the step costs ``z' H z / 2``."""

    F: Array
    H: Array
    #: The covariance of the additive noise.
    W: Array
    #: Matrices like ``F``, each of which adds to it after multiplying by a standard normal number of its own.
    scaled: Array | None = None
    #: With a ``risk``, the next value counts as ``log E exp(risk value) / risk``.
    risk: Any = None

    def converted(self, field: Field) -> "Stage":
        return Stage._make(None if part is None else field.array(part) for part in self)

    def of(self, variables: Array) -> "Stage":
        """The same step in ``y``, where ``z = variables @ y``."""
        scaled = None if self.scaled is None else self.scaled @ variables
        return self._replace(F=self.F @ variables, H=variables.T @ self.H @ variables, scaled=scaled)

    def as_game(self, field: Field) -> tuple["Stage", int]:
        """In exact work, the step in which a ``risk`` is played by new first controls, and how many those are."""
        size, rest, columns, prices = len(self.F), self.W, [], []
        for i in range(0 if self.risk is None else len(rest)):
            if (variance := rest[i, i]) != 0:
                columns.append(np.r_[field.zeros(1), rest[:, i] / variance])
                prices.append(-1 / (variance * self.risk))
                rest = rest - np.outer(columns[-1][1:], rest[i])
        F = np.column_stack([self.F[:, :size], *columns, self.F[:, size:]])
        new = np.arange(size, size + len(prices))
        own, H = np.delete(np.arange(F.shape[1]), new), field.zeros((F.shape[1],) * 2)
        H[np.ix_(own, own)], H[new, new] = self.H, prices
        return self._replace(F=F, H=H, risk=None), len(prices)

    def without_noise(self, V: Array, field: Field) -> tuple[Array, Array, Any, list[Any]]:
        """The ``H``, the next value and the added constant of an equivalent step, and what must be positive."""
        H = self.H
        for j in range(0 if self.scaled is None else len(self.scaled)):
            H = stage_form(self.scaled[j], H, V, field)  # type: ignore[index]
        return H, *averaged(self.W, self.risk, V, field)

    def form(self, V: Array, field: Field) -> tuple[Array, list[Any]]:
        """The quadratic form that the controls minimise, and what must be positive for it to exist."""
        H, V, constant, pivots = self.without_noise(V, field)
        M = stage_form(self.F, H, V, field)
        M[0, 0] += constant
        return M, pivots

    def sizes(self, V: Array, field: Field) -> Array:
        """The scale of rounding in each row of that form."""
        sizes = control_sizes(self.F, self.H, V, field)
        if self.scaled is None or field.exact:
            return sizes
        return np.max([sizes, *(control_sizes(part, self.H, V, field) for part in self.scaled)], axis=0)

    def solved(self, V: Array, adversaries: int, field: Field) -> tuple[Array, Array, list[Any]]:
        """The gain, the value, and the quantities that must be positive where symbols leave that open."""
        M, pivots = self.checked_form(V, field)
        sizes, m = self.sizes(V, field), len(M) - len(V)
        pivots += check_saddle(M, m, adversaries, sizes, field) if m else []
        return *minimise_singular(M, m, sizes, field), pivots

    def checked_form(self, V: Array, field: Field) -> tuple[Array, list[Any]]:
        try:
            M, pivots = self.form(V, field)
            signs = [field.sign(pivot - 16 * field.epsilon) for pivot in pivots]
        except ZeroDivisionError:
            signs = [0]
        if 0 in signs or -1 in signs:
            raise Neurosis("I - risk_aversion noise S is not positive definite")
        if M.dtype == float and not np.isfinite(M).all():
            raise OverflowError
        return M, [pivot for pivot, sign in zip(pivots, signs) if sign is None]


class Stages(NamedTuple):
    """Stacks of the parts of a ``Stage``, each with one entry or one for each step."""

    F: Array
    H: Array
    W: Array
    discount: Array
    adversaries: int = 0
    scaled: Array | None = None
    risks: Array | None = None

    @property
    def is_constant(self) -> bool:
        return all(stack is None or len(stack) == 1 for stack in self._stacks)

    @property
    def _stacks(self) -> tuple[Any, ...]:
        return self.F, self.H, self.W, self.scaled, self.risks

    def converted(self, field: Field) -> "Stages":
        return Stages._make(field.array(part) if isinstance(part, np.ndarray) else part for part in self)

    def at(self, t: int) -> Stage:
        return Stage._make(None if stack is None else stack[min(t, len(stack) - 1)] for stack in self._stacks)


class Root(NamedTuple):
    S: Array
    error: float
    conditions: Conditions = ()


class Solved(NamedTuple):
    """Field elements in the problem's own variables, with a leading axis for time even when stationary.

    Under ``AverageCost`` the value's constant is free, so the average cost takes its place.
    """

    gains: Array
    values: Array
    #: The quantities that must be positive, where symbols leave that open.
    positive: list[Any]
    #: The solution of the stationary equation.
    root: Root | None = None
    #: By step, the forms that are multiplied by infinity and added to the value, just before a forced final state.
    misses: dict[int, Array] = {}  # noqa: RUF012
    #: By step and in multiprecision, the values that float64 cannot hold.
    precise: dict[int, Array] = {}  # noqa: RUF012
    has_mended: bool = False


def averaged(W: Array | None, risk: Any, V: Array, field: Field) -> tuple[Array, Any, list[Any]]:
    """The form and the added constant of a value after additive noise, and what must be positive. Stacks broadcast.

    With no ``risk``, noise leaves the form alone. With one, it is taken one independent direction at a time: each adds
    a term of rank one, so that neither ``W`` nor ``risk`` is inverted.
    """
    if W is None:
        return V, field.zero, []
    if risk is None:
        return V, _totals(V[..., 1:, 1:] * W), []
    constant, pivots = field.zero, []
    for i in range(W.shape[-1]):
        variance = W[..., i : i + 1, i : i + 1]
        direction = W[..., i : i + 1] * field.reciprocal(variance)
        W = field.cancel(W, direction * W[..., i : i + 1, :])
        pull = V[..., 1:] @ direction
        spread = variance * (direction.mT @ pull[..., 1:, :])
        pivot = 1 - spread * risk
        V = V + pull * pull.mT * (variance * risk / pivot)
        constant = constant + _totals(spread * _log_slope(pivot, field))
        pivots.append(_totals(pivot))
    return V, constant, pivots


def _totals(matrices: Array) -> Any:
    return matrices.sum() if matrices.ndim == 2 else matrices.sum(axis=(-2, -1))


def _log_slope(x: Array, field: Field) -> Array:
    """``log(x) / (x - 1)``, in which the rounding of an ``x`` near one cancels. It is 0 for x <= 0."""
    if field.exact:
        return field.ones(x.shape) if x.item() == 1 else field.log(x) / (x - 1)
    gap = x - 1
    logarithm = field.log(field.where(field.less(0, x), x, field.one))
    return field.where(field.less(0, gap * gap), logarithm * field.reciprocal(gap), field.one)
