"""Printing a program as a Python module that needs only NumPy, or only JAX."""

import textwrap
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from symlmg.codegen.ir.program import Function, Program, Table
from symlmg.codegen.ir.routine import Routine
from symlmg.fields.trace import CONDITIONS, FUNCTIONS, Node, TracedLoop

from . import python_support as support
from .escaping import comment_text, listed_integers, wrapped
from .statements import ATOM, PRODUCT, Printer

_RENAMED = {name: "arc" + name[1:] for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh", "atan2")}
_RENAMED |= {"decay": "exp", "pow": "power", "fabs": "abs"}
#: Functions that are finite, and have a finite slope, at every finite number.
_TAME = ("sin", "cos", "tanh", "atan", "asinh", "erf", "erfc", "fabs", "floor", "ceil", "decay")


def _varies_by_row(value: Any) -> bool:
    return type(value) is Node and value.scope is not None and value.scope.adds


class NumPyPrinter(Printer):
    """Each number is an array over points. A sum over a table takes many rows at once, on a leading axis."""

    module = "np"
    #: Ends the index of a table's column.
    over_points = ", None"

    def number(self, value: float) -> str:
        return repr(value).replace("inf", f"{self.module}.inf").replace("nan", f"{self.module}.nan")

    def truth(self, value: bool) -> str:
        return str(value)

    def fetch(self, node: Node) -> str:
        port, column = node.data
        if node.op == "load":
            return f"{port.name}[{self.get(node.args[0])}, {column}{self.over_points}]"
        if node.op == "lookup":
            return f"{port.name}[{self.get(node.args[0])}]"
        return port.name + (str(list(map(int, np.unravel_index(column, port.shape)))) if port.shape else "")

    def expression(self, node: Node) -> tuple[str, int]:
        if node.op == "stack":
            like = self.get(next(arg for arg in node.args if type(arg) is Node))
            rows = (self.get(arg) if type(arg) is Node else f"np.full_like({like}, {arg})" for arg in node.args)
            return f"np.array([{', '.join(rows)}])", ATOM
        if node.op == "dot":
            return f"{node.data[0].name}[{self.get(node.args[0])}] @ {self.get(node.args[1])}", PRODUCT
        if node.op == "decay" and self.module == "np" and _varies_by_row(node):
            return f"_decay({self.get(node.args[0])})", ATOM
        if node.op == "where" and Node not in map(type, node.args[1:]):
            # Two plain numbers would make the choice float64, whatever the module's type.
            condition, then, otherwise = map(self.get, node.args)
            return self.choice(condition, f"DTYPE({then})", otherwise)
        return super().expression(node)

    def summed(self, node: Any) -> str:
        """Over the rows. A product that nothing else needs is never formed."""
        if node.op != "mul" or self.text[node][1] == ATOM or not all(map(_varies_by_row, node.args)):
            return f"{self.get(node, ATOM)}.sum(axis=0)"
        first, second = sorted(node.args, key=lambda arg: arg.op != "load")
        if first.op == "load":
            return f"{self.get(first).replace(self.over_points, '')} @ {self.get(second, ATOM)}"
        return f'np.einsum("jp,jp->p", {self.get(first)}, {self.get(second)})'

    def assign(self, name: str, text: str, *, condition: bool = False, variable: bool = False) -> None:
        # Python's own floats raise errors where NumPy's give infinity or NaN.
        self.write(f"{name} = DTYPE({text})" if variable and text.lstrip("-")[0].isdigit() else f"{name} = {text}")

    def logic(self, op: str, args: list[str]) -> str:
        return f"~{args[0]}" if op == "not" else f" {'&' if op == 'and' else '|'} ".join(args)

    def choice(self, condition: str, then: str, otherwise: str) -> tuple[str, int]:
        return f"{self.module}.where({condition}, {then}, {otherwise})", ATOM

    def function(self, name: str) -> str:
        if name in ("erf", "erfc"):
            return f"np.vectorize(math.{name}, otypes=[DTYPE])"
        return f"{self.module}.{_RENAMED.get(name, name)}"

    def call(self, function: str, args: str) -> str:
        return f"{self.function(function)}({args})"

    def loop(self, loop: TracedLoop) -> None:
        counter, names = self.open_loop(loop)
        start, stop = self.bound(loop.start), self.bound(loop.stop)
        if loop.adds:
            with self.block(f"for {counter} in _slices({start}, {stop}, rows):"):
                self.emit(loop)
                for name, result in zip(names, loop.results):
                    self.write(f"{name} = {name} + {self.summed(result)}")
            return
        with self.block(f"for {counter} in range({start}, {stop}):"):
            self.emit(loop)
            self.write(f"{_listed(names)} = {_listed(map(self.get, loop.results))}")
            if loop.until is not False:
                with self.block(f"if np.all({self.get(loop.until)}):"):
                    self.write("break")


def _treacherous(routine: Routine) -> set[Node]:
    """The nodes that may have an infinite or undefined slope.

    The library's own choices put finite numbers in place of such results, but a user's need not.
    """
    wild: set[Node] = set()
    found = set()
    for node in routine.nodes:
        op, args = node.op, node.args
        if op in (*CONDITIONS, "loop", "detached") or (op == "where" and node not in routine.graph.unfused):
            continue
        singular = (op in FUNCTIONS and op not in _TAME) or (op == "div" and type(args[1]) is Node)
        if singular or any(arg in wild if type(arg) is Node else not np.isfinite(arg) for arg in args):
            wild.add(node)
            if singular or op in FUNCTIONS or (op == "mul" and type(args[0]) is Node):
                found.add(node)
    # Nothing is differentiated inside a search. An outer loop's node comes after those of the loops within it.
    searching = set()
    for node in reversed(routine.nodes):
        if node.op == "loop" and (node.data.searches or node.scope in searching):
            searching.add(node.data)
    return {node for node in found if node.scope not in searching}


class JaxPrinter(NumPyPrinter):
    """Each number is a scalar, and a loop that is differentiated has a fixed length, so all of JAX applies."""

    module = "jnp"
    over_points = ""

    def __init__(self, routine: Routine, taken: Iterable[str] = ()) -> None:
        super().__init__(routine, taken)
        self.treacherous = _treacherous(routine)
        #: The name and the definition of each guarded function that the statements call.
        self.guarded: dict[str, str] = {}

    def expression(self, node: Node) -> tuple[str, int]:
        op = node.op
        if op == "detached":
            return f"jax.lax.stop_gradient({self.get(node.args[0])})", ATOM
        if node in self.treacherous:
            function = {"mul": "jnp.multiply", "div": "_quotient"}.get(op) or self.function(op)
            self.guarded[f"_guarded_{op}"] = f"_guarded({function})"
            text = f"_guarded_{op}({', '.join(map(self.get, node.args))})", ATOM
        elif op == "div" and node in self.routine.graph.unfused:
            text = f"_quotient({', '.join(map(self.get, node.args))})", ATOM
        else:
            text = super().expression(node)
        return (f"_rounded({text[0]})", ATOM) if node in self.routine.rounded_products else text

    def function(self, name: str) -> str:
        return f"jax.lax.{name}" if name in ("erf", "erfc") else super().function(name)

    def loop(self, loop: TracedLoop) -> None:
        counter, names = self.open_loop(loop)
        start, stop = self.bound(loop.start), self.bound(loop.stop)
        if loop.adds:
            fixed = type(loop.start) is not Node and type(loop.stop) is not Node
            if fixed:
                self.write(f"{counter} = slice({start}, {stop})")
            else:
                wanted = self.fresh("wanted")
                self.write(f"{wanted} = {start} + jnp.arange({loop.most}) < {stop}")
                self.write(f"{counter} = {start} + jnp.where({wanted}, jnp.arange({loop.most}), 0)")
            self.emit(loop)
            for name, result in zip(names, loop.results):
                terms = self.get(result, ATOM) if fixed else f"jnp.where({wanted}, {self.get(result)}, 0.0)"
                self.write(f"{name} = {name} + {terms}.sum()")
            return
        if loop.searches:
            return self.search(loop, counter, names)
        body, carried = self.fresh(f"{loop.name}_body"), self.fresh("carried")
        with self.block(f"def {body}({counter}, {carried}):"):
            self.write(f"{_listed(names)} = {carried}")
            self.emit(loop)
            updated = f"_stack([{', '.join(map(self.get, loop.results))}])"
            if type(loop.start) is Node:
                updated = f"jnp.where({counter} >= {start}, {updated}, {carried})"
            self.write(f"return {updated}")
        self.write(f"{_listed(names)} = jax.lax.fori_loop(0, {loop.most}, {body}, _stack([{', '.join(names)}]))")

    def search(self, loop: TracedLoop, counter: str, names: list[str]) -> None:
        body = self.fresh(f"{loop.name}_body")
        with self.block(f"def {body}({', '.join([counter, *names])}):"):
            self.emit(loop)
            self.write(f"return [{', '.join(map(self.get, loop.results))}], {self.get(loop.until)}")
        ends = f"{self.bound(loop.start)}, {self.bound(loop.stop)}"
        self.write(f"{_listed(names)} = _search({body}, {ends}, [{', '.join(names)}])")


def _listed(items: Any) -> str:
    items = list(items)
    return f"{items[0]}," if len(items) == 1 else ", ".join(items)


#: Names that generated modules use for themselves.
OWN_NAMES = ("DTYPE", "rows", "t")


def python_module(program: Program, *, backend: str = "numpy", dtype: str = "float64") -> str:
    jax = backend == "jax"
    module = "jnp" if jax else "np"
    heading = "\n".join(wrapped(program.heading, 100))
    imports = "import jax\nimport jax.numpy as jnp" if jax else "import numpy as np"
    parts = [f'"""{heading}\n"""\n\nimport math\n\n{imports}']
    if jax and dtype == "float64":
        parts[0] += '\n\njax.config.update("jax_enable_x64", True)  # Without this, JAX computes in float32.'
    parts[0] += f"\n\nDTYPE = {module}.{dtype}"
    taken = [*OWN_NAMES, *program.tables, *(function.routine.name for function in program.functions)]
    printers = [(JaxPrinter if jax else NumPyPrinter)(function.routine, taken).run() for function in program.functions]
    parts += [_wrapper(function, jax) for function in program.functions]
    bodies = list(map(_body, printers, program.functions))
    helpers = [support.ARGUMENTS.format(np=module), support.JAX_SUPPORT if jax else support.NUMPY_SUPPORT]
    if not jax and "_decay(" in "".join(bodies):
        helpers.append(support.NUMPY_DECAY)
    if any(function.steps for function in program.functions):
        helpers.append(support.JAX_STEP if jax else support.NUMPY_STEP)
    parts += [*bodies, *map(str.strip, helpers + (_jax_helpers(printers, "".join(bodies)) if jax else []))]
    parts += [_table(name, table, module) for name, table in program.used_tables().items()]
    return "\n\n\n".join(parts) + "\n"


def _jax_helpers(printers: list[Any], bodies: str) -> list[str]:
    guarded = sorted({f"{name} = {made}" for printer in printers for name, made in printer.guarded.items()})
    helpers = [support.JAX_SEARCH] if " _search(" in bodies else []
    if any(name in bodies for name in ("_rounded(", "_quotient(", "_guarded_div(")):
        helpers.append(support.JAX_ROUNDING)
    return [*helpers, support.JAX_GUARD, "\n".join(guarded)] if guarded else helpers


def _wrapper(function: Function, jax: bool) -> str:
    routine, summary = function.routine, function.summary
    inputs = ", ".join(f"({port.name}, {port.shape})" for port in function.arguments if port.kind == "array")
    steps = [f"{port.name}, {function.steps}" for port in function.arguments if port.kind == "index"]
    indices = "".join(f", _checked_step({step})" for step in steps)
    results = f"_batched(_{routine.name}, [{inputs}], {[out.shape for out in routine.outputs.values()]}{indices})"
    if jax and steps:
        summary += f" A traced step outside 0 to {function.steps - 1} counts as the nearest one."
    signature = f"def {routine.name}({', '.join(port.name for port in function.arguments)}):"
    return "\n    ".join([signature, f'"""{comment_text(summary)}"""', f"return {results}"])


def _body(printer: Any, function: Function) -> str:
    names = [port.name for kind in ("array", "index") for port in function.arguments if port.kind == kind]
    results = [f"[{', '.join(entries)}]" for entries in printer.results.values()]
    closing = f"    return [{', '.join(results)}]"
    if len(closing) > 100:
        folded = (
            textwrap.fill(result + ",", 100, initial_indent=" " * 8, subsequent_indent=" " * 9) for result in results
        )
        closing = "\n".join(["    return [", *folded, "    ]"])
    signature = ", ".join([*names, "rows"] if printer.module == "np" else names)
    # JAX would otherwise trace and compile each loop anew at every call.
    compiles = printer.module == "jnp" and any(loop and not loop.adds for loop in function.routine.scopes)
    return "@jax.jit\n" * compiles + "\n".join([f"def _{function.routine.name}({signature}):", *printer.lines, closing])


def _table(name: str, table: Table, module: str) -> str:
    if table.values.dtype.kind == "i":
        rows, dtype = listed_integers(table.values), "int"
    else:
        rows, dtype = "\n".join(f"    {row!r}," for row in table.values.tolist()), "DTYPE"
        rows = rows.replace("inf", "math.inf").replace("nan", "math.nan")
    return f"# {comment_text(table.summary)}\n{name} = {module}.array([\n{rows}\n], dtype={dtype})"


def numpy_functions(program: Program, dtype: str = "float64") -> dict[str, Callable[..., Any]]:
    """The program's NumPy module, loaded, with its tables shared instead of printed."""
    bare = Program([], program.functions)
    scope: dict[str, Any] = {
        name: table.values.astype(dtype, copy=False) if table.values.dtype.kind == "f" else table.values
        for name, table in program.tables.items()
    }
    exec(compile(python_module(bare, dtype=dtype), "<symlmg>", "exec"), scope)
    return scope
