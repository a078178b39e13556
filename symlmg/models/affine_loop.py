"""A linear plant under affine feedback, as one kernel. Sums have a fixed order, so the stages give the same bits."""

from typing import Any, NamedTuple

import numpy as np

from symlmg.codegen.kernel import Kernel
from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.staging import staged
from symlmg.inputs.limits import read_limits
from symlmg.inputs.types import Limits

from .linear import LinearSystem, draw
from .policies import GaussianPolicy

#: With more states or controls, BLAS does better one step at a time.
LARGEST = 32


class LoopMatrices(NamedTuple):
    """Transposed matrices and vectors: one for each step, or one for all."""

    A: Array
    B: Array
    drift: Array
    K: Array
    k: Array


@staged
def _add_product(field: Field, total: Array, rows: Array, matrix: Array) -> None:
    for j in field.range(len(matrix)):
        total += rows[..., j, None] * matrix[j]


@staged
def _close(field: Field, stacks: LoopMatrices, limits: Array, states: Array, controls: Array, count: int) -> None:
    """Each step has ``count`` rows. The states after the first step's hold their noise, and the controls zeros."""
    for t in field.range(len(controls) // count):
        A, B, drift, K, k = [stack[min(t, len(stack) - 1)] for stack in stacks]
        x, u, following = states[t * count :], controls[t * count :], states[(t + 1) * count :]
        for i in [slice(count)] if field is FLOAT else field.range(count):  # NumPy takes all rollouts at once.
            _add_product(field, u[i], x[i], K)
            u[i] = field.minimum(field.maximum(0 - u[i] - k, limits[0]), limits[1])
            _add_product(field, following[i], x[i], A)
            _add_product(field, following[i], u[i], B)
            following[i] += drift


_CLOSE = Kernel(_close, lengths=["stacks", "states", "controls"], fused=False)


def is_affine_loop(system: Any, policy: Any, steps: int) -> bool:
    """Whether the two fit each other, cover the steps, and have one plain Gaussian noise."""
    if type(system) is not LinearSystem or type(policy) is not GaussianPolicy or policy.K is None:
        return False
    (_, _, cov), *others = system.noise_components(FLOAT)
    fit = policy.K.shape[-2:] == (system.control_dim, system.dim) and max(policy.K.shape[-2:]) <= LARGEST
    cover = all(length >= steps for length in (*system.lengths.values(), *policy.lengths.values()))
    return fit and cover and cov.ndim == 2 and not others and not len(system.scaled_forms(FLOAT))


def run_affine_loop(
    system: LinearSystem, policy: GaussianPolicy, x: Array, steps: int, limits: Limits | None, rng: np.random.Generator
) -> tuple[Array, Array]:
    """States and controls from the first states ``x``, with the draws that ``system.step`` would make."""
    (count, n), m = x.shape, system.control_dim
    A, B, drift = system.matrices(FLOAT)
    _, K, k = policy.matrices(FLOAT, n)
    stacks = LoopMatrices(
        A=_stacked(A.mT, 2), B=_stacked(B.mT, 2), drift=_stacked(drift, 1), K=_stacked(K.mT, 2), k=_stacked(k, 1)
    )
    bounds = np.outer([-np.inf, np.inf], np.ones(m))
    for given in (policy.limits, limits):
        bounds = bounds if given is None else np.clip(bounds, *read_limits(given, m))
    ((_, mean, cov),) = system.noise_components(FLOAT)
    states, controls = np.vstack([x, mean + draw(cov, steps * count, rng)]), np.zeros((steps * count, m))
    seconds = steps * (2 * n + m + 5) * (3e-6 + 2e-9 * count * (n + 8))
    _CLOSE(FLOAT, stacks, bounds, states, controls, count, seconds=seconds)
    return states.reshape(steps + 1, count, n), controls.reshape(steps, count, m)


def _stacked(array: Array, ndim: int) -> Array:
    return np.ascontiguousarray(array if array.ndim > ndim else array[None])
