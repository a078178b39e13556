"""What a check found."""

from dataclasses import dataclass

from symlmg.fields import Array
from symlmg.models.records import Record


@dataclass(frozen=True, eq=False, repr=False)
class Check(Record):
    """The outcome of ``check``. It is true when ``ok``.

    Attributes
    ----------
    ok : at every probe, the method resolved the value to the tolerance, and found no error beyond its resolution there
    max_error : the largest difference at the probes
    resolution : the method's own largest error, estimated by running it twice in different ways
    scale : the largest size of the value at the probes
    method : "grid", "quadrature", "monte carlo", or for a finite system "residual"
    verdict : the outcome in words
    """

    ok: bool
    max_error: float
    resolution: float
    scale: float
    method: str
    verdict: str

    def __bool__(self) -> bool:
        return self.ok


def judged(
    method: str, errors: Array, resolutions: Array, scale: float, tolerance: float, *, resolved: object, agrees: object
) -> Check:
    if not resolved:
        verdict = f"unresolved: the method's own error is above the tolerance of {tolerance:g} times the scale"
    else:
        verdict = "agrees to within the resolution" if agrees else "differs by more than the resolution"
    return Check(bool(resolved and agrees), float(errors.max()), float(resolutions.max()), scale, method, verdict)
