"""Differences of indicators as indicators, so that a small chance is never what two large ones leave."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from symlmg.algebra.canonical import merge
from symlmg.algebra.terms import Block, Blocks, Factor
from symlmg.fields import Field

from .layout import GateLayout

#: Among more pairs of boxes than this, holes are not looked for.
MOST_PAIRS = 32


def without_differences(blocks: Blocks, field: Field) -> Blocks:
    """Merged terms, with ``1 - region`` as its outside, a box with a hole as walls, and two steps as a span."""
    if not any(block.factors and _is_indicator(block) for block in blocks):
        return blocks
    rewritten = _with_spans(_with_walls(_with_outside(list(blocks), field), field), field)
    return blocks if rewritten == list(blocks) else merge(rewritten, field)


def _gates(block: Block) -> list[GateLayout]:
    return [f for f in block.factors if isinstance(f, GateLayout) and not f.variant.triangle and not any(f.orders)]


def _is_indicator(block: Block) -> bool:
    """Whether the terms are constants times half-spaces and spans."""
    is_constant = block.bare.is_polynomial and not block.basis.degree and (block.radicand == 1).all()
    return bool(is_constant and len(_gates(block)) == len(block.factors))


def _with_outside(blocks: list[Block], field: Field) -> list[Block]:
    for constant in (block for block in blocks if block.is_plain and _is_indicator(block)):
        for block in (block for block in blocks if block.factors and _is_indicator(block)):
            for i in np.flatnonzero(block.coefficients[:, 0] == -constant.coefficients[0, 0]):
                others = [other for other in blocks if other is not constant and other is not block]
                outside = [constant.times_factor(*gates) for gates in _outside(_gates(block[[i]]), field)]
                return [*others, block[np.arange(len(block)) != i], *outside]
    return blocks


def _with_walls(blocks: list[Block], field: Field) -> list[Block]:
    boxes = [block for block in blocks if len(block.factors) > 1 and _is_indicator(block)]
    pairs = [
        ((outer, i), (inner, j))
        for outer, inner in itertools.product(boxes, repeat=2)
        for i, j in np.argwhere(outer.coefficients == -inner.coefficients.T)[: MOST_PAIRS + 1]
    ]

    def beyond(first: Block, second: Block) -> Blocks:
        return merge([first.times_factor(*gates) for gates in _outside(_gates(second), field)], field)

    for pair in pairs if len(pairs) <= MOST_PAIRS else ():
        outer, inner = (block[[i]] for block, i in pair)
        if not any((gate.blur != 0).any() for gate in _gates(outer) + _gates(inner)) and not beyond(inner, outer):
            others = [b[np.delete(np.arange(len(b)), [i for own, i in pair if own is b])] for b in blocks]
            return [*others, *beyond(outer, inner)]
    return blocks


def _outside(gates: list[GateLayout], field: Field) -> Iterator[list[Factor]]:
    """Products that add up to one less that of the gates: the first form to miss its span, and the side."""
    for place, gate in enumerate(gates):
        for i in range(gate.count):
            inside = gate.part(range(i + 1))
            for side, edge in gate.steps(i):
                signs = field.array([*[1] * i, -side])
                forms = np.concatenate([inside.forms[:, :i], edge[:, None]], axis=1) * signs[:, None]
                limits = [*inside.limits[:i], field.zeros((1, 0))]
                yield [*gates[:place], gate.of(forms, inside.blur * signs * signs[:, None], limits)]


def _with_spans(blocks: list[Block], field: Field) -> list[Block]:
    found = []
    for block in blocks:
        is_step = len(block) > 1 and _is_indicator(block) and [g.variant.closed for g in _gates(block)] == [(False,)]
        found += _paired(block, field) if is_step else [block]
    return found


def _paired(steps: Block, field: Field) -> list[Block]:
    """Two steps that differ only in their places and signs are a span, if it is known which comes first."""
    (gate,), heights = _gates(steps), steps.coefficients[:, 0]
    places, keys = -gate.forms[:, 0, 0], np.column_stack([gate.forms[:, 0, 1:], gate.numbers])
    keys, ups, downs = (field.restore(part) for part in (keys, heights, -heights))
    waiting: dict[tuple[object, ...], int] = {}
    spans, is_left = [], np.ones(len(steps), bool)
    for i in range(len(steps)):
        j = waiting.pop((downs[i], *keys[i]), None)
        if j is None or not (order := field.sign(places[j] - places[i])):
            waiting[ups[i], *keys[i]] = i
            continue
        both = [i, j][::order]
        first = gate[both[:1]]
        form = first.forms.copy()
        form[..., 0] = field.zero
        span = gate.of(form, first.blur, [places[None, both]])
        spans.append(replace(steps[both[:1]], factors=(span,)))
        is_left[both] = False
    return [steps[is_left], *spans] if spans else [steps]
