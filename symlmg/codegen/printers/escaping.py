"""Users' text as names and comments that are safe in generated code."""

import keyword
import re
import textwrap
import unicodedata
from collections.abc import Iterable
from typing import Any

from symlmg.fields import Array
from symlmg.fields.trace import FUNCTIONS

_C_KEYWORDS = """
    float int
    auto bool case catch char const constexpr default delete do double enum explicit export extern false friend goto
    inline long mutable namespace new noexcept nullptr operator private protected public register restrict short
    signed sizeof static struct switch template this throw true typedef typeid typename typeof union unsigned using
    virtual void volatile asm alignas alignof bitand bitor compl concept decltype requires xor and_eq or_eq xor_eq
    not_eq wchar_t char8_t char16_t char32_t consteval constinit const_cast static_cast dynamic_cast
    reinterpret_cast static_assert thread_local co_await co_return co_yield typeof_unqual contract_assert
"""
#: Macros of C's headers and compilers that take no arguments, other than those in capitals.
_MACROS = """
    I complex imaginary noreturn errno math_errhandling stdin stdout stderr linux unix sun mips sparc i386 PI
    L_tmpnam L_tmpnam_s L_ctermid L_cuserid P_tmpdir h_addr h_errno sched_priority
"""
#: The same by their beginnings: constants of <math.h>, and members of structures in <signal.h> and <sys/stat.h>.
_MACRO_PREFIXES = re.compile(r"M_|s[ai]_[a-z]|sigev_|st_[acm]time")
#: Names that generated code uses.
_IN_USE = "range slice np jnp jax lax math main isnan isinf isfinite signbit"
_C_HEADERS = """
    assert complex ctype errno features fenv float inttypes iso646 limits locale math setjmp signal stdalign stdarg
    stdatomic stdbit stdbool stdckdint stddef stdint stdio stdlib stdnoreturn string tgmath threads time uchar wchar
    wctype
"""
#: A file of one of these names would be included or imported in place of the real one.
STANDARD_FILES = frozenset([*(f"{name}.c" for name in _C_HEADERS.split()), "jax.py", "math.py", "numpy.py"])
RESERVED = frozenset(
    [*keyword.kwlist, *f"{_C_KEYWORDS} {_MACROS} {_IN_USE}".split(), *FUNCTIONS, *(name + "f" for name in FUNCTIONS)]
)


def identifier(text: Any, taken: Iterable[str] = ()) -> str:
    """A name like ``text`` that is safe in Python, C and C++, and differs from those ``taken``."""
    letters = []
    for letter in str(text):
        described = unicodedata.name(letter, "")
        letters.append(described.split()[-1].lower() if described.startswith("GREEK") else letter)
    stem = re.sub(r"[^A-Za-z0-9]+", "_", "".join(letters))[:40].strip("_") or "p"
    # Capitals may be macros, or tables of the generated code.
    stem = stem.lower() if (stem.isupper() and len(stem) > 2) or re.match("[A-Z]{3}", stem) else stem
    stem = "p" + stem if stem[0].isdigit() or _MACRO_PREFIXES.match(stem) else stem
    name, used, count = stem + "_" if stem in RESERVED else stem, set(taken), 1
    while name in used:
        count += 1
        name = f"{stem}_{count}"
    return name


def is_reserved(name: str) -> bool:
    return name in RESERVED or name in ("si_value", "sigev_value")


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
