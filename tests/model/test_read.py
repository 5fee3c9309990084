import cloudpickle
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pymc.distributions import transforms
from pymc.exceptions import ImputationWarning
from scipy import sparse, stats

import pymc_mee as mee
from pymc_mee._model.new_data import with_data
from pymc_mee._model.read import read_model

X = np.arange(4.0)
Y = np.array([0.1, 1.2, 1.9, 3.1])


def slope():
    return pm.Uniform("b", 0, 2)


def balance(mu, noise=1, observed=Y, **kwargs):
    return mee.Balance("y", mu, noise=noise, observed=observed, **kwargs)


def shrunk_data():
    x = pm.Data("x", X)
    balance(slope() * x)
    pm.set_data({"x": X[:3]})


def relative_noise():
    mu = slope() * (1 + X)
    pm.Normal("y", mu, 0.1 * mu, observed=Y)


def negative_noise():
    balance(slope() * X, noise=pm.Data("w", 1.0))
    pm.set_data({"w": -1.0})


REFUSALS = {
    "no observations": (slope, "no observations"),
    "all missing": (lambda: balance(slope(), observed=[np.nan] * 2), "no observations.*'y'"),
    "no parameters": (lambda: balance(X), "no parameter"),
    "potential": (lambda: pm.Potential("pull", -balance(slope() * X).sum()), "Potential 'pull'"),
    "reversed prior": (lambda: balance(pm.Uniform("b", 2, 0) * X), r"\bb\b"),
    "empty prior": (lambda: balance(pm.Uniform("b", [0, 1], 1).sum() * X), r"\bb\b"),
    "negative noise": (negative_noise, "'y' is negative"),
    "infinite datum": (
        lambda: pm.Normal("y", slope() * X, 1, observed=[0, 1, np.inf, 2]),
        r"y\[2\] is infinite",
    ),
    "resized data": (shrunk_data, r"'y' has shape \(3,\).*\(4,\)"),
    "matrix": (
        lambda: pm.Normal("y", slope() * X, 1, observed=Y[:, None]),
        r"'y' has shape \(1, 4\).*\(4, 1\)",
    ),
    "not finite": (lambda: balance(pt.log(slope() - 1) * X), r"\bb\b"),
    "relative sigma": (relative_noise, "'y' depends on the parameter 'b'"),
    "free bounds": (
        lambda: balance(slope() * X, noise=pm.Uniform.dist(-1, pm.HalfNormal("w"))),
        "'y'.*'w'.*auto",
    ),
    "free noise mean": (
        lambda: balance(slope() * X, noise=pm.Normal.dist(pm.Normal("bias"))),
        "'bias' shifts the noise of 'y'",
    ),
    "discrete scale": (
        lambda: pm.Normal("y", slope() * X, mee.Points("s", [0.1, 1]), observed=Y),
        "'s' only sets a spread",
    ),
    "many scales": (
        lambda: balance(pm.Normal("c", 0, pm.HalfNormal("s", shape=201))[:4]),
        "'s' hold 201 unknown scales",
    ),
    "counts": (lambda: pm.Geometric("y", slope() / 9, observed=[1, 1, 2, 3]), "Poisson"),
    "heavy noise": (lambda: pm.StudentT("y", 3, mu=slope() * X, observed=Y), "Balance"),
    "unnamed variable": (lambda: balance(slope() * X + pm.Normal.dist()), "'y'.*not in the model"),
    "ordered": (
        lambda: balance(pm.Normal("c", shape=4, transform=transforms.ordered, initval=X)),
        r"'c' \(ordered\)",
    ),
    "ordered box": (
        lambda: balance(pm.Uniform("c", -1, 5, shape=4, transform=transforms.ordered)),
        "transform of 'c'",
    ),
    "positive": (lambda: balance(pm.Normal("c", transform=transforms.log) * X), r"'c' \(log\)"),
    "narrowed": (
        lambda: balance(pm.Uniform("c", 0, 5, default_transform=transforms.Interval(0, 1)) * X),
        r"'c' \(interval\)",
    ),
    "dependent shape": (lambda: balance(pm.Gamma("c", slope(), 1) * X), "'c' depends on 'b'"),
    "dependent count": (lambda: balance(pm.Poisson("c", slope()) * X), "'c' depends on 'b'"),
    "nested scales": (
        lambda: pm.Normal("y", slope() * X, pm.HalfNormal("s", pm.HalfNormal("top")), observed=Y),
        "'s' only sets a spread",
    ),
    "minibatch": (
        lambda: pm.Normal("y", slope(), 1, observed=pm.Minibatch(Y, batch_size=2), total_size=4),
        "'y'.*Minibatch",
    ),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_refusal_names_its_cause_and_leaves_the_model_alone(case):
    build, message = REFUSALS[case]
    with pm.Model() as model:
        build()
    before = pytensor.dprint(list(model.named_vars.values()), file="str")
    with pytest.raises(mee.ModelError, match=message):
        mee.fit(model)
    assert pytensor.dprint(list(model.named_vars.values()), file="str") == before


def test_no_model():
    with pytest.raises(mee.ModelError, match="no model"):
        mee.fit()


def test_transforms_that_only_reparametrise_are_accepted():
    with pm.Model():
        a = pm.HalfNormal("a", default_transform=transforms.log_exp_m1)
        balance(a + pm.Uniform("b", 0, 2, default_transform=None) * X)
        assert mee.fit().residual < 1e-6


def test_description_keeps_its_own_data():
    with pm.Model() as model:
        x = pm.Data("x", X)
        balance(slope() * x)
        description = read_model(model)
        x.get_value(borrow=True)[:] = 7
        pm.set_data({"x": -X})
    for copy in (description, cloudpickle.loads(cloudpickle.dumps(description))):
        assert_array_equal(copy.trace_curve({})([[2.0]]), [2 * X])


def test_sparse_data():
    with pm.Model():
        level = pm.Uniform("level", 0, 4, shape=(4, 1))
        balance(pytensor.sparse.dot(pm.Data("x", sparse.csr_matrix(np.eye(4))), level)[:, 0], 0)
        assert_allclose(mee.fit().mean["level"][:, 0], Y)
        assert "constant_data" not in mee.sample(1)


def test_repeated_dim_gets_a_second_name():
    with pm.Model(coords={"state": ["up", "down"]}):
        balance(pm.Uniform("flow", 0, 4, dims=("state", "state")).ravel(), noise=0)
        assert_allclose(mee.fit().mean["flow"].sel(state="down", state_bis="up"), Y[2])


def test_labels_and_nested_names():
    with (
        pm.Model(coords={"city": ["Paris", "Oslo"], "year": [2020, 2021]}) as model,
        pm.Model("inner"),
    ):
        level = pm.Uniform("level", 0, 4, dims=("city", "year"))
        balance(level + slope(), observed=Y.reshape(2, 2))
    description = read_model(model)
    assert [description.parameters.label(i) for i in (2, 4)] == [
        "inner::level[Oslo, 2020]",
        "inner::b",
    ]
    assert description.rows.label(1) == "inner::y[0, 1]"
    assert mee.fit(model).fitted["inner::y"].dims == ("inner::y_dim_0", "inner::y_dim_1")


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_imputed_variable_is_reported_whole(shape):
    y = np.where(X == 1, np.nan, Y).reshape(shape)
    with pm.Model():
        mu = pm.Normal("b", 0, 2) * X.reshape(shape)
        with pytest.warns(ImputationWarning):
            observed = pm.Normal("y", mu, 0.5, observed=y)
        pm.Deterministic("left", observed - mu)
        fit = mee.fit()
    assert list(fit.mean) == ["b"]
    assert_allclose(fit.mean["b"], X[2:] @ Y[2:] / (X[2:] @ X[2:] + 0.25 / 4))
    tree = fit.sample(2)
    assert_array_equal(tree["observed_data"]["y"], y)
    assert np.isfinite(tree["posterior_predictive"]["y"]).all()
    assert_allclose(
        tree["posterior"]["left"][0, 0], y - X.reshape(shape) * float(tree["posterior"]["b"][0, 0])
    )


def test_imputed_predictor_is_a_parameter():
    with pm.Model():
        with pytest.warns(ImputationWarning):
            x = pm.Normal("x", pm.Normal("m"), 1, observed=[0.0, 1, np.nan, 3])
        balance(x + pm.Uniform("a", -1, 1), noise=0.3)
        assert_allclose(mee.fit().mean["x_unobserved"], 1.9, atol=0.2)


@pytest.mark.filterwarnings("ignore:The `pymc.dims` module is experimental")
def test_transposed_dims_variables():
    y = np.arange(6.0).reshape(3, 2)
    with pm.Model(coords={"i": range(2), "j": range(3)}):
        level = pmd.Normal(
            "level", pmd.as_xtensor(np.array([1.0, 2]), dims=("i",)), 1, dims=("i", "j")
        )
        pmd.Normal("y", level, 1, observed=pmd.as_xtensor(y, dims=("j", "i")), dims=("j", "i"))
        fit = mee.fit()
    assert_allclose(fit.mean["level"], (y.T + np.array([[1], [2]])) / 2)
    assert_allclose(fit.fitted["y"], fit.mean["level"].T)


@pytest.mark.parametrize(
    ("child", "mean", "variance"),
    [
        (lambda b: pm.Laplace("c", b, 2), 1, 8 + 1 / 3),
        (lambda b: pm.Normal("c", 0, b), 0, 4 / 3),
        (lambda b: pm.Gamma("c", 3, 1 / b), 3, 7),
        (lambda b: pm.Uniform("c", b, 2), 1.5, 7 / 36),
        (
            lambda b: pm.LogNormal("c", b, 0.1),
            np.exp(0.005) * np.expm1(2) / 2,
            np.exp(0.02) * np.expm1(4) / 4 - np.exp(0.01) * np.expm1(2) ** 2 / 4,
        ),
        (
            lambda b: pm.Beta("c", 1 + b, 1),
            1 - np.log(2) / 2,
            stats.uniform(1, 2).expect(lambda a: a / (a + 2)) - (1 - np.log(2) / 2) ** 2,
        ),
    ],
)
def test_dependent_prior_keeps_its_law(child, mean, variance):
    with pm.Model():
        b = slope()
        child(b)
        balance(b, noise=0, observed=1.0)
        fit = mee.fit(random_seed=0)
    assert abs(fit.mean["c"] - mean) <= fit.mean_error["c"] + 1e-9
    assert_allclose(fit.sd["c"] ** 2, variance, rtol=0.04)


def test_product_of_two_parameters_has_no_scale():
    with pm.Model() as model:
        decay = pt.exp(-pm.Uniform("rate", 0, 1) * X)
        balance(pm.Normal("z") * decay + pm.Normal("a") * pm.Uniform("k", 0, 2))
    assert not read_model(model).scales


@pytest.fixture
def resizable():
    with pm.Model(coords={"row": list("abcd"), "term": ["x"]}) as model:
        x = pm.Data("x", X, dims="row")
        mu = pm.Deterministic("mu", pm.Uniform("b", 0, 2, dims="term")[0] * x, dims="row")
        balance(mu, dims="row")
        pm.Data("count", np.array([1]), dims="term")
    return read_model(model)


def test_new_data(resizable):
    new = with_data(resizable, {}, {"x": [5, 6]}, {"row": ["e", "f"]})
    assert_array_equal(new.trace_curve({})([[2.0]]), [[10, 12]])
    assert new.rows.label(1) == "y[f]"
    assert_array_equal(new.noise({}).upper, [1, 1])
    assert with_data(resizable, {}, {"x": [5, 6]}).rows.label(1) == "y[1]"
    assert_array_equal(resizable.trace_curve({})([[2.0]]), [2 * X])


@pytest.mark.parametrize(
    ("data", "coords", "message"),
    [
        ({"z": X}, None, "'z' is not a pm.Data"),
        ({"x": np.eye(2)}, None, "2 dimensions"),
        ({"x": [1, np.nan]}, None, "missing values"),
        ({"x": X}, {"row": ["e"]}, "same length"),
        ({"count": [0.5]}, None, "fractions"),
        ({"count": [1, 2]}, None, "'b' was estimated along 'term'"),
    ],
)
def test_bad_new_data(resizable, data, coords, message):
    with pytest.raises(mee.ModelError, match=message):
        with_data(resizable, {}, data, coords)
