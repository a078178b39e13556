"""Compiled runs of a clipped law, side by side in vector lanes: forwards for their costs, and backwards for slopes."""

from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from symlmg.algebra.numeric.term_tables import Layout, flat_derivatives, flat_size
from symlmg.codegen.cache import digest
from symlmg.codegen.ir.routine import Pattern, Routine
from symlmg.codegen.kernel import Kernel, run_routine, spelled
from symlmg.fields import Array, Field
from symlmg.fields.staging import staged
from symlmg.planning.trajectories.rollout import Samples, compiled_rollout
from symlmg.planning.trajectories.stages import RolloutModel, StageData, StageTrace, inputs_at

from .beliefs import AffineLaw


class Sampled(RolloutModel):
    """A state is the estimate, and then its error if it has any. A data row ends in ``[drift, A, B]`` and ``R``."""

    def __init__(self, n: int, m: int, pattern: Pattern, layouts: tuple[Layout, ...], has_errors: bool) -> None:
        self.n, self.m, self.pattern, self.layouts, self.has_errors = n, m, pattern, layouts, has_errors
        self.state_size, self.control_size = 2 * n if has_errors else n, m
        self.width = 2 * m + int(pattern.varying.sum())

    @cached_property
    def fingerprint(self) -> str:
        return digest("sampled", self.n, self.m, self.pattern.key, spelled(self.layouts), self.has_errors)

    def _numbers(self, stage: StageTrace) -> tuple[Array, Array]:
        matrix, R = np.split(self.pattern.fill(stage.data), [-self.m * self.m])
        return matrix.reshape(self.n, -1), R.reshape(self.m, self.m)

    def _terms(self, stage: StageTrace, state: Array, order: int) -> Array:
        point = state.reshape(-1, self.n).sum(axis=0)
        return stage.sum(lambda term: flat_derivatives(term, point, (order,)), flat_size(self.n, (order,)))

    def following(self, stage: StageTrace, state: Array, control: Array) -> Array:
        return self._numbers(stage)[0] @ np.concatenate([[1.0], state[: self.n], control])

    def cost(self, stage: StageTrace, state: Array, control: Array | None) -> Any:
        effort = 0.0 if control is None else control @ self._numbers(stage)[1] @ control / 2
        return self._terms(stage, state, 0)[0] + effort

    @cached_property
    def slopes(self) -> Routine:
        """Of a step's cost and of what follows, which has the slope ``costate``."""
        stage = self.stage("slopes", costate=(self.n,))
        (state, control, costate), (matrix, R) = stage.given, self._numbers(stage)
        in_state, in_control = np.split(costate @ matrix[:, 1:], [self.n])
        return stage.routine.returns(
            in_state=in_state + self._terms(stage, state, 1), in_control=in_control + R @ control
        )


sampled_model = lru_cache(maxsize=64)(Sampled)


class Records(NamedTuple):
    kicks: Samples
    errors: Samples | None
    estimates: Samples
    #: The controls before and after clipping.
    wanted: Samples
    controls: Samples


class _ClippedLaw(NamedTuple):
    numbers: StageData
    law: AffineLaw
    records: Records
    run: int

    def control(self, field: Field, state: Array, t: int) -> Array:
        center, weights, row = self.law.centers[t], self.law.weights[t], inputs_at(self.numbers, t)[0]
        m, n = len(weights), len(center)
        wanted = np.asarray(weights) @ np.concatenate([[1.0], state[:n] - center])
        control = field.minimum(field.maximum(wanted, np.asarray(row[:m])), np.asarray(row[m : 2 * m]))
        self.records.wanted.put(t, self.run, wanted)
        self.records.controls.put(t, self.run, control)
        return control

    def arrive(self, field: Field, state: Array, t: int) -> Array:
        estimate = np.asarray(state) + self.records.kicks.get(t, self.run, len(state))
        self.records.estimates.put(t, self.run, estimate)
        return _with_error(self.records, estimate, t, self.run)


def _with_error(records: Records, estimate: Array, t: int, run: int) -> Array:
    if records.errors is None:
        return estimate
    return np.concatenate([estimate, records.errors.get(t, run, len(estimate))])


@staged
def _forwards(
    field: Field, numbers: StageData, law: AffineLaw, x0: Array, records: Records, costs: Array, *, model: Sampled
) -> None:
    for run in field.lanes(len(costs)):
        costs[run] = compiled_rollout(
            field, numbers, x0, len(law.weights), _ClippedLaw(numbers, law, records, run), model=model
        )


@staged
def _backwards(
    field: Field, numbers: StageData, law: AffineLaw, records: Records, pulls: Samples, *, model: Sampled
) -> None:
    """``pulls`` gets the slope of each run's remaining cost in each wanted control."""
    n, m, steps = model.n, model.m, len(law.weights)
    for run in field.lanes(pulls.runs):
        state = _with_error(records, records.estimates.get(steps, run, n), steps, run)
        costate = run_routine(field, model.slopes, state, field.zeros(m), field.zeros(n), *inputs_at(numbers, steps))[0]
        for t in range(steps - 1, -1, -1):
            state, control = (
                _with_error(records, records.estimates.get(t, run, n), t, run),
                records.controls.get(t, run, m),
            )
            inputs = inputs_at(numbers, t)
            in_state, in_control = run_routine(field, model.slopes, state, control, costate * numbers.discount, *inputs)
            is_free = field.less(np.asarray(inputs[0][:m]), control) & field.less(
                control, np.asarray(inputs[0][m : 2 * m])
            )
            pull = field.where(is_free, in_control, 0.0)
            pulls.put(t, run, pull)
            costate = np.asarray(in_state) + pull @ np.asarray(law.weights[t, :, 1:])


FORWARDS = Kernel(_forwards, lengths=["numbers", "law", "records", "costs"])
BACKWARDS = Kernel(_backwards, lengths=["numbers", "law", "records", "pulls"])
