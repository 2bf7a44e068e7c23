"""Recognising a fault that only the host has, when it replays a GPU's step.

XLA's code for a CPU flushes subnormal numbers to zero, and its code for a GPU keeps them. So on the host
`log(exp(-95.0))` is infinite, and may hide the fault that the GPU really had.
"""

import jax.numpy as jnp

from .._jaxpr.rewrite.side_effects import NotReplayable
from .._report import Report
from .._report.evidence.nonfinite import MadeByOperation, NonFinite
from .._report.evidence.roots import RootReason
from .._report.messages import evidence_of


class FlushedOnHost(NotReplayable):
    """The replay's fault comes from a subnormal number that the step's own device would have kept."""


def refuse_flushed_fault(report: Report) -> None:
    """If the first NaN or inf in a report from the host comes from a flushed number, empty the report and raise."""
    for finding in report.findings:
        if not isinstance(evidence := evidence_of(finding), NonFinite):
            continue
        if _depends_on_flushing(evidence):
            report.findings, report.graph = [], None
            line = f" at {finding.frames[0].place}" if finding.frames else ""
            raise FlushedOnHost(
                f"the device lacks the memory for a replay. On the host it fails{line}, but on a subnormal number, "
                "which a CPU rounds to 0 and a GPU keeps. Call gg.explain on a smaller batch"
            )
        return


def _depends_on_flushing(evidence: NonFinite) -> bool:
    root, made = evidence.root, evidence.origin
    if root and root.reason is RootReason.UNDERFLOW and root.dtype != "float16":  # a CPU computes float16 in float32
        info = jnp.finfo(root.dtype)
        return root.exact is None or abs(root.exact) > float(info.smallest_subnormal) / 2
    # An argument can be subnormal already.
    operands = made.operands.values if isinstance(made, MadeByOperation) and made.operands else ()
    info = jnp.finfo(jnp.float32)
    return any(float(info.smallest_subnormal) <= abs(value) < float(info.tiny) for value in operands)
