"""`evaluate` and `trace` against PyTensor's own evaluation, over a wide range of Ops."""

import subprocess
import sys

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytensor.xtensor as px
import pytest
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import Mode
from pytensor.conditional.op import ifelse
from pytensor.scan.utils import until
from pytensor.tensor.fft import irfft, rfft
from scipy import sparse

from pymc_mee._graphs.tracing import evaluate, trace

RNG = np.random.default_rng(0)
X = RNG.normal(size=(5, 4))
SQUARE = X.T @ X + np.eye(4)
T = np.linspace(0, 2, 5)
INDEX = np.array([3, 0, 0, 2, -1])
SPARSE = sparse.csr_matrix(X * (X > 0.3))
PYTHON = Mode(linker="py", optimizer="minimum_compile")


def scan(*args, **kwargs):
    return pytensor.scan(*args, **kwargs, return_updates=False)


def matrix(v):
    return pt.outer(v, v) + SQUARE


def labelled(v):
    named = px.as_xtensor(v, dims=("k",))
    design = px.as_xtensor(pt.constant(X), dims=("t", "k"))
    picked = named.isel(k=px.as_xtensor(pt.constant(INDEX), dims=("t",)))
    head = named.isel(k=slice(1, 3)).sum() + named.isel(k=slice(None, None, -1)).isel(k=0)
    return ((design * px.math.exp(named)).sum("k") + picked + design.dot(named) + head).values


def from_graph(v):
    inner = pt.vector()
    return OpFromGraph([inner], [pt.sin(inner) * inner.sum()])(v)


def newton(v):
    def step(x, a):
        better = (x + a / x) / 2
        return better, until(abs(better - x) < 1e-14)

    return scan(step, outputs_info=v[0] + 1, non_sequences=v[1], n_steps=50)[-1]


def recurrence(v):
    return scan(lambda t, x, a: a * pt.sin(x) + t, pt.constant(T), v[:2], v[2])


@pytensor.wrap_py(itypes=[pt.dvector], otypes=[pt.dvector])
def custom(v):
    return np.cumsum(v**2)[1:]


GRAPHS = {
    "arithmetic": lambda v: (v[0] * T - v[1]) / (v[2] + T) ** v[3] + 2 ** -v[0] + T ** v[1],
    "powers": lambda v: v[0] ** np.arange(4) + v**2 + v**1,
    "special": lambda v: pt.erfcx(v) + pt.gammaln(v) + pt.psi(v) + pt.i0(v) + pt.tri_gamma(v),
    "incomplete": lambda v: pt.gammainc(v[0], T + 1) + pt.betainc(v[1], 2.0, v[2] / 2),
    "logistic": lambda v: pt.softplus(v) + pt.log1mexp(-v) + pt.sigmoid(v) + pt.tanh(v),
    "trigonometry": lambda v: pt.tan(v) + pt.cos(v) * pt.arctan(v) + pt.arctan2(v, v[::-1]),
    "logs": lambda v: pt.log2(v) + pt.log10(v) + pt.sqrt(v) + pt.reciprocal(v) + pt.erf(v),
    "softmax": lambda v: pt.special.softmax(X * v, axis=1) + pt.logsumexp(X * v, axis=0),
    "log softmax": lambda v: pt.log(pt.special.softmax(X * v, axis=0)),
    "stabilised": lambda v: pt.log(1 - pt.sigmoid(v)) + pt.log(pt.erfc(v)) + (1 - pt.exp(-v)),
    "ratio": lambda v: v[0] * pt.exp(X * v) / pt.exp(X * v).sum(1, keepdims=True),
    "dot": lambda v: pt.dot(X, v) + v @ X.T + (X * v).sum(1),
    "matrix products": lambda v: X @ matrix(v) @ matrix(v) @ X.T,
    "batched product": lambda v: pt.stack([X * v, X]) @ pt.stack([matrix(v), SQUARE]),
    "einsum": lambda v: pt.einsum("tk,k,j->jt", pt.constant(X), v, v),
    "kron": lambda v: pt.linalg.kron(pt.diag(v), X),
    "sparse": lambda v: pytensor.sparse.dot(pytensor.sparse.as_sparse_variable(SPARSE), v),
    "structured": lambda v: pytensor.sparse.structured_dot(SPARSE, matrix(v)),
    "reductions": lambda v: (X * v).prod(0) + (X + v).max(0) + v.min() + v.mean() + v.std(),
    "cumulative": lambda v: (X * v).cumsum(0) + (X + v).cumprod(1) + (v[0] * T).cumsum()[:, None],
    "indexing": lambda v: v[INDEX] + (X * v)[INDEX, INDEX] + v[np.array([1, 0, 1, 1], bool)].sum(),
    "set": lambda v: pt.exp(pt.zeros(6)[1:5].set(v)) * pt.ones(6)[np.array([0, 5])].set(v[:2]),
    "increment": lambda v: v[INDEX].inc(v[0] * T) + v[1:].inc(v[:3] ** 2),
    "joins": lambda v: pt.concatenate([v, T, pt.stack([v[0], 1.5])]) ** 2,
    "reshapes": lambda v: pt.tile(v, (2, 3)).T.reshape((4, -1)) + pt.repeat(v, [1, 2, 0, 3]),
    "split": lambda v: pt.mul(*pt.split(pt.roll(v, 1), [2, 2], n_splits=2)),
    "pad": lambda v: pt.pad(v, 2, mode="edge") + pt.pad(v, 2),
    "triangle": lambda v: pt.tril(matrix(v)) + pt.diagonal(matrix(v)) + pt.ones_like(v),
    "convolve": lambda v: pt.signal.convolve1d(T, v) + pt.signal.convolve1d(v, v[:2], "valid")[1],
    "blur": lambda v: pt.signal.convolve2d(X * v, X[:2, :3]),
    "fourier": lambda v: irfft(rfft(X * v) * 2) + rfft(v[None]).sum(),
    "blocks": lambda v: pt.linalg.block_diag(pt.fill_diagonal(matrix(v), v[0]), X),
    "sparse by parameter": lambda v: pytensor.sparse.dot(
        v[0] * pytensor.sparse.as_sparse(SPARSE), v
    ),
    "complex": lambda v: abs(v[0] / (1 + 1j * T)),
    "solve": lambda v: pt.linalg.solve(matrix(v) + X[:4], v) + pt.linalg.solve(SQUARE, v),
    "symmetric solve": lambda v: pt.linalg.solve(matrix(v), X.T, assume_a="pos"),
    "triangular": lambda v: pt.linalg.solve_triangular(matrix(v), v, lower=True),
    "cholesky": lambda v: pt.linalg.cho_solve((pt.linalg.cholesky(matrix(v)), True), v),
    "inverse": lambda v: pt.linalg.inv(matrix(v)) * pt.linalg.det(matrix(v)),
    "expm": lambda v: pt.linalg.expm(-matrix(v) * T[:, None, None] / 9),
    "eigenvalues": lambda v: pt.linalg.eigh(matrix(v))[0],
    "sort": lambda v: pt.sort(X * v, axis=0),
    "switch": lambda v: pt.switch(v[0] < T, v[1] * T, v[2]) + pt.switch(T > 1, v[3], 0),
    "kinks": lambda v: abs(v - 0.5) + pt.maximum(v, 0.6) + pt.clip(v, 0.4, 0.7) + v % 0.3,
    "steps": lambda v: pt.floor(5 * v) + pt.round(7 * v) + (9 * v).astype(int) + pt.sign(v - 0.5),
    "logic": lambda v: (
        v * (((v > 0.4) & ~(v > 0.8)) | pt.isnan(v)) + (v > 0.5).any() + (v > 0).sum()
    ),
    "bits": lambda v: (9 * v).astype(int) & 3,
    "argmax": lambda v: v[v.argmax()] + v[pt.argsort(v)] + pt.constant(X)[v.argmin()],
    "interpolation": lambda v: pt.interp(v, T, X[:, 0]) + pt.interp(T[:4], v.cumsum(), v),
    "ifelse": lambda v: ifelse(v[0] > v[1], v**2, -v),
    "inner graph": from_graph,
    "custom": custom,
    "labelled": labelled,
    "scan": recurrence,
    "scan with taps": lambda v: scan(
        lambda a, b, v: (v[2] * a + v[3] * b, a * b),
        outputs_info=[{"initial": v[:2], "taps": [-2, -1]}, None],
        non_sequences=v,
        n_steps=6,
    )[1],
    "gradient": lambda v: pt.grad(pt.exp(v[INDEX] * T).sum() + v.prod() + v.max(), v),
    "gradient of scan": lambda v: pt.grad(recurrence(v).sum(), v),
    "while": newton,
    "mask by parameter": lambda v: v[v > 0.5].sum(),
    "logp": lambda v: pm.logp(pm.Gamma.dist(v[0], v[1]), T + 1) + pm.logp(pm.Normal.dist(v[2]), T),
    "multivariate logp": lambda v: pm.logp(pm.MvNormal.dist(v, matrix(v)), X),
}


@pytest.mark.filterwarnings("ignore:`axes` should not be `None`")  # from PyTensor's FFT
@pytest.mark.parametrize("name", GRAPHS)
@pytensor.config.change_flags(cxx="", mode="FAST_COMPILE")
def test_values_and_jacobian_match_pytensor(name):
    v = pt.vector("v", shape=(4,))
    output = GRAPHS[name](v)
    reference = pytensor.function([v], output, mode=PYTHON)
    points = np.random.default_rng(1).uniform(0.2, 0.9, (3, 4))
    expected = np.array([reference(point) for point in points])
    close = {"rtol": 1e-11, "atol": 1e-12}

    np.testing.assert_allclose(evaluate([output], {v: points[0]})[0], expected[0], **close)
    traced = cloudpickle.loads(cloudpickle.dumps(trace([output], [v])))
    assert traced.shapes == [expected.shape[1:]]
    np.testing.assert_allclose(traced(points), expected.reshape(3, -1), **close)

    def difference(h):
        steps = h * np.eye(4)
        return (traced(points[0] + steps) - traced(points[0] - steps)).T / (2 * h)

    slopes = (4 * difference(1e-4) - difference(2e-4)) / 3
    np.testing.assert_allclose(traced.jacobian(points[0]), slopes, rtol=1e-8, atol=1e-8)


FAR = -2000.0
STABLE = {
    "cloglog": (lambda z: pt.log(1 - pt.exp(-pt.exp(z) * 3)), FAR + np.log(3), 1),
    "rate first": (lambda z: pt.log1p(-pt.exp(-3 * pt.exp(z))), FAR + np.log(3), 1),
    "log1mexp": (lambda z: pt.log1mexp(-pt.exp(z)), FAR, 1),
    "expm1": (lambda z: pt.log(-pt.expm1(-pt.exp(z) / 2)), FAR - np.log(2), 1),
    "plateau": (lambda z: pt.log(-z * (1 - pt.exp(-pt.exp(z)))), FAR + np.log(-FAR), 1 + 1 / FAR),
    "weibull": (lambda z: pt.log(1 - pt.exp(-((pt.exp(z) * 2) ** 3))), 3 * (FAR + np.log(2)), 3),
    "softplus": (lambda z: pt.log(pt.softplus(z)), FAR, 1),
    "log log": (lambda z: pt.log(pt.log1p(pt.exp(z))), FAR, 1),
    "tanh": (lambda z: pt.log10(pt.tanh(pt.exp(z))), FAR / np.log(10), 1 / np.log(10)),
    "bateman": (lambda z: pt.log(2 * pt.exp(z) - pt.exp(2 * z)), FAR + np.log(2), 1),
    "growth": (lambda z: pt.log(pt.exp(-z) - 1), -FAR, -1),
    "masked": (lambda z: pt.log((pt.exp(z) * np.array([0, 0, 1])).sum()), FAR, 1),
}


@pytest.mark.parametrize(("curve", "value", "slope"), STABLE.values(), ids=STABLE)
def test_logarithms_stay_finite_far_out(curve, value, slope):
    z = pt.dscalar("z")
    traced = trace([curve(z)], [z])
    np.testing.assert_allclose([traced([[FAR]]), traced.jacobian([FAR])], [[[value]], [[slope]]])
    near = curve(z).eval({z: -0.7}, mode=PYTHON)
    np.testing.assert_allclose(traced([[-0.7]]), near, rtol=1e-12)


def test_an_op_that_has_moved_gets_the_general_rule():
    script = """
import sys, numpy as np, pymc, pytensor.tensor as pt
from pytensor.tensor import extra_ops, fft
v = pt.vector(shape=(4,))
output = fft.irfft(fft.rfft(v.cumsum()[None]))
del extra_ops.CumOp
sys.modules["pytensor.tensor.fft"] = None
from pymc_mee._graphs.tracing import trace
import pymc_mee._graphs.ops.affinity
traced = trace([output], [v])
assert not traced.is_affine
np.testing.assert_allclose(traced(np.ones((1, 4))), [[1, 2, 3, 4]])
"""
    subprocess.run([sys.executable, "-c", script], check=True)
