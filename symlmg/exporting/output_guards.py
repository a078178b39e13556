"""What keeps an exported linear controller's output finite and within its limits."""

from collections.abc import Iterable
from functools import reduce
from operator import and_
from typing import Any

from symlmg.algebra.numeric.function_programs import Emitter
from symlmg.errors import InputError
from symlmg.fields import Array
from symlmg.fields.trace import is_finite
from symlmg.inputs.limits import read_limits, read_safe
from symlmg.models.policies import GaussianPolicy
from symlmg.optimise.box_newton import clipped

from .options import Options, feedback_at

SAFE = "If the state or the control is not finite, the control is the safe one."


def all_of(conditions: Iterable[Any]) -> Any:
    return reduce(and_, conditions, True)


def safe_control(options: Options, limits: Array) -> Array:
    return read_safe(options.safe, limits)


def finite_state(emitter: Emitter, x: Array) -> tuple[Array, Any]:
    """``x``, or zeros if it is not finite, so that derivatives stay finite; and whether it is."""
    sound = all_of(map(is_finite, x))
    return emitter.where(sound, x, 0.0), sound


def guarded(emitter: Emitter, u: Array, sound: Any, limits: Any, options: Options) -> Array:
    bounds = read_limits(limits, len(u))
    sound &= all_of(map(is_finite, u))
    within = u if limits is None else clipped(u, *bounds.astype(object))
    return emitter.where(sound, within, safe_control(options, bounds))


def affine_control(emitter: Emitter, policy: GaussianPolicy, x: Array, t: Any, options: Options, sound: Any) -> Array:
    """The policy's control within its limits, or the safe one unless ``sound`` holds."""
    if policy.K is None:
        raise InputError("The policy has no gain K, so its number of states is unknown; give it one, even of zeros.")
    limits = policy.limits if options.limits is None else options.limits
    return guarded(emitter, feedback_at(emitter, policy, x, t), sound, limits, options)
