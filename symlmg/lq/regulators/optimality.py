"""What can be said of a regulator's optimum from its problem alone, with no formula derived."""

from symlmg.algebra.gausspoly import GaussPoly
from symlmg.fields import Field
from symlmg.fields.linalg import definiteness
from symlmg.lq.conditions import Conditions, is_convex, joined, knowing, model_conditions
from symlmg.models.criteria import FiniteHorizon

from .lq_problem import LQProblem


def own_conditions(problem: LQProblem) -> Conditions:
    """Those of the model and of the final cost."""
    final = problem.criterion.final if isinstance(problem.criterion, FiniteHorizon) else None
    own = final.conditions if isinstance(final, GaussPoly) else ()
    return joined(model_conditions(problem.system, problem.criterion), own)


def has_convex_steps(problem: LQProblem, field: Field) -> bool:
    """Whether convex costs and a price on every control give each step a minimum, for all values of the symbols."""
    field, n = knowing(field), problem.system.dim
    if problem.steps is None or problem.adversaries:
        return False
    stages = problem.stages(field)
    if stages.risks is not None and field.sign(stages.risks[0]) != -1:
        return False
    costs = stages.H[:, 1:, 1:]
    convex = all(is_convex(form, field) for form in (*costs, problem.final_form(field)[1:, 1:]))
    return convex and all(definiteness(H[n:, n:], field) == (1, []) for H in costs)


def rules_in_words(problem: LQProblem) -> list[str]:
    """The conditions on the steps, for when there are too many to spell out."""
    rules = ["R + discount B' S B positive definite"]
    if problem.adversaries:
        rules = [
            "gamma**2 I - discount D' S D positive definite",
            "the cost after the adversary's reply strictly convex in the control",
        ]
    if problem.risk_aversion is not None:
        rules.append("I - risk_aversion noise S positive definite")
    reach = [] if problem.forced is None else ["the controls able to reach the final state"]
    return [*(f"{rule} at each step" for rule in rules), *reach]
