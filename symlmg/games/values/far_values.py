"""One value far from the end of a constant game, in a number of steps that is logarithmic in the horizon."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from symlmg.algebra.canonical import common_center, merge
from symlmg.algebra.step import Transition, block_diagonal, check_finite, overflow, propagate
from symlmg.algebra.terms import Blocks, by_shape
from symlmg.errors import IllPosedError
from symlmg.fields import FLOAT, Field
from symlmg.games.game_problem import Game

from .stationary_values import MonomialStep
from .transitions import Dynamics

#: With fewer steps left, the recursion is as quick.
FEWEST_DOUBLED = 32
#: Multiplying a cost out can lose digits, so that waits until the recursion would be slow.
FEWEST_POWERED = 2000
#: The logarithms of a weight that leaves nothing of what follows, and of one that floats barely hold.
SPENT, FAINTEST = -300, -700


def far_value(game: Game, left: int, field: Field) -> Blocks | None:
    """The value with ``left`` steps to go, or None where the recursion is the better way."""
    costs = game.cost.blocks(field), game.final.blocks(field)
    with np.errstate(all="ignore"):
        if left >= FEWEST_DOUBLED and game.system.is_gaussian and game.passive.limits is None:
            with suppress(IllPosedError):  # The state's law may overflow where the value does not.
                return _by_jumps(game, *costs, left, field)
        if left >= FEWEST_POWERED and all(block.is_polynomial for blocks in costs for block in blocks):
            return _by_powers(game, *costs, left, field)
    return None


def _by_jumps(game: Game, cost: Blocks, final: Blocks, left: int, field: Field) -> Blocks:
    """The cost of ``2 m`` steps is that of ``m``, and that of ``m`` again from where those end."""
    step, discount = Dynamics(game.system, game.passive, field).jumps(0, 2)[1], field.array(game.criterion.discount)
    rate, degree = np.log(float(discount)), max((block.basis.degree for block in cost + final), default=0)
    may_end = field is FLOAT and not any(block.grows for block in cost + final)

    def moved(blocks: Blocks, law: Transition, count: int) -> Blocks:
        if field is FLOAT and count * rate < FAINTEST:
            raise overflow()
        weight = field.array(discount**count)
        pieces = tuple(piece.scaled(weight) for block in blocks for piece in propagate(block, [law], field))
        # Once the start is forgotten, all terms are constants and merge into one.
        return pieces if (law.matrix[1:, 1:] != 0).any() else merge(pieces, field)

    def added(terms: Blocks) -> Blocks:
        polynomials = merge([block for block in terms if block.is_polynomial], field)
        return (*by_shape([block for block in terms if not block.is_polynomial]), *polynomials)

    total, jump, count = cost, step, 1
    for digit in f"{left:b}"[1:]:
        total, jump, count = added(total + moved(total, jump, count)), jump.then(jump, field), 2 * count
        if may_end and count * rate + degree * np.log(abs(jump.matrix).sum() + abs(jump.columns).sum()) < SPENT:
            return total
        if digit == "1":
            total, jump, count = added(total + moved(cost, jump, count)), jump.then(step, field), count + 1
    return added(total + moved(final, jump, count))


def _by_powers(game: Game, cost: Blocks, final: Blocks, left: int, field: Field) -> Blocks:
    """Under any noise, a step moves a polynomial's coefficients by one matrix."""
    dynamics, center = Dynamics(game.system, game.passive, field), common_center(cost + final, field)
    values = []
    for blocks, is_running in ((cost, True), (final, False)):
        step = MonomialStep(blocks, center, dynamics)
        # A last coordinate, which stays at one, adds the running cost at each step.
        matrix = block_diagonal(step.matrix * field.array(game.criterion.discount), field.eye(1), field)
        matrix[:-1, -1] = step.cost
        power = np.linalg.matrix_power(matrix, left)[:-1]
        coefficients = power[:, -1] if is_running else power[:, :-1] @ step.cost
        values.append(replace(step.shape, coefficients=coefficients[None], basis=step.basis))
        check_finite(values[-1])
    return merge(values, field)
