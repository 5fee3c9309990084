"""`compare`: one table of held-out scores."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_mee._bayes.comparison.entrants import FitEntrant, PosteriorEntrant, same_observations
from pymc_mee._bayes.comparison.scores import SCORES, log_score, score, tabulate
from pymc_mee._results.fit import Fit
from pymc_mee._results.prediction.folds import DEFAULT_FOLDS, assign_folds
from pymc_mee._utils.arguments import (
    RandomSeed,
    check_count,
    check_executor,
    check_of,
    check_share,
    random_generator,
)
from pymc_mee._utils.errors import InfeasibleError, ModelError
from pymc_mee._utils.parallel import map_with_progress
from pymc_mee._utils.typing import Array

type Entrant = FitEntrant | PosteriorEntrant

# The most observations that are left out one by one by default.
_ONE_BY_ONE, _ONE_BY_ONE_IF_SLOW = 100, 25
_MAX_NUMBERS = 2**27  # draws of one fold's observations


def compare(
    results: Mapping[str, Any],
    *,
    of: str | Sequence[str] = "ensemble",
    folds: Any = None,
    draws: int = 1000,
    ci_prob: float = 0.9,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
    executor: Executor | None = None,
) -> pd.DataFrame:
    """Score maximum entropy fits and Bayesian posteriors on the same held-out observations.

    Every method is fitted again without each fold, so this also works under bounded noise, where
    `arviz.loo` does not. Free scales are estimated in each fold on both sides. Restrictions are
    never held out, and a half-width from ``noise="auto"`` keeps its value on both sides.

    Parameters
    ----------
    results : dict
        Results on the same observations, by name. Each is a `Fit`, a DataTree from `sample_bayes`
        or `pymc.sample` on the model of one of those fits, or a pair ``(DataTree, model)``.
    of : {"ensemble", "estimate"} or a list of them, default "ensemble"
        Which answer of each `Fit` to score. With both, it has a row for each, such as
        ``"MEE estimate"``.
    folds : int or labels, optional
        As for `Fit.loo`. The default is leave-one-out up to 25 observations (100 without a
        posterior or a free scale), and 10 folds beyond.
    draws : int, default 1000
        The number of predictive draws for each observation.
    ci_prob : float, default 0.9
        The probability of the central predictive intervals.
    random_seed : int, sequence of int, Generator or RandomState, optional
        The same seed gives the same table.
    progressbar : bool, default True
        Whether long work shows its progress.
    executor : concurrent.futures.Executor, optional
        Spreads the folds.

    Returns
    -------
    pandas.DataFrame
        One row for each method, or for each observed variable and method if there are several.
        ``rmse`` is the error of the predictive mean and ``crps`` that of the whole distribution;
        lower is better. ``coverage`` and ``width`` describe the intervals. ``*_diff`` is the
        difference from the first method, and ``*_diff_se`` its standard error. ``attrs`` holds
        ``n_folds``, ``ci_prob`` and ``held_fixed``. With counts, classes or another likelihood
        there is also ``log_score``, the mean of −log of the predictive probability or density.
        Classes without an order have no other score.

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_mee as mee
    >>> with pm.Model():
    ...     slope = pm.Uniform("slope", 0, 4)
    ...     _ = mee.Balance("y", slope * np.arange(4), noise=0.5, observed=[0.1, 1.2, 1.9, 3.3])
    ...     fits = {"paper": mee.fit(), "closer": mee.fit(entropy_weight=0.9)}
    >>> list(mee.compare(fits).index)
    ['paper', 'closer']
    """
    if check_count("draws", draws) < 2:
        raise ModelError("`draws` must be at least 2.")
    ci_prob, rng = check_share("ci_prob", ci_prob), random_generator(random_seed)
    check_executor(executor)
    entrants = _read_entrants(results, of, rng)
    first = next(iter(entrants.values()))
    layout, observed = first.rows, first.observed
    positions = {name: _positions(name, x, first) for name, x in entrants.items()}
    measured = np.all(
        [(positions[name] >= 0) & x.measured[positions[name]] for name, x in entrants.items()], 0
    )
    if not measured.any():
        raise ModelError("The results share no observed variable to hold out. Name them alike.")

    if folds is None:
        slow = any(x.is_slow for x in entrants.values())
        most = _ONE_BY_ONE_IF_SLOW if slow else _ONE_BY_ONE
        folds = most if measured.sum() <= most else DEFAULT_FOLDS
    variable = layout.join({name: at for at, name in enumerate(layout.shapes)})
    held_out = assign_folds(folds, layout, measured, variable, rng)
    if (largest := max(map(len, held_out))) * draws > _MAX_NUMBERS:
        raise ModelError(
            f"{draws:,} draws of a fold of {largest:,} observations exceed the limit of "
            f"{_MAX_NUMBERS:,} numbers. Use more folds or fewer draws."
        )

    with_logp = any(x.has_likelihoods for x in entrants.values())
    work = partial(_score_fold, entrants, positions, draws, ci_prob, with_logp)
    seeded = list(zip(held_out, rng.integers(2**62, size=len(held_out)), strict=True))
    scores = np.empty((len(entrants), len(SCORES) - (not with_logp), len(observed)))
    for rows, found in zip(
        held_out, map_with_progress(work, seeded, progressbar, executor), strict=True
    ):
        scores[..., rows] = found
    tables = {
        name: tabulate(dict(zip(entrants, scores[..., span][..., measured[span]], strict=True)))
        for name, span in layout.slices.items()
        if measured[span].any()
    }
    table = pd.concat(tables, names=["observed"])
    table = table.droplevel("observed") if len(tables) == 1 else table
    fixed = sorted({f"half-width of {name}" for x in entrants.values() for name in x.held_fixed})
    table.attrs = {"n_folds": len(held_out), "ci_prob": ci_prob, "held_fixed": fixed}
    return table


def _score_fold(
    entrants: Mapping[str, Entrant],
    positions: Mapping[str, Array],
    draws: int,
    ci_prob: float,
    with_logp: bool,
    fold: tuple[Array, int],
) -> list[Array]:
    scores = []
    for name, entrant in entrants.items():
        rows = positions[name][fold[0]]
        mean, drawn, logps = entrant.predict(rows, draws, np.random.default_rng(fold[1]), with_logp)
        found = score(entrant.observed[rows], mean, drawn, ci_prob)
        scores.append(found if logps is None else np.vstack([found, log_score(logps)]))
    return scores


def _read_entrants(results: Any, of: Any, rng: np.random.Generator) -> dict[str, Entrant]:
    if not isinstance(results, Mapping) or isinstance(results, xr.DataTree) or not results:
        raise ModelError('`results` must be a dict, such as {"MEE": fit, "Bayes": idata}.')
    answers = list(
        dict.fromkeys(map(check_of, of if isinstance(of, list | tuple) and of else [of]))
    )
    fits = {
        name: {
            f"{name} {answer}" if len(answers) > 1 else name: FitEntrant(result._source(answer))
            for answer in answers
        }
        for name, result in results.items()
        if isinstance(result, Fit)
    }
    models = [next(iter(own.values())) for own in fits.values()]
    entrants: dict[str, Entrant] = {}
    for name, result in results.items():
        own: Mapping[str, Entrant] = fits.get(name, {})
        own = own or {name: _read_posterior(name, result, models, rng)}
        if taken := own.keys() & entrants:
            raise ModelError(f"Two rows would be named {taken.pop()!r}. Rename one in `results`.")
        entrants |= own
    return entrants


def _read_posterior(
    name: str, result: Any, fits: list[FitEntrant], rng: np.random.Generator
) -> PosteriorEntrant:
    """Pair draws with the model given, or else with that of the first fit that they follow."""
    tree, model = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not isinstance(tree, xr.DataTree) or "posterior" not in tree.children:
        raise ModelError(
            f"{name!r} must be a Fit, a DataTree with a posterior, or a pair (DataTree, model), "
            f"not this {type(tree).__name__}."
        )
    if "mee" in tree.children:
        raise ModelError(
            f"{name!r} holds draws from a maximum entropy fit. Pass the Fit itself, which "
            "pymc_mee.fit(model, start=draws) rebuilds at once."
        )
    if model is not None:
        try:
            return PosteriorEntrant.of_model(tree, model, fits)
        except ModelError as error:
            raise ModelError(f"{name!r} cannot be refitted with its model. {error}") from None
    reasons = []
    for fit in fits:
        description = fit.estimation.description
        try:
            entrant = PosteriorEntrant(tree, description.source, description.axes, [fit])
            entrant.check_posterior(rng)
            return entrant
        except (ModelError, InfeasibleError) as error:
            reasons.append(f" {error}")
    raise ModelError(
        f"{name!r} is not the posterior of any fit's model here.{''.join(reasons[:1])} Sample "
        f"that model with sample_bayes, or pass the draws with their own: "
        f"{{{name!r}: (idata, model)}}."
    )


def _positions(name: str, entrant: Entrant, first: Entrant) -> Array:
    """Return the entrant's row for each row of `first`, or −1 where it lacks the variable."""
    own = entrant.rows.split(np.arange(entrant.rows.size))
    for variable, values in first.rows.split(first.observed).items():
        if variable in own and not same_observations(entrant.observed[own[variable]], values):
            raise ModelError(
                f"{name!r} has other observations of '{variable}' than the first result. Fit all "
                "to the same data, in the same order."
            )
    return first.rows.join(dict.fromkeys(first.rows.shapes, -1) | own).astype(int)
