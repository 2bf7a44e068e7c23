"""Testing suspects: a real root cause gives an entry without the flaw when the step is run in 64 bits."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._jaxpr.sites import Site
from ..._replay.run import Run
from ..._report.evidence.roots import Root, RootReason
from ..nonfinite.causes import FailingCall
from ..places import place_of
from .entries_in_float64 import entries_in_64_bits
from .suspects import Flaw, RecordedEntry, Suspect


class ConfirmedRoot(NamedTuple):
    """The evidence of a root cause, and its site."""

    root: Root
    site: Site


def confirm(run: Run, suspects: Sequence[Suspect], must_be_cured: bool) -> ConfirmedRoot | None:
    """The first suspect whose entry is free of its flaw in 64 bits.

    Args:
        must_be_cured: If false, a suspect that `is_certain` will do too. `exp(-1e4)` underflows even in 64 bits.
    """
    if not suspects:
        return None
    if suspects[0].reason is RootReason.FUSION or suspects[0].constant:
        return _confirmed(run, suspects[0], None)  # a run in 64 bits would add nothing to either

    entries = [suspect.recorded for suspect in suspects] + [each.through for each in suspects if each.through]
    exact = dict(zip(entries, entries_in_64_bits(run, entries) or [math.nan] * len(entries)))
    for suspect in suspects:
        if all(_is_cured(entry, exact[entry]) for entry in (suspect.recorded, suspect.through) if entry):
            return _confirmed(run, suspect, exact[suspect.recorded])
    for suspect in suspects:
        if suspect.is_certain and not must_be_cured:
            return _confirmed(run, suspect, None)
    return None


def _is_cured(entry: RecordedEntry, exact: float) -> bool:
    """Whether the entry's value in 64 bits, `exact`, is free of its flaw."""
    if not math.isfinite(exact):
        return False
    if entry.flaw is Flaw.ONE:
        return np.sign(abs(exact) - 1) != np.sign(abs(entry.value) - 1)
    if entry.flaw is Flaw.SIGN:
        return np.sign(exact) != np.sign(entry.value)
    return exact != entry.value


def _confirmed(run: Run, suspect: Suspect, exact: float | None) -> ConfirmedRoot:
    entry = suspect.recorded
    # The report names the user's call. The operands of its last operation would be taken for the call's arguments.
    tells_operands = suspect.is_inner or FailingCall(run.replay, entry.site).is_one_operation
    root = Root(
        place=place_of(entry.site, iterations=entry.iterations),
        reason=suspect.reason,
        element=entry.element,
        value=entry.value,
        dtype=entry.dtype,
        exact=exact,
        operands=suspect.operands if tells_operands else (),
        is_inner=suspect.is_inner,
        constant=suspect.constant,
    )
    return ConfirmedRoot(root, entry.site)
