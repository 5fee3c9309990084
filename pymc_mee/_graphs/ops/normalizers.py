"""The normalisers of P* and Q*, and the balance equations, as differentiable graphs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_mee._graphs.noise_checks import NOISE_RULE, valid_noise
from pymc_mee._graphs.ops.arguments import (
    BOUNDS_RULE,
    read_bounds,
    read_data,
    read_multipliers,
    require,
    require_broadcast,
    require_length,
    valid_bounds,
)
from pymc_mee._graphs.ops.density import Density, read_density
from pymc_mee._graphs.ops.interval import TiltedInterval


def log_normalizer(phi: Callable, lam: Any, lower: Any, upper: Any) -> TensorVariable:
    r"""Return the log normaliser of the entropy-optimal parameter density.

    .. math::

        \log \mathcal{P}(\lambda) = \log \int_\Theta e^{-\lambda \cdot \varphi(\theta)} d\theta

    It is in closed form for the parameters that `phi` is affine in. The others are integrated
    afresh whenever an input changes, at least to the default accuracy of :func:`fit`.

    Parameters
    ----------
    phi : callable
        Maps a tensor of shape ``(n,)`` to one of shape ``(r,)``. It is called once, and may close
        over other tensors.
    lam : tensor_like, shape (..., r)
        The multipliers.
    lower, upper : tensor_like, shape (..., n)
        The corners of the box Θ.

    Returns
    -------
    TensorVariable
        One value for each batch of the arguments. It is differentiable in `lam`, in the bounds,
        and in the tensors inside `phi` unless they move a jump in it.

    Examples
    --------
    >>> import pymc_mee as mee
    >>> mee.log_normalizer(lambda theta: theta**2, [0.5], [-9.0], [9.0]).eval().round(6)
    np.float64(0.918939)
    """
    return _with_checked_bounds(read_density(phi, lam, lower, upper)).log_normalizer()


def noise_log_normalizer(lam: Any, lower: Any, upper: Any) -> TensorVariable:
    r"""Return the log normaliser of the entropy-optimal noise density, elementwise.

    .. math::

        \log \mathcal{Q}(\lambda) = \log \int_{lower}^{upper} e^{-\lambda \xi} d\xi

    Parameters
    ----------
    lam : tensor_like
        The multipliers, of any size and either sign.
    lower, upper : tensor_like
        The finite ends of each interval.

    Returns
    -------
    TensorVariable
        Of the arguments' broadcast shape, and differentiable in each of them.

    Examples
    --------
    >>> import pymc_mee as mee
    >>> mee.noise_log_normalizer([0.0, 1e8], 0.0, 1.0).eval().round(3)
    array([  0.   , -18.421])
    """
    lam, (lower, upper) = read_multipliers(lam), read_bounds(lower, upper)
    require_broadcast(lam=lam, lower=lower, upper=upper)
    noise = TiltedInterval(lam, require(lower, valid_bounds(lower, upper), BOUNDS_RULE), upper)
    return noise.log_mass() - lam * noise.anchor


def balance_equations(
    phi: Callable, lam: Any, lower: Any, upper: Any, *, noise: Any, observed: Any
) -> TensorVariable:
    r"""Return what is left of each empirical balance at the multipliers `lam`.

    .. math::

        E_{P^*}[\varphi_t(\theta)] + E_{Q^*_t}[\xi] - y_t

    The root is the λ of maximum entropy, which :func:`solve_lambda` finds. So that this holds for
    every row, a missing observation gives −λ, and an inequality gives its violation or −λ,
    whichever is nearer to being broken.

    Parameters
    ----------
    phi, lam, lower, upper
        As in :func:`log_normalizer`.
    noise : tensor_like or tuple
        A half-width, 0 for an exact balance, or ``(lower, upper)`` bounds on ``observed - phi``.
        One infinite end makes an inequality.
    observed : tensor_like, shape (r,)
        The observations; NaN where missing.

    Returns
    -------
    TensorVariable
        Of shape ``(..., r)``, and differentiable in every argument.

    Examples
    --------
    >>> import pymc_mee as mee
    >>> mee.balance_equations(lambda a: a, [0.0], [0.0], [1.0], noise=0.1, observed=[0.75]).eval()
    array([-0.25])
    """
    density = _with_checked_bounds(read_density(phi, lam, lower, upper))
    low, high, observed = read_data(noise, observed)
    require_length("observed", observed.type.shape[0], density.phi.length)
    require_length("observed", observed.type.shape[0], density.lam.type.shape[-1], "lam")
    matching = pt.eq(observed.shape[0], density.lam.shape[-1])
    observed = require(observed, matching, "`observed` needs one entry for each value of `phi`")
    low = require(low, valid_noise(low, high) | pt.isnan(observed), NOISE_RULE)
    return imbalance(density, low, high, observed)


def imbalance(
    density: Density, low: TensorVariable, high: TensorVariable, observed: TensorVariable
) -> TensorVariable:
    """Return the balance equations for noise between `low` and `high`, without any check."""
    lam, missing = density.lam, pt.isnan(observed)
    # An inequality that binds is an exact balance at its finite end.
    ends = pt.where(pt.isinf(low), high, low), pt.where(pt.isinf(high), low, high)
    noise = TiltedInterval(lam, *(pt.where(missing, 0.0, end) for end in ends))
    excess = density.fitted() + noise.mean() - observed
    slack = (pt.isinf(high) & (excess < -lam)) | (pt.isinf(low) & (excess > -lam))
    return pt.where(missing | slack, -lam, excess)


def _with_checked_bounds(density: Density) -> Density:
    valid = valid_bounds(density.lower, density.upper)
    return replace(density, lower=require(density.lower, valid, BOUNDS_RULE))
