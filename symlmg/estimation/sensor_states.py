"""Plant noise that is correlated with the sensors' noise.

With ``w = G v + r`` and ``r`` independent of ``v``, the sensors' noise becomes part of the state::

    [x, v]+ = [A x + G v + B u + drift + r,  new v],    y = [C, I] [x, v]

This system's noises are independent, so every filter serves it, whichever readings are missing.
"""

import numpy as np

from symlmg.fields import Array, Field
from symlmg.models.criteria import at_step
from symlmg.models.linear import LinearSystem

from .covariance_factors import covariance_of, forward_substitute, triangularised, unpack
from .kalman_passes import sensor_roots


def with_sensor_states(system: LinearSystem, field: Field) -> LinearSystem:
    """The system itself, unless its noises are correlated."""
    if system.cross_noise is None:
        return system
    (p, n), joint = system.C.shape[-2:], field.array(system.joint_noise)
    arithmetic, found = sensor_roots(field, joint.reshape(-1, p + n, p + n))
    U, d = unpack(np.array([triangularised(arithmetic, root[:-1], root[-1]) for root in found]), field)
    G = U[:, p:, :p] @ forward_substitute(U[:, :p, :p], np.tile(field.eye(p), (len(U), 1, 1)))
    rest, V = covariance_of(U[:, p:, p:], d[:, p:]), field.array(system.sensor_noise)
    if joint.ndim == 2:
        G, rest = G[0], rest[0]
    if V.ndim == 3:
        V = V[np.minimum(np.arange(len(rest)) + 1, len(V) - 1)]
    A, B, drift = system.matrices(field)
    if A.ndim == G.ndim == 3:
        A, G = A[: len(G)], G[: len(A)]

    def joined(*rows: list[Array]) -> Array:
        stack = np.broadcast_shapes(*(part.shape[:-2] for row in rows for part in row))
        return field.restore(
            np.block([[np.broadcast_to(part, stack + part.shape[-2:]) for part in row] for row in rows])
        )

    return LinearSystem(
        joined([A, G], [field.zeros((p, n + p))]),
        joined([B], [field.zeros((p, system.control_dim))]) if system.control_dim else None,
        noise=joined([rest, field.zeros((n, p))], [field.zeros((p, n)), V]),
        drift=field.restore(padded(drift, p, field)),
        C=joined([field.array(system.C), field.eye(p)]),
    )


def padded(array: Array, count: int, field: Field) -> Array:
    """With zeros at the end of its last axis."""
    return np.concatenate([array, field.zeros((*array.shape[:-1], count))], axis=-1)


def prior_with_sensor_states(
    system: LinearSystem, mean: Array, cov: Array, factor: Array, field: Field
) -> tuple[Array, Array, Array]:
    """The first state is independent of the first reading's noise."""
    if system.cross_noise is None:
        return mean, cov, factor
    p = system.C.shape[-2]
    cov, factor = (padded(padded(part, p, field).T, p, field).T.copy() for part in (cov, factor))
    cov[-p:, -p:] = field.array(at_step(system.sensor_noise, 0))
    return padded(mean, p, field), cov, factor
