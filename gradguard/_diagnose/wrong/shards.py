"""A result of `shard_map` that `out_specs` calls replicated, though it differs between the shards."""

from typing import Any

import numpy as np

from ..._calls.call import TracedCall
from ..._jaxpr.finiteness import to_host
from ..._jaxpr.sites import Site
from ..._report.evidence.wrong import UnequalShards
from ..._verify.rounding import unit_roundoff
from ..places import place_of
from .samples import ALWAYS_KEPT, sampled_calls

ROUNDINGS = 8  # shards that sum the same terms in another order differ by a few


def blame_unequal_shards(traced: TracedCall, site: Site) -> UnequalShards | None:
    """`site` is one marked `ASSUMED_EQUAL`: its operand has the values of all shards, and its result the first's."""
    aval: Any = site.eqn.outvars[0].aval
    for (operand,), iterations in sampled_calls(traced, site, ALWAYS_KEPT):
        every = to_host(operand)
        first = np.broadcast_to(every[tuple(map(slice, aval.shape))], every.shape)
        gaps = np.abs(every - first)
        if gaps.max(initial=0) > ROUNDINGS * unit_roundoff(aval.dtype) * np.abs(every).max(initial=0):
            worst = np.unravel_index(np.argmax(gaps), gaps.shape)
            return UnequalShards(place_of(site, iterations=iterations), first[worst], every[worst])
    return None
