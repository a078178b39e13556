"""The policy's objective ``J`` at one step, for batches of states."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from symlmg.codegen.batches import Runner
from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array
from symlmg.games.values.horizon import Segment

from . import compiled_objective as compiled
from .branch_and_bound import BOXES_PER_START, Found, usual_starts
from .objective import whitening
from .term_peaks import Bumps, bumps_of, face_normals
from .walls import HARD, hard_edges, scaled_box

#: The share of its most work that a descent usually does, and the boxes that a search usually takes.
USUAL_DESCENT, USUAL_BOXES = 0.08, 50
#: Fewer states than this are searched one by one.
FEW_STATES = 8
#: The most settings that are remembered.
MOST_SETTINGS = 4096
#: Integrals are cut along edges whose blur is at most so many of the passive policy's deviations, and along this many.
SHARP, MOST_SHARP_EDGES = 0.02, 64


@lru_cache(maxsize=16)
def _remembered_whitening(cov: bytes, size: int) -> tuple[Array, Array]:
    return whitening(np.frombuffer(cov).reshape(size, size))


class Window:
    """Steps whose terms lie in one set of tables."""

    def __init__(self, segments: list[Segment], n: int, m: int) -> None:
        self.segments, self.routines = segments, compiled.Routines(segments, n, m)
        self.settings: dict[tuple[int, bytes], Setting] = {}
        self._surveys: dict[int, tuple[Array, list[Bumps]]] = {}

    def bumps(self, step: int, scale: Array) -> list[Bumps]:
        """The local terms of one step. While the scale stays the same, all of them are surveyed just once."""
        found = []
        for index, (block, starts, stops) in enumerate(self.segments):
            if stops[step] > starts[step]:
                if index not in self._surveys:
                    self._surveys[index] = scale, bumps_of(block, scale)
                surveyed, groups = self._surveys[index]
                terms = slice(starts[step], stops[step])
                found += [g[terms] for g in groups] if (surveyed == scale).all() else bumps_of(block[terms], scale)
        return found

    def setting(self, step: int, limits: Array, passive: Callable[[], tuple[Array, Array, Array]]) -> "Setting":
        """``passive`` gives the covariance, gain and offset of the passive policy at this step."""
        key = step, limits.tobytes()
        if (setting := self.settings.get(key)) is None:
            cov, K, k = passive()
            scale, precision = _remembered_whitening(cov.tobytes(), len(cov))
            if len(self.settings) >= MOST_SETTINGS:
                self.settings = {}
            setting = self.settings[key] = Setting(self, step, -np.column_stack([k, K]), scale, precision, limits)
        return setting


class Setting:
    """What all states share at one step, under one pair of limits on ``u``."""

    def __init__(
        self, window: Window, step: int, feedback: Array, scale: Array, precision: Array, limits: Array
    ) -> None:
        self.window, self.step = window, step
        #: The passive mean is ``feedback @ [1, x]``.
        self.feedback = feedback
        self.scale, self.precision, self.limits = scale, precision, limits
        self.bumps = window.bumps(step, scale)
        self.normals = face_normals(self.bumps, len(scale))
        self.edges = self._edges(HARD)
        self.numbers = compiled.packed(feedback, scale, precision, limits, self.normals, self.edges)
        finite = np.isfinite(limits)
        signs = np.sign(scale).ravel().tolist() if finite.any() else [0.0] * scale.size
        slanted = self.normals is not None
        self.variant = compiled.Variant(tuple(finite.ravel().tolist()), tuple(signs), slanted, len(self.edges))

    def _edges(self, blur: float) -> Array:
        step, segments = self.step, self.window.segments
        blocks = (block[starts[step] : stops[step]] for block, starts, stops in segments if not block.is_plain)
        return hard_edges(blocks, self.feedback.shape[1] - 1, self.scale, blur)

    @cached_property
    def sharp_edges(self) -> Array:
        """The hard edges, and unless they are too many, those that are nearly hard."""
        edges = self._edges(SHARP)
        return edges if len(edges) <= MOST_SHARP_EDGES else self.edges

    def runner(self, body: Callable[..., Any], extra: int = 0, *, singly: bool = False) -> Runner:
        return self.window.routines.runner(body, extra, self.variant, singly or body is compiled.whole_search)

    def quick_search(self, x: Array) -> Array:
        """For rows of states, the rows of ``compiled.quick_search``."""
        runner = self.runner(compiled.quick_search, singly=len(x) < FEW_STATES)
        return runner(x, self.numbers, self.step, share=USUAL_DESCENT)

    def at(self, x: Array) -> "ObjectiveBatch":
        x = FLOAT.array(x)
        mean = x @ self.feedback[:, 1:].T + self.feedback[:, 0]
        finite, signs = np.isfinite(self.limits), np.sign(self.scale)
        lower, upper, tied = scaled_box(FLOAT, self.limits, finite, mean, self.scale, signs)
        if (lower > upper + 1e-12 * (1 + abs(lower))).any():
            raise out_of_reach()
        return ObjectiveBatch(self, tied, x, mean, lower, upper)


@dataclass(frozen=True)
class ObjectiveBatch:
    """``J`` for a batch of states. Indexing it selects states."""

    setting: Setting
    #: The controls whose limits are no part of the box from ``lower`` to ``upper``.
    tied: tuple[int, ...]
    x: Array
    mean: Array
    lower: Array
    upper: Array

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, states: Any) -> "ObjectiveBatch":
        parts = self.x, self.mean, self.lower, self.upper
        return ObjectiveBatch(self.setting, self.tied, *(part[states] for part in parts))

    @property
    def scale(self) -> Array:
        return self.setting.scale

    @property
    def precision(self) -> Array:
        return self.setting.precision

    @property
    def limits(self) -> Array:
        return self.setting.limits

    @property
    def has_smooth_terms(self) -> bool:
        return any(block.is_unbounded for block, _, _ in self.setting.window.segments)

    @cached_property
    def edges(self) -> Array:
        """The sharp edges as forms in ``[1, v]`` with normals of unit length: (states, count, 1 + m)."""
        forms = self.setting.sharp_edges
        slopes = forms[:, -len(self.scale) :] @ self.scale
        forms, slopes = forms[slopes.any(axis=1)], slopes[slopes.any(axis=1)]
        offsets = np.column_stack([np.ones(len(self)), self.x, self.mean]) @ forms.T
        edges = np.concatenate([offsets[..., None], np.broadcast_to(slopes, (len(self), *slopes.shape))], axis=2)
        return edges / np.linalg.norm(slopes, axis=1)[:, None]

    def controls(self, v: Array) -> Array:
        return self.mean + v @ self.scale.T

    def within(self, v: Array) -> Array:
        """Points ``v`` (states, count, m), moved into the box."""
        return np.minimum(np.maximum(v, self.lower[:, None]), self.upper[:, None])

    def excess(self, v: Array) -> Array:
        """By how many deviations points ``v`` (states, count, m) are outside the limits."""
        excess = abs(v - self.within(v)).max(axis=-1)
        for i in self.tied:
            u = self.mean[:, i, None] + v @ self.scale[i]
            excess = np.maximum(excess, abs(u - u.clip(*self.limits[:, i])) / np.linalg.norm(self.scale[i]))
        return excess

    def _run(self, body: Callable[..., Any], given: Array, share: float = 1.0) -> Array:
        """For several rows of numbers (states, count, any) at each state."""
        setting, (states, count, extra) = self.setting, given.shape
        rows = np.concatenate([self.x[:, None].repeat(count, axis=1), given], axis=2).reshape(
            -1, self.x.shape[1] + extra
        )
        found = setting.runner(body, extra)(rows, setting.numbers, setting.step, share=share)
        return found.reshape(states, count, *found.shape[1:])

    def _once(self, body: Callable[..., Any], *given: Array, share: float = 1.0) -> Array:
        """For one row at each state, which these columns make up."""
        return self._run(body, np.column_stack([np.zeros((len(self), 0)), *given])[:, None], share)[:, 0]

    def value(self, v: Array) -> Array:
        return np.fmin(self._run(compiled.value, v), np.inf)  # NaN becomes infinity.

    def curvature(self, v: Array) -> tuple[Array, Array]:
        """The gradient and the Hessian."""
        found = self._run(compiled.curvature, v)
        return found[:, :, 0], found[:, :, 1:]

    def bowl(self) -> tuple[Array, Array]:
        """The centre and Hessian of the quadratic part of ``J``; unless that is convex, of the passive policy's."""
        found = self._once(compiled.bowl)
        return found[:, 0], found[:, 1:]

    def descend(self, starts: Array) -> tuple[Array, Array]:
        """Local minima and their values."""
        found = self._run(compiled.descent, starts, USUAL_DESCENT)
        return found[..., :-1], np.fmin(found[..., -1], np.inf)

    def search(self) -> Found:
        # NumPy takes the boxes one by one, so a search repays compiling at once.
        boxes = USUAL_BOXES if self.setting.runner(compiled.whole_search).kernel is not None else 1e5 * USUAL_BOXES
        most = BOXES_PER_START * usual_starts(len(self.scale))
        return Found.of(self._once(compiled.whole_search, share=boxes / most))

    def region(self, best: Array, value: Array, margin: float | Array) -> tuple[Array, Array]:
        """The corners of a box that holds every point within ``margin`` of the best one's value."""
        found = self._once(compiled.corners, best, value, np.full(len(self), margin))
        return found[:, 0], found[:, 1]

    def box(self, center: Array, sides: Array) -> tuple[Array, Array]:
        """For one box at each state: a lower bound on ``J``, and about how many of a term's widths each side spans.

        The half ``sides`` are the columns of a lower triangular matrix.
        """
        found = self._once(compiled.box, center, sides.reshape(len(self), -1))
        return found[:, 0], found[:, 1:] ** (1 / 8)


def out_of_reach() -> InputError:
    return InputError(
        "limits exclude every control that the passive policy can give, as its covariance is singular; widen the "
        "limits or the covariance."
    )
