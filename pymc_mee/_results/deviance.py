"""Whether a likelihood fits its observations, judged from its expansion about the estimate."""

import numpy as np
from scipy import special

from pymc_mee._numerics.laws.expansion import Expansion
from pymc_mee._utils.typing import Array

_SIMULATED, _FEWEST_COPIES, _MOST_COPIES = 20_000, 4, 200  # outcomes drawn, and copies of the data
_GROUPS, _LEAST_GROUP = 10, 10  # of rows with like predictions, and the fewest rows in one


@np.errstate(all="ignore")
def likelihood_p_value(law: Expansion, leverage: Array, rng: np.random.Generator) -> float:
    """Test the dispersion or, where single classes show none, the calibration."""
    if law.outcome.shows_dispersion:
        return _of_deviance(law, leverage, rng)
    return _of_calibration(law, leverage) if law.outcome.width == 1 else np.nan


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


def _of_calibration(law: Expansion, leverage: Array) -> float:
    """Sum the scores within groups of like predictions, after Hosmer and Lemeshow."""
    count = min(_GROUPS, law.size // _LEAST_GROUP)
    # With many effects to a row, the groups would be chosen by the outcomes themselves.
    if count < 3 or leverage.sum() ** 2 > 2 * law.size:
        return np.nan
    # Equal predictions stay together, lest the order of the rows decide.
    edges = np.quantile(law.point, np.arange(1, count) / count)
    group = np.searchsorted(edges, law.point)
    score, information = (np.bincount(group, x) for x in (law.loss.slope, law.scale**-2))
    used = information > 0
    return float(
        special.chdtrc(max(used.sum() - 2, 1), np.sum(score[used] ** 2 / information[used]))
    )
