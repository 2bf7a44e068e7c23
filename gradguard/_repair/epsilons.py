"""Whether a program may hold an epsilon, such as the constant in `angle + 1e-8`.

A formula with an epsilon has one slope very close to a point, and another further out. So has a function that really
changes on a tiny scale, and samples can't tell the two apart. With an epsilon the user means the slope further out,
and otherwise the closer one.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .._jax.arrays import is_inexact
from .._jaxpr.sites import all_sites, binders

LARGEST_EPSILON = 1e-4
_SCALING = frozenset({"mul", "div", "integer_pow"})


def may_have_epsilon(jaxpr: core.Jaxpr, inputs: Sequence[Any]) -> jax.Array:
    """Whether a tiny scalar, be it a literal or an input, is used for anything but scaling."""
    scalars: dict[Any, Any] = dict(zip(binders(jaxpr), inputs))
    candidates: list[Any] = []
    for site in all_sites(jaxpr):
        for var in site.eqn.invars:
            value = var.val if isinstance(var, core.Literal) else scalars.get(var)
            if value is None or not is_inexact(var.aval) or np.ndim(value) or site.name in _SCALING:
                continue
            if site.name == "convert_element_type":
                scalars[site.eqn.outvars[0]] = value
            else:
                candidates.append(value)
    # The result is an array, since an input may be a tracer.
    written = [np.abs(x) for x in candidates if not isinstance(x, jax.Array)]
    found = jnp.asarray(any(0 < size <= LARGEST_EPSILON for size in written))
    for x in {id(x): x for x in candidates if isinstance(x, jax.Array)}.values():
        found |= (x != 0) & (jnp.abs(x) <= LARGEST_EPSILON)
    return found
