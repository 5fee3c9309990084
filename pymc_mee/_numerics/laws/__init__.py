"""Reference laws for priors and noise: closed-form tilts, and cube maps to put nodes on."""

from pymc_mee._numerics.laws.base import CubeMap, Law, Tilted
from pymc_mee._numerics.laws.blocks import Multinomial, MvNormal
from pymc_mee._numerics.laws.composite import Affine, Mixture, Pretilted, Product, Sum, join_laws
from pymc_mee._numerics.laws.continuous import Gamma, Laplace, LogGamma, Normal
from pymc_mee._numerics.laws.cube_maps import BoxMap, ProductMap
from pymc_mee._numerics.laws.discrete import Binomial, FiniteSupport, Poisson
from pymc_mee._numerics.laws.intervals import Exact, OneSided, interval_noise
from pymc_mee._numerics.laws.prior import Prior, join_priors, law_prior, mapped_prior, uniform_prior
from pymc_mee._numerics.laws.truncated_normal import TruncatedNormal
from pymc_mee._numerics.laws.uniform import Uniform

__all__ = [
    "Affine",
    "Binomial",
    "BoxMap",
    "CubeMap",
    "Exact",
    "FiniteSupport",
    "Gamma",
    "Laplace",
    "Law",
    "LogGamma",
    "Mixture",
    "Multinomial",
    "MvNormal",
    "Normal",
    "OneSided",
    "Poisson",
    "Pretilted",
    "Prior",
    "Product",
    "ProductMap",
    "Sum",
    "Tilted",
    "TruncatedNormal",
    "Uniform",
    "interval_noise",
    "join_laws",
    "join_priors",
    "law_prior",
    "mapped_prior",
    "uniform_prior",
]
