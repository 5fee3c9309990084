"""The curve at other values of the scales, without tracing the model again."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import sparse

from pymc_mee._graphs.traversal import sources
from pymc_mee._model.description import Description, Scales
from pymc_mee._numerics.problem import Curve, Factor
from pymc_mee._numerics.solver import integrate
from pymc_mee._utils.typing import Array


def curve_by_scales(
    description: Description, reference: Scales, other: Scales
) -> Callable[[Scales], Curve]:
    """Return the cheapest function from scales to their curve.

    A scale usually just stretches some of θ. Whether it does is tried on the scales `other`.
    """
    variables = {scale.rv for scale in description.scales.values()}
    latents = {latent.rv for latent in description.latents.values()}
    if not variables.isdisjoint(sources(latents)):
        return description.curve
    curve = description.curve(reference)
    if variables.isdisjoint(sources(x.curve for x in description.observations.values())):
        return lambda scales: curve

    by_latent = {}
    for name, latent in description.latents.items():
        spread = description.spreads.get(latent.rv)
        if spread is not None and latents.isdisjoint(sources([spread])):
            by_latent[name] = spread

    def spreads(scales: Scales) -> Array:
        flat: dict[str, Array | float] = dict.fromkeys(description.latents, 1.0)
        values = description.evaluate(list(by_latent.values()), scales)
        for name, value in zip(by_latent, values, strict=True):
            shape = description.latents[name].shape
            fits = value.ndim == len(shape) and all(
                own in (1, full) for own, full in zip(value.shape, shape, strict=True)
            )
            flat[name] = value if fits else value.flat[0]
        return description.parameters.join(flat)

    base = spreads(reference)
    if not base.all():
        return description.curve
    point = integrate(curve, np.zeros(len(curve.baseline)), seed=0).draw(
        1, np.random.default_rng(0)
    )
    exact = description.trace_curve(other)(point)
    unchanged, guess = description.trace_curve(reference)(
        point * [np.ones_like(base), spreads(other) / base]
    )
    if not np.abs(guess - exact).max() <= 1e-8 * np.abs(unchanged - exact).max():
        return description.curve
    return lambda scales: stretch(curve, spreads(scales) / base)


def stretch(curve: Curve, ratio: Array) -> Curve:
    """Return the curve θ ↦ φ(ratio · θ) under the same priors."""
    linear = curve.linear
    own = ratio[linear.parameters]
    if sparse.issparse(linear.design):
        design = (linear.design @ sparse.diags_array(own)).tocsr()
    else:
        design = linear.design * own
    return replace(
        curve,
        baseline=curve.baseline + linear.design @ ((own - 1) * linear.law.center),
        linear=replace(linear, design=design),
        factors=tuple(
            replace(factor, evaluate=partial(_stretched, factor, ratio)) for factor in curve.factors
        ),
    )


def _stretched(factor: Factor, ratio: Array, values: Array) -> Array:
    terms = np.array(factor.evaluate(values * ratio[factor.nonlinear]))
    own = ratio[factor.affine]
    with np.errstate(all="ignore"):
        terms[:, 0] += ((own - 1) * factor.law.center) @ terms[:, 1:]
        terms[:, 1:] *= own[:, None]
    return terms
