"""A model from which observations can be withheld, and its predictions of them."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.timeseries import AutoRegressiveRV
from pymc.pytensorf import compile as compile_random
from pymc.pytensorf import find_rng_nodes, reseed_rngs
from pytensor.graph.basic import Variable
from pytensor.tensor.random.type import RandomType

from pymc_mee._bayes.likelihoods import require_densities
from pymc_mee._distributions.balance import Balance, balance_parts
from pymc_mee._distributions.balance_ops import BalanceRV
from pymc_mee._graphs.inverse_links import ordered_link
from pymc_mee._graphs.tracing import Trace, evaluate, trace
from pymc_mee._graphs.traversal import random_sources, rebuild
from pymc_mee._model.layout import Layout
from pymc_mee._model.read import in_own_order
from pymc_mee._model.snapshot import Snapshot
from pymc_mee._utils.axes import Axes
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.matrices import chunks
from pymc_mee._utils.typing import Array


class HeldOutModel:
    """A private model whose likelihoods all skip NaN, over observations that can be swapped.

    What is compiled from `model` therefore serves every fold.
    """

    def __init__(self, source: Snapshot, axes: Axes, half_widths: Mapping[str, float]) -> None:
        values = dict(zip(source.values, evaluate(list(source.values.values())), strict=True))
        self.rows = Layout({name: x.shape for name, x in values.items()}, axes)
        self.observed = self.rows.join(values)
        names = {rv: name for name, rv in source.observed.items()}
        self.likelihoods = likelihoods = dict[str, Variable]()

        def detach(old: Variable, new: Variable) -> Variable:
            if old in names:
                likelihoods[names[old]] = in_own_order(names[old], new).owner.clone().outputs[-1]
                # As a predictor of other variables, it stays known.
                return pt.constant(np.nan_to_num(values[names[old]]), dtype=old.dtype)
            if old.owner is None and isinstance(old.type, RandomType):
                return pytensor.shared(np.random.default_rng(0))
            return new

        copies = rebuild([*source.free.values(), *source.observed.values()], detach)
        self._data = {
            name: pytensor.shared(x.astype(float), shape=x.shape) for name, x in values.items()
        }
        self.model = pm.Model(model=None)
        for name, rv in source.free.items():
            self.model.register_rv(copies[rv], name)
        for name, rv in likelihoods.items():
            rv.name = None
            if isinstance(rv.owner.op, AutoRegressiveRV | pm.Multinomial):
                raise ModelError(
                    f"The posterior cannot be refitted without single entries of '{name}', which "
                    "depend on each other. Write it as a pm.Normal about its lags, or as a "
                    "pm.Categorical with one row for each choice."
                )
            mu, noise = balance_parts(rv) if isinstance(rv.owner.op, BalanceRV) else (0.0, rv)
            noise = half_widths[name] if isinstance(noise, str) else noise
            balance = Balance.dist(mu, noise=noise, shape=values[name].shape)
            self.model.register_rv(balance, name, observed=self._data[name])
        balances = [k for k, rv in likelihoods.items() if isinstance(rv.owner.op, BalanceRV)]
        require_densities(self.model[name] for name in balances)
        self.is_unordered = (
            self.rows.join({k: _is_unordered(x) for k, x in likelihoods.items()}) > 0
        )
        shapes = evaluate([rv.shape for rv in self.model.free_RVs])
        self.free = Layout(dict(zip(source.free, map(tuple, shapes), strict=True)), axes)

    def withhold(self, rows: Array) -> None:
        """Leave these rows, and no others, out of the likelihood."""
        observed = self.observed.copy()
        observed[rows] = np.nan
        for name, values in self.rows.split(observed).items():
            self._data[name].set_value(values)

    def trace(self, tensors: list[Variable]) -> Trace:
        """Return tensors as a function of the flat values of the free variables."""
        shapes = list(self.free.shapes.values())
        return trace(tensors, self.model.free_RVs, shapes=shapes, is_log_density=True)

    def predict(self, values: Array, rows: Array, rng: np.random.Generator) -> Array:
        """Draw `rows` once for each flat value of the free variables."""
        inputs, function, draw, generators = self._forward
        reseed_rngs(generators, int(rng.integers(2**31)))
        arguments = Layout(
            dict(zip(map(str, range(len(inputs))), function.shapes, strict=True)), self.rows.axes
        )
        draws = np.empty((len(values), len(rows)))
        for chunk in chunks(len(values), function.size):
            parts = arguments.split(function(values[chunk])).values()
            typed = [part.astype(x.dtype) for part, x in zip(parts, inputs, strict=True)]
            for at in range(chunk.start, chunk.stop):
                draws[at] = draw(*(part[at - chunk.start, ...] for part in typed))[rows]
        return draws

    @cached_property
    def _forward(self) -> tuple[list[Variable], Trace, Any, list[Any]]:
        """The likelihoods' parameters, which are traced in bulk, and the draws given those."""
        observed = [self.model[name] for name in self.rows.shapes]
        inputs = list(dict.fromkeys(x for rv in observed for x in self._parameters(rv)))
        flat = pt.concatenate([rv.ravel() for rv in observed])
        draw = compile_random(inputs, flat, mode="FAST_COMPILE", on_unused_input="ignore")
        return inputs, self.trace(inputs), draw, find_rng_nodes([flat])

    def _parameters(self, rv: Variable) -> Iterator[Variable]:
        """Yield the inputs of a distribution, and of those inside it, that free variables set."""
        for x in rv.owner.inputs:
            parents = random_sources([x])
            if not set(parents) <= set(self.model.free_RVs):
                yield from self._parameters(x)
            elif parents:
                yield x


def _is_unordered(rv: Variable) -> bool:
    return isinstance(rv.owner.op, pm.Categorical) and ordered_link(rv.owner.inputs[-1]) is None
