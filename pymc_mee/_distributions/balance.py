"""`Balance`: an observed variable that is a mean plus noise."""

from functools import partial
from typing import Any, Literal

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.distributions.distribution import Distribution
from pymc.distributions.shape_utils import convert_dims, convert_shape, convert_size
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorVariable

from pymc_mee._distributions.balance_inputs import (
    check_dims,
    check_values,
    checked_noise,
    fit_mean,
    is_auto,
    laid_out,
    paired,
    read_instruments,
    read_observed,
)
from pymc_mee._distributions.balance_ops import (
    AutoBalanceRV,
    InstrumentedMean,
    IntervalBalanceRV,
    LawBalanceRV,
)
from pymc_mee._graphs.noise_bounds import bounds_of
from pymc_mee._graphs.traversal import has_named_dims, is_distribution
from pymc_mee._utils.axes import Axes
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.user_data import in_memory, in_order, labels_of

type Noise = tuple[Variable, Variable] | Variable | Literal["auto"]


class Balance(Distribution):
    r"""An observed variable that the model must meet on average.

    .. math:: \mathrm{E}[\mu] + \mathrm{E}[\xi] = y

    To the rest of PyMC it is the likelihood of `mu` plus noise. Exact, one-sided and automatic
    noise have no density: their logp raises `ModelError`, and their draws carry no noise.

    Parameters
    ----------
    name : str
        The variable's name.
    mu : tensor_like
        The model's prediction, with the shape of `observed` or one that broadcasts to it.
    noise : float, array_like, tuple, unnamed distribution or "auto"
        The reference law of ``observed - mu``:

        - a half-width, for all observations or for each: uniform noise;
        - ``0``: an exact balance;
        - a tuple ``(lower, upper)``: uniform noise, or an inequality if one end is infinite;
        - a distribution from ``.dist()``, such as ``pm.Normal.dist(0, 0.1)``;
        - ``"auto"``: a half-width chosen from the data.

        Labelled half-widths and bounds pair by label with `observed`, or with the coords. PyMC
        drops the labels of a distribution's parameters, which so pair by position.
    observed : array_like
        The data, paired with a tensor `mu` by position. NaN, a null or a masked entry is missing:
        it adds no balance, and still gets a prediction.
    dims : str or tuple of str, optional
        The model's dimensions that the data lie along.
    instruments : array_like, optional
        Z, with a row for each observation and a column for each instrument, the exogenous
        predictors and the constant among them. Only the moments Zᵀ(y − E[μ] − E[ξ]) are then
        balanced, and there is no logp. Labelled rows pair by label.

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_mee as mee
    >>> x = np.array([0.0, 1.0, 2.0])
    >>> with pm.Model():
    ...     slope = pm.Uniform("slope", 0, 5)
    ...     y = mee.Balance("y", slope * x, noise=0.2, observed=[0.1, 1.9, 4.1])
    """

    def __new__(
        cls,
        name: str,
        mu: Any,
        *,
        noise: Any,
        observed: Any,
        dims: Any = None,
        instruments: Any = None,
    ) -> Any:
        """Check everything that can be seen now, and only then add the variable to the model."""
        model = pm.modelcontext(None)
        if model.name_for(name) in model.named_vars or model.name_for(name) in model.coords:
            raise ModelError(f"The model already has a '{name}'. Give the Balance another name.")
        dims = convert_dims(dims)
        if dims is None and has_named_dims(mu):
            dims = max((x.dims for x in (observed, mu) if has_named_dims(x)), key=len)
        observed = in_order(in_memory(observed), dims)
        data, values = read_observed(name, observed, dims)
        check_dims(name, observed, values.shape, dims, model)
        if labels := [None if x is None else x.copy(deep=True) for x in labels_of(observed)]:
            data.tag.labels = labels  # to name the rows by, and to pair other data with them
        order: Any = observed.dims if isinstance(observed, xr.DataArray) and not dims else dims
        axes = Axes({name: order or ()}, model.coords if dims else {}, {name: labels})
        check_values(name, values, partial(axes.label, name, values.shape))

        mu = paired(mu, name, axes, values.shape, f"The means of '{name}'").values
        mu = laid_out(mu, dims, f"The mean of '{name}'")
        mu, shape = fit_mean(name, mu, data, values.shape)
        if dims is not None:
            shape = tuple(model.dim_lengths[dim] for dim in dims)
        noise = checked_noise(name, noise, values, axes)
        if instruments is not None:
            if is_auto(noise):
                raise ModelError(
                    f"'{name}' has instruments, so its noise cannot be \"auto\". Give a "
                    "half-width, or a Normal `.dist()` with a free scale."
                )
            columns = read_instruments(name, instruments, axes, values.shape)
            mu = InstrumentedMean.of(mu.astype("floatX"), columns)
        return super().__new__(cls, name, mu, noise=noise, observed=data, dims=dims, shape=shape)

    @classmethod
    def dist(cls, mu: Any, *, noise: Any, shape: Any = None, size: Any = None) -> TensorVariable:
        """Return the unnamed distribution of `mu` plus noise."""
        mu = laid_out(mu, None, "The mean").astype("floatX")
        size, shape = convert_size(size), convert_shape(shape)
        if shape is not None:
            core = noise.owner.op.ndim_supp if is_distribution(noise) else 0
            size = tuple(shape)[: len(tuple(shape)) - core]
        if is_distribution(noise):
            return LawBalanceRV.rv_op(mu, noise, size=size)
        if is_auto(noise):
            return AutoBalanceRV.rv_op(mu, np.zeros(()), np.zeros(()), size=size)
        lower, upper = (pt.as_tensor(x).astype("floatX") for x in bounds_of(noise, "The noise"))
        return IntervalBalanceRV.rv_op(mu, lower, upper, size=size)


def balance_parts(rv: Variable) -> tuple[Variable, Noise]:
    """Return a Balance's mean and its noise: bounds, an unnamed distribution or "auto"."""
    if isinstance(rv.owner.op, LawBalanceRV):
        mu, noise = rv.owner.inputs
        return mu, noise
    mu, lower, upper = rv.owner.op.dist_params(rv.owner)
    return mu, "auto" if isinstance(rv.owner.op, AutoBalanceRV) else (lower, upper)
