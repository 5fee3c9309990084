"""Checks of the arguments that several public functions share."""

from collections.abc import Collection, Iterable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from pymc_mee._utils.errors import ModelError

type RandomSeed = int | Sequence[int] | np.random.Generator | np.random.RandomState | None

ENSEMBLE, ESTIMATE = "ensemble", "estimate"
AUTO, CROSS_VALIDATION = "auto", "cv"  # the rules that choose the entropy's weight


def check_count(name: str, value: Any) -> int:
    """Return a positive whole number, or refuse it by name."""
    if hasattr(value, "free_RVs"):
        raise ModelError(f"`{name}` must be a positive integer. Pass the model as `model=`.")
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ModelError(f"`{name}` must be a positive integer, not {value!r}.")
    return int(value)


def check_share(name: str, value: Any) -> float:
    """Return a number strictly between 0 and 1, or refuse it by name."""
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ModelError(f"`{name}` must be a number strictly between 0 and 1, not {value!r}.")
    return float(value)


def check_positive(name: str, value: Any) -> float:
    """Return a positive number, which may be infinite, or refuse it by name."""
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0:
        raise ModelError(f"`{name}` must be a positive number, not {value!r}.")
    return float(value)


def check_of(of: Any) -> str:
    """Return which of a fit's two answers is meant, or refuse."""
    if not isinstance(of, str) or of not in (ENSEMBLE, ESTIMATE):
        raise ModelError(f'`of` must be "{ENSEMBLE}" or "{ESTIMATE}", not {of!r}.')
    return of


def check_executor(executor: Any) -> None:
    """Refuse anything but None or an executor."""
    if executor is not None and not hasattr(executor, "submit"):
        raise ModelError(f"`executor` must be a concurrent.futures.Executor, not {executor!r}.")


def random_generator(seed: Any) -> np.random.Generator:
    """Return the generator for any seed that PyMC takes."""
    if isinstance(seed, np.random.RandomState):
        seed = seed.randint(2**31, size=4)
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError) as error:
        raise ModelError(
            "`random_seed` must be a non-negative integer, a list of them or a NumPy generator, "
            f"not {seed!r}."
        ) from error


def check_observed_names(
    argument: str, given: Iterable[Any], observed: Collection[str], remedy: str = ""
) -> None:
    """Refuse a key that names no observed variable."""
    if unknown := [name for name in given if name not in observed]:
        raise ModelError(
            f"`{argument}` names {unknown[0]!r}, which is not an observed variable. Choose from: "
            f"{', '.join(map(repr, observed))}{remedy}."
        )


def select_names(var_names: str | Sequence[str] | None, known: Sequence[str]) -> list[str]:
    """Return the names asked for. As in ArviZ, names that start with "~" are left out."""
    if var_names is None:
        return list(known)
    names = [var_names] if isinstance(var_names, str) else list(var_names)
    excluded = [name[1:] for name in names if name not in known and str(name).startswith("~")]
    chosen = [name for name in names if name in known or not str(name).startswith("~")]
    unknown = [name for name in (*chosen, *excluded) if name not in known]
    chosen = [name for name in dict.fromkeys(chosen or known) if name not in excluded]
    if unknown or not names or not chosen:
        fault = f"has the unknown name {unknown[0]!r}" if unknown else "selects nothing"
        raise ModelError(f"`var_names` {fault}. Choose from: {', '.join(map(repr, known))}.")
    return chosen
