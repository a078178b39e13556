"""The Riccati recursion over a finite horizon, in the variables ``[1, x, u]``."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from ..codegen import compiler
from ..codegen.threads import in_pieces
from ..errors import IllPosedError, LimitError
from ..fields import FLOAT, Array, Field
from ..fields.linalg import eliminate, symmetrised
from .riccati import Unbounded, check_saddle, control_sizes, minimise, minimise_singular, stage_columns, stage_form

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


def backward(stages: Stages, final: Array, steps: int, field: Field) -> tuple[Array, Array, list[Any]]:
    """The gains, the values, and the quantities that must be positive where symbols leave that open."""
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
    kernel = _compiled_sweep(stages, size, steps) if field is FLOAT else None

    def careful_step(t: int) -> None:
        F, H, W = stages.at(t)
        V = values[t + 1] * stages.discount
        M, sizes = noisy_form(F, H, W, V, field), control_sizes(F, H, V, field)
        if field is FLOAT and not np.isfinite(M).all():
            raise IllPosedError(
                f"The cost overflows float64 at step {t}: an unstable mode is out of the controls' reach. "
                "Shorten the horizon, or pass field='multiprecision'."
            )
        try:
            unknown.extend(check_saddle(M, m, stages.adversaries, sizes, field) if m else [])
            gains[t], values[t] = minimise_singular(M, m, sizes, field)
        except Unbounded as error:
            raise explained(error, f"at step {t} ({steps - t} from the end)") from None

    def go_back(first: int, end: int) -> None:
        """``first`` and ``end`` count back from the last step."""
        t, stop = steps - 1 - first, steps - 1 - end
        while t > stop:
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


def _compiled_sweep(stages: Stages, size: int, steps: int) -> Callable[..., int] | None:
    width = stages.F.shape[2]
    operations = 2 * width**2 * (width - size)
    if not (size < width <= 48 and compiler.repays(("riccati", size, width), 5e-5 * steps, operations)):
        return None
    return _loop(size, width, stages.adversaries, bool(stages.W.any())).suited_to(5e-6 * steps)


@cache
def _loop(size: int, width: int, adversaries: int, noisy: bool) -> compiler.Loop:
    """The products, which are most of the work, take all columns of ``M`` at once, one in each vector lane."""
    column = compiler.traced(_column, [(size, width), (size,), (width,), (size, size), ()])
    shapes = [(width, width), (width, width), (size - 1, size - 1), (size, size), ()]
    step = compiler.traced(partial(_regular_step, adversaries=adversaries, noisy=noisy), shapes)
    return compiler.Loop(_sweep, columns=compiler.step(column, width, ["in1", "in2"]), step=compiler.step(step))


def _column(field: Field, F: Array, f: Array, h: Array, V: Array, discount: Array) -> tuple[Array]:
    return (stage_columns(F, f[:, None] * discount, h[:, None], V, field),)


def _regular_step(
    field: Field, M: Array, H: Array, W: Array, V: Array, discount: Array, *, adversaries: int, noisy: bool
) -> tuple[Array, ...]:
    """The step, and for each control a margin that is positive if the step is plainly well posed."""
    size, M = len(V), symmetrised(M)
    if noisy:
        M[0, 0] += noise_cost(W, V) * discount[()]
    gain, value = minimise(M, len(M) - size, field)
    signs = np.where(np.arange(len(gain)) < adversaries, -1, 1).astype(object)
    # Infinity or NaN anywhere on the diagonal makes the margins NaN.
    total = np.trace(value)
    floor = 1e-10 * signs * (np.diagonal(H)[size:] + np.diagonal(M)[size:]) + (total - total)
    return gain, value, eliminate(M[size:, size:], M[size:, :0])[0] * signs - floor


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
