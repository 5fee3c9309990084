"""A tall linear model under Normal noise, reduced to one row more than it has columns.

With [X, y] / sd = QR, the rows of R are sufficient statistics. Under noise of k · sd they have an
sd of k, and the same evidence as all n rows but for a factor of k^(len(R) − n) / Π sd.
"""

from dataclasses import replace

import numpy as np

from pymc_mee._fitting.rescaling import stretch
from pymc_mee._numerics.dual.factorizations import gram_rows, row_chunks
from pymc_mee._numerics.laws import Law, Normal
from pymc_mee._numerics.problem import Curve, Problem
from pymc_mee._utils.indexing import compact
from pymc_mee._utils.threads import on_threads
from pymc_mee._utils.typing import Array

_FEWEST_ROWS = 2000  # below which the calls cost more than the rows
_ROWS_A_COLUMN = 4  # with fewer, the rows of R are too many to repay the QR
_PROPORTIONAL = 1e-14  # the rounding of a ratio of two sds


class SufficientRows:
    """The rows of R, for a linear `curve` and independent Normal `noise`."""

    def __init__(self, curve: Curve, observed: Array, noise: Law, weights: Array) -> None:
        self._noise, used = noise, np.flatnonzero(weights)
        sd = noise.scale[used] / np.sqrt(weights[used])
        residual = (observed - noise.center - curve.baseline)[used]

        def triangle(run: slice) -> Array:
            rows = np.column_stack([curve.linear.design[used[run]], residual[run]])
            return np.linalg.qr(rows / sd[run, None], "r")

        size = curve.linear.law.size + 1
        runs = list(row_chunks(len(used), size, gram_rows(size)))
        upper = np.linalg.qr(np.vstack(on_threads(triangle, runs)), "r")
        linear = replace(curve.linear, design=np.ascontiguousarray(upper[:, :-1]))
        self._curve = replace(curve, baseline=np.zeros(size), linear=linear)
        self._observed, self._rows_saved, self._log_sd = (
            upper[:, -1],
            len(sd) - size,
            np.log(sd).sum(),
        )

    def at(self, noise: Law, ratio: Array) -> tuple[Problem, float] | None:
        """Return the small problem with θ stretched by `ratio`, and the log evidence that it lacks.

        Return None unless `noise` is a multiple of the one it was built with, about one centre.
        """
        multiples = compact(noise.scale) / compact(self._noise.scale)
        multiple = multiples[0]
        is_multiple = multiple > 0 and np.ptp(multiples) <= _PROPORTIONAL * multiple
        if not is_multiple or np.any(compact(noise.center) != compact(self._noise.center)):
            return None
        ones = np.ones(len(self._observed))
        curve, noise = stretch(self._curve, ratio), Normal(0 * ones, multiple * ones)
        problem = Problem(curve, self._observed, noise, ones, "statistic {}".format)
        return problem, -self._rows_saved * np.log(multiple) - self._log_sd


def is_worth_reducing(curve: Curve, weights: Array) -> bool:
    """Whether a curve's design is dense, and tall in the rows that have weight."""
    design, columns = curve.linear.design, curve.linear.law.size
    is_tall = np.count_nonzero(weights) >= max(_FEWEST_ROWS, _ROWS_A_COLUMN * columns)
    return bool(is_tall and columns and isinstance(design, np.ndarray))
