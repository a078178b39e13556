"""Printing a program as a Python module that needs only NumPy, or only JAX."""

import textwrap
from collections.abc import Callable
from typing import Any

import numpy as np

from ..fields.trace import Loop, Node
from .printing import ATOM, PRODUCT, Printer
from .program import Function, Program, Table
from .text import comment_text, listed_integers, wrapped

_RENAMED = {name: "arc" + name[1:] for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh", "atan2")}
_RENAMED |= {"decay": "exp", "pow": "power", "fabs": "abs"}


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
            return f"np.stack(np.broadcast_arrays({', '.join(map(self.get, node.args))}))", ATOM
        if node.op == "dot":
            return f"{node.data[0].name}[{self.get(node.args[0])}] @ {self.get(node.args[1])}", PRODUCT
        return super().expression(node)

    def summed(self, node: Any) -> str:
        """Over the rows; a product of two full arrays is never formed."""
        if node.op == "mul" and all(getattr(arg, "op", None) in ("dot", "decay") for arg in node.args):
            return f'np.einsum("jp,jp->p", {self.get(node.args[0])}, {self.get(node.args[1])})'
        return f"{self.get(node, ATOM)}.sum(axis=0)"

    def assign(self, name: str, text: str, *, condition: bool = False, variable: bool = False) -> None:
        self.write(f"{name} = {text}")

    def logic(self, op: str, args: list[str]) -> str:
        return f"~{args[0]}" if op == "not" else f" {'&' if op == 'and' else '|'} ".join(args)

    def choice(self, condition: str, then: str, otherwise: str) -> tuple[str, int]:
        return f"{self.module}.where({condition}, {then}, {otherwise})", ATOM

    def call(self, function: str, args: str) -> str:
        if function in ("erf", "erfc"):
            return f"np.vectorize(math.{function}, otypes=[DTYPE])({args})"
        return f"{self.module}.{_RENAMED.get(function, function)}({args})"

    def loop(self, loop: Loop) -> None:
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


class JaxPrinter(NumPyPrinter):
    """Each number is a scalar, and loops have a fixed length, so every JAX transformation applies."""

    module = "jnp"
    over_points = ""

    def expression(self, node: Node) -> tuple[str, int]:
        if node.op == "detached":
            return f"jax.lax.stop_gradient({self.get(node.args[0])})", ATOM
        return super().expression(node)

    def call(self, function: str, args: str) -> str:
        return f"jax.lax.{function}({args})" if function in ("erf", "erfc") else super().call(function, args)

    def loop(self, loop: Loop) -> None:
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

    def search(self, loop: Loop, counter: str, names: list[str]) -> None:
        body = self.fresh(f"{loop.name}_body")
        with self.block(f"def {body}({', '.join([counter, *names])}):"):
            self.emit(loop)
            self.write(f"return [{', '.join(map(self.get, loop.results))}], {self.get(loop.until)}")
        ends = f"{self.bound(loop.start)}, {self.bound(loop.stop)}"
        self.write(f"{_listed(names)} = _search({body}, {ends}, [{', '.join(names)}])")


def _listed(items: Any) -> str:
    items = list(items)
    return f"{items[0]}," if len(items) == 1 else ", ".join(items)


_ARGUMENTS = '''
def _argument(value, shape):
    """An array of floats whose last axes have this shape. Axes of length one may be left out."""
    array = {np}.asarray(value, dtype=DTYPE)
    if array.shape[array.ndim - len(shape) :] == shape:
        return array
    if math.prod(shape) == 1:
        return array.reshape(array.shape + shape)
    raise ValueError(f"Expected an array whose last axes have shape {{shape}}, got {{array.shape}}.")
'''

_NUMPY_SUPPORT = '''
def _slices(start, stop, size):
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))


def _batched(body, inputs, shapes, *indices):
    """Run `body` on pieces of the broadcast inputs that fit in the processor's cache."""
    arrays = [(_argument(value, shape), shape) for value, shape in inputs]
    batch = np.broadcast_shapes(*(array.shape[: array.ndim - len(shape)] for array, shape in arrays))
    count = math.prod(batch)
    arrays = [np.broadcast_to(array, batch + shape).reshape(count, *shape) for array, shape in arrays]
    outputs = [np.empty((count, math.prod(shape)), DTYPE) for shape in shapes]
    for piece in _slices(0, count, 2048):
        columns = [np.ascontiguousarray(np.moveaxis(array[piece], 0, -1)) for array in arrays]
        with np.errstate(all="ignore"):
            results = body(*columns, *indices, rows=16000 // (piece.stop - piece.start))
        for output, entries in zip(outputs, results):
            for i, entry in enumerate(entries):
                output[piece, i] = entry
    outputs = [output.reshape(batch + shape)[()] for output, shape in zip(outputs, shapes)]
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
'''

_JAX_SUPPORT = '''
def _stack(entries):
    return jnp.stack([jnp.asarray(entry, DTYPE) for entry in entries])


def _batched(body, inputs, shapes, *indices):
    """Map `body` over the broadcast inputs."""
    arrays = [(_argument(value, shape), shape) for value, shape in inputs]
    batch = jnp.broadcast_shapes(*(array.shape[: array.ndim - len(shape)] for array, shape in arrays))
    arrays = [jnp.broadcast_to(array, batch + shape).reshape(-1, *shape) for array, shape in arrays]
    each = jax.vmap(lambda *one: [_stack(entries) for entries in body(*one, *indices)], axis_size=math.prod(batch))
    results = each(*arrays)
    outputs = [result.reshape(batch + shape) for result, shape in zip(results, shapes)]
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
'''

_JAX_SEARCH = '''
def _search(body, start, stop, state):
    """Repeat `state, done = body(counter, *state)` until done. The result counts as a constant for derivatives."""

    def advance(carried):
        counter, state, _ = carried
        state, done = body(counter, *state)
        return counter + 1, jax.lax.stop_gradient(_stack(state)), jnp.asarray(done, bool)

    first = jnp.asarray(start, int), jax.lax.stop_gradient(_stack(state)), jnp.asarray(False)
    return jax.lax.while_loop(lambda carried: (carried[0] < stop) & ~carried[2], advance, first)[1]
'''

_STEP = """
def _checked_step(t, steps):
    if {concrete}not 0 <= t < steps:
        raise ValueError(f"t is {{t}}; give a step from 0 to {{steps - 1}}.")
    return {result}
"""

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
    parts += [_wrapper(function) for function in program.functions]
    parts += [_body((JaxPrinter if jax else NumPyPrinter)(f.routine, taken), f) for f in program.functions]
    parts += [_ARGUMENTS.format(np=module).strip(), (_JAX_SUPPORT if jax else _NUMPY_SUPPORT).strip()]
    if jax and any(loop and loop.searches for function in program.functions for loop in function.routine.scopes):
        parts.append(_JAX_SEARCH.strip())
    if any(function.steps for function in program.functions):
        concrete, result = ("isinstance(t, int) and ", "jnp.clip(t, 0, steps - 1)") if jax else ("", "t")
        parts.append(_STEP.format(concrete=concrete, result=result).strip())
    parts += [_table(name, table, module) for name, table in program.used_tables().items()]
    return "\n\n\n".join(parts) + "\n"


def _wrapper(function: Function) -> str:
    routine = function.routine
    inputs = ", ".join(f"({port.name}, {port.shape})" for port in function.arguments if port.kind == "array")
    indices = "".join(
        f", _checked_step({port.name}, {function.steps})" for port in function.arguments if port.kind == "index"
    )
    return (
        f"def {routine.name}({', '.join(port.name for port in function.arguments)}):\n"
        f'    """{comment_text(function.summary)}"""\n'
        f"    return _batched(_{routine.name}, [{inputs}], {[out.shape for out in routine.outputs.values()]}{indices})"
    )


def _body(printer: NumPyPrinter, function: Function) -> str:
    names = [port.name for kind in ("array", "index") for port in function.arguments if port.kind == kind]
    printer.run()
    results = [f"[{', '.join(entries)}]" for entries in printer.results.values()]
    closing = f"    return [{', '.join(results)}]"
    if len(closing) > 100:
        folded = (
            textwrap.fill(result + ",", 100, initial_indent=" " * 8, subsequent_indent=" " * 9) for result in results
        )
        closing = "\n".join(["    return [", *folded, "    ]"])
    signature = ", ".join([*names, "rows"] if printer.module == "np" else names)
    return "\n".join([f"def _{function.routine.name}({signature}):", *printer.lines, closing])


def _table(name: str, table: Table, module: str) -> str:
    if table.values.dtype.kind == "i":
        rows, dtype = listed_integers(table.values), "int"
    else:
        rows, dtype = "\n".join(f"    {row!r}," for row in table.values.tolist()), "DTYPE"
        rows = rows.replace("inf", "math.inf")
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
