"""Where XLA makes a difference: the pass or option that does it, and the line that it rewrites."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._jax.arrays import is_floating
from ..._jax.xla_passes import NO_EXCESS_PRECISION, optimizing_passes, without_passes
from ..._jaxpr.interpreter import Choose, Interpreter
from ..._jaxpr.sites import Site, bodies
from ..._report.evidence.itself import WaysDisagree
from .baseline import Baseline
from .jitted import Jitted, Results
from .search import fewest, guilty_lines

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
    if passes := fewest(optimizing_passes(jitted.lowered), lambda some: agrees_with(without_passes(some))):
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
    """`blame_compiler` for two programs that were both compiled. It changes the one that is further from the truth."""
    (jitted, _), (_, target) = (first, second) if found.mismatch.accurate == 1 else (second, first)
    return blame_compiler(found, jitted, lambda results: baseline.agree_again(target, results, found.mismatch))


def _computes_floats(site: Site) -> bool:
    return not bodies(site.eqn) and any(is_floating(var.aval) for var in site.eqn.outvars)


def _hidden(x: Any, zero: jax.Array) -> Any:
    """The same bits, in such a way that the compiler can't merge what made them with what uses them.

    `lax.optimization_barrier` isn't enough: XLA removes it before LLVM joins a product and a sum into one instruction.
    An exclusive or with a zero that is known only at run time stays to the end.
    """
    if not is_floating(jax.typeof(x)) or (width := jnp.finfo(x.dtype).bits) < 8:
        return x
    bits = lax.bitcast_convert_type(x, f"uint{width}")
    return lax.bitcast_convert_type(bits ^ zero.astype(bits.dtype), x.dtype)
