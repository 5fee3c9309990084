"""Notice when P* condenses: next to no mass carries a finite share of an amplitude's mean.

A prior with an exponential tail can be tilted only up to that tail's rate, and its sd grows as
1 / (rate − tilt). Where many amplitudes share a nonlinear parameter, the minimum of the dual brings
the tilt on some remote node next to that rate. The gap is about as small as the node's mass, which
falls exponentially with their number. One amplitude can do the same: over three or more nonlinear
parameters its mean may stay finite up to that rate, so that no density attains the minimum.
"""

import numpy as np

from pymc_mee._numerics.dual.terms import TermMoments
from pymc_mee._numerics.integration.integrand import Integrand

_EXCESS = 100.0  # an sd on some node, over its usual one and the prior's, to blame for a failure


def condensation_advice(integrand: Integrand, moments: TermMoments | None) -> str | None:
    """Name the amplitude of a factor that has condensed most, or without moments one that may."""
    law = integrand.factor.law
    excess = np.full(law.size, _EXCESS)
    if moments is not None:
        sd = np.sqrt(moments.detail.conditional.affine.variance)
        excess = sd.max(axis=0) / np.maximum(moments.detail.probability @ sd, law.scale)
    excess = np.where(law.has_exponential_tail & np.isfinite(excess), excess, 0)
    if excess.max(initial=0) < _EXCESS:
        return None
    name = integrand.parameter_label(int(integrand.factor.affine[excess.argmax()]))
    return (
        f"The prior of {name} has an exponential tail, and it multiplies a curve in "
        f"{integrand.names}. P* can then fit the residuals by vast values of next to no "
        "probability, which no nodes resolve. Give such amplitudes bounds or a lighter tail: "
        "pm.Uniform, pm.Normal, pm.HalfNormal or pm.TruncatedNormal."
    )
