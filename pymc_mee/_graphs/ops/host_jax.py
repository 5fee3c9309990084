"""Host ops as JAX callbacks. NumPyro differentiates in JAX, so each brings its own pullback."""

from collections.abc import Callable
from typing import Any

import jax
from pymc.sampling.jax import get_jaxified_graph
from pytensor.gradient import pullback
from pytensor.graph.basic import Apply
from pytensor.link.jax.dispatch import jax_funcify

from pymc_mee._graphs.ops.arguments import Require
from pymc_mee._graphs.ops.host import HostOp


@jax_funcify.register(HostOp)
def _to_jax(op: HostOp, node: Apply, **kwargs: Any) -> Callable:
    def call(*values: Any) -> Any:
        result = jax.ShapeDtypeStruct(jax.numpy.shape(values[-1]), jax.numpy.result_type(float))
        return jax.pure_callback(op.run, result, *values, vmap_method="sequential")

    def forward(*primals: Any) -> tuple[Any, Any]:
        values = [primal.value for primal in primals]
        # Residuals must be arrays, so the positions to differentiate travel as keys.
        wanted = dict.fromkeys(i for i, primal in enumerate(primals) if primal.perturbed)
        return call(*values), (values, wanted)

    def backward(residuals: Any, cotangent: Any) -> tuple[Any, ...]:
        values, wanted = residuals
        inputs = [variable.type() for variable in node.inputs]
        output = op(*inputs)
        seed = output.type()
        graphs = pullback(output, [inputs[i] for i in wanted], seed, disconnected_inputs="ignore")
        gradients = get_jaxified_graph([*inputs, seed], graphs)(*values, cotangent)
        return tuple(map(dict(zip(wanted, gradients, strict=True)).get, range(len(values))))

    on_host = jax.custom_vjp(call)
    on_host.defvjp(forward, backward, symbolic_zeros=True)
    return on_host


@jax_funcify.register(Require)
def _require_to_jax(op: Require, **kwargs: Any) -> Callable:
    return lambda value, condition: jax.numpy.where(condition, value, jax.numpy.nan)
