"""The search for the highest of a likelihood's maxima."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import Array
from symlmg.optimise.fisher_scoring import Peak, Point, climb, expected_cov, summit

from .log_likelihood import LogLikelihood
from .starts import centred, roles, starts

#: Maxima whose log-likelihoods differ by less are taken to be equally good.
TIE = 1e-4
#: A coefficient is vague if its error is over this share of its size, and the others inflate its variance so much.
VAGUE, INFLATED = 0.25, 10
MOST_STARTS = 24


class Climb(NamedTuple):
    start: Point
    end: Point
    is_top: bool


def _first_points(likelihood: LogLikelihood, guess: Array) -> Iterator[Point]:
    # A zero in the guess could hide a state, or make a reading certain.
    typical = next(starts(likelihood, np.where(guess == 0, np.nan, guess)), None)
    if typical is not None and (parts := likelihood.parts(typical)) is not None:
        likelihood.prepare(parts)
        others = starts(likelihood, guess)
        is_same = not (guess == 0).any()
        for at in itertools.chain([typical] * is_same, itertools.islice(others, int(is_same), None)):
            if (point := likelihood(at)) is not None:
                yield centred(likelihood, point, np.isnan(guess))


def _climbs(likelihood: LogLikelihood, guess: Array) -> list[Climb]:
    """From one start after another, until the best maximum has come up often enough. Returns those that tie for it."""
    family, (is_scale, is_shift), is_free = likelihood.family, roles(likelihood.family), np.isnan(guess)
    # Variances alone compete only if there are three or more, since one of them sets the common scale.
    rivals = int((is_free & ~is_scale & ~is_shift).sum()) + max(int((is_free & is_scale).sum()) - 2, 0)
    found: list[Climb] = []
    top = -np.inf
    for start in itertools.islice(_first_points(likelihood, guess), MOST_STARTS):
        found.append(Climb(start, *climb(likelihood, start, family.signs, TIE / 1000, top)))
        # A pole of the diffuse likelihood says nothing about the readings, so any true maximum is better.
        sound = [each for each in found if each.is_top or not family.may_have_poles] or found
        top = max(each.end.value for each in sound)
        best = [each for each in sound if each.end.value > top - TIE]
        is_enough = sum(each.is_top for each in best) > min(rivals, 2) or len(found) > min(3 * rivals, 11)
        if is_enough and not _is_vague(best[0], is_free & ~is_scale & ~is_shift):
            break
    if not found:
        raise InputError(
            f"{'No start was found' if is_free.all() else 'guess is no start'} at which every noise is a covariance, "
            "every reading has a variance, and a stationary prior exists. Give guess= with such values."
        )
    return best


def _is_vague(found: Climb, is_coefficient: Array) -> bool:
    """Where coefficients nearly cancel, the likelihood has a long ridge with several maxima, some hard to reach."""
    if is_coefficient.sum() < 2 or not found.is_top:
        return False
    sizes = np.maximum(abs(found.end.at), abs(found.start.at))
    variances, own = expected_cov(found.end, floor=1e-9).diagonal(), found.end.information.diagonal()
    return bool((is_coefficient & (variances > (VAGUE * sizes) ** 2) & (variances * own > INFLATED)).any())


def highest(likelihood: LogLikelihood, guess: Array) -> Peak:
    """``guess`` has NaN for each coordinate that is to find its own start."""
    (is_scale, is_shift), signs = roles(likelihood.family), likelihood.family.signs

    def oddness(each: Climb) -> tuple[bool, int, float]:
        """Of twins, the usual one has positive deviations and small coefficients, as an invertible moving average."""
        at = each.end.at
        return not each.is_top, (at[is_scale] < 0).sum(), abs(at[~is_scale & ~is_shift]).sum()

    best = min(_climbs(likelihood, guess), key=oddness)
    start, point, is_top = min([best, *_mirrored(likelihood, best, np.isnan(guess) & ~is_scale)], key=oddness)
    reach = np.where(is_shift, np.inf, 10 * np.maximum(abs(point.at), abs(start.at)))
    peak = summit(likelihood, _or_at_zero(likelihood, point, is_scale), signs, reach) if is_top else None
    if peak is None or not peak.is_reached:
        peak = _along_the_edge(likelihood, point, reach) or peak or summit(likelihood, point, signs, reach)
    return peak


def _mirrored(likelihood: LogLikelihood, best: Climb, is_free: Array) -> list[Climb]:
    """A noise's coefficient beyond one may have a twin near its reciprocal, or among small ones."""
    family, at = likelihood.family, best.end.at
    in_noise = is_free & np.array([each.parts == {"noise"} for each in family.parameters])
    if not (is_large := in_noise & (abs(at) > 1)).any():
        return []
    firsts = map(likelihood, (np.where(is_large, 1 / at, at), np.where(in_noise, at / abs(at[in_noise]).sum(), at)))
    twins = (Climb(s, *climb(likelihood, s, family.signs, TIE / 1000, best.end.value - TIE)) for s in firsts if s)
    return [twin for twin in twins if twin.is_top and abs(twin.end.value - best.end.value) < TIE]


def _or_at_zero(likelihood: LogLikelihood, point: Point, is_scale: Array) -> Point:
    """A variance that is hardly significant often has a second maximum at zero."""
    signs, cov, best = likelihood.family.signs, expected_cov(point), point
    for j in np.flatnonzero(is_scale & (point.at > 0) & (point.at**2 < 6 * cov.diagonal())):
        at = point.at - cov[j] * (point.at[j] / cov[j, j])
        at = np.where(signs * at <= 0, point.at, at) * (np.arange(len(at)) != j)
        if (trial := likelihood(at)) is not None and trial.value > best.value - 3:
            trial, is_top = climb(likelihood, trial, signs, TIE / 1000, best.value)
            best = trial if is_top and trial.value > best.value + TIE else best
    return best


def _along_the_edge(likelihood: LogLikelihood, stuck: Point, reach: Array) -> Peak | None:
    """A climb sticks where a covariance turns singular. A fading barrier leads along that edge to its highest point."""
    signs, peak = likelihood.family.signs, None
    at = inside = next(starts(likelihood, np.full(len(signs), np.nan)), stuck.at)
    for weight in 10.0 ** -np.arange(9):
        fenced = likelihood.fenced(inside, weight)
        if (point := fenced(at)) is None:
            return None
        point, is_top = climb(fenced, point, signs, weight * 1e-3)
        if peak is None and not is_top:
            return None
        if peak is None and weight < 2e-3:
            peak = summit(fenced, point, signs, reach)
        at = point.at
    if peak is None or (point := likelihood(at)) is None or point.value < stuck.value - TIE:
        return None
    is_pinned = 16 * peak.cov.diagonal() < expected_cov(point).diagonal()
    return peak._replace(point=point, is_held=peak.is_held | is_pinned & ~peak.is_flat)
