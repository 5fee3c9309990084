"""Reading and checking the arguments of a `Balance`."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorVariable

from pymc_mee._distributions.closed_forms import closed_form
from pymc_mee._distributions.missing import fill_noise
from pymc_mee._distributions.noise import bounds_law
from pymc_mee._distributions.parameters import flatten
from pymc_mee._graphs.noise_bounds import align_noise, bounds_of
from pymc_mee._graphs.tracing import evaluate
from pymc_mee._graphs.traversal import has_named_dims, is_distribution, plain, random_sources
from pymc_mee._utils.axes import Axes, Shape
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.labels import Aligned, places_of
from pymc_mee._utils.matrices import dense
from pymc_mee._utils.typing import Array, Label
from pymc_mee._utils.user_data import (
    as_columns,
    as_floats,
    as_tensor,
    check_aligned,
    in_memory,
    in_order,
    is_frame,
    labels_of,
    refuse_infinite,
)


def is_auto(noise: Any) -> bool:
    """Whether the noise's width is to come from the data."""
    return isinstance(noise, str) and noise == "auto"


def _positional(value: Any, dims: Any, subject: str) -> Any:
    """Lay a `pymc.dims` tensor or a DataArray out along `dims`."""
    if not has_named_dims(value):
        return in_order(value, dims)
    dims = dims or value.dims
    if not set(value.dims) <= set(dims):
        raise ModelError(f"{subject} has the dims {value.dims}, not all among {dims}. Match them.")
    return value.values.dimshuffle([value.dims.index(x) if x in value.dims else "x" for x in dims])


def laid_out(value: Any, dims: Any, subject: str) -> TensorVariable:
    """Return data or a tensor as a plain tensor, with its axes in the order of `dims`."""
    return as_tensor(_positional(value, dims, subject), subject)


def read_observed(name: str, observed: Any, dims: Any) -> tuple[TensorVariable, Array]:
    """Return the data as a tensor, which PyMC does not split at NaN, and their present values."""
    subject = f"The observations of '{name}'"
    if observed is None:
        raise ModelError(f"'{name}' has no observations. Pass the data as `observed`.")
    data = laid_out(observed, dims, subject)
    if random_sources([data]):
        raise ModelError(f"{subject} depend on a random variable. Move that part into `mu`.")
    return data, np.asarray(evaluate([data])[0], dtype=float)


def check_values(name: str, values: Array, label: Label) -> None:
    """Refuse empty and infinite observations."""
    if not values.size:
        raise ModelError(f"'{name}' has no observations: `observed` is empty. Pass some data.")
    refuse_infinite(values, label)


def check_dims(name: str, observed: Any, shape: Shape, dims: Any, model: pm.Model) -> None:
    """Refuse dims whose lengths or labels are not those of the observations."""
    if dims is None:
        return
    if unknown := [dim for dim in dims if dim not in model.dim_lengths]:
        raise ModelError(
            f"'{name}' has the unknown dim {unknown[0]!r}. Add it to the model's coords."
        )
    lengths = tuple(map(int, evaluate([model.dim_lengths[dim] for dim in dims])))
    if lengths != shape:
        raise ModelError(
            f"The observations of '{name}' have shape {shape}, but its dims {dims} have shape "
            f"{lengths}. Give it dims that match the data."
        )
    if labels := labels_of(observed):
        coords = [pd.Index(model.coords[dim] or (), tupleize_cols=False) for dim in dims]
        # Coords that only count the positions say nothing about the data's own labels.
        named = [None if x.equals(pd.RangeIndex(len(x))) else x for x in coords]
        if places_of(observed, named, dims) != list(range(len(dims))):
            raise ModelError(
                f"The labels of the observations of '{name}' lie along other axes than its dims "
                f"{dims} say. Transpose the data, or reorder `dims`."
            )
        check_aligned(labels, named, f"The observations of '{name}'", "the model's coords")


def paired(value: Any, name: str, axes: Axes, shape: Shape, what: str) -> Aligned:
    """Put data or a tensor with named dims in the order of the observations."""
    if has_named_dims(value):
        return Aligned(_positional(value, axes.dims[name], what))
    return axes.align(value, name, shape, what)


def fit_mean(name: str, mu: Any, data: Any, shape: Shape) -> tuple[Any, tuple[Any, ...]]:
    """Return `mu`, ready to broadcast, and a shape that follows it under `pm.set_data`."""
    own = tuple(map(int, evaluate([mu.shape])[0])) if None in mu.type.shape else mu.type.shape
    if not shape and set(own) == {1}:
        return mu.sum(), ()
    lead = len(shape) - len(own)
    if lead < 0 or any(length not in (1, shape[lead + axis]) for axis, length in enumerate(own)):
        raise ModelError(
            f"The mean of '{name}' has shape {own}, but its observations have shape {shape}. Give "
            "both the same shape; a column of shape (n, 1) needs `.ravel()` to meet a vector."
        )
    lengths = [data.type.shape[axis] or data.shape[axis] for axis in range(len(shape))]
    for axis, length in enumerate(own):
        if length != shape[lead + axis]:
            mu = pt.specify_broadcastable(mu, axis)
        elif mu.type.shape[axis] is None:
            lengths[lead + axis] = mu.shape[axis]
    return mu, tuple(lengths)


def checked_noise(name: str, noise: Any, values: Array, axes: Axes) -> Any:
    """Return the noise in a form that `Balance.dist` takes, having checked its present values."""
    subject, label = f"The noise of '{name}'", partial(axes.label, name, values.shape)
    if is_auto(noise):
        return noise
    if is_distribution(noise):
        if has_named_dims(noise):
            raise ModelError(
                f"{subject} is a distribution of pymc.dims. Use that of pymc itself, such as "
                "pm.Normal.dist(0, sigma), which pairs with the observations by position."
            )
        noise = fill_noise(noise, np.isnan(values))
        flatten(np.empty(evaluate([noise.shape])[0]), values.shape, subject)
        if not random_sources(noise.owner.inputs):
            closed_form(noise, values.shape, evaluate, subject, label)
        return noise
    what = f"The noise bounds of '{name}'"
    noise = align_noise(noise, lambda part: paired(part, name, axes, values.shape, what), subject)
    if isinstance(noise, list) and any(map(is_distribution, noise)):
        raise ModelError(
            f"{subject} lists distributions. Give one `.dist()` with a vector of parameters, or "
            "one Balance for each kind of noise."
        )
    bounds = bounds_of(noise, subject)
    _check_known(bounds, noise, subject)
    missing = np.isnan(values)
    lower, upper = _fill(bounds[0], missing, np.min), _fill(bounds[1], missing, np.max)
    low, high = evaluate([lower, upper])
    bounds_law(low, high, values.shape, subject, label)
    return tuple(_as_broadcastable(end, values.shape) for end in (lower, upper))


def _check_known(bounds: Any, noise: Any, subject: str) -> None:
    if not (found := random_sources(bounds)):
        return
    if not found[0].name:
        raise ModelError(
            f"{subject} is computed from a distribution, but must be one `.dist()`. Put a factor "
            "into that distribution's parameters, and add a shift to `mu`."
        )
    unnamed = " A law of noise is written without a name, by `.dist()`." * (found[0] is noise)
    raise ModelError(
        f"{subject} depends on the parameter '{found[0].name}', but its bounds must be known "
        "beforehand. Write relative errors from the data, as in noise=0.05 * abs(observed), or use "
        f'noise="auto".{unnamed}'
    )


def _fill(end: Any, missing: Array, widest: Any) -> Any:
    """Give a missing observation whose bound is also missing the widest of the other bounds."""
    if isinstance(end, Variable):
        return end
    if end.shape == missing.shape and np.isfinite(end).any():
        return np.where(missing & np.isnan(end), widest(end[np.isfinite(end)]), end)
    return np.array(end)


def _as_broadcastable(end: Any, shape: Shape) -> Any:
    if not isinstance(end, Variable):
        return end
    [own] = evaluate([end.shape])
    axes = [axis for axis in range(-len(own), 0) if own[axis] != shape[axis]]
    return pt.specify_broadcastable(end, *(axis + len(own) for axis in axes))


def read_instruments(name: str, given: Any, axes: Axes, shape: Shape) -> Variable:
    """Return the instruments, with their rows in the order of the observations."""
    what, given = f"The instruments of '{name}'", in_memory(given)
    if isinstance(given, Variable):
        if random_sources([given]):
            raise ModelError(f"{what} depend on a random variable. Give data only.")
        return plain([given])[0]
    if is_frame(given):
        columns = list(as_columns(given, "instruments").values())
    elif isinstance(given, xr.DataArray) and given.ndim > len(shape):
        own = [dim for dim in given.dims if dim not in axes.dims_of(name, shape)][-1]
        columns = [given.isel({own: at}, drop=True) for at in range(given.sizes[own])]
    elif np.ndim(given) > len(shape):
        return pt.constant(as_floats(dense(given), what).copy())
    else:
        columns = [given]
    aligned = [as_floats(axes.align(x, name, shape, what).values, what) for x in columns]
    return pt.constant(np.stack(aligned, axis=-1) if aligned else np.zeros((*shape, 0)))
