"""Kalata's gains for the alpha-beta tracker, as the steady Kalman filter of a target with random acceleration.

They depend only on the tracking index Lambda = sigma_w tau^2 / sigma_v. Symbolic in all.
"""

import sympy
from sympy import Matrix, sqrt

import symlmg as sl
from symlmg.testing import is_zero

tau, sigma_v, index = sympy.symbols("tau sigma_v Lambda", positive=True)
push = Matrix([tau**2 / 2, tau]) * index * sigma_v / tau**2

target = sl.LinearSystem([[1, tau], [0, 1]], noise=push * push.T, C=[[1, 0]], sensor_noise=sigma_v**2)
gain = sl.steady_kalman(target).filter_gain
alpha, beta = gain[0], gain[1] * tau
print(sl.latex(alpha, name=r"\alpha"), sl.latex(beta, name=r"\beta"), sep="\n")

r = (4 + index - sqrt(8 * index + index**2)) / 4
assert is_zero(alpha - (1 - r**2))
assert is_zero(beta - (2 * (2 - alpha) - 4 * r))
assert is_zero(beta**2 / (1 - alpha) - index**2)
