"""Noise beyond one additive Gaussian."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import Kind, exact_field, kind_of
from symlmg.inputs.matrices import ROUNDING, covariance_conditions, read_covariance, read_matrix, read_square
from symlmg.inputs.reading import read_array, read_vector

from .records import Model


@dataclass(frozen=True, eq=False, repr=False)
class GaussianMixture(Model):
    """Additive noise that is ``N(means[j], covs[j])`` with probability ``weights[j]``."""

    weights: Any
    means: Any
    covs: Any

    def __post_init__(self) -> None:
        weights = read_vector(self.weights, "weights")
        means = read_matrix(self.means, "means", len(weights))
        covs = read_array(self.covs, "covs")
        if means.shape[1] == 1 and covs.size == len(weights):
            covs = covs.reshape(-1, 1, 1)
        elif covs.shape == weights.shape != (1,):
            raise InputError(
                f"covs has shape {covs.shape}, which may be a variance for each component or for each state; give one "
                "matrix for all components, or one for each."
            )
        covs = read_covariance(covs, "covs", means.shape[1], varying=True)
        if covs.ndim == 3 and len(covs) != len(weights):
            raise InputError(f"covs has {len(covs)} matrices; give one for each of the {len(weights)} weights.")
        if kind_of(weights) == Kind.SYMBOLIC:
            chances = exact_field().array(weights)
            valid = chances.sum() == 1 and -1 not in map(exact_field().sign, chances)
        else:
            valid = abs(weights.astype(float).sum() - 1) <= ROUNDING and weights.astype(float).min() >= 0
        if not valid:
            raise InputError(f"weights is {weights.tolist()}; give probabilities that sum to one.")
        self._set(weights=weights, means=means, covs=np.broadcast_to(covs, (len(weights), *covs.shape[-2:])))

    @property
    def conditions(self) -> tuple[Any, ...]:
        """Inequalities on symbols under which this is a distribution."""
        return covariance_conditions(self.weights.reshape(-1, 1, 1), self.covs)


@dataclass(frozen=True, eq=False, repr=False)
class ScaledNoise(Model):
    """Noise ``e * (state @ x + control @ u + offset)`` with one scalar ``e ~ N(0, 1)`` of its own."""

    _: KW_ONLY
    state: Any = None
    control: Any = None
    offset: Any = None

    def sized(self, n: int, m: int) -> "ScaledNoise":
        """A checked copy with zeros for the parts left out."""
        if not m and self.control is not None and self.control.size:
            raise InputError("scaled_noise grows with the control, but the system has none; give it a matrix B.")
        control = np.zeros((n, m), int) if self.control is None else self.control
        return ScaledNoise(
            state=read_square(np.zeros((n, n), int) if self.state is None else self.state, "state", n),
            control=read_matrix(control, "control", n, m) if m else np.zeros((n, 0), int),
            offset=read_vector(np.zeros(n, int) if self.offset is None else self.offset, "offset", n),
        )

    def __post_init__(self) -> None:
        self._set(**{name: read_array(value, name) for name, value in self._items() if value is not None})
