"""Short polynomials for exp, sin, cos and the normal tail on a reduced range."""

import math
from functools import cache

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


#: The centre of the change of variable in ``tail_series``.
TAIL_CENTRE = 4.0


def _scaled_tail(x: float) -> float:
    """``P(Z > x) exp(x^2 / 2)``, by Laplace's continued fraction where that converges."""
    if x < 1.5:
        return math.erfc(x / math.sqrt(2)) / 2 * math.exp(x * x / 2)
    fraction = x
    for k in range(200, 0, -1):
        fraction = x + k / fraction
    return 1 / (fraction * math.sqrt(2 * math.pi))


@cache
def tail_series() -> list[float]:
    """``(x + c) P(Z > x) exp(x^2 / 2)`` in powers of ``(x - c) / (x + c)``, for ``x >= 0`` and ``c = TAIL_CENTRE``."""
    count, c = 24, TAIL_CENTRE
    angles = [math.pi * (j + 0.5) / count for j in range(count)]
    values = np.array([(x + c) * _scaled_tail(x) for x in (c / math.tan(angle / 2) ** 2 for angle in angles)])
    basis = np.polynomial.chebyshev.chebvander(np.cos(angles), count - 1)
    return np.polynomial.chebyshev.cheb2poly(np.linalg.solve(basis, values)).tolist()


@cache
def erf_series() -> list[float]:
    """``erf(x) / x`` in powers of ``x^2``, for ``|x| <= 1``."""
    series = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(20)]
    return _economised(series, 12, (0, 1))
