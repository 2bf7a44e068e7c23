"""Where XLA makes a difference: the pass or option that does it, and the line that it rewrites."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._jax.arrays import is_floating
from ..._jax.xla_passes import ANY_PROGRAM_CAN_SKIP_PASSES, NO_EXCESS_PRECISION, optimizing_passes, without_passes
from ..._jaxpr.interpreter import Choose, Interpreter
from ..._jaxpr.sites import CUSTOM, ELEMENTWISE, Site, all_sites, bodies
from ..._report.evidence.itself import WaysDisagree
from .baseline import Baseline
from .jitted import Jitted, Results
from .search import fewest, guilty_lines

_PLAIN = ELEMENTWISE | CUSTOM | {"jit", "broadcast_in_dim", "dot_general", "reduce_sum", "reshape", "transpose"}

Agrees = Callable[[Results], bool]  # whether a run has lost its difference from the other way of running


def blame_compiler(found: WaysDisagree, jitted: Jitted, agrees: Agrees) -> Iterator[WaysDisagree]:
    """Yields the evidence again whenever more is known. It yields nothing if no change to `jitted` helps."""

    def agrees_with(options: dict[str, Any]) -> bool:
        try:
            return agrees(jitted.run(options))
        except jax.errors.JaxRuntimeError:  # a later pass or the backend may rely on one that is disabled
            return False

    if agrees_with(NO_EXCESS_PRECISION):
        yield (found := dataclasses.replace(found, excess_precision=True))
    candidates = optimizing_passes(jitted.lowered) if _can_skip_passes(jitted) else []
    if passes := fewest(candidates, lambda some: agrees_with(without_passes(some))):
        yield (found := dataclasses.replace(found, passes=passes))

    zero: list[Any] = []  # the tracer of one more argument, while the changed program is traced

    def hide(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
        return [_hidden(x, zero[0]) for x in interpreter.default(site, args)]

    def removes(choose: Choose) -> bool:
        def changed(unknown_zero: Any, *arguments: Any) -> list[Any]:
            zero[:] = [unknown_zero]
            return jitted.function(choose)(*arguments)

        return agrees(Jitted(changed, [np.uint8(0), *jitted.arguments], jitted.mesh).run())

    if lines := guilty_lines(jitted.jaxpr, _computes_floats, hide, removes):
        yield dataclasses.replace(found, lines=lines)


def blame_either(
    found: WaysDisagree, baseline: Baseline, first: tuple[Jitted, Results], second: tuple[Jitted, Results]
) -> Iterator[WaysDisagree]:
    """`blame_compiler` for two programs that were both compiled. XLA may have rewritten either of them."""

    def against(target: Results) -> Agrees:
        return lambda results: baseline.agree_again(target, results, found.mismatch)

    blamed = None
    for (jitted, _), (_, target) in (second, first), (first, second):
        for blamed in blame_compiler(found, jitted, against(target)):
            yield blamed
        if blamed:
            return


def _can_skip_passes(jitted: Jitted) -> bool:
    """Whether the backend is known to compile a program that has not been simplified. Old ones do if it is plain."""
    return ANY_PROGRAM_CAN_SKIP_PASSES or all(site.name in _PLAIN for site in all_sites(jitted.jaxpr))


def _computes_floats(site: Site) -> bool:
    return not bodies(site.eqn) and any(is_floating(var.aval) for var in site.eqn.outvars)


def _hidden(x: Any, zero: jax.Array) -> Any:
    """The same bits, in such a way that the compiler can't merge what made them with what uses them.

    `lax.optimization_barrier` isn't enough: older XLA removes it before it fuses a product with a sum.
    An exclusive or with a zero that is known only at run time stays to the end.
    """
    if not is_floating(jax.typeof(x)) or (width := jnp.finfo(x.dtype).bits) < 8:
        return x
    bits = lax.bitcast_convert_type(x, f"uint{width}")
    return lax.bitcast_convert_type(bits ^ zero.astype(bits.dtype), x.dtype)
