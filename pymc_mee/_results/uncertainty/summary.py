"""One table of a fit's variables."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from pymc_mee._fitting.record import Estimation
from pymc_mee._results.moments import EnsembleMoments
from pymc_mee._results.prediction.predict import on_new_data
from pymc_mee._results.uncertainty.stderr import StandardErrors
from pymc_mee._results.variables import FreeVariables
from pymc_mee._utils.arguments import select_names
from pymc_mee._utils.typing import Array


def summary_table(
    variables: FreeVariables, theta: Array, errors: StandardErrors, moments: EnsembleMoments
) -> pd.DataFrame:
    """Return the estimate and its error, then the ensemble's moments, then the flags."""
    layout, count = variables.layout, len(errors.stderr)
    columns = {
        "estimate": variables.at(theta)[:count],
        "stderr": errors.stderr,
        "lower": errors.lower,
        "upper": errors.upper,
        "prior_share": errors.prior_share,
        "ensemble_mean": layout.join(moments.mean)[:count],
        "ensemble_sd": layout.join(moments.sd)[:count],
        "at_bound": errors.at_bound,
        "note": errors.notes,
    }
    labels = layout.labels() if count == layout.size else list(map(layout.label, range(count)))
    return pd.DataFrame(columns, index=labels, copy=True)


def named_variables(
    estimation: Estimation, var_names: str | Sequence[str] | None, data: Any, coords: Any
) -> FreeVariables:
    """Return any of the model's variables, on any data; by default, the observed ones."""
    fitted = estimation.description
    known = fitted.observations if var_names is None else fitted.variables
    names = select_names(var_names, list(known))
    if data is not None or coords is not None:
        estimation = replace(estimation, description=on_new_data(estimation, names, data, coords))
    return FreeVariables.of(estimation, names)
