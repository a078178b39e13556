"""The loops around the steps of the Kalman filter and smoother."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import numpy as np

from symlmg.codegen import compiler
from symlmg.codegen.compiler import copy
from symlmg.codegen.threads import in_pieces
from symlmg.errors import IllPosedError, LimitError
from symlmg.fields import FLOAT, Array, Field, choose_field
from symlmg.models.linear import LinearSystem

from .covariance_factors import Arithmetic, covariance_of, precision, roots, unpack
from .kalman_steps import advance_covariance, advance_mean, advance_with_errors, smooth
from .readings import Stacks, model_stacks, split_missing

# Bound for each size by `compiler.Loop`, or for each field by `compiler.interpreted`.
covariance_step: Any = None
mean_step: Any = None
whole_step: Any = None
smoothing_step: Any = None

TINY = float(np.finfo(float).tiny)
#: A redundant reading is possible if it misses its prediction by at most this many deviations of rounding error.
ROUNDINGS = 32
#: Rounding can keep a settled factor trembling, so its drift is also judged over this many steps.
LAG = 256
#: Up to this ratio of a signal's variance to its sensor's, no residue matters, and none is looked for.
TAME = 1e12
#: A prediction this many times the readings' size leaves them too few digits.
SWAMPING = 2.0**30
#: The most steps, times the cube of the states and sensors, that are done again with more digits.
MOST_WIDE_WORK = 2e6

Kept = Literal["", "factors", "gains", "links"]
Kernel = Callable[..., tuple[Array, ...]]
Steps = dict[str, tuple[Kernel, list[tuple[int, ...]]]]


class Start(NamedTuple):
    """The first prediction, and the belief before it."""

    A: Array
    W: Array
    shift: Array
    mean: Array
    factor: Array
    #: The covariance of the mean's rounding errors, if it has been carried so far.
    errors: Array | None = None


class Pass(NamedTuple):
    """What one run of the filter leaves, in field elements. Factors and gains are kept only on request."""

    means: Array
    covs: Array
    factors: Array
    gains: Array
    variances: Array
    #: Each reading's surprise, given those before it. In a smoother, the shifts of the links come first.
    whitened: Array
    arithmetic: Arithmetic
    #: The surprises of the readings that had no variance, where they are more than rounding.
    contradictions: Array
    errors: Array | None

    def log_likelihood(self, field: Field) -> Any:
        """A reading that is missing, or was certain and came true, adds nothing."""
        used, surprises = self.variances != 0, self.whitened[:, -self.variances.shape[1] :]
        variances, errors = (self.variances.ravel(), surprises.ravel())
        if not used.all():
            variances, errors = self.variances[used], surprises[used]
        with np.errstate(over="ignore"):
            misfit = (errors / variances * errors).sum()
        if field.exact:
            import sympy

            logs = sum(sympy.log(2 * sympy.pi * variance) for variance in field.restore(variances))
            possible = sympy.And(*(sympy.Eq(miss, 0) for miss in field.restore(self.contradictions)))
            return sympy.Piecewise((-(logs + field.result(misfit)) / 2, possible), (-sympy.oo, True))
        logs = field.log(variances).sum() + len(variances) * field.log(2 * field.pi)
        return field.result(-np.inf if len(self.contradictions) else 0 - (logs + misfit) / 2)


def prior(mean: Array, cov: Array, field: Field) -> Start:
    """A prior is a prediction from a known state, with the prior's covariance as its noise."""
    n = len(mean)
    return Start(field.eye(n), field.array(cov), field.zeros(n), field.array(mean), field.zeros((n, n)))


def sensor_roots(field: Field, V: Array, *model: Array) -> tuple[Arithmetic, Array]:
    """The arithmetic for a model with these sensor noises, and their roots."""
    tiny = TINY if field is FLOAT else 0
    wide = Arithmetic.of(field, precision(field, V, *model), noise_free=True, tiny=tiny)
    found = roots(wide, V)
    if wide.has_variance(found[:, -1]).all():
        return Arithmetic.of(field, field.epsilon, noise_free=False, tiny=tiny), found
    return wide, found


def _largest(stack: Array) -> Array:
    return stack[0] if len(stack) == 1 else stack.max(axis=0)


def _is_tame(stacks: Stacks, start: Start, V: Array) -> bool:
    """Whether the sensors' noise, whose roots are ``V``, is far above any rounding of the state's variances."""
    with np.errstate(all="ignore"):
        A, C = _largest(stacks.A * stacks.A), _largest(stacks.C * stacks.C)
        variances = _largest(stacks.W).diagonal() + start.W.diagonal()
        if start.factor.any():
            variances += covariance_of(*unpack(start.factor, FLOAT)).diagonal()
        for _ in range(min(len(A), 4)):
            variances = np.maximum(variances, A @ variances)
        # Each of a root's variables has the coefficient one in the sensor that was its pivot.
        return bool(((C @ variances)[:, None] / np.where(V[:, :-1] == 1, V[:, -1:], np.inf)).max() < TAME)


def run_filter(
    stacks: Stacks, y: Array, start: Start, field: Field, keep: Kept = "", *, continued: bool = False
) -> Pass:
    """Filter the readings ``y``. ``keep`` asks for every step's factor, its gains, or its links for the smoother.

    A pass that will be ``continued`` is ready for whatever readings come after its end.
    """
    (steps, p), n = y.shape, stacks.A.shape[1]
    arithmetic, V = sensor_roots(field, stacks.V, stacks.A, stacks.W, stacks.C, start.W)
    model = stacks._replace(W=roots(arithmetic, stacks.W), V=V)
    first = start._replace(W=roots(arithmetic, start.W[None])[0])
    noise_free = not arithmetic.has_variance(V[:, -1]).all()
    if field is FLOAT and not (noise_free or continued) and _is_tame(stacks, start, V):
        arithmetic = Arithmetic(FLOAT, 0.0, 0.0, TINY)
    values, present = split_missing(y, field)
    job = _Job.of(model, values, present, first, keep, field)

    errors, allowed = start.errors, None
    if continued and errors is None and not field.exact and noise_free:
        errors = field.zeros((n, n))
    if errors is None:
        constant = field is FLOAT and all(len(stack) == 1 for stack in (stacks.A, stacks.W, stacks.C, stacks.V))
        job.run(_filter, _filter_steps(n, p, job.links), arithmetic, constant)
    if errors is not None or (noise_free and job.redundant().any()):
        if (epsilon := field.element(precision(field, *stacks, start.W, start.mean, values))) != 0:
            arithmetic = replace(arithmetic, epsilon=arithmetic.epsilon or epsilon)
            errors = field.zeros((n, n)) if errors is None else np.array(errors, order="C")
            floor, spreads = _typical_variances(stacks.W, start.W) * epsilon**2, field.zeros((steps, p))
            job.run(_filter_with_errors, _whole_steps(n, p, job.links), arithmetic, (floor, errors, spreads))
            allowed = spreads * (ROUNDINGS * epsilon) ** 2 + arithmetic.tiny
        contradictions = job.contradictions(allowed)
    else:
        contradictions = field.zeros(0)
    found = Pass(*job.results, arithmetic, contradictions, errors)
    if field is FLOAT and not (np.isfinite(found.means[-1:]).all() and np.isfinite(found.covs[-1:]).all()):
        raise IllPosedError("The estimate overflows float64: an unstable mode goes unseen for too long. Add a sensor.")
    return found


class _Job(NamedTuple):
    """The arrays of one pass, with roots for the noises."""

    model: Stacks
    data: tuple[Array, Array, Array]
    present: Array
    start: Start
    #: The arrays of a ``Pass``.
    results: tuple[Array, Array, Array, Array, Array, Array]
    #: How many of the last step's variables each step carries, for the smoother.
    links: int

    @classmethod
    def of(cls, model: Stacks, values: Array, present: Array, start: Start, keep: Kept, field: Field) -> "_Job":
        (steps, p), n = values.shape, len(start.mean)
        links, repeats = n * (keep == "links"), np.ones(steps, dtype=bool)
        if steps > 1 and not present.all():
            repeats[1:] = (present[1:] == present[:-1]).all(axis=1)
        results = (
            np.empty((steps, n), field.dtype),
            np.empty((steps, n, n), field.dtype),
            np.empty((steps if keep in ("factors", "links") else 1, n, n + 2 * links), field.dtype),
            np.empty((steps if keep == "gains" else 1, n + links + p, p), field.dtype),
            np.empty((steps, p), field.dtype),
            np.empty((steps, links + p), field.dtype),
        )
        if links:
            start = start._replace(factor=np.hstack([start.factor, field.zeros((n, 2 * links))]))
        return cls(model, (values, np.where(present, field.one, field.zero), repeats), present, start, results, links)

    def run(self, loop: Callable[..., None], kernels: Steps, arithmetic: Arithmetic, last: Any) -> None:
        (steps, p), n = self.present.shape, len(self.start.mean)
        start = tuple([part.copy() for part in self.start[:5]])
        operations = 2 * (n + self.links + p) ** 2 * (2 * n + p)
        _run(loop, kernels, arithmetic, steps, operations, tuple(self.model), self.data, start, self.results, last)
        self.results[2][-1:] = start[-1]

    def redundant(self) -> Array:
        return self.present & (self.results[4] == 0)

    def contradictions(self, allowed: Array | None) -> Array:
        """The surprises of redundant readings whose squares are more than is ``allowed``."""
        redundant = self.redundant()
        misses = self.results[5][:, self.links :][redundant]
        with np.errstate(all="ignore"):
            return misses[misses != 0 if allowed is None else misses * misses > allowed[redundant]]


def filter_gains(system: LinearSystem, steps: int, cov: Array, field: Field) -> Pass:
    """A pass that keeps its gains. They do not depend on the readings, so it runs on zeros, with no drift."""
    n, stacks = system.dim, model_stacks(system, steps, None, field)
    y, start = np.zeros((steps, system.C.shape[-2]), int), prior(np.zeros(n, int), cov, field)
    return run_filter(stacks._replace(shift=field.zeros((1, n))), y, start, field, "gains")


def wider_field(found: Pass, stacks: Stacks, y: Array) -> Field | None:
    """A field with enough digits, if a prediction was so far off that float64 lost the reading beside it.

    That happens where an unstable mode runs unseen through a long gap, or a wide prior has a far mean.
    """
    if found.arithmetic.field is not FLOAT or not len(y) or len(found.contradictions):
        return None
    misses, sizes = abs(found.whitened[:, -y.shape[1] :]), abs(FLOAT.array(y))
    if not (misses / SWAMPING > sizes).any():
        return None
    W, V = (np.sqrt(abs(np.diagonal(stack, axis1=1, axis2=2))) for stack in (stacks.W, stacks.V))
    scales = np.fmax.reduce(sizes, initial=0) + V.max(axis=0) + abs(stacks.C).max(axis=0) @ W.max(axis=0)
    ratio = (misses.max(axis=0) / np.where(scales > 0, scales, np.inf)).max()
    if ratio <= SWAMPING:
        return None
    digits = 30 + 2 * int(min(np.log10(ratio), 620))
    if len(y) * sum(stacks.C.shape[1:]) ** 3 > MOST_WIDE_WORK:
        raise LimitError(
            f"A prediction is {ratio:.0e} times the size of the readings, so float64 loses them, and y is too long to "
            f"filter again at once. Start afresh after a long gap or from a nearer mean, or pass field={digits}."
        )
    return choose_field(field=digits)


def _typical_variances(W: Array, first: Array) -> Array:
    """Units for the errors' covariance, for as long as the mean is zero and gives it none."""
    noise = np.diagonal(W, axis1=1, axis2=2).max(axis=0)
    return np.where(noise > 0, noise, abs(np.diagonal(first)))


def run_smoother(found: Pass) -> None:
    """Put the smoothed means and covariances in place of the filtered ones, in a pass that has kept its links."""
    (steps, n), arithmetic = found.means.shape, found.arithmetic
    if steps:
        field, d = arithmetic.field, np.diagonal(found.factors[-1])
        last = field.zeros(n), field.eye(n) * (d if field.exact else 1)
        shapes = [(n, 3 * n), (n,), (n,), (n,), (n, n)]
        arrays = found.factors, found.whitened, found.means, found.covs
        _run(_smoother, {"smoothing_step": (smooth, shapes)}, arithmetic, steps, 5 * n**3, arrays, last)


def _covariance(arithmetic: Arithmetic, *arrays: Array) -> tuple[Array, ...]:
    A, W, C, V, seen, factor = arrays
    return advance_covariance(arithmetic, A, W, C, V, seen, factor, None)


def _mean(arithmetic: Arithmetic, *arrays: Array) -> tuple[Array, ...]:
    return advance_mean(arithmetic.field, *arrays)


def _filter_steps(n: int, p: int, links: int) -> Steps:
    return {
        "covariance_step": (_covariance, [(n, n), (n + 1, n), (p, n), (p + 1, p), (p,), (n, n + 2 * links)]),
        "mean_step": (_mean, [(n, n), (n,), (p, n), (p,), (p,), (n + links + p, p), (n,)]),
    }


def _whole_steps(n: int, p: int, links: int) -> Steps:
    model = [(n, n), (n + 1, n), (n,), (p, n), (p + 1, p)]
    return {"whole_step": (advance_with_errors, [*model, (p,), (p,), (n,), (n,), (n, n + 2 * links), (n, n)])}


def _at(stack: Array, t: int) -> Array:
    return stack[min(t, len(stack) - 1)]


def _unchanged(new: Array, old: Array, steps: int) -> bool:
    """Whether a factor has moved by no more than the rounding of so many steps."""
    for i in range(len(new)):
        for j in range(i + 1):
            if not abs(new[i, j] - old[i, j]) <= 9e-16 * steps * abs(new[i, j]):
                return False
    return True


def _filter(model: Any, data: Any, start: Any, results: Any, may_settle: bool, first: int, end: int) -> None:
    """The first step uses the transition in ``start``. Once a constant model's factor has settled, it is reused."""
    A, W, shift, C, V = model
    y, seen, repeats = data
    first_A, first_W, first_shift, mean, factor = start
    means, covs, factors, gains, variances, whitened = results
    now_A, now_W, now_shift, previous = first_A, first_W, first_shift, factor.copy()
    computed, settled, earlier = 0, False, factor.copy()
    for t in range(first, end):
        if t:
            now_A, now_W, now_shift, mean = _at(A, t - 1), _at(W, t - 1), _at(shift, t - 1), means[t - 1]
        if settled and repeats[t]:
            copy(covs[computed], covs[t])
            copy(variances[computed], variances[t])
        else:
            copy(factor, previous)
            covariance_step(
                now_A, now_W, _at(C, t), _at(V, t), seen[t], previous, factor, covs[t], _at(gains, t), variances[t]
            )
            computed, settled = t, may_settle and t > 0 and _unchanged(factor, previous, 1)
            if may_settle and (t - first) % LAG == LAG - 1:
                settled = settled or (_unchanged(factor, earlier, LAG) and _unchanged(factor, previous, LAG))
                copy(factor, earlier)
        if len(factors) > 1:
            copy(factor, factors[t])
        if len(gains) > 1 and computed != t:
            copy(gains[computed], gains[t])
        mean_step(now_A, now_shift, _at(C, t), y[t], seen[t], _at(gains, t), mean, means[t], whitened[t])


def _filter_with_errors(model: Any, data: Any, start: Any, results: Any, rounding: Any, first: int, end: int) -> None:
    A, W, shift, C, V = model
    y, seen, _ = data
    now_A, now_W, now_shift, mean, factor = start
    means, covs, factors, gains, variances, whitened = results
    floor, errors, spreads = rounding
    for t in range(first, end):
        if t:
            now_A, now_W, now_shift, mean = _at(A, t - 1), _at(W, t - 1), _at(shift, t - 1), means[t - 1]
        inputs = now_A, now_W, now_shift, _at(C, t), _at(V, t), y[t], seen[t], floor, mean, factor, errors
        outputs = factor, covs[t], _at(gains, t), variances[t], means[t], whitened[t], errors, spreads[t]
        whole_step(*(inputs + outputs))
        if len(factors) > 1:
            copy(factor, factors[t])


def _smoother(arrays: Any, last: Any, first: int, end: int) -> None:
    """``first`` and ``end`` count back from the last step."""
    factors, moved, means, covs = arrays
    center, spread = last
    for back in range(first, end):
        t = len(means) - 1 - back
        smoothing_step(factors[t], moved[t], means[t], center, spread, means[t], covs[t], center, spread)


def _run(
    loop: Callable[..., None], kernels: Steps, arithmetic: Arithmetic, steps: int, operations: int, *arguments: Any
) -> None:
    """Run a loop at the stage of compiling that its work has earned, in pieces between which Ctrl-C is heard."""
    operations *= 2 if arithmetic.epsilon else 1
    named = tuple((name, kernel, tuple(shapes)) for name, (kernel, shapes) in kernels.items())
    if arithmetic.field is FLOAT and compiler.repays(named, steps * 4e-5 * operations ** (1 / 3), operations):
        chosen = _compiled(loop, named, arithmetic).suited_to(steps * 6e-6)
    else:
        parts = {name: compiler.in_place(kernel, arithmetic, len(shapes)) for name, kernel, shapes in named}  # type: ignore[arg-type]
        chosen = compiler.interpreted(loop, **parts)
    with np.errstate(all="ignore"):
        in_pieces(partial(chosen, *arguments), steps, steps * (1e-7 + 1e-10 * operations), threaded=False)


@cache
def _compiled(loop: Callable[..., None], named: tuple[Any, ...], arithmetic: Arithmetic) -> compiler.Loop:
    def traced(kernel: Kernel, shapes: Any) -> Any:
        return compiler.traced(lambda field, *arrays: kernel(replace(arithmetic, field=field), *arrays), shapes)

    return compiler.Loop(loop, **{name: compiler.step(traced(kernel, shapes)) for name, kernel, shapes in named})
