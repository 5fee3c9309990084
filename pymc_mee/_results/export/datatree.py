"""Draws of the ensemble or of the estimate, assembled as ArviZ expects them."""

import math
from collections.abc import Container, Mapping
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version

import numpy as np
import xarray as xr
from pytensor.graph.basic import Variable
from scipy import sparse

from pymc_mee._model.description import Description, Scales
from pymc_mee._model.layout import Layout
from pymc_mee._results.export.saved import mee_group
from pymc_mee._results.source import NoiseDraws, Source
from pymc_mee._utils.arguments import ENSEMBLE
from pymc_mee._utils.axes import SAMPLE_DIMS
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.matrices import chunks
from pymc_mee._utils.typing import Array

MAX_NUMBERS = 2**30  # in one DataTree: 8 GiB
_WHOLE = 1e-6  # a value this near an integer is one, but for rounding


def sample_tree(source: Source, draws: int, chains: int, rng: np.random.Generator) -> xr.DataTree:
    """Draw the variables and the observations, and add the data and the `mee` group."""
    estimation, description = source.estimation, source.estimation.description
    tensors = {**description.free, **description.deterministics}
    tilt = (
        description.by_observation(estimation.solution.noise_tilt)
        if source.name == ENSEMBLE
        else 0.0
    )
    description = description.uninstrumented
    noise = source.noise(partial(description.noise, additive=True), tilt)
    posterior, predictive = draw_groups(source, description, tensors, noise, (chains, draws), rng)
    observed = {name: x.values.copy() for name, x in description.observations.items()}
    return assemble(
        source.name,
        posterior=posterior,
        posterior_predictive=predictive,
        observed_data=description.axes.dataset(observed),
        constant_data=constant_data(description, estimation.scales),
        mee=mee_group(estimation),
    )


def draw_groups(
    source: Source,
    description: Description,
    tensors: Mapping[str, Variable],
    noise: NoiseDraws,
    size: tuple[int, int],
    rng: np.random.Generator,
    only_means: Container[str] = (),
) -> tuple[xr.Dataset, xr.Dataset]:
    """Return draws of `tensors`, and of the observed variables with their `noise`.

    A likelihood gives its outcomes, unless it is named in `only_means`.
    """
    observations, likelihoods = description.observations, description.likelihoods
    averaged = {name: description.variables[name] for name in likelihoods if name in only_means}
    named, tensors = tensors, {**tensors, **averaged}
    outcomes = {
        name: source.outcomes(description, name) for name in likelihoods if name not in tensors
    }
    means = {name: x.curve for name, x in observations.items() if not x.likelihood}
    function = source.trace(description, [*tensors.values(), *means.values()])
    outputs = Layout(dict(zip([*tensors, *means], function.shapes, strict=True)), description.axes)
    shapes = {
        **outputs.shapes,
        **{k: x.values.shape for k, x in observations.items() if k not in averaged},
    }
    count, width = math.prod(size), max(1, sum(map(math.prod, shapes.values())))
    if count * width > MAX_NUMBERS:
        raise ModelError(
            f"{count:,} draws of {width:,} variables and predictions exceed the limit of "
            f"{MAX_NUMBERS:,} numbers. Ask for at most {MAX_NUMBERS // width:,} draws over all "
            "chains; `mean`, `sd` and `fitted` need none."
        )

    theta = source.draw(count, rng)
    arrays = {name: np.empty((count, *shape)) for name, shape in shapes.items()}
    for chunk in chunks(count, width):
        values = outputs.split(function(theta[chunk]))
        for name in tensors:
            arrays[name][chunk] = values[name]
        for name, draw in outcomes.items():
            arrays[name][chunk] = draw(theta[chunk], rng)
        added = description.rows.split(noise(theta[chunk], rng)) if means else {}
        for name in means:
            errors = added[name]
            aligned = np.expand_dims(
                values[name], tuple(range(1, 1 + errors.ndim - values[name].ndim))
            )
            np.add(aligned, errors, out=arrays[name][chunk])

    def labelled(variables: Mapping[str, Variable]) -> xr.Dataset:
        typed = {name: _as_dtype_of(x, arrays[name]) for name, x in variables.items()}
        by_chain = {name: x.reshape(*size, *x.shape[1:]) for name, x in typed.items()}
        return description.axes.dataset(by_chain, SAMPLE_DIMS)

    return labelled(named), labelled({k: x.rv for k, x in observations.items()} | averaged)


def constant_data(description: Description, scales: Scales) -> xr.Dataset:
    """Return the dense `pm.Data` that are not observations."""
    names = description.constant_data
    values = description.evaluate([description.data[name] for name in names], scales)
    pairs = zip(names, values, strict=True)
    return description.axes.dataset({k: np.asarray(v) for k, v in pairs if not sparse.issparse(v)})


def assemble(of: str, /, **groups: xr.Dataset) -> xr.DataTree:
    """Return the groups that hold anything as a tree, with ArviZ's attributes."""
    attributes = {
        "created_at": datetime.now(UTC).isoformat(),
        "inference_library": "pymc_mee",
        "inference_library_version": _VERSION,
    }
    for group in groups.values():
        for name in group.variables:
            if "/" in str(name):
                raise ModelError(f"A DataTree cannot hold '{name}'. Use a name without '/'.")
        group.attrs.update(attributes)
        if SAMPLE_DIMS[0] in group.dims:
            group.attrs["sample_dims"] = list(SAMPLE_DIMS)
            group.attrs["draws_of"] = of
    return xr.DataTree.from_dict({name: group for name, group in groups.items() if group.data_vars})


def _as_dtype_of(tensor: Variable, values: Array) -> Array:
    """Return whole numbers and booleans as such, unless one is missing or lies between."""
    if tensor.dtype.startswith("float") or not np.isfinite(values).all():
        return values
    if np.abs(values - np.rint(values)).max(initial=0) > _WHOLE:
        return values
    return np.rint(values).astype(tensor.dtype)


_VERSION = version("pymc-mee")
