"""Brainard's rule: a policy maker who is unsure of an instrument's effect uses less of it.

The outcome is y+ = a y + (b + sigma e) u + noise, and the loss is its squared distance from a target. Symbolic in all.
"""

import sympy

import symlmg as sl
from symlmg.testing import is_zero

a, b, y, target = sympy.symbols("a b y y^*", real=True)
sigma, w = sympy.symbols("sigma w", positive=True)

economy = sl.LinearSystem(a, b, noise=w, scaled_noise=sl.ScaledNoise(control=sigma))
once = sl.lqr(economy, 0, 0, sl.FiniteHorizon(1, final=1), reference=target)
u = sl.shorten(-once.K[0][0] * y - once.k[0][0])
print(sl.latex(u, name="u"))
assert is_zero(u - b * (target - a * y) / (b**2 + sigma**2))

# The same gain is best for ever, as long as it can keep the variance bounded.
always = sl.lqr(economy, 1, 0, sl.AverageCost())
print(sl.latex(always))
assert once.K[0] == always.K
