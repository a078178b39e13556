"""Where to start a fit, in whatever units the model and the readings come.

A symbol of the dynamics gets a size at which it moves the poles noticeably. One of a noise, or of a sensor's gain, gets
a size at which it explains a share of the readings' changes. One that only shifts the mean is found by least squares.
"""

from collections.abc import Iterator

import numpy as np

from symlmg.fields import Array
from symlmg.optimise.fisher_scoring import Point

from .coordinates import SHIFTS
from .family import Family
from .log_likelihood import LogLikelihood


def roles(family: Family) -> tuple[Array, Array]:
    """Which parameters scale a variance, and which only shift the mean."""
    return np.array([(bool(each.power), each.parts <= SHIFTS) for each in family.parameters]).T  # type: ignore[return-value]


def starts(likelihood: LogLikelihood, guess: Array) -> Iterator[Array]:
    """Coordinates at which the model is sound, the tamest first. Entries of ``guess`` that are not NaN are kept."""
    family, is_free = likelihood.family, np.isnan(guess)
    signs, is_shape = np.where(family.signs == 0, 1, family.signs), ~np.logical_or(*roles(family))
    # Fractions of multiples of roots: no two are in a simple ratio, and successive starts fill the cube evenly.
    strides = np.sqrt(2 + np.arange(len(signs)) * np.pi) % 1
    at = np.where(is_free, signs * (0.1 + 0.3 * strides), guess)
    units = _dynamic_units(family, at, is_free) * signs
    changes = _mean_squared_changes(likelihood.y)
    for count in range(1, 40):
        spread = (count * strides) % 1
        sizes = 0.1 + 0.3 * spread if count == 1 else np.where(family.signs, 10 ** (2 * spread - 1.5), 2 * spread - 1)
        # A scale of either sign is an entry of a factor, whose sign decides a correlation.
        flips = np.where((family.signs == 0) & (count % 2 == 0) & (np.cumsum(family.signs == 0) % 2 == 0), -1, 1)
        for shrink in (1, 0.7, 0.4, 0.1, 1e-3, 1e-6, 1e-12, 1e-24):
            at = np.where(is_free, units * np.where(is_shape, sizes * shrink, flips * (0.1 + spread)), guess)
            at = _matched(likelihood, at, is_free, changes, 1 if count == 1 else 10 ** (-2 * spread))
            if likelihood.parts(at) is not None:
                yield at
                break


def _dynamic_units(family: Family, at: Array, is_free: Array) -> Array:
    """The characteristic polynomial knows no units, so it says how large a rate or a coupling should be."""
    moving = [j for j, each in enumerate(family.parameters) if is_free[j] and "A" in each.parts]
    units, step = np.ones(len(at)), 1 if family.dt is None else family.dt.mean()

    def effect(j: int, unit: float) -> float:
        """The logarithm of how much halving a coordinate matters."""
        polynomials = []
        for share in (unit, unit / 2):
            A = family.entries.jets(at * np.where(np.arange(len(at)) == j, share, units))["A"][0].mean(axis=0) * step
            polynomials.append(np.poly(A) if np.isfinite(A).all() else np.full(len(A) + 1, np.nan))
        change = abs(polynomials[0] - polynomials[1]).max()
        return float(np.log10(change)) if change > 1e-9 * abs(polynomials[0]).max() else np.inf

    for _ in range(3):
        before = units.copy()
        for j in moving:
            if abs(effect(j, units[j]) + 1) > 1.5:
                tried = 10.0 ** np.array(sorted(range(-24, 25), key=abs))
                misses = np.array([abs(effect(j, unit) + 1) for unit in tried])
                units[j] = tried[misses.argmin()] if misses.min() < 3 else 1
        if (units == before).all():
            break
    return units


def _mean_squared_changes(y: Array) -> Array:
    """For each sensor, from one of its readings to the next."""
    found = []
    for column in y.T:
        readings = column[column == column]
        found.append(np.square(readings[1:] - readings[:-1]).sum() / max(len(readings) - 1, 1))
    return np.where(np.array(found) > 0, found, np.inf)


def _matched(likelihood: LogLikelihood, at: Array, is_free: Array, changes: Array, shares: Array | float) -> Array:
    """With the variances, and then the sensors' gains, scaled to these ``shares`` of the readings' changes."""
    family, at = likelihood.family, at.copy()
    powers = np.array([each.power for each in family.parameters])
    gains = np.array([2.0 * (each.parts == {"C"}) for each in family.parameters])
    # A sensor whose gain is unknown says nothing of the states' units, unless there is no other.
    is_known = ~family.entries.holds_symbols("C").any(axis=(0, 2))
    for degrees, sensors in ((powers, is_known), (gains, True)):
        if not (chosen := is_free & (degrees != 0)).any():
            continue
        if (parts := family.completed(family.entries.jets(at))) is None:
            break
        A, C, W, V = (parts[name].mean(axis=1) for name in ("A", "C", "noise", "sensor_noise"))
        spread = W
        for _ in range(family.n - 1):
            spread = A[0] @ spread @ A[0].T + W
        is_prior = np.array([False, *(each.parts == {"cov"} for each in family.parameters)])
        spread = np.where(is_prior[:, None, None], parts["cov"][:, 0], spread)
        slopes = ((C[0] @ spread[1:] + 2 * C[1:] @ spread[0]) * C[0]).sum(axis=2) + V[1:].diagonal(0, 1, 2)
        explained = abs(slopes * (at / degrees)[:, None]) / changes
        trusted = (explained * sensors).max(axis=1)
        explained = np.where(trusted > 0, trusted, explained.max(axis=1))
        chosen &= (explained > 0) & (explained < np.inf)
        at[chosen] *= ((shares / 2 / explained) ** (1 / degrees))[chosen]
    return at


def centred(likelihood: LogLikelihood, point: Point, is_free: Array) -> Point:
    """With the mean fitted first, so that an offset is not taken for noise."""
    family = likelihood.family
    chosen = is_free & roles(family)[1] & (point.information.diagonal() > 0)
    for _ in range(3 * chosen.any()):
        at, units = point.at.copy(), point.information.diagonal()[chosen] ** -0.5
        information = point.information[np.ix_(chosen, chosen)] * units * units[:, None]
        at[chosen] += units * np.linalg.lstsq(information, point.gradient[chosen] * units, 1e-10)[0]
        trial = likelihood(np.where(family.signs * at < 0, point.at / 1e3, at))
        if trial is None or not trial.value > point.value + 1:
            break
        point = trial
    return point
