"""Programs for the Kalman filter, and for a controller behind an estimator.

Neither is spoilt by what it is given. A number that is not finite, or so large that its square overflows, is *bad*: a
bad reading is skipped, and a bad estimate starts again.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from symlmg.algebra.numeric.function_programs import Emitter
from symlmg.codegen.ir.program import Program
from symlmg.errors import InputError
from symlmg.estimation.covariance_factors import (
    Arithmetic,
    covariance_of,
    factored,
    forward_substitute,
    packed,
    roots,
    unpack,
)
from symlmg.estimation.feedback import OutputFeedback, completed, largest_usable
from symlmg.estimation.gating import is_within_gate
from symlmg.estimation.kalman_passes import sensor_roots
from symlmg.estimation.kalman_steady import settled_errors
from symlmg.estimation.kalman_steps import Errors, FactorUpdate, predicted_factor, repaired, updated
from symlmg.estimation.readings import read_observed
from symlmg.fields import FLOAT, Array, symbols_in
from symlmg.fields.trace import call, equal, is_finite, less, negate
from symlmg.games.policy.tilted import GamePolicy
from symlmg.models.criteria import at_step
from symlmg.models.linear import LinearSystem
from symlmg.models.policies import GaussianPolicy

from .game_programs import STATUS, traced_mode, typical_states
from .options import Options, at_time, normal_samples
from .output_guards import affine_control, all_of, safe_control

COV = (
    "Start cov as a covariance, and pass back what each function returns. That is again the covariance, unless "
    "rounding its entries would lose a small variance beside a large one, as after a very wide prior. It is then a "
    "factor L D L', with -D on the diagonal, L below it and zeros above. The function covariance reads either form."
)
BAD = (
    "A reading that is not finite is skipped, and such a control counts as zero. A belief that is not finite starts "
    "again, from zero with a very wide variance."
)


def _model_at(emitter: Emitter, system: LinearSystem, t: Any, *names: str) -> list[Array]:
    n, p = system.dim, system.C.shape[-2]
    shapes = {"A": (n, n), "B": (n, 0), "drift": (n,), "C": (p, n)}

    def part(name: str) -> Array:
        if (array := getattr(system, name)) is None:
            return emitter.zeros(shapes[name])
        return at_time(emitter, f"MODEL_{name.upper()}", array, len(shapes[name]), t)

    return list(map(part, names))


def _usable(values: Array, options: Options) -> Array:
    return np.array([less(call("fabs", value), largest_usable(options.dtype)) for value in values], dtype=object)


def present_values(emitter: Emitter, y: Array, options: Options) -> tuple[Array, Array]:
    there = _usable(y, options)
    return emitter.where(there, y, 0.0), emitter.where(there, 1.0, 0.0)


def _corrected(
    arithmetic: Arithmetic, mean: Array, update: FactorUpdate, C: Array, V: Array, y: Array, seen: Array
) -> Array:
    """The mean after a reading.

    A prediction that dwarfs the reading rounds it away. What is left of the innovation is known, however, so then a
    second correction puts the reading back.
    """
    field, innovation = arithmetic.field, arithmetic.field.label((y - C @ mean) * seen, "innovation")
    mean = mean + update.gain @ innovation
    weighed = update.whiten.T @ (update.whiten @ innovation * arithmetic.reciprocal(update.variances))
    missed = (y - C @ mean - covariance_of(V[:-1], V[-1]) @ weighed) * seen
    return mean + update.gain @ field.where(field.less(abs(y) * 1024, abs(innovation)), missed, 0.0)


def _traced_model(emitter: Emitter, system: Any, t: Any) -> tuple[Callable[..., Array], Callable[..., Array]]:
    """The innovation from ``(y, x)``, and the next state from ``(x, u)``."""
    if isinstance(system, LinearSystem):
        A, B, drift, C = _model_at(emitter, system, t, "A", "B", "drift", "C")
        return lambda y, x: y - C @ x, lambda x, u: A @ x + B @ u + drift
    symbols = *system.parameters, *system.sensing.parameters
    known = dict(zip(symbols, emitter.array(system.values_of(symbols))))
    return partial(system.sensing.innovation, known=known), partial(system.traced, known=known)


def policy_control(
    emitter: Emitter, policy: Any, estimate: Array, t: Any, options: Options, sound: Any
) -> tuple[Array, dict[str, Any], str]:
    """The control, or the safe one unless ``sound`` holds; any further outputs; and what to say of those."""
    if isinstance(policy, GaussianPolicy):
        return affine_control(emitter, policy, estimate, t, options, sound), {}, ""
    if not isinstance(policy, GamePolicy):
        raise InputError(
            f"The controller's policy is a {type(policy).__name__}, which has no formula to export; give it a "
            "GaussianPolicy or a game's policy."
        )
    u, status = traced_mode(emitter, policy, estimate, t, options)
    u = emitter.where(sound, u, safe_control(options, policy.bounds(options.limits)))
    return u, {"status": emitter.where(sound, status, 2.0)}, f" {STATUS}"


def feedback_program(controller: OutputFeedback, options: Options) -> Program:
    system, policy = controller.system, controller.policy
    p, n = system.sensor_dim, system.dim
    states = typical_states(policy.solver) if isinstance(policy, GamePolicy) else normal_samples(n)
    readings = normal_samples(p, seed=1) / 10
    if not (system.free_symbols or controller.is_nonlinear):
        readings += states @ FLOAT.array(at_step(system.C, 0)).T
    heading = (
        "A controller behind a Kalman estimator: estimate = predicted + filter_gain (y - C predicted). A reading that "
        "is not finite is skipped. A prediction that is not finite gives the safe control, and starts again from zero."
    )
    program = options.program(heading, predicted=states, y=readings)
    emitter, t, (predicted, y) = options.begin(program, "step", controller.steps, predicted=(n,), y=(p,))
    innovation, step = _traced_model(emitter, system, t)
    gain = at_time(emitter, "FILTER_GAINS", controller.filter_gain, 2, t)
    sound = _usable(predicted, options)
    predicted = emitter.where(sound, predicted, 0.0)
    seen = _usable(y, options)
    innovations = innovation(emitter.where(seen, y, 0.0), predicted)
    seen &= emitter.is_finite(innovations) if controller.is_nonlinear else True
    innovations = emitter.where(seen, innovations, 0.0)
    if controller.innovation_cov is not None:
        cov = at_time(emitter, "INNOVATION_COVS", controller.innovation_cov, 2, t)
        innovations = completed(innovations, seen, cov, float(np.finfo(options.dtype).eps), emitter)
    estimate = emitter.label(predicted + gain @ emitter.label(innovations, "innovation"), "estimate")
    u, extra, remark = policy_control(emitter, policy, estimate, t, options, all_of(sound))
    summary = f"The control u for the reading y, and the following prediction. Start from the prior mean.{remark}"
    following = step(estimate, u)
    following = emitter.where(list(map(is_finite, following)), following, 0.0)
    program.add(emitter.routine.returns(u=u, following=following, **extra), summary, controller.steps)
    return program


def require_held(name: str, variances: Array, dtype: str) -> None:
    if 0 < (largest := variances.max()) < np.finfo(dtype).tiny:
        raise InputError(
            f"{name} has variances of {largest:.3g} or less, which {dtype} cannot hold; use smaller units, or float64."
        )


class Filter(NamedTuple):
    """What the functions of one exported filter share."""

    system: LinearSystem
    options: Options
    noise_free: bool
    #: Where readings are redundant, the covariance of rounding errors from which they get their gains.
    errors: Array | None

    def arithmetic(self, emitter: Emitter) -> Arithmetic:
        limits = np.finfo(self.options.dtype)
        return Arithmetic.of(emitter, float(limits.eps), noise_free=self.noise_free, tiny=float(limits.tiny))

    def root(self, emitter: Emitter, name: str, size: int, t: Any) -> Array:
        cov, table = getattr(self.system, name), f"MODEL_{name.upper()}"
        if cov is not None and symbols_in(cov):
            return roots(self.arithmetic(emitter), at_time(emitter, table, cov, 2, t)[None])[0]
        cov = np.zeros((size, size)) if cov is None else FLOAT.array(cov)
        found = sensor_roots(FLOAT, cov.reshape(-1, size, size))[1]
        require_held(name, found[:, -1], self.options.dtype)
        return at_time(emitter, f"{table}_ROOT", found if cov.ndim == 3 else found[0], 2, t)

    def read(self, emitter: Emitter, mean: Array, cov: Array) -> tuple[Array, Array]:
        """The mean and the factor. A covariance with zeros above its diagonal is its own factor."""
        arithmetic, n = self.arithmetic(emitter), len(mean)
        sound = all_of([*_usable(mean, self.options), *map(is_finite, cov.flat)])
        mean, cov = self._restarted(emitter, sound, mean, cov)
        is_factor = all_of(equal(entry, 0.0) for entry in cov[np.triu_indices(n, 1)])
        factor = packed(cov, arithmetic.size(np.diagonal(cov)), emitter)
        is_factor &= negate(all_of(less(0.0, entry) for entry in np.diagonal(cov)))
        from_cov = factored(arithmetic, emitter.where(is_factor, emitter.eye(n), cov))
        return mean, emitter.label(emitter.where(is_factor, factor, from_cov), "factor")

    def written(self, emitter: Emitter, mean: Array, U: Array, d: Array) -> dict[str, Array]:
        arithmetic, cov = self.arithmetic(emitter), covariance_of(U, d)
        inverse = forward_substitute(U, emitter.eye(len(d)))
        bounds = arithmetic.size(inverse) @ arithmetic.bounds(np.diagonal(cov))
        least = bounds * bounds * arithmetic.epsilon ** (0.44 if self.errors is None else 0.2)
        is_held = all_of(equal(weight, 0.0) | less(limit, weight) for weight, limit in zip(d, least))
        cov = emitter.where(is_held, cov, packed(U, -d, emitter))
        mean, cov = self._restarted(emitter, all_of(map(is_finite, [*mean, *cov.flat])), mean, cov)
        return {"new_mean": mean, "new_cov": cov}

    def _restarted(self, emitter: Emitter, sound: Any, mean: Array, cov: Array) -> tuple[Array, Array]:
        wide = emitter.eye(len(mean)) * float(np.finfo(self.options.dtype).eps) ** -1.5
        return emitter.where(sound, mean, 0.0), emitter.where(sound, cov, wide)


def filter_program(system: LinearSystem, options: Options) -> Program:
    system = read_observed(system)
    p, n = system.C.shape[-2:]
    columns = normal_samples(n, n)
    program = options.program(
        "A Kalman filter for x+ = A x + B u + drift + w and y = C x + v. Call update and predict in turn.",
        COV,
        BAD,
        mean=normal_samples(n),
        cov=columns @ columns.mT + np.eye(n),
        y=normal_samples(p, seed=1),
        u=normal_samples(system.control_dim, seed=2),
    )
    shared = Filter(system, options, *settled_errors(system))
    for add in (_add_update, _add_predict, add_covariance):
        add(program, shared)
    return program


def _add_update(program: Program, shared: Filter) -> None:
    system, options = shared.system, shared.options
    p, n = system.C.shape[-2:]
    steps = min((len(part) for part in (system.C, system.sensor_noise) if np.ndim(part) == 3), default=0)
    emitter, t, (mean, cov, y) = options.begin(program, "update", steps, mean=(n,), cov=(n, n), y=(p,))
    (C,), V = _model_at(emitter, system, t, "C"), shared.root(emitter, "sensor_noise", p, t)
    (y, seen), (mean, factor) = present_values(emitter, y, options), shared.read(emitter, mean, cov)
    arithmetic = shared.arithmetic(emitter)
    if options.gate < np.inf:
        U, d = unpack(factor, emitter)
        variances = (C @ U) ** 2 @ d + V[:-1] ** 2 @ V[-1]
        seen = emitter.where(is_within_gate(emitter, y - C @ mean, variances, options.gate), seen, 0.0)
    errors = None if shared.errors is None else Errors(emitter.array(shared.errors), emitter.zeros(p))
    update = updated(arithmetic, C, V, seen, *unpack(factor, emitter), errors)
    if errors is not None:
        update = repaired(arithmetic, C, seen, update, errors.state)
    mean = _corrected(arithmetic, mean, update, C, V, y, seen)
    results = shared.written(emitter, mean, update.forms, update.weights)
    summary = "The belief after the reading y, in which NaN marks a silent sensor."
    program.add(emitter.routine.returns(**results), summary, steps)


def _add_predict(program: Program, shared: Filter) -> None:
    system, options = shared.system, shared.options
    n, m, steps = system.dim, system.control_dim, min(system.lengths.values(), default=0)
    controls = {"u": (m,)} if m else {}
    emitter, t, (mean, cov, *u) = options.begin(program, "predict", steps, mean=(n,), cov=(n, n), **controls)
    (A, B, drift), W = _model_at(emitter, system, t, "A", "B", "drift"), shared.root(emitter, "noise", n, t)
    mean, factor = shared.read(emitter, mean, cov)
    mean = A @ mean + drift + (B @ present_values(emitter, u[0], options)[0] if m else 0)
    factor = predicted_factor(shared.arithmetic(emitter), A, W, factor)
    results = shared.written(emitter, mean, *unpack(factor, emitter))
    program.add(emitter.routine.returns(**results), "The belief one step later.", steps)


def add_covariance(program: Program, shared: Filter) -> None:
    n = shared.system.dim
    emitter, _, (cov,) = shared.options.begin(program, "covariance", None, cov=(n, n))
    factor = shared.read(emitter, emitter.zeros(n), cov)[1]
    routine = emitter.routine.returns(out=covariance_of(*unpack(factor, emitter)))
    program.add(routine, "The covariance that cov stands for.")
