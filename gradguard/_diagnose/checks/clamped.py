"""Safe functions that got input from well outside their domain, such as `gg.safe_sqrt(-3.0)`.

They clamp it and give a finite result, which may hide a bug.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ... import _ops
from ..._calls.call import TracedCall
from ..._jax.custom_rules import custom_name
from ..._jaxpr.compile.executables import shared_jit
from ..._jaxpr.observe import Observed, Observer, Visit, loop_depth
from ..._jaxpr.sites import CUSTOM, Site
from ..._report.evidence.checks import Clamped
from ..places import place_of


class _OutsideDomain(NamedTuple):
    """How many entries were outside, and the flat index, value and iterations of the first."""

    entries: jax.Array
    flat_index: jax.Array
    value: jax.Array
    iterations: jax.Array


class _FindClampedInputs(Observer[_OutsideDomain]):
    def watches(self, site: Site) -> bool:
        if site.name not in CUSTOM or _ops.of_callee(site).clamp is None:
            return False
        return not any(outer.name == "shard_map" for outer in site.lineage)  # the shards' records can't be merged

    def start(self, site: Site) -> _OutsideDomain:
        return _OutsideDomain(jnp.int32(0), jnp.int32(0), jnp.zeros((), float), jnp.zeros(loop_depth(site), jnp.int32))

    def note(self, record: _OutsideDomain, visit: Visit) -> _OutsideDomain:
        clamp, operands = _ops.of_callee(visit.site).clamp, [jnp.asarray(operand) for operand in visit.operands]
        assert clamp is not None
        outside, shown, _ = jnp.broadcast_arrays(
            clamp.is_far_outside(*operands), operands[clamp.operand], visit.results[0]
        )
        if outside.size == 0:
            return record
        index = jnp.argmax(outside).astype(jnp.int32)
        now = _OutsideDomain(
            record.entries, index, shown.ravel()[index].astype(float), jnp.asarray(visit.iterations, jnp.int32)
        )
        first = jax.tree.map(lambda earlier, later: jnp.where(record.entries > 0, earlier, later), record, now)
        return first._replace(entries=record.entries + jnp.sum(outside, dtype=jnp.int32))


def clamped_inputs(traced: TracedCall) -> list[Clamped]:
    """Run a call, and return one piece of evidence for each line and safe function that clamped such input."""
    program = Observed(traced.jaxpr, _FindClampedInputs())
    if not program.sites:
        return []
    records = jax.device_get(shared_jit(program.records)(*traced.values))

    found: dict[Any, Clamped] = {}
    for site in program.sites:
        record, clamp, function = records[site.path], _ops.of_callee(site).clamp, custom_name(site.eqn)
        if clamp is None or not record.entries or (site.line, function) in found:
            continue
        result: Any = site.eqn.outvars[0].aval
        found[site.line, function] = Clamped(
            place=place_of(site, iterations=record.iterations.tolist()),
            function=function,
            needs=clamp.needs,
            element=tuple(int(i) for i in np.unravel_index(record.flat_index, result.shape)),
            value=record.value,
            count=int(record.entries),
        )
    return list(found.values())
