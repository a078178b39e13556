"""The outcome of checking theorems on one model."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Finding:
    """A theorem's largest violation, relative to the sizes involved, and the violation that rounding excuses."""

    name: str
    error: float
    tolerance: float

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance


def agreement(name: str, found: Any, expected: Any, tolerance: float = 1e-8, scale: float = 0.0) -> Finding:
    found, expected = np.asarray(found, dtype=float), np.asarray(expected, dtype=float)
    size = max(abs(expected).max(initial=0), abs(found).max(initial=0), scale, 1e-300)
    return Finding(name, float(abs(found - expected).max(initial=0) / size), tolerance)


@dataclass(frozen=True, repr=False)
class Report:
    """It is true when every finding is ``ok``. Index it by a finding's name."""

    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        return all(finding.ok for finding in self.findings)

    def __bool__(self) -> bool:
        return self.ok

    def __getitem__(self, name: str) -> Finding:
        return {finding.name: finding for finding in self.findings}[name]

    def __repr__(self) -> str:
        return "\n".join(f"{'holds' if f.ok else 'FAILS'}  {f.name:<34} error {f.error:.0e}" for f in self.findings)
