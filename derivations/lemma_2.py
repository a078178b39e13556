"""Lemma 2: the least that KL(p || pi) + log E_pi[exp f] can be is E_p[f], reached at pi = p exp(-f) / Z.

Symbolic for three outcomes, with any p, f and pi.
"""

import numpy as np
from sympy import log, symbols

import symlmg as sl
from symlmg.testing import is_zero

p, pi, w = (np.array(symbols(f"{name}:3", positive=True)) for name in "pqw")
p, pi, f = p / p.sum(), pi / pi.sum(), np.array([log(weight) for weight in w])


def kl(first, second):
    return sum(a * log(a / b) for a, b in zip(first, second))


jump = sl.FiniteSystem([[row] * 3 for row in np.eye(3, dtype=int)])
solution = sl.solve_lmg(jump, 0, sl.FiniteHorizon(1, final=f), passive=p)
least, best = solution.value[0][0], np.ravel(solution.policy.formula(0)[0, :])
print("least value:", least, "\nminimiser:", best)

# Any pi exceeds it by a divergence, which the minimiser makes zero.
assert is_zero(kl(p, pi) + log(pi @ w) - (least + kl(p, pi * w / (pi @ w))))
assert is_zero(best * w / (best @ w) - p)
