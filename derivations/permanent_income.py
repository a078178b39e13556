"""The permanent-income rule, with and without an income that follows an AR(1) process.

Assets follow a+ = (1 + r) a + y - c, the loss is (c - bliss)^2 / 2, and the discount is 1 / (1 + r). Consumption is the
interest on assets and on the present value of income, whatever the noise. Symbolic in all.
"""

import sympy
from sympy import Matrix

import symlmg as sl
from symlmg.testing import is_zero

r, sigma, bliss, income = sympy.symbols("r sigma b ybar", positive=True)
rho, a, y = sympy.symbols("rho a y", real=True)
patience = sl.Discounted(1 / (1 + r))

steady = sl.lqr(sl.LinearSystem(1 + r, -1, drift=income), 0, 1, patience, control_reference=bliss)
print(sl.latex(steady.K[0], name="K"))
assert Matrix([-r]) == steady.K and steady.k == Matrix([-income])

household = sl.LinearSystem([[1 + r, 1], [0, rho]], [-1, 0], noise=sympy.diag(0, sigma**2))
rule = sl.lqr(household, sympy.zeros(2), 1, patience, control_reference=bliss, assume=abs(rho) <= 1)
consumption = (-rule.K * Matrix([a, y]) - rule.k)[0]
print(sl.latex(consumption, name="c"))
assert is_zero(consumption - r * (a + y / (1 + r - rho)))
