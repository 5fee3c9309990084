"""PyTensor graphs as batched NumPy functions, and their structure, without compiling."""

from pymc_mee._graphs.tracing.checks import require_checks
from pymc_mee._graphs.tracing.interpreter import UndrawnError
from pymc_mee._graphs.tracing.split import split_curve
from pymc_mee._graphs.tracing.trace import Trace, evaluate, trace

__all__ = ["Trace", "UndrawnError", "evaluate", "require_checks", "split_curve", "trace"]
