"""Risk-sensitive control is robust control: aversion 1 / gamma^2 to a noise D w acts as an adversary who picks w.

Symbolic for one state over any horizon and for ever, and for one step of two states.
"""

import sympy
from sympy import Matrix

import symlmg as sl
from symlmg.testing import is_zero

T, t = sympy.symbols("T t", integer=True, nonnegative=True)
b, d, q, r, gamma = sympy.symbols("b d q r gamma", positive=True)
a = sympy.Symbol("a", real=True)


def both(A, B, D, Q, criterion):
    averse = sl.lqr(sl.LinearSystem(A, B, noise=D * D.T), Q, r, criterion, risk_aversion=1 / gamma**2)
    return averse, sl.lq_game(sl.LinearSystem(A, B), Q, r, criterion, D=D, gamma=gamma)


averse, robust = both(a, b, Matrix([d]), q, sl.AverageCost())
print(sl.latex(averse.K[0], name="K"))
assert is_zero(averse.K - robust.K) and is_zero(averse.S - robust.S)

averse, robust = both(a, b, Matrix([d]), 0, sl.FiniteHorizon(T, final=q))
print(sl.latex(averse.S[t][0], name="S_t"))
assert is_zero(averse.K[t] - robust.K[t]) and is_zero(averse.S[t] - robust.S[t])

A, B, D = Matrix(2, 2, sympy.symbols("a:4")), Matrix(sympy.symbols("b:2")), Matrix(sympy.symbols("d:2"))
averse, robust = both(A, B, D, q * sympy.eye(2), sl.FiniteHorizon(1, final=sympy.diag(*sympy.symbols("s:2"))))
assert is_zero(averse.K[0] - robust.K[0]) and is_zero(averse.S[0] - robust.S[0])
