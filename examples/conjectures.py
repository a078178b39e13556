"""Test two conjectures on generated problems: one is true, and Hypothesis finds a counterexample to the other."""

from hypothesis import given, settings

import symlmg as sl
from symlmg.testing import covariances, gauss_polys, same_function

generated = given(gauss_polys(dim=1, exact=True), covariances(1, exact=True))
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=50)


@seeded
@generated
def smoothing_commutes_with_differentiation(f, cov):
    assert same_function(f.propagate(cov=cov).partial(0), f.partial(0).propagate(cov=cov))


@seeded
@generated
def smoothing_commutes_with_squaring(f, cov):
    outcome = same_function(f.propagate(cov=cov) ** 2, (f**2).propagate(cov=cov))
    assert outcome, f"f = {f} with variance {cov[0, 0]} differs by {outcome.difference:.3g} at x = {outcome.point[0]}"


for conjecture in (smoothing_commutes_with_differentiation, smoothing_commutes_with_squaring):
    try:
        conjecture()
        print(conjecture.__name__, "survived")
    except AssertionError as error:
        print(conjecture.__name__, "is false:", error)

print(sl.testing.verify_game(sl.solve_lmg(sl.LinearSystem(0.9, 0.5), sl.gaussian(1, cov=1), sl.FiniteHorizon(3))))
