"""Where an equation is, in the user's terms."""

import dataclasses
from typing import Any

from .._jaxpr.identify.libraries import library_frames
from .._jaxpr.rewrite.local import SHARD_SCOPE
from .._jaxpr.sites import Site
from .._report.evidence import Place


def place_of(site: Site, **position: Any) -> Place:
    """The place of an equation. `position` has further fields of `Place`, such as the iterations."""
    place = Place(site.operation, tuple(site.frames), library_frames=tuple(library_frames(site)))
    return dataclasses.replace(place, **position)


def vmap_levels(site: Site) -> list[str | None]:
    """The vmaps around a site, outermost first: a mesh axis for one that stands for a `shard_map`, else None."""
    # Those inside JAX's own functions, such as jnp.linalg.solve, mean nothing to the user.
    outermost_of_jax = next((outer for outer in reversed(site.lineage) if outer.jax_function), site)
    levels: list[str | None] = []
    mesh_axis = None
    for name in outermost_of_jax.transforms:
        if name.startswith(SHARD_SCOPE):
            mesh_axis = name.removeprefix(SHARD_SCOPE)
        elif name == "vmap(":
            levels.append(mesh_axis)
            mesh_axis = None
    return levels
