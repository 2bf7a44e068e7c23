"""Compares the copies of a state that several devices hold, without bringing them to the host.

Each device adds up the entries of its copy into a few sums, its *sketch*. The distance between two sketches is about
that between the copies. JAX itself only ever shows the first copy of an array that is declared replicated.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._jax.arrays import is_inexact

SUMS = 61  # a prime, so that one sum doesn't get a whole row or column, whose gradient may add up to 0
SAMPLED = 16_384  # about this many entries of a large leaf are read, so that this costs less than a snapshot
LARGEST = 1e15  # larger entries, such as a mask's, are left out, since the sum of their squares could overflow
MIN_GAP = 1e-4  # relative; devices that add in a varying order may differ in their last bits


class _ComparedLeaf(NamedTuple):
    """`copies` has, for each part of the leaf, the rows of the sketches of the devices that should hold the same."""

    position: int
    copies: list[list[int]]
    tolerance: float


class ReplicaSketches(NamedTuple):
    """The sketches of a state. They are computed in the background, as a step is.

    Attributes:
        is_stacked: Whether each leaf has one row for each device, as under `pmap`. The rows are then compared, though
            nothing declares them to be equal.
        parts: For each set of devices, its leaves, and an array of the shape (devices, leaves, `SUMS` + 1).
    """

    is_stacked: bool
    parts: list[tuple[list[_ComparedLeaf], Any]]

    @property
    def may_differ(self) -> bool:
        """Whether copies differ, or that can't be told without waiting for a device."""
        return not all(on_devices.is_ready() for _, on_devices in self.parts) or bool(self.gaps())

    def gaps(self) -> dict[int, float]:
        """For each leaf whose copies differ by more than rounding, about how far, relative to its norm."""
        gaps = {}
        for leaves, on_devices in self.parts:
            with jax.transfer_guard_device_to_host("allow"):
                sketches = np.asarray(on_devices, float)
            for k, leaf in enumerate(leaves):
                if (gap := max(_gap(sketches[rows, k]) for rows in leaf.copies)) > leaf.tolerance:
                    gaps[leaf.position] = gap
        return dict(sorted(gaps.items()))


def _gap(sketches: np.ndarray) -> float:
    sums, norm = sketches[:, :-1], sketches[:, -1].max()
    return float(np.linalg.norm(sums - sums[0], axis=1).max() / norm) if 0 < norm < np.inf else 0.0


def sketch_replicas(state: Sequence[Any]) -> ReplicaSketches | None:
    """Start sketching the floating-point leaves that have copies. None if there are none.

    If a leaf spans processes, all of them must call this after the same step.
    """
    spread = {i: leaf for i, leaf in enumerate(state) if _is_on_several_devices(leaf)}
    is_stacked = all(map(_has_a_row_on_each_device, spread.values()))
    by_devices: dict[tuple[Any, ...], list[_ComparedLeaf]] = defaultdict(list)
    for i, leaf in spread.items():
        devices, copies = _layout(leaf.sharding, leaf.shape)
        if is_stacked or len(copies) < len(devices):
            tolerance = max(MIN_GAP, float(jnp.finfo(leaf.dtype).eps))
            by_devices[devices].append(
                _ComparedLeaf(i, [list(range(len(devices)))] if is_stacked else copies, tolerance)
            )
    parts = [
        (leaves, _sketches(devices, [state[leaf.position] for leaf in leaves]))
        for devices, leaves in by_devices.items()
    ]
    return ReplicaSketches(is_stacked, parts) if parts else None


def _is_on_several_devices(leaf: Any) -> bool:
    """False too for a leaf that is kept in host memory, or is unreduced and so has other numbers on each device."""
    if not isinstance(leaf, jax.Array) or len(leaf.sharding.device_set) == 1 or not is_inexact(leaf) or not leaf.size:
        return False
    sharding = leaf.sharding
    is_unreduced = isinstance(sharding, jax.NamedSharding) and sharding.spec.unreduced
    return bool(sharding.addressable_devices) and sharding.memory_kind in (None, "device") and not is_unreduced


def _has_a_row_on_each_device(leaf: jax.Array) -> bool:
    count = len(leaf.sharding.device_set)
    return leaf.shape[:1] == (count,) and leaf.addressable_data(0).size * count == leaf.size


@functools.lru_cache(maxsize=1024)
def _layout(sharding: jax.sharding.Sharding, shape: tuple[int, ...]) -> tuple[tuple[Any, ...], list[list[int]]]:
    """An array's devices, in the same order in every process, and the positions of those that hold each part of it."""
    indices = sharding.devices_indices_map(shape)
    devices, holders = tuple(sorted(indices, key=lambda device: device.id)), defaultdict(list)
    for row, device in enumerate(devices):
        holders[repr(indices[device])].append(row)
    return devices, list(holders.values())


def _sketches(devices: tuple[Any, ...], leaves: Sequence[jax.Array]) -> jax.Array:
    mesh, program = _sketching_program(devices, leaves[0].is_fully_addressable)
    # Calling each leaf's shards one replicated array copies nothing, and lets one program take any sharding.
    replicated, views = jax.NamedSharding(mesh, jax.P()), []
    for leaf in leaves:
        shards = [shard.data for shard in leaf.addressable_shards]
        views.append(jax.make_array_from_single_device_arrays(shards[0].shape, replicated, shards))
    with jax.set_mesh(mesh):
        return program(views)


@functools.cache
def _sketching_program(devices: tuple[Any, ...], is_local: bool) -> tuple[jax.sharding.Mesh, Callable[..., jax.Array]]:
    """With several processes it gathers the sketches too, so that reading them later needs no other process."""
    mesh = jax.sharding.Mesh(np.array(devices), "devices")
    on_each_device = lambda shards: jnp.stack([_sketch(shard) for shard in shards])[None]
    mapped = jax.shard_map(on_each_device, mesh=mesh, in_specs=jax.P(), out_specs=jax.P("devices"), check_vma=False)
    return mesh, jax.jit(mapped, out_shardings=jax.NamedSharding(mesh, jax.P("devices") if is_local else jax.P()))


def _sketch(shard: jax.Array) -> jax.Array:
    """`SUMS` sums, each of every `SUMS`th entry, and then the norm."""
    sample = jnp.ravel(shard)[:: shard.size // SAMPLED | 1]  # an odd stride reaches all columns of most arrays
    entries = (sample.real + sample.imag).astype(jnp.float32)
    entries = jnp.where(jnp.abs(entries) < LARGEST, entries, 0)
    rows = jnp.pad(entries, (0, -entries.size % SUMS)).reshape(-1, SUMS)
    return jnp.append(rows.sum(axis=0), jnp.sqrt(jnp.sum(entries**2)))
