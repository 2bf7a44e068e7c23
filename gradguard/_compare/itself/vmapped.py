"""The check `vmap`: the user's arguments as one element of a batch, against a call with them alone.

The batch has two elements, and the other is changed a little, so that a rule which mixes them shows. The user's
arguments take each of the two places in turn. Only their results are judged, since only there is it known what rounding
explains. A loop would compute those with the plain function, so the baseline stands for the loop.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.extend import core

from ..._jax.arrays import is_inexact, is_key, wrap_key_data
from ..._jaxpr.flat import value_and_grads
from ..._jaxpr.interpreter import Choose, Interpreter, no_rule
from ..._jaxpr.sites import ELEMENTWISE, MOVES, Site, all_sites
from ..._replay.meshes import FlatFunction
from ..._report.evidence.itself import Mismatch, SelfCheck, WaysDisagree
from .baseline import Baseline, Conclusions, NotCompared, forward_function
from .compiler import blame_either
from .impure import traced_afresh
from .jitted import Jitted, Results
from .search import guilty_lines

# The other element's floats are about this much smaller in one run, and larger in the other in case of a maximum.
OTHER_CHANGE = 0.125

# A program, and a function that batches it with rules in place of some of its equations.
Batching = tuple[core.Jaxpr, Callable[[Choose], FlatFunction]]


def vmap_against_loop(baseline: Baseline) -> Conclusions:
    baseline.require_repeatable()
    if not baseline.arguments:
        raise NotCompared("it has no array argument to map over")
    traced_afresh(baseline)  # raises if its Python code needs the values

    agreements, refusal = [], None
    for batching in _batchings(baseline):
        try:
            runs, elements_differ = _runs(baseline, batching)
        except Exception as error:
            refusal = NotCompared.because_of("it can't be vmapped", error)
            continue
        for jitted, results in runs:
            verdict = baseline.judge(baseline.results, results)
            if isinstance(verdict, Mismatch):
                yield from _explain(baseline, batching, jitted, results, verdict)
                return
            agreements.append(dataclasses.replace(verdict, elements_were_equal=not elements_differ))
    if refusal:
        raise refusal
    yield max(agreements, key=lambda agreement: agreement.gap)


def _batchings(baseline: Baseline) -> Iterator[Batching]:
    """`vmap` of the gradient, as for per-example gradients, and then the gradient of `vmap`, as for a batch's loss."""
    yield baseline.jitted.jaxpr, lambda choose: jax.vmap(baseline.jitted.function(choose))

    def gradient_of_vmap(choose: Choose) -> FlatFunction:
        def summed(*batch: Any) -> list[Any]:
            outs = jax.vmap(forward_function(baseline.subject, choose))(*batch)
            return [jnp.sum(outs[0]), *outs]

        def results(*batch: Any) -> list[Any]:
            (_, *outs), grads = value_and_grads(summed, baseline.wrt)(*batch)
            return baseline.select(outs, grads)

        return results

    if baseline.wrt:
        yield baseline.subject.traced.jaxpr, gradient_of_vmap


def _of_one_element(batched: FlatFunction) -> FlatFunction:
    return lambda index, *batch: [lax.dynamic_index_in_dim(x, index, keepdims=False) for x in batched(*batch)]


def _other_element(x: Any, change: float) -> Any:
    """A value near enough to `x` for the function to take it, as far as that can be known."""
    if not change or not jnp.size(x):
        return x
    if is_key(x):
        return wrap_key_data(~jax.random.key_data(x), x.dtype)
    if not is_inexact(x):  # whether these are indices, sizes or offsets, the smallest is in range
        return jnp.full_like(x, jnp.min(x))
    # A normalisation would undo one factor for all entries. Equal entries get equal ones, so a matrix stays symmetric.
    uneven = jnp.nan_to_num(jnp.sin(100 * jnp.abs(x).astype(jnp.float32)))
    return x * (1 + change * (1 + uneven / 2)).astype(x.dtype)


@functools.partial(jax.jit, static_argnums=1)
def _both_orders(arguments: Sequence[Any], change: float) -> tuple[list[Any], list[Any], list[Any]]:
    """The two batches, and for each argument whether the other element differs from it."""
    first = [jnp.stack([x, _other_element(x, -change)]) for x in arguments]
    second = [jnp.stack([_other_element(x, change), x]) for x in arguments]
    return first, second, [jnp.any(batch[0] != batch[1]) for batch in first]


def _runs(baseline: Baseline, batching: Batching) -> tuple[list[tuple[Jitted, Results]], bool]:
    """The batched program with the user's arguments first and with them second, and whether the elements differ."""
    _, batched = batching

    def with_change(change: float) -> tuple[list[tuple[Jitted, Results]], bool]:
        with jax.set_mesh(baseline.mesh):
            *batches, differs = _both_orders(baseline.arguments, change)
        first = Jitted(_of_one_element(batched(no_rule)), [np.int32(0), *batches[0]], baseline.mesh)
        results = first.run()
        second = first.on([np.int32(1), *batches[1]])
        return [(first, results), (second, second.run())], any(differs)

    if any(map(_needs_the_given_values, all_sites(baseline.jitted.jaxpr))):
        return with_change(0.0)
    try:
        return with_change(OTHER_CHANGE)
    except jax.errors.JaxRuntimeError:  # a callback refuses the other values
        return with_change(0.0)


def _needs_the_given_values(site: Site) -> bool:
    """On others, a `while` might never end, and an assertion such as `eqx.error_if` might log a traceback."""
    is_assertion = site.name == "pure_callback" and any(outer.name == "cond" for outer in site.lineage)
    return site.name == "while" or is_assertion


def _explain(
    baseline: Baseline, batching: Batching, jitted: Jitted, results: Results, mismatch: Mismatch
) -> Iterator[WaysDisagree]:
    jaxpr, batched = batching
    yield (found := WaysDisagree(SelfCheck.VMAP, mismatch))
    if baseline.is_same_formula(jitted):
        yield (found := dataclasses.replace(found, is_rounding=True))
        yield from blame_either(found, baseline, (baseline.jitted, baseline.results), (jitted, results))
        return

    def removes(choose: Choose) -> bool:
        changed = Jitted(_of_one_element(batched(choose)), jitted.arguments, jitted.mesh)
        return baseline.agree_again(baseline.results, changed.run(), mismatch)

    lines = guilty_lines(jaxpr, _has_a_rule_of_its_own, _in_a_loop, removes)
    guilty = {(place.frames[0].file, place.frames[0].line) for place in lines}
    sites = [site for site in all_sites(jaxpr) if site.line in guilty]
    keys = [var.aval.dtype for site in sites for var in site.eqn.invars if is_key(var.aval)]  # pyright: ignore[reportAttributeAccessIssue]
    yield dataclasses.replace(found, lines=lines, has_rbg_keys=any("rbg" in str(dtype) for dtype in keys))


def _has_a_rule_of_its_own(site: Site) -> bool:
    """Whether batching does more to an equation than to give its operands one more axis."""
    return bool(site.eqn.invars and site.eqn.outvars) and site.name not in ELEMENTWISE | MOVES


def _in_a_loop(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
    """Under `vmap`, run an equation for one element after the other. JAX's `sequential_vmap` has no reverse mode."""

    def plain(*operands: Any) -> list[Any]:
        return interpreter.default(site, operands)

    def looped(size: int, is_batched: Sequence[bool], *operands: Any) -> tuple[list[Any], list[bool]]:
        def element(i: Any) -> list[Any]:
            return plain(*(x[i] if batched else x for x, batched in zip(operands, is_batched)))

        outs = lax.map(element, jnp.arange(size))
        return outs, [True] * len(outs)

    function = custom_vmap(plain)
    function.def_vmap(looped)
    return function(*args)
