"""Against any adversary r, the sampled policy's total cost is v_0 - E sum KL(r || passive), so at most v_0.

Symbolic for one step with two states and two actions, which is the induction step. With no adversary the state
cost is therefore below the passive one; that is proved symbolically for a scalar quadratic problem.
"""

import numpy as np
from sympy import exp, log, symbols

import symlmg as sl
from symlmg.testing import is_zero

stay = np.reshape(symbols("a:4", real=True), (2, 2))
cost = np.array(symbols("l:2"))
final = np.array(symbols("f:2", real=True))
P = np.stack([stay, 1 - stay], axis=-1)
p, r = (np.array(symbols(f"{name}:2", positive=True)) for name in "pr")
p, r = p / p.sum(), r / r.sum()


def kl(first, second):
    return sum(a * log(a / b) for a, b in zip(first, second))


solution = sl.solve_lmg(sl.FiniteSystem(P), cost, sl.FiniteHorizon(1, final=final), passive=p)
policy, Q = np.ravel(solution.policy.formula(0)[0, :]), P[:, 0] @ final
assert is_zero(policy[1] / policy[0] - p[1] / p[0] * exp(Q[0] - Q[1]))

# So log(policy) = log(p) - Q - log Z, and Z cancels between the two divergences.
logs = [log(chance) for chance in p] - Q - symbols("log_Z")
paid = cost[0] + p @ ([log(chance) for chance in p] - logs) - r @ ([log(chance) for chance in r] - logs) + r @ Q
assert is_zero(paid - (solution.value[0][0] - kl(r, p)))

x, w = symbols("x w", positive=True)
final = w * sl.quadratic(1)
solution = sl.solve_lmg(sl.LinearSystem(1, 1), 0, sl.FiniteHorizon(1, final=final))
saved = (solution.value[0]([x]) - final.expect(x - solution.policy.K[0][0] * x, solution.policy.cov[0])).factor()
assert saved.is_positive
print("with no adversary the policy saves", saved)
