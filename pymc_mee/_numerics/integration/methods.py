"""Choose and set up the integrator of a factor."""

import numpy as np

from pymc_mee._numerics.dual.dual import EPS, natural_size
from pymc_mee._numerics.integration.basis import Basis
from pymc_mee._numerics.integration.cubature import Cubature
from pymc_mee._numerics.integration.integrand import Integrand
from pymc_mee._numerics.integration.integrator import Integrator, Resources
from pymc_mee._numerics.integration.particles import Particles
from pymc_mee._numerics.integration.tails import Tails
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array

MOST_DIMENSIONS = 100
_MOST_CELLS = (2**17, 2048, 512, 64, 8)  # of enumerated discrete values, by continuous dimension
_FEW_ROWS = 256  # for which a few more columns of the basis cost next to nothing
_FINE = 2e-4  # below this tolerance cubature beats particles in four dimensions
_DROPPED_IF_FEW, _DROPPED = 1e-6, 1e-4  # shares of the tolerance that the basis may drop
_DROPPED_IF_EXACT = 1e-13  # an exact balance's λ may be of any size
_ROUNDING = 8 * EPS  # of φ, relative to its baseline
_STILL = 1e-14  # a row that moves less than this share of the largest holds only rounding
_VAST = 1e6  # a size of φ, in units, whose directions must stay apart from the small ones
_WIDEST = 4.0**6  # the furthest that `Tails` moves a face
_CUBATURE_AXES = 3  # continuous ones, past which its nodes grow faster than particles
_SMALL_RANK = 32  # up to which a basis is kept, even if it saves less than half of the rows


def method_for(integrand: Integrand, tolerance: float | None) -> type[Integrator]:
    """Return cubature where the dimension allows it, else particles."""
    levels = integrand.cube_map.levels
    if len(levels) > MOST_DIMENSIONS:
        raise ModelError(
            f"{len(levels)} parameters ({integrand.names}) enter the model nonlinearly and "
            f"together; the limit is {MOST_DIMENSIONS}. Parameters that the mean is linear in, "
            "and separate additive terms, do not count. Fix some parameters, or rewrite the model "
            "as a sum."
        )
    dimension = np.count_nonzero(levels == 0)
    most = _CUBATURE_AXES + (tolerance is not None and tolerance < _FINE)
    cells = np.prod(levels[levels > 0], dtype=float)
    return Cubature if dimension <= most and cells <= _MOST_CELLS[dimension] else Particles


def resumed_within(integrand: Integrand, layout: dict[str, Array] | None) -> Integrand:
    """Return the integrand over a layout's bounds, if those only take in more of its tails."""
    bounds = (layout or {}).get("bounds", integrand.bounds)
    if bounds.shape != integrand.bounds.shape:
        return integrand
    margins = (bounds - integrand.bounds) * [-1, 1]
    widest = _WIDEST * (integrand.cube_map.open_ends & integrand.continuous[:, None])
    return integrand.within(bounds) if np.all((margins >= 0) & (margins <= widest)) else integrand


def new_integrator(
    integrand: Integrand,
    tolerance: float | None,
    noise_scale: Array,
    resources: Resources,
    *,
    seed: int,
    layout: dict[str, Array] | None = None,
    multipliers: Array | None = None,
) -> Integrator:
    """Check that the factor can be integrated, and place its first nodes."""
    method = method_for(integrand, tolerance)
    if integrand.cube_map.open_ends.any() and len(integrand.rows):
        Tails(integrand).require_tiltable(noise_scale)
    extent = integrand.extent()
    noisy = noise_scale > 0
    unit = np.where(noisy, noise_scale, natural_size(extent[0], np.abs(integrand.baseline)))
    if multipliers is not None:  # a row that only rounding moves must not be resolved
        unit[(multipliers == 0) & (unit < _STILL * unit.max(initial=0))] = unit.max(initial=0)
    integrand.require_no_crossing(unit)
    # The basis may drop what changes λ·φ by less than the tolerance. Noise keeps λ·unit near 1.
    share = _DROPPED_IF_FEW if len(unit) <= _FEW_ROWS else _DROPPED
    floor = share * min(tolerance or 1.0, method.default_tolerance)
    if multipliers is not None:
        floor /= max(1.0, float(np.linalg.norm(multipliers * unit)))
    elif not noisy.all():
        floor = _DROPPED_IF_EXACT
    floor += _ROUNDING * float(np.linalg.norm(integrand.baseline / unit))
    basis = Basis(unit, floor, np.zeros((len(unit), 0)))
    basis = basis if integrand.packing is None else basis.uncompressed(storage=basis)
    integrator = method(integrand, basis, extent, resources)
    integrator.seed, integrator.tolerance = seed, tolerance
    count = len(integrator.evaluate(integrand.pilot()))
    rank = integrator.basis.stored_rank
    if integrand.packing is not None:
        # Shapes that are as many as the points would go on growing with the nodes.
        is_useless = rank > min(count, len(unit)) / 2
    else:  # a basis also separates vast directions from small ones, so it stays where there are any
        is_useless = rank > max(_SMALL_RANK, len(unit) / 2) and integrator.checked_size < _VAST
    if is_useless:
        integrator.basis = integrator.basis.uncompressed()
    integrator.lay_out(None if layout is None else integrator.vetted(layout))
    return integrator
