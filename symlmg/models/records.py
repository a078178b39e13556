"""What all models and results share: they are frozen, pickle, print well and take values for their symbols."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Generic, Protocol, Self, TypeVar, overload, runtime_checkable

import numpy as np

from symlmg.fields import Kind, kind_of, symbols_in
from symlmg.inputs.substitution import read_values, substitute
from symlmg.inputs.types import Symbolic, Values
from symlmg.libraries import Duck, is_sympy

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Record:
    """Subclasses are frozen dataclasses; fields that are None or have ``repr=False`` are not shown.

    The ``conditions`` of a record that has any are shown last.
    """

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                value.setflags(write=False)

    def _set(self, **fields: Any) -> None:
        vars(self).update(fields)

    def _items(self) -> list[tuple[str, Any]]:
        return [(field.name, getattr(self, field.name)) for field in dataclasses.fields(self)]

    def _shown(self) -> list[tuple[str, Any]]:
        return [(field.name, getattr(self, field.name)) for field in dataclasses.fields(self) if field.repr]

    def _entries(self) -> list[tuple[str, Any]]:
        entries = {name: value for name, value in self._shown() if value is not None and name != "conditions"}
        if conditions := getattr(self, "conditions", ()):
            entries["conditions"] = _Conditions(conditions)
        return list(entries.items())

    def __getstate__(self) -> dict[str, Any]:
        return dict(self._items())

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._set(**state)
        Record.__post_init__(self)

    def __repr__(self) -> str:
        entries = [f"{name}={_text(value)}" for name, value in self._entries()]
        if len(line := f"{type(self).__name__}({', '.join(entries)})") <= 100 and "\n" not in line:
            return line
        body = "".join("    " + entry.replace("\n", "\n" + " " * (5 + entry.index("="))) + ",\n" for entry in entries)
        return f"{type(self).__name__}(\n{body})"

    def _latex(self, printer: Any) -> str:
        return typeset(self)

    def _repr_latex_(self) -> str:
        rows = (rf"\text{{{name.replace('_', ' ')}}} &= {_latex(value)}" for name, value in self._entries())
        body = r" \\ ".join([rf"& \textbf{{{type(self).__name__}}}", *rows])
        return rf"$\displaystyle \begin{{aligned}} {body} \end{{aligned}}$"


class Model(Record):
    """A record whose fields may hold symbols."""

    @cached_property
    def kind(self) -> Kind:
        return kind_of(*(value for _, value in self._items() if _holds_numbers(value)))

    @cached_property
    def free_symbols(self) -> frozenset[Any]:
        return symbols_in(*(value for _, value in self._items()))

    def subs(self, values: Values) -> Self:
        """A copy with ``values`` for its symbols, keyed by symbol or by name."""
        matched = read_values(values, self.free_symbols)
        if not matched:
            return self
        return dataclasses.replace(self, **{name: substitute(value, matched) for name, value in self._items()})


@dataclasses.dataclass(frozen=True)
class _Conditions:
    """Inequalities as they print: each one in full, unless there are pages of them."""

    inequalities: Sequence[Any]
    MOST_SHOWN = 40

    def __iter__(self) -> Iterator[Any]:
        return iter(self.inequalities)

    def _spelled(self, spell: Callable[[Any], str], words: str) -> list[str]:
        rest = len(self.inequalities) - self.MOST_SHOWN
        return [*map(spell, self.inequalities[: self.MOST_SHOWN]), *[words % f"and {rest} more"] * (rest > 0)]

    def __repr__(self) -> str:
        texts = self._spelled(_text, "<%s>")
        return "[" + (", " if sum(map(len, texts)) < 80 else ",\n ").join(texts) + "]"

    def _repr_latex_(self) -> str:
        return r",\quad ".join(self._spelled(_latex, r"\text{%s}"))


@runtime_checkable
class _Displayed(Protocol, metaclass=Duck):
    def _repr_latex_(self) -> str: ...


def typeset(result: object) -> str:
    from symlmg.algebra.symbolic.typesetting import latex

    return latex(result)


def _holds_numbers(value: Any) -> bool:
    return value is not None and isinstance(value, np.ndarray | tuple | Symbolic)


def _summary(value: Any) -> str | None:
    """A description in words of a value that is too long to show."""
    if isinstance(value, np.ndarray) and (value.size > 64 or value.ndim > 2):
        return f"array of shape {value.shape}"
    if isinstance(value, tuple) and len(value) > 6:
        return f"sequence of {len(value)}"
    if is_sympy(value):
        import sympy

        # Each matrix symbol brings its name and its two sizes.
        most = 2400 if value.has(sympy.MatrixSymbol) else 600
        if sum(1 for _ in zip(range(most), sympy.preorder_traversal(value))) == most:
            return "long formula"
    return None


def _text(value: Any) -> str:
    if summary := _summary(value):
        return f"<{summary}>"
    if isinstance(value, np.ndarray):
        return np.array2string(value, precision=6, separator=", ", formatter={"object": str})
    return f"{value:.6g}" if isinstance(value, float) else repr(value)


def _latex(value: Any) -> str:
    import sympy

    if summary := _summary(value):
        return rf"\text{{{summary}}}"
    if isinstance(value, np.ndarray | float) and np.size(value):
        value = sympy.Matrix(value) if np.ndim(value) else sympy.sympify(np.asarray(value).item(), strict=True)
        value = value.xreplace({number: sympy.Float(number, 6) for number in value.atoms(sympy.Float)})
    if isinstance(value, sympy.Basic | sympy.MatrixBase):
        return sympy.latex(value)
    if isinstance(value, _Displayed):
        return value._repr_latex_().strip("$")
    return sympy.latex(_text(value))


class Timeline(Sequence[T], Generic[T]):
    """One item for each step, made when it is asked for. Only the last few are kept."""

    KEPT = 4

    def __init__(self, make: Callable[[int], T], length: int, what: str) -> None:
        self._make, self._length, self._what = make, length, what
        self._kept: dict[int, T] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._make, self._length, self._what)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(self._length))

    def __repr__(self) -> str:
        return f"<{self._what} for t = 0 to {self._length - 1}>"

    def _latex(self, printer: Any) -> str:
        return typeset(self)

    def _repr_latex_(self) -> str:
        return rf"$\text{{{self._what} for }} t = 0, \dots, {self._length - 1}$"

    @overload
    def __getitem__(self, t: int) -> T: ...

    @overload
    def __getitem__(self, t: slice) -> list[T]: ...

    def __getitem__(self, t: int | slice) -> T | list[T]:
        if isinstance(t, slice):
            return [self[i] for i in range(self._length)[t]]
        if not -self._length <= t < self._length:
            raise IndexError(f"t is {t}; there are {self._what} for t = 0 to {self._length - 1}.")
        t, kept = range(self._length)[t], self._kept
        if t not in kept:
            kept = self._kept = dict([*list(kept.items())[1 - self.KEPT :], (t, self._make(t))])
        return kept[t]
