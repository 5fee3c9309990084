"""Predictions at new data."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_mee._distributions.noise import read_noise
from pymc_mee._fitting.record import Estimation
from pymc_mee._graphs.noise_bounds import align_noise
from pymc_mee._graphs.traversal import sources
from pymc_mee._model.description import Description, Scales
from pymc_mee._model.new_data import with_data
from pymc_mee._numerics.laws import Exact, Law, join_laws
from pymc_mee._results.export.datatree import assemble, constant_data, draw_groups
from pymc_mee._results.source import Source
from pymc_mee._utils.arguments import check_observed_names, select_names
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.user_data import as_columns


def predict(
    source: Source,
    data: Any,
    coords: Any,
    noise: Any,
    var_names: str | Sequence[str] | None,
    size: tuple[int, int],
    rng: np.random.Generator,
) -> xr.DataTree:
    """Draw the observed variables and Deterministics at new data, `size` = (chains, draws)."""
    estimation = source.estimation
    fitted, scales = estimation.description.uninstrumented, estimation.scales
    data = as_columns(data, "data")
    wanted = select_names(var_names, [*fitted.observations, *fitted.deterministics])
    noise = _by_variable(noise, fitted)
    new = on_new_data(estimation, wanted, data, coords)
    for name in new.likelihoods:
        _check_outcomes(name, noise[name], new, scales)

    deterministics = {name: x for name, x in new.deterministics.items() if name in wanted}
    if var_names is None and data:
        deterministics = _computable(deterministics, new, estimation, data)

    def noise_at(scales: Scales) -> Law:
        spans = new.rows.slices.items()
        return join_laws(
            [
                (np.arange(x.start, x.stop), _noise_law(k, noise[k], new, fitted, scales))
                for k, x in spans
            ]
        )

    tensors = {**new.free, **deterministics}
    only_means = [name for name in new.likelihoods if not noise[name]]
    variables, observed = draw_groups(
        source, new, tensors, source.noise(noise_at), size, rng, only_means
    )
    return assemble(
        source.name,
        posterior=variables[list(new.free)],
        predictions=observed.merge(variables[list(deterministics)], compat="override"),
        predictions_constant_data=constant_data(_with_current_data(new), scales),
    )


def on_new_data(
    estimation: Estimation, wanted: Sequence[str], data: Any, coords: Any
) -> Description:
    """Return the model on new data, with only those observed variables that are wanted."""
    fitted = estimation.description
    kept = replace(
        fitted, observations={k: x for k, x in fitted.observations.items() if k in wanted}
    )
    data, coords = as_columns(data, "data"), as_columns(coords, "coords")
    return with_data(kept, estimation.scales, data, coords)


def _by_variable(noise: Any, description: Description) -> dict[str, Any]:
    names = description.observations
    if not isinstance(noise, Mapping):
        return dict.fromkeys(names, noise)
    check_observed_names("noise", noise, names)
    return dict.fromkeys(names, True) | dict(noise)


def _check_outcomes(name: str, noise: Any, new: Description, scales: Scales) -> None:
    if not isinstance(noise, bool | np.bool_):
        raise ModelError(
            f"'{name}' is drawn from its likelihood, and takes no other noise. Give it noise=True "
            "for outcomes, or noise=False for their means."
        )
    try:
        if noise:
            new.noise_of(name, scales)
    except ModelError as error:
        raise ModelError(
            f"The likelihood of '{name}' does not carry over to the new rows. Hold its trials or "
            f"limits in pm.Data and give their new values, or pass noise=False. ({error})"
        ) from None


def _noise_law(name: str, noise: Any, new: Description, fitted: Description, scales: Scales) -> Law:
    shape, size = new.rows.shapes[name], math.prod(new.rows.shapes[name])
    if name in new.likelihoods:
        return Exact(np.zeros(size))
    if not isinstance(noise, bool | np.bool_):
        align = partial(new.axes.align, name=name, shape=shape, what="The noise bounds")
        noise = align_noise(noise, align, "The noise")
        return read_noise(noise, shape, partial(new.axes.label, name, shape))
    if not noise:
        return Exact(np.zeros(size))
    try:
        return new.noise_of(name, scales)
    except ModelError as error:
        if shape == fitted.rows.shapes[name]:
            raise
        law = fitted.noise_of(name, scales)
        alike = all(np.all(x == x[0]) for x in (law.center, law.scale, law.lower, law.upper))
        if alike and not law.groups and not _uses_new_data(name, new):
            return law.take(np.zeros(size, int))
        raise ModelError(
            f"The noise of '{name}' does not carry over to the new rows, of shape {shape}. Give "
            "new values for any pm.Data in it, or pass their own `noise`, or noise=False. "
            f"({error})"
        ) from None


def _uses_new_data(name: str, new: Description) -> bool:
    """Whether the noise of an observed variable depends on data that were replaced."""
    observation = new.observations[name]
    replaced = new.overrides.keys() & new.data.values()
    return not replaced.isdisjoint(
        sources([observation.rv], [observation.curve]) - {observation.curve}
    )


def _computable(
    deterministics: Mapping[str, Variable],
    new: Description,
    estimation: Estimation,
    data: Mapping[str, Any],
) -> dict[str, Variable]:
    """Leave out the Deterministics that belong to the old rows, such as residuals."""
    stale = {x for name, x in new.data.items() if name not in {*new.constant_data, *data}}
    kept = {}
    for name, tensor in deterministics.items():
        used = sources([tensor])
        if not stale.isdisjoint(used) and not new.overrides.keys().isdisjoint(used):
            continue
        try:
            new.axes.dims_of(name, new.trace([tensor], estimation.scales).shapes[0])
        except ModelError as error:
            warnings.warn(f"The predictions leave out '{name}'. {error}", stacklevel=4)
        else:
            kept[name] = tensor
    return kept


def _with_current_data(new: Description) -> Description:
    """Drop from the constant data any that keep an old length along a resized dim."""
    resized = {dim for dim, length in new.dim_lengths.items() if length in new.overrides}
    current = [
        name
        for name in new.constant_data
        if new.data[name] in new.overrides or resized.isdisjoint(new.axes.dims.get(name, ()))
    ]
    return replace(new, constant_data=current)
