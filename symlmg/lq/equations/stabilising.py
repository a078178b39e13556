"""The stabilising solution of the algebraic Riccati equation, to full accuracy.

Doubling in float64 serves most problems. When its estimated error is too large, Newton's method refines it,
or the best other stabilising guess, with residuals in extended precision or multiprecision, which removes the
effect of ill-conditioning.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from symlmg.codegen.kernel import Kernel
from symlmg.errors import ConvergenceError, IllPosedError
from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.linalg import eliminate
from symlmg.fields.staging import staged
from symlmg.inputs.matrices import float_definiteness
from symlmg.lq.riccati import Unbounded, control_sizes, without_idle_controls

from .bad_modes import require_stabilisable, spectral_radius
from .doubling import appraise, doubled_riccati, lyapunov_sum
from .polishing import polished
from .time_domains import DISCRETE, Time
from .units import Units, balancing_units, finer

ACCEPTED_ERROR = 8e-13
#: From an error below this, polishing finds the solution.
NEAR = 1e-8
#: With more states, BLAS is faster than machine code of our own.
LARGEST_COMPILED = 64
#: With more states, multiprecision is slow enough to try a guess in floats first.
FEW_STATES = 10


class FloatRoot(NamedTuple):
    S: Array
    gain: Array
    error: Any


def stabilising_solution(F: Array, H: Array, field: Field, time: Time, quick: FloatRoot | None = None) -> FloatRoot:
    """For a field that rounds. ``quick`` is what ``quickly`` gave, if it has been tried."""
    if field is FLOAT and (found := _in_float64(F, H, time, quick)):
        return found
    units = balancing_units(F.astype(float), H.astype(float))
    balanced = without_idle_controls(units.dynamics(F), units.form(H), field)
    changed = (balanced[0] != F).any() or (balanced[1] != H).any()
    found = (field is FLOAT and changed and _in_float64(*balanced, time)) or _by_newton(*balanced, field, time, units)
    return FloatRoot(units.inverse.form(found.S), units.inverse.gain(found.gain), found.error)


def _in_float64(F: Array, H: Array, time: Time, quick: FloatRoot | None = None) -> FloatRoot | None:
    if (quick := quick or quickly(F, H, time)).error <= ACCEPTED_ERROR:
        return quick
    better = quick.error < NEAR and polished(F, H, quick.S, time)
    return FloatRoot(*better) if better else None


def _by_newton(F: Array, H: Array, field: Field, time: Time, units: Units) -> FloatRoot:
    floats = F.astype(float), H.astype(float)
    require_stabilisable(floats[0][:, : len(F)], floats[0][:, len(F) :], time)
    fine = finer(field)
    last = None
    attempts: Iterator[tuple[Array, Array]] = ((guess, fine.array(H)) for guess in _guesses(*floats, fine, time))
    if not time.continuous and (prices := nominal_prices(*floats)).any():
        # Where several gains cost the same, a price below rounding picks one that stabilises.
        priced = fine.array(H) + fine.array(prices) * (fine.epsilon * 1e20)
        attempts = chain(attempts, ((guess, priced) for guess in float_guesses(floats[0], floats[1] + 1e-9 * prices)))
    for guess, cost in attempts:
        if field is FLOAT and len(F) > FEW_STATES and (found := _in_floats(F, H, guess, time)):
            return found
        with suppress(Unbounded, np.linalg.LinAlgError):
            S, gain, error = _newton(fine.array(F), cost, fine.array(guess), field, fine, time)
            last = field.array(S)
            closed = fine.array(F) @ np.vstack([fine.eye(len(S)), -gain])
            if error < 1e-7 and spectral_radius(closed, time) < 1 + 1e-7:
                return FloatRoot(last, field.array(gain), float(max(error, field.epsilon)))
    raise NoSolution(
        "The Riccati equation has no stabilising solution that Newton's method could reach. This happens when the "
        "cost is unbounded below; make [[Q, N], [N', R]] positive semidefinite.",
        None if last is None else field.result(units.inverse.form(last)),
    )


class NoSolution(ConvergenceError, IllPosedError):
    pass


@staged
def _attempt(field: Field, F: Array, H: Array, *, time: Time) -> FloatRoot:
    stepped, cost = time.discrete_problem(F, H, field)
    S = doubled_riccati(stepped, cost, field)
    gain, error = appraise(F, H, S, field, time)
    return FloatRoot(S, gain, error)


_ATTEMPT = Kernel(_attempt)


def quickly(F: Array, H: Array, time: Time) -> FloatRoot:
    """Doubling in float64. Machine code exchanges no rows, so where it falls short, LAPACK has a try."""
    try:
        if len(H) <= LARGEST_COMPILED and (found := _ATTEMPT(FLOAT, F, H, seconds=8e-4, time=time)).error < NEAR:
            return found
        with np.errstate(all="ignore"):
            return _attempt(FLOAT, F, H, time=time)
    except np.linalg.LinAlgError:
        return FloatRoot(H, H, np.inf)


def _in_floats(F: Array, H: Array, guess: Array, time: Time) -> FloatRoot | None:
    """A guess from QZ, as for a singular ``R``, often needs no multiprecision."""
    with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
        near = guess.dtype == float and appraise(F, H, guess, FLOAT, time)[1] < NEAR
        if near and (better := polished(F, H, guess, time)):
            return FloatRoot(*better)
    return None


def float_guesses(F: Array, H: Array, time: Time = DISCRETE) -> Iterator[Array]:
    """Solutions by doubling and by QZ, where those give any; they may be inaccurate or not stabilising."""
    import scipy.linalg

    n = len(F)

    def by_qz() -> Array:
        solve = scipy.linalg.solve_continuous_are if time.continuous else scipy.linalg.solve_discrete_are
        return solve(F[:, :n], F[:, n:], H[:n, :n], H[n:, n:], s=H[:n, n:])

    for method in (lambda: doubled_riccati(*time.discrete_problem(F, H, FLOAT), FLOAT), by_qz):
        try:
            with np.errstate(all="ignore"):
                guess = method()
        except (np.linalg.LinAlgError, ValueError):
            continue
        if abs(guess).max() < 1e150:
            yield guess


def nominal_prices(F: Array, H: Array) -> Array:
    """A unit cost for each minimising control, if some are free and their cost is convex; otherwise zeros."""
    own = np.diagonal(H) >= 0
    controls = own & (np.arange(len(H)) >= len(F))
    free = controls.any() and float_definiteness(H[np.ix_(controls, controls)]) == 0
    return np.diag(controls * float(free and float_definiteness(H[np.ix_(own, own)]) >= 0))


def _guesses(F: Array, H: Array, fine: Field, time: Time) -> Iterator[Array]:
    yield from float_guesses(F, H, time)
    # With a definite cost the solution stabilises whatever can be stabilised, and Newton's method descends from it.
    sizes = abs(H).sum(axis=1)
    definite = H + np.diag(2 * sizes + np.where(sizes > 0, 0, sizes.max() or 1))
    yield from float_guesses(F, definite, time)
    if len(F) <= 40:
        with suppress(np.linalg.LinAlgError):
            yield doubled_riccati(*time.discrete_problem(fine.array(F), fine.array(definite), fine), fine)


def _enough_for(error: Any, fine: Any) -> Field:
    """The next correction has about twice the leading zeros of the last, and needs no more digits than those."""
    from symlmg.fields.multiprecision import with_digits

    zeros = 0 if error > 1e-100 else -fine.context.mag(error) * 3 // 10
    return with_digits(1 << (2 * zeros).bit_length()) if 0 < 4 * zeros < fine.digits else fine


def _kept_share(F: Array, H: Array, S: Array, fine: Field, time: Time) -> Any:
    """What is left of the least curvature of a control, as a share of its parts. The gain is that much less exact."""
    n = len(S)
    B, R = F[:, n:], H[n:, n:]
    if time.continuous or not np.diagonal(R).all():
        return 1
    parts = control_sizes(F, H, S, fine)[n:] ** 2
    with suppress(ZeroDivisionError):
        return max(abs(eliminate(R + B.T @ S @ B, R[:, :0])[0] / parts).min(), 1e-20)
    return 1


def _newton(F: Array, H: Array, S: Array, field: Field, fine: Field, time: Time) -> tuple[Array, Array, Any]:
    """Returns the last stabilising iterate, its gain and its relative error.

    Corrections are solved in float64 for as long as that converges fast. With a closed-loop pole on the unit
    circle, each step only halves the error.
    """
    n, mul = len(S), fine.matmul
    error, gain, in_floats = np.inf, fine.zeros((F.shape[1] - n, n)), True
    floor = fine.largest(S) * 1e-12
    for count in range(100 + 3 * field.bits):
        new_gain, residual = time.step(F, H, S, fine)
        closed = F[:, :n] - mul(F[:, n:], new_gain)
        if spectral_radius(closed, time) > 1 + 1e-7:
            break
        scale, correction = fine.largest(residual) or fine.one, None
        if in_floats:
            correction = lyapunov_sum(closed.astype(float), (residual / scale).astype(float), FLOAT, time)
        if correction is None:
            enough = _enough_for(error, fine)
            correction = lyapunov_sum(enough.array(closed), enough.array(residual / scale), enough, time)
        if correction is None:
            break
        correction = fine.array(correction) * scale
        previous, error = error, fine.largest(correction) / (max(fine.largest(S), floor) or 1)
        gain, in_floats = new_gain, in_floats and (1e-100 < error < 0.6 * previous or count < 2)
        tolerance = field.epsilon / 16 * _kept_share(F, H, S, fine, time) if error < field.epsilon else 0
        # While convergence is fast, it is cheap to go on until the small entries of S are right too.
        sizes = np.maximum(abs(np.diagonal(S)), floor * 1e-12) * tolerance
        settled = error > previous / 4 or (correction * correction <= sizes * sizes[:, None]).all()
        # The gain is a step behind, and may be far more sensitive than S.
        if error < tolerance and settled and (count or not error):
            return S, gain, 2 * error
        S = S + correction
    return S, gain, 2 * error
