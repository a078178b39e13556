"""The stationary LMDP and its relatives, by Newton's method in the log domain.

Each step is the game's linear solve, on the passive chain reweighted by the present value. It solves for a change
of the value; or, where huge values might cancel in that change, for the value of the reweighted chain itself.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from symlmg.errors import ConvergenceError, IllPosedError
from symlmg.fields import FLOAT, Array
from symlmg.progress import progress

from .graphs import recurrent_classes, require_exit, steps_to, support
from .linear_equations import SLOW, is_slow, solve_chain, solve_change, solve_until_exit
from .refinement import polished
from .scales import NEGLIGIBLE, SPREAD
from .tilting import divergence, soft_rise, tilted

STEPS = 500
#: A first policy favours each move towards the exit by this many powers of e, or more if those moves are rare.
SLOPES = (20, 100, 800)
#: An exponent beyond this is huge: an inexact step would be off by more than the weights can bear.
HUGE = 1e4
#: Residuals, as shares of a state's own numbers. The first always does, the second once a step fails to halve it,
#: and the third once ``PATIENCE`` steps have failed.
ROUNDING, SOUGHT, SUFFICIENT = 8 * FLOAT.epsilon, 1e-13, 1e-10
PATIENCE = 20
#: Two classes whose average costs differ by less than this share are equally good.
DISTINCT = 1e-7
#: Huge values count as equal within the first of these shares that leaves a way out.
TIES = (1e-13, 1e-11, 1e-9)


class _Backup(NamedTuple):
    """``size`` is that of the numbers in each state's equation, and ``error`` the largest share that is residual."""

    expected: Array
    reweighted: Any
    average: float
    residual: Array
    size: Array
    error: float


@dataclass(frozen=True)
class Tilted:
    """``v + c = cost + log(E exp(tilt * discount * v(next))) / tilt``. The ``walls`` are never entered."""

    chain: Any
    cost: Array
    tilt: float
    discount: float
    terminal: Array
    final: Array
    walls: Array
    #: For an average cost, the mask of the passive chain's recurrent class.
    recurrent: Array | None = None

    def solve(self) -> tuple[Array, float]:
        """The value, and the average cost or zero."""
        value, least, stalls = self._first_value(), np.inf, 0
        enough = np.clip(SUFFICIENT * (1 - self.discount), ROUNDING, SOUGHT) if self.discount < 1 else SOUGHT / 10
        # A reweighted chain can fall apart into classes. An average is therefore reached through a vanishing discount.
        leak = 0.0 if self.recurrent is None else 0.1
        for _ in progress(range(STEPS), "Newton steps"):
            if self.recurrent is not None:
                value = value - value[self._anchor(value)]
            backup = self._backup(value, leak)
            least, stalls = (backup.error, 0) if backup.error < least / 2 else (least, stalls + 1)
            if self.discount == 1 and is_slow(backup.size, self.cost):
                enough = FLOAT.epsilon
            solved = backup.error <= (enough if not stalls else SOUGHT if stalls < PATIENCE else SUFFICIENT)
            if leak and (solved or self._is_within(backup, leak)):
                leak, least = leak / 100 if leak > 1e-10 else 0.0, np.inf
            elif solved:
                if self._may_diverge and abs(value).max() / 1e10 > abs(self.cost).max() + abs(self.final).max():
                    raise _Unbounded
                slow = is_slow(value, self.cost) if self.discount == 1 else SLOW * (1 - self.discount) < 1
                return self._polished(value, backup) if slow else (value, backup.average)
            else:
                value = self._step(value, backup, leak)
            del backup  # It is as large as the chain, and the next one is about to be made.
        if abs(value).max() / 1e8 > abs(self.cost).max():
            raise _Unbounded
        raise ConvergenceError(f"solve_lmdp stopped at a relative residual of {least:.1e}; use Discounted.", value)

    def _polished(self, value: Array, backup: _Backup) -> tuple[Array, float]:
        """On a slow chain, the last steps take the residual from changes of value, which round far less than values."""

        def correction(value: Array, average: float) -> tuple[Array, float]:
            rise = soft_rise(self.chain, self.discount * value, self.walls, self.tilt)
            residual = self.cost - average - (1 - self.discount) * value + rise
            try:
                return solve_change(backup.reweighted, residual, self.discount, self.terminal)
            except (IllPosedError, ConvergenceError):
                return np.zeros(len(value)), 0.0

        return polished(value, backup.average, correction, backup.size, 1e-3)

    @property
    def _may_diverge(self) -> bool:
        """Until an exit, the value is finite unless the reweighting gains by staying somewhere."""
        return self.recurrent is not None or (self.discount == 1 and bool((np.sign(self.tilt) * self.cost > 0).any()))

    def _is_huge(self, value: Array) -> bool:
        return bool(max(abs(value).max(), abs(self.cost).max()) > HUGE / abs(self.tilt))

    def _is_within(self, backup: _Backup, share: float) -> bool:
        allowed = share * np.minimum(SPREAD * backup.size, abs(self.cost).max()) + SOUGHT * backup.size
        return bool((abs(backup.residual) <= allowed).all())

    def _anchor(self, value: Array) -> int:
        """The recurrent state that the reweighting favours most."""
        states = np.arange(len(value))[self.recurrent]
        return int(states[(np.sign(self.tilt) * value[states]).argmax()])

    def _tilted(self, value: Array, ties: float = TIES[0]) -> tuple[Array, Any]:
        return tilted(self.chain, np.where(self.walls, np.inf, value), self.tilt, ties)

    def _backup(self, value: Array, leak: float) -> _Backup:
        expected, reweighted = self._tilted((self.discount - leak) * value)
        residual = np.where(self.terminal, 0, self.cost + expected - value)
        size = abs(self.cost) + abs(value) + reweighted @ abs(value) + NEGLIGIBLE / SOUGHT
        average = 0.0
        if self.recurrent is not None:
            anchor = self._anchor(value)
            average = float(residual[anchor])
            residual, size = residual - average, size + size[anchor]
        return _Backup(expected, reweighted, average, residual, size, float((abs(residual) / size).max()))

    def _first_value(self) -> Array:
        """The passive value, or a slope that draws a minimising controller to the exit if that is too far off."""
        if not self.terminal.any():
            return self.cost if self._is_huge(self.cost) else np.zeros(len(self.cost))
        passive = self._tilted(np.zeros(len(self.cost)))[1] if self.walls.any() else self.chain
        chain = passive
        for slope in SLOPES if self.tilt < 0 else ():
            with suppress(IllPosedError):
                return self._until_exit(chain, self.cost + self._effort(chain))
            chain = self._tilted(slope / -self.tilt * steps_to(support(passive), self.terminal))[1]
        return self._until_exit(chain, self.cost + self._effort(chain))

    def _effort(self, reweighted: Any) -> Any:
        return 0.0 if reweighted is self.chain else divergence(reweighted, self.chain) / -self.tilt

    def _until_exit(self, chain: Any, cost: Array) -> Array:
        return solve_until_exit(chain, cost, self.terminal, self.final, tolerance=FLOAT.epsilon)

    def _step(self, value: Array, backup: _Backup, leak: float) -> Array:
        try:
            if not self._is_huge(value):
                return value + self._change(backup, leak)
            if self.recurrent is None or leak:
                return self._evaluated(value, backup, leak)
            if not (shut_in := self._shut_in(value, backup)).any():
                return value + self._change(backup, leak)
            # No discount is slight enough to draw these states over a huge cost, so the others become their exit.
            crossing = replace(self, cost=self.cost - backup.average, terminal=~shut_in, final=value, recurrent=None)
            return crossing.solve()[0]
        except IllPosedError:
            raise _Unbounded from None

    def _shut_in(self, value: Array, backup: _Backup) -> Array:
        """The states that a minimising controller lets into a class with a higher average cost than the best."""
        moves = support(backup.reweighted)
        labels, closed = recurrent_classes(moves)
        gap = np.maximum(SOUGHT * backup.size, DISTINCT * (abs(self.cost) + abs(backup.average)))
        worse = np.isin(labels, closed) & (backup.residual > gap) & (self.tilt < 0)
        shut_in = np.isfinite(steps_to(moves, worse)) if worse.any() else worse
        return shut_in & ~shut_in[self._anchor(value)]

    def _change(self, backup: _Backup, leak: float) -> Array:
        chain, residual = backup.reweighted, backup.residual
        if self.terminal.any():
            require_exit(support(chain), self.terminal, "")
            slack = FLOAT.epsilon * backup.size
            return solve_until_exit(chain, residual, self.terminal, np.zeros(len(residual)), slack=slack)
        discount = self.discount
        if self.recurrent is not None:
            # A step converges fast only if the chain mixes before it leaks.
            discount = 1 - max(leak, 1e-14 if is_slow(backup.size, self.cost) else 1e-10)
        tolerance = 1e-4 * (1 - self.discount if self.recurrent is None else 1)
        slack = tolerance * np.minimum(backup.error * backup.size, abs(residual).max())
        residual = np.where(abs(residual) > ROUNDING / 2 * backup.size, residual, 0.0)
        return solve_chain(chain, residual, discount, tolerance=tolerance, slack=slack)[0]

    def _evaluated(self, value: Array, backup: _Backup, leak: float) -> Array:
        """The value of following the reweighted chain, and paying for the divergence."""
        chain, discount = backup.reweighted, self.discount - leak
        for ties in TIES[1:] if self.terminal.any() else ():
            if np.isinf(steps_to(support(chain), self.terminal)).any():
                chain = self._tilted(value, ties)[1]
        is_small = abs(backup.expected) < 1 / abs(self.tilt)
        effort = np.where(is_small, backup.expected - chain @ (discount * value), self._effort(chain))
        if self.terminal.any():
            require_exit(support(chain), self.terminal, "")
            return self._until_exit(chain, self.cost + effort)
        # Taking the average out keeps the values small, but only an average that has settled is safe to take.
        is_near = backup.error < 0.01
        cost = self.cost + effort - (backup.average if is_near else 0.0)
        return solve_chain(chain, cost, discount, start=value if is_near else None, tolerance=FLOAT.epsilon)[0]


class _Unbounded(Exception):
    pass


def solve_tilted(problem: Tilted, alpha: float) -> tuple[Array, float]:
    try:
        return problem.solve()
    except _Unbounded:
        raise IllPosedError(
            f"The value is not finite for alpha = {alpha:g}: some states can be kept from the rest for ever, at a "
            "gain that outweighs the divergence. Use Discounted, move alpha towards 1, or scale the cost down."
        ) from None
