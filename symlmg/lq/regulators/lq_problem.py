"""A linear-quadratic problem, checked and put in the variables ``[1, x - reference, u - control_reference]``.

Measuring from the reference keeps the value centred, however far the reference is from the origin.
"""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, TypedDict

import numpy as np

from symlmg.algebra.canonical import common_center, quadratic_form
from symlmg.algebra.constructors import quadratic_function
from symlmg.algebra.gausspoly import GaussPoly
from symlmg.algebra.step import block_diagonal
from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array, Field
from symlmg.inputs.matrices import read_matrix, read_symmetric
from symlmg.inputs.reading import read_array, read_scalar, read_vector
from symlmg.inputs.types import Numbers
from symlmg.lq.equations.riccati_solution import joined_cost
from symlmg.models.costs import Costs, effort
from symlmg.models.criteria import (
    Criterion,
    Discounted,
    FiniteHorizon,
    FirstExit,
    at_step,
    check_steps,
    read_criterion,
    require_known_horizon,
    varying,
)
from symlmg.models.linear import LinearSystem, read_linear
from symlmg.models.noise import GaussianMixture
from symlmg.models.records import Model

from .lq_stages import Stages


class Terms(TypedDict, total=False):
    N: Numbers | None
    q: Numbers | None
    r: Numbers | None
    reference: Numbers | None
    control_reference: Numbers | None


TERMS = tuple(Terms.__annotations__)


def read_terms(terms: Mapping[str, Any], caller: str) -> Mapping[str, Any]:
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
    risk_aversion: Any = None
    #: The states that must end at their reference. ``criterion`` holds only the finite part of the final cost.
    forced: Array | None = None

    def __post_init__(self) -> None:
        system, criterion = read_linear(self.system), read_criterion(self.criterion, any_horizon=True)
        n, m = system.dim, system.control_dim
        if not m:
            raise InputError("system has no B; a controller needs controls.")
        if system.scaled_noise and self.D is not None:
            raise InputError("system has scaled_noise, which the game leaves out; drop it, or use lqr.")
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
        if "reference" in lengths and isinstance(self.steps, int) and lengths.pop("reference") != self.steps + 1:
            raise InputError(
                f"reference has {len(self.reference)} rows; give {self.steps + 1}: one more than the steps."
            )
        check_steps(criterion, system.lengths | lengths)
        if self.risk_aversion is not None:
            self._set(risk_aversion=_read_risk(self.risk_aversion, system, criterion))
        if isinstance(criterion, FiniteHorizon) and isinstance(criterion.final, np.ndarray):
            self._read_forced(criterion)

    def _read_forced(self, criterion: FiniteHorizon) -> None:
        final, n = criterion.final, self.system.dim
        if not (infinite := np.asarray((final == np.inf) | (final == -np.inf))).any():
            return
        if self.D is not None:
            raise InputError("final is infinite, but the adversary moves last; give a finite final cost, or use lqr.")
        if final.size == 1:
            final, infinite = np.diag([final.item()] * n), np.eye(n, dtype=bool)
        if final.shape != (n, n) or infinite.sum() != (np.diagonal(final) == np.inf).sum():
            raise InputError(f"final must be inf, or a {n} x {n} matrix with inf only on its diagonal.")
        finite = np.where(infinite, 0, final)
        # Floats that an infinity brought with it must not end exact work.
        finite = read_array(finite.astype(int) if finite.dtype == float and not finite.any() else finite, "final")
        self._set(forced=np.diagonal(infinite), criterion=replace(criterion, final=finite))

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

    def feedback(self, name: str, gains: Array, field: Field) -> Array:
        """``K``, ``k``, ``adversary_K`` or ``adversary_k``, from a stack of gains on ``[1, x - reference]``."""
        states, controls = self.references(field)
        is_own = not name.startswith("adversary")
        gains = gains[:, self.adversaries :] if is_own else gains[:, : self.adversaries]
        if name.endswith("K"):
            return gains[..., 1:]
        offset = gains[..., 0] - (gains[..., 1:] @ states[: max(len(gains), 1), :, None])[..., 0]
        return offset - controls if is_own else offset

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
        F = field.zeros((1, 1 + n, width))
        F[:, 0, 0] = field.one
        blocks = (slice(1), drift[..., None]), (x, A), (w, D), (u, B)
        # What is constant goes in before the stack is made, so that a long stack is written in few passes.
        for columns, block in sorted(blocks, key=lambda item: _length(item[1])):
            F = F if len(F) >= _length(block) else np.repeat(F, len(block), axis=0)
            F[:, x, columns] = block
        quadratic = joined_cost(self.Q, self.R, self.N, field)
        H = field.zeros((_length(quadratic, q[..., None], r[..., None], constant[:, None, None]), width, width))
        H[:, x, x], H[:, x, u] = quadratic[..., :n, :n], quadratic[..., :n, n:]
        H[:, u, x], H[:, u, u] = quadratic[..., n:, :n], quadratic[..., n:, n:]
        H[:, 0, 0], H[:, 0, x], H[:, 0, u] = 2 * constant, q, r
        H[:, 1:, 0] = H[:, 0, 1:]
        if d:
            H[:, w, w] = -field.eye(d) * field.array(self.gamma) * field.array(self.gamma)
        W, discount = np.array(W.reshape(-1, n, n), order="C"), field.array(self.criterion.discount)
        return Stages(F, H, W, discount, d, self._scaled_noises(field), self._risks(discount, field))

    def _scaled_noises(self, field: Field) -> Array | None:
        """A stack for each noise, which varies in time if a reference does."""
        if not (forms := self.system.scaled_forms(field)):
            return None
        n, (states, controls) = self.system.dim, self.references(field)
        now = states[:-1] if len(states) > 1 else states
        scaled = field.zeros((max(len(now), len(controls)), len(forms), 1 + n, forms[0].shape[1]))
        for j, form in enumerate(forms):
            scaled[:, j, 1:] = form
            scaled[:, j, 1:, 0] += now @ form[:, 1 : 1 + n].T + controls @ form[:, 1 + n :].T
        return scaled

    def _risks(self, discount: Array, field: Field) -> Array | None:
        """The cost from step ``t`` on is discounted inside the exponential, and so the aversion to it is too."""
        if self.risk_aversion is None or (risk := field.array(self.risk_aversion).reshape(1))[0] == 0:
            return None
        if discount == 1 or not self.steps:
            return risk
        require_known_horizon(self.criterion, "risk_aversion, which fades with the discount,")
        return np.cumprod(np.concatenate([risk, np.repeat(discount, self.steps - 1)]))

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


def _read_risk(risk: Any, system: LinearSystem, criterion: Criterion) -> Array:
    risk = read_scalar(risk, "risk_aversion")
    if risk != 0 and (system.scaled_noise or isinstance(system.noise, GaussianMixture)):
        raise InputError("risk_aversion has a quadratic value only under one additive Gaussian noise; give that noise.")
    if risk != 0 and isinstance(criterion, Discounted):
        raise InputError(
            "risk_aversion with Discounted has no stationary optimum, since the aversion fades with the discount. Use "
            "FiniteHorizon(steps, discount=...) or AverageCost(). For a constant aversion to each next value, the gain "
            "is that of lq_game with D D' = noise and gamma**2 = 1 / risk_aversion."
        )
    return risk


def _length(*stacks: Array) -> int:
    return max(len(stack) if stack.ndim == 3 else 1 for stack in stacks)
