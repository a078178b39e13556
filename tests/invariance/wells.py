"""Games of one step whose policies separate along rotated axes, so that a scan of each axis gives every answer."""

from dataclasses import dataclass

import numpy as np
import scipy.special
import scipy.stats

import symlmg as sl

LINE = np.linspace(-11, 11, 110_001)
(Y,) = sl.coordinates(1)


def one_step(final, dim, passive=None, B=None):
    system = sl.LinearSystem(np.eye(dim), np.eye(dim) if B is None else B)
    return sl.solve_lmg(system, 0, sl.FiniteHorizon(1, final=final), passive=passive).policy


@dataclass
class Separable:
    """On each axis, wells ``(center, depth, tilt)``. A negative depth is an obstacle; a tilt is a linear factor."""

    axes: np.ndarray
    wells: np.ndarray
    width: float = 0.1

    @classmethod
    def random(cls, seed, dim, count=2, kind="plain", rotated=False):
        rng = np.random.default_rng(seed)
        wells = np.stack([rng.uniform(*ends, (dim, count)) for ends in ((-3, 3), (3, 9), (0, kind == "tilted"))], -1)
        if kind == "guarded":
            wells = np.concatenate([wells, wells * [1, -0.8, 1] + [0.15, 0, 0]], axis=1)
        return cls(scipy.stats.ortho_group.rvs(dim, random_state=seed) if rotated else np.eye(dim), wells)

    @property
    def cost(self):
        total = 0
        for axis, wells in zip(self.axes, self.wells):
            for center, depth, tilt in wells:
                term = -depth * sl.gaussian(0, cov=self.width**2)
                total += (term * (1 + tilt / self.width * Y) if tilt else term).affine(axis[None], [-center])
        return total

    def energy(self, i, x, u):
        centers, depths, tilts = self.wells[i].T
        z = (self.axes[i] @ x + u[:, None] - centers) / self.width
        return u * u / 2 - (depths * (1 + tilts * z) * np.exp(-z * z / 2)).sum(axis=1)

    def answers(self, x, line=LINE):
        """The mode, the mean and the log of the normaliser."""
        energies = np.array([self.energy(i, x, line) for i in range(len(x))])
        weights = np.gradient(line) * np.r_[0.5, np.ones(len(line) - 2), 0.5]
        logs = scipy.special.logsumexp(-energies, b=weights, axis=1)
        means = np.exp(-energies - logs[:, None]) @ (weights * line)
        return line[energies.argmin(axis=1)] @ self.axes, means @ self.axes, (logs - np.log(2 * np.pi) / 2).sum()
