"""Dynamics given as SymPy expressions."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property, lru_cache
from typing import Any, Literal, Self

import numpy as np
import sympy

from symlmg.algebra.symbolic.parsing import check_namesakes, read_variables
from symlmg.codegen.batches import Runner
from symlmg.codegen.ir.differentiation import jacobian
from symlmg.codegen.ir.from_sympy import Tracer
from symlmg.codegen.ir.routine import Routine
from symlmg.errors import IllPosedError, InputError
from symlmg.fields import FLOAT, Array, choose_field, symbols_in
from symlmg.fields.base import elementwise
from symlmg.fields.symbols import names_of, require_numbers
from symlmg.inputs.durations import read_duration, read_step
from symlmg.inputs.matrices import covariance_conditions, read_covariance
from symlmg.inputs.points import read_pairs
from symlmg.inputs.reading import read_array, read_choice, read_floats, read_rng, read_vector
from symlmg.inputs.substitution import read_values, substitute
from symlmg.inputs.types import Numbers, Scalar, Seed, Symbolic, Values, Variables

from .discretisation import read_lengths
from .linear import LinearSystem, draw
from .next_moments import MomentMap, Moments, covariances_for
from .other_symbols import other_symbols, sorted_symbols
from .records import Model
from .sensors import Angles, Sensing, innovator, read_angles, read_sensors, reader

METHODS = ("euler", "rk4")
#: The parameter that stands for ``dt`` where each step has its own.
STEP_LENGTH = sympy.Symbol("step_length", positive=True)


@dataclass(frozen=True, eq=False, repr=False, init=False)
class NonlinearSystem(Model):
    """``x+ = next_state(x, u) + w`` and ``y = sensors(x) + v``, in discrete time.

    Parameters
    ----------
    next_state : (n,) expressions. For a differential equation see ``from_continuous``, which sets ``method``, ``dt``.
    x, u : the symbols of the state and of the control; any other symbol is a parameter
    noise : (n, n) covariance of ``w``
    sensors : (p,) expressions in ``x``
    sensor_noise : (p, p) covariance of ``v``
    angles : the positions of the sensors whose readings count only up to whole turns. By default, those that hold an
        ``atan2`` or are wrapped, or read a state of which a whole turn changes nothing else, such as a heading. They
        are in radians unless the formulas show otherwise; ``{position: 360}`` gives the size of a turn.

    >>> import sympy, symlmg as sl
    >>> x, u = sympy.symbols("x u")
    >>> sl.NonlinearSystem([x**2 + u], [x], [u]).step(3, 1)
    array([10.])
    """

    #: The formulas as typed: the next state, or the rate of change that ``method`` follows for the time ``dt``.
    law: Array
    x: tuple[Any, ...]
    u: tuple[Any, ...]
    noise: Array | None
    sensors: Array | None
    sensor_noise: Array | None
    angles: Angles | None
    method: str | None
    dt: Array | None
    #: What the filters put for ``STEP_LENGTH`` at each step.
    step_lengths: Array | None
    #: Values given to parameters so far. They stay apart from the formulas, so that compiled code is reused.
    values: tuple[tuple[Any, Any], ...] | None
    #: The two noises before those values, since later ones may replace them.
    noise_laws: tuple[Array | None, Array | None] = field(repr=False)

    def __init__(
        self,
        next_state: Numbers,
        x: Variables,
        u: Variables,
        *,
        noise: Numbers | None = None,
        sensors: Numbers | None = None,
        sensor_noise: Numbers | None = None,
        angles: Sequence[int] | Mapping[int, Scalar] | None = None,
        method: str | None = None,
        dt: Numbers | None = None,
    ) -> None:
        x, u = read_variables(x, "x"), read_variables(u, "u")
        read_variables(x + u, "x and u together")
        law = read_vector(next_state, "next_state", len(x))
        check_namesakes(symbols_in(law), x + u)
        noise = _read_noise(noise, "noise", len(x), x + u)
        if sensors is None and (sensor_noise is not None or angles is not None):
            raise InputError("sensor_noise or angles is given without sensors; say what the sensors measure.")
        listed = None
        if sensors is not None:
            sensors = read_sensors(sensors, x, u)
            sensor_noise = _read_noise(sensor_noise, "sensor_noise", len(sensors), x + u)
            listed = read_angles(angles, len(sensors))
        self._set(sensors=sensors, sensor_noise=sensor_noise, angles=listed, noise_laws=(noise, sensor_noise))
        if method is not None or dt is not None:
            method = read_choice(method, "method", METHODS)
            dt = read_duration(dt)
            _require_constant(dt, "dt", x + u)
        self._set(law=law, x=x, u=u, noise=noise, method=method, dt=dt, step_lengths=None, values=None)

    @classmethod
    def from_continuous(
        cls,
        rate: Numbers,
        x: Variables,
        u: Variables,
        dt: Numbers | timedelta,
        *,
        method: Literal["rk4", "euler"] = "rk4",
        noise: Numbers | None = None,
        sensors: Numbers | None = None,
        sensor_noise: Numbers | None = None,
        angles: Sequence[int] | Mapping[int, Scalar] | None = None,
    ) -> Self:
        """The system that follows ``dx/dt = rate`` (n,), in the symbols ``x`` and ``u``, for ``dt`` by ``method``.

        ``noise`` (n, n) is a covariance per unit time. ``sensors``, ``sensor_noise`` and ``angles`` are those of
        the class, for one reading. For ``kalman_filter``, ``kalman_smoother`` and ``kalman_belief``, ``dt`` may hold
        one length for each step, as from ``time_steps``; other calls then see a parameter named "step_length".

        >>> import sympy, symlmg as sl
        >>> x, u = sympy.symbols("x u")
        >>> sl.NonlinearSystem.from_continuous([u - x], [x], [u], 0.1).step(1, 0).round(4)
        array([0.9048])
        """
        lengths = read_lengths(dt)
        dt = STEP_LENGTH if lengths.ndim else lengths
        model = cls(
            rate, x, u, noise=noise, sensors=sensors, sensor_noise=sensor_noise, angles=angles, method=method, dt=dt
        )
        if lengths.ndim:
            if STEP_LENGTH.name in map(str, symbols_in(model.law, model.sensors, model.noise_laws)):
                raise InputError(f"The symbol {STEP_LENGTH} stands for dt where that varies; give yours another name.")
            model._set(step_lengths=read_floats(lengths, "dt"))
        if model.noise is not None:
            per_step = read_covariance(model.noise * model.dt, "noise", model.dim)
            model._set(noise=per_step, noise_laws=(per_step, model.sensor_noise))
        return model

    def _shown(self) -> list[tuple[str, Any]]:
        return [("rate" if self.method else "next_state", self.law), *super()._shown()[1:]]

    @property
    def conditions(self) -> tuple[Symbolic, ...]:
        """Inequalities on symbols under which the noises are covariances."""
        return covariance_conditions(self.noise, self.sensor_noise)

    @cached_property
    def next_state(self) -> Array:
        """The state after one whole step, in the symbols ``x`` and ``u``, with the values given so far."""
        return read_array(self._formulas_at(np.array(self.x), np.array(self.u)), "next_state")

    def _formulas_at(self, x: Array, u: Array) -> Array:
        given = {symbol: sympy.sympify(value) for symbol, value in self.values or ()}

        def law(at: Array) -> Array:
            known = given | {symbol: sympy.sympify(value) for symbol, value in zip(self.x + self.u, [*at, *u])}
            return elementwise(lambda entry: sympy.sympify(entry).xreplace(known), self.law)

        return self._stepped(law, x, None if self.dt is None else sympy.sympify(self.dt.item()).xreplace(given))

    def _stepped(self, law: Callable[[Array], Array], x: Array, h: Any) -> Array:
        first = law(x)
        if self.method is None:
            return first
        if self.method == "euler":
            return x + first * h
        second = law(x + first * (h / 2))
        third = law(x + second * (h / 2))
        return x + (first + 2 * (second + third) + law(x + third * h)) * (h / 6)

    @property
    def dim(self) -> int:
        return len(self.x)

    @property
    def control_dim(self) -> int:
        return len(self.u)

    @property
    def sensor_dim(self) -> int:
        return len(self.sensing.formulas)

    @property
    def lengths(self) -> dict[str, int]:
        """No part varies in time."""
        return {}

    @cached_property
    def parameters(self) -> tuple[Any, ...]:
        """The symbols in the formulas other than the state and the control, with or without values."""
        return sorted_symbols(other_symbols([*self.law, None if self.dt is None else self.dt.item()], self.x + self.u))

    @cached_property
    def sensing(self) -> Sensing:
        """The sensors, in the form that identifies their compiled code."""
        if self.sensors is None:
            raise InputError("system has no sensors; give NonlinearSystem(..., sensors=..., sensor_noise=...).")
        return Sensing.of(tuple(self.sensors), self.angles, tuple(self.law), self.x, is_rate=self.method is not None)

    @property
    def _all_parameters(self) -> frozenset[Any]:
        return frozenset(self.parameters) | other_symbols([] if self.sensors is None else [*self.sensors], self.x)

    @cached_property
    def free_symbols(self) -> frozenset[Any]:
        return self._all_parameters.difference(dict(self.values or ())) | symbols_in(self.noise, self.sensor_noise)

    def subs(self, values: Values) -> Self:
        """A copy with ``values`` for its parameters, which replace any given before. Numbers cause no recompiling."""
        matched = read_values(values, symbols_in(self.noise_laws) | self._all_parameters, self.free_symbols)
        given, variables = dict(self.values or ()) | matched, self.x + self.u
        noise, sensor_noise = (
            None if law is None else _read_noise(substitute(law, given), name, len(law), variables)
            for law, name in zip(self.noise_laws, ("noise", "sensor_noise"))
        )
        dt = None if self.dt is None else read_duration(substitute(self.dt, given))
        changed = copy.copy(self)
        changed._set(noise=noise, sensor_noise=sensor_noise, values=tuple(given.items()))
        if STEP_LENGTH in given:
            changed._set(step_lengths=None)
        if not all(value.is_number for value in given.values()):
            law, sensors = substitute((self.law, self.sensors), given)
            check_namesakes(symbols_in(law, sensors), variables)
            changed._set(noise_laws=(noise, sensor_noise), values=None, law=law, sensors=sensors, dt=dt)
        return changed

    def values_of(self, parameters: Sequence[Any]) -> Array:
        """Numbers, and the symbols themselves where they have none."""
        given = dict(self.values or ())
        values = [given.get(symbol, symbol) for symbol in parameters]
        return read_array(values, "values") if values else np.zeros(0, int)

    @cached_property
    def formulas(self) -> tuple[Any, ...]:
        """What identifies the compiled code."""
        return (tuple(self.law), self.x, self.u, self.method, None if self.dt is None else self.dt.item())

    def traced(self, x: Array, u: Array, known: dict[Any, Any]) -> Array:
        """The next state without noise, on traced numbers; ``known`` holds those of the parameters."""

        def law(at: Array) -> Array:
            return Tracer({**known, **dict(zip(self.x + self.u, [*at, *u]))}, "next_state").array(self.law)

        return self._stepped(law, x, None if self.dt is None else Tracer(known, "dt").array(self.dt[None]))

    @cached_property
    def _stepper(self) -> Runner:
        """The next state from rows ``[x, u]`` and the parameters' values."""
        routine = Routine("step")
        point = routine.array("point", self.dim + self.control_dim)
        known = dict(zip(self.parameters, routine.array("p", len(self.parameters))))
        return Runner(routine.returns(out=self.traced(point[: self.dim], point[self.dim :], known)))

    @cached_property
    def _parameter_floats(self) -> Array:
        require_numbers("Stepping a system", self.values_of(self.parameters))
        return FLOAT.array(self.values_of(self.parameters))

    def step(self, x: Numbers, u: Numbers | None, t: int | None = None, *, rng: Seed = None) -> Array:
        """The states ``(..., n)`` that follow states ``x`` (..., n) under controls ``u`` (..., m), at any step ``t``.

        With ``rng`` noise is drawn; without, there is none, and they may be symbols.
        """
        read_step(t, None)
        rng = None if rng is None else read_rng(rng)
        x, u, shape = read_pairs(x, u, self.dim, self.control_dim, symbolic=rng is None)
        if rng is None and (object in (x.dtype, u.dtype) or not self.free_symbols.isdisjoint(self.parameters)):
            return np.array([*map(self._formulas_at, x, u)], object).reshape(*shape, self.dim)
        following = self._stepper(np.hstack([x, u]), self._parameter_floats)
        if rng is not None and self.noise is not None:
            require_numbers("Drawing noise", self.noise)
            following += draw(FLOAT.array(self.noise), len(x), rng)
        return following.reshape(*shape, self.dim)

    def readings(self, x: Numbers, *, rng: Seed = None) -> Array:
        """What the sensors read, ``(..., p)``, at the states ``x`` (..., n). With ``rng`` their noise is drawn.

        >>> import sympy, symlmg as sl
        >>> x = sympy.Symbol("x")
        >>> sl.NonlinearSystem([x], [x], [], sensors=[x, x**2]).readings(3)
        array([3., 9.])
        """
        x, _, shape = read_pairs(x, None, self.dim, 0)
        values = self.values_of(self.sensing.parameters)
        require_numbers("Reading the sensors", values, None if rng is None else self.sensor_noise)
        found = reader(self.sensing)(x, FLOAT.array(values))
        if rng is not None and self.sensor_noise is not None:
            found += draw(FLOAT.array(self.sensor_noise), len(x), read_rng(rng))
        return found.reshape(*shape, len(self.sensing.formulas))

    def innovations(self, y: Array, x: Array) -> Array:
        """For rows of floats: ``y - readings(x)``, with angles wrapped."""
        return innovator(self.sensing)(np.hstack([x, y]), FLOAT.array(self.values_of(self.sensing.parameters)))

    def moments(self, mean: Numbers, cov: Numbers, u: Numbers | None = None) -> Moments:
        """The next state's ``(mean, cov)``, noise included, from a state ``N(mean, cov)`` and the control ``u``.

        ``mean`` (..., n) and ``u`` (..., m) may be batches, and ``cov`` (n, n) one for each. The result's ``method`` is
        "exact" for dynamics in the class of ``GaussPoly``, where symbols work too, and otherwise "cubature".

        >>> import sympy, symlmg as sl
        >>> x, u, s = sympy.symbols("x u s", positive=True)
        >>> sl.NonlinearSystem([sympy.sin(x) + u], [x], [u]).moments([x], s, [0]).mean
        Matrix([[exp(-s/2)*sin(x)]])
        """
        mean, u, shape = read_pairs(mean, u, self.dim, self.control_dim, rounds=False)
        others = np.hstack([u, np.tile(self.values_of(self.parameters), (len(u), 1))])
        noise = np.zeros((self.dim, self.dim), int) if self.noise is None else self.noise
        return _moment_map(self.formulas)(mean, covariances_for(cov, self.dim, shape), others, noise, shape)

    def linearize(self, x: Numbers, u: Numbers | None = None) -> LinearSystem:
        """The ``LinearSystem`` that agrees with this one to first order at the state ``x`` (n,) and control ``u`` (m,).

        It keeps the same coordinates, so it has a ``drift``. Along a path (steps, n), it varies in time. Its ``C``
        holds the sensors' slopes, so it reads ``y - readings(x) + C x``.

        >>> import sympy, symlmg as sl
        >>> x, u = sympy.symbols("x u")
        >>> sl.NonlinearSystem([x**2 + u], [x], [u]).linearize(3, 0)
        LinearSystem(A=[[6.]], B=[[1.]], drift=[-9.])
        """
        x, u, shape = read_pairs(x, u, self.dim, self.control_dim, rounds=False)
        if len(shape) > 1:
            raise InputError(f"x and u are a batch of shape {shape}; give one point, or one for each step of a path.")
        points, n = np.hstack([x, u]), self.dim
        values = self.values_of(self._linearized_parameters)
        if choose_field(points, values).exact:
            table = np.array([self._formulas_with_slopes(point) for point in points])
        else:
            points = FLOAT.array(points)
            with np.errstate(all="ignore"):
                table = self._linearizer(points, FLOAT.array(values))
            if not np.isfinite(table).all():
                raise IllPosedError(
                    "The dynamics or the sensors have no finite slope at x and u; choose another point."
                )
        drift = table[:, :n, 0] - (table[:, :n, 1:] @ points[..., None])[..., 0]
        table, drift = (table, drift) if shape else (table[0], drift[0])
        return LinearSystem(
            table[..., :n, 1 : 1 + n],
            table[..., :n, 1 + n :] if self.control_dim else None,
            noise=self.noise,
            drift=drift if (drift != 0).any() else None,
            C=None if self.sensors is None else table[..., n:, 1 : 1 + n],
            sensor_noise=self.sensor_noise,
        )

    @cached_property
    def _linearized_parameters(self) -> tuple[Any, ...]:
        return sorted_symbols(self._all_parameters)

    @cached_property
    def _linearizer(self) -> Runner:
        """For rows ``[x, u]``: the next state and the readings, and beside them their derivatives."""
        routine = Routine("slopes")
        point = routine.array("point", self.dim + self.control_dim)
        known = dict(zip(self._linearized_parameters, routine.array("p", len(self._linearized_parameters))))
        found = self.traced(point[: self.dim], point[self.dim :], known)
        if self.sensors is not None:
            found = np.concatenate(
                [found, Tracer(known | dict(zip(self.x, point))).array(np.array(self.sensing.smooth))]
            )
        return Runner(routine.returns(out=np.column_stack([found, jacobian(found, point)])))

    def _formulas_with_slopes(self, point: Array) -> Array:
        real = np.array([sympy.Dummy(real=True) for _ in point])
        known = dict(self.values or ()) | dict(zip(self.x, real))
        readings = [] if self.sensors is None else [formula.xreplace(known) for formula in self.sensing.smooth]
        found = sympy.Matrix([*self._formulas_at(real[: self.dim], real[self.dim :]), *readings])
        table = found.row_join(found.jacobian(real))
        return np.array(table.xreplace(dict(zip(real, map(sympy.sympify, point)))).tolist())


@lru_cache(maxsize=32)
def _moment_map(formulas: tuple[Any, ...]) -> MomentMap:
    """Shared by all systems that differ only in their parameters' values."""
    from symlmg.algebra.moments import GaussianMap

    law, x, u, method, dt = formulas
    system = NonlinearSystem(law, x, u, method=method, dt=dt)
    return MomentMap(GaussianMap(system.next_state.tolist(), x), u + system.parameters)


def _read_noise(noise: Any, name: str, size: int, variables: tuple[Any, ...]) -> Array | None:
    if noise is not None:
        _require_constant(noise := read_covariance(noise, name, size), name, variables)
    return noise


def _require_constant(array: Array, name: str, variables: tuple[Any, ...]) -> None:
    if moving := symbols_in(array).intersection(variables):
        raise InputError(
            f"{name} depends on {names_of(moving)}, a state or a control; give a constant, or write the whole step "
            "as a function f(x, u)."
        )
