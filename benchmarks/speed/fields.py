"""Ten more models, each from another field, with wide bounds."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

from benchmarks.speed.workloads import box, observe


def microlensing():
    """A microlensing event, 3 nonlinear parameters"""
    days = np.sort(np.random.default_rng(1).uniform(0, 100, 150))

    def flux(source, blend, impact, peak, span):
        squared = impact**2 + ((days - peak) / span) ** 2
        return blend + source * (squared + 2) / np.sqrt(squared * (squared + 4))

    free = box(source=(0, 5), blend=(0, 5), impact=(0.05, 1), peak=(20, 80), span=(5, 60))
    observe(flux(*free), flux(1.2, 0.4, 0.25, 47, 18), 0.05)


def volcano():
    """Uplift over a magma chamber, 3 nonlinear parameters"""
    east, north = np.random.default_rng(1).uniform(-10, 10, (2, 40))

    def uplift(volume, x, y, depth):
        return 240 * volume * depth / ((east - x) ** 2 + (north - y) ** 2 + depth**2) ** 1.5

    free = box(volume=(0, 20), east=(-8, 8), north=(-8, 8), depth=(1, 10))
    observe(uplift(*free), uplift(6, 1.5, -2, 4), 2)


def smile():
    """A volatility smile, 3 nonlinear parameters and σ"""
    strike = np.linspace(-0.5, 0.4, 31)

    def variance(level, wings, skew, middle, width):
        return level + wings * (
            skew * (strike - middle) + np.sqrt((strike - middle) ** 2 + width**2)
        )

    free = box(level=(0, 0.1), wings=(0, 1), skew=(-1, 1), middle=(-0.5, 0.5), width=(0.01, 1))
    observe(variance(*free), variance(0.02, 0.2, -0.5, 0.05, 0.15), 0.001, known=False)


def oral_dose():
    """A drug in 12 subjects, two nonlinear random effects"""
    hours = np.array([0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24])
    effects = np.random.default_rng(1).normal(0, 0.25, (2, 12, 1))

    def log_level(absorption, elimination, volume, effect):
        into, out = np.exp(absorption + effect[0]), np.exp(elimination + effect[1])
        curve = into / (into - out) * (np.exp(-out * hours) - np.exp(-into * hours))
        return np.log(320 * curve) - volume

    z = pm.TruncatedNormal("z", lower=-4, upper=4, shape=(2, 12, 1))  # unbounded ones are refused
    effect = pm.HalfNormal("tau", 0.5, shape=(2, 1, 1)) * z
    free = box(absorption=(-0.5, 1.5), elimination=(-3.5, -1.5), volume=(2, 5))
    observe(log_level(*free, effect), log_level(0.4, -2.5, 3.4, effects), 0.1, known=False)


def kinetics():
    """Two reactions in series at three temperatures"""
    minutes, heat = (
        np.linspace(2, 60, 12),
        (1 / 320 - 1 / np.array([[300], [320], [340]])) / 8.314e-3,
    )

    def middle_product(first, second, barriers):
        made, used = np.exp(first + barriers[0] * heat), np.exp(second + barriers[1] * heat)
        return made / (used - made) * (np.exp(-made * minutes) - np.exp(-used * minutes))

    free = *box(first=(-4, 0), second=(-6, -2)), pm.Uniform("barrier", 10, 100, shape=2)
    observe(middle_product(*free), middle_product(-2.2, -3.8, [45, 60]), 0.01, known=False)


def catchment():
    """Runoff from two stores by `scan`, 120 days"""
    rng = np.random.default_rng(1)
    rain = rng.exponential(8, 120) * (rng.random(120) < 0.35)

    def day(rain, soil, river, capacity, shape, drying, draining):
        spill = rain * (soil / (soil + capacity)) ** shape
        return (soil + rain - spill) * (1 - drying), (river + spill) * (1 - draining)

    stores = [(50.0, 5.0)]
    for amount in rain:
        stores.append(day(amount, *stores[-1], 60, 1.5, 0.03, 0.3))
    free = box(capacity=(10, 200), shape=(0.5, 3), drying=(0.005, 0.1), draining=(0.05, 0.8))
    first = [pt.constant(level, dtype="float64") for level in stores[0]]
    _, river = pytensor.scan(day, [rain], first, free, return_updates=False)
    observe(free[-1] * river, 0.3 * np.array(stores)[1:, 1], 0.1, known=False)


def neuron():
    """Spike counts by direction, Poisson"""
    angle = np.tile(np.arange(16) * np.pi / 8, 10)

    def rate(rest, gain, preferred, sharpness):
        return rest + gain * np.exp(sharpness * (np.cos(angle - preferred) - 1))

    free = box(rest=(0.1, 20), gain=(0, 60), preferred=(0, 2 * np.pi), sharpness=(0.1, 10))
    pm.Poisson("y", rate(*free), observed=np.random.default_rng(0).poisson(rate(3, 22, 2.1, 2.5)))


def production():
    """A CES production function, unknown σ"""
    capital, labour = np.random.default_rng(1).lognormal(0, 0.7, (2, 80))

    def log_output(level, returns, share, substitution):
        mixed = share * capital**-substitution + (1 - share) * labour**-substitution
        return level - returns / substitution * np.log(mixed)

    free = box(level=(-2, 2), returns=(0.5, 1.5), share=(0.05, 0.95), substitution=(0.05, 3))
    observe(log_output(*free), log_output(0.3, 0.95, 0.35, 0.6), 0.08, known=False)


def hardening():
    """Stress against strain, two saturating terms and σ"""
    strain = np.linspace(0, 0.2, 60)[:, None]

    def stress(start, gains, rates):
        return start + (1 - np.exp(-strain * rates)) @ gains

    gains, rates = pm.Uniform("gain", 0, 500, shape=2), pm.Uniform("rate", [1, 30], [30, 300])
    truth = stress(280, np.array([210, 60]), np.array([9, 90]))
    observe(stress(pm.Uniform("start", 100, 500), gains, rates), truth, 2, known=False)


def mortality():
    """Deaths by age, Gompertz and Makeham's law, Poisson"""
    age = np.arange(30, 96)
    exposure = 2e4 * np.exp(-(((age - 30) / 45) ** 3))

    def deaths(accidents, level, slope):
        return exposure * (np.exp(accidents) + np.exp(level + slope * (age - 65)))

    free = box(accidents=(-10, -5), level=(-7, -2), slope=(0.03, 0.2))
    observed = np.random.default_rng(0).poisson(deaths(-7.3, -4.4, 0.1))
    pm.Poisson("y", deaths(*free), observed=observed)


FIELDS = {
    build.__name__: build
    for build in (
        *(microlensing, volcano, smile, oral_dose, kinetics),
        *(catchment, neuron, production, hardening, mortality),
    )
}
