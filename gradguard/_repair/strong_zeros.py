"""Strong zeros: in a derivative's products and quotients, 0 times inf or NaN is 0.

In `where(x > 0, sqrt(x), 0)` at -1, the cotangent of `sqrt` is 0 and its slope is NaN. JAX multiplies them and gets
NaN, and a strong zero gives 0. Only products that carry a tangent or a cotangent are changed, and in those only the
entries that would have been NaN.
"""

from collections.abc import Callable

from jax.extend import core

from .. import _ops
from .._float64.primitive import run_in_float64
from .._float64.widen import FLOAT64_CALL
from .._jax.arrays import is_inexact
from .._jaxpr.interpreter import Interpreter, Rule
from .._jaxpr.rewrite.side_effects import quiet_rule
from .._jaxpr.sites import Site


def strong_zeros(jaxpr: core.Jaxpr, applies_to: Callable[[Site], bool] = lambda site: site.transposed) -> Interpreter:
    """A program that holds a derivative, with strong zeros at some sites: by default, those of the backward pass."""
    return Interpreter(jaxpr, lambda site: strong_zero_rule(site) if applies_to(site) else quiet_rule(site))


def strong_zero_rule(site: Site) -> Rule | None:
    """The rule that gives an operation strong zeros, or else takes out its side effects, if it needs either."""
    if site.name == FLOAT64_CALL:
        return _in_float64(strong_zeros(site.eqn.params["jaxpr"]))
    replacement = _ops.of_primitive(site.name).strong_zero
    if replacement and all(is_inexact(var.aval) for var in site.eqn.invars):
        return _ops.as_rule(replacement)
    return quiet_rule(site)


def repair_rule(site: Site) -> Rule | None:
    """The safe version of a primitive such as `eigh`, to put in before a program is differentiated.

    At its singular points such a primitive's slope is undefined, and not infinite. No zero can cancel that.
    """
    if site.name == FLOAT64_CALL:
        return _in_float64(Interpreter(site.eqn.params["jaxpr"], repair_rule, sealed=True))
    replacement = _ops.of_primitive(site.name).repair
    return _ops.as_rule(replacement) if replacement else None


def _in_float64(changed: Interpreter) -> Rule | None:
    """An interpreter doesn't enter a call of `gg.in_float64`. This rule makes the same call with a changed body."""
    if not changed.sites:
        return None
    return lambda interpreter, site, operands: run_in_float64(changed, *operands)
