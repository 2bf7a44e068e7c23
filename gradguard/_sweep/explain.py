"""A sweep's findings: the failing points are grouped by their fault, and one point of each group is diagnosed."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._delivery.budget import Budget
from .._delivery.deadline import OutOfTime
from .._diagnose.entry_points import explain_subject
from .._diagnose.nonfinite.failing_operations import MakesNonFinite
from .._diagnose.pipeline import DiagnosisOptions
from .._diagnose.stages import by_importance
from .._jaxpr.observe import Observed
from .._replay.replay import Replay
from .._report import Finding
from .._report.enums import Kind
from .._report.evidence.sweep import FoundAtPoints, PointNotExplained
from .._report.evidence.unlocated import Unfinished
from .._report.messages import describe
from .evaluate import LARGE, NONFINITE, ZERO, SweptFunction, in_chunks
from .inputs import Point, Points

MAX_GROUPS = 8  # of failing points; each group costs a diagnosis, so only the largest get one
FAULT_BITS = 128  # for each point; in a larger program, some operations share a bit
MAX_CHUNK_SIZE = 1 << 16  # a function's own chunk size doesn't allow for the memory of those bits


def _fault_bits(function: SweptFunction, points: Points) -> np.ndarray:
    """For each point, a bit for every operation that makes a non-finite value there. Equal bits mean the same fault."""
    first = {name: x[0] for name, x in points.items()}
    replay = Replay(function.subject(first), gradient=True)
    program = Observed(replay.jaxpr, MakesNonFinite(counts_conversions=False))

    def at_point(point: Point) -> jax.Array:
        flags = program.records(*replay.constants, *function.subject(point).traced.values)
        bits = [jnp.zeros((), bool)] * min(len(flags) + 1, FAULT_BITS)
        for i, flag in enumerate(flags.values()):
            bits[i % FAULT_BITS] |= flag
        return jnp.packbits(jnp.stack(bits))

    return in_chunks(jax.jit(jax.vmap(at_point)), points, min(function.chunk_size, MAX_CHUNK_SIZE))


def _grouped_by_fault(function: SweptFunction, failing: Points, budget: Budget) -> list[Any]:
    """For each fault, a mask or slice that picks its points from `failing`. The largest group is first."""
    try:
        bits = budget.run("grouping the failures", lambda: _fault_bits(function, failing))
    except OutOfTime:
        return [slice(None)]
    _, group, sizes = np.unique(bits, axis=0, return_inverse=True, return_counts=True)
    return [group.ravel() == i for i in np.argsort(-sizes, kind="stable")[:MAX_GROUPS]]


def explain_points(
    function: SweptFunction,
    classes: np.ndarray,
    inputs_at: Callable[[Any], Point],
    label_of: Callable[[int], str],
    cut_short: Unfinished | None,
) -> list[Finding]:
    """A finding for each distinct non-finite fault, and at most one each for zero and for large gradients.

    `inputs_at` takes the flat index of a point in `classes`, or an array of them. `label_of` takes one index.
    """
    budget = Budget()
    unverified = [describe(cut_short)] if cut_short else []

    def diagnose(indices: np.ndarray, kind: Kind) -> FoundAtPoints | None:
        first = int(indices[0])
        findings = explain_subject(
            function.subject(inputs_at(first)), DiagnosisOptions(flow=kind != Kind.NONFINITE), budget
        ).findings
        unfinished = [finding for finding in findings if finding.kind == Kind.UNVERIFIED]
        unverified.extend(unfinished)
        finding = next((finding for finding in findings if finding.kind == kind), None)
        if finding is None and kind == Kind.NONFINITE:
            finding = describe(PointNotExplained(is_diagnosis_complete=not unfinished))
        return FoundAtPoints(finding, label_of(first), len(indices)) if finding else None

    # Groups whose bits differ may still begin at the same line. Those are merged.
    faults: dict[Any, FoundAtPoints] = {}
    failing = np.flatnonzero(classes == NONFINITE)
    for group in _grouped_by_fault(function, inputs_at(failing), budget) if len(failing) else ():
        if new := diagnose(failing[group], Kind.NONFINITE):
            known = faults.get(new.finding.identity, dataclasses.replace(new, count=0, total=classes.size))
            faults[new.finding.identity] = dataclasses.replace(known, count=known.count + new.count)
    found = sorted(faults.values(), key=lambda fault: -fault.count)

    for point_class, kind in (ZERO, Kind.ZERO), (LARGE, Kind.EXPLODING):
        indices = np.flatnonzero(classes == point_class)
        if len(indices) and (new := diagnose(indices, kind)):
            found.append(new)
    return by_importance([*map(describe, found), *{finding.title: finding for finding in unverified}.values()])
