"""Blame for an index that is out of bounds.

`table[i]` with `i` past the end reads the last entry. Its backward pass adds the cotangent to entry `i`, and JAX drops
a write that is out of bounds. So the last entry counts in the loss, and gets no gradient for it.

A read is blamed only if clipping its index, which changes no value, gives the gradient its true slope.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._delivery.deadline import check_deadline
from ..._jaxpr.compile.executables import shared_jit
from ..._jaxpr.flat import value_and_grads
from ..._jaxpr.interpreter import Interpreter, Rule
from ..._jaxpr.observe import Observed, Observer, Visit, loop_depth
from ..._jaxpr.rewrite.side_effects import quiet_rule
from ..._jaxpr.sites import Path, Site
from ..._replay.bounded import BoundedFunction
from ..._report.evidence.wrong import DroppedIndex, Slopes
from ..places import place_of
from ..two_points.decisions import Decisions
from ..two_points.held import causes_of_change
from .entries import LeafEntry

_LEAST_SHARE = 0.25  # of the gap, which clipping must close. A second fault may account for the rest.


def _axes(site: Site) -> tuple[list[int], list[int]]:
    """For each column of a gather's indices: the size of its axis, and the last index that is in bounds."""
    operand: Any = site.eqn.invars[0].aval
    axes, slice_sizes = site.eqn.params["dimension_numbers"].start_index_map, site.eqn.params["slice_sizes"]
    return [operand.shape[axis] for axis in axes], [operand.shape[axis] - slice_sizes[axis] for axis in axes]


def _clipped(site: Site, indices: jax.Array) -> jax.Array:
    last = np.minimum(_axes(site)[1], np.iinfo(indices.dtype).max).astype(indices.dtype)
    return jnp.clip(indices, 0, np.broadcast_to(last, indices.shape[-1:]).reshape((1,) * (indices.ndim - 1) + (-1,)))


class _BadIndex(NamedTuple):
    """The first index of a gather that was out of bounds, if one was `seen`. `column` says on which axis."""

    seen: jax.Array
    value: jax.Array
    column: jax.Array
    iterations: jax.Array


class _FindBadIndices(Observer[_BadIndex]):
    def __init__(self, paths: set[Path]) -> None:
        self._paths = paths

    def watches(self, site: Site) -> bool:
        return site.path in self._paths

    def start(self, site: Site) -> _BadIndex:
        return _BadIndex(jnp.bool_(False), jnp.int32(0), jnp.int32(0), jnp.zeros(loop_depth(site), jnp.int32))

    def note(self, record: _BadIndex, visit: Visit) -> _BadIndex:
        indices = jnp.asarray(visit.operands[1])
        is_out = (indices != _clipped(visit.site, indices)).ravel()
        first = jnp.argmax(is_out)
        fields = indices.ravel()[first], first % indices.shape[-1], visit.iterations
        new = _BadIndex(is_out.any(), *(jnp.asarray(field, jnp.int32) for field in fields))
        return jax.tree.map(lambda old, new: jnp.where(record.seen, old, new), record, new)


class IndexExperiments:
    """Experiments on the gradients of the leaves at `moving`. Nothing is run if no read can be out of bounds."""

    def __init__(self, decisions: Decisions, moving: Sequence[int]) -> None:
        self._decisions, self._traced, self._moving = decisions, decisions.traced, list(moving)

    @functools.cached_property
    def _bad_reads(self) -> list[tuple[Site, _BadIndex]]:
        """The gathers that get an index out of bounds, among those in the default mode of `x[i]`."""
        decisions, graph, paths = self._decisions, self._decisions.graph, set()
        for node in graph.nodes:
            if node.name != "gather" or node.site.eqn.params["mode"] != lax.GatherScatterMode.PROMISE_IN_BOUNDS:
                continue
            table, indices = node.ins
            if table in decisions.perturbed and node.outs[0] in decisions.reached and graph.avals[indices].size:
                paths.add(node.site.path)
        if not paths:
            return []
        program = Observed(self._traced.jaxpr, _FindBadIndices(paths))
        records = jax.device_get(shared_jit(program.records)(*self._traced.values))
        return [(site, records[site.path]) for site in program.sites if records[site.path].seen]

    @functools.cached_property
    def _gradients(self) -> Callable[..., Any]:
        """A function of how many of the out-of-bounds reads are clipped, and the inputs."""
        order = {site.path: i for i, (site, _) in enumerate(self._bad_reads)}

        def gradients(count: jax.Array, values: list[Any]) -> Any:
            def clip(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
                indices = jnp.where(order[site.path] < count, _clipped(site, args[1]), args[1])
                return interpreter.default(site, [args[0], indices])

            def choose(site: Site) -> Rule | None:
                return clip if site.path in order else quiet_rule(site)

            return value_and_grads(Interpreter(self._traced.jaxpr, choose, sealed=True), self._moving)(*values)[1]

        return shared_jit(BoundedFunction(gradients, [np.int32(0), self._traced.values]))

    def blame(self, entry: LeafEntry, slopes: Slopes) -> list[DroppedIndex]:
        """The reads that make an entry's gradient differ from its slope."""
        if not self._bad_reads:
            return []

        @functools.cache
        def gradient(count: int) -> float:
            check_deadline()
            gradients, finished = self._gradients(np.int32(count), self._traced.values)
            value = complex(np.asarray(gradients[self._moving.index(entry.position)])[entry.element])
            return (value * entry.part).real if finished else np.nan

        count, numeric = len(self._bad_reads), complex(slopes.numeric).real
        if not abs(gradient(count) - numeric) < (1 - _LEAST_SHARE) * abs(gradient(0) - numeric):
            return []
        by_line: dict[object, DroppedIndex] = {}
        for i in causes_of_change(gradient, count):
            site, bad = self._bad_reads[i]
            size, index = _axes(site)[0][int(bad.column)], int(bad.value)
            place = place_of(site, iterations=bad.iterations.tolist())
            # JAX has added the size to a negative index, so what the user wrote isn't known for sure.
            by_line.setdefault(site.line, DroppedIndex(place, index if index >= 0 else None, size))
        return list(by_line.values())
