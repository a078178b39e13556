"""The LQ game: with N = V (I + (BB' - DD'/gamma^2) V)^-1, V_t = Q + A'NA and u = -B'NAx.

With D = gamma B its value is the Markov game's, but its gain is not. Symbolic for two states, one control and one
disturbance.
"""

from sympy import Matrix, eye, symbols

import symlmg as sl
from symlmg.testing import is_zero

A = Matrix(2, 2, symbols("a:4"))
B = Matrix(symbols("b:2"))
D = Matrix(symbols("d:2"))
gamma = symbols("gamma")
Q, V = (Matrix([[a, b], [b, c]]) for a, b, c in (symbols("q:3"), symbols("v:3")))
system, step = sl.LinearSystem(A, B), sl.FiniteHorizon(1, final=V)

game = sl.lq_game(system, Q, 1, step, D=D, gamma=gamma)
M = eye(2) + (B * B.T - D * D.T / gamma**2) * V
N = V * M.adjugate() / (M[0, 0] * M[1, 1] - M[0, 1] * M[1, 0])
assert is_zero(game.S[0] - (Q + A.T * N * A)) and is_zero(game.K[0] - B.T * N * A)
print("it needs", game.conditions[0])

cancelled = sl.lq_game(system, Q, 1, step, D=gamma * B, gamma=gamma)
markov = sl.solve_lmg(system, sl.quadratic(Q), step)
assert is_zero(cancelled.S[0] - Matrix(markov.value[0].hessian(0 * B)))
assert is_zero(cancelled.K[0] - B.T * V * A) and is_zero(markov.policy.K[0] * (1 + (B.T * V * B)[0]) - B.T * V * A)
print("with D = gamma B, the gain is", cancelled.K[0])
