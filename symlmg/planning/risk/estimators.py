"""The Kalman gains along a planned path. They are fixed in advance, so a controller carries only its prediction."""

from typing import NamedTuple

import numpy as np

from symlmg.estimation.feedback import innovation_covs
from symlmg.estimation.kalman_passes import filter_gains
from symlmg.fields import FLOAT, Array
from symlmg.fields.covariances import propagated
from symlmg.fields.symbols import require_numbers
from symlmg.models.linear import LinearSystem
from symlmg.models.nonlinear import NonlinearSystem

from .flights import Correction


class Estimator(NamedTuple):
    correction: Correction
    #: What that reads at each step.
    rows: Array
    gains: Array
    innovation_covs: Array | None
    #: The covariance of the estimate's error at each step.
    errors: Array


def sensor_noises(system: LinearSystem | NonlinearSystem, steps: int) -> Array | None:
    """One covariance for each step, or None without sensors."""
    if isinstance(system, LinearSystem):
        if system.C is None:
            return None
        system.require_independent_noises()
        p = system.C.shape[-2]
    elif system.sensors is None:
        return None
    else:
        require_numbers("A plan with sensors", system)
        p = len(system.sensors)
    return np.broadcast_to(0.0 if system.sensor_noise is None else FLOAT.array(system.sensor_noise), (steps, p, p))


def estimator_along(system: LinearSystem | NonlinearSystem, states: Array, controls: Array, noises: Array) -> Estimator:
    """``noises`` holds the covariance of the first state, and then that of what each step adds."""
    steps, n = len(controls), system.dim
    linear = system if isinstance(system, LinearSystem) else system.linearize(states[:-1], controls)
    found, p = filter_gains(linear, steps, noises[0], FLOAT), linear.C.shape[-2]
    predicted = noises.copy()
    predicted[1:] += propagated(FLOAT.array(linear.A), found.covs)
    if isinstance(system, LinearSystem):
        sensing, rest = None, np.broadcast_to(FLOAT.array(linear.C), (steps, p, n)).reshape(steps, -1)
    else:
        sensing, rest = system.sensing, np.tile(FLOAT.array(system.values_of(system.sensing.parameters)), (steps, 1))
    rows = np.hstack([found.gains.reshape(steps, -1), rest])
    innovations = innovation_covs(linear, predicted[:-1], FLOAT)
    return Estimator(Correction(n, p, sensing), rows, found.gains, innovations, found.covs)
