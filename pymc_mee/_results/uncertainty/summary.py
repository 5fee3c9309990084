"""One table of a fit's variables."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from pymc_mee._fitting.record import Estimation
from pymc_mee._model.layout import Layout
from pymc_mee._results.estimate.nearest import PointEstimate
from pymc_mee._results.moments import EnsembleMoments, free_moments
from pymc_mee._results.prediction.predict import on_new_data, select_names
from pymc_mee._results.uncertainty.stderr import StandardErrors, standard_errors
from pymc_mee._results.variables import FreeVariables
from pymc_mee._utils.typing import Array


def summary_table(
    layout: Layout, estimate: Array, errors: StandardErrors, moments: EnsembleMoments
) -> pd.DataFrame:
    """Return the estimate and its error, then the ensemble's moments, then the flags."""
    columns = {
        "estimate": estimate,
        "stderr": errors.stderr,
        "ensemble_mean": layout.join(moments.mean),
        "ensemble_sd": layout.join(moments.sd),
        "at_bound": errors.at_bound,
        "note": errors.notes,
    }
    return pd.DataFrame(columns, index=layout.labels(), copy=True)


def summarize_functions(
    estimation: Estimation,
    nearest: PointEstimate,
    var_names: str | Sequence[str] | None,
    data: Any,
    coords: Any,
) -> pd.DataFrame:
    """Return the table for any of the model's variables; by default, for the observed ones."""
    fitted, target = estimation.description, estimation
    known = fitted.observations if var_names is None else fitted.variables
    names = select_names(var_names, list(known))
    if data is not None or coords is not None:
        target = replace(estimation, description=on_new_data(estimation, names, data, coords))
    variables = FreeVariables.of(target, names)
    errors, moments = standard_errors(estimation, nearest, variables), free_moments(target, names)
    return summary_table(variables.layout, variables.at(nearest.theta), errors, moments)
