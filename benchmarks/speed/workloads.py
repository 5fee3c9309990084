"""Nonlinear models from several fields, written as users write them, on simulated data.

Each function fills the current model. None is tuned: the bounds are wide and the defaults stay.
"""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy.integrate import odeint


def observe(mean, truth, sd, known=True):
    noisy = truth + np.random.default_rng(0).normal(0, sd, np.shape(truth))
    pm.Normal("y", mean, sd if known else pm.HalfNormal("sigma", 5 * sd), observed=noisy)


def box(**bounds):
    return [pm.Uniform(name, *ends) for name, ends in bounds.items()]


def dose_response():
    """Hill curve, unknown σ"""

    def curve(low, high, middle, slope):
        return low + (high - low) / (1 + 10 ** (slope * (middle - np.linspace(-9, -4, 36))))

    free = box(low=(-20, 20), high=(50, 150), middle=(-9, -4), slope=(0.3, 4))
    observe(curve(*free), curve(3, 97, -6.6, 1.3), 3, known=False)


def epidemic():
    """SIR by PyMC's ODE Op"""

    def slope(y, t, p):
        return [-p[0] * y[0] * y[1], (p[0] * y[0] - p[1]) * y[1]]

    days = np.arange(0, 42, 2.0)
    solve = pm.ode.DifferentialEquation(slope, days[1:], n_states=2, n_theta=2)
    contact, recovery, first = box(contact=(0.1, 1.5), recovery=(0.05, 0.5), first=(1e-3, 0.03))
    truth = odeint(slope, [0.99, 0.01], days, args=([0.5, 0.2],))[1:, 1]
    observe(solve([1 - first, first], [contact, recovery])[:, 1], truth, 0.01)


def fishery():
    """Surplus production by `scan`, unknown σ"""

    def grow(effort, stock, rate, capacity, catchability):
        return stock * np.exp(rate * (1 - stock / capacity) - catchability * effort)

    efforts, stocks = 1 + np.sin(np.arange(40) / 5), [800.0]
    for effort in efforts:
        stocks.append(grow(effort, stocks[-1], 0.5, 1000, 0.2))
    *free, first = box(rate=(0.1, 1), capacity=(500, 2000), q=(0.05, 0.4), first=(300, 1500))
    path = pytensor.scan(grow, [efforts], [first], free, return_updates=False)
    observe(pt.log(path), np.log(stocks[1:]), 0.08, known=False)


def orchard():
    """Growth of 20 trees, random effects"""
    age, effects = np.linspace(1, 16, 8), np.random.default_rng(1).normal(0, 30, (20, 1))

    def curve(size, middle, span, effect):
        return (size + effect) / (1 + np.exp((middle - age) / span))

    effect = pm.HalfNormal("tau", 50) * pm.Normal("z", shape=(20, 1))
    free = box(size=(50, 400), middle=(3, 12), span=(1, 6))
    observe(curve(*free, effect), curve(190, 7, 3.5, effects), 6, known=False)


def yield_curve():
    """Nelson-Siegel on 250 days, one shared decay"""
    years = np.array([0.25, 0.5, 1, 2, 3, 5, 7, 10, 20, 30])

    def curve(decay, level, slope, hump):
        loading = (1 - np.exp(-years / decay)) / (years / decay)
        return level + slope * loading + hump * (loading - np.exp(-years / decay))

    truth = np.random.default_rng(1).normal([4, -2, 1], 0.7, (250, 1, 3)).transpose(2, 0, 1)
    daily = (pm.Uniform(name, -10, 10, shape=(250, 1)) for name in ("level", "slope", "hump"))
    observe(curve(pm.Uniform("decay", 0.5, 6), *daily), curve(1.8, *truth), 0.03)


def enzymes(groups=300):
    """300 saturation curves, one shared constant"""
    dose, top = 0.25 * 2.0 ** np.arange(6), np.random.default_rng(1).uniform(2, 8, (groups, 1))
    mean = pm.Uniform("top", 0, 10, shape=top.shape) * dose / (pm.Uniform("half", 0.2, 5) + dose)
    observe(mean, top * dose / (1.5 + dose), 0.1)


def cooling(groups=300):
    """300 cooling curves, one shared room"""
    t, rng = np.linspace(0, 30, 7), np.random.default_rng(1)
    excess, rate = rng.uniform([30, 0.05], [70, 0.15], (groups, 1, 2)).transpose(2, 0, 1)
    each = {"shape": (groups, 1)}
    mean = pm.Uniform("excess", 0, 100, **each) * pt.exp(-pm.Uniform("rate", 0, 0.4, **each) * t)
    observe(pm.Uniform("room", 10, 30) + mean, 21 + excess * np.exp(-rate * t), 1)


def stations(groups=2000):
    """2,000 offsets and one power law"""
    rng, station = np.random.default_rng(1), np.repeat(np.arange(groups), 4)
    distance, offsets = rng.uniform(1, 10, len(station)), rng.normal(size=groups)
    mean = pm.Uniform("offset", -8, 8, shape=groups)[station]
    mean += 5 * distance ** -pm.Uniform("power", 0.2, 3)
    observe(mean, offsets[station] + 5 * distance**-1.1, 0.1)


def titration():
    """A step in time, in milliseconds since 1970"""
    t = 1.8e12 + np.linspace(0, 20, 40)

    def curve(height, moment, span):
        return height * np.tanh((t - moment) / span)

    free = box(height=(0, 6), moment=(t[0], t[-1]), span=(0.5, 6))
    observe(curve(*free), curve(3, t[17], 2), 0.1)


def star():
    """A sinusoid of unknown period and phase"""
    t = np.sort(np.random.default_rng(1).uniform(0, 30, 120))

    def curve(level, size, period, phase):
        return level + size * np.sin(2 * np.pi * t / period + phase)

    free = box(level=(-5, 5), size=(0, 4), period=(2, 12), phase=(-np.pi, np.pi))
    observe(curve(*free), curve(1, 1.5, 4.7, 0.8), 0.2)


def chromatogram():
    """Three Gaussian peaks that share one range"""
    t = np.linspace(0, 12, 300)[:, None]

    def curve(height, centre, width):
        return np.exp(-(((t - centre) / width) ** 2) / 2) @ height

    bounds = {"height": (0, 10), "centre": (2, 10), "width": (0.15, 0.8)}
    free = [pm.Uniform(name, *ends, shape=3) for name, ends in bounds.items()]
    observe(curve(*free), curve(*np.array([[5, 3, 7], [4, 5, 8.5], [0.3, 0.4, 0.25]])), 0.1)


def pendulum():
    """A damped oscillation, 3 nonlinear parameters"""
    t = np.linspace(0, 8, 150)

    def curve(size, damping, speed, phase):
        return size * np.exp(-damping * t) * np.sin(speed * t + phase)

    free = box(size=(0, 2), damping=(0, 1), speed=(2, 10), phase=(-np.pi, np.pi))
    observe(curve(*free), curve(0.8, 0.3, 5.1, 1), 0.05)


def circuit():
    """A ringing circuit, of any frequency in a decade"""
    t = np.linspace(0, 5, 200)

    def curve(level, size, damping, speed, phase):
        return level + size * np.exp(-damping * t) * np.cos(speed * t + phase)

    free = box(level=(-1, 1), size=(0, 4), damping=(0, 2), speed=(2, 20), phase=(-np.pi, np.pi))
    observe(curve(*free), curve(0.2, 2, 0.5, 11, -1), 0.08)


def uptake():
    """Saturation in 6 plots, two nonlinear random effects"""
    t, effects = np.linspace(0.5, 12, 11), np.random.default_rng(1).normal(0, 0.3, (2, 6, 1))

    def curve(fast, slow, size, share, effect):
        pools = np.exp(-np.exp(fast + effect[0]) * t), np.exp(-np.exp(slow + effect[1]) * t)
        return size + np.log(1.1 - share * pools[0] - (1 - share) * pools[1])

    effect = pm.HalfNormal("tau", 0.5, shape=(2, 1, 1)) * pm.Normal("z", shape=(2, 6, 1))
    free = box(fast=(-0.5, 1.5), slow=(-3.5, -1), size=(0, 4), share=(0.1, 0.9))
    observe(curve(*free, effect), curve(0.3, -2, 2, 0.5, effects), 0.03, known=False)


def competing(y, t, p):
    """Return the growth of the logarithms of two species that compete."""
    first, second = np.exp(y[0]), np.exp(y[1])
    return [p[0] * (1 - first - p[2] * second), p[1] * (1 - second - p[3] * first)]


def competition(solve, known):
    rates = pm.Uniform("p", [0.2, 0.2, 0, 0], [1.5, 1.5, 1.5, 1.5])
    truth = odeint(competing, [-3, -2], np.arange(21), args=([0.8, 0.5, 0.4, 0.7],))[1:]
    observe(solve(pm.Uniform("start", -5, -1, shape=2), rates), truth, 0.1, known)


def species_by_scan():
    """Two species by 80 Runge-Kutta steps, 6 parameters and σ"""

    def step(y, p):
        slopes = [pt.stack(competing(y, 0, p))]
        for share in (0.125, 0.125, 0.25):
            slopes.append(pt.stack(competing(y + share * slopes[-1], 0, p)))
        return y + (slopes[0] + 2 * (slopes[1] + slopes[2]) + slopes[3]) / 24

    def solve(start, p):
        return pytensor.scan(step, None, [start], [p], n_steps=80, return_updates=False)[3::4]

    competition(solve, known=False)


def species_by_ode():
    """The same by PyMC's ODE Op, known σ"""
    times = np.arange(1, 21)
    competition(pm.ode.DifferentialEquation(competing, times, n_states=2, n_theta=4), known=True)


WORKLOADS = {
    build.__name__: build
    for build in (
        *(dose_response, epidemic, fishery, orchard, yield_curve, enzymes, cooling, stations),
        *(titration, star, chromatogram, pendulum, circuit, uptake),
        *(species_by_scan, species_by_ode),
    )
}
