"""The filter of a nonlinear system beside filterpy's EKF and UKF and dynamax's EKF: error, consistency and speed."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import sympy
from filterpy.kalman import ExtendedKalmanFilter, MerweScaledSigmaPoints, UnscentedKalmanFilter

import symlmg as sl

from .harness import agree, measure, ours, report

jax.config.update("jax_enable_x64", True)
DT, RUNS, STEPS = 0.1, 200, 100
STATE = x, y, third, fourth = sympy.symbols("x y third fourth", real=True)


@dataclass
class Job:
    name: str
    law: list
    sensors: list
    noise: np.ndarray
    sensor_noise: np.ndarray
    mean: np.ndarray
    cov: np.ndarray
    angles: list

    def __post_init__(self):
        self.system = sl.NonlinearSystem(
            self.law, STATE, [], noise=self.noise, sensors=self.sensors, sensor_noise=self.sensor_noise
        )
        parts = self.law, self.sensors, *(sympy.Matrix(f).jacobian(STATE).tolist() for f in (self.law, self.sensors))
        functions = [sympy.lambdify([STATE], part, "math", cse=True) for part in parts]
        self.move, self.read, self.move_slopes, self.read_slopes = (
            lambda state, *_, f=f: np.array(f(state)) for f in functions
        )

    def recorded(self, steps, runs):
        rng = np.random.default_rng(0)
        states = sl.simulate(self.system, lambda x, t: None, self.mean, steps - 1, cov=self.cov, rollouts=runs, rng=rng)
        return states.states, self.residual(self.system.readings(states.states, rng=rng), 0)

    def residual(self, a, b):
        gap = a - b
        for i in self.angles:
            gap[..., i] = (gap[..., i] + np.pi) % (2 * np.pi) - np.pi
        return gap


TRACKING = Job(
    "range and bearing",
    [x + DT * third, y + DT * fourth, third, fourth],
    [sympy.sqrt(x**2 + y**2), sympy.atan2(y, x)],
    np.diag([1e-4, 1e-4, 1e-2, 1e-2]),
    np.diag([0.1**2, 0.1**2]),
    np.array([-20.0, 3, 0, -0.5]),
    np.diag([25.0, 25, 1, 1]),
    [1],
)
CAR = Job(
    "car, heading within 1 rad",
    [x + DT * fourth * sympy.cos(third), y + DT * fourth * sympy.sin(third), third, fourth],
    [x, y],
    np.diag([2e-4, 2e-4, 2e-3, 2e-3]),
    np.diag([1.0, 1.0]),
    np.array([0.0, 0, 0, 3]),
    np.diag([1, 1, 1, 0.1]),
    [],
)


def by_ekf(job, readings):
    ekf, found = ExtendedKalmanFilter(4, 2), []
    ekf.x, ekf.P, ekf.Q, ekf.R = job.mean, job.cov, job.noise, job.sensor_noise
    ekf.predict_x = lambda u: setattr(ekf, "x", job.move(ekf.x))
    for t, reading in enumerate(readings):
        if t:
            ekf.F = job.move_slopes(ekf.x)
            ekf.predict()
        ekf.update(reading, job.read_slopes, job.read, residual=job.residual)
        found.append((ekf.x, ekf.P))
    return tuple(map(np.array, zip(*found)))


def by_ukf(job, readings):
    """With the spread that matches a Gaussian's fourth moments."""
    points, found = MerweScaledSigmaPoints(4, alpha=1, beta=2, kappa=-1), []
    angular = {"residual_z": job.residual, "z_mean_fn": lambda z, w: z[0] + w @ job.residual(z, z[0])}
    ukf = UnscentedKalmanFilter(4, 2, DT, job.read, job.move, points, **(angular if job.angles else {}))
    ukf.x, ukf.P, ukf.Q, ukf.R = job.mean, job.cov, job.noise, job.sensor_noise
    for t, reading in enumerate(readings):
        if t:
            ukf.predict()
        else:
            ukf.sigmas_f = points.sigma_points(ukf.x, ukf.P)
        ukf.update(reading)
        found.append((ukf.x, ukf.P))
    return tuple(map(np.array, zip(*found)))


def by_moments(job, readings):
    found = sl.kalman_filter(job.system, readings, mean=job.mean, cov=job.cov)
    return found.mean, found.cov


def dynamax_ekf(job):
    from dynamax.nonlinear_gaussian_ssm import ParamsNLGSSM, extended_kalman_filter

    move, read = (sympy.lambdify([STATE], part, "jax") for part in (job.law, job.sensors))
    model = ParamsNLGSSM(
        job.mean, job.cov, lambda s: jnp.array(move(s)), job.noise, lambda s: jnp.array(read(s)), job.sensor_noise
    )
    wanted = ["filtered_means", "filtered_covariances"]
    run = jax.jit(lambda readings: extended_kalman_filter(model, readings, output_fields=wanted))
    return lambda readings: np.asarray(run(readings).filtered_means)


def quality(job):
    """A consistent filter's squared error in position, in units of its own covariance, averages 2."""
    states, readings = job.recorded(STEPS, RUNS)
    for name, run in {"symlmg": by_moments, "EKF": by_ekf, "UKF": by_ukf}.items():
        means, covs = (np.stack(part, axis=1) for part in zip(*(run(job, readings[:, i]) for i in range(RUNS))))
        errors = (means - states)[..., :2, None]
        normalised = (errors.mT @ np.linalg.solve(covs[..., :2, :2], errors))[..., 0, 0]
        print(
            f"{job.name:<28} {name:<7} position error {np.sqrt(2 * (errors**2).mean()):.3f}, normalised square "
            f"{normalised.mean():.2f}, outside the 99% ellipse {(normalised > 9.21).mean():.1%}"
        )


def speed(job):
    """Different filters agree only roughly. dynamax wraps no angle, so the start is where none jumps."""
    job = replace(job, mean=job.mean + np.array([500, 0, 0, 0]), cov=job.cov / 100)
    readings, ekf = job.recorded(2000, 1)[1][:, 0].copy(), dynamax_ekf(job)
    mine = ours(lambda: by_moments(job, readings)[0])
    for peer, call, target in [
        ("filterpy UKF", lambda: by_ukf(job, readings)[0], 200),
        ("dynamax EKF", lambda: ekf(readings), 4),
    ]:
        theirs = measure(call)
        agree(mine.answer, theirs.answer, 0.05)
        report(f"{job.name}, 2,000 steps", mine, peer, theirs, target)


def run():
    for measured in (speed, quality):
        for job in (TRACKING, CAR):
            measured(job)
