"""Measuring one number at some equations of a program, each time that they run, and keeping the largest."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from ..._jaxpr.compile.executables import shared_jit
from ..._jaxpr.observe import Observed, Observer, Visit
from ..._jaxpr.sites import Path, Site


def largest_at(
    sites: Iterable[Site], measure: Callable[[Visit], jax.Array], jaxpr: core.Jaxpr, values: Sequence[Any]
) -> dict[Path, jax.Array]:
    """Run a jaxpr on `values`, and return the largest `measure` of each site by its path. It is 0 if none is above."""
    paths = {site.path for site in sites}

    class KeepLargest(Observer[jax.Array]):
        def watches(self, site: Site) -> bool:
            return site.path in paths

        def start(self, site: Site) -> jax.Array:
            return jnp.zeros((), float)

        def note(self, record: jax.Array, visit: Visit) -> jax.Array:
            return jnp.maximum(record, measure(visit).astype(float))

    return shared_jit(Observed(jaxpr, KeepLargest()).records)(*values)
