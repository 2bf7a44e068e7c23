"""A cast to float32, for a gradient that is zero because a 16-bit value overflowed, as a norm's square does."""

from ...._report.evidence.slopes import SlopeChange
from ...._report.evidence.zero import ZeroGradient
from ..casts import casts
from .repair import Repair, Repairs, SlopeFault


def wider_casts(fault: SlopeFault) -> Repairs:
    root = fault.found.root if isinstance(fault.found, ZeroGradient) else None
    for cast in casts(fault.sources, [node.site for node in fault.nodes_at(root and root.place)[:1]]):
        # With the result cast back, what follows keeps its dtype.
        for each in [*cast.cast_back, cast]:
            yield Repair(SlopeChange.CAST, each.edits, each.change.target)
