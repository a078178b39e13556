"""Holding outputs at a target with no steady error: by feedforward, or by integral action."""

from dataclasses import replace
from typing import Any

import numpy as np

from symlmg.errors import IllPosedError
from symlmg.fields import Array, Field
from symlmg.inputs.matrices import read_matrix
from symlmg.inputs.reading import read_array, read_vector
from symlmg.inputs.types import Numbers
from symlmg.models.linear import LinearSystem, read_linear
from symlmg.models.noise import GaussianMixture, ScaledNoise
from symlmg.models.protocols import ForeignSystem

from .equations.units import solve_refined
from .riccati import active_columns


def read_outputs(outputs: Any, name: str, n: int) -> Array:
    array = read_array(outputs, name)
    return read_matrix(array.reshape(1, -1) if array.ndim < 2 else array, name, None, n)


def reference_gain(rates: Array, B: Array, C: Array, field: Field) -> Array:
    """The least ``G`` with which ``C x`` comes to rest at ``r``, where ``x`` changes by ``rates x + B G r``."""
    try:
        rest = solve_refined(-rates, B, field)
    except np.linalg.LinAlgError:
        raise IllPosedError("The closed loop has a mode that never settles; price it in Q.") from None
    response = C @ rest
    scaled = response
    if not field.exact:
        parts = abs(C) @ abs(field.solve(rates, field.eye(len(B)))) @ (abs(rates) @ abs(rest))
        scaled = np.where(abs(response) > 64 * field.epsilon * parts, response, field.zero)
    if (rank := len(active_columns(scaled, field))) < len(C):
        raise IllPosedError(
            f"Steady controls can hold only {rank} of the {len(C)} outputs at any target; give fewer, or others."
        )
    if len(C) == B.shape[1]:
        return solve_refined(response, field.eye(len(C)), field)
    return response.T @ solve_refined(response @ response.T, field.eye(len(C)), field)


def integrating(A: Array, B: Array, C: Array, continuous: bool) -> tuple[Array, Array]:
    """``A`` and ``B`` with a last state for each output, which accumulates it."""
    p, n = C.shape
    A = _padded(A, p, p).astype(np.result_type(A, C))
    A[..., n:, :n] = C
    A[..., n:, n:] = np.eye(p, dtype=int) * (not continuous)
    return A, _padded(B, p, 0)


def _padded(array: Any, *counts: int) -> Any:
    """With this many more zeros along each of the last axes."""
    if array is None:
        return None
    lead = array.ndim - len(counts)
    padded = np.zeros(np.add(array.shape, (0,) * lead + counts), array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def with_integrators(
    system: LinearSystem | ForeignSystem, outputs: Numbers, target: Numbers | None = None
) -> LinearSystem:
    """The system with ``p`` more states, which sum the errors ``outputs @ x - target``.

    ``outputs`` is (p, n), and ``target`` (p,), or (steps, p), or zero by default. Any regulator that stabilises the
    result holds the outputs at the target, whatever constant disturbance or small error in the model it meets.

    >>> import numpy as np, symlmg as sl
    >>> regulator = sl.lqr(sl.with_integrators(sl.LinearSystem(0.9, 1), 1, target=2), np.eye(2), 1, sl.AverageCost())
    >>> real = sl.with_integrators(sl.LinearSystem(0.8, 1, drift=-0.3), 1, target=2)
    >>> sl.simulate(real, regulator, x0=[0, 0], steps=100).states[-1, ..., 0].round(9).item()
    2.0
    """
    system = read_linear(system)
    n = system.dim
    C = read_outputs(outputs, "outputs", n)
    p = len(C)
    target = np.zeros(p, int) if target is None else read_vector(target, "target", p, varying=True)
    drift = np.zeros(n, int) if system.drift is None else system.drift
    if drift.ndim == target.ndim == 2:
        read_matrix(target, "target", len(drift), p)
    noise = system.noise
    if isinstance(noise, GaussianMixture):
        noise = replace(noise, means=_padded(noise.means, p), covs=_padded(noise.covs, p, p))
    else:
        noise = _padded(noise, p, p)
    scaled = [
        ScaledNoise(
            state=_padded(part.state, p, p), control=_padded(part.control, p, 0), offset=_padded(part.offset, p)
        )
        for part in system.scaled_noise or ()
    ]
    A, B = integrating(system.A, system.B, C, continuous=False)
    drift = _padded(drift, p) - np.roll(_padded(target, n), n, axis=-1)
    sensors = _padded(system.C, 0, p)
    return replace(system, A=A, B=B, drift=drift, noise=noise, C=sensors, scaled_noise=tuple(scaled) or None)
