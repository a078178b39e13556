"""Theorem 1: the Bellman-Isaacs equation is linear, in all four formulations.

By Lemmas 1 and 2, min max of the stage is E_p[Q]. Here the library's values are put into that equation, with Q
worked out by hand. Symbolic for two states and two actions, with any dynamics, passive policy, costs and discount.
"""

import numpy as np
from sympy import symbols

import symlmg as sl
from symlmg.testing import is_zero

stay, take = np.reshape(symbols("a:4"), (2, 2)), np.array(symbols("p:2"))
P, passive = np.stack([stay, 1 - stay], axis=-1), np.column_stack([take, 1 - take])
cost, final, gamma = np.array(symbols("l:2")), np.array(symbols("f:2")), symbols("gamma")


def solved(criterion):
    return sl.solve_lmg(sl.FiniteSystem(P), cost, criterion, passive=passive)


def backup(value):
    Q = (P @ np.ravel(value)).T
    return cost + (passive * Q).sum(axis=1)


v = solved(sl.FiniteHorizon(2, final=final)).value
assert is_zero([np.ravel(v[2]) - final, np.ravel(v[1]) - backup(v[2]), np.ravel(v[0]) - backup(v[1])])

v = solved(sl.FirstExit([1], final=final)).value
assert is_zero([v[0] - backup(v)[0], v[1] - final[1]])
print("first exit:", v[0])

v = solved(sl.Discounted(gamma)).value
assert is_zero(np.ravel(v) - backup(gamma * v))

average = solved(sl.AverageCost())
assert is_zero(np.ravel(average.value) + average.average_cost - backup(average.value))
print("average cost:", average.average_cost)
