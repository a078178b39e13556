"""Programs for the filter of a nonlinear system, and for a controller behind it. Bad numbers spoil neither."""

from typing import Any, NamedTuple

import numpy as np

from symlmg.algebra.cubature import whole_turns
from symlmg.algebra.numeric.function_programs import Emitter
from symlmg.codegen.ir.from_sympy import Tracer
from symlmg.codegen.ir.program import Program
from symlmg.estimation.covariance_factors import Arithmetic, packed, unpack
from symlmg.estimation.feedback import OutputFeedback
from symlmg.estimation.nonlinear_steps import Constants, Linearisations, is_noise_free
from symlmg.fields import Array, symbols_in
from symlmg.fields.trace import is_finite
from symlmg.models.nonlinear import NonlinearSystem

from .filter_programs import BAD, COV, Filter, add_covariance, policy_control, present_values, require_held
from .options import Options, normal_samples
from .output_guards import all_of

#: In float32 an angle among the states keeps within so many turns, since each doubling costs it a bit.
MOST_TURNS = 16


class NonlinearFilter(NamedTuple):
    """What the functions of one exported filter share."""

    system: NonlinearSystem
    maps: Linearisations
    form: Filter

    @classmethod
    def of(cls, system: NonlinearSystem, options: Options) -> "NonlinearFilter":
        for name in ("noise", "sensor_noise"):
            if not symbols_in(noise := getattr(system, name)) and noise is not None:
                require_held(name, np.diagonal(noise).astype(float), options.dtype)
        noise = system.sensor_noise
        noise_free = not symbols_in(noise) and (noise is None or is_noise_free(noise.astype(float)))
        return cls(system, Linearisations.of(system), Filter(system, options, noise_free, None))  # type: ignore[arg-type]

    def _setting(self, emitter: Emitter) -> tuple[Arithmetic, Constants]:
        numbers = Constants.given(self.system)
        return self.form.arithmetic(emitter), Constants(*map(emitter.array, numbers))

    def corrected(self, emitter: Emitter, belief: tuple[Array, Array], y: Array) -> tuple[Array, Array]:
        (arithmetic, constants), (y, seen) = self._setting(emitter), present_values(emitter, y, self.form.options)
        is_seen, gate = emitter.less(0.0, seen), self.form.options.gate
        mean, update, _ = self.maps.corrected(arithmetic, belief, y, is_seen, gate, constants)
        return mean, packed(update.forms, update.weights, emitter)

    def predicted(self, emitter: Emitter, belief: tuple[Array, Array], u: Array) -> tuple[Array, Array]:
        arithmetic, constants = self._setting(emitter)
        mean, factor = self.maps.predicted(arithmetic, belief, u, constants)
        if self.form.options.dtype == "float32":
            periods = Tracer(self.maps.known(constants.parameters)).array(np.array(self.maps.state_periods))
            mean = mean - whole_turns(mean, 2 * MOST_TURNS * periods)
        return mean, factor

    def written(self, emitter: Emitter, belief: tuple[Array, Array]) -> dict[str, Array]:
        return self.form.written(emitter, belief[0], *unpack(belief[1], emitter))

    def samples(self) -> dict[str, Any]:
        system, n = self.system, self.system.dim
        mean, columns = 3 * normal_samples(n), normal_samples(n, n) / (4 * n)
        y = normal_samples(system.sensor_dim, seed=1) / 10
        if not system.free_symbols:
            with np.errstate(all="ignore"):
                y = y + np.nan_to_num(system.readings(mean), posinf=0, neginf=0)
        return {"mean": mean, "cov": columns @ columns.mT + np.eye(n) / 16, "y": y}


def filter_program(system: NonlinearSystem, options: Options) -> Program:
    shared, n, m = NonlinearFilter.of(system, options), system.dim, system.control_dim
    heading = (
        "A filter for x+ = f(x, u) + w and y = h(x) + v, which matches the mean and covariance of each. Call update "
        "and predict in turn."
    )
    program = options.program(heading, COV, BAD, **shared.samples(), u=normal_samples(m, seed=2))

    emitter, _, (mean, cov, y) = options.begin(program, "update", 0, mean=(n,), cov=(n, n), y=(system.sensor_dim,))
    belief = shared.corrected(emitter, shared.form.read(emitter, mean, cov), y)
    summary = "The belief after the reading y, in which NaN marks a silent sensor."
    program.add(emitter.routine.returns(**shared.written(emitter, belief)), summary)

    controls = {"u": (m,)} if m else {}
    emitter, _, (mean, cov, *given) = options.begin(program, "predict", 0, mean=(n,), cov=(n, n), **controls)
    u = present_values(emitter, given[0], options)[0] if m else emitter.zeros(0)
    belief = shared.predicted(emitter, shared.form.read(emitter, mean, cov), u)
    program.add(emitter.routine.returns(**shared.written(emitter, belief)), "The belief one step later.")

    add_covariance(program, shared.form)
    return program


def feedback_program(controller: OutputFeedback, options: Options) -> Program:
    system = controller.system
    shared, n, steps = NonlinearFilter.of(system, options), system.dim, controller.steps
    program = options.program("A controller behind a filter that matches moments.", COV, BAD, **shared.samples())
    emitter, t, (mean, cov, y) = options.begin(program, "step", steps, mean=(n,), cov=(n, n), y=(system.sensor_dim,))
    belief = shared.corrected(emitter, shared.form.read(emitter, mean, cov), y)
    sound = all_of(map(is_finite, [*mean, *cov.flat]))
    u, extra, remark = policy_control(emitter, controller.policy, belief[0], t, options, sound)
    following = shared.written(emitter, shared.predicted(emitter, belief, u))
    summary = f"The control u for the reading y, and the belief before the next reading. Start from the prior.{remark}"
    program.add(emitter.routine.returns(u=u, **following, **extra), summary, steps)
    add_covariance(program, shared.form)
    return program
