"""A fit in a few lines of text, or of HTML."""

from html import escape
from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd

from pymc_mee._fitting.record import Estimation
from pymc_mee._results.goodness import misfits, standardized
from pymc_mee._results.uncertainty.stderr import Uncertainty
from pymc_mee._results.variables import FreeVariables

MAX_ROWS = 20
_MAX_SCALES = 8
_COLUMNS = ["estimate", "stderr", "lower", "upper", "prior_share", "ensemble_mean", "ensemble_sd"]
_NUMBER = "{:.6g}".format


class Report(NamedTuple):
    """A heading, the first rows of the summary, and remarks."""

    heading: str
    table: pd.DataFrame
    remarks: list[str]

    def text(self) -> str:
        return "\n".join([self.heading, self.table.to_string(float_format=_NUMBER), *self.remarks])

    def html(self) -> str:
        table = self.table.to_html(float_format=_NUMBER, escape=True, border=0)
        remarks = "".join(f"<p>{escape(remark)}</p>" for remark in self.remarks)
        # These classes keep MathJax from reading a name with dollar signs as a formula.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<p><strong>{escape(self.heading)}</strong></p>{table}{remarks}</div>"
        )


def report(uncertainty: Uncertainty, summary: pd.DataFrame, size: int) -> Report:
    """Describe a fit, given the first rows of a summary that has `size` in all."""
    estimation = uncertainty.estimation
    remarks = [f"... and {size - len(summary):,} more"] if size > len(summary) else []
    wrong = misfits(estimation, uncertainty.linear).values()
    remarks += [misfit.explanation for misfit in wrong]
    notes = summary["note"].str.split("; ").explode()
    for note in notes[~notes.isin(["", *(misfit.note for misfit in wrong)])].unique():
        remarks.append(f"{', '.join(notes.index[notes == note])}: {note}.")
    remarks.append("ensemble_sd is the spread of the ensemble, not an error bar.")
    return _framed(estimation, size, summary[_COLUMNS].round({"prior_share": 2}), remarks)


def overview(variables: FreeVariables) -> Report:
    """Describe a fit by variable, where even one error would take as long as a step of the fit."""
    estimation = variables.estimation
    solution, rows = estimation.solution, estimation.description.rows
    table = pd.DataFrame.from_dict(
        {
            name: (" × ".join(map(str, x.shape)), x.min(), x.mean(), x.max())
            for name, x in variables.layout.split(variables.at(solution.mean)).items()
            if x.size
        },
        "index",
        columns=["shape", "least estimate", "mean estimate", "greatest estimate"],
    )
    squares = rows.split(standardized(solution.problem, solution.fitted) ** 2)
    remarks = [
        f"χ²/r of '{name}' is {np.mean(squares[name][noisy]):.3g}."
        for name, noisy in rows.split(solution.problem.noisy).items()
        if noisy.any()
    ]
    remarks.append("For errors, see `stderr`, or `summary` of a Deterministic sum over a region.")
    return _framed(estimation, variables.layout.size, table, remarks)


def _framed(estimation: Estimation, size: int, table: pd.DataFrame, remarks: list[str]) -> Report:
    """Add what is said of every fit."""
    description, solution = estimation.description, estimation.solution
    tilted = size - sum(estimation.scales[name].size for name in description.scales)
    heading = (
        f"Maximum entropy fit ({solution.ensemble.method}); "
        f"parameters: {tilted:,}, balances: {int((solution.problem.weights > 0).sum()):,}"
    )
    for name, value in estimation.scales.items():
        numbers = ", ".join(f"{x:.4g}" for x in islice(value.flat, _MAX_SCALES))
        numbers += ", ..." if value.size > _MAX_SCALES else ""
        if name in description.scales:
            source = "from the best fit" if estimation.weight.rule else "by empirical Bayes"
            remarks.append(f"Scale set {source}: {name} = {numbers}")
        else:
            remarks.append(f"Noise half-width set from the data: {name} ± {numbers}")
    if estimation.weight.rule:
        remarks.append(estimation.weight.remark)
    remarks.append(
        f"entropy {solution.entropy:.6g}, divergence {solution.divergence:.6g}, "
        f"balance residual {solution.residual:.1e}"
    )
    return Report(heading, table, remarks)
