"""The means of the RBF kernel k(x, a) = exp(-(x-a)' Lambda^-1 (x-a) / 2) under x ~ N(mu, Sigma), in n dimensions.

These give a Gaussian process's prediction at an uncertain input. Each is compared with its published form.
"""

import sympy
from sympy import Determinant, Identity, MatrixSymbol, Trace, exp, sqrt

import symlmg as sl
from symlmg.testing import same_formula

n = sympy.Symbol("n", integer=True, positive=True)
mu, a, b = (MatrixSymbol(name, n, 1) for name in ("mu", "a", "b"))
Lambda, Sigma = sl.positive_definite("Lambda", n), sl.positive_semidefinite("Sigma", n)


def bump(e, cov):
    return exp(-Trace(e.T * cov.inv() * e) / 2)


def height(noise):
    return 1 / sqrt(Determinant(noise * Lambda.inv() + Identity(n)))


first, second = sl.gaussian(a, cov=Lambda), sl.gaussian(b, cov=Lambda)
mean, product = first.expect(mu, Sigma), (first * second).expect(mu, Sigma)
twice = sl.gaussian(0, cov=Lambda).propagate(cov=Sigma).expect(0, Sigma)

assert same_formula(mean, height(Sigma) * bump(mu - a, Sigma + Lambda))
assert same_formula(product, height(2 * Sigma) * bump(a - b, 2 * Lambda) * bump(mu - (a + b) / 2, Sigma + Lambda / 2))
assert same_formula(twice, height(2 * Sigma))
for name, formula in (("k(x, a)", mean), ("k(x, a)\\, k(x, b)", product), ("k(x, x')", twice)):
    print(sl.latex(formula, name=rf"\mathbb{{E}}\, {name}"))
