"""Exact derivatives of straight-line traces, by the chain rule on their nodes.

Entries that are structurally zero fold away, and the work grows with the trace, where differentiating a
SymPy expression can grow with the size of its tree.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..fields import Array
from ..fields.trace import CONDITIONS, Node, call, equal, less, where
from .routine import needed

#: The partial derivatives of each operation, from its result ``y`` and its arguments.
_PARTIALS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "add": lambda y, a, b: (1, 1),
    "sub": lambda y, a, b: (1, -1),
    "mul": lambda y, a, b: (b, a),
    "div": lambda y, a, b: (1 / b, -y * (1 / b)),
    "neg": lambda y, a: (-1,),
    "exp": lambda y, a: (y,),
    "log": lambda y, a: (1 / a,),
    "sqrt": lambda y, a: (0.5 / y,),
    "sin": lambda y, a: (call("cos", a),),
    "cos": lambda y, a: (-call("sin", a),),
    "tan": lambda y, a: (1 + y * y,),
    "sinh": lambda y, a: (call("cosh", a),),
    "cosh": lambda y, a: (call("sinh", a),),
    "tanh": lambda y, a: (1 - y * y,),
    "asin": lambda y, a: (1 / call("sqrt", 1 - a * a),),
    "acos": lambda y, a: (-1 / call("sqrt", 1 - a * a),),
    "atan": lambda y, a: (1 / (1 + a * a),),
    "asinh": lambda y, a: (1 / call("sqrt", a * a + 1),),
    "acosh": lambda y, a: (1 / call("sqrt", a * a - 1),),
    "atanh": lambda y, a: (1 / (1 - a * a),),
    "atan2": lambda y, a, b: (b / (a * a + b * b), -a / (a * a + b * b)),
    "fabs": lambda y, a: (where(less(a, 0), -1.0, where(less(0, a), 1.0, 0.0)),),
    "fmod": lambda y, a, b: (1, (y - a) / b),
    "floor": lambda y, a: (0,),
    "ceil": lambda y, a: (0,),
    "pow": lambda y, a, b: (b * call("pow", a, b - 1), y * call("log", a) if type(b) is Node else 0),
    "erf": lambda y, a: (2 / math.sqrt(math.pi) * call("exp", -(a * a)),),
    "erfc": lambda y, a: (-2 / math.sqrt(math.pi) * call("exp", -(a * a)),),
}


def jacobian(outputs: Any, inputs: Array) -> Array:
    """The derivatives of traced ``outputs`` in the vector of nodes ``inputs``, along a new last axis."""
    outputs = np.asarray(outputs, dtype=object)
    tangents: dict[Any, dict[int, Any]] = {node: {i: 1.0} for i, node in enumerate(inputs) if type(node) is Node}
    for node in needed(outputs.flat):
        own = [tangents.get(arg, {}) for arg in node.args]
        if node in tangents or node.op in CONDITIONS or not any(own):
            continue
        if node.op == "where":
            # Choosing, instead of multiplying by zero, keeps a NaN in the other branch out.
            moved = sorted({*own[1], *own[2]})
            tangents[node] = {i: where(node.args[0], own[1].get(i, 0.0), own[2].get(i, 0.0)) for i in moved}
            continue
        total: dict[int, Any] = {}
        for partial, tangent in zip(_PARTIALS[node.op](node, *node.args), own):
            for i, change in tangent.items():
                total[i] = total.get(i, 0.0) + partial * change
        tangents[node] = total
    result = [[tangents.get(output, {}).get(i, 0.0) for i in range(len(inputs))] for output in outputs.flat]
    return np.array(result, dtype=object).reshape(*outputs.shape, len(inputs))


def gradient(output: Any, inputs: Array) -> Array:
    """The derivatives of one traced number, in one backward sweep."""
    adjoints: dict[Any, Any] = {output: 1.0}
    for node in reversed(needed([output])):
        if node in adjoints and node.op == "where":
            shares = (0.0, where(node.args[0], adjoints[node], 0.0), where(node.args[0], 0.0, adjoints[node]))
        elif node in adjoints and node.op in _PARTIALS:
            # An adjoint that a choice has set to zero must silence a NaN in the branch not taken.
            adjoint, chosen = adjoints[node], getattr(adjoints[node], "op", None) == "where"
            shares = tuple(
                where(equal(adjoint, 0), 0.0, p * adjoint) if chosen else p * adjoint
                for p in _PARTIALS[node.op](node, *node.args)
            )
        else:
            continue
        for arg, share in zip(node.args, shares):
            if type(arg) is Node and arg.op not in CONDITIONS:
                adjoints[arg] = adjoints.get(arg, 0.0) + share
    return np.array([adjoints.get(node, 0.0) if type(node) is Node else 0.0 for node in inputs], dtype=object)
