"""Whether a likelihood fits its observations, judged from its expansion about the estimate."""

import numpy as np
from scipy import special

from pymc_mee._numerics.laws.expansion import Expansion
from pymc_mee._utils.indexing import group_by
from pymc_mee._utils.typing import Array

_SIMULATED, _FEWEST_COPIES, _MOST_COPIES = 20_000, 4, 200  # outcomes drawn, and copies of the data
_GROUPS, _LEAST_GROUP = 10, 10  # of rows with like predictions, and the fewest rows in one
_LEAST_EXPECTED = 3.0  # the count of a class in a group, for its score to be nearly Normal


@np.errstate(all="ignore")
def likelihood_p_value(law: Expansion, leverage: Array, rng: np.random.Generator) -> float:
    """Test the dispersion or, where single classes show none, the calibration."""
    if law.outcome.shows_dispersion:
        return _of_deviance(law, leverage, rng)
    # With many effects to an outcome, the groups would be chosen by the outcomes themselves.
    if leverage.sum() ** 2 > 2 * law.size:
        return np.nan
    if law.outcome.width == 1:
        return _of_calibration(law)
    return _of_class_calibration(law.outcome.y, law.outcome.mean(law.point), leverage.sum())


def _of_deviance(law: Expansion, leverage: Array, rng: np.random.Generator) -> float:
    """Refer the deviance to a scaled χ² of its simulated moments, as small counts need."""
    outcome, m = law.outcome, law.point
    copies = int(np.clip(_SIMULATED // len(m), _FEWEST_COPIES, _MOST_COPIES))
    drawn = [outcome.observing(outcome.draw(m, rng)).loss(m).value for _ in range(copies)]
    units = np.reshape(drawn, (copies, -1, outcome.width)).sum(axis=-1)
    # Fitting takes half of its leverage from a row's loss, unless the row is all but a yes or no.
    mean = units.sum() / copies - leverage[law.sd <= outcome.unit(m)].sum() / 2
    variance = units.var(axis=0, ddof=1).sum() * (1 + 1 / copies)
    mean = max(mean, 0.5)
    return float(
        special.gammaincc(mean**2 / variance, max(law.loss.value.sum(), 0) * mean / variance)
    )


def _of_calibration(law: Expansion) -> float:
    """Sum the scores within groups of like predictions, after Hosmer and Lemeshow."""
    if (group := _groups(law.point, _LEAST_GROUP)) is None:
        return np.nan
    score, information = (np.bincount(group, x) for x in (law.loss.slope, law.scale**-2))
    used = information > 0
    return float(
        special.chdtrc(max(used.sum() - 2, 1), np.sum(score[used] ** 2 / information[used]))
    )


def _of_class_calibration(chosen: Array, shares: Array, n_fitted: float) -> float:
    """Do the same for several classes, in groups along the first principal axis of their shares."""
    axis = np.linalg.svd(shares - shares.mean(axis=0), full_matrices=False)[2][0]
    if (group := _groups((shares @ axis).round(12), _LEAST_GROUP * len(axis) // 2)) is None:
        return np.nan
    statistic, counts = 0.0, []
    for _, rows in group_by(group):
        # The classes that are least expected are pooled, and their count follows from the others'.
        order = np.argsort(expected := shares[rows].sum(axis=0))
        pooled = np.searchsorted(expected[order].cumsum(), _LEAST_EXPECTED) + 1
        kept = order[pooled:][expected[order[pooled:]] >= _LEAST_EXPECTED]
        own = shares[rows][:, kept]
        score = chosen[rows].sum(axis=0)[kept] - expected[kept]
        statistic += score @ np.linalg.pinv(np.diag(expected[kept]) - own.T @ own) @ score
        counts.append(len(kept))
    dof = sum(counts) - min(2 * np.mean(counts), n_fitted)
    return float(special.chdtrc(max(dof, 1), statistic)) if any(counts) else np.nan


def _groups(predictions: Array, least_size: int) -> Array | None:
    """Return groups of like predictions. Equal ones stay together, lest the rows' order decide."""
    count = min(_GROUPS, len(predictions) // least_size)
    if count < 3:
        return None
    return np.searchsorted(np.quantile(predictions, np.arange(1, count) / count), predictions)
