"""Reading trigonometric and hyperbolic functions."""

from typing import Any

import sympy

from symlmg.algebra.canonical import merge
from symlmg.algebra.factors.wave import Cosine, Sine
from symlmg.algebra.terms import Blocks, term
from symlmg.fields import Array

from .reader import Functions, Reader


def _argument(reader: Reader, call: Any) -> Array:
    form = reader.affine(call.args[0])
    if form is None and (form := reader.affine(sympy.expand(call.args[0]))) is None:
        raise reader.refuse(call, f"takes the {call.func} of something that is not affine in the state")
    return form


def _wave(reader: Reader, call: Any) -> Blocks:
    kind = Cosine if isinstance(call, sympy.cos) else Sine
    return merge([kind.of(_argument(reader, call)[None], reader.field).alone(reader.field)], reader.field)


def _hyperbolic(reader: Reader, call: Any) -> Blocks:
    field, form = reader.field, _argument(reader, call)[None]
    rising, falling = (term(reader.dim, field, growth=growth).scaled(field.one / 2) for growth in (form, -form))
    return merge([rising, falling if isinstance(call, sympy.cosh) else falling.scaled(-field.one)], field)


FUNCTIONS: Functions = {sympy.cos: _wave, sympy.sin: _wave, sympy.cosh: _hyperbolic, sympy.sinh: _hyperbolic}
