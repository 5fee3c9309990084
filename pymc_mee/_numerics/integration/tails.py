"""Probes of an unbounded prior's tails, where a tilt can hide mass from any nodes.

The tilted density p₀ exp(−λ·φ) is read along rays that leave the cube through its open ends. Where
it matters there, the cube must be widened, and where it never decays, no normaliser exists.

A face of a box on which φ is infinite is opened, and probed in the same way.

Far out, a formula may underflow or overflow although the curve that it stands for is tame. So a
probe that is not finite says nothing. True growth shows on the finite probes before it.
"""

from collections.abc import Iterator
from typing import NamedTuple, NoReturn

import numpy as np

from pymc_mee._numerics.integration.integrand import Integrand
from pymc_mee._numerics.integration.nodes import Nodes, lowest_over_affine
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array

# From the cube's centre, where its face is at 1. Nearby they lie about an sd of a Normal apart.
_DISTANCES = 2.0 ** np.concatenate([np.arange(0, 2, 1 / 16), np.arange(2, 24)])
_BASES = 4  # points spread as the prior, through which the rays pass
_JOINT_RAYS = 8  # that leave through several ends at once
_FAINT_TILT = 1e-3  # of a row, over its typical size and its noise
_FAINTEST_ROW = 1e-6  # the least such size, as a share of the largest row's
_OUTGROWN = 10.0  # a log density far above any that the prior has
_NEGLIGIBLE_LOG_DENSITY = -16.0  # 1e-7, below the default tolerance
_SLIVER = np.log(100.0)  # the same mass has a higher density towards a logarithm's face
_RIM = 0.02  # the share of an axis next to an open end; it holds some 1e-26 of the prior
_PILED = 0.1  # so much mass on a rim is not worth resolving before the cube is widened
_LOWER = 1e-3  # the relative gain by which a tail reaches further than the cube
_LEAST_GROWTH, _MOST_GROWTH = 1.5, 4.0  # of the distance to a face, in one widening
_MOST_WIDENINGS = 6  # which reach some thousands of a Normal's sds
_MOST_IF_DIVERGING = 2  # λ fitted on too small a cube may diverge where the right one does not
_FAR_OUT = "must go far out there to meet the data"
_CUTS, _PIECES = 3, 16  # find where a ray stops being finite, to 1 in 4,096 of its length
# Across the cube and past its face: the nodes on which a heavy tail's part of a mean is summed
_INSIDE, _BEYOND = (np.arange(256) + 0.5) / 256, np.geomspace(1e-6, 1e60, 512)


class _Probes(NamedTuple):
    """φ on some points of one ray."""

    direction: Array
    distance: Array  # 0 for the last finite point of a ray that ends inside the cube
    log_prior: Array  # −inf where anything is not finite
    curves: Array


class Tails:
    """φ along rays that leave the cube through its open ends, past any `landmarks` in it."""

    def __init__(self, integrand: Integrand, landmarks: Array | None = None) -> None:
        self._integrand, open_ends = integrand, integrand.cube_map.open_ends
        axes, ends = np.nonzero(open_ends)
        single = np.eye(len(open_ends))[axes] * (2 * ends - 1)[:, None]
        rng = np.random.default_rng(0)
        signs = rng.choice([-1, 1], (_JOINT_RAYS * (len(set(axes)) > 1), len(open_ends)))
        joint = signs * np.where(signs > 0, open_ends[:, 1], open_ends[:, 0])
        self._directions = np.concatenate([single, joint[np.abs(joint).sum(axis=1) > 1]])
        bases = integrand.pilot()[:_BASES]
        bases = bases if landmarks is None else np.vstack([bases, landmarks])
        self._bases = bases[:1] if len(open_ends) == 1 else bases

    def _at(self, cube: Array) -> tuple[Array, Array]:
        values, log_prior, curves = self._integrand.on_cube(self._integrand.to_unit(cube))
        finite = np.isfinite(values).all(axis=1) & np.isfinite(curves).all(axis=(1, 2))
        return np.where(finite, log_prior, -np.inf), np.where(finite[:, None, None], curves, 0)

    def _rays(self) -> Iterator[_Probes]:
        bases, distances = self._bases, np.repeat(_DISTANCES, len(self._bases))
        pieces = min(1 + self._integrand.cost // 2**14, len(_DISTANCES))
        for direction in self._directions:
            far = 0.5 + 0.5 * _DISTANCES[:, None, None] * direction
            cube = np.where(direction != 0, far, bases).reshape(-1, len(direction))
            for chunk in np.array_split(np.arange(len(cube)), pieces):
                probes = _Probes(direction, distances[chunk], *self._at(cube[chunk]))
                yield probes
                for base in chunk[(probes.distance == 1) & (probes.log_prior == -np.inf)]:
                    edge = self._last_finite(bases[base], cube[base])
                    yield _Probes(direction, np.zeros(1), *self._at(edge[None]))

    def _last_finite(self, inside: Array, outside: Array) -> Array:
        for _ in range(_CUTS):
            points = np.linspace(inside, outside, _PIECES + 1)
            first_out = max(1, int(np.isfinite(self._at(points)[0]).argmin()))
            inside, outside = points[first_out - 1], points[first_out]
        return inside

    def _exponent(self, projected: Array) -> Array:
        """Return log E[exp(−λ·φ) | u] from λ·c and λ·A."""
        law = self._integrand.factor.law
        affine = law.tilt(projected[:, 1:]).log_mgf.sum(axis=1) if law.size else 0.0
        return affine - projected[:, 0]

    def require_tiltable(self, noise_scale: Array) -> None:
        """Refuse tails in which even a faint tilt of one row outgrows the prior."""
        integrand = self._integrand
        typical = np.abs(self._at(integrand.pilot()[:32])[1]).max(axis=0)
        unit = integrand.importance @ typical + np.abs(integrand.baseline) + noise_scale
        unit = np.maximum(unit, _FAINTEST_ROW * unit.max() + 1e-300)
        for direction, _, log_prior, curves in self._rays():
            if self._singular(direction).any():  # where one sign of the tilt is enough
                continue
            scaled = np.clip(curves / unit, -1e150, 1e150)
            rows = (np.abs(scaled).transpose(0, 2, 1) @ integrand.importance).argmax(axis=1)
            projected = _FAINT_TILT * scaled[np.arange(len(rows)), :, rows]
            growth = np.fmax(self._exponent(projected), self._exponent(-projected))
            if np.any(growth + log_prior > _OUTGROWN):
                self._refuse(direction, "grows faster there than the prior decays")

    def widened_for_mass(
        self, multipliers: Array, log_mgf: float, nodes: Nodes, probability: Array
    ) -> Integrand | None:
        """Return a wider integrand if λ puts mass at the cube's open ends or beyond."""
        wanted, logarithmic = [], self._integrand.singular & ~self._integrand.poles
        for direction, distance, log_prior, curves in self._rays():
            log_density = log_prior + self._exponent(curves @ multipliers) - log_mgf
            log_density -= _SLIVER * (_faces(direction) & logarithmic).any()
            wanted.append((direction, distance[log_density > _NEGLIGIBLE_LOG_DENSITY]))
        # A sharp P* can meet a face between the rays.
        for axis, end in np.argwhere(self._integrand.cube_map.open_ends):
            if probability @ _on_rim(self._integrand, nodes, axis, end) > _RIM * np.exp(
                _NEGLIGIBLE_LOG_DENSITY
            ):
                wanted.append((np.eye(nodes.cube.shape[1])[axis] * (2 * end - 1), np.ones(1)))
        return self._widened(wanted)

    def widened_for_reach(self, direction: Array, least: float, unit: Array) -> Integrand | None:
        """Return a wider integrand if direction·φ falls below the cube's `least` in the tails."""
        level = least - _LOWER * max(abs(least), float(np.abs(direction) @ unit))
        wanted = []
        for ray, distance, log_prior, curves in self._rays():
            lowest = lowest_over_affine(self._integrand.factor.law, curves @ direction)[0]
            lower = distance[(lowest < level) & (log_prior > -np.inf) & (distance > 0)]
            # It is enough to come some way, and not as far as φ goes on falling.
            wanted.append((ray, np.minimum(lower, _MOST_GROWTH)))
        return self._widened(wanted)

    def _widened(self, wanted: list[tuple[Array, Array]]) -> Integrand | None:
        """Move the faces out towards the distances wanted in each direction, or refuse."""
        integrand = self._integrand
        growth = np.ones((len(integrand.continuous), 2))
        for direction, distances in wanted:
            if not distances.size:
                continue
            faces = _faces(direction)
            if distances.min() == 0 or (faces & integrand.poles).any():
                self._refuse(direction, f"{_FAR_OUT}, to where it is no longer finite")
            most = _MOST_IF_DIVERGING if distances.max() == _DISTANCES[-1] else _MOST_WIDENINGS
            if integrand.widenings >= most or not integrand.continuous[direction != 0].all():
                self._refuse(direction, _FAR_OUT)
            growth = np.maximum(growth, faces * min(_LEAST_GROWTH * distances.max(), _MOST_GROWTH))
        return integrand.widened(growth) if growth.max() > 1 else None

    @np.errstate(all="ignore")
    def lost_mean(self, nodes: Nodes, probability: Array) -> Array:
        """Return about how much of each parameter's mean lies beyond the cube.

        That is ∫ |θ| p₀ over the tail, times the ratio of P* to p₀ at the cube's rim.
        """
        integrand = self._integrand
        lost, base = np.zeros(integrand.cube_map.size), integrand.to_unit(self._bases[0])
        inside, beyond = _INSIDE, _BEYOND
        for axis, end in np.argwhere(integrand.heavy_ends):
            unit = np.tile(base, (len(inside) + len(beyond), 1))
            face = integrand.bounds[axis, end]
            unit[:, axis] = np.append(inside, face + (2 * end - 1) * beyond)
            values, log_prior = integrand.cube_map(unit)
            density = np.exp(log_prior[len(inside) :]) / np.exp(log_prior[: len(inside)]).mean()
            offsets = np.abs(values[len(inside) :] - integrand.cube_map(base[None])[0])
            moment = np.nan_to_num(offsets * (density * beyond)[:, None], posinf=0)
            rim = _on_rim(integrand, nodes, axis, end)
            prior_mass = np.exp(nodes.log_weight[rim]).sum()
            ratio = probability[rim].sum() / prior_mass if prior_mass else 1.0
            lost += ratio * np.trapezoid(moment, np.log(beyond), axis=0)
        return lost

    def _singular(self, direction: Array) -> Array:
        """Flag the axes along which a ray runs into a face where φ is infinite."""
        return (self._integrand.singular & _faces(direction)).any(axis=1)

    def _refuse(self, direction: Array, cause: str) -> NoReturn:
        integrand = self._integrand
        for axis in np.flatnonzero(self._singular(direction)):
            entry, end = integrand.cube_map.entries[axis], 0.5 + direction[axis] * _DISTANCES[-1]
            unit = np.where(np.arange(len(direction)) == axis, end, self._bases[:1])
            raise ModelError(
                "The model's mean is unbounded at "
                f"{integrand.parameter_label(int(integrand.factor.nonlinear[entry]))} = "
                f"{integrand.cube_map(unit)[0][0, entry]:.6g}, and the data pile the density up "
                "there, so it has no finite, trustworthy normaliser. Narrow the bounds to leave "
                "that point out."
            )
        entries = integrand.factor.nonlinear[integrand.cube_map.entries[direction != 0]]
        names = ", ".join(dict.fromkeys(integrand.parameter_label(int(i)) for i in entries[:6]))
        raise ModelError(
            f"The prior of {names} is unbounded and the model's mean {cause}, so the tilted "
            "density has no finite, trustworthy normaliser. Cutting the tail would decide the "
            f"answer. Give {names} physical bounds, with pm.Uniform or pm.Truncated."
        )


def widened_for_pile(integrand: Integrand, nodes: Nodes, probability: Array) -> Integrand | None:
    """Return a wider integrand if a tilt that is still moving piles mass against an open end."""
    growth = np.ones(integrand.bounds.shape)
    movable = integrand.cube_map.open_ends & integrand.continuous[:, None] & ~integrand.poles
    for axis, end in np.argwhere(movable):
        if probability @ _on_rim(integrand, nodes, axis, end) > _PILED:
            growth[axis, end] = _MOST_GROWTH
    spare = integrand.widenings < _MOST_WIDENINGS - 1  # the last is for the settled tilt
    return integrand.widened(growth) if spare and growth.max() > 1 else None


def _faces(direction: Array) -> Array:
    return np.column_stack([direction < 0, direction > 0])


def _on_rim(integrand: Integrand, nodes: Nodes, axis: int, end: int) -> Array:
    levels = integrand.cube_map.levels[axis]
    return np.abs(nodes.cube[:, axis] - end) < max(_RIM, 1 / levels if levels else 0)
