"""A model means to `fit` what it means to PyMC, or it is refused."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pymc.dims.distributions import transforms
from pymc.distributions.dist_math import check_parameters
from pytensor.raise_op import Assert
from pytensor.tensor.fft import irfft, rfft
from scipy import optimize, sparse, stats

import pymc_mee as mee

X = np.linspace(0, 3, 8)
Y = 2 * np.exp(-0.8 * X)


def fit():
    return mee.fit(random_seed=1, progressbar=False)


def value(tensor):
    with pytensor.config.change_flags(cxx=""):
        return pm.compile([], tensor, mode="FAST_COMPILE")()


CHILDREN = {
    "lower end": (pm.Uniform, lambda a: {"lower": a - 0.1, "upper": 3}),
    "peak": (pm.Triangular, lambda a: {"lower": 0, "upper": 3, "c": a}),
    "spread": (pm.Normal, lambda a: {"mu": 1, "sigma": 0.1 + a / 3}),
    "moyal": (pm.Moyal, lambda a: {"mu": a / 3, "sigma": 0.1 + a / 9}),
    "skew": (pm.SkewNormal, lambda a: {"mu": a / 3, "sigma": 0.1 + a / 3, "alpha": 2}),
    "rate": (pm.Exponential, lambda a: {"lam": 2 + 2 * a}),
    "scale": (pm.Gamma, lambda a: {"alpha": 3, "beta": 1 / (0.1 + a / 9)}),
}


@pytest.mark.parametrize("name", CHILDREN)
@pytest.mark.parametrize("is_valid", [True, False])
def test_draws_follow_the_models_own_logp(name, is_valid):
    rng, (family, parameters) = np.random.default_rng(len(name)), CHILDREN[name]
    lower, upper = (
        rng.uniform([0.2, 2], [0.8, 2.8]) if is_valid else rng.uniform([-3, 3.2], [-2, 4])
    )
    a = lower + (upper - lower) * (np.arange(200)[:, None] + 0.5) / 200
    t = -6 + 16 * (np.arange(3200) + 0.5) / 3200
    logp = value(pm.logp(family.dist(**parameters(pt.constant(a))), t))
    assert np.isfinite(logp).any(axis=1).all() == is_valid
    with pm.Model():
        parent = pm.Uniform("a", lower, upper)
        total = parent + family("t", **parameters(parent))
        mee.Balance("y", total, noise=pm.Normal.dist(0, 0.5), observed=rng.uniform(2, 2.5))
        if not is_valid:
            with pytest.raises(mee.ModelError, match=r"(check '.*' fails|is unbounded) at a = "):
                fit()
            return
        result = fit()
    weights = np.exp(logp - float(result.multipliers["y"]) * (a + t))
    weights /= weights.sum()
    draws = result.sample(1000, random_seed=1).posterior
    for key, grid in {"a": a, "t": t}.items():
        mean = (weights * grid).sum()
        sd = np.sqrt((weights * (grid - mean) ** 2).sum())
        assert_allclose(result.mean[key], mean, atol=2e-3)
        assert_allclose([draws[key].mean(), draws[key].std()], [mean, sd], atol=0.08 * sd)


def in_scan(b):
    def step(x, b):
        return x * Assert("b > 0")(b, b > 0) / 3

    start = pt.constant(2.0, dtype="float64")
    return pytensor.scan(step, outputs_info=start, non_sequences=b, n_steps=8, return_updates=False)


CHECKED = {
    "curve": lambda b: 2 * pt.exp(-Assert("b > 0")(b, b > 0) * X),
    "linear": lambda b: Assert("b > 0")(b, b > 0) * Y,
    "constant": lambda b: b * Assert("b > 0")(pt.constant(Y), b > 0),
    "parameters": lambda b: check_parameters(b, b > 0, msg="b > 0") * Y,
    "scan": in_scan,
    "deterministic": lambda b: (pm.Deterministic("d", Assert("b > 0")(b, b > 0)), b * Y)[1],
    "prior": lambda b: b * Y + pm.Normal("t", Assert("b > 0")(b, b > 0)),
}


@pytest.mark.parametrize("curve", CHECKED.values(), ids=CHECKED)
def test_a_check_is_refused_only_where_the_prior_can_fail_it(curve):
    with pm.Model(), pytest.raises(mee.ModelError, match=r"'b > 0' fails at b = -"):  # noqa: PT012
        mee.Balance("y", curve(pm.Uniform("b", -1e-4, 3)), noise=0.6, observed=Y)
        fit()
    with pm.Model():
        mee.Balance("y", curve(pm.Uniform("b", 0, 3)), noise=0.6, observed=Y)
        assert np.abs(fit().fitted["y"] - Y).max() < 0.6


def test_a_check_that_holds_leaves_the_model_linear():
    with pm.Model():
        b = pm.Uniform("b", 0, 3, shape=8)
        mee.Balance("y", Assert("b > 0")(b, (b > 0).all()), noise=0.1, observed=Y)
        assert not fit()._estimation.solution.ensemble.curve.factors


@pytest.mark.parametrize(
    "prior",
    [
        lambda s: pm.Normal("t", 0, s, shape=8),
        lambda s: pm.ZeroSumNormal("t", s, shape=8),
        lambda s: pm.GaussianRandomWalk("t", 0, s, init_dist=pm.Normal.dist(), shape=8),
    ],
)
def test_a_scale_that_the_data_shrink_away_fails_no_check(prior):
    with pm.Model():
        pm.Normal("y", prior(pm.HalfNormal("s")), 1, observed=np.zeros(8))
        assert_allclose(fit().fitted["y"], 0, atol=1e-6)


def test_a_check_that_only_the_tilt_can_fail():
    with pm.Model():
        b = pm.Normal("b", 10, 1)
        mee.Balance("y", Assert("b > 0")(b, b > 0), noise=0, observed=0.5)
        with pytest.raises(mee.ModelError, match="'b > 0' fails"):
            fit()


@pytest.mark.parametrize(
    ("prior", "base", "ends", "target"),
    [
        (pm.Normal.dist(), stats.norm(), (-2.7, 2.7), 2.5),
        (pm.Normal.dist(), stats.norm(), (-np.inf, 7), 6.8),
        (pm.Normal.dist(), stats.norm(), (0, 1), 0.7),
        (pm.Exponential.dist(1), stats.expon(), (-np.inf, 9), 8),
        (pm.Exponential.dist(1), stats.expon(), (-np.inf, 35), 30),
        (pm.Laplace.dist(0, 1), stats.laplace(), (-6, 8), -5),
    ],
)
def test_atoms_count_however_small(prior, base, ends, target):
    first = max(ends[0], base.ppf(1e-30))
    x = np.r_[first, first + (ends[1] - first) * (np.arange(20_000) + 0.5) / 20_000, ends[1]]
    mass = np.r_[base.cdf(first), base.pdf(x[1:-1]) * (x[2] - x[1]), base.sf(ends[1])]
    lam = optimize.brentq(lambda lam: mass * np.exp(-lam * x) @ (x - target), -15, 15)
    with pm.Model():
        mee.Balance("y", pm.Censored("t", prior, *ends), noise=0, observed=target)
        assert_allclose(fit().multipliers["y"], lam, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:No safe default transform")
def test_a_spike_beside_a_slab():
    with pm.Model():
        t = pm.Mixture("t", [0.9, 0.1], [pm.DiracDelta.dist(0.0), pm.Normal.dist()])
        mee.Balance("y", t, noise=0, observed=0.6)
        result = fit()
    lam = float(result.multipliers["y"])
    slab = 1 / (1 + 9 * np.exp(-(lam**2) / 2))
    assert_allclose(-lam * slab, 0.6, rtol=1e-5)
    assert abs((result.sample(random_seed=1).posterior["t"] != 0).mean() - slab) < 0.03


def test_an_atom_that_a_clip_makes():
    def clipped(size):
        return pt.clip(pm.Laplace.dist(0, 1, size=size), -6, 8)

    found = []
    for prior in (
        lambda: pm.CustomDist("t", dist=clipped),
        lambda: pm.Censored("t", pm.Laplace.dist(0, 1), -6, 8),
    ):
        with pm.Model():
            mee.Balance("y", prior(), noise=0, observed=6.0)
            found.append(fit().multipliers["y"])
    assert_allclose(*found, rtol=1e-5)


def test_a_car_prior_is_gaussian():
    neighbours = np.eye(8, k=1) + np.eye(8, k=-1)
    precision = 2 * (np.diag(neighbours.sum(0)) - 0.8 * neighbours)
    for given in (neighbours, sparse.csr_matrix(neighbours)):
        with pm.Model():
            pm.Normal("y", pm.CAR("t", np.zeros(8), given, 0.8, 2.0), 0.5, observed=Y)
            assert_allclose(fit().mean["t"], np.linalg.solve(precision + 4 * np.eye(8), 4 * Y))
        with pm.Model():
            pm.Normal(
                "y", pm.CAR("t", np.zeros(8), given, 0.8, pm.Gamma("tau", 2, 1)), 0.5, observed=Y
            )
            result = fit()
        scaled = precision * float(result.scales["tau"]) / 2
        assert_allclose(result.mean["t"], np.linalg.solve(scaled + 4 * np.eye(8), 4 * Y))


@pytest.mark.parametrize(
    ("prior", "constrains"),
    [
        (lambda **k: pmd.Uniform("t", 0, 4, **k), transforms.IntervalTransform(1, 3)),
        (lambda **k: pmd.Laplace("t", 0, 4, **k), transforms.log_transform),
        (lambda **k: pmd.HalfNormal("t", 4, **k), transforms.log_odds_transform),
        (lambda **k: pmd.Normal("t", **k), transforms.ZeroSumTransform(("j",))),
        (lambda **k: pmd.TruncatedNormal("t", lower=-1, **k), transforms.log_transform),
    ],
)
def test_transforms_of_named_dims(prior, constrains):
    coords = {"i": range(2), "j": range(3)}
    with pm.Model(coords=coords):
        mee.Balance("y", prior(dims=("i", "j")).sum(), noise=0, observed=4.0)
        assert_allclose(fit().mean["t"], 2 / 3)
    with pm.Model(coords=coords):
        t = prior(dims=("i", "j"), default_transform=constrains)
        mee.Balance("y", t.sum(), noise=0, observed=4.0)
        with pytest.raises(mee.ModelError, match="transform of 't'"):
            fit()


def test_a_transform_that_cuts_no_density_is_accepted():
    def model(law):
        log = pm.distributions.transforms.log
        t = pm.CustomDist("t", logp=lambda x: pm.logp(law, x), default_transform=log)
        mee.Balance("y", t, noise=0, observed=0.5)

    with pm.Model():
        model(pm.Gamma.dist(2, 2))
        assert_allclose(fit().multipliers["y"], 2, rtol=1e-5)
    with pm.Model():
        model(pm.Normal.dist(5, 1))
        with pytest.raises(mee.ModelError, match="transform of 't'"):
            fit()


def python_op(function):
    return pytensor.wrap_py(itypes=[pt.dscalar], otypes=[pt.dvector])(function)


def only_if_large(b):
    if b < 200:
        raise ValueError("too small")
    return b / 250 * Y


UNSHAPED = {
    "python": lambda: python_op(lambda b: b * Y)(pm.Uniform("b", 0, 3)),
    "nested": lambda: pt.zeros_like(x := python_op(lambda b: b * Y)(pm.Beta("b", 2, 2))) + 2 * x,
    "fourier": lambda: irfft(rfft(pm.Uniform("b", 0, 3) * Y[None]))[0],
    "sparse": lambda: pytensor.sparse.dot(
        pm.Uniform("b", 0, 3) * pytensor.shared(sparse.eye(8, format="csr")), pm.Data("x", Y)
    ),
    "reversed": lambda: (
        (pmd.Uniform("b", 0, 3) * pmd.as_xtensor(pm.Data("x", Y[::-1]), dims=("t",)))[::-1].values
    ),
    "narrow domain": lambda: python_op(only_if_large)(pm.Uniform("b", 200, 300)),
}


@pytest.mark.filterwarnings("ignore:`axes` should not be `None`")  # from PyTensor's FFT
@pytest.mark.parametrize("curve", UNSHAPED.values(), ids=UNSHAPED)
def test_a_balance_needs_no_declared_shape(curve):
    with pm.Model():
        mee.Balance("y", curve(), noise=0, observed=Y)
        assert_allclose(fit().fitted["y"], Y, rtol=1e-5)


@pytest.mark.parametrize("limit", [0, 2.9])
def test_an_ops_own_error_is_the_cause(limit):
    def simulator(b):
        if b > limit:
            raise ZeroDivisionError("a slip")
        return b * Y

    with pm.Model(), pytest.raises(mee.ModelError, match=r"simulator.*a slip") as caught:  # noqa: PT012
        mee.Balance("y", python_op(simulator)(pm.Uniform("b", 0, 3)), noise=0.1, observed=Y)
        fit()
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize(
    ("noise", "parts"),
    [
        (
            pm.Mixture.dist([0.9, 0.1], [pm.Uniform.dist(-0.1, 0.1), pm.Uniform.dist(-1, 2)]),
            [stats.uniform(-0.1, 0.2), stats.uniform(-1, 3)],
        ),
        (
            pm.NormalMixture.dist([0.9, 0.1], mu=[0, 0.5], sigma=[0.1, 1]),
            [stats.norm(0, 0.1), stats.norm(0.5, 1)],
        ),
    ],
)
def test_a_mixture_as_noise(noise, parts):
    observed, x = np.array([-0.5, 0.1, 1.5]), -10 + (np.arange(20_000) + 0.5) / 1000
    with pm.Model():
        mee.Balance("y", pm.Normal("t", 0, 0.3, shape=3), noise=noise, observed=observed)
        result = fit()
    lam = result.multipliers["y"].values
    weights = (0.9 * parts[0].pdf(x) + 0.1 * parts[1].pdf(x)) * np.exp(-np.outer(lam, x))
    assert_allclose(weights @ x / weights.sum(1) - 0.09 * lam, observed, atol=1e-5)
    draws = result.sample(2000, random_seed=1).posterior_predictive["y"]
    assert_allclose(draws.mean(("chain", "draw")), observed, atol=0.05)


def test_normal_effects_under_a_curve_that_underflows():
    t, group = X + 0.1, np.arange(8) % 2
    observed = np.log(1 - np.exp(-np.exp([-0.5, 0.7])[group] * t))
    with pm.Model():
        rate = pt.exp(pm.Normal("z", 0, 1, shape=2))[group]
        pm.Normal("y", pt.log(1 - pt.exp(-rate * t)), 0.001, observed=observed)
        assert_allclose(fit().estimate["z"], [-0.5, 0.7], atol=0.01)
