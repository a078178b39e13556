"""The limit of the Kalman filter, with any sensors.

It solves a Riccati equation, unless some reading is certain in advance. That equation is then singular, and to drop
the sensor would leave a different one, so the limit is taken from the filter itself.
"""

from typing import Any

import numpy as np

from symlmg.errors import IllPosedError
from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.covariances import propagated
from symlmg.inputs.reading import substitute
from symlmg.lq.equations.bad_modes import Unstabilisable, require_stabilisable
from symlmg.lq.equations.dare import stabilising_dare
from symlmg.models.linear import LinearSystem

from .kalman_passes import Pass, prior, run_filter, sensor_roots
from .readings import Stacks

#: A filter that takes longer to settle gets a start from the Riccati equation.
MOST_STEPS = 512


def steady_state(A: Array, W: Array, C: Array, V: Array, field: Field) -> tuple[Any, Pass, tuple[Any, ...]]:
    """The predicted covariance as a result, a pass that ends in the steady state, and conditions on symbols."""
    stacks = Stacks.constant(field.array(A), field.array(W), field.zeros(len(A)), field.array(C), field.array(V))
    try:
        return _steady_state(stacks, (A, W, C, V), field)
    except Unstabilisable as error:
        raise IllPosedError(
            f"The system is not detectable: no sensor sees its mode with eigenvalue {error.eigenvalue}. Add one to C."
        ) from None


def _steady_state(stacks: Stacks, given: tuple[Array, ...], field: Field) -> tuple[Any, Pass, tuple[Any, ...]]:
    A, W, C, V = given
    n, used = len(A), _informative(stacks, field)
    if not used.all() and not field.exact:
        require_stabilisable(FLOAT.array(A).T, FLOAT.array(C).T)
        if limit := _limit(stacks, field):
            return field.result(_predicted(stacks, limit.covs[-1])), limit, ()
    if field.exact and not used.all() and ((found := _run(stacks, field.eye(n), n + 2, field)).covs[-1] == 0).all():
        return field.result(stacks.W[0]), found, ()
    if field is FLOAT and used.all():
        riccati = stabilising_dare(stacks.A[0].T, stacks.C[0].T, stacks.W[0], stacks.V[0])
    elif used.any():
        riccati = stabilising_dare(A.T, C[used].T, W, V[np.ix_(used, used)], field=field)
    else:
        riccati = stabilising_dare(A.T, np.zeros((n, 1), int), W, np.ones((1, 1), int), field=field)
    if used.all() or field.exact:
        return riccati.S, _run(stacks, np.asarray(riccati.S), 1, field), tuple(riccati.conditions)
    # The slow modes are now at their limit, and the sensors that were left out can do the rest.
    found = _run(stacks, np.asarray(riccati.S), MOST_STEPS + len(A), field)
    return field.result(_predicted(stacks, found.covs[-1])), found, ()


def _run(stacks: Stacks, cov: Array, steps: int, field: Field) -> Pass:
    n, p = len(cov), stacks.C.shape[1]
    return run_filter(stacks, np.zeros((steps, p), int), prior(np.zeros(n, int), cov, field), field)


def _predicted(stacks: Stacks, cov: Array) -> Array:
    return propagated(stacks.A[0], cov, stacks.W[0])


def _informative(stacks: Stacks, field: Field) -> Array:
    """Which sensors go on telling something new. A rank can only fall for as many steps as there are states."""
    _, V = sensor_roots(field, stacks.V, stacks.A, stacks.W, stacks.C)
    if (V[0, -1] != 0).all():
        return np.ones(V.shape[-1], bool)
    return _run(stacks, broad_prior(stacks, field), stacks.A.shape[-1] + 1, field).variances[-1] != 0


def broad_prior(stacks: Stacks, field: Field) -> Array:
    """A definite covariance in the states' own units, as far as the noise shows them."""
    n = stacks.A.shape[-1]
    if field.exact:
        return field.eye(n)
    reached = np.diagonal(stacks.W[0])
    for _ in range(n - 1):
        reached = np.where(reached > 0, reached, (stacks.A[0] * stacks.A[0]) @ reached)
    return field.eye(n) * np.where(reached > 0, reached, field.one)


def settled_errors(system: LinearSystem) -> tuple[bool, Array | None]:
    """Whether a sensor is noise-free; and if readings can be redundant, a covariance for the prediction's rounding.

    Exported filters take their redundant readings' gains from it. Parameters are set to values of no special kind.
    """
    symbols = sorted(system.free_symbols, key=str)
    guesses = {symbol: (-1 if symbol.is_nonpositive else 1) / np.sqrt(2.1 + k) for k, symbol in enumerate(symbols)}
    n, p = system.dim, system.C.shape[-2]
    A, W, C, V = (
        np.zeros(shape) if part is None else FLOAT.array(substitute(part, guesses))
        for part, shape in zip(
            (system.A, system.noise, system.C, system.sensor_noise), ((n, n), (n, n), (p, n), (p, p))
        )
    )
    singular = np.flatnonzero(~sensor_roots(FLOAT, V.reshape(-1, p, p))[1][:, -1].all(axis=1))
    if not len(singular):
        return bool(symbols), None
    A, W, C, V = (part if part.ndim == 2 else part[min(singular[0], len(part) - 1)] for part in (A, W, C, V))
    stacks = Stacks.constant(A, W, np.zeros(n), C, V)
    broad = broad_prior(stacks, FLOAT)
    errors = _run(stacks, broad, 4 * n + 8, FLOAT).errors
    return True, None if errors is None else propagated(A, errors / FLOAT.epsilon**2, broad)


def _limit(stacks: Stacks, field: Field) -> Pass | None:
    """None if the filter settles too slowly, as where a mode on the unit circle has no noise."""
    start, steps = broad_prior(stacks, field), 8 * stacks.A.shape[-1] + 24
    while steps <= MOST_STEPS:
        found = _run(stacks, start, steps, field)
        last, earlier = found.covs[-1], found.covs[steps // 2]
        deviations = field.sqrt(np.diagonal(last) + np.diagonal(stacks.W[0]) + np.diagonal(start) * field.epsilon**2)
        if (abs(last - earlier) <= np.outer(deviations, deviations) * field.epsilon**0.75).all():
            return found
        steps *= 4
    return None
