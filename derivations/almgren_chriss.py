"""Almgren and Chriss's schedule for selling a holding in any number T of steps of length tau.

A trade n costs eta n^2 / tau, a holding x costs lambda sigma^2 tau x^2, and nothing may be left. The published holding
is proportional to sinh(kappa tau (T - t)), where 2 (cosh(kappa tau) - 1) = lambda sigma^2 tau^2 / eta. Symbolic in all.
"""

import sympy
from sympy import oo

import symlmg as sl
from symlmg.testing import is_zero

T, t = sympy.symbols("T t", integer=True, nonnegative=True)
eta, tau, sigma, aversion, z = sympy.symbols("eta tau sigma lambda z", positive=True)


def share_sold(aversion, assume=None):
    selling, horizon = sl.LinearSystem(1, -1), sl.FiniteHorizon(T, final=oo)
    return -sl.lqr(selling, aversion * sigma**2 * tau, eta / tau, horizon, assume=assume).K[t][0]


print(sl.latex(share_sold(aversion), name="n_t / x_t"))
assert share_sold(0) == 1 / (T - t)

# With z = exp(kappa tau) and Z = z^(T - t), the share that is kept is a ratio of two hyperbolic sines.
Z = sympy.Symbol("Z")
kept = 1 - share_sold((z + 1 / z - 2) * eta / (sigma * tau) ** 2, assume=z > 1)
print(sl.latex(kept, name="x_{t+1} / x_t"))
kept = kept.replace(
    lambda part: part.is_Pow and part.base == z, lambda power: (Z ** power.exp.diff(T)) * power.subs(t, T)
)
assert is_zero(kept - (Z / z - z / Z) / (Z - 1 / Z))
