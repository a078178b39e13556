"""Ways round the regions that stand still, for searches to start from.

A descent cannot find a doorway from behind a wall. So points near the pieces' corners are joined wherever they see each
other, and the shortest ways through that graph are kept if they pass the pieces differently.
"""

import itertools

import numpy as np

from symlmg.fields import Array

from .clearance import touching

#: How many points are pressed onto each piece, and how many are left where they fall; and the most in all.
PRESSED, LOOSE, MOST_POINTS = 24, 24, 320
#: Two ways are compared at this many points.
COMPARED = 24
#: A way is too long at this many times the shortest.
LONGEST = 1.6


def _gaps(pieces: Array, points: Array) -> Array:
    """(faces, pieces, points)."""
    return (pieces[..., 1:] @ points.T + pieces[..., :1]).transpose(1, 0, 2)


def _are_outside(pieces: Array, points: Array) -> Array:
    """(pieces, points)."""
    return _gaps(pieces, points).max(axis=0) > 0


def _are_blocked(pieces: Array, first: Array, last: Array) -> Array:
    blocked = np.zeros(len(first), bool)
    for piece in pieces[:, None]:
        blocked |= touching(_gaps(piece, first), _gaps(piece, last))[0]
    return blocked


def _widened(pieces: Array, margin: float) -> Array:
    return pieces - margin * (np.arange(pieces.shape[2]) == 0)


def _points(pieces: Array, ends: Array, size: float, margin: float, rng: np.random.Generator) -> Array:
    """Points from far around come to rest on a widened piece's corners, if each face in turn presses them in."""
    middle, wider = ends.mean(axis=0), _widened(pieces, margin)
    points = middle + 2 * size * rng.standard_normal((len(pieces), PRESSED, len(middle)))
    for face in np.tile(wider.transpose(1, 0, 2)[:, :, None], (6, 1, 1, 1)):
        points -= (face[..., :1] + (points * face[..., 1:]).sum(axis=2, keepdims=True)).clip(0) * face[..., 1:]
    points = points.reshape(-1, len(middle))
    points = points[np.unique((points / margin).round(), axis=0, return_index=True)[1]]
    points = np.vstack([points, middle + size / 2 * rng.standard_normal((LOOSE, len(middle)))])
    points = points[_are_outside(pieces, points).all(axis=0)]
    lengths = np.linalg.norm(points[:, None] - ends, axis=2).sum(axis=1)
    return np.vstack([ends, points[np.argsort(lengths)[:MOST_POINTS]]])


def _shortest(lengths: Array, source: int) -> tuple[Array, Array]:
    """Each point's distance from the source, and its neighbour on the way there."""
    distances, previous = lengths[source].copy(), np.full(len(lengths), source)
    while (closer := (through := distances + lengths).min(axis=1) < distances * (1 - 1e-9)).any():
        distances[closer], previous[closer] = through[closer].min(axis=1), through[closer].argmin(axis=1)
    return distances, previous


def _back(previous: Array, point: int) -> list[int]:
    way = [point]
    while previous[way[-1]] != way[-1]:
        way.append(int(previous[way[-1]]))
    return way


def _progress(path: Array) -> Array:
    gone = np.append(0, np.linalg.norm(np.diff(path, axis=0), axis=1).cumsum())
    return gone / gone[-1]


def _along(way: Array, shares: Array) -> Array:
    return np.column_stack([np.interp(shares, _progress(way), coordinate) for coordinate in way.T])


def _paced(way: Array, shares: Array) -> Array:
    """As ``_along``, but with a point on each corner, since a step that cut one would cross its piece."""
    count = np.arange(len(way))
    if len(way) > len(shares):
        return _along(way, shares)
    times = abs(shares - _progress(way)[:, None]).argmin(axis=1)
    times = np.maximum.accumulate(times - count).clip(max=len(shares) - len(way)) + count
    paced = _along(way, np.interp(shares, shares[times], _progress(way)))
    paced[times] = way
    return paced


def _ways(pieces: Array, points: Array) -> list[Array]:
    """From the first point to the second through each of the others, the shortest first."""
    first, last = np.triu_indices(len(points))
    lengths, direct = np.empty((len(points),) * 2), np.linalg.norm(points[first] - points[last], axis=1)
    direct[_are_blocked(pieces, points[first], points[last])] = np.inf
    lengths[first, last] = lengths[last, first] = direct
    (out, to_start), (home, to_end) = _shortest(lengths, 0), _shortest(lengths, 1)
    totals = out + home
    vias = [via for via in np.argsort(totals) if totals[via] < LONGEST * totals.min()]
    ways = dict.fromkeys((*_back(to_start, via)[::-1], *_back(to_end, via)[1:]) for via in vias)
    return [points[list(way)] for way in ways if len(set(way)) == len(way)]


def detours(
    gaps: Array, path: Array, deviations: Array, count: int, rng: np.random.Generator, turns: int = 2
) -> list[Array]:
    """Paths with the ends and the pace of ``path``, past pieces (piece, faces, 1 + seen). Half keep a wider berth."""
    units = deviations if deviations.all() else np.ones(len(deviations))
    reaches = np.linalg.norm((path[:, None] - path[[0, -1]]) / units, axis=2)
    turn = int(reaches.sum(axis=1).argmax())
    if turns and reaches[turn].min() > reaches[0, 1]:
        # A trip out and back has a reason to turn, which the shortest way between its ends would skip.
        legs = (
            detours(gaps, leg, deviations, count, rng, turns - 1) or [leg] for leg in (path[: turn + 1], path[turn:])
        )
        pairs = sorted(itertools.product(*map(enumerate, legs)), key=lambda pair: pair[0][0] + pair[1][0])
        return [np.vstack([out, back[1:]]) for (_, out), (_, back) in pairs[:count]]
    middle = path.mean(axis=0)
    pieces = np.concatenate([gaps[..., :1] + gaps[..., 1:] @ middle[:, None], gaps[..., 1:] * units], axis=2)
    pieces /= np.linalg.norm(pieces[..., 1:], axis=2, keepdims=True)
    path = (path - middle) / units
    ends, size = path[[0, -1]], float(np.linalg.norm(np.ptp(path, axis=0)))
    pieces = pieces[_are_outside(pieces, ends).all(axis=1)]
    if not (len(pieces) and count and (ends[0] != ends[1]).any()):
        return []
    berth = float(np.clip(deviations.max() / units.max(), 0.005 * size, 0.03 * size))
    kept: list[Array] = []
    outlines, shares = np.zeros((0, COMPARED, len(units))), np.linspace(0, 1, COMPARED)
    for margin, most in ((berth, (count + 1) // 2), (0.0, count)):
        wider = _widened(pieces, margin)
        wider = np.where(_are_outside(wider, ends).min(axis=1)[:, None, None], wider, pieces)
        for way in _ways(wider, _points(wider, ends, size, berth / 2, rng)):
            if len(kept) == most:
                break
            outline = _along(way, shares)
            apart = _are_blocked(pieces, outlines.reshape(-1, len(units)), np.tile(outline, (len(kept), 1)))
            if apart.reshape(len(kept), COMPARED).any(axis=1).all():
                kept.append(way)
                outlines = np.concatenate([outlines, outline[None]])
    return [middle + units * _paced(way, _progress(path)) for way in kept]
