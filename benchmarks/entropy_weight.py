"""The chosen weight of the entropy beside the best one, and beside ana_cont's χ² kink.

Run ``python -m benchmarks.entropy_weight [runs]`` in the repository's root. It prints the tables of
docs/inverse-problems.md.
"""

import contextlib
import io
import sys
from functools import partial

import numpy as np
import pymc as pm

import pymc_mee as mee
from benchmarks.speed.measure import best, duration, print_table, times, use_cpu_time

BETA = 20.0
FREQUENCIES, TIMES = np.linspace(-8, 8, 401), np.linspace(0, BETA, 121)
ALPHAS = 10.0 ** np.arange(1.25, -2.1, -0.25)  # in units of the chosen one, the best is among these


def peaks(grid, *shapes):
    spectrum = sum(mass / sd * np.exp(-0.5 * ((grid - at) / sd) ** 2) for at, sd, mass in shapes)
    return spectrum / spectrum.sum()


def continuation(sigma, *shapes):
    kernel = np.exp(-TIMES[:, None] * FREQUENCIES - np.logaddexp(0, -BETA * FREQUENCIES))
    return kernel, peaks(FREQUENCIES, *shapes), sigma


def blur(sigma, *shapes, size=120, width=0.04, stride=1):
    grid = np.linspace(0, 1, size)
    kernel = np.exp(-0.5 * ((grid[::stride, None] - grid) / width) ** 2)
    return kernel / kernel.sum(0), peaks(grid, *shapes), sigma


def inverse_laplace(sigma, *shapes, times=(0.005, 100, 80)):
    log_rates = np.linspace(-2, 2, 100)
    kernel = np.exp(-np.geomspace(*times)[:, None] * 10**log_rates)
    return kernel, peaks(log_rates, *shapes), sigma


def gapped_bosons(sigma):
    """A bosonic continuation of a semicircular band and a peak."""
    frequencies = np.linspace(0.02, 6, 200)
    decay = np.exp(-np.linspace(0, 5, 50)[:, None] * frequencies)
    kernel = (
        frequencies * (decay + np.exp(-10 * frequencies) / decay) / -np.expm1(-10 * frequencies)
    )
    band = np.sqrt(np.maximum(1 - (frequencies - 3.5) ** 2 / 1.5, 0))
    return kernel, 0.6 * band / band.sum() + 0.4 * peaks(frequencies, (1, 0.25, 1)), sigma


def lorentzian_blur(sigma):
    """A plateau, a line and a background, under a blur with long tails."""
    grid = np.linspace(0, 1, 150)
    kernel = 1 / (1 + ((np.linspace(0, 1, 90)[:, None] - grid) / 0.04) ** 2)
    truth = 0.1 + (np.abs(grid - 0.3) < 0.12) + 2 / (1 + ((grid - 0.7) / 0.025) ** 2)
    return kernel / kernel.sum(0), truth / truth.sum(), sigma


def scattering(sigma):
    """The distances within a sphere, from its small-angle scattering."""
    distances = np.linspace(0.01, 1.5, 100)
    within = np.minimum(distances, 1)
    truth = within**2 * (1 - within) ** 2 * (2 + within)
    return np.sinc(np.linspace(0.2, 8, 70)[:, None] * distances), truth / truth.sum(), sigma


# The noise's sd, and then each peak's place, sd and mass
PROBLEMS = {
    "Continuation": continuation(1e-4, (-2, 0.7, 0.45), (1.5, 0.6, 0.55)),
    "Continuation, three peaks": continuation(
        3e-4, (-1.2, 0.4, 0.3), (0, 0.25, 0.2), (2.5, 1, 0.5)
    ),
    "Continuation, noisier": continuation(1e-3, (-1.5, 0.5, 0.5), (1.5, 0.5, 0.5)),
    "Blur": blur(5e-4, (0.3, 0.04, 0.6), (0.65, 0.07, 0.4)),
    "Blur, narrow": blur(1e-3, (0.3, 0.02, 0.6), (0.65, 0.05, 0.4), size=100, width=0.015),
    "Blur, few data": blur(
        1e-4, (0.3, 0.03, 0.6), (0.45, 0.03, 0.4), size=200, width=0.05, stride=4
    ),
    "Inverse Laplace": inverse_laplace(1e-3, (-0.7, 0.2, 0.5), (0.7, 0.25, 0.5)),
    "Inverse Laplace, close rates": inverse_laplace(
        1e-3, (-0.4, 0.12, 0.5), (0.4, 0.12, 0.5), times=(0.01, 30, 40)
    ),
    # These played no part in setting the rule's constants.
    "Continuation, bosonic": gapped_bosons(1e-3),
    "Blur, Lorentzian": lorentzian_blur(2e-4),
    "Small-angle scattering": scattering(2e-3),
}
# The ranges of the noise's sd, and of the peaks' places and sds
RANGES = {
    continuation: ((3e-5, 2e-3), (-3, 3), (0.25, 1.2)),
    blur: ((1e-4, 2e-3), (0.2, 0.8), (0.015, 0.1)),
    inverse_laplace: ((1e-4, 3e-3), (-1.1, 1.1), (0.1, 0.4)),
}
SPECTRA = 12  # drawn at random for each kernel


def random_problem(make, rng):
    """Return a problem with one to three peaks."""
    sigmas, places, sds = RANGES[make]
    shapes = [
        (rng.uniform(*places), np.exp(rng.uniform(*np.log(sds))), rng.uniform(0.3, 1))
        for _ in range(rng.integers(1, 4))
    ]
    return make(np.exp(rng.uniform(*np.log(sigmas))), *shapes)


def noisy_model(problem, noise, seed):
    """Return a model with a flat default, and its data."""
    kernel, truth, sigma = problem
    lags = np.abs(np.subtract.outer(*[np.arange(len(kernel))] * 2))
    covariance = sigma**2 * (0.7 if noise == "correlated" else 0.0) ** lags
    y = np.random.default_rng(seed).multivariate_normal(
        kernel @ truth, covariance, method="cholesky"
    )
    with pm.Model() as model:
        mean = kernel @ pm.Poisson("f", 1 / len(truth), shape=len(truth))
        if noise == "correlated":
            pm.MvNormal("y", mean, covariance, observed=y)
        else:
            pm.Normal(
                "y", mean, pm.HalfNormal("sigma") if noise == "unknown" else sigma, observed=y
            )
    return model, y


def fit(model, weight, start=None):
    return mee.fit(model, entropy_weight=weight, start=start, progressbar=False)


def error(result, truth):
    return float(np.abs(result.mean["f"].values - truth).sum())


def errors_along_path(model, truth, alphas):
    result, errors = None, np.full(len(alphas), np.inf)
    with contextlib.suppress(mee.ConvergenceError):
        for at, alpha in enumerate(alphas):
            result = fit(model, 1 / (1 + alpha), result)
            errors[at] = error(result, truth)
    return errors


def errors_by_weight(models, truth):
    """Return each run's error at each of a range of weights, and the best one's median error."""
    alphas = ALPHAS * (1 / fit(models[0], "auto").entropy_weight - 1)
    paths = np.array([errors_along_path(x, truth, alphas) for x in models])
    return paths, np.median(paths, axis=0).min()


def errors_by_rule(models, truth, rule):
    return np.array([error(fit(x, rule), truth) for x in models])


def accuracy(runs):
    """L1 errors over the median error of the best single weight: median (worst)."""
    for name, problem in PROBLEMS.items():
        row, truth = {"Kernel": name}, problem[1]
        for noise in ("known", "unknown", "correlated"):
            models = [noisy_model(problem, noise, seed)[0] for seed in range(runs)]
            if noise != "unknown":  # which has the same data as "known"
                _, floor = errors_by_weight(models, truth)
            for rule in ("auto", "cv") if noise == "known" else ("auto",):
                ratios = errors_by_rule(models, truth, rule) / floor
                row[f'"{rule}", {noise}'] = f"{np.median(ratios):.2f} ({ratios.max():.2f})"
        yield row


def random_spectra(runs):
    """The same over random spectra, half of them with correlated noise: typical (largest)."""
    rng = np.random.default_rng(0)
    for make in RANGES:
        rows = []
        for noise in ("known", "correlated") * (SPECTRA // 2):
            _, truth, _ = problem = random_problem(make, rng)
            models = [noisy_model(problem, noise, rng)[0] for _ in range(runs)]
            paths, floor = errors_by_weight(models, truth)
            errors = errors_by_rule(models, truth, "auto")
            rows.append(np.array([np.median(errors), errors.max(), paths.min(1).max()]) / floor)
        titles = '"auto": median', '"auto": worst run', "Worst run at its own best α"
        yield {"Kernel": make.__name__.replace("_", " ").capitalize()} | {
            title: f"{np.median(x):.2f} ({x.max():.2f})"
            for title, x in zip(titles, np.transpose(rows), strict=True)
        }


def chi2_kink(y, sigma):
    from ana_cont.continuation import AnalyticContinuationProblem

    np.trapz = np.trapezoid  # which ana_cont still calls by its old name  # noqa: NPY201
    step = FREQUENCIES[1] - FREQUENCIES[0]
    problem = AnalyticContinuationProblem(TIMES, FREQUENCIES, y, "time_fermionic", BETA)
    with contextlib.redirect_stdout(io.StringIO()), np.errstate(all="ignore"):
        found, _ = problem.solve(
            method="maxent_svd",
            alpha_determination="chi2kink",
            optimizer="newton",
            model=np.full(len(FREQUENCIES), 1 / (step * len(FREQUENCIES))),
            stdev=np.full(len(y), sigma),
            verbose=False,
        )
    return found.A_opt * step


def beside_ana_cont(runs):
    """Medians of the whole search on 121 × 401, from the model or the arrays."""
    _, truth, sigma = problem = PROBLEMS["Continuation"]
    rows = []
    for seed in range(runs):
        model, y = noisy_model(problem, "known", seed)
        ours, result = best(partial(fit, model, "auto"), 0.2)
        peer, spectrum = best(partial(chi2_kink, y, sigma), 0.2)
        rows.append([ours, error(result, truth), peer, np.abs(spectrum - truth).sum()])
    ours, our_error, peer, peer_error = np.median(rows, axis=0)
    yield {
        '"auto" (L1 error)': f"{duration(ours)} ({our_error:.3f})",
        "χ² kink (L1 error)": f"{duration(peer)} ({peer_error:.3f})",
        "Speed-up": times(peer / ours),
    }


if __name__ == "__main__":
    use_cpu_time(True)
    for table in (beside_ana_cont, accuracy, random_spectra):
        print(f"\n{table.__doc__}\n")
        print_table(table(int(sys.argv[1]) if len(sys.argv) > 1 else 40))
