"""Five formulas from the textbooks, each from one call of ``expect``.

Each is symbolic in all its parameters, is proved equal to the textbook's, and is checked against quadrature.
"""

import numpy as np
import sympy
from scipy.integrate import dblquad, quad
from sympy import Max, Min, asin, erfc, exp, log, pi, sqrt

import symlmg as sl
from symlmg.testing import is_zero

x, y, mu, best, r, rho, a, b = sympy.symbols("x y mu best r rho a b", real=True)
sigma, S, K, T, L = sympy.symbols("sigma S K T L", positive=True)
VALUES = {mu: 0.3, sigma: 0.8, best: 0.5, r: 0.05, rho: -0.4, a: -0.5, b: 1.25, S: 1.1, K: 1.0, T: 2.0, L: 0.7}
read = sl.GaussPoly.from_sympy


def cdf(z):
    return erfc(-z / sqrt(2)) / 2


def pdf(z):
    return exp(-(z**2) / 2) / sqrt(2 * pi)


def confirm(name, found, textbook, by_quadrature):
    print(f"{name}: {found}")
    assert is_zero(found - textbook)
    assert abs(found.subs(VALUES) - by_quadrature) < 1e-9


def average(function, mean, deviation, low=-np.inf, high=np.inf):
    """By quadrature, between two values of ``x``."""
    integrand = sympy.lambdify(x, (function * pdf((x - mean) / deviation) / deviation).subs(VALUES), "math")
    return quad(integrand, max(low, -20), min(high, 20), points=[-0.7, 0.5, 0.7], epsabs=1e-12, limit=200)[0]


gain, z = Max(x - best, 0), (mu - best) / sigma
found = read(gain, [x]).expect(mu, sigma**2)
confirm("expected improvement", found, sigma * (z * cdf(z) + pdf(z)), average(gain, mu, sigma))

# x is the log return up to the time T.
payoff, drift, spread = exp(-r * T) * Max(S * exp(x) - K, 0), (r - sigma**2 / 2) * T, sigma * sqrt(T)
d2 = (log(S) - log(K) + drift) / spread
found = read(payoff, [x]).expect(drift, sigma**2 * T)
confirm("Black-Scholes", found, S * cdf(d2 + spread) - K * exp(-r * T) * cdf(d2), average(payoff, drift, spread))


def moments_between(low, high):
    """The textbook's ``E[x^k; low < x < high]``. Over the first, they are those of the truncated normal."""
    alpha, beta = (low - mu) / sigma, (high - mu) / sigma
    mass = cdf(beta) - cdf(alpha)
    second = (mu**2 + sigma**2) * mass + sigma * ((mu + low) * pdf(alpha) - (mu + high) * pdf(beta))
    return mass, mu * mass + sigma * (pdf(alpha) - pdf(beta)), second


for k, textbook in enumerate(moments_between(a, b)):
    found = (read(x**k, [x]) * sl.box(a, b)).expect(mu, sigma**2)
    confirm(f"truncated moment {k}", found, textbook, average(x**k, mu, sigma, VALUES[a], VALUES[b]))

for k in (1, 2):
    control = Min(Max(x, -L), L) ** k
    textbook = moments_between(-L, L)[k] + L**k * cdf((mu - L) / sigma) + (-L) ** k * cdf((-L - mu) / sigma)
    confirm(f"saturated moment {k}", read(control, [x]).expect(mu, sigma**2), textbook, average(control, mu, sigma))

# The formula comes with its condition, that rho is a correlation.
((found, condition),) = read(Max(x, 0) * Max(y, 0), [x, y]).expect([0, 0], [[1, rho], [rho, 1]]).args
spare, angle = sqrt(1 - rho**2), pi / 2 - asin(rho)
integrand = sympy.lambdify([x, y], (x * y * pdf(x) * pdf((y - rho * x) / spare) / spare).subs(VALUES), "math")
textbook = (spare + (pi - angle) * rho) / (2 * pi)
confirm(f"arc-cosine kernel, if {condition}", found, textbook, dblquad(integrand, 0, 9, 0, 9, epsabs=1e-11)[0])
