"""A fit in a few lines of text."""

from itertools import islice

import pandas as pd

from pymc_mee._fitting.record import Estimation
from pymc_mee._model.layout import Layout
from pymc_mee._results.moments import EnsembleMoments

_MAX_ROWS = 20
_MAX_SCALES = 8


def describe(estimation: Estimation, moments: EnsembleMoments) -> str:
    """Return the size of the problem, a table of moments, the scales and the diagnostics."""
    description, solution = estimation.description, estimation.solution
    names = [name for name in description.free if name not in description.scales]
    free = Layout({name: moments.mean[name].shape for name in names}, description.axes)
    shown = min(free.size, _MAX_ROWS)
    table = pd.DataFrame(
        {"mean": free.join(moments.mean)[:shown], "sd": free.join(moments.sd)[:shown]},
        index=[free.label(index) for index in range(shown)],
    )
    balances = int((solution.problem.weights > 0).sum())
    lines = [
        f"Maximum entropy fit ({solution.ensemble.method}); "
        f"parameters: {free.size:,}, balances: {balances:,}",
        table.to_string(float_format="{:.6g}".format),
    ]
    if free.size > shown:
        lines.append(f"... and {free.size - shown:,} more")
    lines.append("sd is the spread of the ensemble, not an error bar on the mean.")

    for name, value in estimation.scales.items():
        numbers = ", ".join(f"{x:.4g}" for x in islice(value.flat, _MAX_SCALES))
        numbers += ", ..." if value.size > _MAX_SCALES else ""
        if name in description.scales:
            lines.append(f"Scale set by empirical Bayes: {name} = {numbers}")
        else:
            lines.append(f"Noise half-width set from the data: {name} ± {numbers}")
    lines.append(
        f"entropy {solution.entropy:.6g}, divergence {solution.divergence:.6g}, "
        f"balance residual {solution.residual:.1e}"
    )
    return "\n".join(lines)
