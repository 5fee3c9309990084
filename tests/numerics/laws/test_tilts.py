import mpmath as mp
import numpy as np
import pytest
from scipy import integrate, sparse, stats

from pymc_mee import ModelError
from pymc_mee._numerics import laws
from pymc_mee._numerics.laws.line_map import LineMap
from pymc_mee._numerics.laws.tabulated import Tabulated

POINTS, WEIGHTS = np.array([3.0, -1.0, 9.0, 0.5]), np.array([0.2, 0.5, 0.0, 0.3])
BETA = stats.beta(0.7, 2.5)
# Each law of one entry, with the same law from SciPy.
CASES = {
    "uniform": (laws.Uniform(-1, 3), stats.uniform(-1, 4)),
    "normal": (laws.Normal(1, 2), stats.norm(1, 2)),
    "half normal": (laws.TruncatedNormal(0, 2, 0, np.inf), stats.halfnorm(0, 2)),
    "truncated": (laws.TruncatedNormal(1, 2, -1, 2), stats.truncnorm(-1, 0.5, 1, 2)),
    "tail": (laws.TruncatedNormal(0, 1, -np.inf, -5), stats.truncnorm(-np.inf, -5)),
    "narrow": (laws.TruncatedNormal(0, 10, 1, 3), stats.truncnorm(0.1, 0.3, 0, 10)),
    "gamma": (laws.Gamma(2.5, 3), stats.gamma(2.5, scale=1 / 3)),
    "laplace": (laws.Laplace(1, 0.5), stats.laplace(1, 0.5)),
    "log gamma": (laws.LogGamma(2), stats.loggamma(2)),
    "affine": (laws.Affine(laws.Uniform(0, 1), 2, -3), stats.uniform(-1, 3)),
    "sum": (laws.Sum(laws.Uniform(0, 1), laws.Uniform(0, 1)), stats.triang(0.5, 0, 2)),
    "tabulated": (Tabulated(LineMap(BETA.logpdf, 0, 1, BETA.ppf([0.1, 0.5, 0.9])), 1), BETA),
    "bernoulli": (laws.Binomial(1, 0.3), stats.bernoulli(0.3)),
    "binomial": (laws.Binomial(7, 0.6), stats.binom(7, 0.6)),
    "poisson": (laws.Poisson(2.5), stats.poisson(2.5)),
    "points": (
        laws.FiniteSupport(POINTS, 2 * WEIGHTS),
        stats.rv_discrete(values=(POINTS, WEIGHTS)),
    ),
}
COV = np.array([[2.0, 0.6, -0.3], [0.6, 1.0, 0.2], [-0.3, 0.2, 0.5]])


def expectation(reference, function):
    if hasattr(reference, "pmf"):
        points = getattr(reference, "xk", np.arange(100))
        return reference.pmf(points) @ function(points)
    lower, upper = np.clip(reference.support(), -60, 60)
    edges = [lower, reference.median(), upper]
    rule = integrate.tanhsinh(lambda x: reference.pdf(x) * function(x), edges[:2], edges[1:])
    return rule.integral.sum()


def mixed():
    return laws.Product(
        [
            ([7, 0], laws.Uniform([0, -2], [1, 2])),
            ([1, 5, 3], laws.Affine(laws.MvNormal(np.arange(3.0), COV), 1, [1, -2, 3])),
            ([2, 6, 4], laws.Multinomial(5, np.array([0.2, 0.3, 0.5]))),
        ]
    )


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("eta", [0.0, -0.7, 0.9])
def test_moments_and_draws_match_quadrature(name, eta):
    law, reference = CASES[name]
    center = reference.mean()
    total, first, second = (
        expectation(reference, lambda x, k=k: (x - center) ** k * np.exp(-eta * (x - center)))
        for k in range(3)
    )
    mean, variance = first / total, second / total - (first / total) ** 2
    np.testing.assert_allclose([law.center[0], law.scale[0]], [center, reference.std()], atol=1e-9)
    found = np.ravel(law.tilt(np.array([eta])))
    np.testing.assert_allclose(found, [np.log(total), mean, variance], atol=1e-8)

    draws = law.draw(np.broadcast_to(eta, (40_000, 1)), np.random.default_rng(1))
    assert abs(draws.mean() - center - mean) < 4 * np.sqrt(variance / len(draws))
    np.testing.assert_allclose(draws.var(), variance, rtol=0.06)
    assert law.lower[0] <= draws.min() <= draws.max() <= law.upper[0]


@pytest.mark.parametrize("law", [law for law, _ in CASES.values()] + [mixed()])
def test_absurd_tilts_are_quiet(law):
    eta = np.repeat([[0.0], [1e300], [-1e300], [np.inf], [-np.inf], [np.nan]], law.size, axis=1)
    total = law.tilt(eta).log_mgf.sum(-1)
    assert abs(total[0]) < 1e-12
    assert not (total[1:] < 1).any()
    assert law.draw(eta, np.random.default_rng(0)).shape == eta.shape


@pytest.mark.parametrize(
    ("law", "inside", "outside"),
    [
        (laws.Gamma(2, 3), -2.999, -3),
        (laws.Laplace(0, 2), 0.499, 0.5),
        (laws.Laplace(0, 2), -0.499, -0.6),
        (laws.LogGamma(1), 0.999, 1),
        (laws.OneSided(1, np.inf), 0, -1e-300),
        (laws.OneSided(-np.inf, 1), -5, 1e-300),
    ],
)
def test_the_domain_of_tilts(law, inside, outside):
    log_mgf = law.tilt(np.array([[inside], [outside]], dtype=float)).log_mgf[:, 0]
    assert np.isfinite(log_mgf[0])
    assert log_mgf[1] == np.inf


@pytest.mark.parametrize(
    "case", [(0, 1, 0, np.inf), (0, 1, 40, 41), (5, 1e6, 0, 1), (1e6, 1e-3, 1e6 - 1, 1e6 + 1e-3)]
)
@pytest.mark.parametrize("tilt", [-1e8, -30, -2, 0, 2.9, 3.1, 1e4, 1e8])
def test_the_truncated_normal_holds_in_far_tails(case, tilt):
    law = laws.TruncatedNormal(*case)
    eta = tilt / law.scale
    with mp.workdps(120):
        mu, sigma, lower, upper = map(mp.mpf, case)

        def moments(eta):
            mode = mu - eta * sigma**2
            a, b = (lower - mode) / sigma, (upper - mode) / sigma
            b = min(b, abs(a) + 1e6)
            mass = mp.ncdf(-a) - mp.ncdf(-b) if a > 0 else mp.ncdf(b) - mp.ncdf(a)
            shift = (mp.npdf(a) - mp.npdf(b)) / mass
            variance = 1 + (a * mp.npdf(a) - b * mp.npdf(b)) / mass - shift**2
            log_total = mp.log(mass) - eta * mu + (eta * sigma) ** 2 / 2
            return log_total, mode + sigma * shift, variance * sigma**2

        base, own = moments(0), moments(mp.mpf(eta[0]))
        expected = [own[0] - base[0] + eta[0] * base[1], own[1] - base[1], own[2]]
    np.testing.assert_allclose(np.ravel(law.tilt(eta)), np.array(expected, float), rtol=1e-10)


def test_dependent_entries_have_the_covariance_of_their_draws():
    law, rng = mixed(), np.random.default_rng(2)
    eta = 0.3 * rng.normal(size=law.size)
    draws = law.draw(np.broadcast_to(eta, (100_000, law.size)), rng)
    steps = 1e-5 * np.eye(law.size)
    up, down, tilted = law.tilt(eta + steps), law.tilt(eta - steps), law.tilt(eta)
    covariance = (down.mean - up.mean) / 2e-5
    np.testing.assert_allclose((down.log_mgf - up.log_mgf).sum(-1) / 2e-5, tilted.mean, atol=1e-7)
    np.testing.assert_allclose(np.diag(covariance), tilted.variance, atol=1e-7)
    np.testing.assert_allclose(draws.mean(0), law.center + tilted.mean, atol=0.03)
    np.testing.assert_allclose(np.cov(draws.T), covariance, atol=0.06)
    root = law.times_root(eta, np.eye(law.size))
    np.testing.assert_allclose(root @ root.T, covariance, atol=1e-7)
    np.testing.assert_allclose(law.times_root(eta, sparse.eye_array(8).tocsr()).toarray(), root)
    batch = law.times_root(np.stack([0 * eta, eta]), np.stack([np.eye(8)] * 2))
    np.testing.assert_allclose(batch[1], root)
    assert [list(group) for group in law.groups] == [[1, 5, 3], [2, 6, 4]]
    assert [list(group) for group in law.totals] == [[2, 6, 4]]


def test_take_reorders_repeats_and_marginalises():
    law, eta = mixed(), np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.0, 0.7, 0.8])
    index = np.array([4, 0, 3, 0, 2, 1, 6])
    for part, whole in zip(law.take(index).tilt(eta[index])[1:], law.tilt(eta)[1:], strict=True):
        np.testing.assert_allclose(part, whole[index])
    assert law.take(np.arange(8)) is law
    assert law.take(np.arange(0)).size == 0
    for index in ([2, 6], [1, 1]):
        with pytest.raises(ModelError):
            law.take(np.array(index))


def test_interval_noise_mixes_kinds():
    law = laws.interval_noise([-1, 0, 2, -np.inf], [3, 0, np.inf, 5])
    np.testing.assert_array_equal(law.center, [1, 0, 2, 5])
    np.testing.assert_allclose(law.scale, [2 / np.sqrt(3), 0, 0, 0])
    np.testing.assert_allclose(law.log_volume, [np.log(4), 0, 0, 0])
    np.testing.assert_array_equal(law.is_interval, [True, False, False, False])


def test_points_differ_by_entry():
    law = laws.FiniteSupport([[0, 1, 2], [10, 30, 20]], [[1, 1, 1], [1, 0, 1]])
    np.testing.assert_allclose(law.log_volume, np.log([3, 2]))
    draws = law.draw(np.broadcast_to([1e3, -1e3], (5, 2)), np.random.default_rng(0))
    np.testing.assert_array_equal(draws, [[0, 20]] * 5)


def test_joined_priors_keep_closed_forms_by_entry():
    box = laws.uniform_prior([0, 2], [1, 4])
    opaque = laws.mapped_prior(1, [], lambda _: laws.BoxMap(5, 9))
    prior = laws.join_priors([opaque, box])
    np.testing.assert_array_equal(prior.closed_form, [False, True, True])
    np.testing.assert_array_equal(prior.law_of(np.array([2, 1])).center, [3, 0.5])
    np.testing.assert_array_equal(
        prior.cube_map(np.array([2, 0]))(np.full((1, 2), 0.5))[0], [[3, 7]]
    )
