"""Findings for NaN and inf."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._program.graph import Node
from .._program.sites import ELEMENTWISE, MOVES, Site
from .._program.tape import Tape
from .._report import Finding, number, show
from . import causes, context
from .causes import KNOWN, Known
from .replay import UNNAMED, Run
from .walk import Exit, Hop, NotReproduced, Spot, Trail, first, operands_at, trace_back
from .words import at, finding_at, listed, named, subject_of

MAX_PATH = 200
MAX_KEPT = 4_000_000  # entries
MAX_RULE_DEPTH = 3  # operations between a value and the singular factor of its derivative
_SIGNS = {"mul": "*", "div": "/", "sub": "-", "add": "+", "add_any": "+", "pow": "**"}


class Culprit(NamedTuple):
    """A finding, and what a fix needs: the operation as the user's code has it, and what is known of it."""

    finding: Finding
    site: Site | None = None
    known: Known | None = None
    in_slope: bool = False  # the fault is in JAX's derivative of `site`


def title(grade: str, outputs: Sequence[str], leaves: Sequence[str], loss: float | None, counts: str = "") -> str:
    gradient = f"the gradient of {listed(leaves)}" if leaves else ""
    if outputs:
        return f"{grade} in {listed(outputs)}{counts * (not leaves)}" + (f", and in {gradient}" if leaves else "")
    return f"{grade} in {gradient}{counts}" + ("" if loss is None else f". The loss is finite: {show(loss)}")


def _formula(hop: Hop) -> str:
    if hop.site.name in _SIGNS and len(hop.operands) == 2:
        return f"{show(hop.operands[0])} {_SIGNS[hop.site.name]} {show(hop.operands[1])}"
    return " and ".join(map(show, hop.operands))


def _extent(bad: np.ndarray) -> str:
    if bad.size == 1:
        return ""
    diagonal = bad.ndim == 2 and bad.shape[0] == bad.shape[1] and np.array_equal(bad, np.eye(len(bad), dtype=bool))
    return f" ({int(bad.sum())} of {bad.size} entries{', the diagonal' * diagonal})"


def _differentiated(run: Run, spot: Spot) -> Node | None:
    """The user's operation whose derivative holds `spot`. JAX credits both to the same place in the source."""
    site, rank = spot.hop.site, list(KNOWN)

    def best(nodes: Any) -> Node | None:
        risky = [n for n in nodes if n.name in KNOWN and n.name != "gather" and n.site.eqn.params.get("y", -1) < 0]
        found = min(risky, key=lambda n: (rank.index(n.name), n.site.path not in run.replay.primal), default=None)
        return None if found is None or found.site.path == site.path else found

    def same_place(node: Node) -> bool:
        return node.site.eqn.source_info.traceback == site.eqn.source_info.traceback

    graph, near = spot.tape.graph, set(spot.node.ins)
    for _ in range(MAX_RULE_DEPTH):
        near |= {
            slot
            for s in near
            for maker in graph.producers.get(s, ())
            if maker.site.frames[:1] == site.frames[:1]
            for slot in maker.ins
        }
    nearby = [n for n in graph.nodes if n.site.frames[:1] == site.frames[:1] and not near.isdisjoint(n.ins + n.outs)]
    nearby = [node for node in nearby if node.outs[0] in spot.tape.grade]
    elsewhere = [
        n for n in run.replay.graph.nodes if n.site.frames[:1] == site.frames[:1] and n.site.path in run.replay.primal
    ]
    found = best(filter(same_place, [*nearby, *elsewhere]))
    if found or not causes.is_direct(site.operation):  # a library call holds many operations under one expression
        return found or best(node for node in nearby if not set(spot.node.ins).isdisjoint(node.ins + node.outs))
    return best([*nearby, *elsewhere])


def _got(spot: Spot, node: Node) -> tuple[str, list[Any]]:
    """What an operation was given at the failing entry, in words and as values."""
    tape, element = spot.tape, spot.hop.element
    if not any(node is mine for mine in tape.graph.nodes):
        return "", []
    if node.name in ELEMENTWISE and tape.graph.avals[node.outs[0]].shape == tape.graph.avals[spot.slot].shape:
        operands = operands_at(node, tape, element)
        shown = _formula(spot.hop._replace(site=node.site, operands=operands))
        return f" got {shown}{at(element)}{_extent(~np.isfinite(tape.array(spot.slot)))}", operands
    arrays = [tape.array(slot) for slot in node.ins if tape.graph.avals[slot].size]
    sizes = [np.max(np.abs(array)) for array in arrays if np.issubdtype(array.dtype, np.inexact)]
    if not sizes or node.name in KNOWN:
        return "", sizes
    return " got an infinity" if np.isinf(max(sizes)) else f" got entries as large as {show(max(sizes))}", sizes


def _conversion(trail: Trail, spot: Spot) -> str:
    if trail.converter is None or trail.converter is spot:
        return ""
    hop = trail.converter.hop
    where = f"the backward pass of {named(hop.site)}" if hop.site.transposed else named(hop.site)
    place = f" at {hop.site.frames[0].place}" if hop.site.frames and hop.site.line != spot.hop.site.line else ""
    return f" Then {_formula(hop) if hop.site.name in _SIGNS else 'it'} became NaN in {where}{place}."


def _made(run: Run, trail: Trail, spot: Spot, written: bool) -> Culprit:
    """The finding for the operation that made the value or, from a written infinity, made the NaN."""
    hop, replay = spot.hop, run.replay
    if written and spot is not trail.converter and not hop.element:  # a constant has entries only once it is spread
        same = (later for later in reversed(trail.hops) if later.site.frames == hop.site.frames)
        spread = next((later for later in same if later.site.name == "select_n"), hop)
        hop = hop._replace(element=spread.element)
    forward = hop.site.path in replay.primal
    dtype = spot.tape.graph.avals[spot.slot].dtype
    overflow = not written and causes.overflowed(hop.site.name, hop.operands, hop.value)
    source = None if forward or written or (overflow and hop.site.name not in KNOWN) else _differentiated(run, spot)
    if source and source.name == hop.site.name and source.name not in ("div", "integer_pow", "pow"):
        source, forward = None, True  # a library's backward pass has computed the value again
    node, filled = source or spot.node, written and spot is not trail.converter
    if written:
        known = causes.INFINITY if spot is trail.converter else causes.constant(hop.site)
    elif overflow and source is None:
        known = causes.GROWTH if hop.site.transposed else causes.BLOW_UP if hop.iterations else causes.OVERFLOW
    else:
        known = KNOWN.get(node.name, causes.OPAQUE)
    got, operands = ("", []) if filled else _got(spot, node)
    if not filled and not overflow:
        known = causes.specific(node.site, known, operands)
    who = subject_of(node.site)
    if source:
        detour = f" has {_formula(hop)} in its derivative{at(hop.element)}" if hop.site.name in _SIGNS else ""
        cause = f"{who}{got or detour or ' has no finite derivative here'}. {known.slope}."
    else:
        inside = "" if forward else "In a derivative, "
        who = named(node.site) if inside else who
        limit = f" {dtype}" if known.value.endswith("overflows") and node.name != "pow" else ""
        gave = f"{' and' * bool(got)} gave {show(hop.value)}{at(hop.element) * (' at [' not in got)}"
        cause = f"{inside}{who}{got}{gave}. {known.value}{limit}."
    cause += _conversion(trail, spot)
    if trail.stopped:
        cause += f" That NaN stopped a loop in {trail.stopped.operation}, which then had no result to give."

    details: dict[str, Any] = {
        "element": list(hop.element),
        "value": number(hop.value),
        "operands": [number(x) for x in operands or hop.operands],
        "primitive": node.name,
    }
    backward = [later for later in reversed(trail.hops) if later.site.transposed and later.site.name in ("mul", "div")]
    if (run.loss is None or np.isfinite(run.loss)) and (
        forward or (backward and any(x == 0 for x in backward[0].operands))
    ):
        masked = context.masking_where(replay, spot._replace(node=node), forward) if backward or forward else None
        if masked and any(later.site.transposed for later in trail.hops):
            details["masked_by"] = masked.to_dict()
            cause += (
                f" The where at {masked.place} keeps it out of the value, but not out of the gradient: "
                "it sends back a 0, and 0 times inf or NaN is NaN."
            )
    shape = spot.tape.graph.avals[spot.slot].shape
    batch, shard = context.lanes(replay, hop.site, shape, spot.hop.element)
    if shard := shard or context.placed_shard(replay, spot):
        details["shard"] = shard
    if layer := context.layer(replay, hop.site):
        details["layer"] = layer
    fields = {"phase": "forward" if forward else "backward", "iterations": list(hop.iterations), "batch_index": batch}
    fix = "" if source and known.remedy else known.advice
    finding = finding_at(hop.site, "nonfinite", cause, fix, details=details, **fields)
    mine = node if any(node is other for other in spot.tape.graph.nodes) else spot.node
    if sum(spot.tape.graph.avals[slot].size for slot in mine.ins) <= MAX_KEPT:
        finding.arrays = [np.array(spot.tape.array(slot)) for slot in mine.ins]
    return Culprit(finding, node.site, known, source is not None)


def _from_input(run: Run, tape: Tape, trail: Trail, entry: Exit, name: str) -> Culprit:
    replay, element = run.replay, first(entry.mask)
    array = tape.array(tape.graph.inputs[entry.position])
    details: dict[str, Any] = {"element": list(element), "value": number(array[element])}
    axes = replay.subject.mesh.manual_axes if replay.subject.mesh is not None else ()
    if shard := dict(zip(map(str, axes), element)) or context.shard_of(
        context.input_sharding(replay, entry.position), array.shape, element
    ):
        details["shard"] = shard
    cause = f"{name} came in with {show(array[element])}{at(element)}{_extent(~np.isfinite(array))}."
    fix = (
        "Find where this value comes from. If it marks missing data, replace it before any arithmetic, and mask after."
    )
    if name in replay.subject.leaves:
        fix = "An earlier update spoiled this parameter. Check the whole step with gg.checked, or use gg.guard."
    users = [hop for hop in reversed(trail.hops) if hop.site.frames]
    user = next((hop for hop in users if hop.site.name not in MOVES), users[0] if users else None)
    spot = trail.last if run.loss is not None and np.isfinite(run.loss) else None
    if spot and (masked := context.masking_where(replay, spot, not spot.hop.site.transposed)):
        details["masked_by"] = masked.to_dict()
        cause += f" The where at {masked.place} keeps it out of the value, but not out of the gradient."
    fields = {
        "phase": "forward",
        "input": name,
        "details": details,
        "iterations": list(user.iterations) if user else [],
    }
    return Culprit(finding_at(user and user.site, "nonfinite", cause, fix, **fields))


def _path(run: Run, trail: Trail, start: Hop | None) -> list[dict[str, Any]]:
    hops = trail.hops[: next((i + 1 for i, hop in enumerate(trail.hops) if hop is start), None)]
    rows: list[dict[str, Any]] = []
    for hop in reversed(hops):
        if hop.site.frames:
            phase = "forward" if hop.site.path in run.replay.primal else "backward"
            row = hop.site.frames[0].to_dict() | {"phase": phase, "iterations": list(hop.iterations)}
            if rows and all(rows[-1][key] == row[key] for key in ("file", "line", "phase", "iterations")):
                rows.pop()
            rows.append(row | {"element": list(hop.element), "value": number(hop.value)})
    return rows if len(rows) <= MAX_PATH else rows[: MAX_PATH // 2] + rows[-MAX_PATH // 2 :]


def locate(run: Run) -> Culprit:
    """Find what spoiled a run's outputs. A value comes before a gradient."""
    bad = [i for i in run.bad if i < run.replay.count] or run.bad
    for tape in run.tapes(bad):
        slots = {
            tape.graph.outputs[i]: run.allowed[i] for i in bad if tape.grade[tape.graph.outputs[i]] > run.allowed[i]
        }
        with contextlib.suppress(NotReproduced):
            return _culprit(run, tape, *trace_back(tape, slots))
    raise NotReproduced


def _culprit(run: Run, tape: Tape, trail: Trail, entry: Exit | None) -> Culprit:
    name = run.replay.input_name(entry.position) if entry else None
    written = trail.written or entry is not None
    source_is_inf = entry is not None and not np.isnan(tape.array(tape.graph.inputs[entry.position])[entry.mask]).any()
    passed_in = name is not None and not name.startswith(UNNAMED)
    meant = written and (passed_in or trail.last is None or not causes.signals_failure(trail.last.hop.site))
    spot = trail.converter if meant and trail.converter else trail.last
    if entry and name and not (source_is_inf and trail.converter):
        culprit, spot = _from_input(run, tape, trail, entry, name), None
    elif spot is None:
        culprit = Culprit(Finding("nonfinite", "The function returns a non-finite constant.", phase="forward"))
    else:
        culprit = _made(run, trail, spot, written)
        if entry and passed_in:
            culprit.finding.input = name
            culprit.finding.cause += f" The infinity came in with {name}{at(first(entry.mask))}."
            culprit.finding.fix = (
                f"If it isn't meant as a bound or a mask, remove it from {name}. {culprit.finding.fix}"
            )
    if name and (name in run.replay.subject.leaves or not run.replay.subject.moving):
        culprit.finding.details["inherited"] = True  # it may be the state that an earlier failing step left behind
    if written and not trail.converter and (spot is None or causes.is_literal(spot.hop.site)):
        culprit.finding.details["given"] = True  # it was passed in or written down, and not computed
    culprit.finding.details["path"] = _path(run, trail, spot and spot.hop)
    return culprit


def describe_outputs(run: Run, finding: Finding) -> None:
    """Give a finding the title and the leaves that a run's outputs show."""
    subject, count = run.replay.subject, run.replay.count
    outputs = [subject.output_name(i) for i in run.bad if i < count]
    leaves = [subject.leaves[i - count] for i in run.bad if i >= count]
    entries = [run.bad_entries(i) for i in run.bad]
    total = sum(e.size for e in entries)
    counts = f" ({sum(int(e.sum()) for e in entries)} of {total} entries)" * (total > 1)
    grade = "NaN" if any(np.isnan(run.output(i)).any() for i in run.bad) else "Inf"
    if not run.replay.gradient and subject.moving:
        leaves = finding.leaves
    finding.title = title(grade, outputs, leaves, run.loss, counts)
    finding.leaves = leaves or outputs
