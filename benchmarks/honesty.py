"""Compare `mean_error` with the true error on seeded random problems.

Run with ``uv run python -m benchmarks.honesty``. Cubature is checked against a dense grid that
shares no code with the package. Particles are checked on sums of small terms whose structure is
hidden, against the same model solved term by term to 1e-8, and on coupled curves of two
weighted means, against a lattice that shares no code with the package.
"""

import numpy as np

from tests.numerics.reference import coupled_trial, entangled, fit_box, reference

SMALL = {
    "decay": lambda t, x, xp: t[0] * xp.exp(-3 * t[1] * x),
    "logistic": lambda t, x, xp: 1 / (1 + xp.exp(6 * t[0] * (t[1] - x))),
    "wave": lambda t, x, xp: xp.sin(12 * t[0] * x + 3 * t[1]),
    "peak": lambda t, x, xp: xp.exp(-(((x - t[0]) / (0.05 + 0.2 * t[1])) ** 2)),
    "kink": lambda t, x, xp: xp.exp(t[1]) * xp.maximum(x - t[0], 0),
    "step": lambda t, x, xp: xp.exp(t[1]) * (t[0] < x),
}


def cubature_trial(seed):
    rng = np.random.default_rng(seed)
    family = list(SMALL.values())[seed % len(SMALL)]
    x, noise = np.sort(rng.uniform(0, 1, rng.integers(3, 10))), 10 ** rng.uniform(-1.5, -0.5)
    y = family(rng.uniform(0.1, 0.9, 2), x, np) + noise * rng.uniform(-0.9, 0.9, len(x))

    def curve(t, xp):
        return family(t, x, xp)

    even = np.linspace(0, 1, 25)
    exact = reference(curve, [np.union1d(even, x), even], y, noise, order=16).mean
    return fit_box(curve, [0, 0], [1, 1], y, noise), exact


def particle_trial(seed):
    rng = np.random.default_rng(seed)
    pairs, rows = rng.choice([2, 3, 5, 10]), rng.integers(4, 25)
    mixing, noise = rng.normal(size=(rows, pairs)), 10 ** rng.uniform(-1, -0.3)
    x = rng.uniform(0, 1, (rows, 1))
    family = list(SMALL.values())[seed % 4]

    def curve(t, xp):
        return (mixing * family([t[:pairs], t[pairs:]], x, xp)).sum(1)

    box = np.zeros(2 * pairs), np.ones(2 * pairs)
    y = curve(rng.uniform(0.1, 0.9, 2 * pairs), np) + noise * rng.uniform(-0.9, 0.9, rows)
    exact = fit_box(curve, *box, y, noise, tol=1e-8).mean["theta"].values
    return fit_box(entangled(curve), *box, y, noise, random_seed=seed), exact


def coupled_particle_trial(seed):
    rng = np.random.default_rng([seed, 1])
    family = list(SMALL.values())[seed % 4]
    return coupled_trial(family, rng.integers(5, 11), 10 ** rng.uniform(-2, -0.7), seed)


def main():
    print("| Method | Trials | Every mean within `mean_error` | Median ratio | Worst error |")
    print("|---|---|---|---|---|")
    for name, trial, count in (
        ("cubature", cubature_trial, 120),
        ("particles, hidden sums", particle_trial, 40),
        ("particles, coupled", coupled_particle_trial, 40),
    ):
        covered, ratios, worst = 0, [], 0.0
        for fit, exact in map(trial, range(count)):
            error, bound = np.abs(fit.mean["theta"].values - exact), fit.mean_error["theta"].values
            rounding = 1e-12  # of the reference
            covered += np.all(error <= bound + rounding)
            ratios.extend(bound[error > rounding] / error[error > rounding])
            worst = max(worst, error.max())
        print(
            f"| {name} | {count} | {covered / count:.1%} | {np.median(ratios):.1f} | {worst:.1e} |"
        )


if __name__ == "__main__":
    main()
