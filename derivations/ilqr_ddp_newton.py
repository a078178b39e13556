"""iLQR is Gauss-Newton. DDP is not Newton's method, until the costate replaces V_x and the rollout is linearised.

Symbolic for x+ = x + sin(u) and J = (u0^2 + u1^2 + x2^2) / 2, at any x0 and any controls. Each method is one
Riccati sweep, and they differ only in the weight of the dynamics' curvature.
"""

from sympy import Matrix, Rational, cos, hessian, sin, symbols

import symlmg as sl
from symlmg.testing import is_zero

x0, u0, u1 = symbols("x0 u0 u1", real=True)
u, x2 = Matrix([u0, u1]), x0 + sin(u0) + sin(u1)
J = (u0**2 + u1**2 + x2**2) / 2
slope = Matrix([J]).jacobian(u).T


def sweep(first_weight, second_weight):
    """The LQ problem in the changes of the state and the controls."""
    system = sl.LinearSystem(1, [[[cos(u0)]], [[cos(u1)]]])
    R = [[[1 - first_weight * sin(u0)]], [[1 - second_weight * sin(u1)]]]
    return sl.lqr(system, 0, R, sl.FiniteHorizon(2, final=sl.quadratic(1, center=-x2)), r=[[u0], [u1]])


def step(solution, *, linearised):
    first = -solution.k[0][0]
    moved = cos(u0) * first if linearised else sin(u0 + first) - sin(u0)
    return Matrix([first, -solution.k[1][0] - solution.K[1][0] * moved])


ilqr, costate = sweep(0, 0), sweep(x2, x2)
ddp = sweep(costate.value[1].gradient([0 * x0])[0], x2)

residuals = Matrix([u0, u1, x2]).jacobian(u)
assert is_zero(residuals.T * residuals * step(ilqr, linearised=True) + slope)
assert is_zero(hessian(J, u) * step(costate, linearised=True) + slope)

point = {x0: 1, u0: Rational(1, 2), u1: Rational(1, 2)}
steps = {
    "Newton": step(costate, linearised=True),
    "DDP": step(ddp, linearised=False),
    "iLQR": step(ilqr, linearised=False),
}
for name, change in steps.items():
    print(name, list((u + change).subs(point).evalf(4)))
assert (steps["DDP"] - steps["Newton"]).subs(point).norm() > 1
