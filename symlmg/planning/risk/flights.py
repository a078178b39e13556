"""Compiled runs of a policy as it really runs: with its clipping, its estimator and the true dynamics."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from symlmg.codegen.cache import digest
from symlmg.codegen.ir.routine import Routine
from symlmg.codegen.kernel import Kernel, run_routine
from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.staging import staged
from symlmg.models.costs import Costs
from symlmg.models.sensors import Sensing
from symlmg.planning.feedback.beliefs import AffineLaw
from symlmg.planning.trajectories.differentiable import Differentiable, model_of
from symlmg.planning.trajectories.rollout import Samples, compiled_rollout
from symlmg.planning.trajectories.stages import StageData, inputs_at
from symlmg.planning.trajectories.structure import Structure, summary


@dataclass(frozen=True)
class Correction:
    """An estimator's step. A row holds its gain, and then ``C`` or the values of the sensors' parameters."""

    n: int
    p: int
    sensing: Sensing | None

    @cached_property
    def fingerprint(self) -> str:
        if (sensing := self.sensing) is None:
            return digest("correction", self.n, self.p)
        return digest("correction", summary(sensing.formulas + sensing.periods, sensing.x + sensing.parameters)[0])

    @cached_property
    def routine(self) -> Routine:
        (n, p), sensing, routine = (self.n, self.p), self.sensing, Routine("estimate")
        state, predicted, noise = routine.array("state", n), routine.array("predicted", n), routine.array("noise", p)
        gain, rest = np.split(routine.array("row", n * p + (len(sensing.parameters) if sensing else p * n)), [n * p])
        if sensing is None:
            news = rest.reshape(p, n) @ (state - predicted) + noise
        else:
            known = dict(zip(sensing.parameters, rest))
            news = sensing.innovation(sensing.traced(state, known) + noise, predicted, known)
        return routine.returns(estimate=predicted + gain.reshape(n, p) @ news)


class SensorLog(NamedTuple):
    rows: Array
    noise: Samples
    predicted: Samples


class Logbook(NamedTuple):
    #: These hold the noise at first.
    states: Samples
    #: The controls before clipping.
    wanted: Samples
    readings: SensorLog | None


class _Flight(NamedTuple):
    numbers: StageData
    law: AffineLaw
    log: Logbook
    run: int
    model: Differentiable
    correction: Correction | None

    def control(self, field: Field, state: Array, t: int) -> Array:
        (n, m), run, readings, inputs = (
            (self.model.n, self.model.m),
            self.run,
            self.log.readings,
            inputs_at(self.numbers, t),
        )
        if readings and self.correction:
            given = readings.predicted.get(t, run, n), readings.noise.get(t, run, self.correction.p), readings.rows[t]
            (state,) = run_routine(field, self.correction.routine, state, *given)
        control = np.asarray(self.law.weights[t]) @ np.concatenate([[1.0], state - self.law.centers[t]])
        self.log.wanted.put(t, run, control)
        if self.model.limited:
            lower, upper = np.asarray(inputs[0][: 2 * m]).reshape(2, m)
            control = field.minimum(field.maximum(control, lower), upper)
        if readings:
            readings.predicted.put(t + 1, run, run_routine(field, self.model.step, state, control, *inputs)[0])
        return control

    def arrive(self, field: Field, state: Array, t: int) -> Array:
        state = np.asarray(state) + self.log.states.get(t, self.run, len(state))
        self.log.states.put(t, self.run, state)
        return state


@staged
def _fly(
    field: Field,
    numbers: StageData,
    law: AffineLaw,
    x0: Array,
    log: Logbook,
    costs: Array,
    *,
    model: Any,
    correction: Any,
) -> None:
    for run in field.lanes(len(costs)):
        flight = _Flight(numbers, law, log, run, model, correction)
        costs[run] = compiled_rollout(field, numbers, x0, len(law.weights), flight, model=model)


FLY = Kernel(_fly, lengths=["numbers", "law", "log", "costs"])


@staged
def _paid(field: Field, numbers: StageData, t: int, x: Array, u: Array | None, costs: Array, *, model: Any) -> None:
    for i in range(len(costs)):
        if u is None:
            costs[i] = run_routine(field, model.finish, x[i], *inputs_at(numbers, t))[0]
        else:
            costs[i] = run_routine(field, model.step, x[i], u[i], *inputs_at(numbers, t))[1]


_PAID = Kernel(_paid, lengths=["numbers", "x", "u", "costs"])


@dataclass(frozen=True, eq=False)
class Bill:
    """A problem's costs on batches, for ``simulate``. Their constants are paid at the first step."""

    structure: Structure
    numbers: StageData
    steps: int
    constant: float

    def running(self, x: Array, u: Array | None, t: int) -> Array:
        costs, given = np.empty(len(x)), (np.asarray(x, float), None if u is None else np.asarray(u, float))
        _PAID(FLOAT, self.numbers, t, *given, costs, model=model_of(self.structure))
        return costs if t else costs + self.constant

    def nothing(self, x: Array, t: int) -> Array:
        """Running costs may mix the state with the control, so all count as the control's."""
        return np.zeros(len(x))

    def final(self, x: Array) -> Array:
        return self.running(x, None, self.steps)

    @property
    def costs(self) -> Costs:
        return Costs(self.nothing, self.running, self.final, self.steps, self.numbers.discount)
