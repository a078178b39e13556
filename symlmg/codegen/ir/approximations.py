"""Short polynomials for exp, sin and cos on a reduced range."""

import math

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial


def _economised(series: list[float], degree: int, domain: tuple[float, float]) -> list[float]:
    """A Taylor series shortened through Chebyshev polynomials, with its two lowest terms kept as they are."""
    short = Polynomial(series[2:]).convert(kind=Chebyshev, domain=domain).cutdeg(degree - 2)
    return [*series[:2], *np.real(short.convert(kind=Polynomial).coef).tolist()]


def exp_series(degree: int) -> list[float]:
    """For ``|r| <= log(2) / 2``."""
    return _economised([1 / math.factorial(k) for k in range(17)], degree, (-math.log(2) / 2, math.log(2) / 2))


def circular_series(odd: bool) -> list[float]:
    """``sin(r) / r`` if ``odd``, and otherwise ``cos(r)``, in powers of ``r^2``, for ``|r| <= pi / 4``."""
    return _economised([(-1) ** k / math.factorial(2 * k + odd) for k in range(12)], 7, (0, 0.62))
