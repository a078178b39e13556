"""The regions to avoid, as convex pieces at the two ends of each step.

Within a step a piece's faces move evenly, as the state does. An uncertain region is shifted as a whole, by one standard
normal vector for each run, times the root of its blur at each time.
"""

import itertools
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import TypeAlias

import numpy as np

from symlmg.algebra.gausspoly import GaussPoly
from symlmg.errors import InputError
from symlmg.fields import Array
from symlmg.inputs.reading import read_float
from symlmg.planning.job_size import require_room

from .clearance import touching
from .motion import Move, in_parts, moves_between
from .pieces import REGIONS, convex_pieces

#: A region, or a list of them. An entry that is a list has one region, or None, for each time.
Regions: TypeAlias = GaussPoly | Sequence[GaussPoly | Sequence[GaussPoly | None]] | None
#: One region for all times, or one for each.
Track: TypeAlias = tuple[GaussPoly | None, ...]

DEFAULT_RISK, LEAST_RISK = 0.01, 1e-12


def read_risk(risk: float | None, tracks: dict[str, Track] | None) -> float:
    if risk is None:
        return DEFAULT_RISK
    if tracks is None:
        raise InputError("risk bounds the chance of touching a region, but there is none; give avoid=[region, ...].")
    if not LEAST_RISK <= (risk := read_float(risk, "risk")) < 1:
        raise InputError(f"risk is {risk:g}; give a chance from {LEAST_RISK:g} to below one, such as 0.01 for 1%.")
    return risk


def read_avoid(avoid: Regions, steps: int, n: int) -> dict[str, Track] | None:
    """By the name that an error gives each."""
    if avoid is None:
        return None
    if not isinstance(avoid, GaussPoly | list | tuple):
        raise InputError(f"avoid is a {type(avoid).__name__}; give a list of regions, such as [box(low, high)].")
    tracks = {}
    for i, entry in enumerate([avoid] if isinstance(avoid, GaussPoly) else avoid):
        name, moves = f"avoid[{i}]", isinstance(entry, list | tuple)
        track = tuple(entry) if isinstance(entry, list | tuple) else (entry,)
        if moves and len(track) != steps + 1:
            raise InputError(f"{name} lists {len(track)} regions; give one for each of the {steps + 1} times.")
        for region in track:
            if not (isinstance(region, GaussPoly) or (moves and region is None)):
                raise InputError(f"{name} holds a {type(region).__name__}; {REGIONS}.")
            if region is not None and region.dim != n:
                raise InputError(
                    f"{name} has {region.dim} coordinates, but the state has {n}; make it with on=[...], dim={n}."
                )
        tracks[name] = track
    return tracks


def _roots(covariances: Array) -> Array:
    """Symmetric ones, so that pieces which share a shift also share its draw."""
    variances, axes = np.linalg.eigh(covariances)
    return axes * np.sqrt(variances.clip(0))[..., None, :] @ axes.mT


class Obstacles:
    """Rows of pieces in the ``seen`` coordinates. A piece with few faces repeats its first.

    Attributes
    ----------
    steps : each row's step, or -1 for all. Rows are in that order
    gaps, shifts : (rows, 2, faces, 1 + seen) and (rows, 2, seen, seen), at both ends of the step
    draws : which of the ``uncertain`` regions each row belongs to, if any does
    """

    def __init__(self, tracks: dict[str, Track], horizon: int, n: int, also_seen: Sequence[int] = ()) -> None:
        pieces_of, moves = lru_cache(maxsize=None)(convex_pieces), []
        for region, (name, track) in enumerate(tracks.items()):
            pieces = [[] if entry is None else pieces_of(entry, name) for entry in track]
            if not any(pieces):
                raise InputError(f"{name} is empty; give a wall some thickness, however little.")
            if len(set(track)) == 1:
                moves += [Move(-1, region, piece, piece) for piece in pieces[0]]
            else:
                for t, ends in enumerate(itertools.pairwise(pieces)):
                    moves += moves_between(t, region, *ends)
        moves.sort(key=lambda move: move.step)
        self.horizon, self.faces = horizon, max((len(move.first.gaps) for move in moves), default=0)
        self.steps = np.array([move.step for move in moves], int)
        gaps, shifts = np.zeros((len(moves), 2, self.faces, 1 + n)), np.zeros((len(moves), 2, n, n))
        for (row, move), end in itertools.product(enumerate(moves), range(2)):
            piece = move.last if end else move.first
            gaps[row, end], shifts[row, end] = piece.gaps[0], piece.shift
            gaps[row, end, : len(piece.gaps)] = piece.gaps
        self.seen = np.union1d(np.flatnonzero(gaps[..., 1:].any(axis=(0, 1, 2))), also_seen).astype(int)
        self.gaps, self.shifts = gaps[..., [0, *(1 + self.seen)]], shifts[:, :, self.seen][..., self.seen]
        regions = np.array([move.region for move in moves], int)
        self.uncertain = np.unique(regions[self.shifts.any(axis=(1, 2, 3))])
        self.draws = np.searchsorted(self.uncertain, regions).clip(max=len(self.uncertain) - 1)

    @cached_property
    def roots(self) -> Array:
        return _roots(self.shifts)

    @cached_property
    def meetings(self) -> tuple[Array, Array]:
        """A step and a row for each piece that stands during that step, in the order of the steps."""
        still, moving = np.flatnonzero(self.steps < 0), np.flatnonzero(self.steps >= 0)
        require_room(self.horizon * len(still) * self.gaps[:1].size, "The regions at all steps")
        times = np.append(np.repeat(np.arange(self.horizon), len(still)), self.steps[moving])
        order = np.argsort(times, kind="stable")
        return times[order], np.append(np.tile(still, self.horizon), moving)[order]

    @cached_property
    def turning(self) -> dict[int, Array]:
        """The faces, at even times within its step, of each row that turns."""
        found = {row: in_parts(self.gaps[row]) for row in np.flatnonzero(self.steps >= 0).tolist()}
        return {row: faces for row, faces in found.items() if len(faces) > 2}

    def tables(self) -> tuple[Array, Array, Array]:
        """Rows of gaps and of the mean shift, and each time's first and end row."""
        count = len(self.steps)
        table = np.hstack([self.gaps.reshape(count, -1), self.shifts.mean(axis=1).reshape(count, -1)])
        if self.steps.max() < 0:
            return table, np.zeros(self.horizon + 1, int), np.full(self.horizon + 1, count)
        times, rows = self.meetings
        ends = np.searchsorted(times, np.arange(self.horizon + 2))
        return table[rows], ends[:-1].copy(), ends[1:].copy()

    def touched(self, points: Array, normals: Array) -> Array:
        """For runs (time, seen, run), with the standard normal numbers (uncertain, seen, run) of their regions."""
        (times, rows), hits = self.meetings, np.zeros(points.shape[2], bool)
        low, high = points.min(axis=2), points.max(axis=2)
        ends, slopes = times[:, None] + [0, 1], self.gaps[rows, ..., 1:]
        least = self.gaps[rows, ..., 0] + np.minimum(slopes * low[ends, None], slopes * high[ends, None]).sum(axis=-1)
        least -= abs(slopes @ self.roots[rows]).sum(axis=-1) * abs(normals).max(initial=0)
        near = ~(least.min(axis=1) > 0).any(axis=1) | np.isin(rows, list(self.turning))
        for t, row in zip(times[near], rows[near]):
            places = points[t : t + 2]
            if self.shifts[row].any():
                places = places - self.roots[row] @ normals[self.draws[row]]
            if (faces := self.turning.get(row)) is None:
                hits |= touching(*(self.gaps[row, ..., 1:] @ places + self.gaps[row, ..., :1]))
            else:
                gaps = faces[..., 1:] @ np.linspace(places[0], places[1], len(faces)) + faces[..., :1]
                hits |= touching(gaps[:-1].swapaxes(0, 1), gaps[1:].swapaxes(0, 1)).any(axis=0)
        return hits
