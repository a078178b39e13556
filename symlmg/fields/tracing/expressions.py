"""The source of a staged function, and the expressions in it that Python does not let a traced number overload."""

import ast
import builtins
import linecache
import operator
from collections.abc import Callable
from functools import cache, partial, reduce
from types import CodeType
from typing import Any

import numpy as np

from .buffers import Buffer, mapped
from .flow import Flow, TracedRange
from .nodes import Node, TraceError, choose, convert, equal, is_scalar, kind_of, negate
from .variables import MISSING, merged, plain, snapshot


@cache
def _definitions(file: str) -> dict[int, ast.FunctionDef]:
    found = [node for node in ast.walk(ast.parse("".join(linecache.getlines(file)))) if type(node) is ast.FunctionDef]
    return {(node.decorator_list[0] if node.decorator_list else node).lineno: node for node in found}


@cache
def body_of(code: CodeType) -> list[ast.stmt]:
    definition = _definitions(code.co_filename).get(code.co_firstlineno)
    if definition is None or definition.name != code.co_name:
        raise TraceError(f"The source of {code.co_name} is needed to trace it, and {code.co_filename} lacks it.")
    return [ast.fix_missing_locations(_Overloading().visit(statement)) for statement in definition.body]


def _helper(name: str, *arguments: Any) -> ast.Call:
    return ast.Call(ast.Name(f"_staged_{name}", ast.Load()), list(arguments), [])


def _later(expression: ast.expr) -> ast.Lambda:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), expression)


class _Overloading(ast.NodeTransformer):
    """Turns ``and``, ``or``, ``not``, ``==``, chained comparisons and conditional expressions into calls."""

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        name = "and" if isinstance(node.op, ast.And) else "or"
        values = [self.visit(value) for value in node.values]
        return ast.copy_location(reduce(lambda left, right: _helper(name, left, _later(right)), values), node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return ast.copy_location(_helper("not", node.operand), node) if isinstance(node.op, ast.Not) else node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        """``float``, ``int`` and ``bool`` are replaced only where they are called, as they also name types."""
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id in ("float", "int", "bool") and len(node.args) == 1:
            return ast.copy_location(_helper("convert", *node.args, node.func), node)
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        self.generic_visit(node)
        return ast.copy_location(_helper("if", node.test, _later(node.body), _later(node.orelse)), node)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        links: list[ast.expr] = []
        for left, op, right in zip([node.left, *node.comparators], node.ops, node.comparators):
            name = {ast.Eq: "equal", ast.NotEq: "unequal"}.get(type(op))
            links.append(_helper(name, left, right) if name else ast.Compare(left, [op], [right]))
        return ast.copy_location(reduce(lambda left, right: _helper("and", left, _later(right)), links), node)


def truth(value: Any) -> Any:
    return convert(plain(value), bool)


def _conditional(test: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """A choice between two values. It is a real branch only if a side reads memory or has an effect."""
    condition = truth(test)
    if type(condition) is not Node:
        return then() if condition else otherwise()
    flow = condition.graph
    if not (isinstance(flow, Flow) and flow.takes_statements) or flow.lanes:
        return _chosen(condition, then(), otherwise())
    first, blocks, places, values = len(flow.made), [], [], []
    for side in (then, otherwise):
        with flow.block() as block:
            values.append(snapshot(side()))
            places.append(flow.here())
        blocks.append(block)
    guarded = ("read", "inner", "store", "call", "loop", "repeat", "if", "irem")
    made = flow.made[first:]
    if all(map(is_scalar, values)) and len(made) < 40 and not any(node.op in guarded for node in made):
        for block in blocks:
            flow.dissolve(block, first)
        return _chosen(condition, *values)
    flow.statement("if", condition, data=tuple(blocks))
    if (value := merged(flow, "choice", places, values)) is MISSING:
        raise TraceError("The two sides of a run-time choice must be alike in shape.")
    return value


def _chosen(condition: Node, then: Any, otherwise: Any) -> Any:
    if isinstance(then, tuple):
        return tuple(map(partial(_chosen, condition), then, otherwise))
    return plain(mapped(partial(choose, condition), then, otherwise))


def _and(left: Any, right: Callable[[], Any]) -> Any:
    left = plain(left)
    return _conditional(left, right, lambda: False if type(left) is Node and left.kind is bool else left)


def _or(left: Any, right: Callable[[], Any]) -> Any:
    left = plain(left)
    return _conditional(left, lambda: True if type(left) is Node and left.kind is bool else left, right)


def _is_traced(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return Node in map(type, value.flat)
    return isinstance(value, Node | Buffer)


def _compare(op: Callable[..., Any], traced: Callable[..., Any], left: Any, right: Any) -> Any:
    if (_is_traced(left) or _is_traced(right)) and left is not None and right is not None:
        return plain(mapped(traced, left, right))
    return op(left, right)


def _extreme(builtin: Callable[..., Any], is_better: Callable[..., Any], *values: Any, **options: Any) -> Any:
    """Python's ``min`` and ``max``, which keep the earlier of two values unless the later is better."""
    items = [plain(item) for item in (values[0] if len(values) == 1 else values)]
    if options or Node not in map(type, items):
        return builtin(items, **options)
    return reduce(lambda best, item: choose(is_better(item, best), item, best), items)


def _range(*bounds: Any) -> Any:
    bounds = tuple(map(plain, bounds))
    if kind_of(*bounds) is float:
        raise TraceError("The bounds of a range must be integers.")
    return TracedRange.of(*bounds) if Node in map(type, bounds) else range(*bounds)


def _reversed(items: Any) -> Any:
    if isinstance(items, TracedRange) and items.step in (1, -1):
        return TracedRange(items.stop - items.step, items.start - items.step, -items.step)
    if isinstance(items, TracedRange):
        raise TraceError("Only a range with the step 1 can be reversed at run time.")
    return reversed(items)


#: What the names of helpers and of some built-in functions mean within a staged function.
OVERLOADS: dict[str, Any] = {
    **vars(builtins),
    "_staged_and": _and,
    "_staged_or": _or,
    "_staged_not": lambda value: negate(truth(value)),
    "_staged_if": _conditional,
    "_staged_equal": partial(_compare, operator.eq, equal),
    "_staged_unequal": partial(_compare, operator.ne, lambda left, right: negate(equal(left, right))),
    "_staged_convert": lambda value, kind: convert(plain(value), kind),
    "min": partial(_extreme, min, operator.lt),
    "max": partial(_extreme, max, operator.gt),
    "any": lambda items: reduce(operator.or_, map(truth, items), False),
    "all": lambda items: reduce(operator.and_, map(truth, items), True),
    "len": lambda value: value.shape[0] if isinstance(value, Buffer) else len(value),
    "range": _range,
    "reversed": _reversed,
}
