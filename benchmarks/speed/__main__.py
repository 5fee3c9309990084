"""Time pymc-mee beside its peers. Run ``python -m benchmarks.speed`` in the repository's root.

It prints the tables of docs/performance.md. Name sections to run only those.
"""

import argparse
import logging
import time
from functools import partial
from pathlib import Path

from benchmarks.speed import (
    breadth,
    cases,
    glm,
    growth,
    inverse,
    linear,
    measure,
    nonlinear,
    reweighting,
    sampling,
)

SECTIONS = {
    "linear": linear.beside_least_squares,
    "dual": linear.beside_optimizers,
    "glm": glm.beside_glms,
    "inverse": inverse.beside_lbfgs,
    "reweight": reweighting.beside_bussilab,
    "raking": reweighting.beside_weightipy,
    "nutpie": nonlinear.beside_nutpie,
    "groups": nonlinear.time_groups,
    "sample": sampling.beside_nuts,
    "root": sampling.beside_stock_root,
    "cold": sampling.beside_imports,
    "cases": cases.time_cases,
    "growth": growth.time_growth,
    "breadth": breadth.time_calls,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="section", help=", ".join(SECTIONS))
    parser.add_argument(
        "--cases", type=Path, help="a folder whose models.py maps names to builders in CASES"
    )
    parser.add_argument(
        "--cpu", action="store_true", help="report CPU time, for a machine that is not quiet"
    )
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"unknown sections: {', '.join(sorted(unknown))}")
    measure.use_cpu_time(options.cpu)
    logging.getLogger("pymc").setLevel(logging.ERROR)
    sections = SECTIONS | {"cases": partial(cases.time_cases, options.cases)}

    print(measure.describe_machine(), flush=True)
    started = time.perf_counter()
    for name in options.sections or sections:
        print(f"\n## {SECTIONS[name].__doc__}\n", flush=True)
        measure.print_table(sections[name]())
    print(f"\nThe run took {time.perf_counter() - started:.0f} s.")


if __name__ == "__main__":
    main()
