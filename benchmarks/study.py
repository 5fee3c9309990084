"""When does maximum entropy beat least squares, ridge and Bayes? A seeded simulation.

Run ``python benchmarks/study.py``. It prints the tables of docs/prediction.md.
"""

import argparse
import sys
import time
from dataclasses import dataclass

import numpy as np
import pymc as pm
from scipy.optimize import least_squares

import pymc_mee as mee
from pymc_mee._bayes.population import populate
from pymc_mee._bayes.region import Region

HALF_WIDTH = 0.3
SIGMA = HALF_WIDTH / 3**0.5
NEW_ROWS = 50
METHODS = ("MEE", "ridge", "Bayes")


@dataclass(frozen=True)
class Linear:
    size: int
    correlation: float = 0.0

    @property
    def box(self):
        return np.full(self.size, -2.0), np.full(self.size, 2.0)

    def inputs(self, rows, rng):
        shared, own = rng.normal(size=(rows, 1)), rng.normal(size=(rows, self.size))
        return self.correlation**0.5 * shared + (1 - self.correlation) ** 0.5 * own

    def curve(self, x, theta, xp=np):
        return x @ theta


class Decay:
    box = np.array([0.0, 0.0]), np.array([5.0, 3.0])

    def inputs(self, rows, rng):
        return rng.uniform(0, 3, rows)

    def curve(self, x, theta, xp=np):
        return theta[0] * xp.exp(-theta[1] * x)


class Logistic(Decay):
    box = np.array([1.0, 0.5, 0.5]), np.array([5.0, 2.5, 6.0])

    def curve(self, x, theta, xp=np):
        return theta[0] / (1 + xp.exp(-theta[2] * (x - theta[1])))


@dataclass(frozen=True)
class Case:
    """A model, a number of rows, the true noise, and the noise that MEE and Bayes are told."""

    name: str
    shape: object
    rows: int
    noise: str = "uniform"
    told: object = HALF_WIDTH

    @property
    def is_stated_rightly(self):
        return self.told in {"uniform": (HALF_WIDTH, "auto"), "normal": ("normal",)}.get(
            self.noise, ()
        )

    @property
    def cells(self):
        told = self.told if isinstance(self.told, str) else f"± {self.told:g}"
        return [self.name, self.rows, self.noise, told]


CASES = (
    Case("Linear, 3 parameters", Linear(3), 6),
    Case("Linear, 3 parameters", Linear(3), 30),
    Case("Linear, 3 parameters", Linear(3), 30, "normal", "normal"),
    Case("Linear, 3 parameters", Linear(3), 30, told=5 * HALF_WIDTH),
    Case("Linear, 3 parameters", Linear(3), 100, "normal", "auto"),
    Case("Linear, 3 parameters", Linear(3), 100, "Student-t(3)", "auto"),
    Case("Linear, 3 parameters", Linear(3), 100, told="auto"),
    Case("Linear, 3 parameters", Linear(3), 1000, told="auto"),
    Case("Collinear (0.999), 5 parameters", Linear(5, 0.999), 20),
    Case("Collinear (0.999), 5 parameters", Linear(5, 0.999), 20, "normal", "normal"),
    Case("Linear, 12 parameters", Linear(12), 8),
    Case("Exponential decay", Decay(), 8),
    Case("Exponential decay", Decay(), 30, "normal", "normal"),
    Case("Exponential decay", Decay(), 100, told="auto"),
    Case("Exponential decay", Decay(), 1000, told="auto"),
    Case("Logistic curve", Logistic(), 20),
)
NOISES = {
    "uniform": lambda rng, rows: rng.uniform(-HALF_WIDTH, HALF_WIDTH, rows),
    "normal": lambda rng, rows: rng.normal(0, SIGMA, rows),
    "Student-t(3)": lambda rng, rows: SIGMA / 3**0.5 * rng.standard_t(3, rows),
}


def build(shape, x, y, told):
    with pm.Model() as model:
        theta = pm.Uniform("theta", *shape.box, default_transform=None)
        noise = pm.Normal.dist(0, SIGMA) if told == "normal" else told
        mee.Balance("y", shape.curve(x, theta, pm.math), noise=noise, observed=y)
    return model


def ordinary(shape, x, y):
    """Least squares: the shortest solution if linear, and within the box otherwise."""
    if isinstance(shape, Linear):
        return np.linalg.lstsq(x, y)[0]
    centre = np.mean(shape.box, axis=0)
    return least_squares(lambda theta: shape.curve(x, theta) - y, centre, bounds=shape.box).x


def ridge(x, y):
    """Ridge regression with the penalty of least leave-one-out error."""
    u, s, vt = np.linalg.svd(x, full_matrices=False)
    penalties = np.logspace(-5, 3, 60)[:, None]
    kept = s**2 / (s**2 + penalties)
    errors = (y - (kept * (y @ u)) @ u.T) / (1 - kept @ u.T**2)
    return (kept[np.argmin(np.sum(errors**2, axis=1))] / s * (y @ u)) @ vt


def posterior_draws(model, rng):
    """Draws from the population behind `sample_bayes`, which needs no compiling."""
    population = populate(Region(model), rng)
    for _ in range(2):
        population.settle()
    return population.points


def replicate(case, rng):
    """Return each method's mean squared error in the parameters, and in the curve at new inputs."""
    shape, (lower, upper) = case.shape, case.shape.box
    truth = lower + (upper - lower) * rng.uniform(0.1, 0.9, len(lower))
    inputs = shape.inputs(case.rows + NEW_ROWS, rng)
    x, new = inputs[: case.rows], inputs[case.rows :]
    y = shape.curve(x, truth) + NOISES[case.noise](rng, case.rows)

    padded = np.append(y, np.full(NEW_ROWS, np.nan))
    fit = mee.fit(build(shape, inputs, padded, case.told), random_seed=rng, progressbar=False)
    told = float(fit.scales["y"]) if case.told == "auto" else case.told
    draws = posterior_draws(build(shape, x, y, told), rng)
    estimates = {"least squares": ordinary(shape, x, y)}
    if isinstance(shape, Linear):
        estimates["ridge"] = ridge(x, y)
    answers = {name: (theta, shape.curve(new, theta)) for name, theta in estimates.items()}
    answers["MEE"] = fit.estimate["theta"].values, fit.fitted["y"].values[case.rows :]
    answers["Bayes"] = draws.mean(0), np.mean([shape.curve(new, theta) for theta in draws], 0)
    scores = {
        name: (
            np.mean(((theta - truth) / (upper - lower)) ** 2),
            np.mean((curve - shape.curve(new, truth)) ** 2),
        )
        for name, (theta, curve) in answers.items()
    }
    if case.is_stated_rightly:
        later = shape.curve(new, truth) + NOISES[case.noise](rng, NEW_ROWS)
        forecasts = {"posterior": posterior_forecast(shape, new, draws, told, rng)}
        for of in ("estimate", "ensemble"):
            drawn = fit.predict(of=of, chains=1, random_seed=rng)["predictions"]["y"]
            forecasts[of] = drawn.values[0, :, case.rows :]
        scores |= {name: forecast_scores(later, drawn) for name, drawn in forecasts.items()}
    return scores


def posterior_forecast(shape, new, draws, told, rng):
    curves = np.array([shape.curve(new, theta) for theta in rng.choice(draws, 1000)])
    if told == "normal":
        return curves + rng.normal(0, SIGMA, curves.shape)
    return curves + rng.uniform(-told, told, curves.shape)


def forecast_scores(observed, draws):
    """Return the mean CRPS, and the share of readings within the central 90% of the draws."""
    crps = np.mean(abs(draws - observed)) - np.mean(abs(np.diff(draws, axis=0))) / 2
    lower, upper = np.quantile(draws, [0.05, 0.95], axis=0)
    return crps, np.mean((lower <= observed) & (observed <= upper))


def ratio(runs, method, score):
    """Format a method's root mean squared error over that of least squares, ± a standard error."""
    if method not in runs[0]:
        return "–"
    pairs = np.array([[run[method][score], run["least squares"][score]] for run in runs])
    value = np.sqrt(pairs[:, 0].mean() / pairs[:, 1].mean())
    error = value / 2 * np.std(pairs / pairs.mean(0) @ [1, -1], ddof=1) / np.sqrt(len(runs))
    return f"{value:.2f} ± {error:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=30)
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)))
    options = parser.parse_args()

    results, started = {}, time.process_time()
    for at in options.cases:
        rngs = np.random.default_rng(at).spawn(options.replicates)
        results[CASES[at]] = [replicate(CASES[at], rng) for rng in rngs]
        print(f"{len(results)} of {len(options.cases)} cases done", file=sys.stderr)
    print("\nErrors in the parameters and in the curve at new inputs, relative to least squares\n")
    methods = " | ".join(METHODS)
    print(f"| Model | Rows | Noise | Stated as | Parameters: {methods} | Curve: {methods} |")
    print(f"{'| --- ' * 10}|")
    for case, runs in results.items():
        ratios = [ratio(runs, method, score) for score in (0, 1) for method in METHODS]
        print(f"| {' | '.join(map(str, case.cells + ratios))} |")
    print("\nForecasts: CRPS relative to the posterior's, and % within the 90% band\n")
    print(
        f"| Model | Rows | Noise | Stated as | Estimate | Ensemble | Posterior |\n{'| --- ' * 7}|"
    )
    for case, runs in results.items():
        if case.is_stated_rightly:
            found = [
                np.mean([run[x] for run in runs], 0) for x in ("estimate", "ensemble", "posterior")
            ]
            cells = [f"{crps / found[-1][0]:.2f}, {100 * share:.0f}%" for crps, share in found]
            print(f"| {' | '.join(map(str, case.cells + cells))} |")
    print(f"\n{options.replicates} replicates, {time.process_time() - started:.0f} CPU seconds")


if __name__ == "__main__":
    main()
