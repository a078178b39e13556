"""Any result of the library as a list of labelled values, and the conditions under which they hold."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np
import sympy
from sympy.logic.boolalg import Boolean

from symlmg.algebra.gausspoly import GaussPoly
from symlmg.errors import InputError, LimitError
from symlmg.libraries import Duck

from .abbreviation import distinct_parts
from .latex_printer import as_label, as_text
from .new_conditions import open_conditions
from .to_sympy import SHOWN_EFFORT

MOST_TERMS = 200
#: The terms of a symbolic value swell with each step, and factoring many of them takes minutes.
MOST_SWOLLEN_TERMS, MOST_STEPS = 24, 200
MOST_ITEMS = 200
#: Within a result, larger arrays and longer lists are described in words.
SHOWN_ENTRIES, SHOWN_ITEMS = 64, 6
DIGITS = 6


@runtime_checkable
class HasEntries(Protocol, metaclass=Duck):
    def _entries(self) -> list[tuple[str, Any]]: ...


@runtime_checkable
class HasSteps(Protocol, metaclass=Duck):
    def _steps_in_print(self) -> Sequence[Any] | Mapping[str, Any]:
        """Every step or, if their number is a symbol, the general one."""


@runtime_checkable
class HasConditions(Protocol, metaclass=Duck):
    @property
    def conditions(self) -> Sequence[Any]: ...


@runtime_checkable
class IsFunction(Protocol, metaclass=Duck):
    def to_sympy(self, variables: Any = None) -> Any: ...


@dataclass
class Statements:
    #: The left side as LaTeX, and the right as SymPy or as LaTeX.
    equations: list[tuple[str, Any]] = field(default_factory=list)
    conditions: list[Any] = field(default_factory=list)

    def _require(self, conditions: Any) -> None:
        for condition in conditions:
            stated = [as_text(condition)] if isinstance(condition, str) else open_conditions([condition])
            self.conditions += [c for c in stated if c not in self.conditions]

    def add(self, label: str, obj: Any, variables: Any = None, *, is_part: bool = False) -> None:
        """``label`` is a field's name. A part of a result that is too large to print is described, and not refused."""
        if isinstance(obj, HasEntries):
            for name, value in obj._entries():
                if name == "conditions":
                    self._require(value)
                else:
                    self.add(_within(label, name), value, is_part=True)
        elif isinstance(obj, HasSteps):
            self._add_items(label, obj._steps_in_print(), is_part)
        elif isinstance(obj, IsFunction) and isinstance(obj, HasConditions):
            self._add_function(label, obj, variables, is_part)
        elif isinstance(obj, sympy.Basic | sympy.MatrixBase):
            self._add_formula(label, obj, is_part)
        elif isinstance(obj, np.ndarray | np.generic | numbers.Number):
            self._add_array(label, np.asarray(obj), is_part)
        elif isinstance(obj, Mapping | Sequence) and not isinstance(obj, str | bytes):
            self._add_items(label, obj, is_part)
        elif is_part or type(obj).__module__.startswith("symlmg."):
            self.equations.append((label, as_text(str(obj)[:200])))
        else:
            raise InputError(f"obj is a {type(obj).__name__}; give a result of the library, a formula or numbers.")

    def _add_function(self, label: str, function: Any, variables: Any, is_part: bool) -> None:
        if is_part and isinstance(function, GaussPoly):
            is_costly = function.recipe.field.exact and function.recipe.effort > SHOWN_EFFORT
            if is_costly or function.term_count > (SHOWN_ENTRIES if function.free_symbols else SHOWN_ITEMS):
                words = "a long formula" if is_costly else f"a sum of {function.term_count:,} terms"
                self.equations.append((label, as_text(words)))
                return
        if isinstance(function, GaussPoly) and function.recipe.effort < np.inf:
            _require_printable(function)
        formula = function.to_sympy(variables)
        self._require(function.conditions)
        self._add_formula(label, _rounded(formula) if is_part else formula)

    def _add_formula(self, label: str, formula: Any, is_part: bool = False) -> None:
        if isinstance(formula, HasConditions):
            self._require(formula.conditions)
        if isinstance(formula, sympy.Piecewise) and len(formula.args) == 1:
            formula, condition = formula.args[0].args
            self._require(sympy.ordered(sympy.And.make_args(condition)))
        if isinstance(formula, sympy.MatrixBase):
            is_scalar = is_part and formula.shape == (1, 1)
            formula = formula[0] if is_scalar else sympy.ImmutableMatrix(*formula.shape, list(formula))
        if isinstance(formula, sympy.Eq):
            self.equations.append((formula.lhs, formula.rhs))
        elif _is_condition(formula) and formula not in (True, False):
            self.conditions.append(formula)
        else:
            self.equations.append((label, formula))

    def _add_array(self, label: str, array: np.ndarray, is_part: bool) -> None:
        if array.size > (SHOWN_ENTRIES if is_part else SHOWN_ENTRIES**2) or not array.size:
            self.equations.append((label, as_text(f"array of shape {array.shape}")))
        elif array.ndim > 2:
            self._add_items(label, list(array), is_part)
        elif array.dtype.kind in "bUSmM":
            self.equations.append((label, as_text(str(array.tolist()))))
        else:
            try:
                entries = [sympy.sympify(entry, strict=True) for entry in array.ravel().tolist()]
            except sympy.SympifyError:
                raise InputError("obj holds something that is neither a number nor a formula.") from None
            found = sympy.ImmutableMatrix(len(array), array.size // len(array), entries) if array.ndim else entries[0]
            self._add_formula(label, _rounded(found) if array.dtype.kind == "f" else found, is_part)

    def _add_items(self, label: str, items: Any, is_part: bool) -> None:
        if isinstance(items, list) and items and _is_numeric(items):
            self._add_array(label, np.array(items), is_part)
        elif len(items) > (SHOWN_ITEMS if is_part else MOST_ITEMS) and not _are_conditions(items):
            if not is_part:
                raise LimitError(f"obj has {len(items):,} items, past the limit of {MOST_ITEMS} for print; pick some.")
            self.equations.append((label, as_text(f"sequence of {len(items)}")))
        elif isinstance(items, Mapping):
            for key, item in items.items():
                self.add(_within(label, str(key)), item, is_part=is_part)
        else:
            names = getattr(items, "_fields", None)
            for i, item in enumerate(items):
                if item is not None:
                    self.add(_within(label, names[i]) if names else _indexed(label, i), item, is_part=is_part)

    def labelled(self, name: str | None) -> list[tuple[str, Any]]:
        """With LaTeX on the left. ``name`` stands in for the label of the whole."""
        if name is not None and not any(isinstance(label, str) and label[:1] in "[" for label, _ in self.equations):
            raise InputError("name is for one formula, and obj's have their own; leave name out, or pass one field.")

        formulas = (value for _, value in self.equations if not isinstance(value, str))
        taken = {str(part) for part in distinct_parts(formulas) if isinstance(part, sympy.Symbol | sympy.MatrixSymbol)}
        whole = name or next((letter for letter in "fghFGH" if letter not in taken), r"\mathcal{F}")

        def left(label: Any) -> str:
            if not isinstance(label, str):
                return sympy.latex(label)
            if label and label[0] != "[":
                return as_label(label)
            return whole if not label else f"{{{whole}}}_{{{label[1:-1]}}}"

        return [(left(label), value) for label, value in self.equations]


def _require_printable(function: GaussPoly) -> None:
    steps = function.recipe.effort if function.free_symbols else 0
    most = MOST_SWOLLEN_TERMS if steps > MOST_SWOLLEN_TERMS else MOST_TERMS
    if steps > MOST_STEPS:
        excess = f"is a formula over {steps:,} steps, past the limit of {MOST_STEPS}"
    elif function.term_count > most:
        excess = f"has {function.term_count:,} terms, past the limit of {most}"
    else:
        return
    raise LimitError(f"obj {excess} for print; show its recurrence instead, or let the horizon be a symbol.")


def _within(label: str, name: str) -> str:
    """The index of an item goes to the end of its fields' names."""
    stem, bracket, index = label.partition("[")
    name = f"{stem} {name}".strip()
    return name if not bracket else f"{name[:-1]},{index}" if name.endswith("]") else f"{name}[{index}"


def _indexed(label: str, i: int) -> str:
    return f"{label[:-1]},{i}]" if label.endswith("]") else f"{label}[{i}]"


def _is_condition(item: Any) -> bool:
    return isinstance(item, Boolean) and not isinstance(item, sympy.Expr)


def _are_conditions(items: Any) -> bool:
    return isinstance(items, tuple | list) and all(map(_is_condition, items))


def _is_numeric(items: list[Any]) -> bool:
    try:
        return all(isinstance(item, list | int | float) for item in items) and np.array(items).dtype.kind in "if"
    except ValueError:
        return False


def _rounded(formula: Any) -> Any:
    return formula.xreplace({number: sympy.Float(number, DIGITS) for number in formula.atoms(sympy.Float)})
