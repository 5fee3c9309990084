import cloudpickle
import mpmath
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pymc import testing
from pymc.distributions.shape_utils import change_dist_size
from pymc.logprob.utils import ParameterValueError
from scipy import stats

import pymc_mee as mee
from pymc_mee._graphs.ops import numerical
from pymc_mee._graphs.tracing import evaluate

LOWER, UPPER, X = np.array([0.0, 0.1]), np.array([5.0, 3.0]), np.array([0.0, 1.0, 2.0])
LAM, POINT = np.array([1.0, -2.0, 0.5]), np.array([2.0, 0.7])
CURVES = {
    "linear": lambda x: lambda theta: theta[0] + theta[1] * x,
    "decay": lambda x: lambda theta: theta[0] * pt.exp(-theta[1] * x),
}
every_curve = pytest.mark.parametrize("curve", CURVES.values(), ids=CURVES)


def grid():
    unit, weight = np.polynomial.legendre.leggauss(40)
    axes = np.meshgrid(*(LOWER[:, None] + (UPPER - LOWER)[:, None] * (unit + 1) / 2))
    return np.stack(axes, -1).reshape(-1, 2), np.outer(weight, weight).ravel() * 14.5 / 4


def logp_at(model, **point):
    plain = pm.model.transform.conditioning.remove_value_transforms(model)
    return plain.compile_logp(vars=[plain["theta"]])(point)


def reference_logp(curve, x, lam=LAM):
    return evaluate([pm.logp(mee.MaxEnt.dist(curve(x), lam, LOWER, UPPER), POINT)])[0]


class TestMaxEntNoise:
    tilts = testing.Domain([-np.inf, -30, -1, 0, 0.1, 4, np.inf])
    domains = {  # noqa: RUF012
        "lam": tilts,
        "lower": testing.Domain([-2.0, 0.0], edges=(None, 5.0)),
        "upper": testing.Domain([1.0, 3.0], edges=(-5.0, None)),
    }

    @staticmethod
    def scipy(lam, lower, upper):
        """Return the law of the distance from the favoured end, and that distance."""
        width = upper - lower
        law = (
            stats.truncexpon(abs(lam) * width, scale=1 / abs(lam))
            if lam
            else stats.uniform(0, width)
        )
        return law, (lambda x: upper - x) if lam < 0 else (lambda x: x - lower)

    def test_logp(self):
        def logp(value, **parameters):
            law, distance = self.scipy(**parameters)
            return law.logpdf(distance(value))

        testing.check_logp(mee.MaxEntNoise, testing.R, self.domains, logp)

    def test_logcdf(self):
        def logcdf(value, **parameters):
            law, distance = self.scipy(**parameters)
            return (law.logsf if parameters["lam"] < 0 else law.logcdf)(distance(value))

        testing.check_logcdf(mee.MaxEntNoise, testing.R, self.domains, logcdf)

    def test_icdf(self):
        def icdf(q, lam, lower, upper):
            law, _ = self.scipy(lam, lower, upper)
            return upper - law.isf(q) if lam < 0 else lower + law.ppf(q)

        testing.check_icdf(mee.MaxEntNoise, self.domains, icdf)

    @pytest.mark.parametrize("tilt", [0, 1e-9, -1e-9, 0.5, -3, 1e4, 1e8, -1e8])
    def test_values_and_gradients_at_every_tilt(self, tilt):
        bounds = (0.0, 1.0) if tilt >= 0 else (-1.0, 0.0)
        x = 0.7 / max(abs(tilt), 1) * (1 if tilt >= 0 else -1)
        lam = pt.dscalar()
        noise = mee.MaxEntNoise.dist(lam, *bounds)
        values = [pm.logp(noise, x), pm.logcdf(noise, x), pm.logccdf(noise, x), pm.icdf(noise, 0.3)]
        found = evaluate([*values, *(pt.grad(value, lam) for value in values)], {lam: tilt})

        def mass(lam, start, stop):
            return (mpmath.exp(-lam * start) - mpmath.exp(-lam * stop)) / lam

        exact = [
            lambda lam: -lam * x - mpmath.log(mass(lam, *bounds)),
            lambda lam: mpmath.log(mass(lam, bounds[0], x) / mass(lam, *bounds)),
            lambda lam: mpmath.log(mass(lam, x, bounds[1]) / mass(lam, *bounds)),
            lambda lam: (
                -mpmath.log(mpmath.exp(-lam * bounds[0]) - lam * mass(lam, *bounds) * 0.3) / lam
            ),
        ]
        with mpmath.workdps(100):
            at = mpmath.mpf(tilt or 1e-30)
            expected = [float(mpmath.diff(each, at, order)) for order in (0, 1) for each in exact]
        assert_allclose(found, expected, rtol=1e-7, atol=1e-15 * (abs(tilt) < 1))

    def test_draws_and_support_point(self):
        tilts = np.array([0.0, 2.0, -1e8])
        with pm.Model(coords={"row": range(2000), "tilt": tilts}):
            draws = pm.draw(
                mee.MaxEntNoise("xi", tilts, -1, 2, dims=("row", "tilt")), random_seed=1
            )
        for tilt, column in zip(tilts, draws.T, strict=True):
            law, distance = self.scipy(tilt, -1, 2)
            assert stats.kstest(distance(column), law.cdf).pvalue > 0.01

        with pm.Model() as model:
            mee.MaxEntNoise("x", tilts, -1, 2, size=(2, 3))
        means = [0.5, self.scipy(2, -1, 2)[0].mean() - 1, 2 - 1e-8]
        testing.assert_support_point_is_expected(model, np.tile(means, (2, 1)))


class TestMaxEnt:
    @every_curve
    def test_density_draws_and_support_point_agree(self, curve):
        with pm.Model() as model:
            theta = mee.MaxEnt("x", curve(X), LAM, LOWER, UPPER, size=4000)
        points, weights = grid()
        one = mee.MaxEnt.dist(curve(X), LAM, LOWER, UPPER)
        logp, outside = evaluate([pm.logp(one, points), pm.logp(one, [2.0, 3.1])])
        probability = weights * np.exp(logp)
        assert_allclose(probability.sum(), 1, rtol=1e-8)
        assert outside == -np.inf
        energy = [LAM @ evaluate([curve(X)(pt.as_tensor(point))])[0] for point in points[::97]]
        assert np.ptp(logp[::97] + energy) < 1e-12

        mean = probability @ points
        sd = np.sqrt(probability @ (points - mean) ** 2)
        testing.assert_support_point_is_expected(model, np.tile(mean, (4000, 1)))
        draws = pm.draw(theta, random_seed=1)
        assert_array_equal(draws, pm.draw(theta, random_seed=1))
        assert len(np.unique(draws[:, 1])) == 4000
        assert np.all(np.abs(draws.mean(0) - mean) < 4 * sd / np.sqrt(4000))
        assert_allclose(draws.std(0), sd, rtol=0.06)

    @every_curve
    def test_shapes_and_batches(self, curve):
        tilts = np.outer([0, 30], LAM)
        with pm.Model(coords={"copy": range(300), "tilt": [0, 30], "part": ["a", "b"]}) as model:
            theta = mee.MaxEnt("theta", curve(X), tilts, 0.1, 3, dims=("copy", "tilt", "part"))
        draws = pm.draw(theta, random_seed=1)
        start = pm.distributions.distribution.support_point(theta).eval()
        assert draws.shape == start.shape == (300, 2, 2)
        assert np.all(np.abs(draws.mean(0) - start[0]) < 4 * draws.std(0) / np.sqrt(300))
        assert model.compile_logp(sum=False)(model.initial_point())[0].shape == (300, 2)

        pair = mee.MaxEnt.dist(curve(X), tilts, LOWER, UPPER)
        assert pair.type.shape == (2, 2)
        assert pm.draw(change_dist_size(pair, (3,), expand=True)).shape == (3, 2, 2)
        each = [reference_logp(curve, X, tilt) for tilt in tilts]
        assert_allclose(pm.logp(pair, POINT).eval(), each)

    @every_curve
    def test_follows_the_tensors_that_phi_closes_over(self, curve):
        with pm.Model() as model:
            x, stretch = pm.Data("x", X), pm.Uniform("stretch", 0, 3)
            mee.MaxEnt("theta", curve(x * stretch), pm.Data("lam", LAM), LOWER, UPPER)
        assert_allclose(logp_at(model, theta=POINT, stretch=2), reference_logp(curve, 2 * X))
        fixed = pm.do(model, {"stretch": 0.5})
        assert_allclose(logp_at(fixed, theta=POINT), reference_logp(curve, X / 2))

        for twin in (model.copy(), cloudpickle.loads(cloudpickle.dumps(model))):
            pm.set_data({"x": X[1:], "lam": LAM[1:]}, model=twin)
            changed = reference_logp(curve, X[1:], LAM[1:])
            assert_allclose(logp_at(twin, theta=POINT, stretch=1), changed)
        assert_allclose(logp_at(model, theta=POINT, stretch=1), reference_logp(curve, X))

    def test_a_fixed_normaliser_is_integrated_once(self, monkeypatch):
        calls, integrate = [], numerical.integrate
        monkeypatch.setattr(
            numerical, "integrate", lambda *a, **k: calls.append(a) or integrate(*a, **k)
        )
        with pm.Model() as model:
            mee.MaxEnt("theta", CURVES["decay"](pm.Data("x", X + 0.123)), LAM, LOWER, UPPER)
            function = model.compile_fn([model.logp(), model.dlogp()])
            first, count = function({"theta_interval__": [0.0, 0.0]})[0], len(calls)
            function({"theta_interval__": [1.0, 2.0]})
            assert len(calls) == count > 0
            pm.set_data({"x": X + 0.456})
            assert function({"theta_interval__": [0.0, 0.0]})[0] != first

    @every_curve
    def test_bad_bounds(self, curve):
        with pm.Model() as model:
            with pytest.raises(mee.ModelError, match="lower < upper"):
                mee.MaxEnt("theta", curve(X), LAM, UPPER, LOWER)
            with pytest.raises(mee.ModelError, match="Use `size`"):
                mee.MaxEnt("theta", curve(X), LAM, LOWER, UPPER, shape=3)
        assert not model.named_vars
        upper = pytensor.shared(-UPPER)
        theta = mee.MaxEnt.dist(curve(X), LAM, LOWER, upper)
        for graph in (theta, pm.logp(theta, POINT)):
            with (
                pytest.raises(ParameterValueError, match="lower < upper"),
                np.errstate(all="ignore"),
            ):
                graph.eval()
