"""Which shard of a sharded array holds a failing entry."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ..._jaxpr.observe import Observed, Observer, Visit
from ..._jaxpr.sites import Site
from ..._replay.replay import Replay
from .walk import ScopedHop

UNKNOWN_AXIS = "gradguard_devices"  # of a mesh that stands in for a step's own, where that isn't known


def shard_of(sharding: jax.sharding.Sharding | None, shape: Sequence[int], element: Sequence[int]) -> dict[str, int]:
    """The mesh coordinates of the shard that holds an entry. Axes along which it is replicated are left out."""
    if sharding is None or sharding.is_fully_replicated:
        return {}
    holders = []
    for device, slices in sharding.devices_indices_map(tuple(shape)).items():
        if all(i in range(*part.indices(size)) for i, part, size in zip(element, slices, shape)):
            holders.append(device.id)
    mesh = getattr(sharding, "mesh", None)
    if mesh is None:
        return {"device": holders[0]}
    if UNKNOWN_AXIS in mesh.axis_names:
        return {}

    coordinates = np.argwhere(np.isin(mesh.device_ids, holders))
    shard = {}
    for axis, name in enumerate(mesh.axis_names):
        if mesh.shape[name] > 1 and len(set(coordinates[:, axis])) == 1:
            shard[str(name)] = int(coordinates[0, axis])
    return shard


def input_sharding(replay: Replay, position: int) -> jax.sharding.Sharding | None:
    """How an input of the replay was sharded in the step."""
    recorded, i = replay.subject.shardings, position - len(replay.constants)
    if recorded is not None and 0 <= i < len(recorded):
        return recorded[i]
    return getattr(replay.values[position], "sharding", None)


class _AskForSharding(Observer[None]):
    """Makes XLA report, as it compiles the program, how it shards one value."""

    def __init__(self, failing: ScopedHop) -> None:
        self._path, self._result = failing.hop.site.path, failing.node.outs.index(failing.slot)
        self.shardings: list[jax.sharding.Sharding] = []

    def watches(self, site: Site) -> bool:
        return site.path == self._path

    def start(self, site: Site) -> None:
        return None

    def note(self, record: None, visit: Visit) -> None:
        jax.debug.inspect_array_sharding(visit.results[self._result], callback=self.shardings.append)


def shard_chosen_by_xla(replay: Replay, failing: ScopedHop) -> dict[str, int]:
    """The shard on which XLA computes an intermediate entry. The program is compiled to find out, but not run."""
    shardings: list[Any] = []
    for position in range(len(replay.graph.inputs)):
        sharding = input_sharding(replay, position)
        is_on_mesh = isinstance(sharding, jax.NamedSharding) and len(sharding.device_set) > 1
        shardings.append(sharding if is_on_mesh else None)
    if all(sharding is None or sharding.is_fully_replicated for sharding in shardings):
        return {}

    shapes = [shape.update(sharding=sharding) for shape, sharding in zip(replay.input_shapes, shardings)]
    observer = _AskForSharding(failing)
    program = Observed(replay.jaxpr, observer)
    jax.jit(lambda *values: program(*values)[0]).lower(*shapes).compile()
    if not observer.shardings:
        return {}
    return shard_of(observer.shardings[0], failing.shape, failing.hop.element)
