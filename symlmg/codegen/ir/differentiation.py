"""Exact derivatives of straight-line traces, by the chain rule on their nodes.

Entries that are structurally zero fold away, and the work grows with the trace, where differentiating a
SymPy expression can grow with the size of its tree.

Where a slope is infinite, as that of a root is at zero, it is taken as zero. That is right for ``v |v|`` at rest, and
it is a subgradient of a norm.

A dependence that the nodes do not show, as through memory, is refused: it would otherwise count as zero.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import Array
from symlmg.fields.trace import CONDITIONS, Node, call, equal, less, negate, vector, where
from symlmg.fields.tracing.flow import memories_read
from symlmg.fields.tracing.nodes import TraceError

from .routine import needed

#: A smaller divisor overflows in a second derivative.
VANISHING = 1e-150


def _over(top: Any, size: Any) -> Any:
    return where(less(size, VANISHING), 0.0, top / size)


def _power_partials(y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    at_zero = equal(a, 0)
    in_base = where(at_zero & less(b, 1), 0.0, b * call("pow", a, b - 1))
    return in_base, where(at_zero, 0.0, y * call("log", a)) if type(b) is Node else 0


#: The partial derivatives of each operation, from its result ``y`` and its arguments.
_PARTIALS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "add": lambda y, a, b: (1, 1),
    "sub": lambda y, a, b: (1, -1),
    "mul": lambda y, a, b: (b, a),
    "div": lambda y, a, b: (1 / b, -y * (1 / b)),
    "neg": lambda y, a: (-1,),
    "exp": lambda y, a: (y,),
    "decay": lambda y, a: (y,),
    "log": lambda y, a: (1 / a,),
    "sqrt": lambda y, a: (_over(0.5, y),),
    "sin": lambda y, a: (call("cos", a),),
    "cos": lambda y, a: (-call("sin", a),),
    "tan": lambda y, a: (1 + y * y,),
    "sinh": lambda y, a: (call("cosh", a),),
    "cosh": lambda y, a: (call("sinh", a),),
    "tanh": lambda y, a: (1 - y * y,),
    "asin": lambda y, a: (_over(1, call("sqrt", 1 - a * a)),),
    "acos": lambda y, a: (_over(-1, call("sqrt", 1 - a * a)),),
    "atan": lambda y, a: (1 / (1 + a * a),),
    "asinh": lambda y, a: (1 / call("sqrt", a * a + 1),),
    "acosh": lambda y, a: (_over(1, call("sqrt", a * a - 1)),),
    "atanh": lambda y, a: (1 / (1 - a * a),),
    "atan2": lambda y, a, b: (_over(b, a * a + b * b), _over(-a, a * a + b * b)),
    "fabs": lambda y, a: (where(less(a, 0), -1.0, where(less(0, a), 1.0, 0.0)),),
    "fmod": lambda y, a, b: (1, (y - a) / b),
    "floor": lambda y, a: (0,),
    "ceil": lambda y, a: (0,),
    "detached": lambda y, a: (0,),
    "pow": _power_partials,
    "erf": lambda y, a: (2 / math.sqrt(math.pi) * call("exp", -(a * a)),),
    "erfc": lambda y, a: (-2 / math.sqrt(math.pi) * call("exp", -(a * a)),),
}


def _partials(node: Node) -> tuple[Any, ...]:
    if node.op not in _PARTIALS:
        raise InputError(f"A traced {node.op} has no derivative here; differentiate the terms before they enter it.")
    return _PARTIALS[node.op](node, *node.args)


def _require_inputs(inputs: list[Any]) -> None:
    """Arithmetic looks through negations and constant factors, and so would pass such an input by."""
    for node in inputs:
        if type(node) is not Node or node.kind is not float or node.op in _PARTIALS:
            raise TraceError("Differentiate in numbers that are given or read, not in constants or results.")
    if len(set(inputs)) < len(inputs):
        raise TraceError("The same number is listed twice among the inputs of a derivative.")


def _reached(inputs: list[Node]) -> set[Any]:
    """The nodes and memories that may depend on the inputs, which includes other reads of the same entries."""
    reached: set[Any] = set(inputs)
    entries = {(node.data[0], node.args) for node in inputs if node.op == "read"}
    places = {memory for memory, _ in entries}
    for node in inputs[0].graph.made:
        sources = [*node.args, *memories_read(node), *(node.data[0].initial if node.op == "carried" else ())]
        is_reread = (node.data[0], node.args) in entries if node.op == "read" else places & {*memories_read(node)}
        if is_reread or not reached.isdisjoint(sources):
            reached.add(node)
            reached.update([node.data[0]] if node.op == "store" else memories_read(node) * (node.op == "call"))
    return reached


def moved_by(inputs: Any, outputs: Any) -> list[Node]:
    """The nodes between the inputs and the outputs, each after its arguments. Inputs are left out."""
    inputs, between, opaque = list(inputs), [], []
    _require_inputs(inputs)
    moving = set(inputs)
    for node in needed(outputs):
        if node in moving:
            continue
        if not moving.isdisjoint(node.args):
            moving.add(node)
            between.append(node)
        elif node.op in ("read", "inner", "carried"):
            opaque.append(node)
    if inputs and opaque and not _reached(inputs).isdisjoint(opaque):
        raise TraceError("A derivative cannot follow a number through memory, a call or a loop; use plain arrays.")
    return between


def _tangents(outputs: Array, inputs: Array, seeds: list[dict[int, Any]]) -> list[dict[int, Any]]:
    """The changes of each output that are not zero by structure, from those of the inputs."""
    tangents, nodes = dict(zip(inputs, seeds, strict=True)), moved_by(inputs, outputs.flat)
    uses = Counter([*inputs, *outputs.flat, *(arg for node in nodes for arg in node.args)])
    for node in nodes:
        own = [tangents.get(arg, {}) for arg in node.args]
        if node.op in CONDITIONS or node.op == "detached" or not any(own):
            continue
        if node.op == "where":
            # Choosing, instead of multiplying by zero, keeps a NaN in the other branch out.
            moved = sorted({*own[1], *own[2]})
            tangents[node] = {i: where(node.args[0], own[1].get(i, 0.0), own[2].get(i, 0.0)) for i in moved}
            continue
        total: dict[int, Any] = {}
        parts = sorted(zip(node.args, _partials(node), own), key=lambda part: -len(part[2]))
        for arg, partial, tangent in parts:
            if not total and uses[arg] == 1 and partial == 1:
                total = tangent  # A long sum grows in place, so that it costs no more than its terms.
                continue
            for i, change in tangent.items():
                total[i] = total.get(i, 0.0) + partial * change
        tangents[node] = total
    return [tangents.get(output, {}) for output in outputs.flat]


def jacobian(outputs: Any, inputs: Array) -> Array:
    """The derivatives of traced ``outputs`` in the vector of nodes ``inputs``, along a new last axis."""
    outputs = np.asarray(outputs, dtype=object)
    result = np.full((outputs.size, len(inputs)), 0.0, dtype=object)
    for row, tangent in zip(result, _tangents(outputs, inputs, [{i: 1.0} for i in range(len(inputs))])):
        row[list(tangent)] = list(tangent.values())
    return result.reshape(*outputs.shape, len(inputs))


def along(outputs: Any, inputs: Array, direction: Array) -> Array:
    """The Jacobian of a vector times a traced ``direction``. It takes about as many operations as the vector does."""
    outputs = np.asarray(outputs, dtype=object)
    return vector(tangent.get(0, 0.0) for tangent in _tangents(outputs, inputs, [{0: change} for change in direction]))


def jacobian_work(outputs: Array, inputs: Array) -> int:
    """About how many operations ``jacobian`` would trace."""
    movers, work = {node: 1 << i for i, node in enumerate(inputs)}, 0
    for node in moved_by(inputs, outputs):
        first, second = (movers.get(arg, 0) for arg in (node.args[0], node.args[-1]))
        movers[node] = first | second | (movers.get(node.args[1], 0) if node.op == "where" else 0)
        work += (first & second if node.op in ("add", "sub") else movers[node]).bit_count()
    return work


def gradient(output: Any, inputs: Array) -> Array:
    """The derivatives of one traced number, in one backward sweep."""
    (output,) = np.asarray(output, dtype=object).flat
    adjoints: dict[Any, Any] = {output: 1.0}
    # The condition under which the output reads each node. A branch not taken may hold NaN, which must stay there.
    used: dict[Any, Any] = {output: True}
    for node in reversed(moved_by(inputs, [output])):
        if node not in adjoints:
            continue
        adjoint, reached = adjoints[node], used[node]
        if node.op == "where":
            choice, then, otherwise = node.args
            shares = [
                (then, where(choice, adjoint, 0.0), reached & choice),
                (otherwise, where(choice, 0.0, adjoint), reached & negate(choice)),
            ]
        else:
            shares = [
                (arg, where(type(partial) is not Node or reached, partial * adjoint, 0.0), reached)
                for arg, partial in zip(node.args, _partials(node))
            ]
        for arg, share, condition in shares:
            if type(arg) is Node and arg.op not in CONDITIONS:
                adjoints[arg] = adjoints.get(arg, 0.0) + share
                used[arg] = condition if used.get(arg, condition) is condition else used[arg] | condition
    return np.array([adjoints.get(node, 0.0) for node in inputs], dtype=object)
