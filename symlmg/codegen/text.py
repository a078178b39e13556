"""Users' text as names and comments that are safe in generated code."""

import keyword
import re
import textwrap
import unicodedata
from collections.abc import Iterable
from typing import Any

from ..fields import Array
from ..fields.trace import FUNCTIONS

_C_KEYWORDS = """
    float int
    auto bool case catch char const constexpr default delete do double enum explicit export extern false friend goto
    inline long mutable namespace new noexcept nullptr operator private protected public register restrict short
    signed sizeof static struct switch template this throw true typedef typeid typename typeof union unsigned using
    virtual void volatile asm alignas alignof bitand bitor compl concept decltype requires xor and_eq or_eq xor_eq
    not_eq wchar_t char8_t char16_t char32_t consteval constinit const_cast static_cast dynamic_cast
    reinterpret_cast static_assert thread_local co_await co_return co_yield
"""
#: Macros of C compilers, and names that generated code uses.
_IN_USE = "linux unix errno math_errhandling range slice np jnp jax lax math main isnan isinf isfinite signbit"
RESERVED = frozenset(
    [*keyword.kwlist, *_C_KEYWORDS.split(), *_IN_USE.split(), *FUNCTIONS, *(name + "f" for name in FUNCTIONS)]
)


def identifier(text: Any, taken: Iterable[str] = ()) -> str:
    """A name like ``text`` that is safe in Python, C and C++, and differs from those ``taken``."""
    letters = []
    for letter in str(text):
        described = unicodedata.name(letter, "")
        letters.append(described.split()[-1].lower() if described.startswith("GREEK") else letter)
    stem = re.sub(r"[^A-Za-z0-9]+", "_", "".join(letters)).strip("_")[:40] or "p"
    # Capitals may be macros of <math.h>, or tables of the generated code.
    stem = stem.lower() if stem.isupper() and len(stem) > 2 else stem
    stem = "p" + stem if stem[0].isdigit() or stem[:2] == "M_" else stem
    name, used, count = stem + "_" if stem in RESERVED else stem, set(taken), 1
    while name in used:
        count += 1
        name = f"{stem}_{count}"
    return name


def comment_text(text: Any) -> str:
    """One line of ASCII that can end no comment or string, and holds no trigraph or line continuation."""
    plain = str(text).encode("ascii", "backslashreplace").decode()
    plain = re.sub(r"""[^ -~]|[\\"?]""", "_", plain)
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)", " ", plain)


def wrapped(lines: list[str], width: int) -> list[str]:
    """Lines of a heading, made safe and folded."""
    folded = []
    for line in map(comment_text, lines):
        indent = " " * (len(line) - len(line.lstrip()))
        folded += textwrap.wrap(line, width, subsequent_indent=indent * 2, break_on_hyphens=False) or [""]
    return folded


def listed_integers(values: Array) -> str:
    return textwrap.fill(", ".join(map(str, values.tolist())), 100, initial_indent="    ", subsequent_indent="    ")
