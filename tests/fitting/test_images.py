"""Operators without a matrix, against the same model as a dense matrix."""

import sys
from functools import cache

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.sparse
import pytensor.tensor as pt
import pytest
from pytensor.graph import Op
from pytensor.tensor.fft import irfft, rfft
from pytensor.tensor.signal import convolve1d, convolve2d
from scipy import optimize, signal, sparse
from scipy.sparse.linalg import spsolve

import pymc_mee as mee
from pymc_mee._numerics.dual.curvature import Curvature
from pymc_mee._utils.operators import Operator, require_factors

SHAPE = 24, 25
DOWN, ACROSS = np.array([0.1, 0.5, 0.3, 0.1]), np.array([0.2, 0.3, 0.25, 0.15, 0.1])
KERNEL = np.outer(DOWN, ACROSS)


def blur(x):
    return signal.convolve(x, KERNEL, "same")


def along(kernel, size):
    return np.array([signal.convolve(x, kernel, "same") for x in np.eye(size)]).T


LEFT, RIGHT = along(DOWN, SHAPE[0]), along(ACROSS, SHAPE[1])
MATRIX = np.kron(LEFT, RIGHT)


def phantom(shape=SHAPE):
    u, v = np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), indexing="ij")
    return 0.2 + (u**2 + v**2 < 0.5) + 2 * np.exp(-((u - 0.3) ** 2 + v**2) / 0.02)


class Product(Op):
    itypes = otypes = (pt.dmatrix,)

    def __init__(self, matrix, adjoint):
        self.matrix, self.adjoint = matrix, adjoint

    def perform(self, node, inputs, outputs):
        outputs[0][0] = (self.matrix @ inputs[0].ravel()).reshape(SHAPE)

    def pullback(self, inputs, outputs, cotangents):
        return [Product(self.adjoint, self.matrix)(*cotangents)]


def by_fft(x):
    padded = pt.zeros((1, 28, 30))[0, :24, :25].set(x)
    gain, spectrum = np.fft.rfft2(KERNEL, (28, 30)), rfft(padded)
    real, imaginary = spectrum[..., 0], spectrum[..., 1]
    parts = real * gain.real - imaginary * gain.imag, real * gain.imag + imaginary * gain.real
    return irfft(pt.stack(parts, -1))[0, 1:25, 2:27]


SPELLINGS = {
    "dense": lambda x: (MATRIX @ x.ravel()).reshape(SHAPE),
    "sparse": lambda x: pytensor.sparse.dot(sparse.csc_matrix(MATRIX), x.ravel()).reshape(SHAPE),
    "convolve2d": lambda x: convolve2d(x, KERNEL, mode="same"),
    "kernel first": lambda x: convolve2d(KERNEL, x, mode="full")[1:-2, 2:-2],
    "convolve1d": lambda x: convolve1d(convolve1d(x, ACROSS, "same").T, DOWN, "same").T,
    "separable": lambda x: LEFT @ x @ RIGHT.T,
    "fft": by_fft,
    "own Op": Product(MATRIX, MATRIX.T),
}
NOISE = np.random.default_rng(0).uniform(-0.08, 0.08, SHAPE)
LIKELIHOODS = {
    "Normal": lambda mu, y: pm.Normal("y", mu, 0.05, observed=y + NOISE),
    "interval": lambda mu, y: mee.Balance("y", mu, noise=0.1, observed=y + NOISE),
    "counts": lambda mu, y: pm.Poisson(
        "y", 9 * mu, observed=np.random.default_rng(0).poisson(9 * y)
    ),
    "missing": lambda mu, y: mee.Balance(
        "y", mu, noise=0.1, observed=np.where(NOISE > 0.06, np.nan, y + NOISE)
    ),
    "exact total": lambda mu, y: (
        pm.Normal("y", mu, 0.05, observed=y + NOISE),
        mee.Balance("total", mu.sum(), noise=0, observed=y.sum()),
    ),
    "inequality": lambda mu, y: (
        pm.Normal("y", mu, 0.05, observed=y + NOISE),
        mee.Balance("cap", mu.sum(), noise=(0, np.inf), observed=y.sum() - 3),
    ),
    "free sigma": lambda mu, y: pm.Normal("y", mu, pm.HalfNormal("s", 1), observed=y + NOISE),
}


def build(spelling, likelihood="Normal"):
    with pm.Model() as model:
        x = pm.Gamma("x", 3, 4, shape=SHAPE)
        pm.Deterministic("flux", x[6:16, 6:16].sum())
        mu = 2 * SPELLINGS[spelling](x / 2) + pm.Uniform("level", 0, 0.2) + 0.3
        pm.Deterministic("seen", mu[:5].sum())
        LIKELIHOODS[likelihood](mu, blur(phantom()) + 0.4)
    return model


@cache
def reference(likelihood="Normal", weight=0.5):
    return mee.fit(model=build("dense", likelihood), entropy_weight=weight)


@pytest.fixture
def small_limits(monkeypatch):
    """Treat a small image as a vast one."""
    limits = {"MANY_UNKNOWNS", "FACTORABLE", "_MOST_UNROLLED", "_ITERATIVE", "_MOST_COMPRESSED"}
    for module in [x for name, x in sys.modules.items() if name.startswith("pymc_mee._")]:
        for name in limits & vars(module).keys():
            monkeypatch.setattr(module, name, 100)


def solved(*arguments, **options):
    result = mee.fit(model=build(*arguments), **options)
    assert isinstance(result._estimation.solution.problem.curve.linear.design, Operator)
    return result


@pytest.fixture(scope="module", autouse=True)
def _loaded():
    reference()


@pytest.mark.usefixtures("small_limits")
class TestAgainstDense:
    @pytest.mark.parametrize("spelling", list(SPELLINGS)[1:])
    def test_spellings(self, spelling):
        result, exact = solved(spelling), reference()
        error = abs(result.estimate - exact.estimate)
        assert error["x"].max() < 1e-5
        assert np.all(error["x"] <= result.mean_error["x"] + exact.mean_error["x"])

    @pytest.mark.parametrize("likelihood", list(LIKELIHOODS)[1:-1])
    def test_likelihoods(self, likelihood):
        result, exact = solved("convolve2d", likelihood), reference(likelihood)
        np.testing.assert_allclose(result.estimate["x"], exact.estimate["x"], atol=1e-5)
        errors = (x.summary(["flux", "seen"])["stderr"] for x in (result, exact))
        np.testing.assert_allclose(*errors, rtol=0.1)

    def test_free_sigma(self):
        with pm.Model():
            x = pm.Normal("x", 1, 0.7, shape=SHAPE)
            LIKELIHOODS["free sigma"](SPELLINGS["separable"](x), blur(phantom()))
            found = mee.fit().scales["s"]
        variances, axes = np.linalg.eigh(0.49 * MATRIX @ MATRIX.T)
        squares = ((blur(phantom() - 1) + NOISE).ravel() @ axes) ** 2
        grid = np.geomspace(0.01, 0.2, 1000)[:, None]
        cost = np.sum(squares / (variances + grid**2) + np.log(variances + grid**2), axis=1)
        assert found == pytest.approx(grid[cost.argmin(), 0], rel=0.05)

    def test_chosen_weight(self):
        result = solved("separable", entropy_weight="auto")
        exact = reference("Normal", "auto")
        assert result.entropy_weight == pytest.approx(exact.entropy_weight, rel=0.02)

    def test_chosen_weight_under_bounded_noise(self):
        results = solved("separable", "interval", entropy_weight="auto"), reference("interval")
        chosen, default = (abs(x.estimate["x"] - phantom()).mean() for x in results)
        assert chosen < default

    def test_map_of_errors_says_how_rough_it_is(self):
        stderr = solved("separable").stderr["x"]
        ratio = stderr / reference().stderr["x"]
        assert ratio.mean() == pytest.approx(1, abs=0.04)
        assert ratio.std() < 0.125
        assert "random draws, to 12%" in stderr.attrs["note"]

    def test_draws_keep_the_bounds_and_the_error_of_a_sum(self):
        result = solved("separable")
        draws = result.sample(100, chains=1, of="estimate", random_seed=0)["posterior"]
        row = reference().summary("flux").iloc[0]
        assert draws["x"].min() >= 0
        assert abs(draws["flux"].mean() - row["estimate"]) < 0.3 * row["stderr"]
        assert draws["flux"].std() == pytest.approx(row["stderr"], rel=0.25)

    def test_printing_and_restoring(self):
        result = solved("fft")
        assert "24 × 25" in repr(result)
        saved = result.sample(2, chains=1)
        for again in cloudpickle.loads(cloudpickle.dumps(result)), solved("fft", start=saved):
            np.testing.assert_allclose(again.fitted["y"], result.fitted["y"], atol=1e-6)

    def test_wrong_adjoint_is_refused(self, monkeypatch):
        monkeypatch.setitem(SPELLINGS, "wrong", Product(MATRIX, MATRIX))
        with pytest.raises(mee.ModelError, match="not the adjoint"):
            solved("wrong")

    def test_an_op_may_keep_one_buffer(self, monkeypatch):
        perform, buffer = Product.perform, np.empty(SHAPE)

        def buffered(self, node, inputs, outputs):
            perform(self, node, inputs, outputs)
            buffer[:], outputs[0][0] = outputs[0][0], buffer

        monkeypatch.setattr(Product, "perform", buffered)
        np.testing.assert_allclose(
            solved("own Op").estimate["x"], reference().estimate["x"], atol=1e-5
        )

    def test_a_saturation_that_the_gradient_hides_is_not_linear(self, monkeypatch):
        class Detector(Product):
            def perform(self, node, inputs, outputs):
                super().perform(node, [np.minimum(inputs[0], 4095)], outputs)

        monkeypatch.setitem(SPELLINGS, "detector", Detector(MATRIX, MATRIX.T))
        with pytest.raises(mee.ModelError, match="one joint integral"):
            solved("detector")

    @pytest.mark.parametrize("spelling", ["sparse", "convolve2d"])
    def test_sparse_factors_serve_where_iteration_fails(self, spelling, monkeypatch):
        monkeypatch.setattr("pymc_mee._numerics.dual.curvature._MOST_ITERATIONS", 3)
        np.testing.assert_allclose(
            solved(spelling).estimate["x"], reference().estimate["x"], atol=1e-5
        )

    def test_nonlinear_curve_keeps_its_structure(self):
        def fit(spelling):
            with pm.Model():
                mu = SPELLINGS[spelling](pm.Gamma("x", 3, 4, shape=SHAPE))
                mu += pt.exp(pm.Uniform("log_level", -3, 0))
                pm.Normal("y", mu[::4, ::4], 0.05, observed=blur(phantom())[::4, ::4] + 0.3)
                return mee.fit().mean["x"]

        np.testing.assert_allclose(fit("convolve2d"), fit("dense"), atol=1e-6)

    def test_leverage_and_determinant(self):
        rng = np.random.default_rng(0)
        scale, sd = phantom().ravel() ** 2, rng.uniform(0.1, 0.3, len(MATRIX))
        rest = scale, sd**2, np.zeros(len(sd), bool), sd
        exact = Curvature.of(MATRIX, *rest)
        rough = Curvature.of(Operator.of(sparse.csr_array(MATRIX)), *rest)
        assert rough.leverage().sum() == pytest.approx(exact.leverage().sum(), rel=0.05)
        assert np.std(rough.leverage() - exact.leverage()) < 0.1
        assert rough.log_det() == pytest.approx(exact.log_det(), abs=0.1 * len(sd))


@pytest.fixture
def iterations(monkeypatch):
    """One entry for each iteration of conjugate gradients on an operator."""
    calls = []
    monkeypatch.setattr("pymc_mee._numerics.dual.iterative.count_call", lambda: calls.append(1))
    return calls


def test_a_stiff_blur_soon_turns_to_sparse_factors(iterations):
    line = sparse.diags([0.25, 0.5, 0.25], [0, 1, 2], (80, 80))
    matrix, y = sparse.kron(line, line, "csr"), np.random.default_rng(0).normal(size=6400)
    with pm.Model():
        pm.Normal("y", pytensor.sparse.dot(matrix, pm.Normal("x", shape=6400)), 1e-4, observed=y)
        result = mee.fit()
    ridge = matrix.T @ spsolve(matrix @ matrix.T + 1e-8 * sparse.eye(6400), y)
    np.testing.assert_allclose(result.mean["x"], ridge, atol=1e-6 * np.abs(ridge).max())
    assert 0 < len(iterations) < 4000


def test_counts_of_zero_take_few_steps(iterations):
    y = np.random.default_rng(0).poisson(30 * blur(phantom((100, 90)) - 0.2).clip(0))
    with pm.Model():
        x = pm.Exponential("x", 0.1, shape=y.shape)
        pm.Poisson("y", convolve2d(x, KERNEL, mode="same"), observed=y)
        result = mee.fit()
    slopes = 1 - y / result.fitted["y"].values
    pulled = signal.correlate(slopes, KERNEL)[2:-1, 2:-2]
    np.testing.assert_allclose(1 / result.estimate["x"], 0.1 + pulled, atol=1e-5)
    assert result._estimation.solution.iterations < 50
    assert 0 < len(iterations) < 160


@pytest.mark.parametrize("shape", [(12, 12), (64, 64)])
def test_a_dark_sky_may_vanish_under_a_weak_prior(shape):
    y = np.random.default_rng(0).poisson(30 * blur(phantom(shape) - 0.2).clip(0))
    with pm.Model():
        x = pm.Poisson("x", 0.1, shape=shape)
        pm.Poisson("y", 100 * convolve2d(x, KERNEL, mode="same"), observed=y)
        result = mee.fit()
    slopes = 1 - y / np.where(y > 0, result.fitted["y"], 1)
    pulled = 100 * signal.correlate(slopes, KERNEL)[2:-1, 2:-2]
    np.testing.assert_allclose(result.estimate["x"], 0.1 * np.exp(-pulled), 1e-3, 1e-8)
    assert np.isfinite(result.goodness_of_fit()).all(axis=None)


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("has_total", [False, True])
def test_an_infeasible_image_is_advised_about_the_least_widening(has_total):
    y = blur(phantom()) + NOISE
    y[12, 12] = -0.5  # five half-widths below any blur of a positive image

    def fit(factor, half_width):
        with pm.Model():
            x = pm.Poisson("x", 0.5, shape=SHAPE)
            mee.Balance("y", SPELLINGS["convolve2d"](x), noise=0.1 * factor, observed=y)
            if has_total:
                mee.Balance("total", x.sum(), noise=half_width, observed=phantom().sum())
            return mee.fit()

    with pytest.raises(mee.InfeasibleError) as raised:
        fit(1, 0)
    factor, half_width = raised.value.noise_factor, raised.value.half_width or 0
    assert np.abs(fit(factor, half_width).fitted["y"] - y).max() < 0.1 * factor
    with pytest.raises(mee.InfeasibleError):
        fit(factor / 1.2, half_width)


def test_a_wide_matrix_is_kept_once_and_still_read_by_rows():
    matrix = sparse.random_array((20, 200), density=0.1, format="csr", rng=0)
    operator, rows, x = Operator.of(matrix), np.array([3, 7]), np.arange(200.0)
    assert operator.stored is operator.forward.__self__
    assert not operator.is_band
    for found in (operator.written, operator.thin):
        np.testing.assert_array_equal(found.indices, matrix.indices)
    np.testing.assert_allclose((operator[rows] * x) ** 2 @ x, matrix.toarray()[rows] ** 2 @ x**3)


def test_what_needs_a_matrix_is_refused():
    class Opaque(Op):
        itypes = otypes = (pt.dmatrix,)

        def perform(self, node, inputs, outputs):
            outputs[0][0] = blur(inputs[0])

    def fit(operator, noise):
        with pm.Model():
            x = pm.Exponential("x", 1, shape=(100, 90))
            mee.Balance("y", operator(x), noise=noise, observed=phantom((100, 90)))
            return mee.fit()

    with pytest.raises(mee.ModelError, match="8,999 more parameters need one joint integral"):
        fit(Opaque(), 1)
    with pytest.raises(mee.ModelError, match="too large to write out"):
        fit(SPELLINGS["convolve2d"], "auto")
    result = fit(SPELLINGS["convolve2d"], 1)
    with pytest.raises(mee.ModelError, match="too large to write out"):
        result.sensitivity()
    with pytest.raises(mee.ModelError, match="past the limit of 100"):
        result.cov()


@pytest.mark.parametrize("size", [7000, 70_000])
@pytest.mark.parametrize("spelling", ["convolve1d", "sparse"])
def test_a_short_filter_of_a_series_is_factored(size, spelling):
    kernel = np.hanning(23)[1:-1] if size < 10_000 else np.hanning(7)[1:-1]
    band = sparse.diags(kernel, range(len(kernel)), (size - len(kernel) + 1, size), "csr")
    y = band @ np.random.default_rng(0).normal(size=size)
    with pm.Model():
        x = pm.Normal("x", 0, 10, shape=size)
        filtered = convolve1d(x, kernel, "full")[len(kernel) - 1 : size]
        mu = pytensor.sparse.dot(band, x) if spelling == "sparse" else filtered
        pm.Normal("y", mu + pm.Normal("level", 0, 1e-9), 0.01, observed=y)
        result = mee.fit()
    ridge = band.T @ spsolve(band @ band.T + 1e-6 * sparse.eye(len(y)), y)
    np.testing.assert_allclose(result.estimate["x"], ridge, atol=1e-7)


def test_short_filters_of_many_series_are_factored():
    kernel, y = np.hanning(33)[1:-1], np.random.default_rng(0).normal(size=(100, 70))
    with pm.Model():
        x = pm.Normal("x", shape=(100, 100))
        pm.Normal("y", convolve1d(x, kernel, "valid"), observed=y)
        result = mee.fit()
    band = sparse.diags(kernel, range(31), (70, 100)).toarray()
    ridge = y @ band @ np.linalg.inv(np.eye(100) + band.T @ band)
    np.testing.assert_allclose(result.mean["x"], ridge, atol=1e-10)
    require_factors(result._estimation.solution.problem.curve.linear.design, "Sensitivity")


@pytest.mark.parametrize(("level", "is_noted"), [(0, False), (2, True)])
def test_a_sum_that_the_prior_pulls_far_says_so(level, is_noted):
    rng = np.random.default_rng(0)
    truth = rng.normal(level, 1, 2500)
    with pm.Model():
        x = pm.Normal("x", shape=len(truth))
        pm.Deterministic("total", x.sum())
        pm.Normal("y", x, 0.3, observed=rng.normal(truth, 0.3))
        row = mee.fit().summary("total").iloc[0]
    assert (abs(row.estimate - truth.sum()) > 4 * row.stderr) == is_noted
    assert ("the prior pulls it" in row.note) == is_noted


def test_crossed_effects_with_regressors_are_no_image():
    rng = np.random.default_rng(0)
    worker, firm, regressors = *rng.integers([2100, 1100], size=(5000, 2)).T, rng.random((5000, 3))
    with pm.Model():
        mu = pm.Normal("worker", shape=2100)[worker] + pm.Normal("firm", shape=1100)[firm]
        pm.Normal("y", mu + regressors @ pm.Normal("b", shape=3), observed=rng.normal(size=5000))
        assert sparse.issparse(mee.fit()._estimation.solution.problem.curve.linear.design)


def test_light_scattered_from_the_whole_image_needs_no_matrix():
    y = blur(phantom((150, 140)))
    with pm.Model():
        x = pm.Poisson("x", 1, shape=y.shape)
        mu = convolve2d(x + 0.1 * x.mean(1, keepdims=True), KERNEL, mode="same") + 0.1 * x.mean()
        pm.Normal("y", mu, 0.3, observed=y)
        x = mee.fit().estimate["x"].values
    slopes = (blur(x + 0.1 * x.mean(1, keepdims=True)) + 0.1 * x.mean() - y) / 0.3**2
    pulled = signal.correlate(slopes, KERNEL)[2:-1, 2:-2]
    pulled += 0.1 * (pulled.mean(1, keepdims=True) + slopes.mean())
    np.testing.assert_allclose(np.log(x), -pulled, atol=1e-4)


def test_small_linear_op_needs_no_nodes():
    result = mee.fit(model=build("own Op"))
    np.testing.assert_allclose(result.estimate["x"], reference().estimate["x"], atol=1e-9)


def test_deblurring_minimises_the_classical_objective():
    truth = phantom((100, 90))
    y = blur(truth) + np.random.default_rng(0).normal(0, 0.1, truth.shape)
    with pm.Model():
        x = pm.Poisson("x", 0.7, shape=truth.shape)
        pm.Normal("y", convolve2d(x, KERNEL, mode="same"), 0.1, observed=y)
        result = mee.fit()

    def objective(f):
        misfit, logs = (blur(f.reshape(y.shape)) - y) / 0.1, np.log(f / 0.7)
        pulled = signal.correlate(misfit / 0.1, KERNEL)[2:-1, 2:-2].ravel()
        return f @ (logs - 1) + np.sum(misfit**2) / 2, logs + pulled

    options = {"bounds": optimize.Bounds(1e-9), "jac": True, "tol": 1e-13}
    best = optimize.minimize(objective, np.ones(y.size), method="L-BFGS-B", **options).x
    np.testing.assert_allclose(result.estimate["x"].values.ravel(), best, atol=1e-4)
