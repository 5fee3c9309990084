"""PyMC's Hamiltonian sampler inside a polytope, on paths that bounce off its walls.

The paths have a set length, since bounces hide the turn that NUTS waits for.
"""

from typing import Any

import numba
import numpy as np
import pymc as pm
from pymc.blocking import DictToArrayBijection, RaveledVars
from pymc.step_methods.hmc.integration import CpuLeapfrogIntegrator, IntegrationError, State
from pymc.step_methods.hmc.quadpotential import QuadPotentialDiag

from pymc_mee._bayes.polytope import Polytope
from pymc_mee._bayes.region import Region
from pymc_mee._utils.typing import Array

_PATH, _MAX_STEPS = 2.5, 200  # its length is in sds
_LONGEST_STEP = 1.2  # in sds; a flat density would let the step grow without end
_MAX_BOUNCES = 100_000  # in one step
_MAX_TABLE = 4000  # walls, up to which the angles between them are kept
_WINDOWS = 4
_ABOVE_CHANCE = 1.5  # times the largest singular value that round gradients would show


@numba.njit(error_model="numpy")
def _bounce(walls: Array, table: Array, slack: Array, velocity: Array, time: float) -> Array:
    """Move for `time` among walls with unit normals. Update `velocity`, and return the move."""
    move, rates = np.zeros(len(velocity)), walls @ velocity
    for _ in range(_MAX_BOUNCES):
        hit, span = -1, time
        for wall in range(len(slack)):
            if rates[wall] < 0 and slack[wall] + span * rates[wall] < 0:
                hit, span = wall, max(0.0, -slack[wall] / rates[wall])
        kick = 0.0 if hit < 0 else -2 * rates[hit]
        for axis in range(len(move)):
            move[axis] += span * velocity[axis]
            velocity[axis] += kick * walls[hit, axis]
        if hit < 0:
            return move
        cosines = table[hit] if len(table) else walls @ walls[hit]
        for wall in range(len(slack)):
            slack[wall] += span * rates[wall]
            rates[wall] += kick * cosines[wall]
        time -= span
    return np.full(len(move), np.nan)


class _Billiard(CpuLeapfrogIntegrator):
    """Leapfrog steps whose momenta and gradients are along `axes`, where the polytope is round."""

    def __init__(self, step: pm.HamiltonianMC, polytope: Polytope, axes: Array) -> None:
        super().__init__(step.potential, step._logp_dlogp_func)
        self.polytope, self.axes = polytope, axes
        walls = polytope.normals @ axes
        self._lengths = np.linalg.norm(walls, axis=1)
        self._walls = np.ascontiguousarray(walls / self._lengths[:, None])
        self._table = self._walls @ self._walls.T if len(walls) <= _MAX_TABLE else np.empty((0, 0))

    def compute_state(self, q: RaveledVars, p: Array) -> State:
        state = super().compute_state(q, p)
        return state._replace(q_grad=state.q_grad @ self.axes)

    @np.errstate(all="ignore")
    def _step(self, epsilon: float, state: State) -> State:
        epsilon, sign = float(epsilon), int(np.sign(epsilon))
        velocity = sign * (state.p + 0.5 * epsilon * state.q_grad)
        slack = self.polytope.slack(state.q.data) / self._lengths
        # Bounces keep the speed, so distant walls are out of reach.
        near = slice(None) if len(self._table) else slack <= abs(epsilon) * np.linalg.norm(velocity)
        move = _bounce(self._walls[near], self._table, slack[near], velocity, abs(epsilon))
        if not np.isfinite(move).all():
            raise IntegrationError("The path is caught between the walls.")
        position = (state.q.data + self.axes @ move).astype(self._dtype)
        logp, gradient = self._logp_dlogp_func(position, state.q.point_map_info)
        gradient = gradient @ self.axes
        p = sign * velocity + 0.5 * epsilon * gradient
        q = RaveledVars(position, state.q.point_map_info)
        return State(q, p, p, gradient, 0.5 * p @ p - logp, logp, state.index_in_trajectory + sign)


def _capped(step_size: float, rng: np.random.Generator) -> float:
    return min(step_size, _LONGEST_STEP) * rng.uniform(0.7, 1.0)


class Reflector:
    """A reflecting `step`, fitted to the shape of the posterior, and `points` drawn by it."""

    def __init__(
        self,
        region: Region,
        polytope: Polytope,
        inside: Array,
        rng: np.random.Generator,
        compile_kwargs: Any = None,
    ) -> None:
        self.region, self._rng, size = region, rng, region.space.size
        center, axes = polytope.ellipsoid(inside)
        self.points = center[None]
        self.step = pm.HamiltonianMC(
            region.model.value_vars,
            model=region.model,
            potential=QuadPotentialDiag(np.ones(size)),
            path_length=_PATH,
            max_steps=_MAX_STEPS,
            target_accept=0.8,
            step_rand=_capped,
            initial_point=region.space.as_point(center),
            compile_kwargs=compile_kwargs,
        )
        for _ in range(_WINDOWS):
            self.step.integrator = _Billiard(self.step, polytope, axes)
            self.points = self.run(min(60 + 4 * size, 200))
            whitened = np.linalg.solve(axes, (self.points - self.points.mean(0)).T).T
            axes = axes @ np.linalg.cholesky(_shrunk_covariance(whitened))
            gradients = np.array([self._gradient(point) for point in self.points])
            axes = axes @ _narrowing(gradients @ axes)
        self.step.integrator = _Billiard(self.step, polytope, axes)

    def _gradient(self, point: Array) -> Array:
        raveled = DictToArrayBijection.map(self.region.space.as_point(point))
        return self.step.integrator._logp_dlogp_func(*raveled)[1].copy()

    @np.errstate(over="ignore")
    def run(self, count: int, tune: int = 30) -> Array:
        """Return `count` further draws, from the last of `points`."""
        return self.region.space.run_chain(self.step, self.points[-1], tune, count, self._rng)


def _shrunk_covariance(centred: Array) -> Array:
    """Return the covariance, moved towards a sphere as far as its own noise explains its shape."""
    count, size = centred.shape
    covariance = centred.T @ centred / count
    sphere = (np.trace(covariance) / size or 1.0) * np.eye(size)
    noise = 2 * np.trace(sphere) ** 2 / count  # doubled, as the draws are not independent
    share = noise / max(noise, np.sum((covariance - sphere) ** 2))
    return share * sphere + (1 - share) * covariance


def _narrowing(gradients: Array) -> Array:
    """Return the map that shortens the axes along which the density is plainly too steep."""
    count, size = gradients.shape
    norms = np.linalg.norm(gradients, axis=1, keepdims=True)
    # A density that vanishes at a wall has a few huge gradients, which say little.
    gradients = gradients * np.minimum(1, np.quantile(norms, 0.9) / np.where(norms > 0, norms, 1))
    _, steepness, directions = np.linalg.svd(gradients / np.sqrt(count), full_matrices=False)
    steep = steepness > _ABOVE_CHANCE * (1 + np.sqrt(size / count))
    return np.eye(size) - directions[steep].T * (1 - 1 / steepness[steep]) @ directions[steep]
