"""The exact samples of a linear differential equation with noise."""

import math
from functools import cache
from typing import Any

import numpy as np

from symlmg.errors import IllPosedError, InputError
from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.covariances import propagated
from symlmg.inputs.durations import in_seconds, read_duration
from symlmg.inputs.reading import read_array, read_vector
from symlmg.inputs.types import Symbolic


def sampled(A: Array, B: Array, drift: Array, intensity: Array, dt: Array, field: Field) -> dict[str, Array]:
    """The parts of a system that sampling changes, as the user's numbers."""
    n, m = B.shape
    generator = field.zeros((n + m + 1,) * 2)
    generator[:n] = np.column_stack([A, B, drift])
    flow, noise = _for_each(generator, intensity, dt, field)
    return {"A": flow[..., :n, :n], "B": flow[..., :n, n:-1], "drift": flow[..., :n, -1], "noise": noise}


def nonzero_divisors(*arrays: Array | None) -> tuple[Symbolic, ...]:
    """What these formulas divide by is not zero. The branches of a ``Piecewise`` say so for themselves."""
    import sympy

    entries = [sympy.sympify(entry) for array in arrays if array is not None for entry in array.flat]
    branchless = [entry.replace(sympy.Piecewise, lambda *branches: sympy.Dummy()) for entry in entries]
    divisors = {power.base for entry in branchless for power in entry.atoms(sympy.Pow) if power.exp.is_negative}
    stated = (sympy.Ne(divisor, 0) for divisor in sympy.ordered(divisors))
    return tuple(condition for condition in stated if condition.free_symbols)


def read_lengths(dt: Any) -> Array:
    """One positive length, or a vector with one for each step, in which zeros are allowed."""
    lengths = read_array(in_seconds(dt), "dt")
    if lengths.ndim == 0 or (lengths.size == 1 and lengths.item() != 0):
        return read_duration(lengths)
    # A single reading has no step after it, and a system's matrices cannot be empty.
    lengths = read_vector(lengths, "dt") if lengths.size else np.zeros(1, int)
    negative = lengths < 0 if lengths.dtype != object else np.array([(h < 0) == True for h in lengths])  # noqa: E712
    if negative.any():
        step = negative.argmax()
        raise InputError(f"dt holds {lengths[step]} at step {step}; sort the readings by time.")
    return lengths


def _for_each(generator: Array, intensity: Array, dt: Array, field: Field) -> list[Array]:
    """The flow and the noise over ``dt`` as the user's numbers, or stacks of them for a vector of lengths."""
    if dt.ndim == 0:
        return list(map(field.restore, (_exact if field.exact else flow_and_noise)(generator, intensity, dt, field)))
    if field.exact:
        import sympy

        h = sympy.Dummy("h", positive=True)
        formulas = [sympy.Matrix(part) for part in _for_each(generator, intensity, field.array(h), field)]
        formulas_at = cache(lambda length: [np.array(formula.xreplace({h: length})) for formula in formulas])
        still = [field.restore(field.eye(len(generator))), field.restore(field.zeros(intensity.shape))]
        pairs = [formulas_at(length) if length != 0 else still for length in field.restore(dt)]
        return list(map(np.array, zip(*pairs)))
    lengths, places = np.unique(dt, return_inverse=True)
    return [field.restore(part[places]) for part in flow_and_noise(generator, intensity, lengths[:, None, None], field)]


def _series(generator: Array, intensity: Array, h: Array, terms: int, field: Field) -> tuple[Array, Array]:
    """Taylor series of ``exp(G h) - I``, and of the integral of ``exp(A s) W exp(A s)'`` up to ``h``."""
    A = generator[..., : intensity.shape[-1], : intensity.shape[-1]]
    change = power = generator * h
    noise = spread = intensity * h
    for k in range(2, terms + 1):
        power, spread = power @ generator * (h / k), (A @ spread + spread @ A.mT) * (h / k)
        change, noise = change + power, noise + spread
    return change, noise


def flow_and_noise(generator: Array, intensity: Array, dt: Array, field: Field) -> tuple[Array, Array]:
    """A step so short that the series converge fast, doubled up to ``dt``. Leading axes are batched.

    One exponential of Van Loan's block matrix would hold ``exp(-A dt)``, which ruins stiff systems. Doubling
    ``exp(G h) - I`` keeps the digits of slow modes, which the identity would swamp.
    """
    n, identity = intensity.shape[-1], field.eye(generator.shape[-1])
    halvings = max(0, math.frexp(float(abs(generator[..., :n, :n]).sum(axis=-1).max() * dt.max()))[1] + 3)
    terms = 4 + int(-float(field.log(field.epsilon)) / 2)
    change, noise = _series(generator, intensity, dt / 2**halvings, terms, field)
    flow = change + identity
    with np.errstate(over="ignore", invalid="ignore"):
        for _ in range(halvings):
            noise = propagated(flow[..., :n, :n], noise, noise)
            change, squared = 2 * change + change @ change, flow @ flow
            # Entries that have decayed are more accurate as squares than as differences from one.
            decayed = np.diagonal(abs(squared), axis1=-2, axis2=-1) < 0.25
            flow = np.where(decayed[..., None] & decayed[..., None, :], squared, change + identity)
    if field is FLOAT and not (np.isfinite(flow).all() and np.isfinite(noise).all()):
        raise IllPosedError("exp(A dt) overflows float64: the plant is unstable and dt is long. Shorten dt.")
    return flow, (noise + noise.mT) / 2


def _exact(generator: Array, intensity: Array, dt: Array, field: Field) -> tuple[Array, Array]:
    import sympy

    n, size = len(intensity), len(generator)
    if not (np.linalg.matrix_power(generator, size) != 0).any():
        change, noise = _series(generator, intensity, dt, 2 * size, field)
        return change + field.eye(size), noise
    A = generator[:n, :n]
    if n > 2 and (np.triu(A, 1) != 0).any() and (np.tril(A, -1) != 0).any():
        raise InputError(
            "exp(A dt) has a usable closed form only for a nilpotent, triangular or 2 x 2 matrix A. "
            "Give numbers as floats, or use NonlinearSystem.from_continuous for a symbolic approximation."
        )
    coupled = n == 2 and A[0, 1] * A[1, 0] not in (0, A[0, 0] * A[1, 1])
    if coupled and field.sign((A[0, 0] - A[1, 1]) ** 2 + 4 * A[0, 1] * A[1, 0]) is None:
        return _oscillator(generator, intensity, dt[()], field)
    s, h = sympy.Dummy("s", positive=True), field.result(dt)
    interval = (s, sympy.S.Zero, h)
    flow = (field.result(A) * s).exp()

    def integral(matrix: Any) -> Array:
        terms = matrix.applyfunc(lambda entry: sympy.powsimp(sympy.expand(entry)))
        return field.array(terms.applyfunc(lambda entry: sympy.integrate(entry, interval, conds="none")))

    whole = field.eye(size)
    whole[:n] = np.column_stack([field.array(flow.subs(s, h)), integral(flow) @ generator[:n, n:]])
    noise = integral(flow * field.result(intensity) * flow.T) if (intensity != 0).any() else intensity
    return whole, np.where(np.tri(n, dtype=bool), noise, noise.T)


def _oscillator(generator: Array, intensity: Array, dt: Any, field: Field) -> tuple[Array, Array]:
    """For an invertible 2 x 2 ``A`` whose symbols leave open whether it oscillates.

    With ``A = rate I + N`` and ``N^2 = gap I``, ``exp(A s) = exp(rate s) (even I + odd N)``, where ``even`` and
    ``odd`` are hyperbolic or circular as ``gap`` is positive or negative. Their products are the same at ``2 s``.
    """
    import sympy

    A, identity = generator[:2, :2], field.eye(2)
    rate = (A[0, 0] + A[1, 1]) / 2
    N = A - identity * rate
    gap = (N @ N)[0, 0]

    def flow(time: Any) -> tuple[Any, Any]:
        even, odd = _even_and_odd(field.result(gap), field.result(time))
        return growth(time) * field.element(even), growth(time) * field.element(odd)

    def growth(time: Any) -> Any:
        return field.element(sympy.exp(field.result(rate * time)))

    def integrals(time: Any) -> tuple[Any, Any]:
        (even, odd), determinant = flow(time), rate * rate - gap
        return (rate * (even - 1) - gap * odd) / determinant, (rate * odd - even + 1) / determinant

    def matrix(even: Any, odd: Any) -> Array:
        return identity * even + N * odd

    whole = field.eye(len(generator))
    whole[:2] = np.column_stack([matrix(*flow(dt)), matrix(*integrals(dt)) @ generator[:2, 2:]])
    plain = (growth(2 * dt) - 1) / rate if rate != 0 else 2 * dt
    even, odd = integrals(2 * dt)
    crossed, inner = N @ intensity + intensity @ N.T, N @ intensity @ N.T
    return whole, (intensity * (even + plain) + crossed * odd + inner * ((even - plain) / gap)) / 4


def _even_and_odd(gap: Any, s: Any) -> tuple[Any, Any]:
    """``cosh(r s)`` and ``sinh(r s) / r`` for ``r^2 = gap``, in real functions. The sign of ``r`` does not matter."""
    import sympy

    as_real = {symbol: sympy.Dummy(real=True) for symbol in gap.free_symbols if not symbol.is_real}
    real_gap, as_given = sympy.factor(gap.xreplace(as_real)), {new: old for old, new in as_real.items()}
    r, w = (sympy.sqrt(sign * real_gap).replace(sympy.Abs, sympy.Id).xreplace(as_given) for sign in (1, -1))
    hyperbolic, circular = (sympy.cosh(r * s), sympy.sinh(r * s) / r), (sympy.cos(w * s), sympy.sin(w * s) / w)
    if real_gap.is_nonnegative or real_gap.is_nonpositive:
        return hyperbolic if real_gap.is_nonnegative else circular
    return (
        sympy.Piecewise((hyperbolic[0], gap > 0), (circular[0], True)),
        sympy.Piecewise((hyperbolic[1], gap > 0), (circular[1], gap < 0), (s, True)),
    )
