"""Final costs so heavy that they act as constraints.

Beside one, a sweep rounds the running costs away, and the dynamics' curvature allows only tiny steps. The optimum
hardly moves once the weight is large, so it is found under lighter weights, and then only pinned to its target.
"""

from dataclasses import replace

from .descent import CONVERGED
from .descent_run import Search
from .kinks import Descent

#: Past this ``Sizes.stiffness``, a descent may fail; past the second, it cannot be trusted if it does not.
STIFF, STIFFEST = 1e5, 1e12
#: The stiffness at each stage of the approach.
STAGES = (1e3, 1e6, 1e9, 1e11)
PINNING_ITERATIONS = 30


def _lighter(descent: Descent, weight: float) -> Descent:
    return replace(descent, numbers=descent.numbers._replace(final_weight=weight), spent=0, second_order=False)


def approached(descent: Descent, start: Search, stiff: Search) -> Search:
    """The optimum by way of lighter final weights, or ``stiff``, the direct result, if that is no worse."""
    light, weight, iterations = start, 1.0, 0
    for stiffness in STAGES:
        weight = min(weight * stiffness / (stiff if light is start else light).stiffness, 1.0)
        light = _lighter(descent, weight).run(replace(light.copy(), iterations=0))
        iterations += light.iterations
        if not (light.converged and light.stiffness > 0):
            return stiff
    pinned = replace(_lighter(descent, 1.0), max_iterations=PINNING_ITERATIONS).run(light.copy())
    if abs(pinned.cost - light.cost) <= max(descent.tolerance, 1e-7) * light.stake:
        # No weight can do better than the lighter one did.
        return replace(pinned, gains=light.gains, status=CONVERGED, iterations=iterations)
    if pinned.cost < stiff.cost - descent.tolerance * stiff.stake:
        return replace(_lighter(descent, 1.0).run(pinned), iterations=iterations)
    return stiff
