"""The first failure of each `gg.check` in a step: its iteration, its index in each `vmap`, and the values to show."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._calls.subject import Subject
from ..._check.observer import CheckObserver, at_element, quiet_but_for_checks
from ..._jaxpr.compile.executables import shared_jit
from ..._jaxpr.entries import first_failure
from ..._jaxpr.observe import Visit, loop_depth
from ..._jaxpr.sites import Site
from ..._replay.replay import Replay
from ..._report.evidence.checks import FailedCheck
from ..._report.evidence.place import Place
from ..places import vmap_levels


class _CheckFailure(NamedTuple):
    """The first failure of one check.

    Attributes:
        time: How many checks had run before it.
        position: The index in each vmap, followed by that of the failing entry.
        shown: The values that the user passed to the check, at that position.
    """

    happened: jax.Array
    time: jax.Array
    iterations: jax.Array
    position: jax.Array
    shown: list[jax.Array]


def _failure(site: Site, failed: jax.Array, values: list[Any], time: Any, iterations: Any) -> _CheckFailure:
    levels = site.eqn.params["levels"]
    index, unbatched = first_failure(failed, values, levels)
    shown = at_element(unbatched, failed.shape[len(levels) :], index[len(levels) :])
    return _CheckFailure(jnp.any(failed), jnp.int32(time), jnp.asarray(iterations, jnp.int32), index, shown)


class _FirstFailures(CheckObserver[_CheckFailure]):
    needs_time = True

    def start_check(self, site: Site) -> _CheckFailure:
        avals: list[Any] = [var.aval for var in site.eqn.invars[site.eqn.params["count"] :]]
        failed, *values = [jnp.zeros(aval.shape, aval.dtype) for aval in avals]
        return _failure(site, failed, values, 0, [0] * loop_depth(site))

    def note_check(self, record: _CheckFailure, visit: Visit, failed: jax.Array) -> _CheckFailure:
        values = visit.operands[visit.site.eqn.params["count"] + 1 :]
        now = _failure(visit.site, failed, values, visit.time, visit.iterations)
        return jax.tree.map(lambda earlier, later: jnp.where(record.happened, earlier, later), record, now)


def failed_checks(subject: Subject) -> list[FailedCheck]:
    """Replay a step, and return the evidence for each check that fails in it, the earliest first."""
    replay = Replay(subject, gradient=False, quiet=quiet_but_for_checks)
    observer = _FirstFailures(replay.jaxpr)
    sites: list[Site] = []

    def failures(*values: Any) -> list[_CheckFailure]:
        _, checks = observer.observe(values)
        sites[:] = [site for site, _ in checks]
        return [failure for _, failure in checks]

    found = jax.device_get(shared_jit(failures)(*replay.values))
    in_order = sorted(zip(sites, found), key=lambda pair: int(pair[1].time))
    return [_evidence(site, failure) for site, failure in in_order if failure.happened]


def _evidence(site: Site, failure: _CheckFailure) -> FailedCheck:
    alarm, depth = site.eqn.params["alarm"], len(site.eqn.params["levels"])
    batch_index, element = failure.position[:depth].tolist(), tuple(failure.position[depth:].tolist())

    shard, mesh_axes = {}, vmap_levels(site)
    if len(mesh_axes) == depth:  # a replay turns each axis of a `shard_map` into a vmap
        shard = {axis: i for axis, i in zip(mesh_axes, batch_index) if axis}
        batch_index = [i for axis, i in zip(mesh_axes, batch_index) if not axis]
    place = Place(alarm.operation, site.frames, failure.iterations.tolist(), batch_index, shard)
    return FailedCheck(place, alarm.message, element, dict(zip(alarm.labels, map(np.asarray, failure.shown))))
