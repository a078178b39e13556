"""A linear-quadratic problem, checked and put in the variables ``[1, x - reference, u - control_reference]``.

Measuring from the reference keeps the value centred, however far the reference is from the origin.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from symlmg.algebra.canonical import common_center, quadratic_form
from symlmg.algebra.constructors import quadratic_function
from symlmg.algebra.gausspoly import GaussPoly
from symlmg.algebra.step import block_diagonal
from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array, Field
from symlmg.inputs.matrices import read_matrix, read_symmetric
from symlmg.inputs.reading import read_scalar, read_vector
from symlmg.lq.equations.riccati_solution import joined_cost
from symlmg.models.costs import Costs, effort
from symlmg.models.criteria import Criterion, FiniteHorizon, FirstExit, at_step, check_steps, read_criterion, varying
from symlmg.models.linear import LinearSystem, read_linear
from symlmg.models.records import Model

from .recursion import Stages

TERMS = ("N", "q", "r", "reference", "control_reference")


def read_terms(terms: dict[str, Any], caller: str) -> dict[str, Any]:
    """The further cost terms of ``lqr``, for the solvers that pass them on."""
    if unknown := [name for name in terms if name not in TERMS]:
        raise InputError(f"{caller} takes no argument {unknown[0]}; its further cost terms are {', '.join(TERMS)}.")
    return terms


@dataclass(frozen=True, eq=False, repr=False)
class LQProblem(Model):
    system: LinearSystem
    Q: Any
    R: Any
    criterion: Criterion
    _: KW_ONLY
    N: Any = None
    q: Any = None
    r: Any = None
    reference: Any = None
    control_reference: Any = None
    D: Any = None
    gamma: Any = None

    def __post_init__(self) -> None:
        system, criterion = read_linear(self.system), read_criterion(self.criterion)
        n, m = system.dim, system.control_dim
        if not m:
            raise InputError("system has no B; a controller needs controls.")
        if system.scaled_noise:
            raise InputError("system has scaled_noise, which the Riccati equation here leaves out; use solve_lmg.")
        if isinstance(criterion, FirstExit):
            raise InputError("FirstExit has no quadratic value; use FiniteHorizon, Discounted or AverageCost.")
        Q, R = read_symmetric(self.Q, "Q", n, varying=True), read_symmetric(self.R, "R", m, varying=True)
        self._set(system=system, Q=Q, R=R)
        for name, columns in (("N", m), ("D", None)):
            if (matrix := getattr(self, name)) is not None:
                self._set(**{name: read_matrix(matrix, name, n, columns, varying=True)})
        vectors = {"q": n, "r": m, "reference": n, "control_reference": m}
        for name, size in vectors.items():
            if (vector := getattr(self, name)) is not None:
                self._set(**{name: read_vector(vector, name, size, varying=True)})
        if self.gamma is not None:
            self._set(gamma=read_scalar(self.gamma, "gamma"))
            if self.gamma.dtype == float and abs(self.gamma) > 1e154:
                raise InputError(f"gamma is {self.gamma}, whose square overflows float64; with no adversary, use lqr.")
        lengths = varying(**{name: (getattr(self, name), 1 if name in vectors else 2) for name in (*"QRND", *vectors)})
        if "reference" in lengths and self.steps is not None and lengths.pop("reference") != self.steps + 1:
            raise InputError(
                f"reference has {len(self.reference)} rows; give {self.steps + 1}: one more than the steps."
            )
        check_steps(criterion, system.lengths | lengths)

    @property
    def steps(self) -> int | None:
        return self.criterion.steps if isinstance(self.criterion, FiniteHorizon) else None

    @property
    def adversaries(self) -> int:
        return 0 if self.D is None else self.D.shape[-1]

    def _vectors(self, name: str, size: int, field: Field) -> Array:
        value = getattr(self, name)
        return field.zeros((1, size)) if value is None else field.array(value).reshape(-1, size)

    def references(self, field: Field) -> tuple[Array, Array]:
        """The two references, each with one row or one for each time."""
        n, m = self.system.dim, self.system.control_dim
        return self._vectors("reference", n, field), self._vectors("control_reference", m, field)

    def stages(self, field: Field) -> Stages:
        """The adversary's controls come before the controller's."""
        n, m, d = self.system.dim, self.system.control_dim, self.adversaries
        A, B, drift = self.system.matrices(field)
        mean, W = self.system.noise_moments(field)
        states, controls = self.references(field)
        now, following = (states[:-1], states[1:]) if len(states) > 1 else (states, states)
        q, r = self._vectors("q", n, field), self._vectors("r", m, field)
        drift, constant = drift + mean, field.zeros(1)
        if self.reference is not None or self.control_reference is not None:
            # An integrator carries a far reference with no rounding, once its ones are taken out of A.
            moved = ((A - field.eye(n)) @ now[..., None])[..., 0] + (now - following)
            drift = drift + moved + (B @ controls[..., None])[..., 0]
            constant = (q * now).sum(axis=1) + (r * controls).sum(axis=1)
        D = field.zeros((n, 0)) if self.D is None else field.array(self.D)
        width = 1 + n + d + m
        x, w, u = slice(1, 1 + n), slice(1 + n, 1 + n + d), slice(1 + n + d, width)
        F = field.zeros((_length(A, B, D, drift[..., None]), 1 + n, width))
        F[:, 0, 0] = field.one
        F[:, x, 0], F[:, x, x], F[:, x, w], F[:, x, u] = drift, A, D, B
        quadratic = joined_cost(self.Q, self.R, self.N, field)
        H = field.zeros((_length(quadratic, q[..., None], r[..., None], constant[:, None, None]), width, width))
        own = np.r_[x, u]
        H[:, own[:, None], own] = quadratic
        H[:, 0, 0], H[:, 0, x], H[:, 0, u] = 2 * constant, q, r
        H[:, 1:, 0] = H[:, 0, 1:]
        if d:
            H[:, w, w] = -field.eye(d) * field.array(self.gamma) * field.array(self.gamma)
        return Stages(F, H, np.array(W.reshape(-1, n, n), order="C"), field.array(self.criterion.discount), d)

    def _state_cost(self, x: Array, t: int) -> Array:
        reference = self.references(FLOAT)[0]
        e = x - reference[min(t, len(reference) - 1)]
        return effort(self.Q, x, e, t) + (0 if self.q is None else x @ FLOAT.array(at_step(self.q, t, 1)))

    def _control_cost(self, x: Array, u: Array, t: int) -> Array:
        e, v = (point - ref[min(t, len(ref) - 1)] for point, ref in zip((x, u), self.references(FLOAT)))
        cross = 0 if self.N is None else ((e @ FLOAT.array(at_step(self.N, t))) * v).sum(axis=-1)
        return effort(self.R, x, v, t) + cross + (0 if self.r is None else u @ FLOAT.array(at_step(self.r, t, 1)))

    def _final_cost(self, x: Array) -> Array:
        centre = self.final_centre()
        return quadratic_function(self.final_form(FLOAT, centre), centre)(x)

    @property
    def costs(self) -> Costs:
        return Costs(self._state_cost, self._control_cost, self._final_cost, self.steps, self.criterion.discount)

    def final_centre(self) -> Array:
        """The point about which the final cost is written, in float64."""
        final = getattr(self.criterion, "final", None)
        blocks = final.blocks(FLOAT) if isinstance(final, GaussPoly) else ()
        return common_center(blocks, FLOAT) if blocks else self.references(FLOAT)[0][-1]

    def final_form(self, field: Field, centre: Array | None = None) -> Array:
        """The final cost about the last reference. One that is a ``GaussPoly`` may be written about another centre."""
        final, n = getattr(self.criterion, "final", None), self.system.dim
        if final is None:
            return field.zeros((1 + n, 1 + n))
        if not isinstance(final, GaussPoly):
            return block_diagonal(field.zeros((1, 1)), field.array(read_symmetric(final, "final", n)), field)
        centre = self.references(field)[0][-1] if centre is None else centre
        form = quadratic_form(final.blocks(field), centre, field) if final.dim == n else None
        if form is None:
            raise InputError(f"final must be a matrix, or a quadratic in {n} coordinates; for Gaussian costs use plan.")
        return form


def _length(*stacks: Array) -> int:
    return max(len(stack) if stack.ndim == 3 else 1 for stack in stacks)
