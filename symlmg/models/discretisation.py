"""Discrete systems from continuous ones, and from other libraries."""

import contextlib
import dataclasses
import math
from functools import cache
from typing import Any

import numpy as np

from symlmg.errors import IllPosedError, InputError
from symlmg.fields import FLOAT, Array, Field, Kind, choose_field, symbols_in
from symlmg.fields.covariances import propagated
from symlmg.inputs.any_size import require_sized
from symlmg.inputs.durations import in_seconds
from symlmg.inputs.reading import read_array, read_float, read_values, read_vector, substitute
from symlmg.inputs.types import Symbolic, Values

from .criteria import read_duration
from .linear import LinearSystem


def discretise(model: LinearSystem, dt: Any) -> LinearSystem:
    """``model`` holds the matrices of the differential equation."""
    if model.lengths or not model.is_gaussian:
        raise InputError("from_continuous takes constant matrices and Gaussian noise; sample each step separately.")
    dt = _read_lengths(dt)
    return SampledSystem.of(model, dt) if symbols_in(model, dt) else dataclasses.replace(model, **_sampled(model, dt))


def _sampled(model: LinearSystem, dt: Array) -> dict[str, Any]:
    """The parts that sampling changes."""
    field = choose_field(model, dt)
    n, m = model.dim, model.control_dim
    A, B, drift = model.matrices(field)
    generator = field.zeros((n + m + 1,) * 2)
    generator[:n] = np.column_stack([A, B, drift])
    intensity = model.noise_components(field)[0][2]
    flow, noise = _for_each(generator, intensity, field.array(dt), field)
    return {
        "A": flow[..., :n, :n],
        "B": flow[..., :n, n:-1] if m else None,
        "drift": None if model.drift is None else flow[..., :n, -1],
        "noise": None if model.noise is None else noise,
    }


class SampledSystem(LinearSystem):
    """The samples of a continuous ``model`` that holds symbols.

    Its formulas are derived only if they are asked for. Values for the symbols go into the model, which is then sampled
    anew, so they need no closed form and never meet a formula's 0 / 0.
    """

    model: LinearSystem
    dt: Array

    def __new__(cls, *parts: Any, **more: Any) -> Any:
        """``dataclasses.replace`` comes here, and its copy is no longer the samples of the model."""
        return LinearSystem(*parts, **more)

    @classmethod
    def of(cls, model: LinearSystem, dt: Array) -> "SampledSystem":
        system = object.__new__(cls)
        system._set(model=model, dt=dt, C=model.C, sensor_noise=model.sensor_noise, cross_noise=None, scaled_noise=None)
        system._set(free_symbols=symbols_in(model, dt), kind=Kind.SYMBOLIC)
        changed = [name for name in ("A", "B", "drift", "noise") if getattr(model, name) is not None]
        system._set(lengths=dict.fromkeys(changed, len(dt)) if dt.ndim else {})
        return system

    def __reduce__(self) -> tuple[Any, ...]:
        return SampledSystem.of, (self.model, self.dt)

    def __getattr__(self, name: str) -> Any:
        if name not in ("A", "B", "drift", "noise"):
            raise AttributeError(f"A system has no {name}.")
        parts = _sampled(self.model, self.dt)
        self._set(**{key: None if part is None else read_array(part, key) for key, part in parts.items()})
        return vars(self)[name]

    def _shown(self) -> list[tuple[str, Any]]:
        with contextlib.suppress(InputError):
            if not self.lengths:
                return super()._shown()
        return [("model", self.model), ("dt", self.dt)]

    @property
    def dim(self) -> int:
        return self.model.dim

    @property
    def control_dim(self) -> int:
        return self.model.control_dim

    @property
    def is_gaussian(self) -> bool:
        return True

    @property
    def conditions(self) -> tuple[Symbolic, ...]:
        """Inequalities on symbols under which the formulas are defined, and the noises are distributions."""
        return *_nonzero_divisors(self.A, self.B, self.drift, self.noise), *super().conditions

    def subs(self, values: Values) -> LinearSystem:  # type: ignore[override]
        """A copy with ``values`` for its symbols."""
        return discretise(*substitute((self.model, self.dt), read_values(values, self.free_symbols)))


def _nonzero_divisors(*arrays: Array | None) -> tuple[Symbolic, ...]:
    """What these formulas divide by is not zero. The branches of a ``Piecewise`` say so for themselves."""
    import sympy

    entries = [sympy.sympify(entry) for array in arrays if array is not None for entry in array.flat]
    branchless = [entry.replace(sympy.Piecewise, lambda *branches: sympy.Dummy()) for entry in entries]
    divisors = {power.base for entry in branchless for power in entry.atoms(sympy.Pow) if power.exp.is_negative}
    stated = (sympy.Ne(divisor, 0) for divisor in sympy.ordered(divisors))
    return tuple(condition for condition in stated if condition.free_symbols)


def _read_lengths(dt: Any) -> Array:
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


def convert(system: Any, dt: Any, **noises: Any) -> LinearSystem:
    require_sized(system, "system")
    if not hasattr(system, "dt") or not any(hasattr(system, name) for name in ("A", "to_ss")):
        raise InputError(
            f"system is a {type(system).__name__}; give a LinearSystem(A, B), or a python-control or SciPy system."
        )
    # SciPy marks continuous time by dt=None. python-control marks it by 0, and uses None for "either".
    continuous = system.dt == 0 or (system.dt is None and type(system).__module__.startswith("scipy"))
    if not hasattr(system, "A"):
        system = system.to_ss()
    B, C = (matrix if np.size(matrix) else None for matrix in (system.B, system.C))
    if np.any(system.D):
        if noises["sensor_noise"] is not None:
            raise InputError("system has a feedthrough D; subtract D u from the readings, and set D to zero.")
        C = None
    if continuous or (system.dt is None and dt is not None):
        if dt is None:
            raise InputError("system is in continuous time; sample it with LinearSystem.from_system(system, dt).")
        return LinearSystem.from_continuous(system.A, B, dt, C=C, **noises)
    if dt is not None and system.dt is not True and not math.isclose(read_float(dt, "dt"), system.dt):
        raise InputError(f"dt is {dt}, but system is already discrete with step {system.dt}; leave dt out.")
    return LinearSystem(system.A, B, C=C, **noises)
