"""What ``lqr`` and ``lq_game`` return for matrices of symbolic size."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import sympy
from sympy import Identity, MatrixSymbol, ZeroMatrix

from symlmg.errors import InputError
from symlmg.inputs.types import Numbers
from symlmg.lq.regulators.lq_game import lq_game
from symlmg.lq.regulators.lq_problem import read_terms
from symlmg.lq.regulators.lq_solution import LQSolution
from symlmg.lq.regulators.lqr import lqr
from symlmg.models.criteria import AverageCost, Criterion, Discounted, FiniteHorizon
from symlmg.models.policies import GaussianPolicy

from .arithmetic import Matrix, is_nil, known_of, minus, plain, plus, times
from .countdown import TIME, over_time, read_horizon, shown_step, subscripted
from .declarations import AssumedSymmetric, Known
from .matrix_function import MatrixGaussPoly
from .matrix_models import MatrixSystem, read_controlled
from .matrix_scalars import inner
from .matrix_terms import quadratic_parts, quadratic_terms, state
from .matrix_values import MatrixRecord, Origin, replaced, shown
from .operands import fresh, read_number, read_operand, read_weight
from .requirements import IsStable, Requirements, together
from .riccati_steps import MatrixStage, Stepped, ValueForm


@dataclass(frozen=True, eq=False, repr=False)
class MatrixFeedback(MatrixRecord):
    """The control ``-K x - k``. Over a finite horizon, ``K`` and ``k`` are indexed by the step."""

    K: Any
    k: Any
    steps: Any = field(kw_only=True)

    usual = GaussianPolicy

    def _gains(self, t: Any) -> tuple[Matrix, Matrix]:
        return (self.K, self.k) if self.steps is None else (self.K[t], self.k[t])

    def mode(self, x: Numbers, t: Any = None) -> Matrix:
        """The control for the column ``x`` at step ``t``."""
        K, k = self._gains(t)
        return times(-1, plus(times(K, read_operand(x, "x", K.cols, 1)), k))

    __call__ = mean = mode

    def _shown(self) -> list[tuple[str, Any]]:
        t = shown_step(self.steps)
        gains = zip("Kk", self._gains(t) if self.steps != 0 else ())
        return [
            (name if t is None else f"{name}[{t}]", gain) for name, gain in gains if name == "K" or not is_nil(gain)
        ]


@dataclass(frozen=True, eq=False, repr=False)
class MatrixRegulator(MatrixRecord):
    """The control is ``u = -K x - k``, and the value ``e' S e / 2 + s' e + constant`` in ``e = x - reference``.

    Over a finite horizon each is indexed by the step, and for a symbolic step it is in terms of the next step's. Over
    an infinite one, ``S`` and ``s`` are symbols that solve the ``equations``.
    """

    system: MatrixSystem
    criterion: Criterion
    stage: MatrixStage
    final: ValueForm
    references: tuple[Matrix, Matrix] = field(repr=False)

    usual = LQSolution

    @property
    def steps(self) -> Any:
        return read_horizon(self.criterion)[0]

    def _unknown(self, t: Any) -> ValueForm:
        """Symbols for the value at a step."""
        n, taken = self.system.dim, self.free_symbols
        S = fresh(subscripted("S", t), n, n, taken, AssumedSymmetric)
        is_affine = self.stage.is_affine or not is_nil(self.final.s)
        s = fresh(subscripted("s", t), n, 1, taken) if is_affine else ZeroMatrix(n, 1)
        has_constant = t is not None and (is_affine or self.final.c != 0 or not is_nil(self.stage.plant.W))
        return ValueForm(
            S, s, sympy.Symbol(fresh(subscripted("c", t), 1, 1, taken).name) if has_constant else sympy.S.Zero
        )

    @cached_property
    def _countdown(self) -> list[Stepped]:
        return []

    def _recursion(self, t: Any) -> Stepped:
        return self.stage.step(self._unknown(None if t is None else t + 1), t)

    def _step(self, t: Any) -> Stepped:
        if t is None or not (left := self.steps - t).is_Integer:
            return self._recursion(t)
        done = list(self._countdown)
        while len(done) < left:
            done.append(self.stage.step(done[-1].value if done else self.final, self.steps - len(done) - 1))
            shown(done[-1].value.S)
        self._countdown[:] = done
        return done[left - 1]

    def _value(self, t: Any) -> ValueForm:
        if t is not None:
            return self.final if t == self.steps else self._step(t).value
        is_average = isinstance(self.criterion, AverageCost)
        return self._unknown(None)._replace(c=0 if is_average else self._step(None).value.c / (1 - self.stage.discount))

    def _value_part(self, name: str, t: Any) -> Any:
        return shown(sympy.S(getattr(self._value(t), name)))

    def _gain(self, name: str, t: Any) -> Matrix:
        found, (reference, control_reference) = self._step(t), self.references
        if (gain := getattr(found, name)) is None:
            raise InputError(f"{name} belongs to lq_game; a regulator has no adversary.")
        if name.endswith("k"):
            gain = minus(gain, times(getattr(found, name[:-1] + "K"), reference))
        return shown(minus(gain, control_reference) if name == "k" else gain)

    def _function(self, t: Any) -> MatrixGaussPoly:
        """A value that is written out states the conditions of each step that follows."""
        n, conditions = self.system.dim, self.conditions
        terms = quadratic_terms(*self._value(t), minus(state(n), self.references[0]))
        if t is not None and (left := self.steps - t).is_Integer and (rules := self.needs()):
            each = [step.conditions for step in self._countdown[:left]]
            conditions = together([c for c in conditions if c not in rules], *each)
        return MatrixGaussPoly(n, terms, conditions)

    S = property(lambda self: over_time(partial(self._value_part, "S"), self.steps, final=True))
    s = property(lambda self: over_time(partial(self._value_part, "s"), self.steps, final=True))
    constant = property(lambda self: over_time(partial(self._value_part, "c"), self.steps, final=True))
    value = property(lambda self: over_time(self._function, self.steps, final=True))
    K = property(lambda self: over_time(partial(self._gain, "K"), self.steps))
    k = property(lambda self: over_time(partial(self._gain, "k"), self.steps))
    adversary_K = property(lambda self: over_time(partial(self._gain, "adversary_K"), self.steps))
    adversary_k = property(lambda self: over_time(partial(self._gain, "adversary_k"), self.steps))

    @property
    def average_cost(self) -> sympy.Expr | None:
        """The cost per step under ``AverageCost``, and otherwise None."""
        return shown(sympy.S(self._step(None).value.c)) if isinstance(self.criterion, AverageCost) else None

    @property
    def equations(self) -> tuple[sympy.Eq, ...]:
        """The value at step ``t`` in terms of the next; over an infinite horizon, in terms of itself."""
        t = None if self.steps is None else TIME
        pairs = zip(self._unknown(t), self._recursion(t).value)
        return tuple(
            sympy.Eq(plain(left), plain(right), evaluate=False)
            for left, right in pairs
            if isinstance(left, MatrixSymbol | sympy.Symbol)
        )

    def _player(self, name: str, prefix: str) -> "MatrixFeedback":
        gains = (getattr(self, prefix + gain) for gain in "Kk")
        return MatrixFeedback(*gains, steps=self.steps, origin=self.origin.of(name), conditions=self.conditions)

    policy = property(lambda self: self._player("policy", ""))
    #: A game's worst disturbance.
    adversary = property(lambda self: self._player("adversary", "adversary_"))

    def _shown(self) -> list[tuple[str, Any]]:
        if self.steps == 0:
            return [("S[0]", self.S[0])]
        t = shown_step(self.steps)
        values = zip("Ssc", self._step(t).value)
        found = [(name, shown(sympy.S(value))) for name, value in values if t is not None or name != "c"]
        names = ["K", "k", *(["adversary_K", "adversary_k"] if self.stage.D is not None else [])]
        found += [(name, self._gain(name, t)) for name in names]
        found += [("average_cost", self.average_cost or sympy.S.Zero)]
        labels = {"S": str(self._unknown(t).S)} if t is None else {}
        index = "" if t is None else f"[{t}]"
        return [
            (labels.get(name, name) + index, value)
            for name, value in found
            if name in ("S", "K") or not (value == 0 or isinstance(value, ZeroMatrix))
        ]

    def needs(self) -> Requirements:
        """Over several steps they are written once, for the value at step ``t + 1``."""
        stage, (A, B, *_) = self.stage, self.stage.plant
        if self.steps is None:
            found = self._step(None)
            loops = [minus(A, times(B, found.K))]
            loops += [] if stage.D is None else [minus(loops[0], times(stage.D, found.adversary_K))]
            if stage.risk != 0:
                room = minus(Identity(A.rows), times(stage.risk, stage.plant.W, self._unknown(None).S))
                loops.append(times(sympy.Inverse(room), loops[0]))
            return *found.conditions, *(IsStable(plain(loop), stage.discount) for loop in loops)
        is_convex = min(known_of(stage.Q), known_of(self.final.S)) >= Known.SEMIDEFINITE and is_nil(stage.N)
        is_neutral = stage.D is None and stage.risk == 0
        if self.steps == 0 or (is_convex and is_neutral and known_of(stage.R) == Known.DEFINITE):
            return ()
        return (stage.step(self.final) if self.steps == 1 else self._recursion(TIME)).conditions


def _read_final(criterion: Any, reference: Matrix) -> tuple[Any, ValueForm, Requirements]:
    """The criterion with a final cost of full size, that cost about the reference, and its conditions."""
    n, final = reference.rows, criterion.final if isinstance(criterion, FiniteHorizon) else None
    if isinstance(final, np.ndarray) and final.dtype == float and np.isinf(final).any():
        raise InputError("final is infinite, and a forced final state has no matrix formula; give a weight.")
    if not callable(final):
        S, conditions = read_weight(final, "final", n)
        criterion = criterion if final is None else replaced(criterion, final=plain(S))
        return criterion, ValueForm(S, ZeroMatrix(n, 1), sympy.S.Zero), conditions
    is_fit = isinstance(final, MatrixGaussPoly) and final.dim == n
    if not is_fit or (parts := quadratic_parts(final.affine(Identity(n), reference).terms, n)) is None:
        raise InputError(f"final must be a matrix, or a quadratic function of {n} coordinates.")
    return criterion, ValueForm(*parts), final.conditions


def matrix_regulator(
    system: Any,
    Q: Any,
    R: Any,
    criterion: Any,
    N: Any = None,
    q: Any = None,
    r: Any = None,
    reference: Any = None,
    control_reference: Any = None,
    risk_aversion: Any = None,
    D: Any = None,
    gamma: Any = None,
) -> MatrixRegulator:
    system, (_, discount) = read_controlled(system), read_horizon(criterion)
    n, m = system.B.shape
    (Q, of_Q), (R, of_R) = read_weight(Q, "Q", n), read_weight(R, "R", m)
    given = {"N": (N, n, m), "q": (q, n, 1), "r": (r, m, 1), "reference": (reference, n, 1)}
    given["control_reference"] = control_reference, m, 1
    read = {name: read_operand(value, name, *shape) for name, (value, *shape) in given.items()}
    N, q, r, x, u = read.values()
    criterion, final, of_final = _read_final(criterion, x)
    plant = system.plant._replace(b=minus(system.step(x, u), x))
    stage = MatrixStage(plant, Q, R, N, q, r, inner(q, x) + inner(r, u), discount)
    arguments = {"system": system, "Q": plain(Q), "R": plain(R), "criterion": criterion}
    arguments |= {name: matrix for name, matrix in read.items() if not is_nil(matrix)}
    if risk_aversion is not None:
        arguments["risk_aversion"] = read_number(risk_aversion, "risk_aversion")
        if isinstance(criterion, Discounted) and arguments["risk_aversion"] != 0:
            raise InputError("risk_aversion with Discounted has no stationary optimum; use another criterion.")
        stage = stage._replace(risk=arguments["risk_aversion"])
    if D is not None:
        arguments |= {"D": read_operand(D, "D", n), "gamma": read_number(gamma, "gamma")}
        if arguments["gamma"].is_nonpositive:
            raise InputError(f"gamma is {gamma}; give a price above zero.")
        stage = stage._replace(D=arguments["D"], gamma=arguments["gamma"])
    origin = Origin(matrix_regulator, lqr if D is None else lq_game, arguments)
    found = MatrixRegulator(system, criterion, stage, final, (x, u), origin=origin, conditions=())
    return replace(found, conditions=together(system.conditions, of_Q, of_R, of_final, found.needs()))


def matrix_lq_game(
    system: Any, Q: Any, R: Any, criterion: Any, D: Any, gamma: Any, terms: Any = None
) -> MatrixRegulator:
    if D is None or gamma is None:
        raise InputError("lq_game needs both D and gamma; with no adversary, use lqr.")
    return matrix_regulator(system, Q, R, criterion, D=D, gamma=gamma, **read_terms(terms or {}, "lq_game"))
