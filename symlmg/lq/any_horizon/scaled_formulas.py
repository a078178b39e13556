"""A regulator's formulas under scaled noise, where the Riccati step is no Moebius map.

An entry of the value is closed if the step is affine in all that it depends on, as for one state and a free control.
Any other is an iterate of the step.
"""

from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import sympy

from symlmg.algebra.symbolic.root_arithmetic import atoms_of, fraction
from symlmg.errors import InputError
from symlmg.fields import Array
from symlmg.fields.ratio import generator
from symlmg.lq.conditions import Conditions, is_convex
from symlmg.lq.equations.bad_modes import seen_states

from .horizon_formulas import REMEDY, HorizonFormulas
from .iterates import Iterate
from .sequences import NotClosed

#: The step is written in a symbol for each entry of the value, and swells quickly with these.
MOST_STATES_AND_CONTROLS = 4


class ScaledFormulas(HorizonFormulas):
    def _last_gains(self) -> list[Array]:
        if self.forced is not None or len(self.stage.H) - 1 > MOST_STATES_AND_CONTROLS:
            raise InputError(
                f"Under scaled_noise, a formula for any number of steps needs a finite final cost, and at most "
                f"{MOST_STATES_AND_CONTROLS} states and controls together; {REMEDY}."
            )
        return []

    def _variable(self, i: int, j: int) -> Any:
        """For an entry of the value ``c / 2 + s'x + x'Sx / 2``."""
        index = "_" + "".join(str(axis) for axis in (i, j) if axis) if len(self.final) > 2 and j else ""
        name = ("S" if i else "s" if j else "c") + index
        return sympy.Dummy(name + "'" * (name in map(str, self.problem.free_symbols)), real=True)

    def _step(self) -> tuple[list[tuple[int, int]], list[Any], Array]:
        """The entries that are not always zero, a variable for each, and their next values."""
        field, size = self.field, len(self.final)
        quiet = self.stage._replace(W=self.stage.W * 0)
        names = {(i, j): self._variable(i, j) for i in range(size) for j in range(i, size)}
        used, following = np.zeros((size, size), bool), self.final
        while ((grown := used | (following != 0) | np.diag(np.arange(size) > 0)) != used).any():
            used, values = grown, field.zeros((size, size))
            for i, j in (entries := [entry for entry in names if used[entry]]):
                values[i, j] = values[j, i] = generator(names[i, j])
            following = quiet.solved(values * self.discount, 0, field)[1]
        return entries, [names[entry] for entry in entries], np.array([following[entry] for entry in entries])

    @cached_property
    def _closed(self) -> tuple[Array, Conditions]:
        entries, variables, images = self._step()
        start, values = np.array([self.final[entry] for entry in entries]), self.field.zeros(self.final.shape)
        uses = np.array([[variable in atoms_of(image) for variable in variables] for image in images])
        for place, (i, j) in enumerate(entries):
            needed = np.flatnonzero(seen_states(uses, np.arange(len(uses)) == place))
            own = [variables[n] for n in needed]
            values[i, j] = values[j, i] = self._entry(own, images[needed], start[needed], own.index(variables[place]))
        return values, ()

    def _entry(self, variables: list[Any], images: Array, start: Array, place: int) -> Any:
        field, family = self.field, self.family
        slopes = np.column_stack([field.derivative(images, variable) for variable in variables])
        if not any(set(variables) & set(atoms_of(slope)) for slope in slopes.flat):
            step = field.eye(1 + len(variables))
            step[1:, 1:], step[1:, 0] = slopes, images - slopes @ np.array(list(map(generator, variables)))
            rates = np.diagonal(step)
            np.fill_diagonal(
                step, [field.name_for(field.result(rate)) if atoms_of(fraction(rate)[1]) else rate for rate in rates]
            )
            with suppress(NotClosed):
                sequence = family.powers(step)[1 + place] @ np.r_[field.ones(1), start]
                return family.linear_in_impulses(family.element(sequence))
        return field.name_for(
            Iterate(*map(tuple, (variables, field.result(images), field.result(start))), self.k, place)
        )

    @cached_property
    def _quiet_values(self) -> Array:
        return self._closed[0]

    @cached_property
    def gains(self) -> Array:
        return self._closed_gains()

    @cached_property
    def _optimal(self) -> Conditions:
        """Where the value is closed and convex, a control that the cost does not curve in may as well be this one."""
        is_closed = not self.field.result(self._quiet_values).has(Iterate)
        if is_closed and all(is_convex(form, self.field) for form in (self.stage.H, self.final)):
            return ()
        return super()._optimal
