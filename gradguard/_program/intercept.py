"""Hooks on the derivatives of a function, in both modes, that leave the function to JAX's own rules.

`custom_vjp` would refuse forward mode. Instead the inputs go through one identity and the outputs through another.
The first also makes a "mailbox" that the second takes in. When the tangent program is transposed the mailbox flows
the other way, and so carries the outputs' cotangents to where the inputs' cotangents arrive.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from .graph import is_inexact


class Hooks:
    """What to do with a function's values and derivatives. `moving` lists the inputs that are differentiated.

    The methods are traced like any JAX code. Derivatives are given for floating-point outputs only.
    """

    def outputs(self, inputs: list[Any], outs: list[Any], moving: list[int]) -> tuple[list[Any], Any]:
        """Gives the outputs, and a boolean that is handed to `cotangents`."""
        return outs, jnp.zeros((), bool)

    def tangents(self, inputs: list[Any], moving: list[int], given: list[Any], found: list[Any]) -> list[Any]:
        """Forward mode: from the inputs' tangents and those found for the outputs, the ones to go on with."""
        return found

    def cotangents(self, inputs: list[Any], moving: list[int], given: list[Any], found: list[Any], flag: Any) -> Any:
        """Reverse mode: from the outputs' cotangents and those found for the inputs, the ones to go on with."""
        return found


def _zeros(aval: Any) -> Any:
    return ad.instantiate_zeros(ad.Zero(aval))


def _largest(arrays: Sequence[Any], dtype: Any) -> Any:
    entries = jnp.concatenate([jnp.zeros(1, dtype), *(jnp.ravel(x).real.astype(dtype) for x in arrays)])
    return entries[jnp.argmax(jnp.abs(entries))]


def _primitive(name: str) -> core.Primitive:
    """A primitive that computes `fun`, which must give one result for each of `shapes`."""
    primitive = core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(lambda *args, fun, **_: fun(*args))
    primitive.def_abstract_eval(lambda *args, avals, **_: avals)
    lowering = lambda ctx, *args, fun, **_: mlir.lower_fun(fun, multiple_results=True)(ctx, *args)
    mlir.register_lowering(primitive, lowering, cacheable=False)
    return primitive


# `fun(*fixed, *linear)` is linear in its later operands, and `transposed(*fixed, *cotangents)` stands as its transpose.
_linear = _primitive("paired_linear")


def _paired(fun: Any, transposed: Any, fixed: Sequence[Any], linear: Sequence[Any], avals: Sequence[Any]) -> list[Any]:
    return _linear.bind(*fixed, *linear, fun=fun, transposed=transposed, count=len(fixed), avals=tuple(avals))


def _transpose(cts: Sequence[Any], *args: Any, transposed: Any, count: int, **_: Any) -> list[Any]:
    results = transposed(*args[:count], *map(ad.instantiate_zeros, cts))
    return [None] * count + [ct if ad.is_undefined_primal(x) else None for x, ct in zip(args[count:], results)]


def _linear_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, fun: Any, **params: Any) -> Any:
    if all(type(t) is ad.Zero for t in tangents[params["count"] :]):
        outs = _linear.bind(*primals, fun=fun, **params)
        return outs, [ad.Zero(jax.typeof(out).to_tangent_aval()) for out in outs]
    return jax.jvp(lambda *args: list(fun(*args)), list(primals), [ad.instantiate_zeros(t) for t in tangents])


def _linear_batch(axis: Any, args: Any, dims: Any, *, fun: Any, transposed: Any, count: int, avals: Any) -> Any:
    if all(d is None for d in dims):
        return _paired(fun, transposed, args[:count], args[count:], avals), [None] * len(avals)
    linear = [batching.bdim_at_front(x, d, axis.size) for x, d in zip(args[count:], dims[count:])]

    def mapped(f: Any, extra: int) -> Any:
        return jax.vmap(f, (*dims[:count], *[0] * extra), axis_name=axis.name, axis_size=axis.size)

    fun = mapped(fun, len(linear))
    outs = [core.unmapped_aval(axis.size, 0, aval) for aval in avals]
    return _paired(fun, mapped(transposed, len(avals)), args[:count], linear, outs), [0] * len(avals)


ad.primitive_transposes[_linear] = _transpose
ad.primitive_jvps[_linear] = _linear_jvp
batching.fancy_primitive_batchers[_linear] = _linear_batch


def intercept(fun: Any, inputs: Sequence[Any], out_avals: Sequence[Any] | None, hooks: Hooks) -> list[Any]:
    """`fun(*inputs)`, for a flat function with results of types `out_avals`, with `hooks` called along the way.

    If the types aren't known, one number stands for all of the outputs' cotangents: their largest entry.
    """
    count = len(inputs)
    scalar = jax.core.ShapedArray((), jnp.result_type(float))
    mail = [scalar] if out_avals is None else [aval.to_tangent_aval() for aval in out_avals if is_inexact(aval)]
    typed = mail[0] if mail else scalar
    mail.append(typed.update(shape=(), dtype=scalar.dtype, sharding=typed.sharding.update(spec=jax.P())))

    def is_moving(tangent: Any) -> bool:
        return not isinstance(tangent, jax.custom_derivatives.SymbolicZero)

    def dense(tangents: Sequence[Any]) -> list[Any]:
        return [t if is_moving(t) else _zeros(t.aval) for t in tangents]

    @jax.custom_jvp
    def enter(*values: Any) -> Any:
        return list(values), [_zeros(aval) for aval in mail]

    def enter_jvp(values: Any, tangents: Any) -> Any:
        moving = [i for i, t in enumerate(tangents) if is_moving(t) and is_inexact(jax.typeof(values[i]))]

        def forward(*args: Any) -> list[Any]:
            return [*args[count:], *map(_zeros, mail)]

        def backward(*args: Any) -> list[Any]:
            found, (*given, flag) = args[count : count + len(moving)], args[count + len(moving) :]
            return hooks.cotangents(list(args[:count]), moving, given, list(found), flag > 0)

        linear = [tangents[i] for i in moving]
        outs = _paired(forward, backward, values, linear, [*map(jax.typeof, linear), *mail])
        passed = dict(zip(moving, outs))
        return enter(*values), ([passed.get(i, t) for i, t in enumerate(tangents)], outs[len(moving) :])

    @jax.custom_jvp
    def leave(values: Any, outs: Any, box: Any) -> Any:
        return hooks.outputs(values, outs, [])[0]

    def leave_jvp(primals: Any, tangents: Any) -> Any:
        (values, outs, _), (d_values, d_outs, d_box) = primals, tangents
        moving = [i for i, t in enumerate(d_values) if is_moving(t) and is_inexact(jax.typeof(values[i]))]
        outs, flag = hooks.outputs(values, outs, moving)
        floats = [i for i, out in enumerate(outs) if is_inexact(jax.typeof(out))]

        def forward(flag: Any, *args: Any) -> list[Any]:
            given, found = args[count : count + len(moving)], args[count + len(moving) :][: len(floats)]
            return hooks.tangents(list(args[:count]), moving, list(given), list(found))

        def backward(flag: Any, *args: Any) -> list[Any]:
            cts = args[count:]
            letters = cts if out_avals is not None else [_largest(cts, scalar.dtype)]
            return [*[None] * len(moving), *cts, *letters, _zeros(mail[-1]) + flag.astype(scalar.dtype)]

        linear = [*(d_values[i] for i in moving), *dense([d_outs[i] for i in floats]), *dense(d_box)]
        avals = [jax.typeof(outs[i]).to_tangent_aval() for i in floats]
        passed = dict(zip(floats, _paired(forward, backward, [flag, *values], linear, avals)))
        return outs, [passed.get(i, t) for i, t in enumerate(d_outs)]

    enter.defjvp(enter_jvp, symbolic_zeros=True)
    leave.defjvp(leave_jvp, symbolic_zeros=True)
    values, box = enter(*inputs)
    return leave(values, list(fun(*values)), box)
