"""A Gaussian bump's value for any horizon, and the gain under a quadratic cost. Symbolic for one state.

The k-th term of the sum, backed up once, is the next term. That is the induction step for every horizon.
"""

from sympy import Sum, cancel, exp, sqrt, symbols

import symlmg as sl

T, t = symbols("T t", integer=True, positive=True)
x, z = symbols("x z", real=True)
q, s, w = symbols("q s w", positive=True)
walk = sl.LinearSystem(1, sqrt(w))

value = sl.solve_lmg(walk, sl.gaussian(z, cov=s), sl.FiniteHorizon(T)).value[t].to_sympy(x)
gain = sl.solve_lmg(walk, sl.quadratic(q), sl.FiniteHorizon(T)).policy.K[t][0]
print(sl.latex(value, name="v_t(x)"), sl.latex(gain, name="K_t"), sep="\n")

assert isinstance(value, Sum)
term, (k, first, last) = value.args
assert (first, last) == (0, T - t - 1)
assert cancel(term**2 / (s / (s + k * w) * exp(-((x - z) ** 2) / (s + k * w)))) == 1
assert sl.testing.same_function(sl.GaussPoly.from_sympy(term, [x]).propagate(cov=w), term.subs(k, k + 1), [x])
assert cancel(gain - sqrt(w) * q * (T - t - 1) / (1 + w * q * (T - t - 1))) == 0
