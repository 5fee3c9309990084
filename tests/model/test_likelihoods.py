"""Counts, choices and censoring, against statsmodels and against PyMC's own logp."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from pytensor.compile import Mode
from scipy import optimize, special, stats
from statsmodels.miscmodels.ordinal_model import OrderedModel

import pymc_mee as mee

RNG = np.random.default_rng(3)
R = 300
X = np.column_stack([np.ones(R), RNG.normal(size=(R, 2))])
ETA = X @ [0.4, 0.7, -0.5]
EXPOSURE, TRIALS = RNG.uniform(0.5, 3, R), RNG.integers(1, 9, R)
YES, HITS = RNG.binomial(1, special.expit(ETA)), RNG.binomial(TRIALS, special.expit(ETA))
COUNTS = RNG.poisson(EXPOSURE * np.exp(ETA))
DISPERSED = RNG.negative_binomial(2, 2 / (2 + np.exp(ETA)))
AMOUNTS = RNG.gamma(3, np.exp(ETA) / 3)
READINGS = ETA + 0.8 * RNG.normal(size=R)
RANKS = np.searchsorted([-0.5, 0.6, 1.8], ETA + RNG.logistic(size=R))
CHOICES = np.argmax(np.outer(ETA, [0, 1, -0.5]) + RNG.gumbel(size=(R, 3)), axis=1)
LINKS, FAMILIES = sm.families.links, sm.families


def fit_of(likelihood, prior=lambda: pm.Normal("b", 0, 1e3, shape=3), **options):
    with pm.Model():
        likelihood(X @ prior())
        return mee.fit(progressbar=False, **options)


GLMS = {
    "logit": (lambda m: pm.Bernoulli("y", logit_p=m, observed=YES), YES, FAMILIES.Binomial()),
    "probit": (
        lambda m: pm.Bernoulli("y", pm.math.invprobit(m), observed=YES),
        YES,
        FAMILIES.Binomial(LINKS.Probit()),
    ),
    "cloglog": (
        lambda m: pm.Binomial("y", TRIALS, 1 - pt.exp(-pt.exp(m)), observed=HITS),
        np.column_stack([HITS, TRIALS - HITS]),
        FAMILIES.Binomial(LINKS.CLogLog()),
    ),
    "poisson": (lambda m: pm.Poisson("y", pt.exp(m), observed=COUNTS), COUNTS, FAMILIES.Poisson()),
    "negative binomial": (
        lambda m: pm.NegativeBinomial("y", mu=pt.exp(m), alpha=2, observed=DISPERSED),
        DISPERSED,
        FAMILIES.NegativeBinomial(alpha=0.5),
    ),
    "gamma": (
        lambda m: pm.Gamma("y", 3, 3 / pt.exp(m), observed=AMOUNTS),
        AMOUNTS,
        FAMILIES.Gamma(LINKS.Log()),
    ),
    "exponential": (
        lambda m: pm.Exponential("y", pt.exp(-m), observed=AMOUNTS),
        AMOUNTS,
        FAMILIES.Gamma(LINKS.Log()),
    ),
    "lognormal": (
        lambda m: pm.LogNormal("y", m, 0.6, observed=AMOUNTS),
        np.log(AMOUNTS),
        FAMILIES.Gaussian(),
    ),
}


@pytest.mark.parametrize("name", GLMS)
def test_wide_priors_give_the_glm_and_its_robust_errors(name):
    likelihood, y, family = GLMS[name]
    expected = sm.GLM(y, X, family).fit(cov_type="HC0", tol=1e-12)
    for prior in (
        lambda: pm.Normal("b", 0, 1e3, shape=3),
        lambda: pm.Uniform("b", -1e3, 1e3, shape=3),
    ):
        fit = fit_of(likelihood, prior)
        assert_allclose(fit.estimate["b"], expected.params, atol=1e-6)
        assert_allclose(fit.stderr["b"], expected.bse, rtol=0.06)
    groups = np.arange(R) // 5
    clustered = sm.GLM(y, X, family).fit(cov_type="cluster", cov_kwds={"groups": groups})
    assert_allclose(fit.summary(cluster=groups)["stderr"], clustered.bse, rtol=1e-3)


def test_the_mean_deviance_and_the_fitted_means_are_those_of_the_glm():
    expected = sm.GLM(COUNTS, X, FAMILIES.Poisson(), exposure=EXPOSURE).fit()
    fit = fit_of(lambda m: pm.Poisson("y", EXPOSURE * pt.exp(m), observed=COUNTS))
    row = fit.goodness_of_fit().loc["y"]
    assert_allclose(row.chi2_estimate, expected.deviance / R, rtol=1e-6)
    assert_allclose(fit.fitted["y"], expected.fittedvalues, rtol=1e-6)
    assert_allclose(fit.multipliers["y"], expected.fittedvalues - COUNTS, atol=1e-5)
    assert row.p_value > 0.01
    overdispersed = fit_of(lambda m: pm.Poisson("y", pt.exp(m), observed=DISPERSED))
    assert overdispersed.goodness_of_fit().loc["y"].p_value < 1e-6


def boxed():
    return pm.Uniform("b", -1, 2, shape=3)


@pytest.mark.parametrize(
    "p",
    [
        lambda m: 1 / (1 + pt.exp(-m)),
        lambda m: pt.exp(m) / (1 + pt.exp(m)),
        lambda m: 1 - pt.sigmoid(-m),
        lambda m: (1 + pt.tanh(m / 2)) / 2,
        lambda m: pt.clip(pm.Deterministic("p", pt.sigmoid(m)), 1e-9, 1 - 1e-9),
        lambda m: pt.sigmoid(m[::-1])[np.arange(R)[::-1]],
        lambda m: 1 / (1 + pt.exp(-m / 3) * pt.exp(-2 * m / 3)),
    ],
)
def test_equal_probabilities_give_equal_fits(p):
    expected = fit_of(GLMS["logit"][0], boxed)
    fit = fit_of(lambda m: pm.Bernoulli("y", p(m), observed=YES), boxed)
    assert_allclose(fit.mean["b"], expected.mean["b"], atol=1e-8)


@pytest.mark.parametrize(
    "mu",
    [
        lambda m: EXPOSURE * pt.exp(m),
        lambda m: pt.exp(m / 2) ** 2 * pm.Data("exposure", EXPOSURE),
        lambda m: EXPOSURE / pt.exp(-m) + 1e-12,
        lambda m: 10 ** (m / np.log(10)) * EXPOSURE,
    ],
)
def test_equal_means_give_equal_fits(mu):
    expected = fit_of(
        lambda m: pm.Poisson("y", pt.exp(m + np.log(EXPOSURE)), observed=COUNTS), boxed
    )
    fit = fit_of(lambda m: pm.Poisson("y", mu(m), observed=COUNTS), boxed)
    assert_allclose(fit.mean["b"], expected.mean["b"], atol=1e-8)


@pytest.mark.parametrize(("width", "intercept"), [(20, -10.80), (100, -12.92), (1e4, -13.02)])
def test_a_box_shrinks_spectors_logit(width, intercept):
    data = sm.datasets.spector.load_pandas()
    with pm.Model():
        b = pm.Uniform("b", -width, width, shape=4)
        pm.Bernoulli("y", logit_p=sm.add_constant(data.exog).values @ b, observed=data.endog)
        assert_allclose(mee.fit().estimate["b"][0], intercept, atol=0.006)


@pytest.mark.parametrize("width", [5, 1e4])
def test_separated_classes_give_a_finite_answer_and_a_wide_error(width):
    with pm.Model():
        slope = pm.Uniform("slope", -width, width)
        pm.Bernoulli("y", logit_p=slope * X[:, 1], observed=X[:, 1] > 0)
        row = mee.fit().summary().loc["slope"]
    assert 0 < row.estimate < width
    assert row.stderr > row.estimate / 100


def cut(whole, y, lower=-np.inf, upper=np.inf):
    return lambda m: pm.Censored("y", whole(m), lower, upper, observed=np.clip(y, lower, upper))


BY_LOGP = {
    "tobit": cut(lambda m: pm.Normal.dist(m, 0.8), READINGS, 0, 1.5),
    "lognormal": cut(lambda m: pm.LogNormal.dist(m, 0.6), AMOUNTS, 0.5, 4),
    "survival": cut(lambda m: pm.Exponential.dist(pt.exp(-m)), AMOUNTS, upper=EXPOSURE),
    "gamma by rate": lambda m: pm.Gamma("y", 3, m / 20 + 2, observed=AMOUNTS),
    "no link": lambda m: pm.Poisson("y", m / 10 + 4, observed=COUNTS),
    "linear probability": lambda m: pm.Binomial("y", 20, 0.5 + m / 20, observed=HITS + 6),
    "fixed cutpoints": lambda m: pm.OrderedProbit(
        "y", m, [-1.0, 0.0, 2.0], sigma=2, observed=RANKS
    ),
}


@pytest.mark.parametrize("name", BY_LOGP)
def test_under_normal_priors_the_mean_is_the_posteriors_mode(name):
    with pm.Model() as model:
        BY_LOGP[name](X @ pm.Normal("b", 0, 0.5, shape=3))
        mode = mee.fit().mean["b"].values
    logp = model.compile_logp(mode=Mode("py", None))
    steps = 1e-5 * np.eye(3)
    slopes = [(logp({"b": mode + x}) - logp({"b": mode - x})) / 2e-5 for x in steps]
    assert_allclose(slopes, 0, atol=1e-5)


@pytest.mark.parametrize(
    ("whole", "law", "y", "is_discrete"),
    [
        (lambda m: pm.Poisson.dist(pt.exp(m)), lambda m: stats.poisson(np.exp(m)), COUNTS, 1),
        (
            lambda m: pm.Gamma.dist(3, 3 / pt.exp(m)),
            lambda m: stats.gamma(3, 0, np.exp(m) / 3),
            AMOUNTS,
            0,
        ),
        (
            lambda m: pm.Binomial.dist(8, logit_p=m),
            lambda m: stats.binom(8, special.expit(m)),
            HITS,
            1,
        ),
        (
            lambda m: pm.NegativeBinomial.dist(mu=pt.exp(m), alpha=2),
            lambda m: stats.nbinom(2, 2 / (2 + np.exp(m))),
            DISPERSED,
            1,
        ),
    ],
)
def test_censored_tails_match_scipy(whole, law, y, is_discrete):
    def cost(b):
        own = law(X @ b)
        inside = own.logpmf(y) if is_discrete else own.logpdf(y)
        return -np.select(
            [y <= 1, y >= 4], [own.logcdf(1), own.logsf(4 - is_discrete)], inside
        ).sum()

    found = fit_of(cut(whole, y, 1, 4)).estimate["b"].values
    assert_allclose(optimize.approx_fprime(found, cost), 0, atol=1e-3)


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_ordered_classes_match_statsmodels_on_uncentred_predictors(link):
    x = X[:, 1:] + [5, 0]
    expected = OrderedModel(RANKS, x, distr=link).fit(method="newton", disp=False)
    with pm.Model():
        cuts = pm.Normal("cuts", 0, 100, shape=3, transform=pm.distributions.transforms.ordered)
        family = pm.OrderedLogistic if link == "logit" else pm.OrderedProbit
        family("y", x @ pm.Normal("b", 0, 100, shape=2), cuts, observed=RANKS, compute_p=False)
        fit = mee.fit(progressbar=False)
    params, errors = expected.params, expected.bse
    assert_allclose((fit.estimate["b"] - params[:2]) / errors[:2], 0, atol=0.05)
    assert_allclose(fit.scales["cuts"][0], params[2], atol=0.05 * errors[2])
    assert_allclose(fit.stderr["b"], errors[:2], rtol=0.1)
    assert_allclose(fit.stderr["cuts"][0], errors[2], rtol=0.03)
    wald = ((fit.estimate["b"][0] - 0.5) / fit.stderr["b"][0]) ** 2
    assert_allclose(fit.entropy_ratio_test({"b": [0.5, np.nan]}).statistic, wald, rtol=1e-3)
    assert_allclose(fit.bootstrap(60, random_seed=0).stderr["b"], errors[:2], rtol=0.3)


def test_a_free_dispersion_is_set_like_a_scale():
    expected = sm.NegativeBinomial(DISPERSED, X).fit(disp=False)
    fit = fit_of(
        lambda m: pm.NegativeBinomial(
            "y", mu=pt.exp(m), alpha=pm.LogNormal("alpha", 0, 10), observed=DISPERSED
        )
    )
    assert_allclose(1 / fit.scales["alpha"], expected.params[3], atol=0.25 * expected.bse[3])
    assert_allclose(fit.stderr["alpha"] / fit.scales["alpha"] ** 2, expected.bse[3], rtol=0.05)
    assert_allclose(fit.estimate["b"], expected.params[:3], atol=0.05 * expected.bse.min())


def choice_fit(observed=CHOICES, shares=lambda logits: pt.special.softmax(logits, axis=-1)):
    with pm.Model(coords={"person": range(R), "option": list("abc")}):
        slopes = pm.Normal("b", 0, 1e3, shape=(3, 2))
        p = shares(
            pm.Data("x", X, dims=("person", None))
            @ pt.concatenate([pt.zeros((3, 1)), slopes], axis=1)
        )
        if observed.ndim == 1:
            pm.Categorical("y", p, observed=observed, dims="person")
        else:
            pm.Multinomial("y", 1, p, observed=observed, dims=("person", "option"))
        return mee.fit()


def test_choices_match_the_multinomial_logit():
    expected = sm.MNLogit(CHOICES, X).fit(disp=False)
    by_hand = choice_fit(shares=lambda x: pt.exp(x) / pt.exp(x).sum(axis=1, keepdims=True))
    for fit in (choice_fit(), choice_fit(np.eye(3, dtype=int)[CHOICES]), by_hand):
        assert_allclose(fit.estimate["b"], expected.params, atol=1e-6)
        assert_allclose(fit.stderr["b"], expected.bse, rtol=1e-4)
        assert_allclose(fit.fitted["y"], expected.predict(), atol=1e-6)
        assert_allclose(fit.goodness_of_fit().chi2_estimate, -2 * expected.llf / R)
    groups = np.arange(R) // 3
    clustered = sm.MNLogit(CHOICES, X).fit(
        disp=False, cov_type="cluster", cov_kwds={"groups": groups}
    )
    assert_allclose(fit.summary(cluster=groups)["stderr"], clustered.bse.ravel(), rtol=0.01)
    held_out = fit.loo(groups % 2).predicted["y"][groups % 2 == 0]
    rest = sm.MNLogit(CHOICES[groups % 2 == 1], X[groups % 2 == 1]).fit(disp=False)
    assert_allclose(held_out, rest.predict(X[groups % 2 == 0]), atol=1e-6)
    assert_allclose(
        fit.summary(data={"x": X[:2]})["estimate"], expected.predict(X[:2]).ravel(), atol=1e-6
    )
    assert fit.predict({"x": X[:2]}, draws=5).predictions["y"].shape == (4, 5, 2)
    drawn = fit.sample(500, of="estimate", random_seed=0).posterior_predictive["y"]
    assert_allclose([(drawn == k).mean() for k in range(3)], np.bincount(CHOICES) / R, atol=0.005)
    for method in ("rows", "residuals"):
        found = fit.bootstrap(60, method=method, random_seed=0).stderr["b"]
        assert_allclose(found, expected.bse, rtol=0.35)


def test_a_decay_of_counts_without_a_link_is_nearest_in_kl():
    t = np.linspace(0, 10, 80)
    y = np.random.default_rng(1).poisson(9 * np.exp(-0.6 * t) + 0.7)
    with pm.Model():
        mu = pm.Uniform("a", 0, 30) * pt.exp(-pm.Uniform("k", 0, 3) * t) + pm.Uniform("c", 0, 5)
        pm.Poisson("y", mu, observed=y)
        fit = mee.fit(progressbar=False)

    def divergence(x):
        return special.kl_div(fit.fitted["y"].values, x[0] * np.exp(-x[1] * t) + x[2]).sum()

    table, nearest = (
        fit.summary(),
        optimize.minimize(divergence, [9, 0.6, 0.7], method="Nelder-Mead").x,
    )
    assert_allclose((table["estimate"] - nearest) / table["stderr"], 0, atol=0.002)
    assert_allclose(fit.multipliers["y"][y == 0], 1, atol=1e-6)


def test_group_effects_under_a_link_find_their_spread():
    rng = np.random.default_rng(0)
    group, effects = np.repeat(np.arange(40), 25), rng.normal(0, 1, 40)
    y = rng.binomial(1, special.expit(0.5 + effects[group]))
    with pm.Model():
        level = pm.Normal("level", pm.Normal("mean", 0, 5), pm.HalfNormal("sd", 5), shape=40)
        pm.Bernoulli("y", logit_p=level[group], observed=y)
        table = mee.fit(progressbar=False).summary(["mean", "sd"])
    assert_allclose(table["estimate"], [0.5 + effects.mean(), effects.std()], atol=0.2)
    assert_allclose(table.loc["mean", "stderr"], 1.1 * effects.std() / np.sqrt(40), rtol=0.25)


def test_a_nonlinear_mean_takes_a_free_dispersion():
    rng, t = np.random.default_rng(0), np.linspace(0.1, 10, 200)
    y = rng.gamma(8, 5 * t / (2 + t) / 8)
    with pm.Model():
        mean = pt.exp(pm.Uniform("log_top", 0, 4)) * t / (pm.Uniform("half", 0.1, 8) + t)
        alpha = pm.HalfNormal("alpha", 50)
        pm.Gamma("y", mu=mean, sigma=mean / pt.sqrt(alpha), observed=y)
        table = mee.fit(progressbar=False).summary()
    assert_allclose((table["estimate"] - [np.log(5), 2, 8]) / table["stderr"], 0, atol=2.5)
    assert_allclose(table.loc["alpha", "stderr"], 8 * np.sqrt(2 / 200), rtol=0.25)


def test_an_ar_is_a_regression_on_its_lags():
    rng, y = np.random.default_rng(0), np.zeros(200)
    for at in range(2, 200):
        y[at] = 1 + 0.6 * y[at - 1] - 0.3 * y[at - 2] + rng.normal()
    expected = sm.OLS(y[2:], np.column_stack([np.ones(198), y[1:-1], y[:-2]])).fit()
    with pm.Model():
        rho, sigma = pm.Normal("rho", 0, 100, shape=3), pm.LogNormal("sigma", 0, 30)
        pm.AR("y", rho, sigma, constant=True, init_dist=pm.Normal.dist(0, 10), observed=y)
        fit = mee.fit(progressbar=False)
    assert_allclose(fit.estimate["rho"], expected.params, atol=1e-4)
    assert_allclose(fit.scales["sigma"], np.sqrt(expected.scale), rtol=1e-3)


def test_a_weight_on_the_logp_is_as_many_copies():
    def weighted(m):
        def logp(value, mu):
            return TRIALS * pm.logp(pm.Poisson.dist(mu), value)

        def dist(mu, size):
            return pm.Poisson.dist(mu, size=size)

        pm.CustomDist("y", pt.exp(m), dist=dist, logp=logp, observed=COUNTS)

    expected = sm.GLM(COUNTS, X, FAMILIES.Poisson(), freq_weights=TRIALS).fit()
    assert_allclose(fit_of(weighted).estimate["b"], expected.params, atol=1e-6)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning", "ignore:invalid value")
def test_draws_predictions_and_saving_work_on_counts_with_gaps():
    y, kept = np.where(np.arange(R) % 10, COUNTS, np.nan), np.arange(R) % 10 > 0
    expected = sm.GLM(y[kept], X[kept], FAMILIES.Poisson()).fit(cov_type="HC0")
    with pm.Model() as model:
        pm.Poisson("y", pt.exp(pm.Data("x", X) @ pm.Normal("b", 0, 30, shape=3)), observed=y)
        fit = mee.fit()
    new = {"x": [[1.0, 0.5, 0.5]]}
    [mean], [error] = (prediction := expected.get_prediction(new["x"])).predicted, prediction.se
    assert_allclose(fit.summary(data=new).iloc[0, :2].astype(float), [mean, error], rtol=0.05)
    drawn = fit.predict(new, of="estimate", random_seed=0).predictions["y"]
    assert drawn.dtype.kind == "i"
    assert_allclose([drawn.mean(), drawn.var()], mean, rtol=0.08)
    means = fit.predict(new, of="estimate", noise=False, random_seed=0).predictions["y"]
    assert_allclose(means.std(), error, rtol=0.08)
    again = mee.fit(model, start=fit.sample(50, random_seed=0))
    assert_allclose(again.mean["b"], fit.mean["b"], atol=1e-9)
    rest = sm.GLM(y[kept][1:], X[kept][1:], FAMILIES.Poisson()).fit()
    assert_allclose(fit.loo(np.arange(R) == 1).predicted["y"][1], rest.predict(X[1]), rtol=1e-4)
    assert "b[2]" in repr(fit)


@pytest.mark.parametrize(
    ("likelihood", "message"),
    [
        (
            lambda m: pm.AsymmetricLaplace("y", mu=m, b=1, q=0.1, observed=READINGS),
            "another quantile",
        ),
        (lambda m: pm.Weibull("y", 2, pt.exp(m), observed=AMOUNTS), "neither a mean plus noise"),
        (lambda m: pm.Gamma("y", mu=pt.exp(m), sigma=1, observed=AMOUNTS), "also moves its mean"),
        (lambda m: pm.Bernoulli("y", logit_p=m, observed=COUNTS), r"y\[\d+\] is .* cannot give"),
        (lambda m: pm.Gamma("y", 2, pt.exp(m), observed=READINGS), "cannot give"),
        (lambda m: pm.OrderedLogistic("y", m, [1.0, 0.0, 2.0], observed=RANKS), "increase"),
        (lambda m: pm.OrderedLogistic("y", m, [0.0, 1.0], observed=RANKS), "0 to 2"),
        (cut(lambda m: pm.Laplace.dist(m, 1), READINGS, 0), "censored Laplace"),
    ],
)
def test_what_cannot_be_fitted_is_refused(likelihood, message):
    with pytest.raises(mee.ModelError, match=message):
        fit_of(likelihood)


def test_tallies_of_ranks_give_the_fit_of_the_ranks():
    group, transform = (X[:, 1] > [[-1], [0], [1]]).sum(axis=0), pm.distributions.transforms.ordered
    tallies = np.array([np.bincount(RANKS[group == at], minlength=4) for at in range(4)])
    tables = []
    for is_tallied in (False, True):
        with pm.Model():
            slope, cuts = (
                pm.Normal("slope", 0, 9),
                pm.Uniform("cuts", -9, 9, shape=3, transform=transform),
            )
            if is_tallied:
                pm.OrderedMultinomial(
                    "y", slope * np.arange(4), cuts, tallies.sum(1), observed=tallies
                )
            else:
                pm.OrderedLogistic("y", slope * group, cuts, observed=RANKS)
            fit = mee.fit(progressbar=False)
        tables.append(fit.summary())
    assert_allclose(tables[1]["estimate"], tables[0]["estimate"], atol=1e-4)
    assert_allclose(tables[1]["stderr"], tables[0]["stderr"], rtol=0.1)
    drawn = fit.predict(of="estimate", random_seed=0).predictions["y"]
    assert_allclose(drawn.mean(("chain", "draw")), fit.fitted["y"], atol=0.6)


def test_shares_without_a_link_have_the_multinomials_errors():
    counts = np.array([200, 300, 500])
    with pm.Model():
        pm.Multinomial("y", 1000, pm.Dirichlet("p", np.ones(3)), observed=counts)
        table = mee.fit().summary()
    shares = counts / 1000
    assert_allclose(table["estimate"], shares, atol=0.003)
    assert_allclose(table["stderr"], np.sqrt(shares * (1 - shares) / 1000), rtol=0.03)


@pytest.mark.parametrize(
    ("likelihood", "y"),
    [
        (
            lambda y: pm.NegativeBinomial("y", mu=pm.Exponential("m", 0.1), alpha=2, observed=y),
            DISPERSED,
        ),
        (lambda y: pm.Gamma("y", 2, 2 / pm.Uniform("m", 0, 50), observed=y), AMOUNTS),
    ],
)
def test_the_prior_of_a_mean_without_a_link_may_reach_zero(likelihood, y):
    with pm.Model():
        likelihood(y)
        row = mee.fit(progressbar=False).summary().loc["m"]
    assert_allclose(row.estimate, y.mean(), atol=0.1 * row.stderr)
    assert_allclose(row.stderr, y.std() / np.sqrt(R), rtol=0.03)


def test_marginal_effects_come_with_their_errors():
    expected = sm.Logit(YES, X).fit(disp=False, cov_type="HC0").get_margeff()
    with pm.Model():
        b = pm.Normal("b", 0, 100, shape=3)
        p = pt.sigmoid(X @ b)
        pm.Deterministic("effect", b[1:] * (p * (1 - p)).mean())
        pm.Bernoulli("y", p, observed=YES)
        table = mee.fit().summary("effect")
    assert_allclose(table["estimate"], expected.margeff, rtol=1e-4)
    assert_allclose(table["stderr"], expected.margeff_se, rtol=0.03)


def test_the_manuals_recipes_find_a_known_truth():
    rng = np.random.default_rng(0)
    x = rng.normal(size=4000)
    mean = np.exp(0.7 + 0.5 * x)

    def tobit(m):
        whole = pm.Normal.dist(m, pm.HalfNormal("sigma", 3))
        cut(lambda _: whole, 0.7 + 0.5 * x + rng.normal(size=4000), 0.6)(m)

    def amounts(m):  # in place of a Weibull
        y, alpha = mean * rng.weibull(2, 4000) / special.gamma(1.5), pm.HalfNormal("alpha", 9)
        pm.Gamma("y", alpha, alpha / pt.exp(m), observed=y)

    for likelihood in [
        tobit,
        amounts,
        lambda m: pm.Poisson("y", pt.exp(m), observed=rng.geometric(1 / (1 + mean)) - 1),
        lambda m: pm.Bernoulli("y", logit_p=m, observed=rng.random(4000) < mean / (1 + mean)),
    ]:
        with pm.Model():
            b = pm.Uniform("b", -5, 5, shape=2)
            likelihood(b[0] + b[1] * pm.Data("x", x))
            fit = mee.fit(progressbar=False)
        assert_allclose((fit.estimate["b"] - [0.7, 0.5]) / fit.stderr["b"], 0, atol=3)
        assert (fit.stderr["b"] < 0.04).all()
        assert np.isfinite(fit.predict({"x": [0.0]}, draws=5).predictions["y"]).all()
