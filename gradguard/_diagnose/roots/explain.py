"""Adding the root cause to a fault that has been located."""

import math
from collections.abc import Sequence
from typing import Any

from ..._jax.arrays import is_floating
from ..._jaxpr.graph import Node
from ..._jaxpr.identify.jax_calls import original_of
from ..._jaxpr.sites import ELEMENTWISE
from ..._replay.float64_run import Float64Run
from ..._replay.run import Run
from ..._report.evidence.nonfinite import MadeByOperation
from ..._report.evidence.roots import RootReason
from ..._report.messages.roots import advice_for
from ..nonfinite.culprit import Culprit
from ..values.scope import Scope
from .check_in_float64 import confirm
from .entries_in_float64 import EntryPosition, entries_in_64_bits
from .growth import growth_before
from .single_entries import elementwise_operands
from .suspects import Flaw, Suspect, SuspectSearch

_ENDS_AT_ONE = {"acos", "acosh", "asin", "atanh", "erf_inv", "log1p"}  # their domains end at 1 or -1, and not at 0
_NEAR_ONE = 0.05  # rounding takes a number no further past 1: a few steps of bfloat16
# A step that is finite in 64 bits must have a root cause, which is worth some seconds of searching. In any other step,
# most zeros are meant.
_VISITS_IF_HEALTHY, _VISITS_OTHERWISE = 8000, 300
_SENSITIVE_TO_FUSION = (RootReason.CANCELLATION, RootReason.FUSION)


def with_root(run: Run, culprit: Culprit, float64_run: Float64Run) -> Culprit:
    """The culprit, with its root cause or its operand's growth if one is found, and with advice to match."""
    if (made := _origin_to_explain(culprit)) is None:
        return culprit
    is_healthy = float64_run.is_healthy
    culprit = culprit.updated(is_healthy_in_64_bits=is_healthy)
    top = Scope.of(run)
    failing = top.find(culprit.site, made.place.iterations) if top and culprit.site else None

    if made.overflowed:
        culprit = culprit.updated(growth=growth_before(*failing) if failing else None)
    else:
        search = SuspectSearch(_VISITS_IF_HEALTHY if is_healthy else _VISITS_OTHERWISE)
        suspects = _suspects(search, *failing, made) if failing else []
        if not is_healthy:
            suspects = [suspect for suspect in suspects if suspect.is_certain]
        if found := confirm(run, suspects, must_be_cured=is_healthy):
            culprit = culprit.updated(root=found.root)._replace(root_site=found.site)
        # Does it fail only under `jit`? That takes one more replay, so ask only where rounding is known to matter.
        may_be_fused = found.root.reason in _SENSITIVE_TO_FUSION if found else is_healthy
        if run.compiled and may_be_fused:
            culprit = culprit.updated(is_healthy_unfused=not Run(run.replay, compiled=False).bad)
    return culprit.updated(advice=advice_for(culprit.evidence))


def _origin_to_explain(culprit: Culprit) -> MadeByOperation | None:
    """How the fault was made, if there may be a root cause behind that."""
    made = culprit.evidence.origin
    if not isinstance(made, MadeByOperation) or culprit.site is None:
        return None
    return None if culprit.evidence.was_given or made.infinite_input or made.unset_memory else made


def is_seen_to_fail_in_64_bits(run: Run, culprit: Culprit) -> bool:
    """For a large step, whether its failing entry fails in 64 bits too. Only what leads up to it is run."""
    site, made = culprit.site, _origin_to_explain(culprit)
    if site is None or made is None or not run.replay.is_large:
        return False
    aval: Any = site.eqn.outvars[0].aval
    is_plain = site.name in ELEMENTWISE and is_floating(aval) and _has_entry(aval.shape, made.element)
    # One of JAX's functions may take another way in 64 bits, which an operation inside it can't show.
    if not is_plain or made.overflowed or any(original_of(outer.eqn) for outer in site.lineage[1:]):
        return False
    values = entries_in_64_bits(run, [EntryPosition(site, 0, tuple(made.place.iterations), made.element)])
    if values is None:
        return False
    # Where only a slope fails, the result is finite. A root or a power that is still exactly 0 is at the same point.
    return values[0] == 0 if made.in_slope else not math.isfinite(values[0])


def _has_entry(shape: Sequence[int], element: Sequence[int]) -> bool:
    return len(shape) == len(element) and all(i < size for i, size in zip(element, shape))


def _suspects(search: SuspectSearch, scope: Scope, node: Node, made: MadeByOperation) -> list[Suspect]:
    """The suspects behind the operand that is outside an elementwise operation's domain, or at its edge."""
    if node.name not in ELEMENTWISE or not _has_entry(scope.graph.avals[node.outs[0]].shape, made.element):
        return []
    operands = elementwise_operands(scope, node, made.element)
    if not operands:
        return []
    # A quotient fails on its divisor, and any other operation on its first operand.
    operand = operands[-1] if node.name in ("div", "rem") else operands[0]
    if node.name in _ENDS_AT_ONE:
        return search.suspects(operand, Flaw.ONE) if abs(abs(operand.value) - 1) < _NEAR_ONE else []
    if operand.value == 0:
        return search.suspects(operand, Flaw.ZERO)
    return search.suspects(operand, Flaw.SIGN) if operand.value < 0 else []
