"""Primitives whose code isn't in the jaxpr: JAX's own kernels, and the primitives of other libraries."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core
from jax.extend.core import primitives

from ..._jax.arrays import is_inexact, shape_and_dtype
from ..._jax.config import enable_x64
from ..._jax.equinox_errors import ERROR_IF_FUNCTIONS
from ..._jax.kernel_names import FOREIGN_CALL
from ..flat import lower
from ..sites import ELEMENTWISE, MOVES, Site, all_sites
from .functions import is_inside

# JAX's ordinary operations, which take every floating-point dtype.
ORDINARY = (ELEMENTWISE | MOVES).union(
    value.name
    for module in (primitives, lax, lax.linalg)
    for value in vars(module).values()
    if isinstance(value, core.Primitive)
)


def foreign_body(site: Site) -> tuple[core.Jaxpr, list[Any]] | None:
    """What another library's primitive computes, if it is written in JAX, as Lineax's solve is."""
    eqn = site.eqn
    if not is_foreign(site) or not any(is_inexact(var.aval) for var in eqn.invars):
        return None
    avals: list[Any] = [var.aval for var in eqn.invars]
    shapes = list(map(shape_and_dtype, avals))
    with enable_x64(any(aval.dtype in (np.float64, np.complex128) for aval in avals if is_inexact(aval))):
        try:
            body = lower(lambda *args: jax.tree.leaves(eqn.primitive.impl(*args, **eqn.params)), shapes)
        except Exception:  # it is their code that fails on tracers, so it is not written in JAX
            return None
    if any(inner.eqn.primitive is eqn.primitive for inner in all_sites(body[0])):
        return None  # it only compiles itself
    return body


def as_results_of(site: Site, outs: Sequence[Any]) -> list[Any]:
    """The outputs of a `foreign_body` in the site's dtypes. Traced without 64-bit types, it gives narrower integers."""
    avals: list[Any] = [var.aval for var in site.eqn.outvars]
    return [lax.convert_element_type(out, aval.dtype) for out, aval in zip(outs, avals)]


def is_foreign(site: Site) -> bool:
    """Whether a primitive is evaluated by a function of another library's."""
    module = getattr(site.eqn.primitive.impl, "__module__", None) or "jax"
    return module.partition(".")[0] not in ("jax", "functools")


def try_tracing(fun: Callable[..., Any], shapes: Sequence[jax.ShapeDtypeStruct]) -> jax.stages.Traced | None:
    """A call of one primitive, traced, or None if the primitive refuses such operands."""
    try:
        return jax.jit(fun).trace(*shapes)
    except Exception:  # a library's rule may refuse with any exception, and often does with an `assert`
        return None


def lowers_to_plain_operations(traced: jax.stages.Traced) -> bool | None:
    """Whether XLA gets to see all that a traced call computes. None if it can't be lowered on its own."""
    try:
        text = traced.lower().as_text()
    except Exception:  # as in `try_tracing`
        return None
    return not FOREIGN_CALL.search(text)


def only_raises(site: Site) -> bool:
    """Whether a site is part of Equinox's `error_if`, whose callback runs only to raise an error."""
    return is_inside(site, "equinox", *ERROR_IF_FUNCTIONS)
