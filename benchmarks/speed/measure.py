"""Clocks, memory and Markdown."""

import os
import platform
import resource
import subprocess
import sys
import tempfile
import time
import tracemalloc
from importlib.metadata import version
from pathlib import Path

from threadpoolctl import threadpool_info

_CPU_VARIABLE = "MEE_BENCHMARK_CPU"  # in the environment, so that fresh processes inherit it


def use_cpu_time(wanted):
    os.environ[_CPU_VARIABLE] = "1" if wanted else ""


def now():
    if not os.environ.get(_CPU_VARIABLE):
        return time.perf_counter()
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def once(call):
    """Return the seconds that a call takes, and its result."""
    start = now()
    result = call()
    return now() - start, result


def best(call, budget=1.0, least=2, most=15):
    """Return the least time of a call that is repeated for about `budget` seconds."""
    times = []
    while len(times) < least or (sum(times) < budget and len(times) < most):
        seconds, result = once(call)
        times.append(seconds)
    return min(times), result


def peak_bytes(call):
    """Return the most memory that a call holds at once in Python objects and arrays."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def fresh_process(*arguments, timeout=None):
    """Run Python with an empty compile cache, and return what it prints."""
    with tempfile.TemporaryDirectory() as cache:
        flags = f"{os.environ.get('PYTENSOR_FLAGS', '')},base_compiledir={cache}".lstrip(",")
        return subprocess.run(
            [sys.executable, *arguments],
            env=os.environ | {"PYTENSOR_FLAGS": flags, "NUMBA_CACHE_DIR": cache},
            cwd=Path(__file__).parents[2],
            stdout=subprocess.PIPE,
            text=True,
            check=True,
            timeout=timeout,
        ).stdout


def duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1e3 * seconds:.3g} ms"


def times(ratio):
    return f"{ratio:,.0f}×" if ratio >= 10 else f"{ratio:.2g}×"


def print_table(rows):
    """Print dicts with the same keys as they come."""
    for index, row in enumerate(rows):
        if not index:
            print(f"| {' | '.join(row)} |\n|{' --- |' * len(row)}")
        print(f"| {' | '.join(map(str, row.values()))} |", flush=True)


def describe_machine():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    threads = max((pool["num_threads"] for pool in threadpool_info()), default=1)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    packages = ("numpy", "scipy", "pymc", "pytensor", "cvxpy", "bussilab")
    return (
        f"{next(names, platform.processor())}, {os.cpu_count()} cores, "
        f"{memory / 2**30:.0f} GiB, {platform.system()}; "
        f"{threads} BLAS thread(s); {'CPU' if os.environ.get(_CPU_VARIABLE) else 'wall'} time.\n"
        f"Python {platform.python_version()}, "
        f"{', '.join(f'{name} {version(name)}' for name in packages)}."
    )
