"""Where an equation is, in the user's terms: its line, and the vmaps around it."""

import dataclasses
from typing import Any

from .._jaxpr.graph import Graph, Node
from .._jaxpr.identify.functions import library_calls
from .._jaxpr.identify.libraries import library_frames
from .._jaxpr.rewrite.one_device import SHARD_SCOPE
from .._jaxpr.sites import Site
from .._report.evidence.place import Place
from .._source.files import only_dispatches


def place_of(site: Site, **position: Any) -> Place:
    """The `Place` of an equation. `position` sets further fields of it, such as `iterations`."""
    place = Place(operation_name(site) or site.name, tuple(site.frames), library_frames=tuple(library_frames(site)))
    return dataclasses.replace(place, **position)


def operation_name(site: Site) -> str | None:
    """The user's call as it is spelled or, if its source can't be read, the name of the function that it calls."""
    if site.written_as or not site.frames:
        return site.written_as
    names = (function.name for function in library_calls(site) if not only_dispatches(function.file))
    return next(filter(str.isidentifier, names), None)


def node_at(graph: Graph, site: Site) -> Node:
    """The node of a graph for a site, which may come from another graph of the same program."""
    return next(node for node in graph.nodes if node.site.path == site.path and not node.link)


def vmap_levels(site: Site) -> list[str | None]:
    """The vmaps around a site, outermost first.

    A replay turns each axis of a `shard_map` into a vmap. Such a one is given as the name of its mesh axis, and a real
    `vmap` as None.
    """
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
