"""Theorem 3: the value of a weighted sum of costs is the weighted sum of the values.

Symbolic in all four formulations for a chain of two states, and over three steps for a scalar linear system.
"""

import numpy as np
from sympy import symbols

import symlmg as sl
from symlmg.testing import is_zero, same_function

a, b, p, q, gamma = symbols("a b p q gamma")
chain = sl.FiniteSystem([[p, 1 - p], [q, 1 - q]])
first, second = (np.reshape(symbols(f"{name}:4"), (2, 2)) for name in "lm")  # Running and final costs.
for criterion in (
    lambda final: sl.FiniteHorizon(2, final=final),
    lambda final: sl.FirstExit([1], final=final),
    lambda final: sl.Discounted(gamma),
    lambda final: sl.AverageCost(),
):
    one, two, both = (
        sl.solve_lmg(chain, cost, criterion(final)) for cost, final in (first, second, a * first + b * second)
    )
    assert is_zero((a * one + b * two).values - both.values)

bump, bowl = sl.gaussian(q, cov=1), sl.quadratic(1)
one, two, both = (
    sl.solve_lmg(sl.LinearSystem(p, 1), cost, sl.FiniteHorizon(3)).value[0]
    for cost in (bump, bowl, a * bump + b * bowl)
)
assert same_function(a * one + b * two, both)
print(both)
