"""The Riccati recursion over a finite horizon, in the variables ``[1, x, u]``."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from ..codegen import compiler
from ..errors import IllPosedError, LimitError
from ..fields import FLOAT, Array, Field
from ..fields.linalg import eliminate, symmetrised
from .riccati import Unbounded, check_saddle, control_sizes, minimise, minimise_singular, stage_form

MOST_NUMBERS = 1_000_000_000

# Bound for each kernel by `compiled`.
step: Callable[..., None]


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


def noisy_form(F: Array, H: Array, W: Array, V: Array, field: Field) -> Array:
    """Noise leaves the gains alone, and adds ``tr(S W) / 2`` to the cost."""
    M = stage_form(F, H, V, field)
    M[0, 0] += (V[1:, 1:] * W).sum()
    return M


def backward(stages: Stages, final: Array, steps: int, field: Field) -> tuple[Array, Array, list[Any]]:
    """The gains, the values, and the quantities that must be positive where symbols leave that open."""
    size, m = len(final), stages.F.shape[2] - len(final)
    if steps * size * (size + m) > MOST_NUMBERS:
        raise LimitError(
            f"{steps:,} steps of {size - 1} states pass the limit of {MOST_NUMBERS:,} numbers in the result; "
            "use Discounted or AverageCost for a long horizon."
        )
    gains, values = np.empty((steps, m, size), field.dtype), np.empty((steps + 1, size, size), field.dtype)
    values[steps], unknown = final, []
    kernel = _kernel_for(stages, final, steps) if field is FLOAT else None
    t = steps - 1
    with np.errstate(all="ignore"):
        while t >= 0:
            if (
                kernel
                and (t := kernel(stages.F, stages.H, stages.W, float(stages.discount), t, gains, values)) < 0
            ):
                break
            F, H, W = stages.at(t)
            V = values[t + 1] * stages.discount
            M, sizes = noisy_form(F, H, W, V, field), control_sizes(F, H, V, field)
            if field is FLOAT and not np.isfinite(M).all():
                raise IllPosedError(
                    f"The cost overflows float64 at step {t}: an unstable mode is out of the controls' reach. "
                    "Shorten the horizon, or pass field='multiprecision'."
                )
            try:
                unknown += check_saddle(M, m, stages.adversaries, sizes, field) if m else []
                gains[t], values[t] = minimise_singular(M, m, sizes, field)
            except Unbounded as error:
                raise explained(error, f"at step {t} ({steps - t} from the end)") from None
            t -= 1
    return gains, values, unknown


def explained(error: Unbounded, when: str) -> Unbounded:
    if error.player == "adversary":
        return type(error)(
            f"The game breaks down {when}: {error}, so the adversary's gain is unbounded. "
            "Raise gamma; smallest_gamma gives the threshold."
        )
    return type(error)(
        f"The cost is unbounded below {when}: {error}. Make [[Q, N], [N', R]] positive semidefinite."
    )


def _kernel_for(stages: Stages, final: Array, steps: int) -> Any:
    size, width = stages.F.shape[1:]
    affine = bool(stages.F[:, 1:, 0].any() or stages.H[:, 0, 1:].any() or final[0, 1:].any())
    key = (size, width, stages.adversaries, affine, bool(stages.W.any()))
    if 4 * size * width**2 < compiler.LONGEST_KERNEL and width > size and compiler.repays(key, 8e-5 * steps):
        return _kernel(*key)
    return None


@cache
def _kernel(size: int, width: int, adversaries: int, affine: bool, noisy: bool) -> Any:
    shapes = [(size, width), (width, width), (size - 1, size - 1), (size, size), ()]
    kernel = partial(_regular_step, adversaries=adversaries, affine=affine, noisy=noisy)
    return compiler.compiled(_sweep, step=compiler.traced(kernel, shapes))


def _regular_step(
    field: Field,
    F: Array,
    H: Array,
    W: Array,
    V: Array,
    discount: Array,
    *,
    adversaries: int,
    affine: bool,
    noisy: bool,
) -> tuple[Array, ...]:
    """The step, and for each control a margin that is positive if the step is plainly well posed."""
    size = len(V)
    F[0] = field.eye(F.shape[1])[0]
    if not affine:
        F[1:, 0] = H[0, 1:] = V[0, 1:] = field.zero
    M = noisy_form(F, H, W if noisy else 0 * W, symmetrised(V) * discount, field)
    gain, value = minimise(M, len(M) - size, field)
    signs = np.where(np.arange(len(gain)) < adversaries, -1, 1).astype(object)
    scale = (np.diagonal(H)[size:] * signs, np.diagonal(M)[size:] * signs)
    # Infinity or NaN anywhere on the diagonal makes the margins NaN.
    total = np.trace(value)
    floor = 1e-10 * (scale[0] + scale[1]) + (total - total)
    return gain, value, eliminate(M[size:, size:], M[size:, :0])[0] * signs - floor


def _sweep(F: Array, H: Array, W: Array, discount: float, last: int, gains: Array, values: Array) -> int:
    """Go back from step ``last``. Returns the first step that needs more care, or -1."""
    margins = np.empty(gains.shape[1])
    for t in range(last, -1, -1):
        i, j, k = min(t, len(F) - 1), min(t, len(H) - 1), min(t, len(W) - 1)
        step(F[i], H[j], W[k], values[t + 1], discount, gains[t], values[t], margins)
        for margin in margins:
            if not margin > 0:
                return t
    return -1
