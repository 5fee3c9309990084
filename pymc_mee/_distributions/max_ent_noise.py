"""Q*, the entropy-optimal noise density, as a PyMC distribution."""

from typing import Any

import pytensor.tensor as pt
from pymc.distributions.continuous import BoundedContinuous, bounded_cont_transform
from pymc.distributions.dist_math import check_icdf_parameters, check_icdf_value, check_parameters
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.shape_utils import implicit_size_from_params, rv_size_is_none
from pymc.distributions.transforms import Transform, _default_transform
from pymc.pytensorf import normalize_rng_param
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.utils import normalize_size_param

from pymc_mee._graphs.ops.arguments import (
    BOUNDS_RULE,
    read_bounds,
    read_multipliers,
    require,
    require_broadcast,
    valid_bounds,
)
from pymc_mee._graphs.ops.interval import TiltedInterval


class MaxEntNoiseRV(SymbolicRandomVariable):
    """Draws by the inverse of the distribution function."""

    name = "max_ent_noise"
    extended_signature = "[rng],[size],(),(),()->[rng],()"
    _print_name = ("MaxEntNoise", "\\operatorname{MaxEntNoise}")

    @classmethod
    def rv_op(cls, *params: Any, size: Any = None, rng: Any = None) -> TensorVariable:
        rng, size = normalize_rng_param(rng), normalize_size_param(size)
        if rv_size_is_none(size):
            size = implicit_size_from_params(*params, ndims_params=cls.ndims_params)
        lam, lower, upper = inner = [param.type() for param in params]
        next_rng, uniform = pt.random.uniform(size=size, rng=rng, return_next_rng=True)
        draws = TiltedInterval(lam, lower, upper).icdf(uniform)
        draws = require(draws, valid_bounds(lower, upper), BOUNDS_RULE)
        return cls(inputs=[rng, size, *inner], outputs=[next_rng, draws])(rng, size, *params)


class MaxEntNoise(BoundedContinuous):
    r"""The entropy-optimal noise density Q*: a uniform density under an exponential tilt.

    .. math::

        Q^*(\xi \mid \lambda) = \frac{\lambda e^{-\lambda \xi}}
                                     {e^{-\lambda\,lower} - e^{-\lambda\,upper}}

    ========  ==============================
    Support   :math:`\xi \in [lower, upper]`
    ========  ==============================

    Parameters
    ----------
    lam : tensor_like of float
        The multiplier, of any size. At 0 the density is uniform; a positive value moves the mass
        towards `lower`.
    lower, upper : tensor_like of float
        The finite ends of the support.

    References
    ----------
    Yu. S. Popkov (2020). Asymptotic efficiency of maximum entropy estimates.
    doi:10.31857/S2686954320040165

    Examples
    --------
    >>> import pymc as pm
    >>> import pymc_mee as mee
    >>> noise = mee.MaxEntNoise.dist(lam=[0.0, 100.0], lower=0.0, upper=1.0)
    >>> pm.icdf(noise, 0.5).eval().round(4)
    array([0.5   , 0.0069])
    """

    rv_type = MaxEntNoiseRV
    rv_op = MaxEntNoiseRV.rv_op
    bound_args_indices = (3, 4)

    @classmethod
    def dist(cls, lam: Any, lower: Any, upper: Any, **kwargs: Any) -> TensorVariable:
        """Return the unnamed distribution."""
        lam, (lower, upper) = read_multipliers(lam), read_bounds(lower, upper)
        require_broadcast(lam=lam, lower=lower, upper=upper)
        return super().dist([lam, lower, upper], **kwargs)

    @staticmethod
    def support_point(rv: TensorVariable, size: Any, *params: TensorVariable) -> TensorVariable:
        return pt.full(size, TiltedInterval(*params).mean())

    @staticmethod
    def logp(value: TensorVariable, lam: Any, lower: Any, upper: Any) -> TensorVariable:
        logp = TiltedInterval(lam, lower, upper).logp(value)
        return check_parameters(logp, valid_bounds(lower, upper), msg=BOUNDS_RULE)

    @staticmethod
    def logcdf(value: TensorVariable, lam: Any, lower: Any, upper: Any) -> TensorVariable:
        logcdf = TiltedInterval(lam, lower, upper).logcdf(value)
        return check_parameters(logcdf, valid_bounds(lower, upper), msg=BOUNDS_RULE)

    @staticmethod
    def logccdf(value: TensorVariable, lam: Any, lower: Any, upper: Any) -> TensorVariable:
        return MaxEntNoise.logcdf(-value, -lam, -upper, -lower)

    @staticmethod
    def icdf(value: TensorVariable, lam: Any, lower: Any, upper: Any) -> TensorVariable:
        quantile = check_icdf_value(TiltedInterval(lam, lower, upper).icdf(value), value)
        return check_icdf_parameters(quantile, valid_bounds(lower, upper), msg=BOUNDS_RULE)


@_default_transform.register(MaxEntNoiseRV)
def _interval_transform(op: MaxEntNoiseRV, rv: TensorVariable) -> Transform:
    return bounded_cont_transform(op, rv, MaxEntNoise.bound_args_indices)
