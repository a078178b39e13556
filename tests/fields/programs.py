"""Random staged functions, with every kind of branch, loop, jump and variable."""

import random

HEAD = """
import numpy as np
from symlmg.fields.staging import staged, subroutine
"""
#: ``data`` has a run-time length, ``big`` is too large to unroll, and ``v`` and ``w`` are plain arrays.
START = """
    a, b, j, flag = data[0], 0.5, n, data[1] > 0
    v, w = field.zeros(3) + data[2], big * 1.0
    held = field.buffer(4)
"""
RESULT = "a + 2 * b + j + v[0] - v[2] + held[1] + w[1, 2] + (1.0 if flag else 0.0)"


class Writer:
    def __init__(self, seed, callees):
        self.random = random.Random(seed)
        self.callees = callees

    def pick(self, *forms):
        """Fills each of <x>, <i> and <c> with a number, an index and a condition."""
        text = self.random.choice(forms)
        for mark, part in (("<x>", self.number), ("<i>", self.index), ("<c>", self.condition)):
            while mark in text:
                text = text.replace(mark, part(), 1)
        return text

    def index(self):
        return self.pick("0", "1", "2", "j % 3", "n % 3", "(j // 2) % 3", "abs(j - n) % 3", "max(min(j, 2), 0)")

    def number(self):
        leaves = "a", "b", "0.25", "-1.5", "data[<i>]", "held[<i>]", "v[1]", "big[<i>, <i>]", "w[2, 1]", "float(j % 5)"
        joined = "(<x> - <x>)", "(<x> * 0.5)", "(<x> if <c> else <x>)", "min(<x>, <x>)", "abs(<x>)", "(-<x>)"
        return self.pick(*leaves, *joined)

    def condition(self):
        return self.pick("a < b", "flag", "j % 2 == 0", "<x> > <x>", "j != n", "(<c> and <c>)", "(not <c> or <c>)")

    def simple(self):
        return self.pick(
            *["a = <x>", "b += <x>", "a, b = b, a", "j += 1", "j = n - j", "j = <i>", "flag = <c>"],
            *["held[<i>] = <x>", "data[<i>] -= <x>", "held[1:] = held[:3] + 1", "big[<i>] = big[:, <i>] - <x>"],
            *["v = v[::-1] * 0.5 + <x>", "v = held[:3] + v", "data[:3] = v", "v = np.array([a, 0.0, b])"],
            *["w = w.T - big", "big[...] = w * 0.5", "w = w @ big / 16", "w = w * 0.5 if <c> else w + 1.0"],
            *[f"a = {name}(field, data, big, <i>)" for name in self.callees],
        )

    def block(self, depth, in_loop):
        lines = []
        for _ in range(self.random.randint(1, 3) + 2 * (depth == 0)):
            kind = self.random.random() + 0.15 * depth
            if kind < 0.25:
                lines += [self.pick("if <c>:"), *self.block(depth + 1, in_loop)]
                lines += ["else:", *self.block(depth + 1, in_loop)] if self.random.random() < 0.5 else []
            elif kind < 0.45:
                ranges = "range(2)", "range(n)", "field.range(3)", "reversed(range(<i>))", "range(n, 0, -2)"
                lines += [f"for t{depth} in {self.pick(*ranges)}:", f"    j += t{depth}", *self.block(depth + 1, True)]
            elif kind < 0.5:
                lines += [f"k{depth} = 0", self.pick(f"while k{depth} < 3 and <c>:"), f"    k{depth} += 1"]
                lines += self.block(depth + 1, True)
            elif kind < 0.7:
                lines += [self.pick("if <c>:"), "    " + self.pick("return <x>", *["break", "continue"] * 2 * in_loop)]
            else:
                lines.append(self.simple())
        return ["    " + line for line in lines]


def source(seed):
    """A module whose function ``main(field, data, big, n)`` may call two others."""
    text, names = HEAD, []
    for name, mark, depth in (("copied", "staged", 2), ("called", "subroutine", 2), ("main", "staged", 0)):
        body = "\n".join(Writer(f"{seed} {name}", names).block(depth, False))
        text += f"\n@{mark}\ndef {name}(field, data, big, n):{START}{body}\n    return {RESULT}\n"
        names.append(name)
    return text
