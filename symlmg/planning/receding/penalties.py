"""A penalty for each constraint at each time. One that is stiff where it need not be would block every step.

At the level one, a constraint that is broken by its own size costs about what is at stake in the problem.
"""

from symlmg.fields import Field
from symlmg.fields.staging import subroutine

from .memory import SCALE, PlanMemory

#: A gap that changes by less than this share of itself is not closing.
STILL = 0.03
#: The growth of a penalty whose gap is open; and if that is not closing.
GROWTH, FAST_GROWTH = 3.0, 100.0
#: The highest level of a constraint that exerts no force.
IDLE = 10.0
#: The most force that a constraint is given, in stakes for each of its sizes. More would wreck the rest of the plan for
#: the sake of a gap that cannot be closed, as when noise has pushed the plant past a constraint that it was following.
MOST_FORCE = 300.0


@subroutine
def stiffen(field: Field, memory: PlanMemory, most_level: float, stake: float) -> bool:
    """Raise the penalties of the open gaps. Returns whether they all stay open under the greatest force."""
    is_stuck = True
    for t in range(len(memory.gaps)):
        (multipliers, penalties, sizes), (gaps, earlier) = memory.work.numbers.duals[t], memory.gaps[t]
        for i in field.range(len(gaps)):
            if gaps[i] > 0:
                stiffest, force = (
                    most_level * memory.notes[SCALE] / (sizes[i] * sizes[i]),
                    MOST_FORCE * stake / sizes[i],
                )
                is_still = abs(gaps[i] - earlier[i]) < STILL * earlier[i]
                is_stuck = is_stuck and is_still and (penalties[i] >= stiffest or abs(multipliers[i]) >= force)
                penalties[i] = min((FAST_GROWTH if is_still else GROWTH) * penalties[i], stiffest, force / gaps[i])
                multipliers[i] = min(max(multipliers[i], -force), force)
            earlier[i] = gaps[i]
    return is_stuck


@subroutine
def even_out(field: Field, memory: PlanMemory, level: float, kept_share: float) -> None:
    """Give every penalty this level, and keep a share of the multipliers."""
    for t in range(len(memory.gaps)):
        multipliers, penalties, sizes = memory.work.numbers.duals[t]
        for i in field.range(len(sizes)):
            if penalties[i] > 0:
                penalties[i] = level * memory.notes[SCALE] / (sizes[i] * sizes[i])
                multipliers[i] = kept_share * multipliers[i]


@subroutine
def rescale(field: Field, memory: PlanMemory, factor: float, most_level: float, kept_level: float) -> None:
    """Multiply the penalties, within their levels. A multiplier above the ``kept_level`` has grown in vain."""
    for t in range(len(memory.gaps)):
        multipliers, penalties, sizes = memory.work.numbers.duals[t]
        for i in field.range(len(sizes)):
            unit = memory.notes[SCALE] / (sizes[i] * sizes[i])
            if penalties[i] > kept_level * unit:
                multipliers[i] = 0.0
            if penalties[i] > 0:
                most = most_level if multipliers[i] != 0 else IDLE
                penalties[i] = min(max(factor * penalties[i], unit), most * unit)
