"""Captures the operands that a site gets when the program runs. In a loop, it samples evenly spaced iterations."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._calls.call import TracedCall
from ..._jaxpr.compile.executables import shared_jit
from ..._jaxpr.finiteness import to_host
from ..._jaxpr.observe import Observed, Observer, Visit, loop_depth
from ..._jaxpr.sites import Site
from ..._replay.sharded import gathered_if_small

MAX_BYTES = 64 << 20  # of all samples together
ALWAYS_KEPT = 12  # this many calls may be kept even if they exceed `MAX_BYTES`


class SampledCall(NamedTuple):
    operands: list[jax.Array]
    iterations: list[int]


class _CallBuffer(NamedTuple):
    """`operands` and `iterations` have a row for each wanted call, and a spare one. `row` is the next free row."""

    calls: jax.Array
    row: jax.Array
    operands: list[jax.Array]
    iterations: jax.Array


class _KeepCalls(Observer[_CallBuffer]):
    def __init__(self, site: Site, wanted: jax.Array) -> None:
        self._site = site
        self._wanted = jnp.append(wanted, -1)  # no call has this number, so the spare row stays free

    def watches(self, site: Site) -> bool:
        return site.path == self._site.path

    def start(self, site: Site) -> _CallBuffer:
        rows = len(self._wanted)
        avals: list[Any] = [var.aval for var in site.eqn.invars]
        operands = [jnp.zeros((rows, *aval.shape), aval.dtype) for aval in avals]
        return _CallBuffer(jnp.int32(0), jnp.int32(0), operands, jnp.zeros((rows, loop_depth(site)), jnp.int32))

    def note(self, record: _CallBuffer, visit: Visit) -> _CallBuffer:
        # Every call writes to the next free row, and only a wanted one moves on from it. That needs no branch.
        is_wanted = self._wanted[record.row] == record.calls
        return _CallBuffer(
            calls=record.calls + 1,
            row=record.row + is_wanted.astype(jnp.int32),
            operands=[rows.at[record.row].set(operand) for rows, operand in zip(record.operands, visit.operands)],
            iterations=record.iterations.at[record.row].set(jnp.asarray(visit.iterations, jnp.int32)),
        )


def sampled_calls(traced: TracedCall, site: Site, most: int) -> Iterator[SampledCall]:
    """Run the program, and give up to `most` calls of the site."""
    avals: list[Any] = [var.aval for var in site.eqn.invars]
    fitting = MAX_BYTES // max(sum(aval.size * aval.dtype.itemsize for aval in avals), 1)
    rows = min(most, max(fitting, ALWAYS_KEPT)) if loop_depth(site) else 1

    @shared_jit
    def keep(wanted: jax.Array, *values: Any) -> _CallBuffer:
        return Observed(traced.jaxpr, _KeepCalls(site, wanted)).records(*values)[site.path]

    # The number of calls isn't known before a first run, which takes the earliest ones.
    kept = keep(np.arange(rows, dtype=np.int32), *traced.values)
    calls = int(kept.calls)
    if calls > rows:
        kept = keep(np.linspace(0, calls - 1, rows).round().astype(np.int32), *traced.values)
    for row in range(min(calls, rows)):
        operands = gathered_if_small([operand[row] for operand in kept.operands])
        yield SampledCall(list(map(jnp.asarray, operands)), to_host(kept.iterations)[row].tolist())
