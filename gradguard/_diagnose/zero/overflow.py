"""Gradients that are zero because a value overflowed in the forward pass, without spoiling the loss.

    x / jnp.linalg.norm(x)    # for x near 1e20 the squares are inf, and so the result and its gradient are 0

`search.py` sees only a division with a slope of 0 there. The overflow is found by following its operands back.
"""

import dataclasses
import math

import numpy as np

from ..._replay.float64_run import Float64Run
from ..._replay.replay import Replay
from ..._replay.run import Run
from ..._replay.sharded import HostArrays
from ..._report.evidence.place import Place
from ..._report.evidence.roots import RootReason
from ..._report.evidence.zero import ZeroGradient, ZeroReason
from ..flow.measure import GradientFlow
from ..roots.check_in_float64 import confirm
from ..roots.single_entries import SingleEntry, is_real
from ..roots.suspects import MAX_SUSPECTS, Flaw, Suspect, SuspectSearch
from ..values.masks import first
from ..values.scope import Scope

_VISITS = 2000  # an overflow is mostly a few operations before the blocked gradient, so this is ample


def behind_overflows(run: Run, flow: GradientFlow, found: list[ZeroGradient]) -> list[ZeroGradient]:
    """The same evidence, with an overflow as the reason wherever it is one."""
    if not found or not any(_is_infinite(flow, node.outs[0]) for node in flow.nodes.values()):
        return found
    wide = Float64Run(run).outputs
    if wide is None:
        return found
    names, start = run.replay.subject.leaves, run.replay.output_count
    # The leaves that have a gradient in 64 bits.
    gradients = HostArrays([wide[start + i] for i in range(len(names))])
    cured = {name for name, gradient in zip(names, gradients) if np.isfinite(gradient).all() and gradient.any()}
    if not any(cured.intersection(zero.leaves) for zero in found):
        return found

    forward = Run(Replay(run.replay.subject, gradient=False), compiled=run.compiled)
    top, explained = Scope.of(forward), []
    for zero in found:
        if top and zero.place and cured.issuperset(zero.leaves):
            suspects = _overflows_before(top, forward.replay, zero.place)
            if confirmed := confirm(forward, suspects, must_be_cured=True):
                zero = dataclasses.replace(zero, reason=ZeroReason.OVERFLOW, root=confirmed.root)
        explained.append(zero)
    return _merged(explained)


def _merged(found: list[ZeroGradient]) -> list[ZeroGradient]:
    """Join the evidence that has the same overflow as its cause, though it blocks its leaves at different places."""
    by_cause: dict[object, ZeroGradient] = {}
    for i, zero in enumerate(found):
        cause = tuple(zero.root.place.frames) if zero.root else i
        if earlier := by_cause.get(cause):
            zero = dataclasses.replace(earlier, leaves=[*earlier.leaves, *zero.leaves])
        by_cause[cause] = zero
    return list(by_cause.values())


def _is_infinite(flow: GradientFlow, slot: int) -> bool:
    return not flow.never_ran(slot) and any(map(math.isinf, flow.extent(slot) or ()))


def _overflows_before(top: Scope, replay: Replay, place: Place) -> list[Suspect]:
    """The overflows behind the zeros and infinities that the call at a place gets."""
    search, suspects = SuspectSearch(_VISITS), []
    for candidate in replay.graph.nodes:
        if candidate.link or candidate.site.frames != list(place.frames):
            continue
        if (found := top.find(candidate.site, iterations=None)) is None:
            continue
        scope, node = found
        for slot in node.ins:
            if not is_real(scope, slot):
                continue
            array = scope.array(slot)
            for flaw, entries in ((Flaw.INFINITE, np.isinf(array)), (Flaw.ZERO, array == 0)):
                if entries.any():
                    suspects += search.suspects(SingleEntry.at(scope, slot, first(np.asarray(entries))), flaw)
    overflows = [suspect for suspect in suspects if suspect.reason is RootReason.OVERFLOW]
    # The same overflow is found from several operations of the call. Prefer a suspect that is marked as inside it.
    return sorted(overflows, key=lambda suspect: not suspect.is_inner)[:MAX_SUSPECTS]
