"""The tracer against PyTensor on seeded random graphs of mixed types."""

import os

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode
from pytensor.conditional.op import ifelse
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.raise_op import Assert
from pytensor.scan.utils import until

from pymc_mee._graphs.ops.affinity import is_affine
from pymc_mee._graphs.tracing import Trace, evaluate, trace

N = 4
PYTHON = Mode(linker="py", optimizer="minimum_compile")
DTYPES = ["bool", "int8", "uint8", "int16", "int64", "float64"]


def real(x):
    return x.astype("float64")


def positive(x):
    return pt.exp(pt.sin(real(x)))


def index(rng):
    return rng.integers(-N, N, N)


# Each takes a generator and two vectors of length N, and gives another.
STEPS = [
    lambda rng, a, b: a + b,
    lambda rng, a, b: a - b,
    lambda rng, a, b: a * b,
    lambda rng, a, b: -a,
    lambda rng, a, b: abs(a),
    lambda rng, a, b: a**2,
    lambda rng, a, b: real(a) / positive(b),
    lambda rng, a, b: a * int(rng.integers(-120, 120)),
    lambda rng, a, b: a // int(rng.integers(2, 9)),
    lambda rng, a, b: a % int(rng.integers(2, 9)),
    lambda rng, a, b: pt.maximum(a, b),
    lambda rng, a, b: pt.clip(a, -1, 50),
    lambda rng, a, b: a > b,
    lambda rng, a, b: ~a | b,
    lambda rng, a, b: pt.switch(a, b, a[::-1]),
    lambda rng, a, b: (pt.sin(real(a)) * 60 + 60.3).astype(rng.choice(DTYPES)),
    lambda rng, a, b: a.astype(rng.choice(DTYPES)) if a.dtype != "float64" else pt.tanh(a),
    lambda rng, a, b: a[index(rng)],
    lambda rng, a, b: a[1:].set(abs(b[:-1]) % 100),
    lambda rng, a, b: a[:2].inc(abs(b[2:]) % 100),
    lambda rng, a, b: a[index(rng)].inc(abs(b) % 20),
    lambda rng, a, b: a[rng.permutation(N)].set(abs(b) % 100),
    lambda rng, a, b: pt.concatenate([a[:1], b[1:]]),
    lambda rng, a, b: (a + np.int64(0)).cumsum(),  # PyTensor's backends differ on shorter types
    lambda rng, a, b: a.sum() - b,
    lambda rng, a, b: a.max() * b.mean() + b,
    lambda rng, a, b: pt.outer(a, b).sum(int(rng.integers(2))),
    lambda rng, a, b: pt.dot(rng.integers(0, 9, (N, N)).astype(a.dtype), a),
    lambda rng, a, b: pt.sort(a),
    lambda rng, a, b: b[a.argmax()] + a,
    lambda rng, a, b: pt.log(positive(a) * rng.uniform(0, 2, N) + positive(b)[index(rng)]),
    lambda rng, a, b: pt.log(1 - pt.exp(-positive(a) * rng.uniform(0.1, 2, N))),
    lambda rng, a, b: pt.log((2 + pt.cos(real(b))) * pt.sqrt(positive(a)) / positive(b).sum()),
    lambda rng, a, b: pt.log10(9 * positive(a) - positive(b) ** pt.cos(real(a))),
    lambda rng, a, b: pt.log(pt.tanh(positive(a)) * pt.softplus(pt.cos(real(b)))),
    lambda rng, a, b: positive(a) / (1 + pt.expm1(positive(b)) + pt.log1p(positive(a))),
]


def random_graph(rng, v):
    """Return a chain of results, without those that PyTensor refuses or computes in float32."""
    pool = [v, 3 * v[::-1], *(pt.constant(rng.uniform(0, 120, N).astype(x)) for x in DTYPES)]
    last = v
    for _ in range(8):
        a, b = (last, pool[rng.integers(len(pool))])[:: rng.choice([1, -1])]
        try:
            result = STEPS[rng.integers(len(STEPS))](rng, a, b)
            values = result.eval({v: np.full(N, 0.5)}, mode=PYTHON, on_unused_input="ignore")
        except (TypeError, NotImplementedError, OverflowError):
            continue
        if result.dtype in DTYPES and np.abs(values.astype(float)).max() < 1e6:
            pool.append(last := result)
    return pool[2 + len(DTYPES) :] or [v]


@pytest.mark.parametrize("seed", range(int(os.environ.get("N_GRAPHS", 20))))
@pytensor.config.change_flags(cxx="")
@np.errstate(all="ignore")
def test_random_graphs_match_pytensor(seed):
    rng, v = np.random.default_rng(seed), pt.vector("v", shape=(N,))
    outputs = random_graph(rng, v)
    reference = pytensor.function([v], outputs, mode=PYTHON, on_unused_input="ignore")
    points = rng.uniform(-2, 2, (3, N))
    expected = np.array([np.hstack(reference(point)) for point in points], float)
    close = {"rtol": 1e-7, "atol": 1e-7}
    np.testing.assert_allclose(np.hstack(evaluate(outputs, {v: points[0]})), expected[0], **close)
    traced = trace(outputs, [v])
    np.testing.assert_allclose(traced(points), expected, **close)

    for output, values in zip(outputs, np.split(expected, len(outputs), axis=1), strict=True):
        own = trace([output], [v])
        assert own.is_affine or not is_affine(FrozenFunctionGraph.from_io([v], [output]))
        if own.is_affine:
            change = (points - points[0]) @ own.jacobian(points[0]).T
            np.testing.assert_allclose(values[0] + change, values, **close)


@pytest.mark.parametrize("seed", range(5))
@pytensor.config.change_flags(cxx="")
def test_random_checks_fail_where_pytensor_raises(seed):
    rng, v = np.random.default_rng(seed), pt.vector("v", shape=(N,))

    def checked(x):
        return Assert("above")(x, v[rng.integers(N)] + x.sum() / 9 > rng.uniform(-2, -1))

    def step(x, v):
        return Assert("small")(x + v[0], x < 2), until(x > 1.5)

    loop = pytensor.scan(step, outputs_info=v[1], non_sequences=v, n_steps=4, return_updates=False)
    output = ifelse(v[2] > 0, checked(v), checked(2 * v)) + checked(v * v) + loop[-1]
    reference = pytensor.function([v], output, mode=Mode("vm", "minimum_compile"))

    def passes(point):
        try:
            return reference(point) is not None
        except AssertionError:
            return False

    tape, points = trace([output], [v]).tape, rng.uniform(-2, 2, (40, N))
    holds = Trace(tape, [check.holds for check in tape.checks])(points).all(axis=1)
    assert holds.tolist() == list(map(passes, points))
    assert 0 < holds.mean() < 1
