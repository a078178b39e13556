"""The Riccati recursion over a finite horizon, in the variables ``[1, x, u]``."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from symlmg.codegen import compiler
from symlmg.codegen.threads import in_pieces
from symlmg.errors import IllPosedError, LimitError
from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.floats import square_root
from symlmg.fields.linalg import eliminate, symmetrised
from symlmg.inputs.matrices import float_definiteness
from symlmg.lq.equations.units import magnitudes
from symlmg.lq.riccati import (
    CANCELLED,
    Unbounded,
    check_saddle,
    control_sizes,
    minimise,
    minimise_singular,
    stage_columns,
    stage_form,
)

MOST_NUMBERS = 1_000_000_000

# Bound for each size by `compiler.Loop`.
columns: Any = None
step: Any = None


@dataclass(frozen=True)
class Stages:
    """Stacks of ``F``, ``H`` and the noise covariance ``W``, each with one matrix or one for each step."""

    F: Array
    H: Array
    W: Array
    discount: Array
    adversaries: int = 0

    def at(self, t: int) -> tuple[Array, Array, Array]:
        F, H, W = (stack[min(t, len(stack) - 1)] for stack in (self.F, self.H, self.W))
        return F, H, W


def noise_cost(W: Array, V: Array) -> Any:
    """Noise leaves the gains alone, and adds half of ``tr(S W)`` to the cost."""
    return (V[1:, 1:] * W).sum()


def noisy_form(F: Array, H: Array, W: Array, V: Array, field: Field) -> Array:
    M = stage_form(F, H, V, field)
    M[0, 0] += noise_cost(W, V)
    return M


def _solved_step(stages: Stages, t: int, following: Array, field: Field) -> tuple[Array, Array, list[Any]]:
    """The gain, the value and the quantities that must be positive."""
    (F, H, W), V = stages.at(t), following * stages.discount
    M, sizes, m = noisy_form(F, H, W, V, field), control_sizes(F, H, V, field), len(H) - len(V)
    if field is FLOAT and not np.isfinite(M).all():
        raise IllPosedError(
            f"The cost overflows float64 at step {t}: an unstable mode is out of the controls' reach. "
            "Shorten the horizon, or pass field='multiprecision'."
        )
    unknown = check_saddle(M, m, stages.adversaries, sizes, field) if m else []
    gain, value = minimise_singular(M, m, sizes, field)
    return gain, value, unknown


class _Cancellation:
    """Mends the steps at which the controls all but cancel a cost, as they do one that stands for a constraint.

    If every control has a price, what is left is real, and multiprecision finds it. Otherwise it is rounding.
    """

    def __init__(self, stages: Stages, gains: Array, values: Array, field: Field) -> None:
        self.stages, self.gains, self.values, self.field = stages, gains, values, field
        #: What each step adds to the value, once the reworked steps of a constant problem repeat.
        self.steady_cost: Any = None
        self.held: tuple[int, Any] = (2 * len(values) + values.shape[1], None)

    @cached_property
    def fine(self) -> Field:
        from symlmg.fields.multiprecision import with_digits

        costs = abs(np.concatenate([np.diagonal(self.stages.H, 0, 1, 2).ravel(), np.diagonal(self.values[-1])]))
        decades = np.ptp(np.log10(costs[costs > 0]))
        return with_digits(20 * (3 + int(decades) // 20))

    @cached_property
    def is_convex(self) -> bool:
        size, H = self.values.shape[1], self.stages.H.astype(float)
        own = np.r_[1:size, size + self.stages.adversaries : H.shape[1]]
        return min(map(float_definiteness, (H[:, own[:, None], own], self.values[-1, 1:, 1:].astype(float)))) >= 0

    def step(self, t: int) -> tuple[Array, Array, list[Any]]:
        """The value of a convex cost is convex, so any negative curvature in it is rounding."""
        following = self.values[t + 1]
        try:
            return _solved_step(self.stages, t, following, self.field)
        except Unbounded as error:
            if error.player == "adversary" or self.field is not FLOAT or not self.is_convex:
                raise
        root = square_root(following[1:, 1:])
        following[1:, 1:] = root @ root.T
        return _solved_step(self.stages, t, following, self.field)

    def mend(self, t: int) -> None:
        stages, field, size = self.stages, self.field, self.values.shape[1]
        (F, H, _), V, value = stages.at(t), self.values[t + 1] * stages.discount, self.values[t]
        sizes = control_sizes(F, H, V, field)
        M = stage_form(F, H, V, field) / sizes / sizes[:, None]
        left = abs(value / sizes[:size] / sizes[:size, None])
        lost = (np.diagonal(left) < CANCELLED * abs(np.diagonal(M)[:size]))[1:].any()
        if field is FLOAT and (lost or _nearly_singular(M[size:, size:])) and self._priced(H[size:, size:]):
            with suppress(Unbounded):
                return self._redo(t)
        if lost:
            reach = 1 + sizes[size:] @ abs(self.gains[t]) / sizes[:size]
            residue = left <= 16 * len(H) * field.epsilon * reach * reach[:, None]
            spent = np.diagonal(residue) & (np.arange(size) > 0)
            value[residue & (spent | spent[:, None])] = field.zero

    def _priced(self, R: Array) -> bool:
        roots = abs(np.diagonal(R)) ** 0.5
        return bool(roots.all()) and not _nearly_singular(R / roots / roots[:, None])

    def _redo(self, t: int) -> None:
        """A huge cost swamps the rest of the value for up to one step per state before it cancels, so start there."""
        fine, stages = self.fine, self.stages
        start = min(t + self.values.shape[1], len(self.gains))
        start, value = self.held if self.held[0] <= start else (start, fine.array(self.values[start]))
        for s in reversed(range(t, start)):
            F, H, W = (fine.array(part[None]) for part in stages.at(s))
            gain, value, _ = _solved_step(
                Stages(F, H, W, fine.array(stages.discount), stages.adversaries), s, value, fine
            )
            self.gains[s], self.values[s] = gain, value
        self.held = t, value
        if t + 1 < len(self.gains) and max(map(len, (stages.F, stages.H, stages.W))) == 1:
            now, following = self.values[t : t + 2]
            if (now[1:] == following[1:]).all() and (self.gains[t] == self.gains[t + 1]).all():
                self.steady_cost = now[0, 0] - stages.discount * following[0, 0]

    def repeat(self, t: int) -> None:
        self.gains[t], self.values[t] = self.gains[t + 1], self.values[t + 1]
        self.values[t, 0, 0] = self.steady_cost + self.stages.discount * self.values[t + 1, 0, 0]


def _nearly_singular(matrix: Array) -> bool:
    return bool(abs(np.linalg.eigvalsh(matrix)).min() < CANCELLED)


def backward(
    stages: Stages, final: Array, steps: int, field: Field, *, mended: bool = False
) -> tuple[Array, Array, list[Any]]:
    """The gains, the values, and the quantities that must be positive where symbols leave that open.

    With ``mended``, steps that lose digits to cancellation are worked again.
    """
    size, m = len(final), stages.F.shape[2] - len(final)
    if steps * size * (size + m) > MOST_NUMBERS:
        raise LimitError(
            f"{steps:,} steps of {size - 1} states pass the limit of {MOST_NUMBERS:,} numbers in the result; "
            "use Discounted or AverageCost for a long horizon."
        )
    gains = np.empty((steps, m, size), field.dtype)
    values = np.empty((steps + 1, size, size), field.dtype)
    values[steps] = final
    unknown: list[Any] = []
    kernel = _compiled_sweep(stages, size, steps, mended) if field is FLOAT else None
    cancellation = _Cancellation(stages, gains, values, field) if mended and not field.exact else None

    def careful_step(t: int) -> None:
        try:
            found = cancellation.step(t) if cancellation else _solved_step(stages, t, values[t + 1], field)
        except Unbounded as error:
            raise explained(error, f"at step {t} ({steps - t} from the end)") from None
        gains[t], values[t], pivots = found
        unknown.extend(pivots)
        if cancellation:
            cancellation.mend(t)

    def go_back(first: int, end: int) -> None:
        """``first`` and ``end`` count back from the last step."""
        t, stop = steps - 1 - first, steps - 1 - end
        while t > stop:
            if cancellation and cancellation.steady_cost is not None:
                cancellation.repeat(t)
                t -= 1
                continue
            if kernel:
                t = kernel(stages.F, stages.H, stages.W, float(stages.discount), t, stop, gains, values)
            if t > stop:
                careful_step(t)
            t -= 1

    with np.errstate(all="ignore"):
        in_pieces(go_back, steps, 1e-9 * steps * (size + m) ** 3, threaded=False)
    return gains, values, unknown


def explained(error: Unbounded, when: str) -> Unbounded:
    if error.player == "adversary":
        return type(error)(
            f"The game breaks down {when}: {error}, so the adversary's gain is unbounded. "
            "Raise gamma; smallest_gamma gives the threshold."
        )
    return type(error)(f"The cost is unbounded below {when}: {error}. Make [[Q, N], [N', R]] positive semidefinite.")


def _compiled_sweep(stages: Stages, size: int, steps: int, watchful: bool) -> Callable[..., int] | None:
    width = stages.F.shape[2]
    operations = 2 * width**2 * (width - size)
    if not (size < width <= 48 and compiler.repays(("riccati", size, width), 5e-5 * steps, operations)):
        return None
    return _loop(size, width, stages.adversaries, bool(stages.W.any()), watchful).suited_to(5e-6 * steps)


@cache
def _loop(size: int, width: int, adversaries: int, noisy: bool, watchful: bool) -> compiler.Loop:
    """The products, which are most of the work, take all columns of ``M`` at once, one in each vector lane."""
    column = compiler.traced(_column, [(size, width), (size,), (width,), (size, size), ()])
    shapes = [(width, width), (width, width), (size - 1, size - 1), (size, size), ()]
    step = compiler.traced(partial(_regular_step, adversaries=adversaries, noisy=noisy, watchful=watchful), shapes)
    return compiler.Loop(_sweep, columns=compiler.step(column, width, ["in1", "in2"]), step=compiler.step(step))


def _column(field: Field, F: Array, f: Array, h: Array, V: Array, discount: Array) -> tuple[Array]:
    return (stage_columns(F, f[:, None] * discount, h[:, None], V, field),)


def _regular_step(
    field: Field,
    M: Array,
    H: Array,
    W: Array,
    V: Array,
    discount: Array,
    *,
    adversaries: int,
    noisy: bool,
    watchful: bool,
) -> tuple[Array, ...]:
    """The step, and for each control a margin that is positive if the step is plainly well posed."""
    size, M = len(V), symmetrised(M)
    if noisy:
        M[0, 0] += noise_cost(W, V) * discount[()]
    gain, value = minimise(M, len(M) - size, field)
    signs = np.where(np.arange(len(gain)) < adversaries, -1, 1).astype(object)
    # Infinity or NaN anywhere on the diagonal makes the margins NaN.
    total = np.trace(value)
    floor = (CANCELLED if watchful else 1e-10) * signs * (np.diagonal(H)[size:] + np.diagonal(M)[size:])
    margins = eliminate(M[size:, size:], M[size:, :0])[0] * signs - floor - (total - total)
    if watchful:
        left, whole = (magnitudes(np.diagonal(form)[1:size], field) for form in (value, M))
        lost = field.where(field.less(left, CANCELLED * whole), field.one, field.zero).sum()
        margins[:1] = field.where(field.less(0, lost), field.zero, margins[:1])
    return gain, value, margins


def _sweep(F: Array, H: Array, W: Array, discount: float, last: int, stop: int, gains: Array, values: Array) -> int:
    """Go back from step ``last``, to just after ``stop``. Returns the first step that needs more care, or ``stop``."""
    margins, M = np.empty(gains.shape[1]), np.empty(H.shape[1:])
    for t in range(last, stop, -1):
        i, j, k = min(t, len(F) - 1), min(t, len(H) - 1), min(t, len(W) - 1)
        columns(F[i], F[i], H[j], values[t + 1], discount, M)
        step(M, H[j], W[k], values[t + 1], discount, gains[t], values[t], margins)
        for margin in margins:
            if not margin > 0:
                return t
    return stop
