"""Noise beyond one additive Gaussian."""

from dataclasses import dataclass

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import Array, Kind, exact_field, kind_of
from symlmg.inputs.matrices import ROUNDING, covariance_conditions, read_covariance, read_matrix, read_square
from symlmg.inputs.reading import read_array, read_vector
from symlmg.inputs.types import Numbers, Symbolic

from .records import Model


@dataclass(frozen=True, eq=False, repr=False, init=False)
class GaussianMixture(Model):
    """Additive noise that is ``N(means[j], covs[j])`` with probability ``weights[j]``.

    ``weights`` is (count,), ``means`` (count, n), and ``covs`` (count, n, n) or one matrix for all.

    >>> import symlmg as sl
    >>> gusts = sl.GaussianMixture([0.9, 0.1], means=[0, 5], covs=[1, 4])
    >>> sl.LinearSystem(1, noise=gusts).step(0, None)
    array([0.5])
    """

    weights: Array
    means: Array
    covs: Array

    def __init__(self, weights: Numbers, means: Numbers, covs: Numbers) -> None:
        weights = read_vector(weights, "weights")
        means = read_matrix(means, "means", len(weights))
        covs = read_array(covs, "covs")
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
    def conditions(self) -> tuple[Symbolic, ...]:
        """Inequalities on symbols under which this is a distribution."""
        return covariance_conditions(self.weights.reshape(-1, 1, 1), self.covs)


@dataclass(frozen=True, eq=False, repr=False, init=False)
class ScaledNoise(Model):
    """Noise ``e * (state @ x + control @ u + offset)`` with one scalar ``e ~ N(0, 1)`` of its own.

    ``state`` is (n, n), ``control`` (n, m) and ``offset`` (n,); each is zero if left out.

    >>> import symlmg as sl
    >>> shaky = sl.LinearSystem(1, 1, scaled_noise=sl.ScaledNoise(control=0.5))
    >>> shaky.step(3, 0, rng=0)
    array([3.])
    """

    state: Array | None
    control: Array | None
    offset: Array | None

    def __init__(
        self, *, state: Numbers | None = None, control: Numbers | None = None, offset: Numbers | None = None
    ) -> None:
        for name, value in {"state": state, "control": control, "offset": offset}.items():
            self._set(**{name: None if value is None else read_array(value, name)})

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
