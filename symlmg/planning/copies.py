"""Private copies of a Gymnasium environment, with its wrappers and without its graphics."""

import copy
import pickle
import random
import re
from typing import Any

import numpy as np

from symlmg.errors import InputError

#: Gymnasium's wrappers that draw, record or check, and change no step.
ONLOOKERS = (
    "HumanRendering",
    "RenderCollection",
    "RecordVideo",
    "RecordEpisodeStatistics",
    "PassiveEnvChecker",
    "OrderEnforcing",
)
#: The names under which environments keep what they draw with.
GRAPHICS = re.compile("screen|window|clock|surf|view|render|display|canvas|font|fig|im(a?)g")
#: What no step changes, and is slow to copy.
FIXED = re.compile("P|_?(cached_)?spec|_?metadata|_saved_kwargs|_ezpickle_.*")


def layers_of(env: Any) -> list[Any]:
    """The outermost wrapper first, and the bare environment last."""
    layers = [env]
    while layers[-1] is not env.unwrapped:
        layers.append(layers[-1].env)
    return layers


def is_one_of(layer: Any, *names: str) -> bool:
    """Whether it derives from one of these classes of Gymnasium's, which need not be imported for that."""
    return any(kind.__name__ in names and kind.__module__.startswith("gym") for kind in type(layer).__mro__)


def is_stock(layer: Any) -> bool:
    return type(layer).__module__.startswith("gym")


def _awaits_reset(layer: Any) -> bool:
    return vars(layer).get("_has_reset") is False or vars(layer).get("_elapsed_steps", 0) is None


def _draws(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] in ("pygame", "matplotlib")


class Copier:
    """Copies attribute by attribute, because ``deepcopy`` builds some environments anew and so loses their state."""

    def __init__(self, env: Any, rng: np.random.Generator) -> None:
        given, self.rng = layers_of(env), rng
        if any(map(_awaits_reset, given)):
            raise InputError("The environment has not been reset; call its reset() first.")
        if any(is_one_of(layer, "AddRenderObservation") for layer in given):
            raise InputError("The environment's observations are pictures, and planning draws none; unwrap it.")
        self.layers: list[Any] = []
        copies: dict[int, Any] = {}
        for layer in reversed(given):
            if not (is_stock(layer) and is_one_of(layer, *ONLOOKERS)):
                self.layers.insert(0, object.__new__(type(layer)))
            copies[id(layer)] = self.layers[0]
        #: What all later copies share, as ``deepcopy`` lists it.
        self.shared: dict[int, Any] = {id(rng): rng}
        for layer in given:
            if type(own := copies[id(layer)]) is type(layer):
                vars(own).update({name: self._own(name, value, copies) for name, value in vars(layer).items()})
        vars(self.layers[-1]).update(render_mode=None, _np_random=rng)

    def _own(self, name: str, value: Any, copies: dict[int, Any]) -> Any:
        if _draws(value):
            return None
        if isinstance(value, np.random.Generator):
            # A copy would repeat one future in every episode.
            return self.rng
        try:
            own = value if FIXED.fullmatch(name) else copy.deepcopy(value, copies)
        except (TypeError, ValueError, pickle.PickleError) as error:
            if GRAPHICS.search(name):
                return None
            raise InputError(
                f"The environment's attribute {name} cannot be copied ({error}), and planning must not change the "
                "environment itself. Give an object with step(state, action) instead."
            ) from None
        if is_random := isinstance(own, random.Random | np.random.RandomState) or is_one_of(own, "Space"):
            own.seed(int(self.rng.integers(2**32)))
        if is_random or FIXED.fullmatch(name):
            self.shared[id(own)] = own
        return own

    def __call__(self) -> list[Any]:
        """The layers of a new copy, as the environment was when it was given."""
        layers = [object.__new__(type(layer)) for layer in self.layers]
        copies = self.shared | dict(zip(map(id, self.layers), layers))
        for new, layer in zip(layers, self.layers):
            vars(new).update(copy.deepcopy(vars(layer), copies))
        return layers
