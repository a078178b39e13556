"""The steps of a filter for a nonlinear system, on traced numbers.

Under a Gaussian belief, a function is its regression on the state plus a scatter that is uncorrelated with the state.
That is a linear model with more noise and the same first two moments, and the linear filter's steps do the rest.
"""

from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import sympy

from symlmg.algebra.cubature import whole_turns
from symlmg.algebra.moments import GaussianMap
from symlmg.codegen.cache import digest
from symlmg.codegen.ir.from_sympy import Tracer
from symlmg.errors import IllPosedError, InputError
from symlmg.fields import FLOAT, Array, Field, choose_field
from symlmg.fields.covariances import propagated
from symlmg.fields.symbols import names_of, require_numbers
from symlmg.fields.trace import TRACE
from symlmg.models.angles import state_periods, unwrapped
from symlmg.models.linear import LinearSystem
from symlmg.models.nonlinear import STEP_LENGTH, NonlinearSystem
from symlmg.models.other_symbols import sorted_symbols
from symlmg.models.sensors import Sensing

from .covariance_factors import Arithmetic, covariance_of, roots, unpack
from .filter_problem import Prior
from .gating import is_within_gate
from .kalman_passes import TINY, Start, sensor_roots
from .kalman_steps import FactorUpdate, predicted_factor, updated
from .range_and_bearing import locators

#: A sensor that shows more than one turn counts turns, so within this many deviations its reading is taken as it is.
COUNTED_TURNS = 5
#: Where bearings fit no line, a few nodes underrate the scatter. So each grows by this multiple of its share of the
#: reading's variance. Ranges alone are left as they are, since from afar they would then never close in.
DOUBT = 8
#: A reading with no variance is possible if it misses by no more than this share of its size.
CERTAIN_MISS = 1e-9


class Constants(NamedTuple):
    """The numbers of a system, which its compiled filter takes as data."""

    noise: Array
    sensor_noise: Array
    parameters: Array

    @classmethod
    def given(cls, system: NonlinearSystem) -> "Constants":
        """As the user's numbers or symbols."""
        sizes = system.dim, len(system.sensing.formulas)
        W, V = (
            np.zeros((size, size)) if noise is None else noise
            for noise, size in zip((system.noise, system.sensor_noise), sizes)
        )
        return cls(W, V, system.values_of([*_parameters_of(system)]))

    @classmethod
    def of(cls, system: NonlinearSystem) -> "Constants":
        """For a step of length one, where the lengths vary."""
        system = system if system.step_lengths is None else system.subs({STEP_LENGTH: 1})
        require_numbers("Filtering a nonlinear system", system)
        return cls(*map(FLOAT.array, cls.given(system)))

    def stacked(self, system: NonlinearSystem, steps: slice = slice(None)) -> "Constants":
        """With a leading axis: of length one, or for these of the system's ``steps`` if they differ."""
        if system.step_lengths is None:
            return Constants(*(np.array(part[None]) for part in self))
        lengths, is_length = system.step_lengths[steps, None], _parameters_of(system) == STEP_LENGTH
        return Constants(
            self.noise * lengths[:, None],
            np.array(self.sensor_noise[None]),
            np.where(is_length, lengths, self.parameters),
        )


def _parameters_of(system: NonlinearSystem) -> Array:
    return np.array(sorted_symbols({*system.parameters, *system.sensing.parameters}), object)


class Linearised(NamedTuple):
    """``mean + slopes (x - E x)``, plus independent ``noise``."""

    mean: Array
    slopes: Array
    noise: Array


class Sighting(NamedTuple):
    """A reading beside the belief before it."""

    #: With zeros for each sensor that is not ``used``.
    model: Linearised
    innovation: Array
    used: Array
    #: For every sensor: the mean and covariance of its reading, and its innovation.
    expected: Array
    cov: Array
    miss: Array


class Linearisations:
    """What the filters of all systems with the same formulas share. Their noises are zero outside ``masks``."""

    def __init__(self, formulas: tuple[Any, ...], sensing: Sensing, masks: tuple[bytes, bytes]) -> None:
        law, self.x, self.u, method, dt = formulas
        self.system, self.sensing = NonlinearSystem(law, self.x, self.u, method=method, dt=dt), sensing
        self.parameters = sorted_symbols({*self.system.parameters, *sensing.parameters})
        self.fingerprint = digest(sympy.srepr((formulas, tuple(sensing))), *masks)
        n, p = len(self.x), len(sensing.formulas)
        self.masks = [np.frombuffer(mask, bool).reshape(size, size) for mask, size in zip(masks, (n, p))]
        self.sensors = GaussianMap(sensing.smooth, self.x, sensing.periods, coarse=True)
        self.locators = locators(sensing.smooth, self.x)
        self.state_periods = state_periods([*map(sympy.sympify, law)], self.x, sensing.formulas, is_rate=bool(method))

    @staticmethod
    def of(system: NonlinearSystem) -> "Linearisations":
        masks = (np.asarray(noise != 0, bool).tobytes() for noise in Constants.given(system)[:2])
        return _shared(system.formulas, system.sensing, tuple(masks))

    @cached_property
    def motion(self) -> GaussianMap:
        """A state that its own step wraps has the moments of the unwrapped step."""
        if self.system.method:
            return GaussianMap(self.system.next_state.tolist(), self.x)
        smooth, periods = zip(*(unwrapped(formula, self.x + self.u) for formula in self.system.law))
        return GaussianMap(smooth, self.x, periods)

    def known(self, parameters: Array, u: Array | tuple[()] = ()) -> dict[Any, Any]:
        return dict(zip(self.parameters, np.asarray(parameters))) | dict(zip(self.u, np.asarray(u)))

    def moved(self, mean: Array, cov: Array, u: Array, constants: Constants, epsilon: float) -> Linearised:
        known, mean = self.known(constants.parameters, u), np.asarray(mean)
        found = self.motion.traced(mean, np.asarray(cov), known, epsilon)
        following = found.mean
        if any(self.motion.periods):
            periods = Tracer(known).array(np.array(self.motion.periods))
            following = following - whole_turns(following - self.system.traced(mean, np.asarray(u), known), periods)
        return Linearised(following, found.slopes, found.scatter + self._masked(constants.noise, 0))

    def _masked(self, noise: Array, which: int) -> Array:
        return np.where(self.masks[which], np.asarray(noise), 0.0)

    def sighted(
        self,
        mean: Array,
        cov: Array,
        y: Array,
        seen: Array,
        gate: Any,
        constants: Constants,
        epsilon: float,
        *,
        refines: bool = True,
    ) -> Sighting:
        """A sensor is used if it is ``seen``, is defined about the mean, and reads within the gate.

        Unless it ``refines``, the model owes nothing to the reading.
        """
        known, (mean, cov, y, seen) = self.known(constants.parameters), map(np.asarray, (mean, cov, y, seen))
        center, width = mean, cov
        for locator in self.locators if refines else ():
            center, width = locator.narrowed(
                (center, width), y, seen, np.asarray(constants.sensor_noise), gate, Tracer(known)
            )
        found = self.sensors.traced(center, width, known, epsilon)
        noise = found.scatter + self._masked(constants.sensor_noise, 1)
        local = np.diagonal(propagated(found.slopes, width, noise))
        if any(self.sensing.periods) and self.sensors.method == "cubature":
            scatter = np.diagonal(found.scatter)
            noise = noise + np.diag(DOUBT * scatter * (scatter * TRACE.reciprocal(local)))
        spread = propagated(found.slopes, cov, noise)
        miss, variances = y - found.mean, np.diagonal(spread)
        if any(self.sensing.periods):
            periods = Tracer(known).array(np.array(self.sensing.periods))
            trusted = TRACE.where(TRACE.less(periods, abs(y)), float(COUNTED_TURNS**2), 1.0) * local
            miss = miss - TRACE.where(TRACE.less(miss * miss, trusted), 0.0, whole_turns(miss, periods))
        if center is not mean:
            miss = miss - found.slopes @ (mean - center)
        is_used = seen & TRACE.is_finite(miss + variances)
        is_used &= is_within_gate(TRACE, miss, variances, gate)
        model = Linearised(
            TRACE.where(is_used, found.mean, 0.0),
            TRACE.where(is_used[:, None], found.slopes, 0.0),
            TRACE.where(is_used[:, None] & is_used, noise, 0.0),
        )
        innovation, used = TRACE.where(is_used, miss, 0.0), TRACE.where(is_used, 1.0, 0.0)
        return Sighting(model, innovation, used, found.mean, spread, miss)

    def predicted(
        self, arithmetic: Arithmetic, belief: tuple[Array, Array], u: Array, constants: Constants
    ) -> tuple[Array, Array]:
        """The ``belief``, which is a mean and a factor, one step later."""
        (mean, factor), epsilon = belief, arithmetic.epsilon
        motion = self.moved(mean, covariance_of(*unpack(factor, TRACE)), u, constants, epsilon)
        return motion.mean, predicted_factor(arithmetic, motion.slopes, root_of(motion.noise, epsilon), factor)

    def corrected(
        self,
        arithmetic: Arithmetic,
        belief: tuple[Array, Array],
        y: Array,
        seen: Array,
        gate: Any,
        constants: Constants,
    ) -> tuple[Array, FactorUpdate, Sighting]:
        """The mean after a reading, and what that does to the factor."""
        mean, (U, d), epsilon = belief[0], unpack(belief[1], TRACE), arithmetic.epsilon
        sighting = self.sighted(mean, covariance_of(U, d), y, seen, gate, constants, epsilon)
        update = updated(arithmetic, sighting.model.slopes, root_of(sighting.model.noise, epsilon), sighting.used, U, d)
        return mean + update.gain @ sighting.innovation, update, sighting

    def require_finite_prior(self, is_open: Array) -> None:
        """An infinite variance must not reach a state in which the model is curved."""
        if not is_open.any():
            return
        feeds, reached = np.asarray(self.motion.affine[:, 1:] != 0, bool), is_open
        for _ in is_open:
            reached = reached | (feeds @ reached)
        if curved := [self.x[i] for i in {*self.motion.seen, *self.sensors.seen} if reached[i]]:
            raise InputError(
                f"cov is infinite in or before {names_of(curved)}, in which the model is not linear, so that no "
                "moments exist; give a finite variance that covers the plausible values."
            )


_shared = lru_cache(maxsize=32)(Linearisations)


def root_of(noise: Array, epsilon: float) -> Array:
    """A scatter may be indefinite at the level of rounding, and its root is not."""
    return roots(Arithmetic(TRACE, epsilon, 8 * epsilon), noise[None])[0]


def is_noise_free(sensor_noise: Array) -> bool:
    """Whether any combination of the sensors is."""
    arithmetic, V = sensor_roots(FLOAT, sensor_noise[None])
    return not arithmetic.has_variance(V[:, -1]).all()


def rounding_rules(constants: Constants) -> Arithmetic:
    return Arithmetic.of(FLOAT, FLOAT.epsilon, noise_free=is_noise_free(constants.sensor_noise), tiny=TINY)


def require_float(choice: Any) -> Field:
    if choose_field(field=choice) is not FLOAT:
        raise InputError(f"field is {choice!r}, but a nonlinear system is filtered in float64; leave it out.")
    return FLOAT


def first_belief(prior: Prior, constants: Constants) -> Start:
    """A start whose factor holds the whole prior."""
    start = prior.start(LinearSystem(np.eye(len(constants.noise)), noise=constants.noise), FLOAT)
    arithmetic = Arithmetic.of(FLOAT, FLOAT.epsilon, noise_free=False)
    factor = predicted_factor(arithmetic, start.A, roots(arithmetic, start.W[None])[0], start.factor)
    return start._replace(factor=factor)


def undefined_at(step: int) -> IllPosedError:
    return IllPosedError(
        f"The filter is not finite at step {step}: the dynamics or the sensors overflow, or are undefined within a few "
        "deviations of the estimate. Narrow the prior, or write the model so that it is defined for every state."
    )
