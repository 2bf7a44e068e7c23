"""A linear operation that is given its own transpose, so that code can be attached to the backward pass.

It takes many tangents at once, and using one must not keep the others alive. Take a loss with a metric beside it:

    def loss(w):
        return jnp.sum((w - 1) ** 2), jnp.linalg.norm(w)

Under `jax.grad(loss, has_aux=True)` JAX drops the norm's tangent, and so never meets its infinite slope at zero. With
an array of zeros as the norm's cotangent, the gradient would be NaN. So tangents that nothing uses are taken
out of this operation one by one, and a cotangent that JAX knows to be zero is None, and never an array.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import jet
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from ..._jax.equations import unmapped_aval
from ..._jax.primitives import register_dce_rule, register_unreduced_rule
from ..flat import substituted

_FlatFunction = Callable[..., Sequence[Any]]

_paired = core.Primitive("paired_linear")
_paired.multiple_results = True


def paired(
    fun: _FlatFunction,
    transposed: _FlatFunction,
    fixed: Sequence[Any],
    linear: Sequence[Any],
    avals: Sequence[Any],
    through: int,
    watching: _FlatFunction | None = None,
) -> list[Any]:
    """`fun(*fixed, *linear)`, with `transposed(*fixed, *cotangents)` standing as its transpose.

    Args:
        fun: The forward operation.
        transposed: Gives a cotangent for each linear operand. None stands for zero, in what it gets and what it gives.
        fixed: The operands that have no cotangent.
        linear: The operands in which it is linear.
        avals: The types of the results.
        through: How many of the first linear operands only pass through, each to the result at its own position.
        watching: Is run in place of `fun`, and needn't be linear: it may check the values. Only `fun` is ever
            differentiated or transposed.
    """
    params = {"fun": fun, "transposed": transposed, "count": len(fixed), "avals": tuple(avals), "through": through}
    return _paired.bind(*fixed, *linear, **params, watching=watching or fun)


def zeros(aval: Any) -> Any:
    return ad.instantiate_zeros(ad.Zero(aval))


def _transpose(cts: Sequence[Any], *args: Any, transposed: _FlatFunction, count: int, **_: Any) -> list[Any]:
    results = transposed(*args[:count], *(None if type(ct) is ad.Zero else ct for ct in cts))
    return [None] * count + [ct if ad.is_undefined_primal(x) else None for x, ct in zip(args[count:], results)]


def _without_unused(used: Sequence[bool], eqn: core.JaxprEqn) -> tuple[list[bool], core.JaxprEqn | None]:
    """Dead code elimination: gives which operands are still needed, and the equation that takes just those."""
    if not any(used):
        return [False] * len(eqn.invars), None
    whole, count = eqn.params, eqn.params["count"]
    unused = {i for i in range(whole["through"]) if not used[i]}
    needed = [i - count not in unused for i in range(len(eqn.invars))]
    if not unused:
        return needed, eqn
    linear_avals = [var.aval for var in eqn.invars[count:]]
    operands = [i for i in range(len(linear_avals)) if i not in unused]
    results = [i for i in range(len(used)) if i not in unused]

    def forward(fun: _FlatFunction, *args: Any) -> list[Any]:
        blank = [zeros(aval) if i in unused else None for i, aval in enumerate(linear_avals)]
        outs = fun(*args[:count], *substituted(blank, operands, args[count:]))
        return [outs[i] for i in results]

    def transposed(*args: Any) -> list[Any]:
        cts = whole["transposed"](*args[:count], *substituted([None] * len(used), results, args[count:]))
        return [cts[i] for i in operands]

    avals, through = tuple(whole["avals"][i] for i in results), whole["through"] - len(unused)
    forwards = {name: functools.partial(forward, whole[name]) for name in ("fun", "watching")}
    return needed, eqn.replace(
        invars=[var for var, is_needed in zip(eqn.invars, needed) if is_needed],
        outvars=[eqn.outvars[i] for i in results],
        params={"transposed": transposed, "count": count, "avals": avals, "through": through, **forwards},
    )


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, fun: _FlatFunction, **params: Any) -> Any:
    # What only passes through doesn't depend on the fixed operands. Any other linear function may.
    relevant = tangents[params["count"] :] if params["through"] else tangents
    if all(type(t) is ad.Zero for t in relevant):
        outs = _paired.bind(*primals, fun=fun, **params)
        return outs, [ad.Zero(jax.typeof(out).to_tangent_aval()) for out in outs]
    return jax.jvp(lambda *args: list(fun(*args)), list(primals), [ad.instantiate_zeros(t) for t in tangents])


def _batch(
    axis: Any,
    args: Any,
    dims: Any,
    *,
    fun: _FlatFunction,
    transposed: _FlatFunction,
    watching: _FlatFunction,
    count: int,
    avals: Any,
    through: int,
) -> Any:
    if all(dim is None for dim in dims):
        return paired(fun, transposed, args[:count], args[count:], avals, through, watching), [None] * len(avals)
    linear = [batching.bdim_at_front(x, dim, axis.size) for x, dim in zip(args[count:], dims[count:])]

    def mapped(f: _FlatFunction, extra: int) -> _FlatFunction:
        return jax.vmap(f, (*dims[:count], *[0] * extra), axis_name=axis.name, axis_size=axis.size)

    fun, watching = mapped(fun, len(linear)), mapped(watching, len(linear))
    transposed = mapped(transposed, len(avals))
    avals = [unmapped_aval(axis.size, 0, aval) for aval in avals]
    return paired(fun, transposed, args[:count], linear, avals, through, watching), [0] * len(avals)


def _jet(primals: Sequence[Any], series: Sequence[Any], *, fun: _FlatFunction, **_: Any) -> Any:
    return jet.jet(lambda *args: list(fun(*args)), primals, series, factorial_scaled=False)


def _lower(ctx: Any, *args: Any, watching: _FlatFunction, **_: Any) -> Any:
    return mlir.lower_fun(watching, multiple_results=True)(ctx, *args)


_paired.def_impl(lambda *args, watching, **_: watching(*args))
_paired.def_abstract_eval(lambda *args, avals, **_: avals)
mlir.register_lowering(_paired, _lower, cacheable=False)
ad.primitive_transposes[_paired] = _transpose
ad.primitive_jvps[_paired] = _jvp
batching.fancy_primitive_batchers[_paired] = _batch
jet.jet_rules[_paired] = _jet
register_unreduced_rule(_paired, lambda *args, fun, **_: fun(*args))
register_dce_rule(_paired, _without_unused)
