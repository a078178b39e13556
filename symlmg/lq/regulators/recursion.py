"""The Riccati recursion over a finite horizon, in the variables ``[1, x, u]``."""

from typing import Any

import numpy as np

from symlmg.errors import IllPosedError, LimitError
from symlmg.fields import FLOAT, Array, Field
from symlmg.lq.riccati import Unbounded

from .forced_final import Target, forced_step, unreachable
from .lq_stages import Solved, Stages
from .mending import Mender, fine_field
from .plain_sweep import plain_sweep

MOST_NUMBERS = 1_000_000_000


def backward(
    stages: Stages,
    final: Array,
    steps: int,
    field: Field,
    *,
    mended: bool = False,
    forced: Array | None = None,
    until_met: bool = False,
) -> Solved:
    """With ``mended``, steps that lose digits are worked again. ``forced`` marks the states that must end at zero.

    With ``until_met``, only the last steps are filled in, until every state can reach that end.
    """
    size, m = len(final), stages.F.shape[2] - len(final)
    if steps * size * (size + m) > MOST_NUMBERS:
        raise LimitError(
            f"{steps:,} steps of {size - 1} states pass the limit of {MOST_NUMBERS:,} numbers in the result; "
            "use Discounted or AverageCost for a long horizon."
        )
    gains = np.empty((steps, m, size), field.dtype)
    values = np.empty((steps + 1, size, size), field.dtype)
    values[steps] = final
    unknown: list[Any] = []
    misses: dict[int, Array] = {}
    mender = Mender(stages, gains, values, field) if mended and not field.exact else None
    t = steps - 1
    try:
        with np.errstate(all="ignore"):
            if forced is not None:
                t = _meet_target(stages, forced, Solved(gains, values, unknown, misses=misses), mender, field)
            while t >= 0 and not until_met:
                if field is FLOAT and not (mender and mender.needs_care(t)):
                    t = plain_sweep(stages, t, gains, values, watchful=mended)
                if t >= 0 and mender:
                    mender.step(t)
                elif t >= 0:
                    gains[t], values[t], pivots = stages.at(t).solved(
                        values[t + 1] * stages.discount, stages.adversaries, field
                    )
                    unknown += pivots
                t -= 1
    except Unbounded as error:
        t = min(misses, default=t + 1) - 1 if t == steps - 1 else t
        raise explained(error, f"at step {t} ({steps - t} from the end)") from None
    except OverflowError:
        raise IllPosedError(
            f"The cost overflows float64 at step {t}: an unstable mode is out of the controls' reach. "
            "Shorten the horizon, or pass field='multiprecision'."
        ) from None
    if not mender:
        return Solved(gains, values, unknown, misses=misses)
    return Solved(gains, values, unknown, misses=misses, precise=mender.precise, has_mended=mender.has_mended)


def _meet_target(stages: Stages, forced: Array, solved: Solved, mender: Mender | None, field: Field) -> int:
    """Fill in the last steps, until every state can meet the target. Returns the step before those."""
    steps, size = len(solved.gains), solved.values.shape[1]
    work = fine_field(stages, solved.values[-1]) if field is FLOAT else field
    target = Target(work.eye(size)[1:][forced], work.eye(int(forced.sum())), field.epsilon**0.8 if field.epsilon else 0)
    value, discount, t = work.array(solved.values[-1]), work.array(stages.discount), steps
    while not target.is_met:
        # With constant dynamics, the controls reach all that they ever will within one step for each state.
        if not t or (len(stages.F) == 1 and steps - t >= size):
            raise unreachable(steps)
        solved.misses[t] = target.miss(work)
        t -= 1
        gain, value, pivots, target = forced_step(stages.at(t).converted(work), value * discount, target, t, work)
        solved.positive.extend(pivots)
        solved.gains[t], solved.values[t] = gain, value
        if mender and field is FLOAT:
            mender.keep(t, gain, value, stiff=target.is_met)
    return t - 1


def explained(error: Unbounded, when: str) -> Unbounded:
    if error.player == "adversary":
        return type(error)(
            f"The game breaks down {when}: {error}, so the adversary's gain is unbounded. "
            "Raise gamma; smallest_gamma gives the threshold."
        )
    if error.player == "risk":
        return type(error)(
            f"The regulator breaks down {when}: {error}, so E exp(risk_aversion cost) is infinite. "
            "Bring risk_aversion nearer to zero."
        )
    return type(error)(f"The cost is unbounded below {when}: {error}. Make [[Q, N], [N', R]] positive semidefinite.")
