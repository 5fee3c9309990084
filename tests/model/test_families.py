import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_mee as mee
from pymc_mee._distributions.noise import read_noise
from pymc_mee._graphs.tracing import evaluate
from pymc_mee._model.families import read_likelihood, read_prior

COV = np.array([[2.0, 0.6], [0.6, 1.0]])


def integrate(cube_map, cells):
    """Return the values and weights of a tensor Gauss rule on the cube."""
    nodes, weights = np.polynomial.legendre.leggauss(8)
    rules = [
        ((np.arange(count) + 0.5) / count, np.full(count, 1 / count))
        if count
        else (
            ((np.arange(cells)[:, None] + 0.5 + nodes / 2) / cells).ravel(),
            np.tile(weights / 2 / cells, cells),
        )
        for count in cube_map.levels
    ]
    unit, mass = (
        np.stack(np.meshgrid(*axes), -1).reshape(-1, cube_map.dimension)
        for axes in zip(*rules, strict=True)
    )
    values, log_density = cube_map(unit)
    return values, mass.prod(1) * np.exp(log_density)


def cube_map_of(rv, index=None):
    prior = read_prior(rv, evaluate)
    return prior.cube_map(np.arange(prior.size) if index is None else np.array(index))


CLOSED = [
    (pm.Uniform.dist(1, 4), stats.uniform(1, 3)),
    (pm.Normal.dist(1, tau=4), stats.norm(1, 0.5)),
    (pm.TruncatedNormal.dist(1, 2, lower=0), stats.truncnorm(-0.5, np.inf, 1, 2)),
    (pm.TruncatedNormal.dist(0, 1, lower=-1e3, upper=1e3), stats.norm()),
    (pm.HalfNormal.dist(2), stats.halfnorm(0, 2)),
    (pm.Exponential.dist(4), stats.expon(0, 0.25)),
    (pm.Gamma.dist(0.3, 4), stats.gamma(0.3, scale=0.25)),
    (pm.Gamma.dist(400, 4), stats.gamma(400, scale=0.25)),
    (pm.Laplace.dist(1, 2), stats.laplace(1, 2)),
    (pm.Logistic.dist(1, 2), stats.logistic(1, 2)),
    (pm.Gumbel.dist(1, 2), stats.gumbel_r(1, 2)),
    (pm.Moyal.dist(1, 2), stats.moyal(1, 2)),
    (pm.SkewNormal.dist(mu=1, sigma=2, alpha=-3), stats.skewnorm(-3, 1, 2)),
    (pm.ExGaussian.dist(1, 2, nu=3), stats.exponnorm(1.5, 1, 2)),
    (pm.Bernoulli.dist(0.3), stats.bernoulli(0.3)),
    (pm.Binomial.dist(100_000, 0.25), stats.binom(100_000, 0.25)),
    (pm.Poisson.dist(3), stats.poisson(3)),
    (pm.DiscreteUniform.dist(-2, 3), stats.randint(-2, 4)),
    (pm.Categorical.dist([0.25, 0.5, 0.25]), stats.binom(2, 0.5)),
    (mee.Points.dist([2, 0, 1, 7], [1, 1, 2, 0]), stats.binom(2, 0.5)),
]
NUMERICAL = [
    (pm.Beta.dist(2, 3), stats.beta(2, 3)),
    (pm.Beta.dist(0.1, 0.2), stats.beta(0.1, 0.2)),
    (pm.Beta.dist(1, 0.5), stats.beta(1, 0.5)),
    (pm.Beta.dist(300.5, 2.5), stats.beta(300.5, 2.5)),
    (pm.LogNormal.dist(-30, 0.5), stats.lognorm(0.5, scale=np.exp(-30))),
    (pm.InverseGamma.dist(5, 2), stats.invgamma(5, scale=2)),
    (pm.Weibull.dist(1.5, 2), stats.weibull_min(1.5, scale=2)),
    (pm.Wald.dist(1, 2, alpha=3), stats.invgauss(0.5, 3, 2)),
    (pm.StudentT.dist(5, mu=1e4, sigma=0.01), stats.t(5, 1e4, 0.01)),
    (pm.Pareto.dist(6, 2), stats.pareto(6, scale=2)),
    (pm.Triangular.dist(0, 4, 1), stats.triang(0.25, 0, 4)),
    (pm.Truncated.dist(pm.Exponential.dist(1), lower=1, upper=3), stats.truncexpon(2, 1)),
    (pm.CustomDist.dist(dist=lambda size: 5 + pm.Exponential.dist(1, size=size)), stats.expon(5)),
    (
        pm.CustomDist.dist(dist=lambda size: 5 + pm.Gamma.dist(2, 1, size=size)),
        stats.gamma(2, 5),
    ),
    (pm.Geometric.dist(0.2), stats.geom(0.2)),
    (pm.NegativeBinomial.dist(n=3, p=0.4), stats.nbinom(3, 0.4)),
    (pm.BetaBinomial.dist(alpha=2, beta=3, n=6), stats.betabinom(6, 2, 3)),
]


@pytest.mark.parametrize(("rv", "reference"), CLOSED)
def test_closed_forms_have_the_right_moments(rv, reference):
    prior = read_prior(rv, evaluate)
    assert prior.closed_form.all()
    law = prior.law_of(np.arange(prior.size))
    np.testing.assert_allclose(
        [law.center[0], law.scale[0]], [reference.mean(), reference.std()], atol=1e-12
    )


@pytest.mark.parametrize(("rv", "reference"), CLOSED + NUMERICAL)
def test_cube_maps_are_normalised_and_have_the_right_moments(rv, reference):
    cube_map = cloudpickle.loads(cloudpickle.dumps(cube_map_of(rv)))
    values, weights = integrate(cube_map, 32)
    z = (values[:, 0] - reference.mean()) / reference.std()
    np.testing.assert_allclose([weights @ z**k for k in range(3)], [1, 0, 1], atol=1e-7)
    spread = cube_map(cube_map.from_uniform((np.arange(2000)[:, None] + 0.5) / 2000))[0]
    assert abs(spread.mean() - reference.mean()) < 0.02 * reference.std()
    assert 1 < cube_map.scale[0] / reference.std() < 15


@pytest.mark.parametrize(
    ("rv", "open_ends"),
    [
        (pm.Cauchy.dist(0, 1), [True, True]),
        (pm.HalfNormal.dist(), [False, True]),
        (pm.LogNormal.dist(), [True, True]),
        (pm.Poisson.dist(3), [False, True]),
        (pm.Geometric.dist(0.5), [False, True]),
        (pm.Beta.dist(0.5, 2), [False, False]),
    ],
)
def test_open_ends_go_on_past_the_cube(rv, open_ends):
    cube_map = cube_map_of(rv)
    assert cube_map.open_ends.tolist() == [open_ends]
    np.testing.assert_allclose(integrate(cube_map, 64)[1].sum(), 1)
    if open_ends[1]:
        values, log_density = cube_map(np.array([[1.0], [1.5], [3.0], [1e300]]))
        assert (np.diff(values[:, 0]) > 0).all()
        assert (np.diff(log_density) < 0).all()
        assert log_density[0] < np.log(1e-26)


@pytest.mark.parametrize(
    ("rv", "mean", "cov"),
    [
        (pm.MvNormal.dist([1, 2], COV), [1, 2], COV),
        (pm.MvStudentT.dist(8, mu=[1, 2], scale=COV), [1, 2], COV * 8 / 6),
        (pm.ZeroSumNormal.dist(shape=3), [0, 0, 0], np.eye(3) - 1 / 3),
        (
            pm.Dirichlet.dist([0.5, 1, 2.5]),
            [1 / 8, 2 / 8, 5 / 8],
            stats.dirichlet([0.5, 1, 2.5]).cov(),
        ),
        (pm.Multinomial.dist(4, [0.25, 0.75]), [1, 3], 0.75 * np.array([[1, -1], [-1, 1]])),
        (pm.DirichletMultinomial.dist(2, [1, 1]), [1, 1], np.array([[2, -2], [-2, 2]]) / 3),
        (pm.Beta.dist([1, 2], 1), [1 / 2, 2 / 3], np.diag([1 / 12, 1 / 18])),
        (pm.NormalMixture.dist([0.25, 0.75], mu=[-300, 100], sigma=0.5), [0], [[30_000.25]]),
        (
            pm.Mixture.dist([0.5, 0.5], [pm.Uniform.dist(-2, -1), pm.Uniform.dist(1, 2)]),
            [0],
            [[7 / 3]],
        ),
    ],
)
def test_joint_cube_maps_in_any_order(rv, mean, cov):
    values, weights = integrate(cube_map_of(rv, np.arange(len(mean))[::-1]), 24)
    centred = values[:, ::-1] - mean
    np.testing.assert_allclose(
        [weights.sum(), *weights @ centred], [1] + [0] * len(mean), atol=1e-6
    )
    np.testing.assert_allclose(centred.T * weights @ centred, cov, rtol=1e-6, atol=1e-7)


def test_rows_of_a_dirichlet_are_separate_groups():
    prior = read_prior(pm.Dirichlet.dist([[1, 1], [1, 3]]), evaluate)
    assert [list(group) for group in prior.groups] == [[0, 1], [2, 3]]
    values, weights = integrate(prior.cube_map(np.array([2, 3])), 2)
    np.testing.assert_allclose(weights @ values, [0.25, 0.75])


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        (lambda: pm.Flat("a"), "improper"),
        (lambda: pm.Uniform("a", [0, 2], 1), r"reversed.*a\[1\]"),
        (lambda: pm.Uniform("a", 1, 1), "empty"),
        (lambda: pm.Uniform("a", 0, np.inf), "finite"),
        (lambda: pm.Normal("a", 0, pt.constant(-1.0)), "positive"),
        (lambda: pm.MvNormal("a", [0, 0], np.ones((2, 2))), "positive definite"),
        (lambda: pm.Beta("a", -1, 2), "parameters"),
        (lambda: pm.CustomDist("a", logp=lambda x: -x * x), "improper"),
        (lambda: pm.Poisson("a", 1e12), "integers"),
    ],
)
def test_unusable_priors_are_refused_by_name(prior, message):
    with pm.Model(), pytest.raises(mee.ModelError, match=f"'a'.*{message}"):
        cube_map_of(prior())


def read(likelihood):
    with pm.Model():
        a = pm.Normal("a")
        mu, noise = read_likelihood(likelihood(1 + a * np.arange(2.0)))
    return evaluate([mu], {a: 2.0})[0], noise(evaluate, (2,), str)


@pytest.mark.parametrize(
    ("likelihood", "reference"),
    [
        (lambda mu: pm.Normal("y", mu, 2), stats.norm(0, 2)),
        (lambda mu: pm.Laplace("y", mu, 2), stats.laplace(0, 2)),
        (lambda mu: pm.MvNormal("y", mu, np.eye(2)), stats.norm()),
        (lambda mu: pm.Uniform("y", mu - 1, 3 + mu), stats.uniform(-1, 4)),
        (lambda mu: pm.Triangular("y", mu - 1, mu + 3, mu), stats.triang(0.25, -1, 4)),
        (lambda mu: pm.TruncatedNormal("y", mu, 1, lower=mu - 1), stats.truncnorm(-1, np.inf)),
        (
            lambda mu: pm.AsymmetricLaplace("y", mu=mu, b=2, kappa=3),
            stats.laplace_asymmetric(3, 0, 0.5),
        ),
        (lambda mu: mee.Balance("y", mu, noise=2, observed=[0, 0]), stats.uniform(-2, 4)),
    ],
)
def test_location_families_are_a_mean_plus_noise(likelihood, reference):
    mu, law = read(likelihood)
    np.testing.assert_allclose(mu + law.center, np.array([1, 3]) + reference.mean())
    np.testing.assert_allclose(law.scale, reference.std())


@pytest.mark.parametrize(
    "likelihood",
    [
        lambda mu: pm.StudentT("y", 4, mu=mu),
        lambda mu: pm.Uniform("y", 0, mu),
        lambda mu: pm.TruncatedNormal("y", mu, 1, lower=0),
    ],
)
def test_other_likelihoods_are_refused_with_the_balance_to_write(likelihood):
    with pytest.raises(mee.ModelError, match=r'Balance\("y"'):
        read(likelihood)


def test_noise_mixes_kinds_by_column():
    normal = pm.Normal.dist(0, 2)
    law = read_noise([normal, 0, (1, np.inf), 3, normal, pm.Beta.dist(1, 1)], (6,), str)
    np.testing.assert_allclose(law.center, [0, 0, 1, 0, 0, 0.5])
    np.testing.assert_allclose(law.scale, [2, 0, 0, np.sqrt(3), 2, np.sqrt(1 / 12)])
    with pytest.raises(mee.ModelError, match="too heavy"):
        read_noise(pm.StudentT.dist(4), (2,), str)
    with pytest.raises(mee.ModelError, match="2 entries for 3"):
        read_noise([normal, 1], (3,), str)
