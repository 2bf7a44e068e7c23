"""`checked` under forward mode (`jax.jvp`): the subject to diagnose when a tangent isn't finite."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._calls.call import TracedCall
from .._calls.layout import ResultLayout
from .._calls.subject import Subject
from .._jax.equations import jaxpr_and_consts
from .._jax.tracebacks import call_with_own_lines
from .._jaxpr.finiteness import FINITE
from .._jaxpr.flat import substituted
from .._jaxpr.interpreter import evaluate


def without_aux(layout: ResultLayout, outputs: Sequence[int]) -> list[int]:
    """If a result is a pair, only the outputs in its first half, since the second is probably an `aux`.

    Outside `jit`, JAX computes the tangent of an `aux` before it drops it, and a NaN in that is no fault.
    """
    firsts = {path[:3] for path in layout.paths}
    if firsts != {"[0]", "[1]"}:
        return list(outputs)
    return [i for i in outputs if layout.paths[i].startswith("[0]")]


def tangent_name(layout: ResultLayout, output: int) -> str:
    return f"the tangent of {layout.name(output)}"


def tangents_subject(traced: TracedCall, moving: Sequence[int], outputs: Sequence[int]) -> Subject:
    """A subject whose outputs are the call's, followed by the tangents of those at `outputs`.

    The inputs at `moving` get a tangent of 1. Any other would do as well: an infinite slope gives an infinity or a NaN,
    whatever it is multiplied by.
    """
    count = len(traced.jaxpr.outvars)

    def differentiated(plain: TracedCall) -> TracedCall:
        positions = [i + plain.closed - traced.closed for i in moving]

        @jax.jit  # a jitted call holds its own constants, so the new jaxpr has the same inputs as the old
        def with_tangents(*values: Any) -> list[Any]:
            def chosen(*primals: Any) -> tuple[list[Any], list[Any]]:
                outs = evaluate(plain.jaxpr, substituted(values, positions, primals))
                return [outs[i] for i in outputs], outs[:count]

            primals = [values[i] for i in positions]
            _, tangents, outs = jax.jvp(chosen, primals, [jnp.ones_like(x) for x in primals], has_aux=True)
            return [*outs, *tangents]

        jaxpr, _ = jaxpr_and_consts(
            jax.make_jaxpr(lambda *values: call_with_own_lines(with_tangents, *values))(*plain.values)
        )
        return dataclasses.replace(plain, jaxpr=jaxpr)

    again = traced.again
    whole = dataclasses.replace(
        differentiated(traced), again=again and (lambda _, adopt: differentiated(again(traced, adopt)))
    )
    names = {count + k: tangent_name(traced.layout, i) for k, i in enumerate(outputs)}
    return Subject(whole, dict.fromkeys(names, FINITE), output_names=names)
