"""P*, the entropy-optimal parameter density, as a PyMC distribution."""

from collections.abc import Callable
from typing import Any

import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import Continuous, SymbolicRandomVariable, _support_point
from pymc.distributions.shape_utils import (
    convert_shape,
    implicit_size_from_params,
    maybe_resize,
    rv_size_is_none,
)
from pymc.distributions.transforms import Interval, _default_transform
from pymc.logprob.abstract import _logprob
from pymc.pytensorf import normalize_rng_param
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.utils import normalize_size_param

from pymc_mee._distributions.max_ent_noise import MaxEntNoise
from pymc_mee._graphs.ops.arguments import BOUNDS_RULE, require, valid_bounds
from pymc_mee._graphs.ops.density import AffineDensity, Density, Rebuild, read_density
from pymc_mee._utils.errors import ModelError


class MaxEntRV(SymbolicRandomVariable):
    """The parameters are λ, the bounds, and the tensors that φ closes over."""

    name = "max_ent"
    _ndim_supp = 1
    _print_name = ("MaxEnt", "\\operatorname{MaxEnt}")

    def __init__(self, *args: Any, family: Rebuild, **kwargs: Any) -> None:
        self.family = family
        super().__init__(*args, **kwargs)

    @classmethod
    def rv_op(cls, density: Density, *, size: Any = None, rng: Any = None) -> TensorVariable:
        params = density.parameters
        rng, size = normalize_rng_param(rng), normalize_size_param(size)
        if rv_size_is_none(size):
            size = implicit_size_from_params(*params[:3], ndims_params=(1, 1, 1))
        inner = density.family(*(param.type() for param in params))
        [length] = inner.phi.graph.inputs[0].type.shape
        shape = (*size, inner.lower.shape[-1] if length is None else length)
        next_rng, uniform = pt.random.uniform(size=shape, rng=rng, return_next_rng=True)
        draws = require(inner.draw(uniform), valid_bounds(inner.lower, inner.upper), BOUNDS_RULE)
        data_dims = "".join(
            f",({','.join(f'd{index}_{axis}' for axis in range(datum.ndim))})"
            for index, datum in enumerate(density.phi.data)
        )
        op = cls(
            inputs=[rng, size, *inner.parameters],
            outputs=[next_rng, draws],
            family=density.family,
            extended_signature=f"[rng],[size],(r),(n),(n){data_dims}->[rng],(n)",
        )
        return op(rng, size, *params)

    def as_independent(self, rv: TensorVariable, shape: tuple[int, ...]) -> TensorVariable:
        """Return `rv`, as a `MaxEntNoise` if its φ is affine and so its entries are independent."""
        density = self.family(*self.dist_params(rv.owner))
        if not isinstance(density, AffineDensity):
            return rv
        return MaxEntNoise.dist(density.marginals.eta, density.lower, density.upper, shape=shape)

    def rebuild_rv(self, *params: TensorVariable, **kwargs: Any) -> TensorVariable:
        return self.rv_op(self.family(*params), **kwargs)


class MaxEnt(Continuous):
    r"""The entropy-optimal density P* of a vector of parameters in a box.

    .. math::

        P^*(\theta \mid \lambda) = \frac{e^{-\lambda \cdot \varphi(\theta)}}{\mathcal{P}(\lambda)}

    ========  ==================================
    Support   :math:`lower \le \theta \le upper`
    ========  ==================================

    Draws are independent. The normaliser is that of :func:`log_normalizer`: a nonlinear `phi` is
    integrated on each step of a sampler only if a parameter depends on another random variable.

    Parameters
    ----------
    phi : callable
        Maps a tensor of shape ``(n,)`` to one of shape ``(r,)``. It is called once, and the
        tensors that it closes over become inputs of the variable.
    lam : tensor_like of float, shape (..., r)
        The multipliers.
    lower, upper : tensor_like of float, shape (..., n)
        The corners of the box. If both are scalars, n is taken from `shape` or `dims`.

    References
    ----------
    Yu. S. Popkov (2020). Asymptotic efficiency of maximum entropy estimates.
    doi:10.31857/S2686954320040165

    Examples
    --------
    >>> import numpy as np
    >>> import pymc as pm
    >>> import pymc_mee as mee
    >>> def decay(theta):
    ...     return theta[0] * pm.math.exp(-theta[1] * np.arange(3.0))
    >>> with pm.Model():
    ...     theta = mee.MaxEnt("theta", decay, lam=[1.0, -2.0, 0.5], lower=[0, 0], upper=[5, 3])
    >>> pm.draw(theta, 100).shape
    (100, 2)
    """

    rv_type = MaxEntRV
    rv_op = MaxEntRV.rv_op

    @classmethod
    def dist(cls, phi: Callable, lam: Any, lower: Any, upper: Any, **kwargs: Any) -> TensorVariable:
        """Return the unnamed distribution."""
        shape = convert_shape(kwargs.get("shape"))
        length = shape[-1] if shape else 1
        density = read_density(phi, lam, lower, upper, length)
        known = density.lower.type.shape[-1]
        if shape and isinstance(length, int) and known not in (None, length):
            raise ModelError(
                f"The last entry of `shape` is {length}, but the bounds are for {known} "
                "parameters. Use `size` for the number of independent vectors."
            )
        return super().dist([density], **kwargs)


class FittedMaxEnt(MaxEnt):
    """`MaxEnt` for a density that the caller has built."""

    rv_op = MaxEntRV.rv_op

    @classmethod
    def dist(cls, density: Density, **kwargs: Any) -> TensorVariable:  # type: ignore[override]
        return super(MaxEnt, cls).dist([density], **kwargs)


@_logprob.register(MaxEntRV)
def _max_ent_logp(op: MaxEntRV, values: list, rng: Any, size: Any, *params: Any, **_: Any) -> Any:
    density = op.family(*params)
    logp = maybe_resize(density.logp(values[0]), size)
    return check_parameters(logp, valid_bounds(density.lower, density.upper), msg=BOUNDS_RULE)


@_support_point.register(MaxEntRV)
def _max_ent_support_point(op: MaxEntRV, rv: Any, rng: Any, size: Any, *params: Any) -> Any:
    density = op.family(*params)
    return pt.full((*size, density.lower.shape[-1]), density.mean())


class BoxTransform(Interval):
    """The interval transform of every entry of a vector."""

    ndim_supp = 1

    def log_jac_det(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        return super().log_jac_det(value, *inputs).sum(axis=-1)


def _corners(rng: Any, size: Any, lam: Any, lower: Any, upper: Any, *data: Any) -> tuple[Any, Any]:
    return lower, upper


@_default_transform.register(MaxEntRV)
def _box_transform(op: MaxEntRV, rv: TensorVariable) -> BoxTransform:
    return BoxTransform(bounds_fn=_corners)
