"""Tracing a function by walking its statements.

Python runs each simple statement as it stands. A branch or a loop that depends on traced numbers is recorded instead,
and its body is walked once.
"""

import ast
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from types import CodeType
from typing import Any

from .buffers import Buffer
from .expressions import OVERLOADS, body_of, truth
from .flow import CodeBlock, Flow, Place, TracedRange
from .nodes import Node, TraceError, negate
from .variables import MISSING, LoopVariables, arrays_in, merged, snapshot

#: The variable that holds what a function returns.
RESULT = "_staged_result"
_JUMPS = ast.Return | ast.Break | ast.Continue


@cache
def _compiled(node: ast.AST, file: str) -> CodeType:
    if isinstance(node, ast.expr):
        if isinstance(getattr(node, "ctx", None), ast.Load | None):
            return compile(ast.Expression(node), file, "eval")
        node = ast.fix_missing_locations(
            ast.copy_location(ast.Assign([node], ast.Name("_staged_item", ast.Load())), node)
        )
    return compile(ast.Module([node], []), file, "exec")  # type: ignore[list-item]


@cache
def _assigned(node: ast.AST) -> dict[str, bool]:
    """The names that a statement assigns, and whether each is only ever updated, as by ``+=``."""
    updates = {part.target for part in ast.walk(node) if isinstance(part, ast.AugAssign)}
    loops = (part.target for part in ast.walk(node) if isinstance(part, ast.comprehension))
    private = {name for target in loops for name in ast.walk(target)}
    names: dict[str, bool] = {}
    for part in ast.walk(node):
        if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store) and part not in private:
            names[part.id] = names.get(part.id, True) and part in updates
    return names


@cache
def _contains(node: ast.AST, kind: Any) -> bool:
    return any(isinstance(part, kind) for part in ast.walk(node))


@dataclass
class _Exit:
    """A point that ``break``, ``continue`` or ``return`` leads to, at the end of a section."""

    block: CodeBlock
    names: list[str]
    #: Arrays of nodes that were there before the section. Once it may have been left, they must not change.
    outer: list[Any]
    places: list[Place] = field(default_factory=list)
    values: list[list[Any]] = field(default_factory=list)


@dataclass
class _Repeat:
    """A loop that is being recorded."""

    body: CodeBlock
    carried: LoopVariables
    is_left: bool = False


class Walker:
    """One call of a staged function. Each method for statements returns whether control can pass beyond them."""

    def __init__(self, flow: Flow, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.flow = flow
        self.code = function.__code__
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        cells = zip(self.code.co_freevars, function.__closure__ or ())
        self.locals = {*self.code.co_varnames, *self.code.co_cellvars}
        self.scope = {name: value for name, value in function.__globals__.items() if name not in self.locals}
        self.scope |= {name: cell.cell_contents for name, cell in cells}
        self.scope |= {**bound.arguments, "__builtins__": OVERLOADS}
        #: Where each kind of jump leads now.
        self.targets: dict[type, Any] = {}
        self.sections: list[_Exit] = []
        self.frozen: list[Any] = []

    def result(self) -> Any:
        body = body_of(self.code)
        self.scope[RESULT] = None
        self.section(ast.Return, [RESULT], lambda: self.run(body))
        if self.scope.get(RESULT, MISSING) is MISSING:
            raise TraceError(f"{self.code.co_name} must return values of one shape on all its run-time paths.")
        return self.scope[RESULT]

    def evaluate(self, node: ast.AST) -> Any:
        try:
            return eval(_compiled(node, self.code.co_filename), self.scope)
        except ValueError as error:
            if "read-only" in str(error):
                raise TraceError("Only a field.buffer can change in place within a run-time branch or loop.") from error
            raise

    def assign(self, target: ast.expr, value: Any) -> None:
        self.scope["_staged_item"] = value
        self.evaluate(target)

    def run(self, statements: Iterable[ast.stmt]) -> bool:
        return all(map(self.statement, statements))

    def statement(self, node: ast.stmt) -> bool:
        if isinstance(node, ast.If):
            return self.branch(node)
        if isinstance(node, ast.For | ast.While):
            if node.orelse:
                raise TraceError("A staged loop cannot have an else.")
            items = self.evaluate(node.iter) if isinstance(node, ast.For) else TracedRange(0, None)
            return self.repeat(node, items) if isinstance(items, TracedRange) else self.unroll(node, items)
        if isinstance(node, _JUMPS):
            if isinstance(node, ast.Return):
                self.scope[RESULT] = node.value and self.evaluate(node.value)
            return self.jump(type(node))
        if isinstance(node, ast.With | ast.Try) or (isinstance(node, ast.Raise) and self.is_conditional()):
            raise TraceError(f"Line {node.lineno} of {self.code.co_name} cannot be traced; return a status instead.")
        self.evaluate(node)
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            _name(self.scope[node.targets[0].id], node.targets[0].id)
        return True

    def is_conditional(self) -> bool:
        return any(block.name != "section" for block in self.flow.open)

    def names(self, node: ast.AST) -> list[str]:
        """The variables that a statement rebinds. A buffer that is updated in place stays the same buffer."""
        assigned = _assigned(node).items()
        return [name for name, updated in assigned if not (updated and isinstance(self.scope.get(name), Buffer))]

    def values(self, names: Iterable[str]) -> list[Any]:
        return [snapshot(self.scope.get(name, MISSING)) for name in names]

    def bind(self, names: Iterable[str], values: Iterable[Any]) -> None:
        for name, value in zip(names, values):
            self.scope[name] = value
            if value is MISSING:
                del self.scope[name]

    def meet(self, names: list[str], places: list[Place], values: list[list[Any]]) -> bool:
        """Continue where paths meet."""
        labels = [name.removeprefix("_staged_") for name in names]
        self.bind(names, [merged(self.flow, label, places, column) for label, column in zip(labels, zip(*values))])
        return bool(places)

    def arrays(self) -> list[Any]:
        return list(arrays_in(self.scope.get(name) for name in self.locals))

    @contextmanager
    def unchanging(self, arrays: list[Any]) -> Iterator[None]:
        """A change to an array of nodes or to a list would hold on every path, so none is allowed on just some."""
        frozen = _freeze(arrays)
        lists = {name: (value, list(value)) for name in self.locals if type(value := self.scope.get(name)) is list}
        try:
            yield
        finally:
            _thaw(frozen)
        for name, (now, before) in lists.items():
            if list(map(id, now)) != list(map(id, before)):
                raise TraceError(f"The list {name!r} changes in a run-time branch or loop; use field.buffer.")

    def branch(self, node: ast.If) -> bool:
        condition = truth(self.evaluate(node.test))
        if type(condition) is not Node:
            return self.run(node.body if condition else node.orelse)
        return self.fork(condition, self.names(node), lambda: self.run(node.body), lambda: self.run(node.orelse))

    def fork(self, condition: Node, names: list[str], *sides: Callable[[], bool]) -> bool:
        before = [self.scope.get(name, MISSING) for name in names]
        blocks, places, values = [], [], []
        for side in sides:
            self.bind(names, before)
            with self.unchanging(self.arrays()), self.flow.block() as block:
                if side():
                    values.append(self.values(names))
                    places.append(self.flow.here())
            blocks.append(block)
        self.flow.statement("if", condition, data=tuple(blocks))
        for section in self.sections:
            self.frozen += _freeze(section.outer) if section.places else []
        return self.meet(names, places, values)

    def jump(self, kind: type) -> bool:
        target = self.targets[kind]
        if isinstance(target, _Repeat):
            self.carry(target)
            target.is_left |= kind is ast.Break
            self.flow.open[-1].jump = "continue" if kind is ast.Continue else "break", target.body
        else:
            target.values.append(self.values(target.names))
            target.places.append(self.flow.here())
            self.flow.open[-1].jump = "break", target.block
        return False

    def section(self, kind: type, names: list[str], body: Callable[[], bool]) -> bool:
        """Run ``body``, which a jump of this kind leaves. With only one way out, it needs no block of its own."""
        flow, outer, first, frozen = self.flow, self.targets, len(self.flow.made), len(self.frozen)
        if not flow.takes_statements:
            raise TraceError("A staged function cannot be called in the body of field.iterate.")
        with flow.block("section") as block:
            end = _Exit(block, names, self.arrays())
            self.targets = {**outer, kind: end}
            self.sections.append(end)
            if body():
                self.jump(kind)
        self.sections.pop()
        self.targets = outer
        if not any(section.places for section in self.sections):
            _thaw(self.frozen[frozen:])
        arrives = block.jump == ("break", block)
        if arrives:
            block.jump = None
        if len(end.places) == arrives:
            flow.dissolve(block, first)
            return arrives
        flow.statement("section", data=block)
        return self.meet(names, end.places, end.values)

    def unroll(self, node: Any, items: Iterable[Any]) -> bool:
        names = self.names(node)

        def one_pass(item: Any) -> bool:
            self.assign(node.target, item)
            if _contains(node, ast.Continue):
                return self.section(ast.Continue, names, lambda: self.run(node.body))
            return self.run(node.body)

        def passes() -> bool:
            return all(map(one_pass, items))

        return self.section(ast.Break, names, passes) if _contains(node, ast.Break) else passes()

    def carry(self, loop: _Repeat) -> None:
        if lost := loop.carried.write(self.scope):
            raise TraceError(f"The variable {lost[0]!r} changes in a loop, and is no number or array of fixed shape.")

    def repeat(self, node: Any, span: TracedRange) -> bool:
        names, outer = self.names(node), self.targets
        counter = ast.unparse(node.target) if isinstance(node, ast.For) else "pass"
        carried = LoopVariables(self.flow, {name: self.scope[name] for name in names if name in self.scope})
        with self.unchanging(self.arrays()), self.flow.loop(counter, span) as body:
            loop = _Repeat(body, carried, is_left=span.stop is not None)
            self.targets = {**outer, ast.Break: loop, ast.Continue: loop}
            self.scope |= carried.read()
            if span.lanes > 1:
                carried.forbid("is carried from one lane to the next; store each lane's result in a buffer")
            if self.enters(node, body) and self.run(node.body):
                self.carry(loop)
        self.targets = outer
        self.bind(names, [MISSING] * len(names))
        self.scope |= carried.read()
        return loop.is_left

    def enters(self, node: Any, body: CodeBlock) -> bool:
        if isinstance(node, ast.For):
            self.assign(node.target, body.counter)
            return True
        condition = truth(self.evaluate(node.test))
        if type(condition) is not Node:
            return condition or self.jump(ast.Break)
        return self.fork(negate(condition), [], lambda: self.jump(ast.Break), lambda: True)


def _freeze(arrays: list[Any]) -> list[Any]:
    frozen = [array for array in arrays if array.flags.writeable]
    for array in frozen:
        array.flags.writeable = False
    return frozen


def _thaw(arrays: list[Any]) -> None:
    """A view can be made writable only after its base."""
    for array in sorted(arrays, key=lambda array: array.base is not None):
        with suppress(ValueError):
            array.flags.writeable = True


def _name(value: Any, name: str) -> None:
    """Generated code takes its names from the solver's variables."""
    if type(value) is Node and value.label is None and value.op not in ("read", "argument", "counter"):
        value.label = name
    elif isinstance(value, Buffer) and value.memory.name in ("work", "product", "symmetric"):
        value.memory.name = name
