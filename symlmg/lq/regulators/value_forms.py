"""A regulator's values, each written about a point and in coordinates that keep its digits."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from symlmg.fields import FLOAT, Array, Field
from symlmg.lq.equations.seen_subspace import View
from symlmg.models.criteria import AverageCost

from .centres import Centred, constants_at, graded_form, recentred, value_view
from .lq_problem import LQProblem
from .lq_stages import Solved
from .mending import fine_field


class Written(NamedTuple):
    """The value ``Y' form Y / 2`` in ``Y = [1, into (x - centre)]``, or stacks with one entry or one for each step."""

    #: None where the states themselves will do.
    into: Array | None
    centre: Array
    form: Array


class ValueForms:
    def __init__(self, problem: LQProblem, solved: Solved, field: Field) -> None:
        self.problem, self.solved, self.field = problem, solved, field
        self.references = problem.references(field)[0]
        self.is_average = isinstance(problem.criterion, AverageCost)

    @cached_property
    def _summed(self) -> Centred:
        gains, values = self.solved.gains, self.solved.values
        if self.field is FLOAT and (gains[..., 0].any() or values[:, 1:, 0].any()):
            return recentred(self.problem, gains, values)
        return Centred(self.references, values)

    @property
    def average_cost(self) -> Any:
        return (self.solved.values if self.solved.precise else self._summed.forms)[0, 0, 0] / 2

    @cached_property
    def _centred(self) -> Centred:
        if not self.is_average:
            return self._summed
        forms = self.solved.values.copy()
        forms[0, 0, 0] = self.field.zero
        return Centred(self.references, forms)

    @cached_property
    def about_references(self) -> Array:
        if self.is_average or self._summed.forms is self.solved.values:
            return self._centred.forms
        values = self.solved.values.copy()
        values[:, 0, 0] = constants_at(self._centred, self.references)
        for t, value in self.solved.precise.items():
            values[t] = value
        return values

    @cached_property
    def _view(self) -> View | None:
        plain = self.field is FLOAT and not self.solved.precise
        return value_view(self.problem, self.solved.gains) if plain else None

    @cached_property
    def _fine(self) -> Field:
        return fine_field(self.problem.stages(FLOAT), self.solved.values[-1])

    def _through_view(self, centres: Array, forms: Array) -> Written:
        if not (view := self._view):
            return Written(None, self.field.restore(centres), self.field.restore(forms))
        back = view.beside(0, FLOAT)
        return Written(view.into if forms.ndim == 2 else view.into[None], centres, back.T @ forms @ back)

    def at(self, t: int) -> Written:
        centres, forms = self._centred
        centre, reference = (stack[min(t, len(stack) - 1)] for stack in (centres, self.references))
        if t not in self.solved.precise:
            return self._through_view(centre, forms[t])
        fine = self._fine
        value = fine.array(self.solved.precise[t])
        if self.is_average:
            value[0, 0] = fine.zero
        into, form = graded_form(value, fine.array(centre) - fine.array(reference), fine)
        return Written(into, centre, form)

    @cached_property
    def stacked(self) -> Written:
        centres, forms = self._centred
        if not self.solved.precise:
            return self._through_view(centres, forms)
        into, forms = np.tile(np.eye(centres.shape[1]), (len(forms), 1, 1)), forms.copy()
        for t in self.solved.precise:
            into[t], _, forms[t] = self.at(t)
        return Written(into, centres, forms)
