"""Whether a stationary game has a saddle point."""

from contextlib import suppress
from typing import Any

import numpy as np

from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.linalg import definiteness
from symlmg.lq.conditions import Conditions, determinant, positive, stability
from symlmg.lq.equations.bad_modes import spectral_radius
from symlmg.lq.equations.doubling import lyapunov_sum
from symlmg.lq.equations.stabilising import float_guesses, nominal_prices
from symlmg.lq.equations.units import balancing_units, units_of
from symlmg.lq.riccati import Unbounded, check_saddle, control_sizes, riccati_step, stage_form, without_idle_controls

NEWTON_STEPS = 5


def has_saddle(F: Array, H: Array, adversaries: int) -> bool:
    """The first ``adversaries`` controls maximise."""
    units = balancing_units(F, H)
    F, H = without_idle_controls(units.dynamics(F), units.form(H), FLOAT)
    prices = nominal_prices(F, H)
    # Free controls may leave the gain open, which a slight price settles.
    for cost in (H, H + 1e-10 * prices) if prices.any() else (H,):
        for S in float_guesses(F, cost):
            with suppress(Unbounded, np.linalg.LinAlgError), np.errstate(all="ignore"):
                if _is_saddle(F, cost, S, adversaries):
                    return True
    return False


def _is_saddle(F: Array, H: Array, S: Array, adversaries: int) -> bool:
    """Whether Newton's method, from a guess, finds the game's value.

    Past a blow-up the equation has solutions again, but their control does not stabilise the plant alone.
    """
    n = len(F)
    for _ in range(NEWTON_STEPS):
        gain, value = riccati_step(F, H, S, FLOAT)
        both, alone = (F[:, :n] - F[:, n + first :] @ gain[first:] for first in (0, adversaries))
        sizes = control_sizes(F, H, S, FLOAT)
        # A state that costs next to nothing holds the rounding of what cancelled in it, and of the other states.
        parts = (sizes[:n] + sizes[n:] @ abs(gain)) ** 2
        units = units_of(np.maximum(abs(np.diagonal(S)), 1e-6 * np.maximum(parts, abs(S).max())))
        if abs(units.form(value - S)).max() <= 1e-8:
            check_saddle(stage_form(F, H, S, FLOAT), len(H) - n, adversaries, sizes, FLOAT)
            return max(spectral_radius(both), spectral_radius(alone)) <= 1 + 1e-9
        if (correction := lyapunov_sum(both, value - S, FLOAT)) is None:
            break
        S = S + correction
    return False


def lasting_saddle(
    F: Array, H: Array, S: Array, gain: Array, adversaries: int, discount: Any, field: Field
) -> Conditions:
    """The same test as inequalities on symbols. Under a definite cost, it comes to a definite ``S``."""
    n = len(F)
    own = np.r_[:n, n + adversaries : len(H)]
    if definiteness(H[np.ix_(own, own)], field) == (1, []):
        return positive([determinant(S[:size, :size]) for size in range(1, n + 1)], field)
    return stability(F[:, :n] - F[:, n + adversaries :] @ gain[adversaries:], discount=discount, field=field)
