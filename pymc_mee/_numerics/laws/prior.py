"""Priors on a flat vector: a closed-form law where there is one, and cube maps of any entries."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from pymc_mee._numerics.laws.base import CubeMap, Law
from pymc_mee._numerics.laws.composite import join_laws
from pymc_mee._numerics.laws.cube_maps import join_maps
from pymc_mee._numerics.laws.uniform import Uniform
from pymc_mee._utils.indexing import Partition
from pymc_mee._utils.typing import Array


@dataclass(frozen=True, eq=False)
class Prior:
    """The prior of one random variable, or of several joined end to end.

    An index given to `cube_map` or `law_of` holds each of `groups` whole or not at all.
    """

    closed_form: Array  # (size,): whether each entry has a closed-form tilt
    groups: list[Array]  # sets of entries that depend on each other
    cube_map: Callable[[Array], CubeMap]  # of the given entries, in that order
    law_of: Callable[[Array], Law]  # likewise, for entries that have a closed form

    @property
    def size(self) -> int:
        return len(self.closed_form)


def law_prior(law: Law, cube_map: Callable[[Array], CubeMap] | None = None) -> Prior:
    """Return the prior that follows `law`, with its own cube maps unless `cube_map` is given."""
    own_map = cube_map or (lambda index: law.take(index).cube_map())
    return Prior(np.ones(law.size, dtype=bool), law.groups, own_map, law.take)


def mapped_prior(size: int, groups: list[Array], cube_map: Callable[[Array], CubeMap]) -> Prior:
    """Return a prior that has no closed form."""
    return Prior(np.zeros(size, dtype=bool), groups, cube_map, join_laws([]).take)


def uniform_prior(lower: ArrayLike, upper: ArrayLike) -> Prior:
    """Return the uniform prior on a box."""
    return law_prior(Uniform(lower, upper))


def join_priors(priors: Sequence[Prior]) -> Prior:
    """Return the product of independent priors, laid end to end."""
    if len(priors) == 1:
        return priors[0]
    stops = np.cumsum([prior.size for prior in priors], dtype=int)
    indices = [np.arange(end - p.size, end) for p, end in zip(priors, stops, strict=True)]
    partition = Partition(indices)
    closed_form = np.empty(sum(map(len, indices)), dtype=bool)
    groups = []
    for index, prior in zip(indices, priors, strict=True):
        closed_form[index] = prior.closed_form
        groups += [index[group] for group in prior.groups]

    def cube_map(index: Array) -> CubeMap:
        split = partition.split(np.asarray(index, dtype=np.intp))
        return join_maps([(places, priors[part].cube_map(own)) for part, places, own in split])

    def law_of(index: Array) -> Law:
        split = partition.split(np.asarray(index, dtype=np.intp))
        return join_laws([(places, priors[part].law_of(own)) for part, places, own in split])

    return Prior(closed_form, groups, cube_map, law_of)
