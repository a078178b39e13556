"""The linear-quadratic regulator."""

from typing import Any, overload

from symlmg.algebra.gausspoly import GaussPoly
from symlmg.inputs.any_size import in_any_size
from symlmg.inputs.types import FieldChoice, Inequalities, Numbers, Scalar
from symlmg.lq.conditions import read_assumed
from symlmg.models.criteria import AverageCost, Criterion, Discounted, FiniteHorizon
from symlmg.models.linear import LinearSystem, read_linear
from symlmg.models.protocols import ForeignSystem
from symlmg.models.records import Timeline

from .lq_problem import LQProblem
from .lq_solution import LQSolution


@overload
def lqr(
    system: LinearSystem | ForeignSystem,
    Q: Numbers,
    R: Numbers,
    criterion: FiniteHorizon,
    *,
    N: Numbers | None = None,
    q: Numbers | None = None,
    r: Numbers | None = None,
    reference: Numbers | None = None,
    control_reference: Numbers | None = None,
    risk_aversion: Scalar | None = None,
    assume: Inequalities = None,
    field: FieldChoice = None,
) -> LQSolution[Timeline[GaussPoly]]: ...


@overload
def lqr(
    system: LinearSystem | ForeignSystem,
    Q: Numbers,
    R: Numbers,
    criterion: Discounted | AverageCost,
    *,
    N: Numbers | None = None,
    q: Numbers | None = None,
    r: Numbers | None = None,
    reference: Numbers | None = None,
    control_reference: Numbers | None = None,
    risk_aversion: Scalar | None = None,
    assume: Inequalities = None,
    field: FieldChoice = None,
) -> LQSolution[GaussPoly]: ...


@overload
def lqr(
    system: LinearSystem | ForeignSystem,
    Q: Numbers,
    R: Numbers,
    criterion: Criterion,
    *,
    N: Numbers | None = None,
    q: Numbers | None = None,
    r: Numbers | None = None,
    reference: Numbers | None = None,
    control_reference: Numbers | None = None,
    risk_aversion: Scalar | None = None,
    assume: Inequalities = None,
    field: FieldChoice = None,
) -> LQSolution[Any]: ...


@in_any_size
def lqr(
    system: LinearSystem | ForeignSystem,
    Q: Numbers,
    R: Numbers,
    criterion: Criterion,
    *,
    N: Numbers | None = None,
    q: Numbers | None = None,
    r: Numbers | None = None,
    reference: Numbers | None = None,
    control_reference: Numbers | None = None,
    risk_aversion: Scalar | None = None,
    assume: Inequalities = None,
    field: FieldChoice = None,
) -> LQSolution[Any]:
    """Minimise the stage cost ``(e'Qe + v'Rv)/2 + e'Nv + q'x + r'u`` under a criterion.

    Parameters
    ----------
    system : a ``LinearSystem``, which may have ``scaled_noise``; or a discrete python-control or SciPy system
    Q, R, N, q, r : (n, n), (m, m), (n, m), (n,) and (m,) arrays. Over a finite horizon, each may vary in time.
    criterion : ``FiniteHorizon``, ``Discounted`` or ``AverageCost``
        ``final`` is a matrix about the last reference, or a quadratic ``GaussPoly``. If it is infinite, or has infinite
        entries on its diagonal, those states are forced to end at the reference. An infinite horizon gives the best
        *stabilising* control; where there is none, the best that stabilises all that the cost sees. The number of
        steps may be a symbol.
    reference, control_reference : (n,) and (m,), or (steps + 1, n) and (steps, m)
        ``e = x - reference`` and ``v = u - control_reference``.
    risk_aversion : with ``theta`` of either sign, minimise ``log E exp(theta cost) / theta`` in place of ``E cost``
    assume : inequalities on the symbols, such as ``[beta * (1 + r)**2 > 1]``, which settle signs
    field : the kind of number

    Returns
    -------
    ``S``, ``K``, ``k``, ``value``, ``policy`` and ``average_cost``; with symbols, ``conditions`` and ``subs``.

    >>> import numpy as np, symlmg as sl
    >>> solution = sl.lqr(sl.LinearSystem(0.9, 1, noise=1), 1, 1, sl.AverageCost())
    >>> solution.K, round(float(solution.average_cost), 4)
    (array([[0.53766656]]), 0.7419)
    >>> sl.lqr(sl.LinearSystem(1, 1), 0, 1, sl.FiniteHorizon(4, final=np.inf)).K.ravel().round(3)
    array([0.25 , 0.333, 0.5  , 1.   ])
    """
    terms: dict[str, Any] = {"N": N, "q": q, "r": r, "reference": reference, "control_reference": control_reference}
    problem = LQProblem(read_linear(system), Q, R, criterion, risk_aversion=risk_aversion, **terms)
    return LQSolution.solve(problem, field, read_assumed(assume, problem))
