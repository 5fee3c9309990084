"""The likelihoods that are no mean plus noise, read from the parameters of their Ops.

With `for_tails`, a reader chooses a predictor in which `Outcome.at_least` holds.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_mee._distributions.parameters import (
    COUNT,
    INCREASING,
    NUMBER,
    POSITIVE,
    Requirement,
    flatten,
)
from pymc_mee._graphs.inverse_links import (
    STRICT_FLOOR,
    OwnLink,
    binary_link,
    class_logits,
    monomial,
    ordered_link,
    own_link,
    stopping_link,
)
from pymc_mee._graphs.tracing import evaluate
from pymc_mee._graphs.traversal import random_sources
from pymc_mee._numerics.laws import outcomes
from pymc_mee._numerics.laws.classes import Choices, LinklessChoices, Ranks, RankTallies, Stages
from pymc_mee._numerics.laws.links import Logit
from pymc_mee._numerics.laws.outcomes import Outcome
from pymc_mee._utils.axes import Shape
from pymc_mee._utils.typing import Array

_SAME_LIMIT = 2e-7  # the relative rounding of single precision


class Parameter(NamedTuple):
    """A tensor that is known once the scales are, with `core` axes for each observation."""

    name: str
    tensor: Variable
    rule: Requirement
    core: int = 0


@dataclass(frozen=True)
class Likelihood:
    """The law of an observed variable, given φ = `curve`."""

    curve: Variable
    mean: Variable
    build: Callable[..., Outcome]  # from the flat observations and parameters
    parameters: Sequence[Parameter] = field(default_factory=tuple)
    n_classes: int = 0  # of an outcome whose mean has a last axis of classes
    counts_classes: bool = False  # whether its observations have a last axis of classes
    part_shape: Shape = ()  # the axes that the curve has for each observation
    takes_log: bool = False  # whether the curve is the logarithm of a mean that has no link

    def unit_shape(self, values: Shape) -> Shape:
        """Return the shape of the independent observations, given that of their values."""
        return values[:-1] if self.counts_classes else values

    def comparable(self, values: Array) -> Array:
        """Return observations in the form of `mean`: a class becomes its indicators."""
        if not self.n_classes or self.counts_classes:
            return values
        return (values[..., None] == np.arange(self.n_classes)) + 0 * values[..., None]

    def outcome(self, values: Array, parameters: Sequence[Array], subject: str) -> Outcome:
        """Return the flat law."""
        shape = self.unit_shape(values.shape)
        pairs = zip(parameters, self.parameters, strict=True)
        flat = [flatten(x, shape, subject, own.core) for x, own in pairs]
        return self.build(
            flatten(self.comparable(values), shape, subject, bool(self.n_classes)), *flat
        )


def linked(whole: Likelihood, lower: float = -np.inf, upper: float = np.inf) -> Likelihood:
    """Take as the curve the argument of a link that has no name, if the curve ends in one."""
    if (found := own_link(whole.curve, lower, upper)) is None:
        return whole
    return replace(whole, curve=found[1], build=partial(_linked, whole.build, found[0]))


def _linked(whole: Callable[..., Outcome], link: OwnLink, y: Array, *rest: Array) -> Outcome:
    return outcomes.Linked(y, whole(y, *rest), link)


def poisson(mu: Variable, for_tails: bool = False) -> Likelihood:
    mean = monomial(mu)
    if mean.is_exponential or for_tails:
        return Likelihood(mean.log(), mu, outcomes.Counts, takes_log=not mean.is_exponential)
    return linked(Likelihood(mu, mu, outcomes.LinklessCounts), 0)


def negative_binomial(n: Variable, p: Variable, for_tails: bool = False) -> Likelihood:
    link, argument = binary_link(p) or (None, p)
    mean = monomial(n * (pt.exp(-argument) if link == Logit() else (1 - p) / p))
    alpha = Parameter("alpha", n, POSITIVE)
    return Likelihood(
        mean.log(),
        mean.value(),
        outcomes.DispersedCounts,
        [alpha],
        takes_log=not mean.is_exponential,
    )


def binomial(n: Any, p: Variable, for_tails: bool = False) -> Likelihood:
    trials = Parameter("n", pt.as_tensor(n), COUNT)
    known = 1 if random_sources([trials.tensor]) else evaluate([trials.tensor])[0]
    link, curve = binary_link(p, float(np.nanmax(known, initial=1))) or (None, p)
    if for_tails and link != Logit():
        link, curve = Logit(), pt.log(p) - pt.log1p(-p)
    found = Likelihood(curve, n * p, partial(outcomes.Trials, link=link), [trials])
    return found if link else linked(found, 0, 1)


def gamma(alpha: Any, scale: Variable, for_tails: bool = False) -> Likelihood:
    alpha = monomial(pt.as_tensor(alpha)).without_signs().value()
    mean, shape = monomial(alpha * scale, STRICT_FLOOR), [Parameter("alpha", alpha, POSITIVE)]
    powers = [power for x, power in mean.factors.items() if random_sources([x])]
    if powers == [-1] and not random_sources(mean.exponents) and not for_tails:
        rate = monomial(1 / (alpha * scale)).value()
        return Likelihood(rate, mean.value(), outcomes.AmountsByRate, shape)
    return Likelihood(
        mean.log(), mean.value(), outcomes.Amounts, shape, takes_log=not mean.is_exponential
    )


def normal(mu: Variable, sigma: Variable, for_tails: bool = False) -> Likelihood:
    spread = Parameter("sigma", sigma, POSITIVE)
    return Likelihood(mu, mu, partial(outcomes.Readings, is_log=False), [spread])


def log_normal(mu: Variable, sigma: Variable, for_tails: bool = False) -> Likelihood:
    spread = Parameter("sigma", sigma, POSITIVE)
    return Likelihood(
        mu, pt.exp(mu + sigma**2 / 2), partial(outcomes.Readings, is_log=True), [spread]
    )


def censored(whole: Likelihood, lower: Variable, upper: Variable) -> Likelihood:
    limits = [Parameter("lower", lower, NUMBER), Parameter("upper", upper, NUMBER)]
    build = partial(_censored, whole.build)
    return replace(whole, build=build, parameters=[*limits, *whole.parameters])


def _censored(
    whole: Callable[..., Outcome], y: Array, lower: Array, upper: Array, *rest: Array
) -> Outcome:
    # A limit that was written in single precision, or read back from text, is still the limit.
    for limit in (lower, upper):
        y = np.where(np.isclose(y, limit, _SAME_LIMIT, 0), limit, y)
    return outcomes.Censored(y, whole(y, *rest), lower, upper)


def classes(n: Variable | None, p: Variable, n_classes: int) -> Likelihood:
    """Read a Multinomial or, without `n`, a Categorical."""
    trials = Parameter("n", pt.constant(1) if n is None else n, COUNT)
    mean = p if n is None else n[..., None] * p
    tallies = partial(Likelihood, mean=mean, n_classes=n_classes, counts_classes=n is not None)
    if ordered := ordered_link(p):
        link, curve, cutpoints = ordered
        cuts = Parameter("cutpoints", cutpoints, INCREASING, core=1)
        if n is None:
            return Likelihood(curve, p @ np.arange(n_classes), partial(Ranks, link=link), [cuts])
        return tallies(curve, build=partial(RankTallies, link=link), parameters=[trials, cuts])
    if stages := stopping_link(p, n_classes):
        build = partial(Stages, link=stages[0])
        return tallies(stages[1], build=build, parameters=[trials], part_shape=(n_classes - 1,))
    if (logits := class_logits(p)) is None:
        return tallies(p, build=LinklessChoices, parameters=[trials], part_shape=(n_classes,))
    first, second = np.triu_indices(n_classes, 1)
    odds = logits[..., first] - logits[..., second]
    return tallies(odds, build=Choices, parameters=[trials], part_shape=first.shape)
