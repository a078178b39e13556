"""Exponentials that overflow on the way to an ordinary number, as in ``log(1 + exp(z))`` and ``1 / (1 + exp(z))``.

Each is carried as ``size * exp(shift)`` until a logarithm or a division removes the shift. Any shift gives the same
value, so derivatives treat it as a constant.
"""

from typing import Any, NamedTuple

from symlmg.codegen.ir.differentiation import moved_by
from symlmg.fields import Array
from symlmg.fields.trace import Node, call, detached, keep_unfused, maximum, vector

#: Up to this exponent the shift is zero, and the formula is rounded as it is written.
LARGEST_PLAIN = 30.0
EXPONENTIALS = ("exp", "cosh", "sinh")
ARITHMETIC = ("add", "sub", "mul", "div", "neg")


class _Scaled(NamedTuple):
    size: Any
    shift: Any = 0.0

    def over(self, shift: Any) -> Any:
        """The number divided by ``exp(shift)``."""
        return self.size if shift is self.shift else self.size * call("exp", self.shift - shift)


def _exponential(op: str, z: Any) -> _Scaled:
    shift = detached(maximum((z if op == "exp" else call("fabs", z)) - LARGEST_PLAIN, 0.0))
    if op == "exp":
        return _Scaled(call("exp", z - shift), shift)
    return _Scaled(call(op, z - detached(shift * z / maximum(call("fabs", z), 1.0))), shift)


def _combined(op: str, left: _Scaled, right: _Scaled) -> _Scaled:
    if op == "neg":
        return _Scaled(-left.size, left.shift)
    if op == "mul":
        return _Scaled(left.size * right.size, left.shift + right.shift)
    if op == "div":
        return _Scaled(left.size / right.size, left.shift - right.shift)
    shift = detached(maximum(left.shift, right.shift))
    return _Scaled(left.over(shift) + right.over(shift) if op == "add" else left.over(shift) - right.over(shift), shift)


def _tamed(nodes: list[Node]) -> set[Node]:
    """The exponentials that reach a logarithm or a divisor through arithmetic alone."""
    reached: set[Any] = set()
    for node in reversed(nodes):
        if node.op in ("log", "div"):
            reached.add(node.args[-1])
        if node in reached and node.op in ARITHMETIC:
            reached.update(node.args)
    return {node for node in nodes if node in reached and node.op in EXPONENTIALS}


def without_overflow(outputs: Array, point: Array) -> Array:
    """The same functions of ``point``."""
    nodes = moved_by(point, outputs)
    if not (tamed := _tamed(nodes)):
        return outputs
    new: dict[Any, _Scaled] = {}
    for node in nodes:
        parts = [new.get(arg) or _Scaled(arg) for arg in node.args]
        shifted = any(type(part.shift) is Node for part in parts)
        if shifted and node.op in ARITHMETIC:
            new[node] = _combined(node.op, parts[0], parts[-1])
        elif shifted and node.op == "log":
            new[node] = _Scaled(call("log", parts[0].size) + parts[0].shift)
        elif node in tamed:
            new[node] = _exponential(node.op, parts[0].over(0.0))
        elif not new.keys().isdisjoint(node.args):
            args = (new[arg].over(0.0) if arg in new else arg for arg in node.args)
            new[node] = _Scaled(node.graph.node(node.op, *args, data=node.data))
    safe = vector(new[output].over(0.0) if output in new else output for output in outputs)
    keep_unfused(safe)
    return safe
