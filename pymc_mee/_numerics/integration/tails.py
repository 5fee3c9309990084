"""Probes of an unbounded prior's tails, where a tilt can hide infinite mass from any nodes."""

from collections.abc import Iterator
from typing import NoReturn

import numpy as np

from pymc_mee._numerics.integration.integrand import Integrand
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array

_DISTANCES = 2.0 ** np.concatenate([np.arange(0, 2, 0.25), np.arange(2, 24)])
_BASES = 4
_FAINT_TILT = 1e-3
_NEGLIGIBLE_LOG_DENSITY = -16.0


class Tails:
    """φ along rays that leave the cube through its open ends."""

    def __init__(self, integrand: Integrand) -> None:
        self._integrand = integrand
        open_ends, bases = integrand.cube_map.open_ends, integrand.pilot()[:_BASES]
        axes, ends = np.nonzero(open_ends)
        single = np.eye(len(open_ends))[axes] * (2 * ends - 1)[:, None]
        rng = np.random.default_rng(0)
        signs = rng.choice([-1, 1], (8 * (len(set(axes)) > 1), len(open_ends)))
        joint = signs * np.where(signs > 0, open_ends[:, 1], open_ends[:, 0])
        self._directions = np.concatenate([single, joint[np.abs(joint).sum(axis=1) > 1]])
        self._bases = bases

    def _rays(self) -> Iterator[tuple[Array, Array, Array]]:
        """Yield each direction with the log prior density and φ along it."""
        for direction in self._directions:
            far = 0.5 + 0.5 * _DISTANCES[:, None, None] * direction
            unit = np.where(direction != 0, far, self._bases).reshape(-1, len(direction))
            for chunk in np.array_split(unit, 1 + self._integrand.cost // 2**15):
                values, log_prior, curves = self._integrand.on_cube(chunk)
                finite = np.isfinite(values).all(axis=1)
                yield direction, np.where(finite, log_prior, -np.inf), curves

    def _exponent(self, projected: Array) -> Array:
        """Return log E[exp(−λ·φ) | u] from λ·c and λ·A."""
        law = self._integrand.factor.law
        affine = law.tilt(projected[:, 1:]).log_mgf.sum(axis=1) if law.size else 0.0
        return affine - projected[:, 0]

    def require_tiltable(self) -> None:
        """Refuse tails in which even a faint tilt of one row outgrows the prior."""
        integrand = self._integrand
        typical = np.nan_to_num(np.abs(integrand.on_cube(integrand.pilot()[:32])[2])).max(axis=0)
        unit = integrand.importance @ typical + np.abs(integrand.baseline)
        unit = np.maximum(unit, 1e-6 * unit.max() + 1e-300)
        for direction, log_prior, curves in self._rays():
            scaled = np.nan_to_num(curves / unit, posinf=1e150, neginf=-1e150)
            rows = (np.abs(scaled).transpose(0, 2, 1) @ integrand.importance).argmax(axis=1)
            projected = _FAINT_TILT * scaled[np.arange(len(rows)), :, rows]
            growth = np.fmax(self._exponent(projected), self._exponent(-projected))
            if np.any(growth + log_prior > 10):
                self._refuse(direction, "grows faster there than the prior decays")

    def require_empty(self, multipliers: Array, log_mgf: float) -> None:
        """Refuse a λ that puts mass at the cube's open ends or beyond."""
        for direction, log_prior, curves in self._rays():
            log_density = log_prior + self._exponent(curves @ multipliers) - log_mgf
            if np.any(log_density > _NEGLIGIBLE_LOG_DENSITY):
                self._refuse(direction, "must go far out there to meet the data")

    def require_no_lower(self, direction: Array, least: float) -> None:
        """Refuse to call data out of reach when the tails may reach them."""
        for ray, log_prior, curves in self._rays():
            projected = (curves @ direction)[np.isfinite(log_prior), 0]
            if np.any(projected < least - 1e-3 * abs(least)):
                self._refuse(ray, "must go far out there to meet the data")

    def _refuse(self, direction: Array, cause: str) -> NoReturn:
        integrand = self._integrand
        entries = integrand.factor.nonlinear[integrand.cube_map.entries[direction != 0]]
        names = ", ".join(dict.fromkeys(integrand.parameter_label(int(i)) for i in entries[:6]))
        raise ModelError(
            f"The prior of {names} is unbounded and the model's mean {cause}, so the tilted "
            "density has no finite, trustworthy normaliser. Cutting the tail would decide the "
            f"answer. Give {names} physical bounds, with pm.Uniform or pm.Truncated."
        )
