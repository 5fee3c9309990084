"""Whole analyses beside nutpie, and their growth with the number of groups."""

import json
import logging
import resource
import subprocess
import sys
from functools import partial

import pymc as pm

from benchmarks.speed.fields import FIELDS
from benchmarks.speed.measure import duration, fresh_process, once, peak_bytes, times
from benchmarks.speed.models import fit
from benchmarks.speed.workloads import WORKLOADS

MODELS = WORKLOADS | FIELDS
PATIENCE = 120  # wall seconds, after which nutpie is stopped; they count only on a quiet machine


def measure(name, peer):
    """Return the seconds for a table of estimates, and the peak memory of this process."""
    with pm.Model():
        MODELS[name]()
        if peer:
            options = {"nuts_sampler": "nutpie", "random_seed": 1, "progressbar": False}
            seconds, _ = once(lambda: pm.stats.summary(pm.sample(chains=4, **options)))
        else:
            seconds, _ = once(lambda: fit().summary())
    return seconds, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def beside_nutpie():
    """`fit` and `summary` beside nutpie's 4 chains of 1,000 draws, each in a fresh process"""
    for name, build in MODELS.items():
        ours, peak = json.loads(fresh_process("-m", __name__, name))
        try:
            peer, _ = json.loads(fresh_process("-m", __name__, name, "peer", timeout=PATIENCE))
            over = ""
        except subprocess.TimeoutExpired:
            peer, over = PATIENCE, "over "
        yield {
            "Model": build.__doc__,
            "Ours": duration(ours),
            "Peak": f"{peak / 1e9:.2f} GB",
            "nutpie": over + duration(peer),
            "Speed-up": over + times(peer / ours),
        }


def time_groups():
    """Time and peak memory, by the number of groups"""
    for name in ("stations", "enzymes", "cooling"):
        for groups in (100, 1000):
            with pm.Model() as model:
                WORKLOADS[name](groups)
            seconds, result = once(partial(fit, model))
            yield {
                "Model": name,
                "Groups": f"{groups:,}",
                "`fit`": duration(seconds),
                "Its peak": f"{peak_bytes(partial(fit, model)) / 1e6:,.0f} MB",
                "`summary`": duration(once(result.summary)[0]),
                "`sample`": duration(once(partial(result.sample, 250, random_seed=1))[0]),
            }


if __name__ == "__main__":
    logging.getLogger("pymc").setLevel(logging.ERROR)
    print(json.dumps(measure(sys.argv[1], peer=len(sys.argv) > 2)))
