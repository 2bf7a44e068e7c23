"""Tables that PyTorch has computed in float32 before the comparison, and that the port computes for itself.

The port's run has them in 64 bits. PyTorch's can be off by far more than one rounding: the sine of an angle of 400 has
lost three digits, and so has `1 - cumprod(alphas)`. How far can't be measured, since the code that made them has run.
"""

import dataclasses

from .._compare.summary import gap
from .._report.evidence.port import RoundedTables
from ._side import PortAgreement

_USUAL_ERROR = 2e-5
_CANCELLED_ERROR = 1e-3
_CLOSER = 10


def with_tables_doubted(agreement: PortAgreement) -> tuple[PortAgreement, RoundedTables | None]:
    """The comparison that allows for larger errors in the tables, if those would explain all gaps."""
    port, adjustments = agreement.port, agreement.adjustments
    largest = max(agreement.gaps[i] for i in agreement.differing)
    if not port.tables or largest > 10 * _CANCELLED_ERROR:
        return agreement, None
    # If the two are much closer in their own dtypes, the port makes the same errors there, however large.
    own, theirs = agreement.candidate.own, agreement.side.own
    own_gap = max(gap(own[i], theirs[agreement.theirs[i]]) for i in agreement.differing)
    error = _CANCELLED_ERROR if _CLOSER * own_gap < largest else _USUAL_ERROR
    doubted = port.compare(dataclasses.replace(adjustments, mode=adjustments.mode._replace(table_error=error)))
    if doubted.differing:
        return agreement, None
    return doubted, RoundedTables(
        tensors=[port.options.tensors[i].name for i in port.tables],
        gap=max(agreement.describe(agreement.differing), key=lambda each: each.gap),
        counterpart=port.model.first_uses[port.tables[0]],
    )
