"""Rules that gradguard's primitives need in JAX's less known tables: `jet`, partial evaluation, dead code removal."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
from jax.experimental import jet
from jax.extend import core
from jax.interpreters import partial_eval

from .arrays import is_inexact
from .tracing import is_transposing


def register(primitive: core.Primitive, count_results: Callable[..., int]) -> None:
    """Let a primitive that returns its first operands unchanged work under `jet` and `jax.linear_transpose`.

    Args:
        count_results: Gives the number of its results from its parameters.
    """

    def jet_rule(primals: Sequence[Any], series: Sequence[Any], **params: Any) -> Any:
        results = primitive.bind(*primals, **params)
        return results, [terms if is_inexact(x) else jet.zero_series for x, terms in zip(results, series)]

    def partial_eval_rule(trace: Any, *tracers: Any, **params: Any) -> Any:
        # `jax.linear_transpose` never runs its function forwards, so there is nothing to check. Left in, a check would
        # keep operations alive that aren't linear, such as the loss beside a gradient.
        if not all(tracer.is_known() for tracer in tracers) and is_transposing():
            return list(tracers[: count_results(**params)])
        return trace.default_process_primitive(primitive, tracers, params)

    jet.jet_rules[primitive] = jet_rule
    partial_eval.custom_partial_eval_rules[primitive] = partial_eval_rule


def register_dce_rule(primitive: core.Primitive, rule: Callable[[Sequence[bool], core.JaxprEqn], Any]) -> None:
    """Set a primitive's rule for dead code elimination.

    `rule` gets which results are used, and the equation. It gives which operands are needed, and the equation to keep
    or None. Newer JAX passes a further argument, which is left out.
    """
    rules: Any = partial_eval.dce_rules
    rules[primitive] = lambda used, *others: rule(used, others[-1])


def without_dead_code(jaxpr: core.Jaxpr, output: int) -> core.Jaxpr:
    """A jaxpr with the same inputs, which computes only one of its outputs."""
    return partial_eval.dce_jaxpr(jaxpr, [i == output for i in range(len(jaxpr.outvars))], instantiate=True)[0]


def register_unreduced_rule(primitive: core.Primitive, rule: Callable[..., Sequence[Any]]) -> None:
    """Let a primitive take unreduced arrays, of which each device holds one term.

    Newer JAX replaces each operation on such an array before it compiles. `rule` gives the replacement.
    """
    methods: Any = primitive
    methods.is_high = lambda *avals, **_: any(aval.is_high for aval in avals)
    methods.to_lojax = rule


def leave_body_to_lowering(primitive: core.Primitive) -> None:
    """Stop JAX from opening a primitive's jaxpr to replace the high-level primitives in it. Its lowering rule must."""
    methods: Any = primitive
    methods.is_high = lambda *avals, **params: False


def on_terms(fun: Callable[[list[Any]], Sequence[Any]], values: Sequence[Any]) -> list[Any]:
    """For such a rule: apply `fun` to the plain arrays behind `values`. Its results must be like its arguments."""
    avals: list[Any] = [jax.typeof(value) for value in values]
    results = fun([aval.lower_val(value)[0] for aval, value in zip(avals, values)])
    return [aval.raise_val(result) for aval, result in zip(avals, results)]


@functools.cache
def device_request() -> Any:
    """A parameter for a primitive whose lowering needs to know the program's devices.

    JAX passes them on only if it finds a call such as `inspect_array_sharding` in some jaxpr among the parameters.
    """
    if jax.device_count() == 1:
        return None
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.make_jaxpr(lambda x: jax.debug.inspect_array_sharding(x, callback=print))(0)
