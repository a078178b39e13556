"""A bound on the operations of code with branches, loops and calls."""

import operator
from typing import Any

from symlmg.fields.tracing.flow import Flow, blocks_of, by_scope
from symlmg.fields.tracing.nodes import Node

from .routine import FREE, Routine

_INTEGER = {"iadd": operator.add, "isub": operator.sub, "imul": operator.mul}
_MOVES = (*FREE, "argument", "read", "store", "if", "section", "repeat", "call")


def _known(value: Any, arguments: dict[Any, Any]) -> Any:
    """The value of an integer, or None if it depends on more than the procedure's constant arguments."""
    if type(value) is not Node:
        return value
    if value.op not in _INTEGER:
        return arguments.get(value)
    operands = [_known(arg, arguments) for arg in value.args]
    return None if None in operands else _INTEGER[value.op](*operands)


def most_operations(routine: Routine, longest: int) -> int:
    """With the longer side of every branch. A loop whose bounds are found at run time makes ``longest`` passes."""

    def total(scopes: dict[Any, list[Node]], scope: Any, arguments: dict[Any, Any]) -> int:
        count = 0
        for node in scopes[scope]:
            count += 2 * node.data[2] if node.op == "inner" else node.op not in _MOVES
            inner = max((total(scopes, block, arguments) for block in blocks_of(node)), default=0)
            if node.op == "loop":
                count += node.data.most * total(scopes, node.data, arguments)
            elif node.op == "repeat":
                start, stop = (_known(arg, arguments) for arg in node.args or (None, None))
                count += inner * (longest if None in (start, stop) else len(range(start, stop, node.data[0].span.step)))
            elif node.op != "call":
                count += inner
            elif isinstance(callee := node.data[0].callee, Flow):
                passed = {formal: _known(arg, arguments) for formal, arg in zip(callee.parameters, node.args)}
                count += total(by_scope(callee.live), None, passed)
            else:
                count += total(callee.scopes, None, {})
        return count

    return total(routine.scopes, None, {})
