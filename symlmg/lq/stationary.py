"""The stabilising solution of the algebraic Riccati equation, to full accuracy.

Doubling in float64 serves most problems. When its estimated error is too large, Newton's method refines it,
or the best other stabilising guess, with residuals in extended precision or multiprecision, which removes the
effect of ill-conditioning.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ..codegen import compiler
from ..errors import ConvergenceError, IllPosedError
from ..fields import FLOAT, Array, Field, choose_field
from .doubling import appraise, doubled_riccati, lyapunov_sum
from .modes import require_stabilisable, spectral_radius
from .polishing import polished
from .riccati import Unbounded, riccati_step

ACCEPTED_ERROR = 8e-13
LARGEST_COMPILED = 10


class Stationary(NamedTuple):
    S: Array
    gain: Array
    error: Any


def stabilising_solution(F: Array, H: Array, field: Field) -> Stationary:
    if field.exact:
        from .radicals import scalar_solution

        return Stationary(*scalar_solution(F, H), 0.0)
    if field is FLOAT and (quick := _quickly(F, H)).error <= ACCEPTED_ERROR:
        return quick
    if field is FLOAT and quick.error < 1e-8 and (better := polished(F, H, quick.S)):
        return Stationary(*better)
    floats = F.astype(float), H.astype(float)
    require_stabilisable(floats[0][:, : len(F)], floats[0][:, len(F) :])
    fine = choose_field(field=60 if field is FLOAT else getattr(field, "digits", 0) + 40)
    last = None
    for guess in _guesses(*floats, fine):
        if field is FLOAT and len(F) > LARGEST_COMPILED and (found := _in_floats(F, H, guess)):
            return found
        with suppress(Unbounded, np.linalg.LinAlgError):
            S, gain, error = _newton(fine.array(F), fine.array(H), fine.array(guess), field.epsilon, fine)
            last = Stationary(field.array(S), field.array(gain), float(max(error, field.epsilon)))
            if error < 1e-7 and spectral_radius(fine.array(F) @ np.vstack([fine.eye(len(S)), -gain])) < 1 + 1e-7:
                return last
    raise NoSolution(
        "The Riccati equation has no stabilising solution that Newton's method could reach. This happens when the "
        "cost is unbounded below; make [[Q, N], [N', R]] positive semidefinite.",
        last and field.result(last.S),
    )


class NoSolution(ConvergenceError, IllPosedError):
    pass


def _attempt(field: Field, F: Array, H: Array) -> tuple[Any, ...]:
    S = doubled_riccati(F, H, field)
    return S, *appraise(F, H, S, field)


@cache
def _kernel(n: int, width: int) -> Any:
    return compiler.step(compiler.traced(_attempt, [(n, width), (width, width)])).call


def _quickly(F: Array, H: Array) -> Stationary:
    n, width = F.shape
    S, gain, estimate = np.empty((n, n)), np.empty((width - n, n)), np.empty(1)
    small = n <= LARGEST_COMPILED and width <= 2 * LARGEST_COMPILED
    if small and compiler.repays(("dare", n, width), 3e-4, 12 * n * n * width):
        _kernel(n, width)(np.ascontiguousarray(F), np.ascontiguousarray(H), S, gain, estimate)
        if (error := estimate.item()) <= ACCEPTED_ERROR:
            return Stationary(S, gain, error)
    with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
        S, gain, error = _attempt(FLOAT, F, H)
        return Stationary(S, gain, float(error))
    return Stationary(S, gain, np.inf)


def _in_floats(F: Array, H: Array, guess: Array) -> Stationary | None:
    """A guess from QZ, as for a singular ``R``, often needs no multiprecision."""
    with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
        if guess.dtype == float and appraise(F, H, guess, FLOAT)[1] < 1e-8 and (better := polished(F, H, guess)):
            return Stationary(*better)
    return None


def float_guesses(F: Array, H: Array) -> Iterator[Array]:
    """Solutions by doubling and by QZ, where those give any; they may be inaccurate or not stabilising."""
    import scipy.linalg

    n = len(F)

    def by_qz() -> Array:
        return scipy.linalg.solve_discrete_are(F[:, :n], F[:, n:], H[:n, :n], H[n:, n:], s=H[:n, n:])

    for method in (lambda: doubled_riccati(F, H, FLOAT), by_qz):
        try:
            with np.errstate(all="ignore"):
                guess = method()
        except (np.linalg.LinAlgError, ValueError):
            continue
        if abs(guess).max() < 1e150:
            yield guess


def _guesses(F: Array, H: Array, fine: Field) -> Iterator[Array]:
    yield from float_guesses(F, H)
    # With a definite cost the solution stabilises whatever can be stabilised, and Newton's method descends from it.
    sizes = abs(H).sum(axis=1)
    definite = H + np.diag(2 * sizes + np.where(sizes > 0, 0, sizes.max() or 1))
    yield from float_guesses(F, definite)
    if len(F) <= 40:
        yield doubled_riccati(fine.array(F), fine.array(definite), fine)


def _newton(F: Array, H: Array, S: Array, tolerance: Any, fine: Field) -> tuple[Array, Array, Any]:
    """Returns the last stabilising iterate, its gain and its relative error.

    Corrections are solved in float64 for as long as that converges fast. With a closed-loop pole on the unit
    circle, each step only halves the error.
    """
    n, mul = len(S), fine.matmul
    error, gain, in_floats = np.inf, fine.zeros((F.shape[1] - n, n)), True
    floor = fine.largest(S) * 1e-12
    for count in range(100 - 4 * int(fine.log(tolerance))):
        new_gain, value = riccati_step(F, H, S, fine)
        closed, residual = F[:, :n] - mul(F[:, n:], new_gain), value - S
        if spectral_radius(closed) > 1 + 1e-7:
            break
        scale, correction = fine.largest(residual) or fine.one, None
        if in_floats:
            correction = lyapunov_sum(closed.astype(float), (residual / scale).astype(float), FLOAT)
        if correction is None:
            correction = lyapunov_sum(closed, residual / scale, fine)
        if correction is None:
            break
        correction = fine.array(correction) * scale
        previous, error = error, fine.largest(correction) / (max(fine.largest(S), floor) or 1)
        gain, in_floats = new_gain, in_floats and (error < 0.6 * previous or count < 2)
        # The gain is a step behind, and may be far more sensitive than S.
        if error < tolerance / 16 and (count or not error):
            return S, gain, 2 * error
        S = S + correction
    return S, gain, 2 * error
